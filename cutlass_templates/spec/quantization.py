"""Weight-only quantisation: what a stored B's codes, scales and zeros mean."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

from cutlass_templates.errors import InvalidInputError
from cutlass_templates.spec.dtypes import DTYPES
from cutlass_templates.spec.features import Feature
from cutlass_templates.spec.formats import Format
from cutlass_templates.spec.signature import PAIRED_COLUMNS, Argument

GROUPS = (32, 64, 128, 256)
#: tinygemm's tile: the columns and the values along K whose codes lie together.
TILE_COLUMNS, TILE_DEPTH = 8, 128
#: TMA reads rows that start on so many bits.
_ROW_BITS = 128


@dataclass(frozen=True)
class Number:
    """A type of code. Its C++ class is in templates/quantized/include/quantized/numbers.cuh."""

    cpp: str
    #: What each code stands for, where a byte holds two.
    nibbles: tuple[float, ...] = ()
    #: The type of a tensor of codes that lie in rows.
    stored: str = "uint8"

    @property
    def bits(self) -> int:
        return 4 if self.nibbles else 8


_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
NUMBERS = {
    "uint4": Number("ct::Int4<Element, /*Bias*/ 0, /*Signed*/ false>", (*range(16),)),
    "uint4b8": Number("ct::Int4<Element, /*Bias*/ 8, /*Signed*/ false>", (*range(-8, 8),)),
    "int4": Number("ct::Int4<Element, /*Bias*/ 8, /*Signed*/ true>", (*range(8), *range(-8, 0))),
    "e2m1": Number("ct::E2M1<Element>", (*_E2M1, *(-x for x in _E2M1))),
    "int8": Number("ct::Int8<Element>", stored="int8"),
    "e4m3": Number("ct::E4M3<Element>", stored="e4m3"),
}
ORDERS = ("swapped", "tiled")
SCALE_TYPES = ("fp32", "e8m0")
#: By kind of zeros, their type. Where it is empty, it is A's.
ZERO_TYPES = {"offsets": "", "points": "", "int8points": "int8", "uint8points": "uint8"}


@dataclass(frozen=True)
class Quantization:
    """A weight is `code * scale`, `(code - point) * scale` or `code * scale + offset`, in A's type.

    Its text is its words in this order, less the defaults: "uint4b8-tiled-g128-offsets".
    """

    number: str
    #: By default each column's codes lie along K, the low nibble first. "swapped" has the high one
    #: first. "tiled" is tinygemm's: each scale lies beside its zero, and a point must be whole.
    order: str = ""
    #: The values along K that share a scale, written "g64". 0 is all of them, written "channel".
    #: With None there are no scales.
    group: int | None = None
    #: By default, that of A.
    scale_type: str = ""
    zeros: str = ""

    def __post_init__(self) -> None:
        if fault := self._fault():
            raise InvalidInputError(f"{self} is no quantised format: {fault}")

    def _fault(self) -> str | None:
        if self.number not in NUMBERS:
            return f"it must start with one of {', '.join(NUMBERS)}"
        if self.group not in (None, 0, *GROUPS):
            return f"a group has {', '.join(map(str, GROUPS))} values"
        if self.group is None and (self.scale_type or self.zeros):
            return "it has no scales, so give a group or `channel`"
        if self.order and self.bits == 8:
            return "only codes of 4 bits have an order"
        if self.zeros == "offsets" and self.scale_type:
            return "offsets need scales of A's type"
        is_paired = self.group and not self.scale_type and self.zeros in ("offsets", "points")
        if self.is_tiled and not (is_paired and "int4" in self.number):
            return "tiled codes are int4 in groups, with offsets or points of A's type"
        return None

    @staticmethod
    @cache
    def parse(text: str) -> "Quantization":
        number, *words = str(text).strip().lower().split("-")
        groups = {"channel": 0} | {
            x: int(x[1:]) for x in words if x[:1] == "g" and x[1:].isdecimal()
        }

        def take(choices: object) -> str:
            return words.pop(0) if words and words[0] in choices else ""  # type: ignore[operator]

        fields = take(ORDERS), groups.get(take(groups)), take(SCALE_TYPES), take(ZERO_TYPES)
        if words:
            raise InvalidInputError(
                f"{text!r} is no quantised format: `{words[0]}` is unknown, or out of order"
            )
        return Quantization(number, *fields)

    def __str__(self) -> str:
        group = "" if self.group is None else f"g{self.group}" if self.group else "channel"
        return "-".join(filter(None, (self.number, self.order, group, self.scale_type, self.zeros)))

    @property
    def bits(self) -> int:
        return NUMBERS[self.number].bits

    @property
    def is_tiled(self) -> bool:
        return self.order == "tiled"

    @property
    def stored_type(self) -> str:
        return "int32" if self.is_tiled else NUMBERS[self.number].stored

    @property
    def packing(self) -> int:
        """The codes in one stored value."""
        return 8 * DTYPES[self.stored_type].size_bytes // self.bits

    def size_fault(self, sizes: Mapping[str, int]) -> str | None:
        depth = max(self.group or 0, TILE_DEPTH if self.is_tiled else _ROW_BITS // self.bits)
        for name, multiple in (("k", depth), ("n", TILE_COLUMNS if self.is_tiled else 1)):
            if name in sizes and (sizes[name] % multiple or not sizes[name]):
                return f"{self} needs {name} to be a multiple of {multiple}, not {sizes[name]}"
        return None


@dataclass(frozen=True)
class Quantized(Format):
    """B is a column-major tensor of codes. Each weight's scales and zeros are among the extras."""

    feature = Feature.QUANTIZED
    quantization: Quantization
    #: The names of B, or of a gated pair.
    weights: tuple[str, ...]
    dtype: str

    def weight(self, plain: Argument) -> Argument:
        own = self.quantization
        depth = f"k//{own.packing}" if own.packing > 1 else "k"
        return replace(plain, dtype=DTYPES[own.stored_type], dims=(depth, "n"))

    def size_fault(self, sizes: Mapping[str, int]) -> str | None:
        return self.quantization.size_fault(sizes)

    def factors(self, weight: str) -> tuple[Argument, ...]:
        """The scales of one weight, and then its zeros, as far as those are tensors."""
        own = self.quantization
        if own.group is None:
            return ()
        types = {"scales": "uint8" if own.scale_type == "e8m0" else own.scale_type}
        if own.zeros and not own.is_tiled:
            types["zeros"] = ZERO_TYPES[own.zeros]
        dims = f"k//{own.group}" if own.group else "", PAIRED_COLUMNS if own.is_tiled else "n"
        return tuple(
            Argument(f"{weight}_{x}", f"{weight}_{x}", "scale", DTYPES[dtype or self.dtype], dims)
            for x, dtype in types.items()
        )

    @property
    def extras(self) -> tuple[Argument, ...]:
        return tuple(each for weight in self.weights for each in self.factors(weight))
