"""The values that a call passes and returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from cutlass_templates.spec.dtypes import DType
from cutlass_templates.spec.launch import ceil_div

#: The values along K, or along N, that share a block scale.
SCALE_BLOCK = 128


def extent(dim: str, sizes: Mapping[str, int]) -> int:
    """The length of one of an argument's `dims`."""
    name, _, blocks = dim.partition("_")
    return ceil_div(sizes[name], SCALE_BLOCK if blocks else 1) if dim else 1


@dataclass(frozen=True)
class Argument:
    #: The name in generated code: a, b, gate, up, in_<input>, out<index>, or that of an extra.
    field: str
    #: The name in a message, and the keyword of an epilogue input.
    name: str
    role: Literal["operand", "input", "scale", "offsets", "output"]
    #: None for a Python number.
    dtype: DType | None
    #: The sizes that it spans, as (rows, columns). It is broadcast along a "". Scales span
    #: "k_blocks" and "n_blocks". The offsets have one value for each of the batch.
    dims: tuple[str, str]

    def extents(self, sizes: Mapping[str, int]) -> tuple[int, int]:
        return extent(self.dims[0], sizes), extent(self.dims[1], sizes)
