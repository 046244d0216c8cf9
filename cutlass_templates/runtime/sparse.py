"""`SparseWeight`: a 2:4 sparse B, packed as Hopper's sparse matrix instructions read it."""

import copy

import torch
from torch.sparse import SparseSemiStructuredTensor
from torch.utils.weak import WeakIdKeyDictionary

from cutlass_templates.errors import CantImplementError, InvalidInputError
from cutlass_templates.space.collective import SPARSE_K_MULTIPLE, SPARSE_TILE_K
from cutlass_templates.spec.launch import ceil_div

_BLOCK_ROWS = 64
_VALUES_PER_BYTE = 8
#: Two groups that each keep their first two values: the metadata of the padding.
_FILLER = 0b0100_0100
#: Reorders the axes of `_metadata_axes` to those of CUTLASS's `Sm90GemmSparseConfig`.
_STORED_ORDER = (4, 0, 1, 6, 3, 5, 2, 7)


def _metadata_axes(k: int, n: int) -> tuple[int, ...]:
    """The rows of the padded metadata as four axes, and then the bytes of a row as four."""
    steps = ceil_div(k, SPARSE_TILE_K)
    return ceil_div(n, _BLOCK_ROWS), 4, 2, 8, steps, SPARSE_TILE_K // 32, 2, 2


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


class SparseWeight:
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
        padded = (axes[0] * _BLOCK_ROWS, axes[4] * SPARSE_TILE_K // _VALUES_PER_BYTE)
        metadata = places.new_full(padded, _FILLER)
        metadata[:n, : k // _VALUES_PER_BYTE] = places[:, ::2] | places[:, 1::2] << 4
        stored = metadata.view(axes).permute(_STORED_ORDER)
        self._packed = torch.cat([values.flatten().view(torch.uint8), stored.flatten()])

    def to_dense(self) -> torch.Tensor:
        k, n = self.shape
        values, stored = self._packed.tensor_split([k * n])
        axes = _metadata_axes(k, n)
        metadata = stored.new_empty(axes)
        metadata.permute(_STORED_ORDER).copy_(stored.view([axes[i] for i in _STORED_ORDER]))
        pairs = metadata.view(axes[0] * _BLOCK_ROWS, -1)[:n, : k // _VALUES_PER_BYTE]
        places = torch.stack([pairs >> shift & 3 for shift in (0, 2, 4, 6)], -1).view(n, -1, 2)
        groups = torch.zeros((n, k // 4, 4), dtype=self.dtype, device=self.device)
        groups.scatter_(-1, places.long(), values.view(self.dtype).view(n, -1, 2))
        return groups.view(n, k).T

    def clone(self) -> "SparseWeight":
        other = copy.copy(self)
        other._packed = self._packed.clone()
        return other

    def dim(self) -> int:
        return 2

    def data_ptr(self) -> int:
        return self._packed.data_ptr()

    def __repr__(self) -> str:
        return f"SparseWeight({tuple(self.shape)}, {self.dtype}, {self.device})"


#: By torch's own packed tensor: its version, and our copy.
_converted = WeakIdKeyDictionary()


def from_semi_structured(b: SparseSemiStructuredTensor) -> SparseWeight:
    """torch's format is opaque, so the weight is packed again, once for as long as it lives."""
    if b.packed_t is None:
        raise InvalidInputError("a semi-structured b must be sparse along k: pass `weight.t()`")
    state = (b.shape, 0 if b.packed_t.is_inference() else b.packed_t._version)
    if (found := _converted.get(b.packed_t)) is None or found[0] != state:
        found = _converted[b.packed_t] = (state, SparseWeight(b))
    weight: SparseWeight = found[1]
    return weight
