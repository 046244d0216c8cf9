"""The timed part of the autotune loop, for GEMMs and for users' own kernels alike."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from cutlass_templates.bench.timer import Timing
from cutlass_templates.tune import winners

FINALISTS = 3
FINALIST_MARGIN = 1.06  # a candidate further behind than this cannot win on a second look
SCREENING_ROUNDS = 5
FINAL_ROUNDS = 11

_T = TypeVar("_T")


def rank(
    candidates: Sequence[_T],
    time: Callable[[Sequence[_T], int], Mapping[_T, Timing]],
    reject: Callable[[_T, str], None],
    variants: Callable[[Sequence[_T]], Sequence[_T]] = lambda finalists: (),
    after_screening: Callable[[], None] = lambda: None,
) -> list[tuple[_T, Timing]]:
    """Times all briefly, then the finalists and their variants for longer, which decides.

    The ranking has the winner first, and is empty if there is none.
    """

    def ranked(among: Sequence[_T], rounds: int) -> list[tuple[_T, Timing]]:
        timed = []
        for each, us in (time(among, rounds) if among else {}).items():
            if winners.is_time(us):
                timed.append((each, us))
            else:
                reject(each, f"its time was {float(us)}")
        return sorted(timed, key=lambda pair: pair[1])

    screened = ranked(candidates, SCREENING_ROUNDS)
    after_screening()
    finalists = [x for x, us in screened[:FINALISTS] if us <= FINALIST_MARGIN * screened[0][1]]
    final = ranked([*finalists, *variants(finalists)], FINAL_ROUNDS)
    return final and [*final, *screened[len(finalists) :]]
