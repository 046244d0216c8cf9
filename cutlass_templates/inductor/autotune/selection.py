"""Decides who runs a task: one of our kernels or the baseline, for each range of M.

A config that wins at M = 16 is several times too slow at M = 8192, and the reverse. So when M is
symbolic each bucket that it can reach gets its own kernel and comparison before compilation ends.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from cutlass_templates import settings
from cutlass_templates.bench.library_calls import LibraryCalls
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.compat import V, config, list_mode_options
from cutlass_templates.errors import CantImplementError
from cutlass_templates.inductor import cache_artifacts
from cutlass_templates.inductor.autotune import baseline, benchmark, descent, ptxas
from cutlass_templates.inductor.autotune.benchmark import Against
from cutlass_templates.inductor.autotune.outcome import Outcome, Route
from cutlass_templates.inductor.autotune.subgraph import Subgraph
from cutlass_templates.inductor.fallback import runs_hoppers_kernels
from cutlass_templates.inductor.task import Task
from cutlass_templates.tune import api, loop, winners

#: The largest M of each bucket, and the M that it is tuned at.
BUCKETS = {16: 16, 64: 64, 256: 192, 1024: 768, math.inf: 4096}
#: The least and the greatest M that a graph's guards allow.
Bounds = tuple[float, float]
#: Tuning a bucket must not need far more memory than the model's own call does.
_MAX_TUNED_VALUES = 2**28
#: How much slower the size in hand may get, for the sake of the buckets that we win.
_TOLERANCE = 1.02


@dataclass(frozen=True)
class Selection:
    #: Our best kernel at the sizes in hand, and its outcome unless it was forced.
    ours: CUTLASSTemplateCaller
    outcome: Outcome | None
    #: In rising order of M. There are none when the task is left to the baseline altogether.
    routes: tuple[Route, ...]


@dataclass(frozen=True)
class Tuned:
    #: As it was timed.
    task: Task
    ours: CUTLASSTemplateCaller
    #: None when our kernel is forced, or has no baseline to meet.
    outcome: Outcome | None


def _bucket_of(task: Task) -> float:
    return next(limit for limit in BUCKETS if task.problem.sizes()["m"] <= limit)


def _at_bucket(task: Task, limit: float) -> Task:
    sizes = task.problem.sizes()
    most = _MAX_TUNED_VALUES // (sizes["batch"] * max(sizes["n"], sizes["k"]))
    return task.at(min(BUCKETS[limit], max(1, most)))


def narrower_effort() -> str | None:
    """For a kernel that may never run. None is the setting's."""
    return "fast" if settings.effort() == "default" else None


def bucket_tasks(task: Task, symbolic: frozenset[str]) -> list[tuple[Task, str | None]]:
    """The task at each bucket's M, in the order of BUCKETS, with the effort that it gets."""
    return [(_at_bucket(task, limit), narrower_effort()) for limit in BUCKETS if "m" in symbolic]


def _other_buckets(task: Task, bounds: Bounds) -> dict[float, tuple[Task, str | None]]:
    """By its limit, each other bucket within the bounds. One that is far gets no search."""
    limits, own = [*BUCKETS], _bucket_of(task)
    far_effort = None if settings.effort() == "max" else "none"
    found = zip([0, *limits], limits, bucket_tasks(task, frozenset("m")), strict=False)
    return {
        limit: (each, effort if abs(i - limits.index(own)) == 1 else far_effort)
        for i, (below, limit, (each, effort)) in enumerate(found)
        if limit != own and bounds[0] <= limit and below < bounds[1]
    }


def _can_switch(task: Task, symbolic: frozenset[str]) -> bool:
    """Whether a bucket could run the baseline, which we reproduce for plain GEMMs, in Python."""
    is_plain = task.problem.batch == 1 and task.problem.is_plain_product
    is_plain = is_plain and not task.problem.features
    return (
        "m" in symbolic
        and not V.aot_compilation
        and symbolic <= {"m", "k"}
        and is_plain
        and LibraryCalls(task.problem).loses_no_bits
    )


def compare(
    task: Task,
    against: Against | None,
    device: torch.device,
    effort: str | None = None,
    subgraph: Subgraph | None = None,
) -> Tuned:
    """Tunes the task, and times the winner. A frozen cache that lacks this M uses its bucket's."""
    is_proven = runs_hoppers_kernels(task.problem, device) or settings.force()
    if task.order == "repeatable" and not is_proven:
        raise CantImplementError("deterministic algorithms allow no timing against the baseline")
    with baseline.real_tensors(device):
        task.operands.require_graph_format(device)
        if settings.frozen() and task.siblings.axis != "m":
            nearby = _at_bucket(task, _bucket_of(task))
            if not loop.stored(task.template(device)) and loop.stored(nearby.template(device)):
                task, against, subgraph = nearby, Against.ANY_M if against else None, None
        ours, outcome = api.tuned(template := task.template(device), device, effort), None
        if against and not task.is_forced:
            outcome = benchmark.run(task, ours, against, device, subgraph)
    cache_artifacts.record(ours, winners.folder(template))
    return Tuned(task, ours, outcome)


def prebuild_buckets(task: Task, bounds: Bounds, device: torch.device) -> None:
    """For a task whose M is symbolic."""
    for each, effort in _other_buckets(task, bounds).values():
        loop.prebuild(each.template(device), effort)


def decide(
    task: Task,
    symbolic: frozenset[str],
    device: torch.device,
    subgraph: Subgraph | None = None,
    against: Against | None = Against.INDUCTOR,
    bounds: Bounds = (0, math.inf),
    effort: str | None = None,
) -> Selection:
    """`symbolic` names the sizes that may differ in later calls.

    The first call of a rewrite is timed in its `subgraph`. Any others stand or fall with that one,
    and so are compared `against` nothing. `effort` is for the size in hand.
    """
    own_limit = _bucket_of(task)
    others = _other_buckets(task, bounds) if "m" in symbolic else {}
    if others:
        prebuild_buckets(task, bounds, device)
    first = compare(task, against, device, effort, subgraph)
    ours, outcome = first.ours, first.outcome
    left = Selection(ours, outcome, ())
    is_alone = against and (subgraph is None or len(subgraph.calls) == 1)
    per_bucket = Against.ANY_M if is_alone and _can_switch(task, symbolic) else None

    routes = [Route(own_limit, ours, outcome)]
    if outcome and not outcome.is_won:
        if not per_bucket or not (second := compare(first.task, per_bucket, device).outcome):
            return left
        best_us = outcome.ours_us - max(0, second.ours_us - second.stock_us)
        if best_us > _TOLERANCE * outcome.stock_us:
            return left
        if not second.is_won:
            routes = [Route(own_limit, None, second)]
    for limit, (each, its_effort) in others.items():
        found = compare(each, per_bucket, device, its_effort)
        is_lost = found.outcome and not found.outcome.is_won
        routes.append(Route(limit, None if is_lost else found.ours, found.outcome))
    if not any(route.kernel for route in routes):
        return left
    return Selection(ours, outcome, _within_32_bit_indices(task, routes, ours))


def rehearse(
    task: Task,
    symbolic: frozenset[str],
    options: Mapping[str, Any],
    device: torch.device,
    recorded: str = "",
) -> None:
    """Stores all that `decide` could ask for, at any first M. The default mode is max-autotune.

    `recorded` is the text of a subgraph. It is passed over if its row has since been edited.
    """
    subgraph = Subgraph(recorded, is_recorded=True) if recorded else None
    if subgraph and [x.to_json() for x, _ in subgraph.calls[:1]] != [task.to_json()]:
        subgraph = None
    ptxas.share_with_workers()
    descent.install()
    with config.patch(dict(options) or list_mode_options("max-autotune-no-cudagraphs")):
        for each, effort in bucket_tasks(task, symbolic):
            compare(each, Against.ANY_M if _can_switch(task, symbolic) else None, device, effort)
        decide(task, symbolic, device, subgraph)


def _within_32_bit_indices(
    task: Task, routes: list[Route], ours: CUTLASSTemplateCaller
) -> tuple[Route, ...]:
    """The routes in order, up to any M. We take one too large for the baseline's indices."""
    reach = baseline.MAX_VALUES // (int(task.problem.n) * max(1, len(task.packed)))
    result = []
    *lower, last = sorted(routes, key=lambda each: each.max_m)
    for route in (*lower, replace(last, max_m=math.inf)):
        if route.kernel is None and route.max_m > reach:
            result += [Route(reach, None, route.outcome), Route(route.max_m, ours)]
        else:
            result.append(route)
    return tuple(result)
