"""Starts all of a graph's likely builds at once, so that they run while the first are timed.

A call's types depend on the rewrites before it, as where a residual stays in fp32. So the passes
run ahead on a copy of the graph, as if each rewrite won.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch.fx import Graph, Node

from cutlass_templates import settings
from cutlass_templates.build import pool
from cutlass_templates.errors import CutlassTemplatesError
from cutlass_templates.inductor.autotune import head_start, selection
from cutlass_templates.inductor.autotune.precedents import Race
from cutlass_templates.inductor.graph import nodes, products
from cutlass_templates.inductor.lowering import dispatch
from cutlass_templates.inductor.passes import comparisons, minor, rewrite_driver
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


@dataclass(frozen=True)
class _Foreseen:
    """What a rewrite is likely to need."""

    tasks: tuple[Task, ...]
    race: Race
    rivals: list[Race]
    #: For each call, the bounds of its M if that is symbolic.
    bounds: list[selection.Bounds | None]
    gemm_names: list[str]
    #: For the fusion of one GEMM, what is tuned if it loses.
    plain: Task | None = None


def _ahead() -> contextlib.AbstractContextManager[None]:
    """Passes over our own errors, which the real run will meet and report."""
    return contextlib.suppress(CutlassTemplatesError)


def _prebuild(race: Race, first_effort: str | None = None) -> None:
    for i, task in enumerate(race.tasks):
        with _ahead():
            loop.prebuild(task.template(race.device), None if i else first_effort)


class _Foreseeing:
    def __init__(self, require: Callable[[Node], None]) -> None:
        self._require = require
        self.foreseen: list[_Foreseen] = []
        #: Counts the tasks of each rewrite that is taken, and of each GEMM that is left.
        self.taken: Counter[tuple[Task, ...]] = Counter()

    def require(self, gemm: Node) -> None:
        self._require(gemm)

    def take(self, rewrite: Rewrite, notes: list[str]) -> Mapping[Call, str] | None:
        tasks = tuple(call.task for call in rewrite.calls)
        if self.taken[tasks] < _LAYERS:
            try:
                race, *rivals = map(comparisons.race_of, (rewrite, *comparisons.rivals(rewrite)))
            except CutlassTemplatesError:
                return None
            bounds = [x.bounds if "m" in x.symbolic else None for x in rewrite.calls]
            names, plain = [x.name for x in rewrite.gemms], None
            with _ahead():
                plain = _plain_task(rewrite.gemms[0]) if len(names) == 1 else None
            self.foreseen.append(_Foreseen(tasks, race, rivals, bounds, names, plain))
        self.taken[tasks] += 1
        return {call: dispatch.make_spec(call.task, ()) for call in rewrite.calls}

    def leave(self, gemm: Node, notes: list[str]) -> None:
        with _ahead():
            self.require(gemm)
            if plain := _plain_task(gemm):
                race = Race((plain,), nodes.value(gemm).device)
                if race.tasks not in self.taken:
                    self.foreseen.append(_Foreseen(race.tasks, race, [], [None], [gemm.name]))
                self.taken[race.tasks] += 1


def _mark_minor(graph: Graph, ahead: _Foreseeing) -> set[tuple[Task, ...]]:
    """Gives the tasks of the marked rewrites. A GEMM that only the copy has cannot be marked."""
    minors = minor.among([*ahead.taken.elements()])
    by_name = {node.name: node for node in graph.nodes}
    found = [x for x in ahead.foreseen if x.tasks in minors and by_name.keys() >= {*x.gemm_names}]
    for name in (name for each in found for name in each.gemm_names):
        minor.mark(by_name[name])
    return {each.tasks for each in found}


def _prebuild_with_rivals(found: _Foreseen, started: dict[Race, str]) -> None:
    """Adds to `started`, which has the effort of each race."""
    if started.get(found.race) != (effort := settings.effort()):
        _prebuild(found.race)
        started[found.race] = effort
    for rival in found.rivals if comparisons.tunes_rivals() else ():
        if rival not in started:
            _prebuild(rival, narrower := selection.narrower_effort())
            started[rival] = narrower or effort


def _prebuild_plain(found: _Foreseen) -> None:
    """For a minor fusion. Were it to lose, nothing would be left to do while these build."""
    with _ahead(), minor.lower_effort():
        if found.plain and head_start.is_new(found.race, None):
            _prebuild(Race((found.plain,), found.race.device))


def _prebuild_all(foreseen: list[_Foreseen], minors: set[tuple[Task, ...]]) -> dict[Race, str]:
    """In the order in which they are needed. Gives each race with its effort."""
    races: dict[Race, str] = {}
    with_buckets: dict[tuple[Task, selection.Bounds, torch.device, str], None] = {}
    for each in foreseen:
        with minor.lower_effort() if each.tasks in minors else contextlib.nullcontext():
            effort = settings.effort()
            _prebuild_with_rivals(each, races)
        for task, bounds in zip(each.race.tasks, each.bounds, strict=True):
            if bounds:
                with_buckets.setdefault((task, bounds, each.race.device, effort))
    for task, bounds, device, effort in with_buckets:
        with _ahead(), settings.usual_effort(effort):
            selection.prebuild_buckets(task, bounds, device)
    for each in foreseen:
        if each.tasks in minors:
            _prebuild_plain(each)
    return races


def start(graph: Graph, require: Callable[[Node], None]) -> set[Task]:
    """Marks the minor GEMMs, and gives the other tasks that will run if no rewrite loses.

    `require` is the policy's.
    """
    if settings.frozen():
        return set()
    rewrite_driver.run(nodes.copy_of(graph), ahead := _Foreseeing(require))
    minors = _mark_minor(graph, ahead)
    with pool.gathering():
        races = _prebuild_all(ahead.foreseen, minors)
    with _ahead():
        head_start.give(races)
    return {task for tasks in ahead.taken.keys() - minors for task in tasks}
