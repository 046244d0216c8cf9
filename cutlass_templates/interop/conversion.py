"""`convert`: from one tensor's number format to another's."""

from typing import Any

import torch

from cutlass_templates.errors import InvalidInputError
from cutlass_templates.interop import number_types
from cutlass_templates.interop.memory import torch_view


def _four_bit_name(tensor: Any) -> str:
    kind = tensor.dtype if isinstance(tensor, torch.Tensor) else tensor.element_type
    return str(number_types.four_bit_name(kind))


def values_of(tensor: Any) -> torch.Tensor:
    """A view of a torch or CuTe tensor or, for a 4-bit type, its values unpacked."""
    view, packed = torch_view(tensor)
    if packed is None:
        return view
    codes = torch.stack([view & 15, view >> 4], packed + 1).flatten(packed, packed + 1)
    return number_types.from_codes(codes, _four_bit_name(tensor))


@torch.no_grad()
def convert(src: Any, dst: Any) -> None:
    """Writes the values of `src` to `dst` in its type, on torch's current stream.

    Each is a torch or CuTe tensor. They have one shape and one device, and any layouts. Where
    torch has both types, the result is that of `Tensor.to`.
    """
    values, (target, packed) = values_of(src), torch_view(dst)
    shape = tuple(size * (2 if dim == packed else 1) for dim, size in enumerate(target.shape))
    if values.shape != shape:
        raise InvalidInputError(f"src has shape {tuple(values.shape)}, but dst has {shape}")
    if not target.numel():
        return
    if values.device != target.device:
        raise InvalidInputError(f"src is on {values.device}, but dst is on {target.device}")
    if any(size > 1 and not step for size, step in zip(target.shape, target.stride(), strict=True)):
        raise InvalidInputError("dst has a stride of 0, so its values share memory")
    if packed is None:
        target.copy_(values.to(target.dtype, copy=True))  # a copy, since the two may overlap
    else:
        codes = number_types.to_codes(values, _four_bit_name(dst))
        low, high = codes.unflatten(packed, (-1, 2)).unbind(packed + 1)
        target.copy_(low | high << 4)
