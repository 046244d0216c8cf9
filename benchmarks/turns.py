"""Lets processes compile side by side, and take turns on the GPU for their timings."""

import contextlib
import fcntl
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch._inductor.runtime.benchmarking import benchmarker

from cutlass_templates.bench import timer
from cutlass_templates.tune.gpu_benchmarker import GpuBenchmarker

#: Inductor takes the least of many times. Processes have the GPU in slices of about 2 ms, so some
#: launches of a kernel this short are never interrupted.
_SHORT_MS = 1.0


class _Turn:
    """A re-entrant lock for all the threads of all the processes that name one file."""

    def __init__(self, path: Path) -> None:
        self._file, self._queue = path.open("w"), path.with_suffix(".queue").open("w")
        self._threads = threading.RLock()
        self._depth = 0

    def __enter__(self, kind: int = fcntl.LOCK_EX) -> None:
        self._threads.acquire()
        self._depth += 1
        if self._depth == 1:
            fcntl.flock(self._queue, fcntl.LOCK_EX)  # or those who share could keep it for ever
            fcntl.flock(self._file, kind)
            fcntl.flock(self._queue, fcntl.LOCK_UN)

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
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
    """From now on. Our checks, and Inductor's timings of short kernels, share a turn."""
    turn = timer._lock = _Turn(path)
    theirs = benchmarker.benchmark_gpu

    def benchmark_gpu(*args: Any, **kwargs: Any) -> Any:
        with turn.shared():
            time_ms = theirs(*args, **kwargs)
        if time_ms < _SHORT_MS:
            return time_ms
        with turn:
            return theirs(*args, **kwargs)

    benchmarker.benchmark_gpu = benchmark_gpu
    GpuBenchmarker.check = turn.shared()(GpuBenchmarker.check)  # type: ignore[method-assign]
