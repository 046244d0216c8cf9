"""Operand formats: how A and B are stored, and what a product needs beside them.

Each has a class in runtime/formats/ for all that needs torch.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import ClassVar

from cutlass_templates.spec.dtypes import DTYPES
from cutlass_templates.spec.features import Feature
from cutlass_templates.spec.signature import PAIRED_COLUMNS, SCALE_BLOCK, Argument


@dataclass(frozen=True)
class Format:
    """The defaults describe dense operands, and a subclass says how it differs."""

    #: What a template must support to take it.
    feature: ClassVar[Feature | None] = None
    #: Whether the batch is groups of A's rows. The result then has no batch dimension.
    has_row_groups: ClassVar[bool] = False
    #: Whether B is a `PackedWeight`. A graph holds it as a tensor that only its own operator reads.
    packs_b: ClassVar[bool] = False

    @property
    def extras(self) -> tuple[Argument, ...]:
        """The arguments that follow the epilogue's inputs."""
        return ()

    def weight(self, plain: Argument) -> Argument:
        """B, or one of a gated pair, as it is stored."""
        return plain

    def size_fault(self, sizes: Mapping[str, int]) -> str | None:
        """Why no operands can have these sizes, if none can. Some may be missing."""
        return None


@dataclass(frozen=True)
class Dense(Format):
    """A and B are strided tensors."""


@dataclass(frozen=True)
class TwoFour(Format):
    """B is a `SparseWeight`, with at most two values in each four along K."""

    feature = Feature.SPARSE
    packs_b = True


@dataclass(frozen=True)
class BlockScaled(Format):
    """fp8, with an fp32 scale for each 128 values of a row of A, and for each block of B."""

    feature = Feature.BLOCK_SCALES
    #: The rows and columns of a block of B as `F.linear` holds it: "1x128" or "128x128".
    blocks: str

    @property
    def columns(self) -> int:
        """How many columns of B share a scale."""
        return 1 if self.blocks == "1x128" else SCALE_BLOCK

    @property
    def extras(self) -> tuple[Argument, ...]:
        across = "n" if self.columns == 1 else "n_blocks"
        spans = {"a_blocks": ("m", "k_blocks"), "b_blocks": ("k_blocks", across)}
        return tuple(Argument(x, x, "scale", DTYPES["fp32"], dims) for x, dims in spans.items())


@dataclass(frozen=True)
class Normed(Format):
    """The kernel applies an RMSNorm to each row of A. The epilogue's `Norm` describes it."""

    feature = Feature.NORM
    gain: str | None
    dtype: str

    @property
    def extras(self) -> tuple[Argument, ...]:
        if self.gain is None:
            return ()
        return (Argument("gain", self.gain, "gain", DTYPES[self.dtype], ("", "k")),)


@dataclass(frozen=True)
class Summed(Format):
    """The product is `a @ b + scale * (a1 @ b1 + ...)`, in one accumulator.

    All its pairs of operands have the same M, N, type and layout, and each has its own K.
    """

    feature = Feature.SUMS
    #: How many products are added to the first.
    count: int
    dtype: str

    @property
    def extras(self) -> tuple[Argument, ...]:
        return tuple(
            Argument(f"{side}{i}", f"{side}{i}", "addend", DTYPES[self.dtype], dims)
            for i in range(1, self.count + 1)
            for side, dims in (("a", ("m", f"k{i}")), ("b", (f"k{i}", "n")))
        )


_OFFSETS = Argument("offsets", "offsets", "offsets", DTYPES["int32"], ("", ""))


@dataclass(frozen=True)
class Grouped(Format):
    """Each group of A's rows meets its own matrix of B, as in a mixture of experts."""

    feature = Feature.GROUPS
    has_row_groups = True
    #: Whether the rows past the last group are written too, as if their product were 0.
    filled: bool = False
    #: Whether `a` is a table of any height, from which `indices` picks the m rows of A.
    gathered: bool = False
    #: Whether `gate` and `up` are one and the same weight, whose columns alternate between them.
    interleaved: bool = False

    @property
    def extras(self) -> tuple[Argument, ...]:
        indices = Argument("indices", "indices", "indices", DTYPES["int32"], ("m", ""))
        return (indices, _OFFSETS) if self.gathered else (_OFFSETS,)

    def weight(self, plain: Argument) -> Argument:
        return replace(plain, dims=("k", PAIRED_COLUMNS)) if self.interleaved else plain


@dataclass(frozen=True)
class GroupedAlongK(Format):
    """The batch is groups of K, as in the gradients of experts' weights. An empty one gives 0."""

    feature = Feature.GROUPS

    @property
    def extras(self) -> tuple[Argument, ...]:
        return (_OFFSETS,)


ALONG_K = "k"
_VARIANTS = [each.name for each in fields(Grouped)]
#: By the words that a problem has for it.
GROUPINGS: dict[tuple[str, ...], Format] = {
    words: Grouped(**dict.fromkeys(words, True))
    for count in range(len(_VARIANTS) + 1)
    for words in itertools.combinations(_VARIANTS, count)
} | {(ALONG_K,): GroupedAlongK()}
