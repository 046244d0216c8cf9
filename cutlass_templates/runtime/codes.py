"""Quantised weights in torch: packing their codes, and the dense weight that they stand for."""

from collections.abc import Sequence

import torch

from cutlass_templates.spec.quantization import NUMBERS, TILE_COLUMNS, TILE_DEPTH, Quantization

E8M0_BIAS = 127
#: Nibble 4 p + i of word j of lane 4 r + c holds row r of its tile, at k = 32 j + 8 i + 2 c + p.
#: This takes the axes (tile, block, r, c, j, p, i) to (tile, r, block, j, i, c, p).
_UNTILED = (0, 2, 1, 4, 6, 3, 5)
_TILED = tuple(map(_UNTILED.index, range(len(_UNTILED))))


def split_bytes(packed: torch.Tensor) -> torch.Tensor:
    """Each byte's low nibble, and then its high one."""
    stored = packed.contiguous().view(torch.uint8)
    return torch.stack([stored & 15, stored >> 4], -1).flatten(-2)


def _join_bytes(nibbles: torch.Tensor) -> torch.Tensor:
    return (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).contiguous()


def _swap_pairs(nibbles: torch.Tensor) -> torch.Tensor:
    return nibbles.reshape(-1, 2).flip(-1).view(nibbles.shape)


def pack(own: Quantization, nibbles: torch.Tensor) -> torch.Tensor:
    """From n x k codes of 4 bits, each in a uint8, to a tensor of n rows."""
    n, k = nibbles.shape
    if own.is_tiled:
        axes = (n // TILE_COLUMNS, TILE_COLUMNS, k // TILE_DEPTH, 4, 4, 4, 2)
        return _join_bytes(nibbles.reshape(axes).permute(_TILED).reshape(n, k)).view(torch.int32)
    return _join_bytes(_swap_pairs(nibbles) if own.order else nibbles)


def _unpack(own: Quantization, packed: torch.Tensor) -> torch.Tensor:
    n, k = (nibbles := split_bytes(packed)).shape
    if own.is_tiled:
        axes = (n // TILE_COLUMNS, k // TILE_DEPTH, TILE_COLUMNS, 4, 4, 2, 4)
        return nibbles.reshape(axes).permute(_UNTILED).reshape(n, k)
    return _swap_pairs(nibbles) if own.order else nibbles


def _numbers(own: Quantization, packed: torch.Tensor) -> torch.Tensor:
    """In fp32. A table would be a constant, which a graph's capture cannot copy to the GPU."""
    if not (table := NUMBERS[own.number].nibbles):
        return packed.float()
    codes = _unpack(own, packed)
    values = codes.float() + table[0]
    for code, value in enumerate(table):
        if value != code + table[0]:
            values = values.masked_fill(codes == code, value)
    return values


def powers_of_two(e8m0: torch.Tensor) -> torch.Tensor:
    """In fp32, where the least is a subnormal. The greatest code is NaN."""
    bits = e8m0.int() << 23
    return torch.where((e8m0 == 0) | (e8m0 == 255), bits | 1 << 22, bits).view(torch.float32)


def dequantize(
    own: Quantization, b: torch.Tensor, factors: Sequence[torch.Tensor], dtype: torch.dtype
) -> torch.Tensor:
    """The k x n weight, rounded as the kernel does it. The tensors are as a problem has them."""
    values = _numbers(own, b.T)
    if not factors:
        return values.to(dtype).T
    factors = [each.reshape(-1, each.shape[-1]).T for each in factors]
    if own.is_tiled:
        factors = factors[0].unflatten(0, (-1, 2)).unbind(1)
    scales, *zeros = (each[..., None] for each in factors)
    scales = powers_of_two(scales) if own.scale_type == "e8m0" else scales.float()
    values = values.reshape(len(values), scales.shape[1], -1)
    if own.zeros == "offsets":
        values = values * scales + zeros[0].float()
    else:
        values = ((values - zeros[0].float()).to(dtype).float() if zeros else values) * scales
    return values.flatten(1).to(dtype).T
