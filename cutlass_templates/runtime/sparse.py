"""`SparseWeight`: a 2:4 sparse B, packed as cuSPARSELt packs it for Hopper."""

import math

import torch
from torch.sparse import SparseSemiStructuredTensor

from cutlass_templates.errors import CantImplementError, InvalidInputError
from cutlass_templates.runtime.packed_weight import PackedWeight
from cutlass_templates.space.collective import SPARSE_K_MULTIPLE, SPARSE_TILE_K
from cutlass_templates.spec.launch import ceil_div
from cutlass_templates.spec.problem import TMA_ALIGNMENT_BYTES

BLOCK_ROWS = 64
_GROUP = 4
#: A group that keeps its first two values: the metadata of the padding.
_FILLER = 0b0100
#: Reorders the axes of `_metadata_axes` as templates/collective/include/collective/sparse.cuh says.
_STORED_ORDER = (0, 4, 5, 1, 3, 7, 6, 2)


def _metadata_axes(k: int, n: int) -> tuple[int, ...]:
    """The rows of the padded metadata as four axes, and then the groups of a row as four."""
    return ceil_div(n, BLOCK_ROWS), 4, 2, 8, ceil_div(k, SPARSE_TILE_K), 2, 2, 4


def packed_bytes(k: int, n: int) -> int:
    return k * n + math.prod(_metadata_axes(k, n)) // 2


def pruned(weight: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Each four along K keep two values at random."""
    k, n = weight.shape
    patterns = torch.tensor([0b0011, 0b0101, 0b0110, 0b1001, 0b1010, 0b1100], dtype=torch.uint8)
    picks = torch.randint(len(patterns), (k // 4, n), generator=generator, device=weight.device)
    chosen = patterns.to(weight.device)[picks]
    return weight * torch.stack([chosen >> bit & 1 for bit in range(4)], 1).view(k, n)


def _dense(b: torch.Tensor) -> torch.Tensor:
    if not isinstance(b, SparseSemiStructuredTensor):
        return b
    with torch.autocast(b.device.type, enabled=False):
        result: torch.Tensor = b.t().to_dense().T if b.packed is None else b.to_dense()
    return result


def _check(b: object) -> None:
    if not isinstance(b, torch.Tensor) or b.layout is not torch.strided or b.dim() != 2:
        raise InvalidInputError("a sparse weight is made from a tensor of 2 dimensions, k x n")
    if b.dtype not in (torch.bfloat16, torch.float16):
        raise CantImplementError(f"a sparse weight is bf16 or fp16, not {b.dtype}")
    if not b.numel() or b.shape[0] % SPARSE_K_MULTIPLE:
        raise CantImplementError(
            f"a sparse weight is not empty, and its k is a multiple of {SPARSE_K_MULTIPLE}; "
            f"this one is {tuple(b.shape)}"
        )


def _split(b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each column of b, two values of each four, and four bits that give their places."""
    groups = b.T.unflatten(1, (-1, 4))
    kept = groups != 0
    if (crowded := kept.sum(-1, dtype=torch.uint8) > 2).any():
        column, group = divmod(int(crowded.flatten().byte().argmax()), crowded.shape[1])
        raise InvalidInputError(
            f"b is not 2:4 sparse along k: b[{4 * group}:{4 * group + 4}, {column}] "
            "has more than two values that are not 0"
        )
    has, value = kept.unbind(-1), groups.unbind(-1)
    # The places must rise, so a group with fewer than two values is filled up from its ends.
    first_is = (~has[0] & has[1], ~has[0] & ~has[1] & has[2])
    second_is = (has[0] & has[1], (has[0] | has[1]) & has[2])
    first = torch.where(first_is[0], value[1], torch.where(first_is[1], value[2], value[0]))
    second = torch.where(second_is[0], value[1], torch.where(second_is[1], value[2], value[3]))
    places = first_is[0].byte() + 2 * first_is[1].byte()
    places |= (3 - 2 * second_is[0].byte() - second_is[1].byte()) << 2
    return torch.stack([first, second], -1), places


class SparseWeight(PackedWeight):
    """A packed copy of a 2:4 sparse B, to pass to `gemm` in its place. It is 9/16 of the size.

    Args:
        b: k x n, in bf16 or fp16, with at most two values that are not 0 in each four along k.
            For `F.linear` that is `weight.T`. It may be one of torch's semi-structured tensors.
    """

    def __init__(self, b: torch.Tensor) -> None:
        _check(b)
        self.shape, self.dtype, self.device = b.shape, b.dtype, b.device
        k, n = self.shape
        with torch.no_grad():
            values, places = _split(_dense(b))
        axes = _metadata_axes(k, n)
        padded = (math.prod(axes[:4]), math.prod(axes[4:]))
        metadata = places.new_full(padded, _FILLER)
        metadata[:n, : k // _GROUP] = places
        low, high = metadata.view(axes).permute(_STORED_ORDER).unbind(-1)
        self._packed = torch.cat([values.flatten().view(torch.uint8), (low | high << 4).flatten()])

    @classmethod
    def _around(cls, packed: torch.Tensor, k: int) -> "SparseWeight":
        """With no copy, from cuSPARSELt's tensor of n rows. See `cusparselt.packs_like_us`."""
        weight = cls.__new__(cls)
        weight.shape = torch.Size((k, len(packed)))
        weight.dtype, weight.device = packed.dtype, packed.device
        weight._packed = packed.detach().reshape(-1).view(torch.uint8)
        if weight.data_ptr() % TMA_ALIGNMENT_BYTES:
            weight._packed = weight._packed.clone()
        if len(weight._packed) < packed_bytes(*weight.shape):
            raise InvalidInputError(f"the packed weight is too small for {tuple(weight.shape)}")
        return weight

    def to_dense(self) -> torch.Tensor:
        """The k x n matrix, with its zeros."""
        k, n = self.shape
        values, stored, _ = self._packed.tensor_split([k * n, packed_bytes(k, n)])
        axes = _metadata_axes(k, n)
        metadata = stored.new_empty(axes)
        nibbles = torch.stack([stored & 15, stored >> 4], -1)
        metadata.permute(_STORED_ORDER).copy_(nibbles.view([axes[i] for i in _STORED_ORDER]))
        pairs = metadata.view(axes[0] * BLOCK_ROWS, -1)[:n, : k // _GROUP]
        places = torch.stack([pairs & 3, pairs >> 2], -1)
        groups = torch.zeros((n, k // _GROUP, _GROUP), dtype=self.dtype, device=self.device)
        groups.scatter_(-1, places.long(), values.view(self.dtype).view(n, -1, 2))
        return groups.view(n, k).T
