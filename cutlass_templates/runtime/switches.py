"""torch's switches that limit the order in which a product is summed."""

from typing import Literal

import torch

#: "unsplit": one pass along K, so that a row's bits depend on nothing but that row.
#: "repeatable": the order that the cost model picks, so that no timing decides the bits.
Order = Literal["any", "unsplit", "repeatable"]

#: Each gives (reduced precision, split-K). The public attributes would slow a warm call.
_REDUCTION_FLAGS = {
    torch.bfloat16: torch._C._get_cublas_allow_bf16_reduced_precision_reduction,
    torch.float16: torch._C._get_cublas_allow_fp16_reduced_precision_reduction,
}


def sum_order(dtype: torch.dtype) -> Order:
    """For operands of this type."""
    if (flags := _REDUCTION_FLAGS.get(dtype)) and not flags()[1]:
        return "unsplit"
    return "repeatable" if torch._C._get_deterministic_algorithms() else "any"
