"""Which kernels a call really launched, so that a fallback never passes for ours."""

import re
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from cutlass_templates import compat
from cutlass_templates.spec.launch import FINISH_SUFFIX

#: cuBLAS has kernels named cutlass_80_..., which this does not match.
_OURS = re.compile(r"cutlass_[0-9a-f]{8}")

#: Inductor names a reduction after every operator that it has a part of, be it only addmm's bias.
_MAY_BE_A_GEMV = re.compile(r"^triton_(red|per)_.*_(add)?mm_")
#: A kernel is of the first kind whose pattern is in its name.
_KINDS = (
    ("our kernels", re.compile(f"^{_OURS.pattern}({FINISH_SUFFIX})?$")),
    ("the rest", re.compile(r"^triton_(poi|red|per|for|spl)_")),
    ("attention", re.compile(r"flash|fmha|attention|attn|sdpa", re.IGNORECASE)),
    (
        "other GEMMs",
        re.compile(
            r"^triton_|nvjet|gem[mv]|xmma|cutlass|splitK|pack_mm|conv(?!ert)", re.IGNORECASE
        ),
    ),
)


def _launches(run: Callable[[], object]) -> list[Any]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            run()
            torch.cuda.synchronize()
    on_gpu = compat.DeviceType.CUDA
    return [event for event in trace.events() or () if event.device_type == on_gpu]


def kernel_counts(run: Callable[[], object]) -> Counter[str]:
    return Counter(event.name for event in _launches(run))


def kind_of(kernel: str, has_gemvs: bool) -> str:
    """`has_gemvs` says that the model has products of one row that Inductor may compute as sums."""
    if has_gemvs and _MAY_BE_A_GEMV.search(kernel):
        return "other GEMMs"
    return next((kind for kind, pattern in _KINDS if pattern.search(kernel)), "the rest")


def breakdown_us(run: Callable[[], object], has_gemvs: bool) -> dict[str, float]:
    """The GPU's time by kind of kernel. One that starts early counts from the last one's end."""
    totals = dict.fromkeys(("our kernels", "other GEMMs", "attention", "the rest"), 0.0)
    last_end = 0.0
    for event in sorted(_launches(run), key=lambda event: event.time_range.start):
        start, end = event.time_range.start, event.time_range.end
        totals[kind_of(event.name, has_gemvs)] += max(0.0, end - max(start, last_end))
        last_end = max(last_end, end)
    return totals


def ours_among(counts: Counter[str]) -> Counter[str]:
    """One launch for each call of ours, so not the small kernel that finishes a reduction."""
    return Counter({name: count for name, count in counts.items() if _OURS.fullmatch(name)})
