"""The policy of a compilation: a rewrite is taken if it beats the baseline."""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch.fx import Graph, Node

from cutlass_templates import log
from cutlass_templates.errors import CutlassTemplatesError
from cutlass_templates.inductor import report
from cutlass_templates.inductor.autotune import precedents, selection
from cutlass_templates.inductor.autotune.outcome import Route
from cutlass_templates.inductor.autotune.precedents import Race
from cutlass_templates.inductor.autotune.selection import Selection
from cutlass_templates.inductor.autotune.subgraph import Subgraph
from cutlass_templates.inductor.fallback import falling_back, require_usable
from cutlass_templates.inductor.graph import convolutions, nodes, products, rounding
from cutlass_templates.inductor.lowering import dispatch
from cutlass_templates.inductor.passes import (
    accumulation,
    attention_masks,
    cache_append,
    counters,
    direct_calls,
    dispatch_combine,
    early_b,
    epilogue,
    extraction,
    gemv,
    grouped_query,
    mm_plus_mm,
    padding,
    quantized,
    residual,
    rewrite_driver,
    router,
    shared_masks,
    tables,
    unsupported,
)
from cutlass_templates.inductor.passes.rewrite import Call, Rewrite
from cutlass_templates.inductor.report import Decision
from cutlass_templates.inductor.task import Task
from cutlass_templates.tune import loop
from cutlass_templates.tune.result import progress


def _route_note(route: Route) -> str:
    sizes = "any larger M" if route.max_m == math.inf else f"M up to {route.max_m}"
    winner = f"{route.kernel.name} ({route.kernel.config})" if route.kernel else "baseline"
    return f"{sizes}: {winner}" + (f"; {route.outcome}" if route.outcome else "")


def _decision(task: Task, timed: Task, found: Selection, notes: list[str]) -> Decision:
    route = next(each for each in found.routes if task.problem.m <= each.max_m)
    return Decision(
        gemm=task.title,
        fused=None if task.problem.graph.is_identity else task.problem.epilogue,
        kernel=route.kernel.name if route.kernel else None,
        config=str(route.kernel.config) if route.kernel else None,
        ours_us=route.outcome.ours_us if route.outcome else None,
        stock_us=route.outcome.stock_us if route.outcome else None,
        notes=(
            *map(report.as_passed_over, notes),
            *([] if timed == task else [f"tuned as {timed.title}, which was compiled before"]),
            *map(_route_note, found.routes if len(found.routes) > 1 else ()),
        ),
    )


def _subgraph(rewrite: Rewrite) -> Subgraph | None:
    """None for a rewrite that is taken with no timing."""
    return None if rewrite.calls[0].task.is_forced else extraction.extract(rewrite)


def _race(rewrite: Rewrite, subgraph: Subgraph | None) -> Race:
    own = Race(tuple(x.task for x in rewrite.calls), rewrite.calls[0].device, subgraph)
    return precedents.standing_for(own, [x.symbolic for x in rewrite.calls])


@dataclass(frozen=True)
class _Won:
    race: Race
    #: One for each call.
    selections: list[Selection]
    #: At the rewrite's own sizes.
    saving_us: float


def _select(rewrite: Rewrite, subgraph: Subgraph | None) -> _Won | str:
    """The kernels of each call, or else the reason why the rewrite is not taken."""
    first, reasons = rewrite.calls[0], list[str]()
    with falling_back(first.task, reasons):
        race = _race(rewrite, subgraph)
        task, device = race.tasks[0], race.device
        found = selection.decide(
            task, first.symbolic, device, race.subgraph, race.against, first.bounds
        )
        precedents.remember(race)
        if found.routes:
            rest = (
                selection.decide(each, call.symbolic, device, against=None, bounds=call.bounds)
                for each, call in zip(race.tasks[1:], rewrite.calls[1:], strict=True)
            )
            share = precedents.work(first.task) / precedents.work(task)
            return _Won(
                race, [found, *rest], share * found.outcome.saving_us if found.outcome else 0
            )
        assert found.outcome
        why = "our gain is within the noise" if found.outcome.is_close else "the baseline is faster"
        reasons.append(f"{why} at {task}: {found.outcome}")
        log.logger().info("%s", reasons[0])
    return reasons[0]


def _saving_us(found: _Won | str) -> float:
    return 0.0 if isinstance(found, str) else found.saving_us


class _Compiling:
    def __init__(self) -> None:
        #: Hears of each GEMM that is settled.
        self.advance: Callable[[], None] = lambda: None
        #: A loss or a failure is met once, not once a layer.
        self._known: dict[object, _Won | str] = {}

    def require(self, gemm: Node) -> None:
        require_usable(nodes.value(gemm).device)

    def _selections(self, rewrite: Rewrite) -> _Won | str:
        subgraph = _subgraph(rewrite)
        key = (subgraph, *((x.task, x.symbolic, x.bounds, x.device) for x in rewrite.calls))
        if key not in self._known:
            self._known[key] = _select(rewrite, subgraph)
        return self._known[key]

    def _smaller_saving_us(self, rewrite: Rewrite) -> float:
        return sum(
            max(_saving_us(self._selections(x)), self._smaller_saving_us(x))
            for x in rewrite.smaller
        )

    def take(self, rewrite: Rewrite, notes: list[str]) -> Mapping[Call, str] | None:
        if isinstance(won := self._selections(rewrite), str):
            notes.append(won)
            return None
        if rewrite.smaller and won.selections[0].outcome:
            own_us, smaller_us = won.saving_us, self._smaller_saving_us(rewrite)
            if own_us + rewrite.allowance_us < smaller_us:
                notes.append(
                    f"a smaller fusion saves {smaller_us:.1f} us, "
                    f"and {rewrite.calls[0].task} only {own_us:.1f} us"
                )
                return None
        chosen = dict(zip(rewrite.calls, won.selections, strict=True))
        specs = {call: dispatch.make_spec(call.task, x.routes) for call, x in chosen.items()}
        for (call, found), timed in zip(chosen.items(), won.race.tasks, strict=True):
            decision = report.record(call.gemms, _decision(call.task, timed, found, notes))
            log.logger().info("%s: %s", call.task, "; ".join([decision.summary, *decision.notes]))
        for _ in rewrite.gemms:
            self.advance()
        return specs

    def leave(self, gemm: Node, notes: list[str]) -> None:
        report.record([gemm], Decision(gemm=nodes.title(gemm), notes=tuple(notes)))
        self.advance()


def _prebuild(graph: Graph, policy: _Compiling) -> None:
    """Starts every GEMM's builds at once, so that nvcc works while the first ones are timed."""
    likely: dict[tuple[Task, torch.device], None] = {}
    timed: dict[Task, Race] = {}
    for gemm, rewrite in rewrite_driver.preview(graph, policy, layers=2):  # the first may differ
        tasks: list[Task] = []
        if rewrite:
            for each in (tried := [rewrite]):
                tried += () if each.calls[0].task.is_forced else each.smaller
                with contextlib.suppress(CutlassTemplatesError):
                    race = _race(each, _subgraph(each))
                    tasks += race.tasks
                    timed.setdefault(race.tasks[0], race)
        elif not nodes.is_gemm(gemm):
            continue
        elif len(gemm.args) == 2 or nodes.value(gemm.all_input_nodes[0]).dim() == 1:
            bias = None if len(gemm.args) == 2 else "acc + x0[n]"
            tasks = [Task(replace(products.plain_problem(gemm), epilogue=bias))]
        likely |= {(task, nodes.value(gemm).device): None for task in tasks}
    for task, device in likely:
        with contextlib.suppress(CutlassTemplatesError):
            loop.prebuild(task.template(device))
    with contextlib.suppress(CutlassTemplatesError):
        selection.prepare([(task, x.device, x.subgraph) for task, x in timed.items()])


def _served(graph: Graph, policy: _Compiling) -> set[Node]:
    calls = (x.calls[0] for _, x in rewrite_driver.preview(graph, policy) if x)
    return {gemm for call in calls if epilogue.has_kernels(call) for gemm in call.gemms}


def _remove_padding(graph: Graph, policy: _Compiling) -> None:
    """Where nvcc cannot run, the cache may hold only the padded GEMM's kernels."""
    unpadded = padding.remove(graph)
    if unpadded and not epilogue.can_build():
        served = _served(graph, policy)
        padding.restore(gemm for gemm in unpadded if gemm not in served)


def _mark_quantized(graph: Graph, policy: _Compiling) -> None:
    """Where nvcc cannot run, the cache may hold only the kernels for the decoded weight."""
    marked = quantized.mark(graph)
    if marked and not epilogue.can_build():
        served = _served(graph, policy)
        quantized.unmark(gemm for gemm in marked if gemm not in served)


def fuse(graph: Graph) -> None:
    policy, routers = _Compiling(), router.find(graph)
    attention_masks.drop(graph)
    shared_masks.share(graph)
    grouped_query.drop_repeats(graph)
    quantized.split_woq(graph, policy.require)
    gemv.recompose(graph)
    mm_plus_mm.split(graph, policy.require)
    residual.mark(graph)
    _remove_padding(graph, policy)
    _mark_quantized(graph, policy)
    with progress("tuning a graph's GEMMs", len([*convolutions.products_in(graph)])) as advance:
        policy.advance = advance
        with falling_back("the graph", []):
            _prebuild(graph, policy)
        rewrite_driver.run(graph, policy)
    unsupported.record(graph)
    direct_calls.embed(graph)
    padding.restore(nodes.gemms_in(graph))
    gemv.decompose(graph)
    early_b.allow(graph)
    cache_append.fuse(graph)
    accumulation.fuse(graph)
    dispatch_combine.scatter_tokens(graph)
    for each in routers:
        router.unroll(each)
    counters.join(graph)
    tables.store(graph)
    rounding.keep_in_templates(graph)
