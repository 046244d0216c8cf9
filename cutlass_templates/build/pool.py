"""Parallel builds. The work is in nvcc's processes, so threads are enough to drive them."""

import contextlib
import itertools
import math
import os
import threading
from collections.abc import Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil

from cutlass_templates import settings
from cutlass_templates.build import batch
from cutlass_templates.build.binaries import Binary, get_binary
from cutlass_templates.build.nvcc import BYTES_PER_BUILD, CompileJob, InterruptedBuildError
from cutlass_templates.errors import BuildError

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
        self._workers = 1
        self._pending: dict[str, Future[Binary]] = {}
        self._kinds: dict[str, Hashable] = {}
        #: The jobs that have not started, by their keys: those that are waited for, and the rest.
        self._needed: dict[str, CompileJob] = {}
        self._foreseen: dict[str, CompileJob] = {}
        #: Each job gives the workers a turn. These are withheld while jobs gather into batches.
        self._gatherers = self._turns = 0
        self._memory = threading.Condition()
        self._budget_bytes, self._taken_bytes, self._is_exiting = math.inf, 0, False

    def submit(self, job: CompileJob) -> Future[Binary]:
        with self._lock:
            future = self.prefetch(job)
            if self._foreseen.pop(job.key, None):
                self._needed[job.key] = job
            self._give_turns()
            return future

    def prefetch(self, job: CompileJob) -> Future[Binary]:
        with self._lock:
            if (future := self._pending.get(job.key)) is None or future.done():
                if self._executor is None:
                    self._workers = worker_count()
                    self._executor = ThreadPoolExecutor(self._workers, THREAD_PREFIX)
                    self._budget_bytes = math.inf if settings.jobs() else _free_bytes()
                future = self._pending[job.key] = Future()
                self._needed.pop(job.key, None)  # it is there if it was cancelled
                self._foreseen[job.key], self._kinds[job.key] = job, batch.kind(job)
                self._turns += 1
                if not self._gatherers or self._share() >= 2 * batch.MAX_JOBS:
                    self._give_turns()
            return future

    @contextlib.contextmanager
    def gathering(self) -> Iterator[None]:
        with self._lock:
            self._gatherers += 1
        try:
            yield
        finally:
            with self._lock:
                self._gatherers -= 1
                self._give_turns()

    def _share(self) -> int:
        """Of the unfinished jobs, for each worker."""
        return math.ceil(len(self._pending) / self._workers)

    def _give_turns(self) -> None:
        while self._executor and self._turns:
            self._turns -= 1
            self._executor.submit(self._build_next)

    def _take(self) -> dict[CompileJob, Future[Binary]]:
        """The next job, and as many of its kind as leave every other worker its share."""
        with self._lock:
            if not (waiting := self._needed or self._foreseen):
                return {}  # each job has a turn, and an earlier batch may have taken it
            # Even batches are no more than full ones and a rest, and the first ends sooner.
            count = math.ceil(self._share() / math.ceil(self._share() / batch.MAX_JOBS))
            kind = self._kinds[next(iter(waiting))]
            keys = [*itertools.islice((x for x in waiting if self._kinds[x] == kind), count)]
            return {waiting.pop(key): self._pending[key] for key in keys}

    def _build_next(self) -> None:
        taken = self._take()
        futures = {job: x for job, x in taken.items() if x.set_running_or_notify_cancel()}
        try:
            with self._memory_for(futures):
                self._build(futures)
        except BaseException as error:
            for future in (x for x in futures.values() if not x.done()):
                future.set_exception(error)
        with self._lock:
            for job, future in taken.items():
                if self._pending.get(job.key) is future:
                    del self._pending[job.key], self._kinds[job.key]

    def _build(self, futures: Mapping[CompileJob, Future[Binary]]) -> None:
        for job, binary in batch.build([*futures]) if len(futures) > 1 else ():
            futures[job].set_result(binary)
            self._refuse_at_exit()
        for job in [job for job, future in futures.items() if not future.done()]:
            self._refuse_at_exit()
            try:
                futures[job].set_result(get_binary(job))
            except BuildError as error:
                futures[job].set_exception(error)

    def _refuse_at_exit(self) -> None:
        if self._is_exiting:
            raise InterruptedBuildError("a kernel was not built, as the process is ending")

    @contextlib.contextmanager
    def _memory_for(self, jobs: Iterable[CompileJob]) -> Iterator[None]:
        """Waits until there is enough. A job that is larger than the budget runs alone."""
        wanted = max((job.memory_bytes for job in jobs), default=0)
        with self._memory:
            while wanted and self._taken_bytes and self._taken_bytes + wanted > self._budget_bytes:
                self._memory.wait()
            self._taken_bytes += wanted
        try:
            self._refuse_at_exit()
            yield
        finally:
            with self._memory:
                self._taken_bytes -= wanted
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
#: A context for a run of prefetches. Without it each idle worker would take one job, and no batch.
gathering = _pool.gathering
