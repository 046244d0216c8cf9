"""Lets processes compile side by side, and take turns on the GPU for every timing."""

import fcntl
import threading
from pathlib import Path
from typing import Any

from torch._inductor.runtime.benchmarking import benchmarker

from cutlass_templates.bench import timer


class _Turn:
    """A re-entrant lock for all the threads of all the processes that name one file."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("w")
        self._threads = threading.RLock()
        self._depth = 0

    def __enter__(self) -> None:
        self._threads.acquire()
        self._depth += 1
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            fcntl.flock(self._file, fcntl.LOCK_UN)
        self._threads.release()


def take_turns(path: Path) -> None:
    """From now on, in our benchmarker and in Inductor's alike."""
    turn = timer._lock = _Turn(path)
    theirs = benchmarker.benchmark_gpu

    def benchmark_gpu(*args: Any, **kwargs: Any) -> Any:
        with turn:
            return theirs(*args, **kwargs)

    benchmarker.benchmark_gpu = benchmark_gpu
