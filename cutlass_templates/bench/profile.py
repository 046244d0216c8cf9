"""Which kernels a call really launched, so that a fallback never passes for ours."""

import re
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

#: cuBLAS has kernels named cutlass_80_..., which this does not match.
_OURS = re.compile(r"cutlass_[0-9a-f]{8}")


def _launches(run: Callable[[], object]) -> list[Any]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            run()
            torch.cuda.synchronize()
    on_gpu = torch._C._autograd.DeviceType.CUDA
    return [event for event in trace.events() or () if event.device_type == on_gpu]


def kernel_counts(run: Callable[[], object]) -> Counter[str]:
    return Counter(event.name for event in _launches(run))


def kernel_times_us(run: Callable[[], object]) -> list[tuple[str, float]]:
    """Each launch in turn. The time of a dependent launch includes its wait."""
    events = sorted(_launches(run), key=lambda event: event.time_range.start)
    return [(event.name, round(event.time_range.elapsed_us(), 1)) for event in events]


def ours_among(counts: Counter[str]) -> Counter[str]:
    return Counter({name: count for name, count in counts.items() if _OURS.fullmatch(name)})
