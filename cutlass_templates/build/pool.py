"""Parallel builds. The work is in nvcc's processes, so threads are enough to drive them."""

import math
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil

from cutlass_templates import settings
from cutlass_templates.build.binaries import Binary, get_binary
from cutlass_templates.build.nvcc import BYTES_PER_BUILD, CompileJob, InterruptedBuildError

THREAD_PREFIX = "nvcc"
_CGROUP = Path("/sys/fs/cgroup")


def _cgroup_limits(name: str) -> list[int]:
    """A container's limits, which the system's own counts ignore. Empty when there are none."""
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []


def _free_bytes() -> int:
    return min([int(psutil.virtual_memory().available), *_cgroup_limits("memory.max")])


def worker_count() -> int:
    if jobs := settings.jobs():
        return jobs
    cores = len(os.sched_getaffinity(0))
    if quota := _cgroup_limits("cpu.max"):
        cores = min(cores, quota[0] // quota[1])
    return max(1, min(cores, _free_bytes() // BYTES_PER_BUILD))


class _Pool:
    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)  # a child has none of the threads
        # An executor finishes its queue before `atexit` runs. This hook comes earlier, so that an
        # exit or a Ctrl-C does not wait for builds that nobody needs any more.
        threading._register_atexit(self._cancel_all)  # type: ignore[attr-defined]

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._executor: ThreadPoolExecutor | None = None
        self._pending: dict[str, Future[Binary]] = {}
        #: The jobs that have not started, by their keys: those that are waited for, and the rest.
        self._needed: dict[str, CompileJob] = {}
        self._foreseen: dict[str, CompileJob] = {}
        self._memory = threading.Condition()
        self._budget_bytes, self._taken_bytes, self._is_exiting = math.inf, 0, False

    def submit(self, job: CompileJob) -> Future[Binary]:
        with self._lock:
            future = self.prefetch(job)
            if self._foreseen.pop(job.key, None):
                self._needed[job.key] = job
            return future

    def prefetch(self, job: CompileJob) -> Future[Binary]:
        with self._lock:
            if (future := self._pending.get(job.key)) is None or future.done():
                if self._executor is None:
                    self._executor = ThreadPoolExecutor(worker_count(), THREAD_PREFIX)
                    self._budget_bytes = math.inf if settings.jobs() else _free_bytes()
                self._executor.submit(self._build_next)
                future = self._pending[job.key] = Future()
                self._needed.pop(job.key, None)  # it is there if it was cancelled
                self._foreseen[job.key] = job
            return future

    def _build_next(self) -> None:
        with self._lock:
            if not (waiting := self._needed or self._foreseen):
                return  # a job that was cancelled and submitted again has two turns
            job = waiting.pop(next(iter(waiting)))
            future = self._pending[job.key]
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(self._build(job))
        except BaseException as error:
            future.set_exception(error)
        with self._lock:
            if self._pending.get(job.key) is future:
                del self._pending[job.key]

    def _build(self, job: CompileJob) -> Binary:
        """Waits until there is memory for it. One that is larger than the budget runs alone."""
        with self._memory:
            while self._taken_bytes and self._taken_bytes + job.memory_bytes > self._budget_bytes:
                self._memory.wait()
            if self._is_exiting:
                raise InterruptedBuildError(f"{job.name} was not built, as the process is ending")
            self._taken_bytes += job.memory_bytes
        try:
            return get_binary(job)
        finally:
            with self._memory:
                self._taken_bytes -= job.memory_bytes
                self._memory.notify_all()

    def _cancel_all(self) -> None:
        self._is_exiting = True
        for future in list(self._pending.values()):
            future.cancel()


_pool = _Pool()
#: Starts to build a job, unless that is under way. A failure is not remembered.
submit = _pool.submit
#: The same for a job that nobody waits for yet. All those that are submitted go before it.
prefetch = _pool.prefetch
