"""Takes the GPU's drifting clock out of interleaved timings."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import TypeVar

_Key = TypeVar("_Key")


def levelled(samples: Mapping[_Key, Sequence[float]]) -> dict[_Key, list[float]]:
    """Each contender's samples, one a round, as if every round had run at the median clock.

    At its power limit a GPU steps between clocks several percent apart. When a step falls near
    the middle round, two equal contenders can have their medians on either side of it.
    """
    if not all(0 < x < math.inf for each in samples.values() for x in each) or len(samples) < 2:
        return {key: list(each) for key, each in samples.items()}
    means = [statistics.geometric_mean(each) for each in samples.values()]
    levels = [
        statistics.median(x / mean for x, mean in zip(one_round, means, strict=True))
        for one_round in zip(*samples.values(), strict=True)
    ]
    typical = statistics.median(levels)
    return {
        key: [x * typical / level for x, level in zip(each, levels, strict=True)]
        for key, each in samples.items()
    }
