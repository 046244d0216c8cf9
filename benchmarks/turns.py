"""Lets processes compile side by side, and take turns on the GPU for their timings."""

import contextlib
import fcntl
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.select_algorithm import AlgorithmSelectorCache

from cutlass_templates.bench import timer
from cutlass_templates.tune.gpu_benchmarker import GpuBenchmarker

#: Inductor takes the least of many times. Processes have the GPU in slices of about 2 ms, so some
#: launches of a kernel this short are never interrupted.
_SHORT_MS = 1.0
#: How long Inductor times one kernel. Its own 25 would keep the other jobs waiting longer.
_TIMING_MS = 8


class _Turn:
    """A re-entrant lock for all the threads of all the processes that name one file."""

    def __init__(self, path: Path) -> None:
        self._file, self._queue = path.open("w"), path.with_suffix(".queue").open("w")
        self._threads = threading.RLock()
        self.depth = 0

    def __enter__(self, kind: int = fcntl.LOCK_EX) -> None:
        self._threads.acquire()
        self.depth += 1
        if self.depth == 1:
            fcntl.flock(self._queue, fcntl.LOCK_EX)  # or those who share could keep it for ever
            fcntl.flock(self._file, kind)
            fcntl.flock(self._queue, fcntl.LOCK_UN)

    def __exit__(self, *_: object) -> None:
        self.depth -= 1
        if not self.depth:
            fcntl.flock(self._file, fcntl.LOCK_UN)
        self._threads.release()

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        self.__enter__(fcntl.LOCK_SH)
        try:
            yield
        finally:
            self.__exit__()


def take_turns(path: Path) -> None:
    """From now on. Our checks, and Inductor's timings of short kernels, share a turn.

    A search of GEMMs takes one turn for all its choices, or each would wait for every other job.
    """
    turn = timer._lock = _Turn(path)
    time_one = partial(benchmarker.benchmark_gpu, max_benchmark_duration=_TIMING_MS)
    time_all = AlgorithmSelectorCache.benchmark_choices

    def benchmark_gpu(*args: Any, **kwargs: Any) -> Any:
        is_in_search = turn.depth > 0
        with turn.shared():
            time_ms = time_one(*args, **kwargs)
        if time_ms < _SHORT_MS or is_in_search:
            return time_ms
        with turn:
            return time_one(*args, **kwargs)

    def benchmark_choices(choices: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if not any(each.name.startswith("cutlass_") for each in choices):
            with turn.shared():
                if min(time_all(choices[:1], *args, **kwargs).values(), default=0) < _SHORT_MS:
                    return time_all(choices, *args, **kwargs)
        with turn:
            return time_all(choices, *args, **kwargs)

    benchmarker.benchmark_gpu = benchmark_gpu
    AlgorithmSelectorCache.benchmark_choices = staticmethod(benchmark_choices)  # type: ignore[method-assign,assignment]
    GpuBenchmarker.check = turn.shared()(GpuBenchmarker.check)  # type: ignore[method-assign]
