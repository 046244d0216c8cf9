"""Reads the tensors of a quantised linear layer, as checkpoints hold them.

Each reader gives n x k codes, one to a value, then the scales and any zero points as n x groups.
"""

from collections.abc import Callable
from functools import partial

import torch

from cutlass_templates.errors import InvalidInputError
from cutlass_templates.runtime.codes import split_bytes

Tensors = tuple[torch.Tensor, ...]
_Zeros = torch.Tensor | None
#: For each of eight columns, the nibble of an AWQ word that holds it.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
_MX_GROUP = 32


def _require(name: str, tensor: _Zeros, dtype: torch.dtype, *shape: int | None) -> torch.Tensor:
    """A size of None may be any."""
    fits = tensor is not None and tensor.dtype == dtype and tensor.dim() == len(shape)
    if tensor is None or not fits or any(x not in (None, y) for x, y in zip(shape, tensor.shape)):  # noqa: B905
        found = "missing" if tensor is None else f"{tensor.dtype} of {tuple(tensor.shape)}"
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise InvalidInputError(f"{name} must be {dtype} of ({wanted}), and is {found}")
    return tensor


def _awq(codes: torch.Tensor, scales: torch.Tensor, zeros: _Zeros) -> Tensors:
    def unpacked(words: torch.Tensor) -> torch.Tensor:
        return split_bytes(words).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).T  # type: ignore[no-any-return]

    words = _require("codes", codes, torch.int32, None, None).shape[1]
    groups = len(_require("scales", scales, scales.dtype, None, 8 * words))
    return unpacked(codes), scales.T, unpacked(_require("zeros", zeros, torch.int32, groups, words))


def _gptq(codes: torch.Tensor, scales: torch.Tensor, zeros: _Zeros, added: int) -> Tensors:
    """The first version of the format stores each zero point less 1."""
    n = _require("codes", codes, torch.int32, None, None).shape[1]
    groups = len(_require("scales", scales, scales.dtype, None, n))
    points = split_bytes(_require("zeros", zeros, torch.int32, groups, -(-n // 8)))
    return split_bytes(codes.T), scales.T, (points[:, :n].T + added) % 16


def _bytes(codes: torch.Tensor, scales: torch.Tensor, zeros: _Zeros, dtype: torch.dtype) -> Tensors:
    def by_row(tensor: torch.Tensor) -> torch.Tensor:
        is_single = tensor.numel() == 1
        return tensor.reshape(1, 1).expand(n, 1) if is_single else torch.atleast_2d(tensor.t()).T

    n = len(_require("codes", codes, dtype, None, None))
    scales = _require(
        "scales", by_row(scales) if scales.dim() < 3 else scales, scales.dtype, n, None
    )
    if zeros is None:
        return codes, scales
    if dtype != torch.int8:
        raise InvalidInputError("only integer codes have zero points")
    points = by_row(zeros) if zeros.dim() < 3 else zeros
    return codes, scales, _require("zeros", points, torch.int8, *scales.shape)


def _mxfp4(codes: torch.Tensor, scales: torch.Tensor, zeros: _Zeros) -> Tensors:
    if zeros is not None:
        raise InvalidInputError("only integer codes have zero points")
    is_in_blocks = codes.dim() == 3 and 2 * codes.shape[2] == _MX_GROUP
    rows = _require("codes", codes.flatten(1) if is_in_blocks else codes, torch.uint8, None, None)
    exponents = scales.view(torch.uint8) if scales.dtype == torch.float8_e8m0fnu else scales
    groups = 2 * rows.shape[1] // _MX_GROUP
    return split_bytes(rows), _require("scales", exponents, torch.uint8, len(rows), groups)


#: By a format's public name: its number type, and its reader.
READERS: dict[str, tuple[str, Callable[[torch.Tensor, torch.Tensor, _Zeros], Tensors]]] = {
    "awq": ("uint4", _awq),
    "gptq": ("uint4", partial(_gptq, added=1)),
    "gptq_v2": ("uint4", partial(_gptq, added=0)),
    "int8": ("int8", partial(_bytes, dtype=torch.int8)),
    "e4m3": ("e4m3", partial(_bytes, dtype=torch.float8_e4m3fn)),
    "mxfp4": ("e2m1", _mxfp4),
}
