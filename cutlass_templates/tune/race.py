"""The timed part of the autotune loop, for GEMMs and for users' own kernels alike."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from cutlass_templates.bench.timer import Timing
from cutlass_templates.tune import winners

FINALISTS = 3
FINALIST_MARGIN = 1.06  # a candidate further behind than this cannot win on a second look
HEAT_ROUNDS = 5
FINAL_ROUNDS = 11

_T = TypeVar("_T")


def race(
    entrants: Sequence[_T],
    time: Callable[[Sequence[_T], int], Mapping[_T, Timing]],
    reject: Callable[[_T, str], None],
    variants: Callable[[_T], Sequence[_T]] = lambda leader: (),
    after_heat: Callable[[], None] = lambda: None,
) -> list[tuple[_T, Timing]]:
    """Times all in a heat, then the leaders and their variants in a final, which decides.

    The ranking has the winner first, and is empty if there is none.
    """

    def ranked(runners: Sequence[_T], rounds: int) -> list[tuple[_T, Timing]]:
        timed = []
        for runner, us in (time(runners, rounds) if runners else {}).items():
            if winners.is_time(us):
                timed.append((runner, us))
            else:
                reject(runner, f"its time was {float(us)}")
        return sorted(timed, key=lambda pair: pair[1])

    heat = ranked(entrants, HEAT_ROUNDS)
    after_heat()
    leaders = [x for x, us in heat[:FINALISTS] if us <= FINALIST_MARGIN * heat[0][1]]
    final = ranked([*leaders, *(x for each in leaders for x in variants(each))], FINAL_ROUNDS)
    return final and [*final, *heat[len(leaders) :]]
