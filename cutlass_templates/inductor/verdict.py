"""Decides who runs a task: one of our kernels or stock, for each range of M.

A config that wins at M = 16 is several times too slow at M = 8192, and the reverse. So when M is
symbolic each bucket gets its own kernel and its own race, all before compilation ends.
"""

import math
from dataclasses import dataclass

import torch

from cutlass_templates import settings
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.inductor import race, rivals
from cutlass_templates.inductor.race import Against, Outcome
from cutlass_templates.inductor.task import Task
from cutlass_templates.tune import api, loop

#: The largest M of each bucket, and the M that it is tuned at.
BUCKETS = {16: 16, 64: 64, 256: 192, 1024: 768, math.inf: 4096}
#: Tuning a bucket must not need far more memory than the model's own call does.
_MAX_TUNED_VALUES = 2**28
#: How much slower the size in hand may get, for the sake of the buckets that we win.
_TOLERANCE = 1.02


@dataclass(frozen=True)
class Route:
    max_m: float
    #: None when stock runs.
    kernel: CUTLASSTemplateCaller | None
    outcome: Outcome | None = None


@dataclass(frozen=True)
class Verdict:
    #: Our best kernel at the sizes in hand, and its race with stock unless it was forced.
    ours: CUTLASSTemplateCaller
    outcome: Outcome | None
    #: In rising order of M. There are none when the task is left to stock altogether.
    routes: tuple[Route, ...]


def decide(task: Task, symbolic: frozenset[str], device: torch.device) -> Verdict:
    """`symbolic` names the sizes that may differ in later calls."""
    with rivals.real_tensors(device):
        others = _other_buckets(task) if "m" in symbolic else {}
        effort = "fast" if settings.effort() == "default" else None
        for each in others.values():
            loop.prebuild(each.template(device), effort)
        ours = api.tuned(task.template(device), device)
        outcome = None if settings.force() else race.run(task, ours, Against.INDUCTOR, device)
        left = Verdict(ours, outcome, ())
        own = Route(
            next(iter(BUCKETS.keys() - others.keys())) if others else math.inf, ours, outcome
        )

        can_switch = bool(others and outcome) and symbolic <= {"m", "k"} and task.problem.batch == 1
        if outcome and not outcome.is_won:
            if not can_switch:
                return left
            second = race.run(task, ours, Against.ANY_M, device)
            best_us = outcome.ours_us * min(1, second.stock_us / second.ours_us)
            if best_us > _TOLERANCE * outcome.stock_us:
                return left
            own = Route(own.max_m, ours if second.is_won else None, second)

        routes = [own]
        for max_m, each in others.items():
            kernel = api.tuned(each.template(device), device, effort)
            raced = race.run(each, kernel, Against.ANY_M, device) if can_switch else None
            routes.append(Route(max_m, None if raced and not raced.is_won else kernel, raced))
        if not any(route.kernel for route in routes):
            return left
        return Verdict(ours, outcome, _within_stocks_reach(task, routes, ours))


def _other_buckets(task: Task) -> dict[float, Task]:
    sizes = task.problem.sizes()
    own = next(limit for limit in BUCKETS if sizes["m"] <= limit)
    most = max(sizes["m"], _MAX_TUNED_VALUES // (sizes["batch"] * max(sizes["n"], sizes["k"])))
    return {limit: task.at(min(m, most)) for limit, m in BUCKETS.items() if limit != own}


def _within_stocks_reach(
    task: Task, routes: list[Route], ours: CUTLASSTemplateCaller
) -> tuple[Route, ...]:
    """The routes in order, with our kernel for an M too large for stock's indices."""
    reach = rivals.MAX_VALUES // (int(task.problem.n) * max(1, len(task.packed)))
    result = []
    for route in sorted(routes, key=lambda each: each.max_m):
        if route.kernel is None and route.max_m > reach:
            result += [Route(reach, None, route.outcome), Route(route.max_m, ours)]
        else:
            result.append(route)
    return tuple(result)
