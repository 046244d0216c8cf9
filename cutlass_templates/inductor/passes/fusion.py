"""The graph pass: the first of a GEMM's sites to beat the baseline becomes a call of ours."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.fx import Graph, Node

from cutlass_templates import log
from cutlass_templates.errors import CutlassTemplatesError
from cutlass_templates.inductor import report
from cutlass_templates.inductor.autotune import selection
from cutlass_templates.inductor.autotune.outcome import Route
from cutlass_templates.inductor.autotune.selection import Selection
from cutlass_templates.inductor.fallback import falling_back, require_usable
from cutlass_templates.inductor.graph import effects, nodes, products, rounding
from cutlass_templates.inductor.lowering import dispatch
from cutlass_templates.inductor.passes import gated, gemv, matcher, rewrite, sites, unsupported
from cutlass_templates.inductor.passes.sites import Site
from cutlass_templates.inductor.report import Decision
from cutlass_templates.inductor.task import Task
from cutlass_templates.tune import loop


def _likely_tasks(
    graph: Graph, stacked: dict[Node, Site]
) -> Iterator[tuple[Task, torch.device, bool]]:
    """Each with its device, and whether the pass races it, rather than Inductor's table."""
    covered: set[Node] = set()
    for gemm in nodes.gemms_in(graph):
        # The real attempt will meet the same error, and report it.
        with contextlib.suppress(CutlassTemplatesError):
            device = nodes.value(gemm).device
            require_usable(device)
            if gemm in covered:
                continue
            if site := stacked.get(gemm) or next(sites.around(gemm), None):
                # A GEMM that feeds this epilogue will find its own gone.
                members = (node for region in site.regions for node in region.members)
                covered.update(site.gemms, matcher.feeding(members))
                yield site.task, device, True
            elif len(gemm.args) == 2 or nodes.value(gemm.all_input_nodes[0]).dim() == 1:
                epilogue = None if len(gemm.args) == 2 else "acc + x0[n]"
                yield Task(replace(products.plain_problem(gemm), epilogue=epilogue)), device, False


def _prebuild(graph: Graph, stacked: dict[Node, Site]) -> None:
    """Starts every GEMM's builds at once, so that nvcc works while the first ones are timed."""
    likely = dict.fromkeys(_likely_tasks(graph, stacked))
    for task, device, _ in likely:
        with contextlib.suppress(CutlassTemplatesError):
            loop.prebuild(task.template(device))
    with contextlib.suppress(CutlassTemplatesError):
        selection.prepare([(task, device) for task, device, is_raced in likely if is_raced])


def _route_note(route: Route) -> str:
    sizes = "any larger M" if route.max_m == math.inf else f"M up to {route.max_m}"
    winner = f"{route.kernel.name} ({route.kernel.config})" if route.kernel else "baseline"
    return f"{sizes}: {winner}" + (f"; {route.outcome}" if route.outcome else "")


def _decision(task: Task, found: Selection, notes: list[str]) -> Decision:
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
            *map(_route_note, found.routes if len(found.routes) > 1 else ()),
        ),
    )


def _judge(task: Task, symbolic: frozenset[str], device: torch.device) -> Selection | str:
    """A verdict with a place for our kernel, or else the reason why there is none."""
    reasons: list[str] = []
    with falling_back(task, reasons):
        require_usable(device)
        if (found := selection.decide(task, symbolic, device)).routes:
            return found
        reasons.append(f"the baseline is faster at {task}: {found.outcome}")
        log.logger().info("%s", reasons[0])
    return reasons[0]


class _Pass:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        #: A loss or a failure is met once, not once a layer. Each has its verdict or its reason.
        self._verdicts: dict[tuple[Task, frozenset[str], torch.device], Selection | str] = {}
        self._unjoinable: set[Node] = set()
        #: For each GEMM, why the sites that it has tried were not taken.
        self._notes: dict[Node, list[str]] = {}

    def run(self) -> None:
        stacked = {}
        with falling_back("the graph", []):
            stacked = gated.trial_sites(self._graph)
            _prebuild(self._graph, stacked)
        for gemm, trial in stacked.items():
            if self._winner(gemm, trial) and (found := gated.find(gemm)):
                pair = gated.unstack(self._graph, found)
                self._try(pair[0], sites.of_stacked(pair))
        for gemm in nodes.gemms_in(self._graph):
            self._place(gemm)
        unsupported.record(self._graph)

    def _place(self, gemm: Node) -> None:
        notes = self._notes.setdefault(gemm, [])
        options: list[Site] = []
        with falling_back(gemm, notes):
            require_usable(nodes.value(gemm).device)
            options = list(sites.around(gemm, self._unjoinable))
        if not any(self._try(gemm, site) for site in options):
            report.record([gemm], Decision(gemm=nodes.title(gemm), notes=tuple(notes)))

    def _try(self, gemm: Node, site: Site | None) -> bool:
        if site is None:
            return False
        if (found := self._winner(gemm, site)) is None:
            self._unjoinable.update(site.gemms)
            return False
        decision = report.record(site.gemms, _decision(site.task, found, self._notes[gemm]))
        log.logger().info("%s: %s", site.task, "; ".join([decision.summary, *decision.notes]))
        rewrite.replace(self._graph, site, dispatch.make_spec(site.task, found.routes))
        return True

    def _winner(self, gemm: Node, site: Site) -> Selection | None:
        notes = self._notes.setdefault(gemm, [])
        key = (site.task, site.symbolic, nodes.value(gemm).device)
        if key not in self._verdicts:
            self._verdicts[key] = _judge(*key)
        if isinstance(found := self._verdicts[key], Selection):
            return found
        notes.append(found)
        return None


def fuse(graph: Graph) -> None:
    before = effects.in_order(graph)
    gemv.recompose(graph)
    _Pass(graph).run()
    gemv.decompose(graph)
    rounding.keep_in_templates(graph)
    if effects.in_order(graph) != before:
        raise AssertionError("a rewrite has changed the order of the graph's effects")
