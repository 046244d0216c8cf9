"""Loads a binary on one GPU, and launches it on torch's tensors and streams."""

import ctypes
import threading
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from cuda.bindings import driver as cu

from cutlass_templates import compat
from cutlass_templates.build.binaries import get_binary
from cutlass_templates.build.library import LibraryJob
from cutlass_templates.build.nvcc import CompileJob
from cutlass_templates.errors import CantImplementError, DeviceError, TooFewSMsError
from cutlass_templates.runtime import append, calls, driver, packing
from cutlass_templates.runtime.hardware import HardwareInfo
from cutlass_templates.runtime.isolation import trials
from cutlass_templates.runtime.tensors import Binding
from cutlass_templates.spec import launch as spec
from cutlass_templates.spec.problem import GemmProblem


class LoadedKernel:
    """A cubin in one GPU's context. It is never unloaded, since a CUDA graph may refer to it."""

    def __init__(self, job: CompileJob, launch: spec.Launch, index: int) -> None:
        self.binary = get_binary(job)
        with driver.pushed_context(index):
            status, module = cu.cuModuleLoadData(self.binary.cubin)
            if status:
                raise DeviceError(
                    f"the driver refused {job.name} ({status.name}). It supports CUDA "
                    "{}.{}; {}".format(*driver.version(), calls.NEWER_NVCC_CURE)
                )
            self.function = calls.find_function(module, job.name + spec.entry_suffix(launch))
            calls.allow(self.function, launch.smem_bytes, launch.cluster)
            self.resident_clusters = HardwareInfo(index)._resident_clusters(
                self.function, launch.threads, launch.smem_bytes, launch.cluster
            )
        if not self.resident_clusters:
            name = driver.describe(index).name
            raise CantImplementError(f"one cluster of {job.name} does not fit {name}")


_kernels: dict[tuple[str, int, int, int, int], LoadedKernel] = {}


def load_kernel(job: CompileJob, launch: spec.Launch, index: int) -> LoadedKernel:
    function = job.key + spec.entry_suffix(launch)
    key = (function, launch.threads, launch.smem_bytes, launch.cluster, index)
    return _kernels.get(key) or _kernels.setdefault(key, LoadedKernel(job, launch, index))


@cache
def open_library(job: CompileJob) -> ctypes.CDLL:
    """It is never closed, since a CUDA graph may refer to its kernel."""
    binary = get_binary(job)
    return calls.load_library(job.name, binary.cubin, binary.path)


class Launcher:
    """A kernel bound to sizes and strides. A call changes pointers and numbers.

    `values` are in the order of `packing.slots`. Making one gives the binary its trial, if due.
    """

    def __init__(
        self,
        problem: GemmProblem,
        job: CompileJob,
        launch: spec.Launch,
        runtime_values: Mapping[str, Any],
        bindings: Sequence[Binding],
        values: Sequence[Any],
    ) -> None:
        self._index = index = bindings[0].device.index
        device = driver.describe(index)
        if job.arch != device.arch:
            raise DeviceError(f"{job.name} is for {job.arch}, but {device.name} is {device.arch}")
        self._context = int(driver.primary_context(index))
        self._lock = threading.Lock()
        teams = [each.team for each in launch.args if isinstance(each, spec.WorkspaceArg)]
        #: The SMs that it needs at once. Any green context has two.
        self._least_sms = max([launch.cluster, *teams])
        is_due = trials.is_due(job)
        #: Whether a capture has put the trial off. Such a launcher must not be kept.
        self.is_untried = is_due and driver.is_capturing(index)
        is_due = is_due and not self.is_untried

        with trials.expecting(index if is_due else None):
            geometry = None
            if isinstance(job, LibraryJob):
                layout = packing.layout(problem, launch, runtime_values, bindings)
            else:
                kernel = load_kernel(job, launch, index)
                resident = kernel.resident_clusters
                geometry = packing.geometry(launch, bindings, resident)
                grid = geometry.grid
                layout = packing.layout(problem, launch, runtime_values, bindings, grid, resident)
            if is_due:
                suffix = spec.entry_suffix(launch)
                binary = kernel.binary if geometry else get_binary(job)
                trials.run(job, binary, problem, bindings, values, layout, geometry, suffix)

        with driver.pushed_context(index):
            self._params = params = calls.Params(layout, values)
            if geometry:
                self._enqueue = calls.kernel_enqueue(job.name, kernel.function, geometry, params)
            else:
                library = open_library(job)
                self._enqueue = calls.library_enqueue(job.name, library, device.sm_count, params)
        self._workspaces = [
            (partial(torch.empty, (size,), dtype=torch.uint8, device=bindings[0].device), at)
            for size, at in layout.workspaces
        ]
        self._append_offsets = packing.append_offsets(launch, len(bindings))

    def __call__(self, values: Sequence[Any], appends: Sequence[bytes] = ()) -> None:
        """Launches on torch's current stream of the tensors' device.

        `appends` is empty, or has a `ct::Append` for each member.
        """
        is_primary = int(cu.cuCtxGetCurrent()[1]) == self._context
        if not is_primary and not driver.is_in_green_context(self._index):
            with driver.pushed_context(self._index):
                return self(values, appends)
        stream = compat.current_raw_stream(self._index)
        if self._least_sms > 2 and (stream or not is_primary):
            found = driver.partition_sm_count(stream)
            if found and found < self._least_sms:
                raise TooFewSMsError(
                    f"its split-K needs {self._least_sms} SMs, and the green context has {found}"
                )
        with self._lock:  # the driver copies the parameters before the launch returns
            self._params.fill(values)
            for allocate, at in self._workspaces:
                workspace = allocate()  # torch gives it out again only to later work on this stream
                self._params.point(at, workspace.data_ptr())
            for member, at in enumerate(self._append_offsets):
                self._params.write(at, appends[member] if appends else append.NOTHING)
            self._enqueue(stream)
