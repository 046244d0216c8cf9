"""The trial worker: a process that runs kernels once each, on made-up tensors, in its own context.

It imports neither torch nor sympy, and sees one GPU.
"""

import ctypes
import os
import threading
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from cuda.bindings import driver as cu

from cutlass_templates.errors import DeviceError
from cutlass_templates.runtime import calls
from cutlass_templates.runtime.calls import check

#: What the worker says. Each goes with a text, which is empty unless something is wrong.
READY, LAUNCHING, PASSED, FAULTED, REFUSED, UNABLE = range(6)

#: With less than this left once it has its context, the worker would starve the tuner.
MIN_FREE_BYTES = 2**29
CHUNK_BYTES = 2**24
#: torch's allocator deals in blocks of this size. A made-up tensor keeps its place in one.
BLOCK_BYTES = 512
#: Repeated, it is a finite number other than 0 in every format, and valid 2:4 metadata.
FILLER = 0x44
_WATCH_S = 0.2


class Buffer(NamedTuple):
    """What stands in for a tensor."""

    size_bytes: int
    #: Its address modulo BLOCK_BYTES.
    phase: int
    is_output: bool = False
    #: Given only where the values steer the kernel.
    contents: bytes = b""


class Trial(NamedTuple):
    name: str
    binary: bytes
    layout: calls.Layout
    #: None for a shared library.
    geometry: calls.Geometry | None
    sm_count: int
    values: list[Buffer | float]


class _Placed(NamedTuple):
    address: int

    def data_ptr(self) -> int:
        return self.address


class _Arena:
    """Addresses for a tensor of any size, behind which one chunk of memory repeats.

    Each tensor lies against the end, where nothing more is mapped, so that an overrun faults.
    """

    def __init__(self, access: str) -> None:
        self._access = access
        properties = cu.CUmemAllocationProp()
        properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = 0
        self._chunk = check(cu.cuMemCreate(CHUNK_BYTES, properties, 0), "allocate memory")
        check(cu.cuMemsetD8(self._map(CHUNK_BYTES, "READWRITE"), FILLER, CHUNK_BYTES), "set memory")
        check(cu.cuCtxSynchronize(), "set memory")
        self._size_bytes = self._end = 0

    def _map(self, size_bytes: int, access: str) -> int:
        reserved = cu.cuMemAddressReserve(size_bytes + 2 * CHUNK_BYTES, 0, 0, 0)
        start = int(check(reserved, "reserve addresses")) + CHUNK_BYTES
        for address in range(start, start + size_bytes, CHUNK_BYTES):
            check(cu.cuMemMap(address, CHUNK_BYTES, 0, self._chunk, 0), "map memory")
        rights = cu.CUmemAccessDesc()
        rights.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        rights.location.id = 0
        rights.flags = getattr(cu.CUmemAccess_flags, f"CU_MEM_ACCESS_FLAGS_PROT_{access}")
        check(cu.cuMemSetAccess(start, size_bytes, [rights], 1), "open memory")
        return start

    def place(self, buffer: Buffer) -> int:
        needed = -(-(buffer.phase + buffer.size_bytes) // BLOCK_BYTES) * BLOCK_BYTES
        if needed > self._size_bytes:
            size_bytes = max(CHUNK_BYTES, 1 << (needed - 1).bit_length())
            self._end = self._map(size_bytes, self._access) + size_bytes
            self._size_bytes = size_bytes
        return self._end - needed + buffer.phase


class Gpu:
    def __init__(self) -> None:
        check(cu.cuInit(0), "initialise")
        device = check(cu.cuDeviceGet(0), "find the GPU")
        context = check(cu.cuDevicePrimaryCtxRetain(device), "make a second context")
        check(cu.cuCtxSetCurrent(context), "enter the context")
        if check(cu.cuMemGetInfo(), "count free memory")[0] < MIN_FREE_BYTES:
            raise DeviceError("the GPU is too full for a second context")
        self._inputs, self._outputs = _Arena("READ"), _Arena("READWRITE")
        self._libraries: dict[bytes, ctypes.CDLL] = {}
        self._allocated: list[Any] = []
        self._module = None

    def _allocate(self, size_bytes: int) -> int:
        self._allocated.append(check(cu.cuMemAlloc(size_bytes), "allocate memory"))
        return int(self._allocated[-1])

    def _place(self, buffer: Buffer) -> _Placed:
        if not buffer.contents:
            return _Placed((self._outputs if buffer.is_output else self._inputs).place(buffer))
        address = self._allocate(len(buffer.contents))
        check(cu.cuMemcpyHtoD(address, buffer.contents, len(buffer.contents)), "copy to the GPU")
        return _Placed(address)

    def prepare(self, trial: Trial) -> calls.Enqueue:
        values = [self._place(x) if isinstance(x, Buffer) else x for x in trial.values]
        params = calls.Params(trial.layout, values)
        params.fill(values)
        for size_bytes, at in trial.layout.workspaces:
            params.point(at, self._allocate(size_bytes))
        if geometry := trial.geometry:
            self._module = check(cu.cuModuleLoadData(trial.binary), f"load {trial.name}")
            function = calls.find_function(self._module, trial.name)
            calls.allow(function, geometry.smem_bytes, geometry.cluster)
            return calls.kernel_enqueue(trial.name, function, geometry, params)
        if trial.binary not in self._libraries:
            self._libraries[trial.binary] = calls.load_library(trial.name, trial.binary)
        library = self._libraries[trial.binary]
        return calls.library_enqueue(trial.name, library, trial.sm_count, params)

    def fault(self) -> str:
        """Waits for the kernel, and names the error that it ended with, if any."""
        (status,) = cu.cuCtxSynchronize()
        return str(status.name) if status else ""

    def clear(self) -> None:
        while self._allocated:
            cu.cuMemFree(self._allocated.pop())
        if self._module is not None:
            cu.cuModuleUnload(self._module)
            self._module = None


def _attempt(gpu: Gpu, trial: Trial, parent: Connection) -> tuple[int, str]:
    try:
        enqueue = gpu.prepare(trial)
    except DeviceError as error:
        return UNABLE, str(error)
    parent.send((LAUNCHING, ""))
    refusal = ""
    try:
        enqueue(0)
    except DeviceError as error:
        refusal = str(error)
    if fault := gpu.fault():
        return FAULTED, fault
    return (REFUSED, refusal) if refusal else (PASSED, "")


def _end_with(parent_id: int) -> None:
    """Acts even while a kernel hangs, or a fork of the parent holds the connection open."""
    while os.getppid() == parent_id:
        time.sleep(_WATCH_S)
    os._exit(0)


def serve(descriptor: int, parent_id: int) -> None:
    threading.Thread(target=_end_with, args=(parent_id,), daemon=True).start()
    parent = Connection(descriptor)
    try:
        gpu = Gpu()
    except DeviceError as error:
        parent.send((UNABLE, str(error)))
        return
    parent.send((READY, ""))
    while True:
        parent.send(_attempt(gpu, parent.recv(), parent))
        gpu.clear()
