"""Loads a shared library of the collective family, and calls its C interface."""

import ctypes
import os
import struct
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from cuda.bindings import driver as cu

from cutlass_templates.build.binaries import Binary, get_binary
from cutlass_templates.build.nvcc import CompileJob
from cutlass_templates.errors import DeviceError
from cutlass_templates.runtime import driver
from cutlass_templates.runtime.launch import slots, tma_view
from cutlass_templates.runtime.tensors import Binding
from cutlass_templates.spec import launch as spec
from cutlass_templates.spec.collective import AlignedArg
from cutlass_templates.spec.epilogue import to_fp32
from cutlass_templates.spec.problem import GemmProblem

_PACK_POINTER = struct.Struct("Q").pack_into


def _path_of(binary: Binary) -> str:
    """A binary that the disk would not take is loaded from memory."""
    if binary.path:
        return str(binary.path)
    descriptor = os.memfd_create("kernel.so")  # it stays open, or the loader would confuse two
    with open(descriptor, "wb", closefd=False) as file:
        file.write(binary.cubin)
    return f"/proc/self/fd/{descriptor}"


@cache
def open_library(job: CompileJob) -> ctypes.CDLL:
    """It is never closed, since a CUDA graph may refer to its kernel."""
    try:
        library = ctypes.CDLL(_path_of(get_binary(job)))
    except OSError as error:
        raise DeviceError(f"cannot load {job.name}: {error}") from error
    library.ct_prepare.restype = library.ct_launch.restype = ctypes.c_char_p
    library.ct_launch.argtypes = (ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
    return library


@cache
def _prepared(job: CompileJob, index: int) -> ctypes.CDLL:
    device = driver.describe(index)
    if job.arch != device.arch:
        raise DeviceError(f"{job.name} is for {job.arch}, but {device.name} is {device.arch}")
    library = open_library(job)
    with driver.pushed_context(index):
        if error := library.ct_prepare():
            raise DeviceError(f"cannot load {job.name} on {device.name}: {error.decode()}")
    return library


def _strides(arg: spec.TensorArg, binding: Binding, size_bytes: int) -> Sequence[int]:
    view = tma_view(arg, binding)
    if isinstance(arg, AlignedArg) and (found := view.tma_strides_bytes(size_bytes, arg.alignment_bytes)):
        return found[1] // size_bytes, found[0] // size_bytes, 1
    return view.strides


class LibraryLauncher:
    """A library's `Params` for one binding. A call changes pointers and numbers."""

    def __init__(
        self,
        problem: GemmProblem,
        job: CompileJob,
        launch: spec.Launch,
        runtime_values: Mapping[str, Any],
        bindings: Sequence[Binding],
        values: Sequence[Any],
    ) -> None:
        (binding,) = bindings
        self._name = job.name
        self._index = binding.device.index
        self._context = int(driver.primary_context(self._index))
        self._sm_count = driver.describe(self._index).sm_count
        self._launch = _prepared(job, self._index).ct_launch
        self._lock = threading.Lock()

        offsets, size = spec.field_offsets(launch.args)
        self._buffer = ctypes.create_string_buffer(size)
        self._pointers: list[tuple[int, int]] = []
        self._numbers: list[tuple[int, int]] = []
        self._pack_number = struct.Struct("d" if problem.graph.is_wide else "f").pack_into
        self._round = float if problem.graph.is_wide else to_fp32
        positions = {x.field: at for at, (_, x) in enumerate(slots(problem, 1))}
        known = {**binding.sizes, **runtime_values}
        for arg, at in zip(launch.args, offsets, strict=True):
            if isinstance(arg, spec.TensorArg):
                position = positions[arg.source]
                strides = _strides(arg, binding, values[position].dtype.itemsize)
                struct.pack_into(spec.TENSOR_FORMAT, self._buffer, at, 0, *strides)
                self._pointers.append((position, at))
            elif isinstance(arg, spec.ArgInfo) and arg.name in known:
                struct.pack_into(spec.SCALAR_FORMATS[arg.ty], self._buffer, at, known[arg.name])
            else:
                self._numbers.append((positions[arg.name], at))

    def __call__(self, values: Sequence[Any]) -> None:
        """Launches on torch's current stream of the tensors' device."""
        if int(cu.cuCtxGetCurrent()[1]) != self._context:
            with driver.pushed_context(self._index):
                return self(values)
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        buffer = self._buffer
        with self._lock:
            for position, at in self._pointers:
                _PACK_POINTER(buffer, at, values[position].data_ptr())
            for position, at in self._numbers:
                self._pack_number(buffer, at, self._round(values[position]))
            error = self._launch(buffer, self._sm_count, stream)
        if error:
            raise DeviceError(f"cannot launch {self._name}: {error.decode()}")
