"""torch tensors over memory that something else owns."""

import ctypes
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from cuda.bindings import driver as cu

from cutlass_templates.errors import InvalidInputError
from cutlass_templates.interop import number_types
from cutlass_templates.runtime import driver


def is_cute_tensor(value: Any) -> bool:
    """Whether it is one of the DSL's tensors outside a kernel, as `from_dlpack` makes."""
    return hasattr(value, "mark_layout_dynamic") and hasattr(value, "data_ptr")


def is_gpu_array(value: Any) -> bool:
    """Whether it is another library's, such as CuPy's."""
    return not isinstance(value, torch.Tensor | type) and hasattr(value, "__cuda_array_interface__")


def _is_on_gpu(address: int) -> bool:
    if not driver.has_gpu():
        return False
    driver.initialise()
    which = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    status, kind = cu.cuPointerGetAttribute(which, address)
    return not status and kind != cu.CUmemorytype.CU_MEMORYTYPE_HOST


def _bytes_at(address: int, count: int) -> torch.Tensor:
    if not count:
        return torch.empty(0, dtype=torch.uint8)
    if _is_on_gpu(address):
        interface = {"shape": (count,), "typestr": "|u1", "data": (address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))
    return torch.frombuffer((ctypes.c_uint8 * count).from_address(address), dtype=torch.uint8)


def as_tensor(pointer: Any, shape: Sequence[int], torch_type: Any) -> torch.Tensor:
    """A contiguous tensor over an address or a DSL pointer, on the device that holds it.

    It neither copies nor owns the memory, which must outlive it.
    """
    address = getattr(pointer, "_pointer", pointer)
    if isinstance(address, bool) or not hasattr(address, "__int__") or int(address) <= 0:
        raise InvalidInputError(f"the pointer must be an address or a DSL pointer, not {pointer!r}")
    if not all(isinstance(size, int) and size >= 0 for size in shape):
        raise InvalidInputError(f"the shape must be whole numbers from 0, not {shape!r}")
    kind = number_types.dtype(torch_type)
    if int(address) % kind.itemsize:
        raise InvalidInputError(f"the address {int(address):#x} is not aligned for {kind}")
    return _bytes_at(int(address), math.prod(shape) * kind.itemsize).view(kind).view(tuple(shape))


def leading_dim(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    units = [dim for dim, stride in enumerate(strides) if stride == 1]
    return max(units, key=lambda dim: (shape[dim] > 1, dim), default=None)


def get_leading_dim(torch_tensor: torch.Tensor) -> int | None:
    """The dimension of stride 1, or None. One of size 1 counts only if there is no other."""
    return leading_dim(torch_tensor.shape, torch_tensor.stride())


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return all(shape) * (1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)))


def raw_bytes(tensor: Any) -> torch.Tensor:
    """Those of a torch or CuTe tensor from its first value to its last, unseen by autograd."""
    tensor = torch.as_tensor(tensor) if is_gpu_array(tensor) else tensor
    if isinstance(tensor, torch.Tensor):
        count = _span(tensor.shape, tensor.stride()) * tensor.element_size()
        return _bytes_at(tensor.data_ptr(), count)
    width = tensor.element_type.width
    bits = _span(tensor.shape, tensor.stride) * (8 if width == 1 else width)
    return _bytes_at(tensor.data_ptr, -(-bits // 8))


def torch_view(tensor: Any) -> tuple[torch.Tensor, int | None]:
    """A torch or CuTe tensor as torch sees it, and the dimension that is packed, if any.

    A 4-bit tensor is seen as bytes. Each holds two neighbours, the first in its low half.
    """
    tensor = torch.as_tensor(tensor) if is_gpu_array(tensor) else tensor
    if isinstance(tensor, torch.Tensor):
        if not number_types.four_bit_name(tensor.dtype):
            return tensor, None
        if (packed := get_leading_dim(tensor)) is None:
            raise InvalidInputError("a tensor of 4-bit values needs a dimension of stride 1")
        return tensor.view(torch.uint8), packed
    if not is_cute_tensor(tensor):
        raise InvalidInputError(f"expected a torch or CuTe tensor, not {type(tensor).__name__}")
    shape, strides = list(tensor.shape), list(tensor.stride)
    if not number_types.four_bit_name(tensor.element_type):
        kind = number_types.dtype(tensor.element_type)
        return raw_bytes(tensor).view(kind).as_strided(shape, strides), None

    packed = leading_dim(shape, strides)
    others = [strides[dim] for dim, size in enumerate(shape) if dim != packed and size > 1]
    if packed is None or any(each % 2 for each in (shape[packed], *others)):
        raise InvalidInputError(
            f"4-bit values cannot be packed in the layout {tensor.shape}:{tensor.stride}. It needs "
            "a mode of stride 1 whose size is even, and even strides in the other modes."
        )
    shape[packed] //= 2
    strides = [1 if dim == packed else stride // 2 for dim, stride in enumerate(strides)]
    return raw_bytes(tensor).as_strided(shape, strides), packed
