"""Which kernels a call really launched, so that a fallback never passes for ours."""

import re
import warnings
from collections import Counter
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

#: cuBLAS has kernels named cutlass_80_..., which this does not match.
_OURS = re.compile(r"cutlass_[0-9a-f]{8}")


def kernel_counts(run: Callable[[], object]) -> Counter[str]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            run()
            torch.cuda.synchronize()
    on_gpu = torch._C._autograd.DeviceType.CUDA
    return Counter(event.name for event in trace.events() or () if event.device_type == on_gpu)


def ours_among(counts: Counter[str]) -> Counter[str]:
    return Counter({name: count for name, count in counts.items() if _OURS.fullmatch(name)})
