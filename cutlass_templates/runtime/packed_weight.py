"""`PackedWeight`: a B that is not a strided tensor."""

import copy
from typing import TypeVar

import torch

_Self = TypeVar("_Self", bound="PackedWeight")


class PackedWeight:
    #: Those of the k x n matrix that it stands for.
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    #: The bytes that the kernel reads.
    _packed: torch.Tensor

    def to_dense(self) -> torch.Tensor:
        """The k x n matrix."""
        raise NotImplementedError

    def clone(self: _Self) -> _Self:
        other = copy.copy(self)
        other._packed = self._packed.clone()
        return other

    def dim(self) -> int:
        return 2

    def data_ptr(self) -> int:
        return self._packed.data_ptr()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({tuple(self.shape)}, {self.dtype}, {self.device})"
