"""The values that a call passes and returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from cutlass_templates.spec.dtypes import DType
from cutlass_templates.spec.launch import ceil_div

#: The values along K, or along N, that share a block scale.
SCALE_BLOCK = 128
#: The dimension of a tensor that has two neighbouring values for each column.
PAIRED_COLUMNS = "2n"


def extent(dim: str, sizes: Mapping[str, int]) -> int:
    """The length of one of an argument's `dims`."""
    if head := dim.partition("%")[2]:
        return int(head)
    if dim == PAIRED_COLUMNS:
        return 2 * sizes["n"]
    name, _, run = dim.replace("_blocks", f"//{SCALE_BLOCK}").partition("//")
    return ceil_div(sizes[name], int(run or 1)) if dim else 1


def result_shape(dims: tuple[str, str], product_shape: Sequence[Any]) -> tuple[Any, ...]:
    """That of an output with these `dims`. As in torch, a reduction drops its axis."""
    *batch, m, n = product_shape
    return (*batch, *(size for size, dim in zip((m, n), dims, strict=True) if dim))


@dataclass(frozen=True)
class Argument:
    #: The name in generated code: a, b, gate, up, in_<input>, out<index>, or that of an extra.
    field: str
    #: The name in a message, and the keyword of an epilogue input.
    name: str
    role: Literal["operand", "input", "scale", "offsets", "indices", "gain", "addend", "output"]
    #: None for a Python number.
    dtype: DType | None
    #: The sizes that it spans, as (rows, columns). It is broadcast along a "". Scales span
    #: "k_blocks" and "n_blocks", runs of 8 rows are "m//8", and a head of 64 columns is "n%64".
    #: The offsets have one value for each of the batch. An added product sums over "k1", and so on.
    #: Codes that are packed 8 to a value span "k//8", and the scales of groups of 64 "k//64".
    dims: tuple[str, str]

    @property
    def run(self) -> int:
        """How many rows of the result share one of its rows, if it is indexed by runs. Else 0."""
        return int(self.dims[0].partition("m//")[2] or 0)

    @property
    def head(self) -> int:
        """Its columns, if every head of the result reads the same ones. Else 0."""
        return int(self.dims[1].partition("%")[2] or 0)

    @property
    def reduced_axis(self) -> str:
        """The "m" or "n" that an output has been reduced along. Else ""."""
        return {("m", ""): "n", ("", "n"): "m"}.get(self.dims, "") if self.role == "output" else ""

    def extents(self, sizes: Mapping[str, int]) -> tuple[int, int]:
        return extent(self.dims[0], sizes), extent(self.dims[1], sizes)
