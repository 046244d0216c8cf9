"""From plain data to a launch. It imports no torch, so the trial worker runs this same code."""

import ctypes
import os
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import driver as cu

from cutlass_templates.errors import DeviceError
from cutlass_templates.spec.epilogue.ir import to_fp32

MAX_PORTABLE_CLUSTER = 8
NEWER_NVCC_CURE = (
    "if nvcc is newer, update the driver or set CUTLASS_TEMPLATES_NVCC to an older nvcc."
)
_TENSOR_MAP_BYTES = 128  # as in spec.launch, which is not imported since it needs sympy
_PACK_POINTER = struct.Struct("Q").pack_into

#: Launches, with the `Params` as they stand, on the stream with this handle.
Enqueue = Callable[[int], None]


def check(result: tuple[Any, ...], doing: str) -> Any:
    """Unpacks a driver call's (status, value, ...) result."""
    status, *values = result
    if status:
        raise DeviceError(f"CUDA failed to {doing}: {status.name}")
    return values[0] if len(values) == 1 else values


class TensorMap(NamedTuple):
    """All of a three-dimensional TMA descriptor but its address. Sizes start innermost."""

    source: str
    #: The ends of the names of a `CUtensorMapDataType` and a `CUtensorMapSwizzle`.
    kind: str
    swizzle: str
    shape: tuple[int, ...]
    strides_bytes: tuple[int, ...]
    box: tuple[int, ...]


class Layout(NamedTuple):
    """A kernel's `Params`. A field is the position of a call's value, and an offset in bytes."""

    #: The bytes of the struct, with the fields that no call changes filled in.
    constants: bytes
    maps: list[tuple[int, int, TensorMap]]
    pointers: list[tuple[int, int]]
    numbers: list[tuple[int, int, bool]]  # the last is whether it is a double
    #: The size in bytes of each, and its offset.
    workspaces: list[tuple[int, int]]


class Geometry(NamedTuple):
    grid: tuple[int, ...]
    threads: int
    smem_bytes: int = 0
    cluster: int = 1
    dependent: bool = False


def _encode(tensor_map: TensorMap, address: int, at: int) -> Any:
    result = cu.cuTensorMapEncodeTiled(
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{tensor_map.kind}"),
        3,
        address,
        [cu.cuuint64_t(size) for size in tensor_map.shape],
        [cu.cuuint64_t(stride) for stride in tensor_map.strides_bytes],
        [cu.cuuint32_t(size) for size in tensor_map.box],
        [cu.cuuint32_t(1)] * 3,
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{tensor_map.swizzle}"),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    encoded = check(result, f"make {tensor_map}")
    ctypes.memmove(at, encoded.getPtr(), _TENSOR_MAP_BYTES)
    return cu.CUtensorMap(_ptr=at)


class Params:
    """The struct in host memory. Its user keeps threads apart, and has the context current.

    `values` are numbers, and objects with a `data_ptr`. Those behind tensor maps are aligned.
    """

    def __init__(self, layout: Layout, values: Sequence[Any]) -> None:
        size = len(layout.constants)
        spare = ctypes.create_string_buffer(size + _TENSOR_MAP_BYTES)
        skipped = -ctypes.addressof(spare) % _TENSOR_MAP_BYTES
        self._buffer = (ctypes.c_char * size).from_buffer(spare, skipped)
        self._buffer.raw = layout.constants
        self.address = ctypes.addressof(self._buffer)
        self._maps: list[list[Any]] = []  # [position, map, the address that it holds]
        for position, at, tensor_map in layout.maps:
            address = values[position].data_ptr()
            self._maps.append([position, _encode(tensor_map, address, self.address + at), address])
        self._pointers = layout.pointers
        self._numbers = [
            (position, at, struct.Struct("fd"[is_wide]).pack_into, float if is_wide else to_fp32)
            for position, at, is_wide in layout.numbers
        ]

    def fill(self, values: Sequence[Any]) -> None:
        buffer = self._buffer
        for entry in self._maps:
            address = values[entry[0]].data_ptr()
            if address != entry[2]:
                if (moved := cu.cuTensorMapReplaceAddress(entry[1], address))[0]:
                    check(moved, "move a tensor map")
                entry[2] = address
        for position, at in self._pointers:
            _PACK_POINTER(buffer, at, values[position].data_ptr())
        for position, at, pack, rounded in self._numbers:
            pack(buffer, at, rounded(values[position]))

    def point(self, at: int, address: int) -> None:
        _PACK_POINTER(self._buffer, at, address)

    def write(self, at: int, data: bytes) -> None:
        ctypes.memmove(self.address + at, data, len(data))


def launch_config(geometry: Geometry) -> Any:
    cluster, early = cu.CUlaunchAttribute(), cu.CUlaunchAttribute()
    cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x = geometry.cluster
    cluster.value.clusterDim.y = cluster.value.clusterDim.z = 1
    early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    attributes = [cluster] * (geometry.cluster > 1) + [early] * geometry.dependent

    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*geometry.grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = geometry.threads, 1, 1
    config.sharedMemBytes = geometry.smem_bytes
    config.attrs = attributes
    config.numAttrs = len(attributes)
    return config


def allow(function: Any, smem_bytes: int, cluster: int) -> None:
    """Lifts the limits that CUDA sets on a kernel that has not asked for more."""
    names = cu.CUfunction_attribute
    limit = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    check(
        cu.cuFuncSetAttribute(function, limit, smem_bytes),
        f"reserve {smem_bytes} bytes of shared memory",
    )
    if cluster > MAX_PORTABLE_CLUSTER:
        large = names.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        check(cu.cuFuncSetAttribute(function, large, 1), f"allow clusters of {cluster}")


def find_function(module: Any, name: str) -> Any:
    return check(
        cu.cuModuleGetFunction(module, name.encode()), f'find the extern "C" kernel {name}'
    )


def kernel_enqueue(name: str, function: Any, geometry: Geometry, params: Params) -> Enqueue:
    config, arguments = launch_config(geometry), (ctypes.c_void_p * 1)(params.address)
    held = (ctypes.addressof(arguments), arguments, params)
    last_stream = 0

    def enqueue(stream: int) -> None:
        nonlocal last_stream
        if stream != last_stream:
            config.hStream = last_stream = stream
        if (result := cu.cuLaunchKernelEx(config, function, held[0], 0))[0]:
            check(result, f"launch {name}")

    return enqueue


def load_library(name: str, image: bytes, path: Path | None = None) -> ctypes.CDLL:
    """A shared library of the collective family. With no path, it is loaded from memory."""
    try:
        if path is None:
            descriptor = os.memfd_create("kernel.so")  # left open, or the loader confuses two
            with open(descriptor, "wb", closefd=False) as file:
                file.write(image)
            path = Path(f"/proc/self/fd/{descriptor}")
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise DeviceError(f"cannot load {name}: {error}") from error
    library.ct_prepare.restype = library.ct_launch.restype = ctypes.c_char_p
    library.ct_launch.argtypes = (ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
    return library


def library_enqueue(name: str, library: ctypes.CDLL, sm_count: int, params: Params) -> Enqueue:
    """Prepares the library for the current context, which costs little after the first time."""
    if error := library.ct_prepare():
        raise DeviceError(f"the driver refused {name} ({error.decode()}); {NEWER_NVCC_CURE}")
    launch = library.ct_launch

    def enqueue(stream: int) -> None:
        if error := launch(params.address, sm_count, stream):
            raise DeviceError(f"cannot launch {name}: {error.decode()}")

    return enqueue
