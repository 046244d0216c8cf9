"""The comparisons that this process has asked for. One may stand for a symbolic size near its own.

A second sequence length makes Dynamo compile a graph for all lengths. The first length is as good a
sample of those as the second, and its winners and timings are in the cache.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace

import torch

from cutlass_templates.inductor.autotune.benchmark import Against
from cutlass_templates.inductor.autotune.subgraph import Subgraph
from cutlass_templates.inductor.task import Task
from cutlass_templates.tune import loop

#: Sizes are near if one is at most this many times the other. All from `_LARGE` on count as equal.
_NEAR_RATIO, _LARGE = 2, 2048
_OPERATOR = re.compile(r"= (\w+\.\w+)")


@dataclass(frozen=True)
class Race:
    """What the calls of a rewrite are tuned and timed as."""

    tasks: tuple[Task, ...]
    device: torch.device
    subgraph: Subgraph | None = None
    against: Against = Against.INDUCTOR

    @property
    def operators(self) -> Counter[str]:
        return Counter(_OPERATOR.findall(self.subgraph.text) if self.subgraph else ())


_made: dict[Race, None] = {}
remember = _made.setdefault


def work(task: Task) -> int:
    return math.prod(task.problem.sizes().values())


def _is_near(task: Task, other: Task, symbolic: frozenset[str]) -> bool:
    own, theirs = task.problem.sizes(), other.problem.sizes()
    for name in own:
        low, high = sorted((own[name], theirs[name]))
        # Dynamo makes a size of 1 a constant, and its graph is another.
        is_close = name in symbolic and low > 1 and min(high, _LARGE) <= _NEAR_RATIO * low
        if low != high and not is_close:
            return False
    moved, kept = (replace(x, problem=x.problem.with_sizes(theirs)) for x in (task, other))
    return moved.to_json() == kept.to_json()


def standing_for(race: Race, symbolic: list[frozenset[str]]) -> Race:
    """The earlier race that is most like it, if it is not tuned yet. Or else the race itself.

    `symbolic` names, for each task, the sizes that may differ in later calls.
    """
    near = [
        each
        for each in list(_made)
        if (each.device, len(each.tasks)) == (race.device, len(race.tasks))
        and all(map(_is_near, race.tasks, each.tasks, symbolic))
    ]
    if not any(symbolic) or not near or loop.stored(race.tasks[0].template(race.device)):
        return race
    own = race.operators

    def unlikeness(other: Race) -> tuple[int, float]:
        theirs, gap = other.operators, abs(work(other.tasks[0]) - work(race.tasks[0]))
        return (own - theirs).total() + (theirs - own).total(), gap

    return min(near, key=unlikeness)
