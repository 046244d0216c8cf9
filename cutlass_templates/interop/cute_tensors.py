"""The DSL's tensors, made or filled from torch's."""

from typing import Any

import torch

from cutlass_templates.build.dsl import find_any_dsl
from cutlass_templates.errors import InvalidInputError
from cutlass_templates.interop import number_types
from cutlass_templates.interop.conversion import convert
from cutlass_templates.interop.memory import is_cute_tensor, leading_dim, torch_view
from cutlass_templates.runtime import driver


def _width(kind: Any) -> int:
    if not isinstance(kind, type) or not hasattr(kind, "width"):
        raise InvalidInputError(
            f"the type must be the DSL's, such as cutlass.Float16, not {kind!r}"
        )
    return 4 if number_types.four_bit_name(kind) else 8 * number_types.dtype(kind).itemsize


def convert_cute_tensor(
    f32_torch_tensor: torch.Tensor, cute_tensor: Any, dtype: Any, is_dynamic_layout: bool = True
) -> Any:
    """Gives `cute_tensor` the type `dtype`, fills it with those values, and returns it.

    The values may be of any torch type, and on any device.
    """
    if not is_cute_tensor(cute_tensor):
        raise InvalidInputError(f"expected a CuTe tensor, not {type(cute_tensor).__name__}")
    before = cute_tensor.element_type
    if _width(dtype) > _width(before):
        raise InvalidInputError(f"a tensor of {before} has no room for values of {dtype}")
    cute_tensor.element_type = dtype
    try:
        convert(f32_torch_tensor.to(torch_view(cute_tensor)[0].device), cute_tensor)
    except InvalidInputError:
        cute_tensor.element_type = before
        raise
    if not is_dynamic_layout:
        return cute_tensor
    return cute_tensor.mark_layout_dynamic(leading_dim(cute_tensor.shape, cute_tensor.stride))


def cute_tensor_like(
    data_ref: torch.Tensor,
    cutlass_dtype: Any,
    is_dynamic_layout: bool,
    assumed_align: int | None = None,
) -> tuple[Any, torch.Tensor]:
    """A CuTe tensor on the GPU with the values of `data_ref`, and the torch tensor behind it.

    Its modes are in the same order in memory. For a 4-bit type the torch tensor is of int8, and
    the values are packed in the first half of its memory.
    """
    find_any_dsl()
    from cutlass.cute.runtime import from_dlpack

    kind = torch.int8 if _width(cutlass_dtype) == 4 else number_types.dtype(cutlass_dtype)
    device = data_ref.device if data_ref.is_cuda else torch.device("cuda", driver.current_index())
    backing = torch.zeros_like(data_ref, dtype=kind, device=device)
    with torch.cuda.device(device):
        tensor = from_dlpack(backing, assumed_align=assumed_align)
    return convert_cute_tensor(data_ref, tensor, cutlass_dtype, is_dynamic_layout), backing
