"""Holds a stream back while the host queues work on it."""

import contextlib
import ctypes
from collections.abc import Iterator
from functools import cache

import torch
from cuda.bindings import driver as cu

from cutlass_templates.runtime import driver

#: The gate opens by itself after this, so work that waits for the GPU is delayed, and not stuck.
LIMIT_MS = 50

_GATE = f"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry cutlass_templates_gate(.param .u64 opened_at, .param .u64 own_ticket) {{
  .reg .u64 address, ticket, opened, limit, now;
  .reg .pred shut;
  ld.param.u64 address, [opened_at];
  ld.param.u64 ticket, [own_ticket];
  mov.u64 limit, %globaltimer;
  add.u64 limit, limit, {LIMIT_MS * 10**6};
WAIT:
  ld.volatile.global.u64 opened, [address];
  mov.u64 now, %globaltimer;
  setp.lt.u64 shut, opened, ticket;
  setp.lt.and.u64 shut, now, limit, shut;
  @shut bra WAIT;
  ret;
}}
"""


@cache
def _opened(index: int) -> tuple[ctypes.c_uint64, int]:
    """The count of gates opened so far, in host memory, and its address for the GPU."""
    with driver.pushed_context(index):
        host = driver.check(cu.cuMemHostAlloc(8, cu.CU_MEMHOSTALLOC_DEVICEMAP), "pin memory")
        address = driver.check(cu.cuMemHostGetDevicePointer(host, 0), "map pinned memory")
    count = ctypes.c_uint64.from_address(int(host))
    count.value = 0
    return count, int(address)


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Acts on the current stream. The caller holds the benchmarker's lock."""
    stream = torch.cuda.current_stream()
    index = stream.device.index
    count, address = _opened(index)
    function = driver.ptx_function(_GATE, "cutlass_templates_gate", index)
    arguments = ((address, count.value + 1), (ctypes.c_uint64, ctypes.c_uint64))
    with driver.pushed_context(index):
        result = cu.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream.cuda_stream, arguments, 0)
    driver.check(result, "hold a stream back")
    try:
        yield
    finally:
        count.value += 1
