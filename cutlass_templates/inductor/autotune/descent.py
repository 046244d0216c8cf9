"""Builds the candidates of Inductor's coordinate descent side by side.

For each of its own kernels, max-autotune times the configs next to the best so far, and builds them
one at a time. Here its workers leave those in Triton's cache first. Idle workers build what this
kernel and the next few may ask for later. The search is the same.
"""

import copy
from collections.abc import Iterator, Sequence
from functools import cache, wraps
from itertools import chain, islice
from typing import Any
from weakref import WeakKeyDictionary

from cutlass_templates import compat
from cutlass_templates.inductor.autotune import descent_guesses as guess
from cutlass_templates.inductor.autotune.triton_builds import Build, Builder, finish_all

_METHOD = "_coordinate_descent_tuning"
_KERNELS_AHEAD = 4

#: Kernels whose descent is still to come. They were loaded in the order of their first launches.
_untuned: WeakKeyDictionary[Any, None] = WeakKeyDictionary()


def _will_descend(kernel: Any) -> bool:
    is_tuned = any(getattr(x.config, "found_by_coordesc", False) for x in kernel.launchers)
    is_on = kernel.size_hints and kernel.inductor_meta.get("coordinate_descent_tuning")
    return bool(is_on and kernel.launchers and kernel.filename and not is_tuned)


def _next_after(kernel: Any) -> list[Any]:
    kernels = [each for reference in _untuned.keyrefs() if (each := reference())]
    later = kernels[kernels.index(kernel) + 1 :] if kernel in kernels else []
    return list(islice(filter(_will_descend, later), _KERNELS_AHEAD))


class _Lookahead:
    """Stands in for a tuner's `compare_config` during one descent."""

    def __init__(self, kernel: Any, later: Sequence[Any]) -> None:
        self.path: list[Any] = []
        self._kernel, self._tuner, self._builder = kernel, kernel.coordesc_tuner, Builder()
        self._best: Any = None
        self._guesses: Iterator[Build] = iter(())
        self._earlier_path = guess.earlier_path(kernel)
        self._later_kernels = (
            x for each in later for x in chain(guess.first_steps(each), guess.earlier_path(each))
        )

    def _move_to(self, best: Any) -> None:
        kernel, near = self._kernel, guess.neighbours(self._kernel, best)
        self._builder.start((kernel, each) for each in near)
        self._best = best
        self._guesses = chain(
            self._earlier_path,
            self._later_kernels,
            guess.next_split(kernel, (*self.path, *near)),
        )

    def __call__(self, time_of: Any, candidate: Any, best: Any, best_ms: float) -> Any:
        if best is not self._best:
            self._move_to(best)
        if self._tuner.lookup_in_cache(candidate) is None:
            self.path.append(candidate)
            self._builder.finish((self._kernel, candidate), self._guesses)
        return self._tuner.compare_config(time_of, candidate, best, best_ms)


def _side_by_side(descend: Any) -> Any:
    @wraps(descend)
    def wrapped(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        later = _next_after(kernel)
        _untuned.pop(kernel, None)
        if not (kernel.filename and compat.AsyncCompile.use_process_pool()):
            return descend(kernel, *args, **kwargs)
        tuner, lookahead = kernel.coordesc_tuner, _Lookahead(kernel, later)
        kernel.coordesc_tuner = copy.copy(tuner)  # it shares the timings
        kernel.coordesc_tuner.compare_config = lookahead
        try:
            return descend(kernel, *args, **kwargs)
        finally:
            kernel.coordesc_tuner = tuner
            guess.remember(kernel, lookahead.path)
            if not (later or guess.is_split_trial(kernel)):
                finish_all()  # else wrong guesses would slow what follows, and write to the cache

    return wrapped


def _noting(precompile: Any) -> Any:
    @wraps(precompile)
    def wrapped(kernel: Any, *args: Any, **kwargs: Any) -> None:
        precompile(kernel, *args, **kwargs)
        if _will_descend(kernel):
            _untuned[kernel] = None

    return wrapped


@cache
def install() -> None:
    """For the rest of the process, as a kernel is tuned at its first launch."""
    kind = compat.CachingAutotuner
    if hasattr(kind, _METHOD) and compat.compile_triton_in_worker:
        setattr(kind, _METHOD, _side_by_side(getattr(kind, _METHOD)))
        kind.precompile = _noting(kind.precompile)
