"""Starts, asks and ends the trial workers: one process for each GPU, for as long as it has work."""

import atexit
import contextlib
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Pipe
from pathlib import Path

from cutlass_templates import log, settings
from cutlass_templates.errors import DeviceError
from cutlass_templates.runtime import driver
from cutlass_templates.runtime.isolation import worker

#: A worker's context takes about half a GB of the GPU, and a new one takes about a second.
IDLE_S = 15.0
#: For a worker to start, or to load a binary.
SETUP_LIMIT_S = 60.0
#: How long a worker that could not start is not tried again.
RETRY_S = 60.0
_EXIT_WAIT_S = 10.0
_LAST_WORDS_BYTES = 400
_ENDED, _SILENT = -1, -2
#: The signals of a user or of the system, which are no fault of a kernel.
_OUTSIDE_SIGNALS = (-signal.SIGKILL, -signal.SIGTERM)

_PROGRAM = """
import sys
sys.path[:] = sys.argv[3:]
from cutlass_templates.runtime.isolation.worker import serve
serve(int(sys.argv[1]), int(sys.argv[2]))
"""


class NoWorkerError(DeviceError):
    """The trial could not be held, through no fault of the kernel."""


def _import_path() -> list[str]:
    paths = [str(Path(each).absolute()) for each in sys.path]
    home = str(Path(__file__).absolute().parents[3])
    return paths if home in paths else [home, *paths]


class _Process:
    def __init__(self, index: int) -> None:
        visible = {"CUDA_VISIBLE_DEVICES": driver.shareable_id(index)}
        self.is_ready = False
        self._connection, theirs = Pipe()
        with theirs:
            self._errors = os.fdopen(os.memfd_create("stderr"), "rb")
            ids = (str(theirs.fileno()), str(os.getpid()))
            self.popen = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *ids, *_import_path()],
                env=settings.environment() | visible,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent
            )
        log.logger().debug("started a trial worker for GPU %d", index)

    def send(self, trial: worker.Trial) -> None:
        with contextlib.suppress(OSError):  # `receive` tells of its end
            self._connection.send(trial)

    def receive(self, limit_s: float) -> tuple[int, str]:
        try:
            if not self._connection.poll(limit_s):
                return _SILENT, f"it did not finish in {limit_s:.3g} s"
            reply: tuple[int, str] = self._connection.recv()
        except (EOFError, OSError):
            return _ENDED, self._ending()
        return reply

    def _ending(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(_EXIT_WAIT_S)
        code, file = self.popen.returncode or 0, self._errors.fileno()
        start = max(0, os.fstat(file).st_size - _LAST_WORDS_BYTES)
        words = os.pread(file, _LAST_WORDS_BYTES, start).decode(errors="replace").splitlines()[-1:]
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"
        return ": ".join([f"the process ended with {how}", *words])

    def end(self) -> None:
        self.popen.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(_EXIT_WAIT_S)
        self._connection.close()
        self._errors.close()


class Supervisor:
    """Of one GPU's worker. Threads take turns."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._lock = threading.RLock()
        self.process: _Process | None = None
        self._used_at = time.monotonic()
        self._failure = ("", -math.inf)  # why no worker would start, and when

    def start(self) -> None:
        """Waits for nothing, and leaves any failure for `ask` to report."""
        if self._lock.acquire(blocking=False):
            try:
                with contextlib.suppress(NoWorkerError):
                    self._started()
            finally:
                self._lock.release()

    def ask(self, trial: worker.Trial, limit_s: float) -> tuple[int, str]:
        """PASSED, REFUSED or FAULTED, with the reason."""
        with self._lock:
            for may_repeat in (True, False):
                word, text = _SILENT, ""
                try:
                    process = self._ready()
                    process.send(trial)
                    word, text = process.receive(SETUP_LIMIT_S)
                    if word == worker.LAUNCHING:
                        word, text = process.receive(limit_s)
                finally:
                    self._used_at = time.monotonic()
                    if word not in (worker.PASSED, worker.REFUSED, worker.UNABLE):
                        self.stop()
                if word == worker.UNABLE:
                    raise NoWorkerError(text)
                was_killed = word == _ENDED and process.popen.returncode in _OUTSIDE_SIGNALS
                if not (was_killed and may_repeat):
                    break
            return (worker.FAULTED if word in (_ENDED, _SILENT) else word), text

    def stop(self) -> None:
        with self._lock:
            if process := self.process:
                self.process = None
                process.end()

    def _cannot_start(self, reason: str) -> NoWorkerError:
        self._failure = (reason, time.monotonic())
        return NoWorkerError(reason)

    def _started(self) -> _Process:
        self._used_at = time.monotonic()
        if self.process and self.process.is_ready and self.process.popen.poll() is not None:
            self.stop()
        if self.process is None:
            reason, failed_at = self._failure
            if time.monotonic() < failed_at + RETRY_S:
                raise NoWorkerError(reason)
            try:
                self.process = _Process(self._index)
            except (OSError, DeviceError) as error:
                raise self._cannot_start(str(error)) from error
            threading.Thread(target=self._end_when_idle, args=(self.process,), daemon=True).start()
        return self.process

    def _ready(self) -> _Process:
        process = self._started()
        if not process.is_ready:
            word, text = process.receive(SETUP_LIMIT_S)
            if word != worker.READY:
                raise self._cannot_start(text)
            process.is_ready = True
        return process

    def _end_when_idle(self, process: _Process) -> None:
        while self.process is process:
            time.sleep(IDLE_S / 10)
            with self._lock:
                if _keepers:
                    self._used_at = time.monotonic()
                elif self.process is process and time.monotonic() > self._used_at + IDLE_S:
                    self.stop()


_supervisors: dict[int, Supervisor] = {}
_keepers: set[object] = set()


def of_gpu(index: int) -> Supervisor:
    return _supervisors.get(index) or _supervisors.setdefault(index, Supervisor(index))


@contextlib.contextmanager
def keeping_workers() -> Iterator[None]:
    """No worker counts as idle meanwhile. None is started."""
    _keepers.add(keeper := object())
    try:
        yield
    finally:
        _keepers.discard(keeper)


def stop_all() -> None:
    """Gives their memory back now. The next trial starts a new one."""
    for each in list(_supervisors.values()):
        each.stop()


@atexit.register
def _kill_all() -> None:
    """Takes no lock, since a daemon thread may be in a trial."""
    for each in list(_supervisors.values()):
        if process := each.process:
            process.popen.kill()


def _disown() -> None:
    _supervisors.clear()
    _keepers.clear()


os.register_at_fork(after_in_child=_disown)
