"""Loads a binary on one GPU, and packs and launches its parameters."""

import ctypes
import math
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import sympy
import torch
from cuda.bindings import driver as cu

from cutlass_templates.build.binaries import get_binary
from cutlass_templates.build.nvcc import CompileJob
from cutlass_templates.errors import CantImplementError, DeviceError, InvalidInputError
from cutlass_templates.runtime import driver
from cutlass_templates.runtime.driver import check
from cutlass_templates.runtime.hardware import HardwareInfo
from cutlass_templates.runtime.tensors import Binding, View
from cutlass_templates.spec import launch as spec
from cutlass_templates.spec.epilogue import to_fp32
from cutlass_templates.spec.problem import Argument, GemmProblem

_PACK_POINTER = struct.Struct("Q").pack_into
_PACK_FLOAT = struct.Struct("f").pack_into


def _tma_type(problem: GemmProblem, arg: spec.TensorMapArg, tensor: torch.Tensor) -> Any:
    """TMA only moves bytes, but it can round to TF32, where the tensor cores would truncate."""
    is_operand = any(x.field == arg.source and x.role == "operand" for x in problem.inputs)
    rounds = is_operand and problem.dtype == "tf32"
    name = "TFLOAT32" if rounds else f"UINT{8 * tensor.element_size()}"
    return getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{name}")


def _launch_config(launch: spec.Launch, grid: Sequence[int], dependent: bool) -> Any:
    cluster, early = cu.CUlaunchAttribute(), cu.CUlaunchAttribute()
    cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x = launch.cluster
    cluster.value.clusterDim.y = cluster.value.clusterDim.z = 1
    early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    attributes = [cluster] * (launch.cluster > 1) + [early] * dependent

    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes = launch.smem_bytes
    config.attrs = attributes
    config.numAttrs = len(attributes)
    return config


class Kernel:
    """A binary in one GPU's context. It is never unloaded, since a CUDA graph may refer to it."""

    def __init__(self, job: CompileJob, launch: spec.Launch, index: int) -> None:
        device = driver.describe(index)
        if job.arch != device.arch:
            raise DeviceError(f"{job.name} is for {job.arch}, but {device.name} is {device.arch}")
        cubin = get_binary(job).cubin
        with driver.pushed_context(index):
            status, module = cu.cuModuleLoadData(cubin)
            if status:
                raise DeviceError(
                    f"the driver refused {job.name} ({status.name}). It supports CUDA "
                    "{}.{}; if nvcc is newer, update the driver or ".format(*driver.version())
                    + "set CUTLASS_TEMPLATES_NVCC to an older nvcc."
                )
            self.function = check(
                cu.cuModuleGetFunction(module, job.name.encode()),
                f'find the extern "C" kernel {job.name}',
            )
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(
                cu.cuFuncSetAttribute(self.function, limit, launch.smem_bytes),
                f"reserve {launch.smem_bytes} bytes of shared memory",
            )
            self.resident_clusters = HardwareInfo(index)._resident_clusters(
                self.function, launch.threads, launch.smem_bytes, launch.cluster
            )
        if not self.resident_clusters:
            raise CantImplementError(f"one cluster of {job.name} does not fit {device.name}")


_kernels: dict[tuple[str, int, int, int, int], Kernel] = {}


def load_kernel(job: CompileJob, launch: spec.Launch, index: int) -> Kernel:
    key = (job.key, launch.threads, launch.smem_bytes, launch.cluster, index)
    return _kernels.get(key) or _kernels.setdefault(key, Kernel(job, launch, index))


def tma_view(arg: spec.TensorMapArg | spec.TensorArg, binding: Binding) -> View:
    view = binding.views[arg.source]
    return view.transposed() if arg.transposed else view


class Slot(NamedTuple):
    """One value of a call, whose values are each member's inputs, then each member's outputs."""

    member: int
    argument: Argument


def slots(problem: GemmProblem, members: int) -> list[Slot]:
    sides = (problem.inputs, problem.outputs)
    return [Slot(member, each) for side in sides for member in range(members) for each in side]


def _evaluate(size: Any, binding: Binding, kernel: Kernel) -> int:
    if isinstance(size, int):
        return size
    known = {sympy.Symbol(name): sympy.Integer(value) for name, value in binding.sizes.items()}
    known[spec.RESIDENT_CLUSTERS] = sympy.Integer(kernel.resident_clusters)
    return int(size.xreplace(known))


def _grid(launch: spec.Launch, bindings: Sequence[Binding], kernel: Kernel) -> list[int]:
    grids = [[_evaluate(size, each, kernel) for size in launch.grid] for each in bindings]
    if len(grids) == 1:
        return grids[0]
    total = sum(grid[0] for grid in grids)
    is_persistent = launch.grid[0].has(spec.RESIDENT_CLUSTERS)
    return [min(total, kernel.resident_clusters * launch.cluster) if is_persistent else total]


class Launcher:
    """A kernel's parameters: one `Params` for each binding. A call changes pointers and numbers.

    `values` are in the order of `slots`. Those behind tensor maps are aligned.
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
        self._name = job.name
        self._index = bindings[0].device.index
        self._context = int(driver.primary_context(self._index))
        self._lock = threading.Lock()
        kernel = load_kernel(job, launch, self._index)
        self._function = kernel.function
        grid = _grid(launch, bindings, kernel)
        self._config = _launch_config(launch, grid, launch.dependent)
        self._stream = 0

        offsets, size = spec.field_offsets(launch.args)
        self._buffer = ctypes.create_string_buffer(size * len(bindings) + spec.TENSOR_MAP_BYTES)
        base = ctypes.addressof(self._buffer)
        start = spec.round_up(base, spec.TENSOR_MAP_BYTES)
        self._params = ctypes.c_void_p(start)
        self._params_address = ctypes.addressof(self._params)
        self._maps: list[list[Any]] = []  # [position, map, the address that it holds]
        self._pointers: list[tuple[int, int]] = []
        self._numbers: list[tuple[int, int]] = []
        self._workspaces: list[tuple[Callable[[], torch.Tensor], int]] = []

        positions = {(i, x.field): at for at, (i, x) in enumerate(slots(problem, len(bindings)))}
        for member, binding in enumerate(bindings):
            for arg, offset in zip(launch.args, offsets, strict=True):
                at = start - base + member * size + offset
                if isinstance(arg, spec.TensorMapArg):
                    tensor = values[position := positions[member, arg.source]]
                    kind = _tma_type(problem, arg, tensor)
                    tensor_map = self._encode(arg, kind, tma_view(arg, binding), tensor, base + at)
                    self._maps.append([position, tensor_map, tensor.data_ptr()])
                elif isinstance(arg, spec.TensorArg):
                    strides = tma_view(arg, binding).strides
                    struct.pack_into(spec.TENSOR_FORMAT, self._buffer, at, 0, *strides)
                    self._pointers.append((positions[member, arg.source], at))
                elif isinstance(arg, spec.WorkspaceArg):
                    if member == 0:  # siblings share it
                        shape = (math.prod(grid) * arg.value,)
                        options = {"dtype": torch.uint8, "device": binding.device}
                        self._workspaces.append((partial(torch.empty, shape, **options), at))
                elif isinstance(arg, spec.SizeArg):
                    self._pack(arg, at, _evaluate(arg.value, binding, kernel))
                elif arg.name in runtime_values:
                    self._pack(arg, at, runtime_values[arg.name])
                else:
                    self._numbers.append((positions[member, arg.name], at))

    def _pack(self, arg: spec.ArgInfo, at: int, value: Any) -> None:
        try:
            struct.pack_into(spec.SCALAR_FORMATS[arg.ty], self._buffer, at, value)
        except (struct.error, OverflowError) as error:
            raise InvalidInputError(f"{arg.name} is {value!r}, which is no {arg.ty}") from error

    def _encode(
        self, arg: spec.TensorMapArg, kind: Any, view: View, tensor: torch.Tensor, at: int
    ) -> Any:
        size_bytes = tensor.element_size()
        span = arg.box[0] * size_bytes
        swizzle = f"{span}B" if span in (32, 64, 128) else "NONE"
        with driver.pushed_context(self._index):
            result = cu.cuTensorMapEncodeTiled(
                kind,
                3,
                tensor.data_ptr(),
                [cu.cuuint64_t(size) for size in reversed(view.shape)],
                [cu.cuuint64_t(stride) for stride in view.tma_strides_bytes(size_bytes) or ()],
                [cu.cuuint32_t(size) for size in (*arg.box, 1)],
                [cu.cuuint32_t(1)] * 3,
                cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
                cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        encoded = check(result, f"describe {arg.source} {view} to TMA")
        ctypes.memmove(at, encoded.getPtr(), spec.TENSOR_MAP_BYTES)
        return cu.CUtensorMap(_ptr=at)

    def __call__(self, values: Sequence[Any]) -> None:
        """Launches on torch's current stream of the tensors' device."""
        if int(cu.cuCtxGetCurrent()[1]) != self._context:
            with driver.pushed_context(self._index):
                return self(values)
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        buffer = self._buffer
        with self._lock:  # the driver copies the parameters before the launch returns
            for entry in self._maps:
                address = values[entry[0]].data_ptr()
                if address != entry[2]:
                    if (moved := cu.cuTensorMapReplaceAddress(entry[1], address))[0]:
                        check(moved, "move a tensor map")
                    entry[2] = address
            for position, at in self._pointers:
                _PACK_POINTER(buffer, at, values[position].data_ptr())
            for position, at in self._numbers:
                _PACK_FLOAT(buffer, at, to_fp32(values[position]))
            for allocate, at in self._workspaces:
                workspace = allocate()  # torch gives it out again only to later work on this stream
                _PACK_POINTER(buffer, at, workspace.data_ptr())
            if stream != self._stream:
                self._config.hStream = self._stream = stream
            result = cu.cuLaunchKernelEx(self._config, self._function, self._params_address, 0)
        if result[0]:
            check(result, f"launch {self._name}")
