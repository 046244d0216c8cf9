"""Between torch and the CuTe DSL. Only `cute_tensor_like` imports the DSL."""

from cutlass_templates.interop.creation import (
    GaussianInitConfig,
    RandomInitConfig,
    ScalarInitConfig,
    TensorInitType,
    create_and_permute_torch_tensor,
    matrix,
)
from cutlass_templates.interop.cute_tensors import convert_cute_tensor, cute_tensor_like
from cutlass_templates.interop.memory import as_tensor, get_leading_dim
from cutlass_templates.interop.number_types import dtype
from cutlass_templates.interop.streams import current_stream, default_stream

__all__ = [
    "GaussianInitConfig",
    "RandomInitConfig",
    "ScalarInitConfig",
    "TensorInitType",
    "as_tensor",
    "convert_cute_tensor",
    "create_and_permute_torch_tensor",
    "current_stream",
    "cute_tensor_like",
    "default_stream",
    "dtype",
    "get_leading_dim",
    "matrix",
]
