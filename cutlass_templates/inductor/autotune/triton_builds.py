"""Has Inductor's workers leave single configs of its kernels in Triton's cache."""

import runpy
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any

from cutlass_templates import compat, settings

#: One of Inductor's `CachingAutotuner`s, and a `triton.Config` for it.
Build = tuple[Any, Any]

#: These say where a worker finds ptxas and the caches, and may have changed since it started.
_VARIABLES = ("TRITON_", "TORCHINDUCTOR_CACHE_DIR")
#: Inductor itself builds any config that is not ready by then, or that a worker failed to build.
_LIMIT_S = 60

_started: set[int] = set()
_running: dict[int, Future[None]] = {}


def _with_only(config: Any, path: str, name: str) -> Any:
    kernel = runpy.run_path(path)[name]
    kernel.configs = [config]
    return kernel


def _build(config: Any, path: str, name: str, variables: dict[str, str]) -> None:
    """Runs in a worker."""
    compat.compile_triton_in_worker(partial(_with_only, config, path, name), variables, {})


def _unfinished() -> list[Future[None]]:
    for key, future in list(_running.items()):
        if future.done():
            _running.pop(key, None)
    return list(_running.values())


def finish_all() -> None:
    wait(_unfinished(), _LIMIT_S)


class Builder:
    """Builders share what they have started. Kernels with one source share their builds."""

    def __init__(self) -> None:
        environment = settings.environment()
        self._variables = {k: v for k, v in environment.items() if k.startswith(_VARIABLES)}

    def _start(self, kernel: Any, config: Any) -> Future[None] | None:
        key = hash((kernel.fn.src, str(kernel.triton_meta), str(config), *self._variables.items()))
        if key not in _started:
            _started.add(key)
            _running[key] = compat.AsyncCompile.process_pool().submit(
                _build, config, kernel.filename, kernel.fn.__name__, self._variables
            )
        return _running.get(key)

    def start(self, builds: Iterable[Build]) -> None:
        for each in builds:
            self._start(*each)

    def finish(self, build: Build, guesses: Iterator[Build]) -> None:
        """Waits for one build, and starts `guesses` while under half of the workers are busy.

        A build cannot be cancelled, so the other half is kept for those that are needed.
        """
        future, deadline = self._start(*build), time.monotonic() + _LIMIT_S
        workers = compat.config.compile_threads // 2
        while True:
            while len(_unfinished()) < workers and (guess := next(guesses, None)):
                self._start(*guess)
            others, left_s = _unfinished(), deadline - time.monotonic()
            if not future or future.done() or left_s <= 0:
                return
            wait([future, *others], left_s, FIRST_COMPLETED)
