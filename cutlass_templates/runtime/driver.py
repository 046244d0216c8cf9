"""The CUDA driver: its errors as exceptions, its devices, and their primary contexts."""

import contextlib
import uuid
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from cuda.bindings import driver as cu

from cutlass_templates.errors import DeviceError, InvalidInputError
from cutlass_templates.runtime.calls import check as check
from cutlass_templates.spec.device import Device, named_device


def has_gpu() -> bool:
    return torch.cuda.is_available() and torch.version.hip is None


def current_index() -> int:
    if not has_gpu():
        cause = "torch sees no CUDA GPU" if torch.version.cuda else "this torch has no CUDA support"
        raise DeviceError(f'{cause}. To generate and build without one, name it: gpu="h100".')
    return torch.cuda.current_device()


def initialise() -> None:
    try:
        result = cu.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise DeviceError("no CUDA driver was found; install NVIDIA's display driver") from error
    check(result, "initialise")


@cache
def _handle(index: int) -> Any:
    initialise()
    return check(cu.cuDeviceGet(index), f"open GPU {index}")


def _attribute(index: int, name: str) -> int:
    device, which = _handle(index), getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check(cu.cuDeviceGetAttribute(which, device), f"read {name}"))


@cache
def describe(index: int) -> Device:
    attribute = partial(_attribute, index)
    name = check(cu.cuDeviceGetName(256, _handle(index)), "read the GPU's name")
    bus_bytes = attribute("GLOBAL_MEMORY_BUS_WIDTH") // 8
    return Device(
        name=name.split(b"\0")[0].decode(),
        capability=10 * attribute("COMPUTE_CAPABILITY_MAJOR")
        + attribute("COMPUTE_CAPABILITY_MINOR"),
        sm_count=attribute("MULTIPROCESSOR_COUNT"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        smem_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        dram_gb_per_s=2 * attribute("MEMORY_CLOCK_RATE") * bus_bytes // 10**6,
    )


def shareable_id(index: int) -> str:
    """What names this GPU alone in another process's CUDA_VISIBLE_DEVICES, whatever ours holds."""
    if _attribute(index, "COMPUTE_MODE") != cu.CUcomputemode.CU_COMPUTEMODE_DEFAULT:
        raise DeviceError(f"GPU {index} is set to serve one process at a time")
    read = getattr(cu, "cuDeviceGetUuid_v2", cu.cuDeviceGetUuid)  # the first version ignores MIG
    found = check(read(_handle(index)), "read the GPU's id")
    kind = "MIG" if " MIG " in describe(index).name else "GPU"
    return f"{kind}-{uuid.UUID(bytes=bytes(found.bytes))}"


def resolve(gpu: str | Device | None) -> Device:
    """A GPU by name, or the current one."""
    if gpu is None:
        return describe(current_index())
    return gpu if isinstance(gpu, Device) else named_device(gpu)


def version() -> tuple[int, int]:
    """The newest CUDA release that the driver supports."""
    number = check(cu.cuDriverGetVersion(), "report its version")
    return number // 1000, number % 1000 // 10


@cache
def primary_context(index: int) -> Any:
    """The context that torch uses. It is held for the life of the process."""
    return check(cu.cuDevicePrimaryCtxRetain(_handle(index)), f"open GPU {index}")


@contextlib.contextmanager
def pushed_context(index: int) -> Iterator[None]:
    check(cu.cuCtxPushCurrent(primary_context(index)), f"switch to GPU {index}")
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


def partition_sm_count(stream: int) -> int | None:
    """The SMs of the stream's green context, if it has one. Stream 0 is the current context's."""
    status, green = cu.cuStreamGetGreenCtx(stream)
    if status or not int(green):
        return None
    found = cu.cuGreenCtxGetDevResource(green, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    return int(check(found, "count a green context's SMs").sm.smCount)


def is_in_green_context(index: int) -> bool:
    """Whether this thread's context is a partition of that GPU, and so shares our modules."""
    status, device = cu.cuCtxGetDevice()
    return not status and int(device) == int(_handle(index)) and bool(partition_sm_count(0))


@cache
def ptx_function(text: str, name: str, index: int) -> Any:
    """A small kernel of our own, which the driver compiles. It is never unloaded."""
    with pushed_context(index):
        module = check(cu.cuModuleLoadData(text.encode() + b"\0"), f"compile {name}")
        return check(cu.cuModuleGetFunction(module, name.encode()), f"find {name}")


def is_capturing(index: int | None) -> bool:
    """Whether torch's current stream of that GPU, or else of the current one, is being captured."""
    with torch.cuda.device(-1 if index is None else index):
        return torch.cuda.is_current_stream_capturing()


def stream_handle(value: Any) -> int | None:
    """That of a torch or driver stream, with 0 for the default one. None for anything else."""
    if isinstance(value, torch.cuda.Stream):
        return int(value.cuda_stream)
    if isinstance(value, cu.CUstream):
        return 0 if int(value) == cu.CU_STREAM_LEGACY else int(value)
    return None


def on_stream(stream: Any, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Makes a torch stream, or a raw handle, the current one."""
    if isinstance(stream, int) and not isinstance(stream, bool):
        stream = (
            torch.cuda.ExternalStream(stream, device)
            if stream
            else torch.cuda.default_stream(device)
        )
    if not isinstance(stream, torch.cuda.Stream):
        raise InvalidInputError(f"stream must be a torch.cuda.Stream or a handle, not {stream!r}")
    if stream.device != device:
        raise InvalidInputError(f"the stream is on {stream.device}, but a is on {device}")
    return torch.cuda.stream(stream)
