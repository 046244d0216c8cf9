"""Takes other processes' time slices out of timings."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

_Key = TypeVar("_Key")

#: The clock alone does not make a sample this much slower than its contender's fastest.
INTERRUPTED = 1.5
RETAKES = 4


def uninterrupted(
    samples: Mapping[_Key, Sequence[float]], retake: Callable[[_Key], float]
) -> dict[_Key, list[float]]:
    """The samples, with those that were interrupted taken again.

    One interruption shows that the GPU is shared. Another contender may then have no clean sample
    to compare with, so each one's slowest is taken again too.
    """
    result = {key: list(each) for key, each in samples.items()}
    if not any(max(each) > INTERRUPTED * min(each) for each in result.values()):
        return result
    for key, each in result.items():
        slowest = each.index(max(each))
        each[slowest] = min(each[slowest], retake(key))
    for _ in range(RETAKES):
        for key, each in result.items():
            limit = INTERRUPTED * min(each)
            each[:] = [min(x, retake(key)) if x > limit else x for x in each]
    return result
