"""`Append`: a call's result also goes into a static KV cache, at positions held on the GPU."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch

from cutlass_templates.spec.launch import APPEND_FORMAT

_PACK = struct.Struct(APPEND_FORMAT).pack
NOTHING = bytes(struct.calcsize(APPEND_FORMAT))
_MAX_INT32 = 2**31 - 1


class Append(NamedTuple):
    """The result's rows are the tokens of each sequence in turn, and its columns are heads."""

    #: Sequences, heads, positions, and the values of a head.
    cache: torch.Tensor
    #: Each token's position or, with no dimension, that of the first of a run. It is int64.
    positions: torch.Tensor

    @classmethod
    def along(cls, dim: int, cache: torch.Tensor, positions: torch.Tensor) -> "Append":
        """For a cache that has its positions in dimension 1 or 2."""
        return cls(cache if dim == 2 else cache.transpose(1, 2), positions)

    def has_strides_for(self, head: int) -> bool:
        """Kernels store two 16-bit values at a time."""
        *strides, last = self.cache.stride()
        is_even = not any(each % 2 for each in strides)
        counts = (self.cache.shape[2], *self.positions.stride())
        return self.cache.shape[3] == head and last == 1 and is_even and max(counts) <= _MAX_INT32

    def suits_kernels(self, head: int) -> bool:
        return self.cache.data_ptr() % 4 == 0 and self.has_strides_for(head)

    def numbers(self, rows: int) -> tuple[int, ...]:
        """The fields of a `ct::Append` that follow its two pointers."""
        cache, positions = self
        sequences, _, capacity, _ = cache.shape
        steps = (positions.stride(0), 0) if positions.dim() else (0, 1)
        return (*cache.stride()[:3], rows // sequences, capacity, *steps)

    def packed(self, rows: int) -> bytes:
        return _PACK(self.cache.data_ptr(), self.positions.data_ptr(), *self.numbers(rows))


def append_by_torch(appends: Sequence[Append | None], results: Sequence[torch.Tensor]) -> None:
    for append, result in zip(appends, results, strict=True):
        if not append or not result.numel():
            continue
        cache, positions = append
        sequences, heads, _, head = cache.shape
        tokens = result.reshape(sequences, -1, heads, head).transpose(1, 2)
        if not positions.dim():
            positions = positions + torch.arange(tokens.shape[2], device=cache.device)
        cache[:, :, positions] = tokens
