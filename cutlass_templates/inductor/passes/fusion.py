"""The policy of a compilation: a rewrite is taken if it beats the baseline."""

import math
from collections.abc import Callable, Mapping

from torch.fx import Graph, Node

from cutlass_templates import log
from cutlass_templates.inductor import report
from cutlass_templates.inductor.autotune.outcome import Route
from cutlass_templates.inductor.autotune.selection import Selection
from cutlass_templates.inductor.fallback import falling_back, require_usable
from cutlass_templates.inductor.graph import convolutions, nodes, rounding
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
    gemv,
    gradient_rows,
    grouped_query,
    minor,
    mm_plus_mm,
    outer_products,
    padding,
    prefetch,
    quantized,
    residual,
    rewrite_driver,
    router,
    shared_masks,
    tables,
    unsupported,
)
from cutlass_templates.inductor.passes.comparisons import Comparisons
from cutlass_templates.inductor.passes.rewrite import Call, Rewrite
from cutlass_templates.inductor.report import Decision
from cutlass_templates.inductor.task import Task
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


class _Compiling:
    def __init__(self) -> None:
        #: Hears of each GEMM that is settled.
        self.advance: Callable[[], None] = lambda: None
        self.comparisons = Comparisons()

    def require(self, gemm: Node) -> None:
        require_usable(nodes.value(gemm).device)

    def take(self, rewrite: Rewrite, notes: list[str]) -> Mapping[Call, str] | None:
        with minor.effort_for(rewrite.gemms):
            won = self.comparisons.decide(rewrite)
        if isinstance(won, str):
            notes.append(won)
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


def _served(graph: Graph, policy: _Compiling) -> set[Node]:
    calls = (x.calls[0] for x in rewrite_driver.preview(graph, policy))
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
            policy.comparisons.likely = prefetch.start(graph, policy.require)
        rewrite_driver.run(graph, policy)
    unsupported.record(graph)
    direct_calls.embed(graph)
    padding.restore(nodes.gemms_in(graph))
    gemv.decompose(graph)
    outer_products.decompose(graph)
    early_b.allow(graph)
    cache_append.fuse(graph)
    accumulation.fuse(graph)
    dispatch_combine.scatter_tokens(graph)
    for each in routers:
        router.unroll(each)
    counters.join(graph)
    tables.store(graph)
    gradient_rows.pad(graph)
    rounding.keep_in_templates(graph)
