"""Starts all of a graph's likely builds at once, so that they run while the first are timed.

A call's types depend on the rewrites before it, as where a residual stays in fp32. So the passes
run ahead on a copy of the graph, as if each rewrite won.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch.fx import Graph, Node

from cutlass_templates import settings
from cutlass_templates.errors import CutlassTemplatesError
from cutlass_templates.inductor.autotune import head_start, selection
from cutlass_templates.inductor.autotune.precedents import Race
from cutlass_templates.inductor.graph import nodes, products
from cutlass_templates.inductor.lowering import dispatch
from cutlass_templates.inductor.passes import comparisons, rewrite_driver
from cutlass_templates.inductor.passes.rewrite import Call, Rewrite
from cutlass_templates.inductor.task import Task
from cutlass_templates.tune import loop

#: Layers with the same calls have the same comparisons, but for the first one's neighbours.
_LAYERS = 2


def _plain_task(gemm: Node) -> Task | None:
    """What Inductor's lowering will offer us, for a GEMM with no rewrite."""
    if not nodes.is_gemm(gemm):
        return None
    has_bias = len(gemm.args) != 2
    if has_bias and nodes.value(gemm.all_input_nodes[0]).dim() != 1:
        return None
    return Task(replace(products.plain_problem(gemm), epilogue="acc + x0[n]" if has_bias else None))


class _Foreseeing:
    """It passes over our own errors, which the real run will meet and report."""

    def __init__(self, require: Callable[[Node], None]) -> None:
        self._require = require
        #: With the effort of each one's first task.
        self.races: dict[Race, str | None] = {}
        self.winners: set[Task] = set()
        self.with_buckets: dict[tuple[Task, selection.Bounds, torch.device], None] = {}
        self._seen: Counter[tuple[Task, ...]] = Counter()
        self._started: set[tuple[Task, torch.device, str | None]] = set()

    def require(self, gemm: Node) -> None:
        self._require(gemm)

    def _start(self, task: Task, device: torch.device, effort: str | None = None) -> None:
        if (task, device, effort) not in self._started:
            loop.prebuild(task.template(device), effort)
            self._started.add((task, device, effort))

    def _start_race(self, rewrite: Rewrite, effort: str | None = None) -> Race:
        race = comparisons.race_of(rewrite)
        for i, task in enumerate(race.tasks):
            self._start(task, race.device, None if i else effort)
        self.races.setdefault(race, effort)
        return race

    def _foresee(self, rewrite: Rewrite) -> None:
        for task, call in zip(self._start_race(rewrite).tasks, rewrite.calls, strict=True):
            self.winners.add(call.task)
            if "m" in call.symbolic:
                self.with_buckets.setdefault((task, call.bounds, call.device))
        for rival in comparisons.rivals(rewrite):
            self._start_race(rival, selection.narrower_effort())

    def take(self, rewrite: Rewrite, notes: list[str]) -> Mapping[Call, str] | None:
        self._seen[tasks := tuple(call.task for call in rewrite.calls)] += 1
        if self._seen[tasks] <= _LAYERS:
            with contextlib.suppress(CutlassTemplatesError):
                self._foresee(rewrite)
        if not self.winners.issuperset(tasks):
            return None
        return {call: dispatch.make_spec(call.task, ()) for call in rewrite.calls}

    def leave(self, gemm: Node, notes: list[str]) -> None:
        with contextlib.suppress(CutlassTemplatesError):
            self.require(gemm)
            if plain := _plain_task(gemm):
                self._start(plain, nodes.value(gemm).device)


def start(graph: Graph, require: Callable[[Node], None]) -> set[Task]:
    """Gives the tasks that will run if no rewrite loses. `require` is the policy's."""
    if settings.frozen():
        return set()
    rewrite_driver.run(nodes.copy_of(graph), ahead := _Foreseeing(require))
    for task, bounds, device in ahead.with_buckets:
        with contextlib.suppress(CutlassTemplatesError):
            selection.prebuild_buckets(task, bounds, device)
    with contextlib.suppress(CutlassTemplatesError):
        head_start.give(ahead.races)
    return ahead.winners
