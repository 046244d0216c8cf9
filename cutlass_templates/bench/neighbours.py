"""Keeps tuning out of the way of the process's other threads, and gives its memory back."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import thread as executor_threads
from contextvars import ContextVar
from typing import Any

import torch
from cuda.bindings import driver as cu

from cutlass_templates import log
from cutlass_templates.build import pool
from cutlass_templates.compat import CompileContext
from cutlass_templates.runtime import driver

_is_nested = ContextVar("is_nested", default=False)


def others_may_use_gpu() -> bool:
    """Whether another thread may be at work: one that is no daemon, builder or idle executor.

    While a graph is captured, CUDA fails any thread's `torch.cuda.synchronize()`, and torch fails
    its random numbers. So we then capture nothing. A compilation does not count, since torch's
    own compiler captures and synchronises, and a backward one runs beside the waiting main thread.
    """
    if CompileContext.try_get():
        return False
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # this cycle would keep our callers' tensors alive
    return any(
        (frame := frames.get(each.ident or 0))
        and frame.f_code is not executor_threads._worker.__code__
        for each in threading.enumerate()
        if not each.daemon and not each.name.startswith(f"{pool.THREAD_PREFIX}_")
    )


def _swap_capture_mode(mode: Any, index: int) -> Any:
    with driver.pushed_context(index):  # this may be the process's first use of CUDA
        return driver.check(cu.cuThreadExchangeStreamCaptureMode(mode), "set the capture mode")


@contextlib.contextmanager
def beside_captures(index: int) -> Iterator[None]:
    """Lets this thread allocate and wait, which would otherwise break another thread's capture."""
    before = _swap_capture_mode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, index)
    try:
        yield
    finally:
        _swap_capture_mode(before, index)


@contextlib.contextmanager
def returning_memory() -> Iterator[None]:
    """Empties torch's cache after any timing. The CUDA graphs' pools would stay there, unused."""
    before = (log.counters["tuned"], log.counters["benchmarked"])
    is_outermost, token = not _is_nested.get(), _is_nested.set(True)
    try:
        yield
    finally:
        _is_nested.reset(token)
    has_worked = before != (log.counters["tuned"], log.counters["benchmarked"])
    if is_outermost and has_worked and not others_may_use_gpu():
        torch.cuda.empty_cache()
