"""Builds the candidates of Inductor's coordinate descent side by side.

For each of its own kernels, max-autotune times the configs next to the best so far, and builds them
one at a time. Here its workers first leave all of those in Triton's cache. The search is the same.
"""

import copy
import math
import runpy
from concurrent.futures import wait
from functools import cache, partial, wraps
from typing import Any

from cutlass_templates import compat, settings

_METHOD = "_coordinate_descent_tuning"
#: These say where a worker finds ptxas and the caches, and may have changed since it started.
_VARIABLES = ("TRITON_", "TORCHINDUCTOR_CACHE_DIR")
#: Inductor itself builds any config that is not ready by then, or that a worker failed to build.
_LIMIT_S = 60


def _with_only(config: Any, path: str, name: str) -> Any:
    """Runs in a worker."""
    kernel = runpy.run_path(path)[name]
    kernel.configs = [config]
    return kernel


def _build(kernel: Any, configs: list[Any]) -> None:
    variables = {k: v for k, v in settings.environment().items() if k.startswith(_VARIABLES)}
    loaders = (partial(_with_only, x, kernel.filename, kernel.fn.__name__) for x in configs)
    submit = partial(compat.AsyncCompile.process_pool().submit, compat.compile_triton_in_worker)
    wait([submit(each, variables, {}) for each in loaders], _LIMIT_S)


def _new_neighbours(scout: Any, config: Any) -> list[Any]:
    """A tuner that can find nothing better asks for just those, and for none twice."""
    asked: list[Any] = []

    def note(candidate: Any) -> float:
        asked.append(candidate)
        return math.inf

    scout.autotune(note, config, -math.inf)
    return asked


def _building_ahead(kernel: Any) -> Any:
    """A copy of the kernel's tuner, which shares its timings."""
    tuner = kernel.coordesc_tuner
    result, scout = copy.copy(tuner), copy.deepcopy(tuner)

    def compare_config(time_of: Any, candidate: Any, best: Any, best_ms: float) -> Any:
        _build(kernel, _new_neighbours(scout, best))
        return tuner.compare_config(time_of, candidate, best, best_ms)

    result.compare_config = compare_config
    return result


@cache
def install() -> None:
    """For the rest of the process, as a kernel is tuned at its first launch."""
    descend = getattr(compat.CachingAutotuner, _METHOD, None)
    if not descend or not compat.compile_triton_in_worker:
        return

    @wraps(descend)
    def side_by_side(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        tuner = kernel.coordesc_tuner
        if kernel.filename and compat.AsyncCompile.use_process_pool():
            kernel.coordesc_tuner = _building_ahead(kernel)
        try:
            return descend(kernel, *args, **kwargs)
        finally:
            kernel.coordesc_tuner = tuner

    setattr(compat.CachingAutotuner, _METHOD, side_by_side)
