"""torch's switches that limit the order in which a product is summed."""

import torch

from cutlass_templates import compat
from cutlass_templates.spec.config import Order

#: Each gives (reduced precision, split-K). The public attributes would slow a warm call.
_REDUCTION_FLAGS = {
    torch.bfloat16: compat.bf16_reduction_flags,
    torch.float16: compat.fp16_reduction_flags,
}


def sum_order(dtype: torch.dtype) -> Order:
    """For operands of this type."""
    if (flags := _REDUCTION_FLAGS.get(dtype)) and not flags()[1]:
        return "unsplit"
    return "repeatable" if compat.deterministic_algorithms() else "any"
