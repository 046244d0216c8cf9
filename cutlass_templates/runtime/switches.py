"""torch's switches that limit the order in which a product is summed."""

import torch

from cutlass_templates.spec.config import Order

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
