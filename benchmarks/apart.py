"""Gives each case of a benchmark a process of its own.

Inductor's timer counts the host's share of a launch, which an earlier case's use of the profiler
can raise. The baseline then picks slower kernels, and that would flatter us.
"""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from cutlass_templates.inductor.autotune import ptxas

_Result = TypeVar("_Result")


def in_new_process(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Returns what the function returns there, and raises what it raises."""
    ptxas.share_with_workers()  # through the environment, so the baseline has it before we compile
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
