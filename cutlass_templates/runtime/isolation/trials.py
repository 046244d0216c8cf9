"""Which binaries must first run in the worker, and what comes of it."""

import array
import contextlib
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from cutlass_templates import log, settings
from cutlass_templates.build.binaries import Binary, find_binary
from cutlass_templates.build.nvcc import CompileJob
from cutlass_templates.errors import DeviceError
from cutlass_templates.runtime import calls, driver, packing
from cutlass_templates.runtime.isolation import supervisor, worker
from cutlass_templates.runtime.packed_weight import PackedWeight
from cutlass_templates.runtime.tensors import Binding
from cutlass_templates.spec.problem import Argument, GemmProblem

#: An empty file beside a binary that has passed. It goes when the binary is built again.
MARK = "has-run"
#: The time limit grows by what the slowest kernel that is worth having would need.
SLOWEST_MULTIPLY_ADDS_PER_S = 10**11
#: On some GPUs, TMA may touch this much from the start of a tensor, however small that is.
_TMA_WINDOW_BYTES = 2**17
_MAX_OFFSETS_SPAN = 2**18

#: By a job's key: whether its binary has run, here or elsewhere.
_has_run: dict[str, bool] = {}
_is_insisting = ContextVar("is_insisting", default=False)


class TrialError(DeviceError):
    """The kernel trapped, hung or crashed in the worker."""


def vouch(job: CompileJob) -> None:
    """For the winner of a past search. If its binary must be built again, that one has not run."""
    if job.key not in _has_run and not settings.frozen():
        _has_run[job.key] = find_binary(job) is not None


@contextlib.contextmanager
def insisting() -> Iterator[None]:
    """Even a binary that has run gets a trial, since it may fault only at these sizes."""
    token = _is_insisting.set(True)
    try:
        yield
    finally:
        _is_insisting.reset(token)


def _are_on() -> bool:
    return settings.trial_seconds() > 0 and not settings.frozen()


def is_due(job: CompileJob) -> bool:
    if _is_insisting.get():
        return _are_on()
    if _has_run.get(job.key) or not _are_on():
        return False
    binary = find_binary(job)
    with contextlib.suppress(OSError):
        if binary and binary.path and binary.path.with_name(MARK).exists():
            _has_run[job.key] = True
            return False
    return True


@contextlib.contextmanager
def expecting(index: int | None) -> Iterator[None]:
    """Starts that GPU's worker, so that it is ready when the builds are, and keeps it."""
    if index is not None and _are_on():
        supervisor.of_gpu(index).start()
    with supervisor.keeping_workers():
        yield


def _even_offsets(binding: Binding, axis: str = "m") -> bytes:
    """Empty for offsets that lie far apart. The filler then gives the first group every row."""
    if binding.views["offsets"].span > _MAX_OFFSETS_SPAN:
        return b""
    groups, rows = binding.sizes["batch"], binding.sizes[axis]
    stride = binding.views["offsets"].strides[0]
    ends = (rows * (group + 1) // groups for group in range(groups))
    return array.array("i", [end for end in ends for _ in range(max(1, stride))]).tobytes()


def _stand_in(
    problem: GemmProblem, argument: Argument, binding: Binding, value: Any, least_bytes: int
) -> worker.Buffer | float:
    if argument.dtype is None:
        return float(value)
    size_bytes = binding.views[argument.field].span * argument.dtype.size_bytes
    axis = "m" if problem.format.has_row_groups else "k"
    return worker.Buffer(
        max(least_bytes, value._packed.numel() if isinstance(value, PackedWeight) else size_bytes),
        value.data_ptr() % worker.BLOCK_BYTES,
        argument.role == "output",
        _even_offsets(binding, axis) if argument.role == "offsets" else b"",
    )


def _limit_s(problem: GemmProblem, bindings: Sequence[Binding]) -> float:
    names = ("m", "n") if problem.grouped else ("batch", "m", "n")
    multiply_adds = sum(
        math.prod(each.sizes[name] for name in (*names, depth))
        for each in bindings
        for depth in ("k", *problem._added_sizes)
    )
    return settings.trial_seconds() + multiply_adds / SLOWEST_MULTIPLY_ADDS_PER_S


def _mark(binary: Binary) -> None:
    """The caches beneath the writable one are never touched."""
    if binary.path and binary.path.is_relative_to(settings.cache_dir()):
        with contextlib.suppress(OSError):
            binary.path.with_name(MARK).touch()


def run(
    job: CompileJob,
    binary: Binary,
    problem: GemmProblem,
    bindings: Sequence[Binding],
    values: Sequence[Any],
    layout: calls.Layout,
    geometry: calls.Geometry | None,
    entry: str = "",
) -> None:
    """Raises TrialError unless this process may go on to launch the kernel."""
    index = bindings[0].device.index
    pairs = zip(packing.slots(problem, len(bindings)), values, strict=True)
    least_bytes = _TMA_WINDOW_BYTES if geometry is None or layout.maps else 0
    stand_ins = [
        _stand_in(problem, x.argument, bindings[x.member], value, least_bytes) for x, value in pairs
    ]
    sm_count = driver.describe(index).sm_count
    trial = worker.Trial(job.name + entry, binary.cubin, layout, geometry, sm_count, stand_ins)
    try:
        word, text = supervisor.of_gpu(index).ask(trial, _limit_s(problem, bindings))
    except supervisor.NoWorkerError as error:
        what = "new kernels run with no trial in a separate process"
        log.warn_once(f"{what}, since {error}", topic=what)
        _has_run[job.key] = True
        return
    log.counters["tried"] += 1
    if word == worker.FAULTED:
        raise TrialError(f"{job.name} failed its trial in a separate process: {text}")
    if word == worker.PASSED:  # a launch that was refused there is refused here too
        _has_run[job.key] = True
        _mark(binary)
