"""The configs that coordinate descent will ask for next, and those that it may ask for later."""

import copy
import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from cutlass_templates.inductor.autotune.triton_builds import Build

#: A mixed-order reduction has a descent for each split size, mostly in rising order.
_SPLIT = "RSPLIT_SIZE"
#: Its trials all have this name and one source. The graph's own kernel then has one more descent.
_TRIAL_NAME = "triton_"
#: A thread has 255 registers. A larger block than this spills, and takes many seconds to build.
_MAX_VALUES_PER_THREAD = 128
_WARP_SIZE = 32

_paths: dict[Hashable, list[Any]] = {}


def is_split_trial(kernel: Any) -> bool:
    return bool(kernel.inductor_meta.get(_SPLIT)) and kernel.fn.__name__ == _TRIAL_NAME


def _kind(kernel: Any) -> Hashable:
    return str(kernel.size_hints), *kernel.launchers[0].config.kwargs


def neighbours(kernel: Any, config: Any) -> list[Any]:
    """Those with no timing yet. A tuner that can find nothing better asks for just them."""
    scout, asked = copy.copy(kernel.coordesc_tuner), []

    def note(_: object, candidate: Any, *_best: object) -> tuple[bool, float]:
        asked.append(candidate)
        return False, math.inf

    scout.compare_config = note
    scout.autotune(None, config, 1.0)
    return [each for each in asked if scout.lookup_in_cache(each) is None]


def remember(kernel: Any, path: list[Any]) -> None:
    """`path` has the candidates of a descent that has ended."""
    if path:
        _paths[_kind(kernel)] = path


def _with_split(config: Any, size: int | None) -> Any:
    if size:
        config = copy.deepcopy(config)
        config.kwargs[_SPLIT] = size
    return config


def _plausible(kernel: Any, configs: Iterable[Any]) -> Iterator[Build]:
    for each in configs if kernel.size_hints else ():
        blocks = (each.kwargs.get(f"{k.upper()}BLOCK", v) for k, v in kernel.size_hints.items())
        fits = math.prod(blocks) <= _MAX_VALUES_PER_THREAD * _WARP_SIZE * each.num_warps
        if fits and kernel.coordesc_tuner.is_valid_config(each):
            yield kernel, each


def first_steps(kernel: Any) -> Iterator[Build]:
    configs = (x for each in kernel.launchers for x in neighbours(kernel, each.config))
    return _plausible(kernel, configs)


def earlier_path(kernel: Any) -> Iterator[Build]:
    """What the last kernel of the same sizes asked for."""
    size = kernel.inductor_meta.get(_SPLIT)
    return _plausible(kernel, (_with_split(x, size) for x in _paths.get(_kind(kernel), ())))


def next_split(kernel: Any, configs: Iterable[Any]) -> Iterator[Build]:
    """These configs and the first ones, for a mixed-order reduction with twice the split size."""
    if is_split_trial(kernel):
        size = 2 * kernel.inductor_meta[_SPLIT]
        own = (*(each.config for each in kernel.compile_results), *configs)
        yield from _plausible(kernel, (_with_split(x, size) for x in own))
