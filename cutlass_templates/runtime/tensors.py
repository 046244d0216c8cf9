"""Checks on single tensors, and the view of each as (batch, rows, columns)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from cutlass_templates.errors import CantImplementError, InvalidInputError
from cutlass_templates.runtime.packed_weight import PackedWeight
from cutlass_templates.spec.dtypes import DType, find_dtype
from cutlass_templates.spec.launch import round_up
from cutlass_templates.spec.problem import (
    ALIGNMENTS,
    TMA_ALIGNMENT_BYTES,
)
from cutlass_templates.spec.signature import Argument, extent

_MAX_TMA_STRIDE_BYTES = 2**40


class View(NamedTuple):
    shape: tuple[int, int, int]
    strides: tuple[int, int, int]

    def transposed(self) -> "View":
        (batch, rows, cols), (across, down, along) = self
        return View((batch, cols, rows), (across, along, down))

    def tma_strides_bytes(
        self, size_bytes: int, alignment_bytes: int = TMA_ALIGNMENT_BYTES
    ) -> tuple[int, int] | None:
        """The row and batch strides to give TMA, or None when it cannot address this view."""
        (batch, rows, cols), (across, down, along) = self
        # The stride of a dimension of size 1 is arbitrary, but TMA checks it all the same.
        row = down * size_bytes if rows > 1 else round_up(cols * size_bytes, TMA_ALIGNMENT_BYTES)
        strides = (row, across * size_bytes if batch > 1 else row)
        legal = all(s % alignment_bytes == 0 and s < _MAX_TMA_STRIDE_BYTES for s in strides)
        return strides if legal and (along == 1 or cols == 1) and row >= cols * size_bytes else None

    def has_whole_rows(self, size_bytes: int, alignment_bytes: int) -> bool:
        """Whether the rows end on the alignment. TMA may store past the end of any other."""
        return self.shape[2] * size_bytes % alignment_bytes == 0

    def alignment_bytes(self, size_bytes: int) -> int | None:
        """What the strides let every row start on, up to 16. None unless rows are contiguous."""
        return next((x for x in ALIGNMENTS if self.tma_strides_bytes(size_bytes, x)), None)

    @property
    def span(self) -> int:
        """The values from the first to the last, gaps included."""
        return 1 + sum((size - 1) * stride for size, stride in zip(*self, strict=True))


@dataclass(frozen=True)
class Binding:
    sizes: dict[str, int]
    #: By field. Numbers have none.
    views: dict[str, View]
    #: That of an m x n output.
    out_shape: tuple[int, ...]
    device: torch.device


def torch_dtype(dtype: DType) -> torch.dtype:
    result: torch.dtype = getattr(torch, dtype.torch_name)
    return result


def dtype_of(name: str, tensor: torch.Tensor) -> DType:
    if (dtype := find_dtype(tensor.dtype)) is None:
        raise CantImplementError(f"{name} is {tensor.dtype}, which no kernel supports")
    return dtype


def is_fp8(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)


def allows_tf32() -> bool:
    """torch's setting, by whichever of its interfaces that was made."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def signature(values: Sequence[Any]) -> tuple[Any, ...]:
    """All that a binding depends on: calls with equal signatures share a plan."""
    return tuple(
        [
            (type(x), x.dtype, x.shape, x.stride(), x.get_device(), x.is_neg())
            if isinstance(x, torch.Tensor) and x.layout is torch.strided
            else (type(x), x.dtype, x.shape, x.device)
            if isinstance(x, PackedWeight)
            else type(x)
            for x in values
        ]
    )


def require_tensor(name: str, value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise InvalidInputError(f"{name} must be a torch tensor, not {type(value).__name__}")
    if value.layout is not torch.strided or value.is_neg():
        raise InvalidInputError(f"{name} must be a plain dense tensor")
    return value


def require_dtype(argument: Argument, value: torch.Tensor | PackedWeight) -> None:
    if argument.dtype and value.dtype != (wanted := torch_dtype(argument.dtype)):
        raise InvalidInputError(f"{argument.name} is {value.dtype}, but must be {wanted}")


def require_on_gpu(name: str, tensor: torch.Tensor, device: torch.device) -> None:
    if not tensor.is_cuda:
        raise InvalidInputError(f"{name} is on {tensor.device}, and must be on a CUDA GPU")
    if tensor.device != device:
        raise InvalidInputError(f"{name} is on {tensor.device}, but a is on {device}")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise InvalidInputError(f"{name} is a {type(tensor).__name__}, not a plain tensor")


def product_sizes(a: torch.Tensor, b: torch.Tensor) -> dict[str, int]:
    shapes = f"a is {tuple(a.shape)} and b is {tuple(b.shape)}"
    if a.dim() not in (2, 3) or b.dim() not in (2, 3):
        raise InvalidInputError(f"a and b must have 2 dimensions, or 3 for a batch: {shapes}")
    if a.shape[-1] != b.shape[-2]:
        raise InvalidInputError(f"the shapes cannot be multiplied: {shapes}")
    batches = {x.shape[0] for x in (a, b) if x.dim() == 3} - {1}
    if len(batches) > 1:
        raise InvalidInputError(f"the batch sizes differ: {shapes}")
    return {"batch": max(batches, default=1), "m": a.shape[-2], "n": b.shape[-1], "k": a.shape[-1]}


def layout_of(a_strides: Sequence[int], b_strides: Sequence[int]) -> str:
    """K-major is preferred where the strides allow either layout, or neither."""
    a = "c" if a_strides[-2] == 1 and a_strides[-1] != 1 else "r"
    b = "r" if b_strides[-1] == 1 and b_strides[-2] != 1 else "c"
    return a + b


def operand_alignments(
    layout: str, size_bytes: int, *operands: tuple[Sequence[int], Sequence[int]]
) -> list[int | None]:
    """`View.alignment_bytes` of A and B, from the shape and the strides of each."""
    views = [View((1, *shape)[-3:], (0, *strides)[-3:]) for shape, strides in operands]  # type: ignore[arg-type]
    return [
        (view.transposed() if order == "c" else view).alignment_bytes(size_bytes)
        for view, order in zip(views, layout, strict=True)
    ]


def view_of(argument: Argument, tensor: torch.Tensor, sizes: Mapping[str, int]) -> View:
    shape, strides = list(tensor.shape), list(tensor.stride())
    if argument.dims[0] and not argument.dims[1] and len(shape) == 1:
        shape, strides = [*shape, 1], [*strides, 0]
    shape, strides = [1] * (3 - len(shape)) + shape, [0] * (3 - len(strides)) + strides
    rows, cols = argument.extents(sizes)
    full = (sizes["batch"], sizes["m"], sizes["n"])
    fits = len(shape) == 3 and shape[0] in (1, full[0])
    for axis, dim in enumerate(argument.dims, 1):
        expanded = strides[axis] == 0 and shape[axis] == full[axis]
        fits = fits and (shape[axis] == extent(dim, sizes) or (not dim and expanded))
    if not fits:
        wanted = tuple(extent(dim, sizes) for dim in argument.dims if dim)
        raise InvalidInputError(
            f"{argument.name} has shape {tuple(tensor.shape)}, but the problem needs {wanted}"
        )
    across, down, along = (s if size > 1 else 0 for size, s in zip(shape, strides, strict=True))
    return View((sizes["batch"], rows, cols), (across, down, along))


def check_output(name: str, out: torch.Tensor, shape: tuple[int, ...]) -> None:
    if out.shape != shape:
        raise InvalidInputError(f"{name} has shape {tuple(out.shape)}, but the result is {shape}")
    reach = 1
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride < reach and out.numel():
            raise InvalidInputError(f"{name} overlaps itself: its strides are {out.stride()}")
        reach += (size - 1) * stride


def dense_strides(shape: Sequence[int], layout: str = "r") -> tuple[int, ...]:
    """Of a new output. With layout "c", each of its matrices is column-major."""
    strides = [math.prod(max(1, n) for n in shape[i + 1 :]) for i in range(len(shape))]
    return (*strides[:-2], 1, max(1, shape[-2])) if layout == "c" else tuple(strides)


def empty_aligned(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, transposed: bool = False
) -> torch.Tensor:
    """A new tensor whose rows (its columns, if transposed) are padded so that TMA can read it."""
    *batch, rows, cols = [1] * (2 - len(shape)) + list(shape)
    if transposed:
        return empty_aligned((*batch, cols, rows), dtype, device).mT
    pitch = round_up(cols, TMA_ALIGNMENT_BYTES // dtype.itemsize)
    return torch.empty((*batch, rows, pitch), dtype=dtype, device=device)[..., :cols]
