"""`GemmProblem`: what to compute, with no word on how."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

import sympy

from cutlass_templates.errors import InvalidInputError
from cutlass_templates.spec.dtypes import DTYPES, FP8, DType, stored_dtype, to_dtype
from cutlass_templates.spec.epilogue.expression import parse, unparse
from cutlass_templates.spec.epilogue.ir import GATED, Epilogue
from cutlass_templates.spec.epilogue.ops import REDUCTIONS
from cutlass_templates.spec.features import Feature
from cutlass_templates.spec.formats import (
    GROUPINGS,
    BlockScaled,
    Dense,
    Format,
    Normed,
    Summed,
    TwoFour,
)
from cutlass_templates.spec.quantization import Quantization, Quantized
from cutlass_templates.spec.signature import Argument as Argument  # pickles name it here

LAYOUTS = ("rc", "rr", "cr", "cc")
SIZE_NAMES = ("batch", "m", "n", "k")
TMA_ALIGNMENT_BYTES = 16
ALIGNMENTS = (16, 8, 4, 2, 1)
#: A row that is normalised is read in place, 16 bytes at a time.
NORM_MULTIPLE = 8
BLOCK_SCALES = ("1x128", "128x128")
#: Stored winners are found by a problem's JSON, which has these fields only where they are set.
_RARE_FIELDS = (
    *("operand_alignment", "sparse", "out_layout"),
    *(
        "b_dtype",
        "fast_accum",
        "block_scales",
        "grouped",
        "_added_scale",
        "_quantized",
        "_grouping",
    ),
)
MAX_SIZE = 2**31 - 2**12  # TMA's coordinates are 32-bit, and a tile may overhang the edge
#: What a symbolic size counts as when configs are ranked.
_TYPICAL_SIZES = {"batch": 8, "m": 4096, "n": 4096, "k": 4096}


def _size(name: str, value: object) -> sympy.Expr:
    if isinstance(value, sympy.Expr) and value.free_symbols:
        return value
    try:
        number = -1 if isinstance(value, bool) else operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        number = -1
    if number < 0:
        raise InvalidInputError(
            f"{name} must be a whole number of 0 or more, or a sympy expression, not {value!r}"
        )
    return sympy.Integer(number)


def _size_to_json(size: sympy.Expr) -> int | str:
    return int(size) if size.is_Integer else str(size)


def depth_text(k: object, added_k: Sequence[object], added_scale: float) -> str:
    """The K of a product or of a sum of them, as in "1024", "2048+1024" or "1024+0.5*16"."""
    added = "+".join(map(str, added_k))
    if added_scale != 1:
        added = f"{added_scale}*" + (f"({added})" if len(added_k) > 1 else added)
    return f"{k}+{added}" if added_k else str(k)


@dataclass(frozen=True)
class GemmProblem:
    """`epilogue(A @ B)`, with A of m x k and B of k x n, `batch` times over.

    Args:
        m, n, k, batch: Whole numbers, or sympy expressions for sizes known only at launch.
        dtype: The type of A and B, as our name ("bf16") or a torch dtype. "tf32" is for fp32
            tensors that may be rounded to TF32.
        layout: A then B, `r` for row-major and `c` for column-major. "rc" is `F.linear`.
        epilogue: An expression such as "gelu(acc + bias[n])".
        out_dtype: The output's type, or one type for each output. The default is `dtype`, but
            bool for a comparison and fp32 for a reduction.
        input_dtypes: The types of the epilogue's inputs, by name. A vector or matrix defaults
            to `dtype`. A scalar is a Python number, unless it is named here: then it is a tensor.
        aligned: Whether the outputs and the [m,n] inputs are row-major with rows that start and
            end on 16 bytes. The default is whether contiguous tensors would be.
        operand_alignment: The bytes that the rows of A and B start on (the columns, where those
            are contiguous): 16, 8, 4, 2 or 1. Below 16, TMA cannot read them in place.
        sparse: Whether B is a `SparseWeight`, with at most two values in each four along k.
        out_layout: "c" makes the outputs of a sparse product column-major, as torch 2.11 does.
        b_dtype: The type of B, where A and B are the two different kinds of fp8.
        fast_accum: Whether fp8 sums may stay in the tensor cores, which keep about 14 bits.
            Otherwise they are promoted to fp32 after each 128 of k.
        block_scales: For fp8, the blocks of B that share an fp32 scale: "1x128" (a column) or
            "128x128". Those of A are 128 values of a row. The scales are the last two inputs.
        grouped: Whether A is `batch` groups of rows, m in all, each with its own B. The last input
            is then `offsets`: the row at which each group ends, in int32.
    """

    m: Any
    n: Any
    k: Any
    dtype: Any = "bf16"
    layout: str = "rc"
    epilogue: str | None = None
    _: KW_ONLY
    batch: Any = 1
    out_dtype: Any = None
    input_dtypes: Mapping[str, Any] | Iterable[tuple[str, Any]] = ()
    aligned: bool | None = None
    operand_alignment: int = TMA_ALIGNMENT_BYTES
    sparse: bool = False
    out_layout: str = "r"
    b_dtype: Any = None
    fast_accum: bool = False
    block_scales: str | None = None
    grouped: bool = False
    #: For the backend's sums: the K of each further product, and their scale. See `Summed`.
    _added_k: Sequence[Any] = field(default=(), repr=False)
    _added_scale: float = field(default=1.0, repr=False)
    #: For a quantised B, the text of its `Quantization`.
    _quantized: str | None = field(default=None, repr=False)
    #: Where it is `grouped`, a key of `GROUPINGS`.
    _grouping: Sequence[str] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        # Defaults stay unresolved, so that `replace(problem, dtype=...)` resolves them afresh.
        def settle(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        for name in SIZE_NAMES:
            settle(name, _size(name, getattr(self, name)))
        settle("_added_k", tuple(_size("k", each) for each in self._added_k))
        settle("_added_scale", float(self._added_scale) if self._added_k else 1.0)
        settle("_grouping", tuple(sorted(self._grouping)))
        settle("dtype", to_dtype(self.dtype).name)
        if self.layout not in LAYOUTS:
            raise InvalidInputError(
                f"unknown layout {self.layout!r}; use one of {', '.join(LAYOUTS)}"
            )
        if type(self.operand_alignment) is not int or self.operand_alignment not in ALIGNMENTS:
            raise InvalidInputError(
                f"operand_alignment must be one of {ALIGNMENTS}, not {self.operand_alignment!r}"
            )
        if self.b_dtype is not None:
            name = to_dtype(self.b_dtype).name
            settle("b_dtype", None if name == self.dtype else name)
        if self._quantized is not None:
            settle("_quantized", str(Quantization.parse(self._quantized)))
        if self.sparse or self._quantized:
            settle("layout", self.layout[0] + "c")  # packing leaves B one layout
        if not isinstance(self.epilogue, str | None):
            raise InvalidInputError(f"the epilogue must be a string, not {self.epilogue!r}")
        settle("epilogue", (self.epilogue or "").strip() or None)
        if isinstance(self.out_dtype, list | tuple):
            settle("out_dtype", tuple(stored_dtype(each).name for each in self.out_dtype))
        elif self.out_dtype is not None:
            settle("out_dtype", stored_dtype(self.out_dtype).name)
        given = dict(self.input_dtypes)
        if unknown := sorted(given.keys() - {each.name for each in self.graph.inputs}):
            raise InvalidInputError(f"input_dtypes names {unknown[0]!r}, which the epilogue lacks")
        settle("input_dtypes", tuple(sorted((k, stored_dtype(v).name) for k, v in given.items())))
        if isinstance(self.out_dtype, tuple) and len(self.out_dtype) != len(self.graph.outputs):
            raise InvalidInputError(
                f"out_dtype has {len(self.out_dtype)} types, "
                f"but the epilogue has {len(self.graph.outputs)} output(s)"
            )
        self._check_variant()

    def _check_variant(self) -> None:
        for name in ("sparse", "fast_accum", "grouped"):
            if not isinstance(value := getattr(self, name), bool):
                raise InvalidInputError(f"{name} must be True or False, not {value!r}")
        if self._grouping and not (self.grouped and self._grouping in GROUPINGS):
            raise InvalidInputError(f"no product is grouped as {'-'.join(self._grouping)}")
        if self.out_layout != "r" and not (self.out_layout == "c" and self.sparse):
            raise InvalidInputError(
                f"out_layout must be 'r', or 'c' with a sparse B, not {self.out_layout!r}"
            )
        if self.block_scales not in (None, *BLOCK_SCALES):
            raise InvalidInputError(
                f"unknown block_scales {self.block_scales!r}; use one of {', '.join(BLOCK_SCALES)}"
            )
        if self.b_dtype and {self.dtype, self.b_dtype} != set(FP8):
            raise InvalidInputError("A and B must have one dtype, unless both are fp8")
        if (self.fast_accum or self.block_scales) and self.dtype not in FP8:
            raise InvalidInputError(f"fast_accum and block_scales are for fp8, not {self.dtype}")
        if self.fast_accum and self.block_scales:
            raise InvalidInputError("block scales are applied as sums are promoted: no fast_accum")
        if not math.isfinite(self._added_scale):
            raise InvalidInputError(f"an added product cannot be scaled by {self._added_scale}")
        if taken := {x.name for x in self.extras} & {x.name for x in self.graph.inputs}:
            raise InvalidInputError(f"`{min(taken)}` cannot name an input of this epilogue")

    @cached_property
    def graph(self) -> Epilogue:
        return parse(self.epilogue or "acc", self.dtype == "fp64")

    @cached_property
    def formats(self) -> tuple[Format, ...]:
        """The formats that its fields ask for. No kernel takes more than one."""
        found: list[Format] = [TwoFour()] * self.sparse
        found += [] if self.block_scales is None else [BlockScaled(self.block_scales)]
        if self._quantized:
            found += [Quantized(Quantization.parse(self._quantized), self._weights, self.dtype)]
        found += [GROUPINGS[tuple(self._grouping)]] * self.grouped
        found += [Normed(self.graph.norm.gain, self.dtype)] if self.graph.norm else []
        found += [Summed(len(self._added_k), self.dtype)] if self._added_k else []
        return tuple(found) or (Dense(),)

    @property
    def format(self) -> Format:
        return self.formats[-1]

    @property
    def features(self) -> tuple[Feature, ...]:
        """What a kernel must support to serve it."""
        found = [each.feature for each in self.formats if each.feature]
        found += [Feature.REDUCTIONS] * bool(self.reduced_outputs)
        found += [Feature.RUN_INPUTS] * any(each.run for each in self.inputs)
        found += [Feature.HEADS] * self.graph.has_heads
        return tuple(found)

    @property
    def _weights(self) -> tuple[str, ...]:
        return GATED if self.graph.products == GATED else ("b",)

    @cached_property
    def inputs(self) -> tuple[Argument, ...]:
        """A, then B (or the gate and up weights), then the epilogue's inputs, then `extras`."""
        dtype, b_dtype = DTYPES[self.dtype], DTYPES[self.b_dtype or self.dtype]
        result = [Argument("a", "a", "operand", dtype, ("m", "k"))]
        weights = (Argument(name, name, "operand", b_dtype, ("k", "n")) for name in self._weights)
        result += map(self.format.weight, weights)
        given = dict(self.input_dtypes)
        for each in self.graph.inputs:
            own = (
                stored_dtype(given.get(each.name, self.dtype))
                if each.kind or each.name in given
                else None
            )
            result.append(Argument(f"in_{each.name}", each.name, "input", own, each.domain.dims))
        return (*result, *self.extras)

    @cached_property
    def extras(self) -> tuple[Argument, ...]:
        """What it needs beside A and B: block scales, groups' offsets, a gain or further pairs."""
        return tuple(x for each in self.formats for x in each.extras)

    def _usual_types(self, floats: str) -> list[str]:
        """Those of the outputs, where `out_dtype` gives none."""
        results = (self.graph.nodes[index] for index in self.graph.outputs)
        return ["bool" if x.is_bool else "fp32" if x.op in REDUCTIONS else floats for x in results]

    @cached_property
    def outputs(self) -> tuple[Argument, ...]:
        """One for each result of the epilogue, with its type and dimensions."""
        result = []
        for i, usual in enumerate(self._usual_types(self.dtype)):
            given = self.out_dtype[i] if isinstance(self.out_dtype, tuple) else self.out_dtype
            name = "out" if len(self.graph.outputs) == 1 else f"out[{i}]"
            dims = self.graph.stored_domain(i).dims
            result.append(Argument(f"out{i}", name, "output", stored_dtype(given or usual), dims))
        return tuple(result)

    @property
    def reduced_outputs(self) -> tuple[Argument, ...]:
        return tuple(each for each in self.outputs if each.reduced_axis)

    @property
    def partials(self) -> tuple[Argument, ...]:
        """For each reduced output, the scratch tensor that holds its fp32 partials."""
        fp32 = DTYPES["fp32"]
        return tuple(
            replace(x, field=f"{x.field}_partials", dtype=fp32) for x in self.reduced_outputs
        )

    @property
    def is_appendable(self) -> bool:
        """Whether its result could be K or V: one 16-bit matrix of heads."""
        stored = [(x.dims, x.dtype and x.dtype.size_bytes) for x in self.outputs]
        return bool(self.graph.head) and stored == [(("m", "n"), 2)] and not self.grouped

    @cached_property
    def matrices(self) -> tuple[tuple[Argument, DType], ...]:
        """The inputs and outputs that vary with both m and n, with their types."""
        every = (x for x in (*self.inputs, *self.outputs) if x.dims[0] == "m")
        return tuple((x, x.dtype) for x in every if (x.dims[1] == "n" or x.head) and x.dtype)

    @property
    def is_aligned(self) -> bool:
        if self.aligned is not None:
            return self.aligned
        return bool(self.n.is_Integer) and all(
            self.n * dtype.size_bytes % TMA_ALIGNMENT_BYTES == 0 for _, dtype in self.matrices
        )

    @property
    def allows_cheap_forms(self) -> bool:
        """Whether every result is rounded to 16 bits or fewer, which hides a cheap form's error.

        In a reduction such errors may add up, so there each term must be rounded. Heads take none.
        """
        nodes = self.graph.nodes
        return not self.graph.has_heads and all(
            nodes[nodes[index].args[0]].op in ("bf16", "fp16")
            if output.reduced_axis
            else output.dtype and output.dtype.size_bytes <= 2
            for index, output in zip(self.graph.outputs, self.outputs, strict=True)
        )

    @property
    def is_plain_product(self) -> bool:
        """Whether `torch.matmul` could compute it."""
        return self.dtype not in (*FP8, "int8") and self.format == Dense()

    @property
    def is_concrete(self) -> bool:
        return all(size.is_Integer for size in self._declared_sizes.values())

    @property
    def _declared_sizes(self) -> dict[str, Any]:
        added = {f"k{i}": size for i, size in enumerate(self._added_k, 1)}
        return {name: getattr(self, name) for name in SIZE_NAMES} | added

    @property
    def _added_sizes(self) -> dict[str, int]:
        """As `sizes`, for "k1" and on."""
        typical, added = _TYPICAL_SIZES["k"], enumerate(self._added_k, 1)
        return {f"k{i}": int(size) if size.is_Integer else typical for i, size in added}

    @property
    def _depth_text(self) -> str:
        text = depth_text(self.k, self._added_k, self._added_scale)
        return f"({text})" if self._added_k else text

    def sizes(self) -> dict[str, int]:
        """Whole numbers for every size, with a typical value in place of a symbolic one."""
        values = {name: getattr(self, name) for name in SIZE_NAMES}
        return {k: int(v) if v.is_Integer else _TYPICAL_SIZES[k] for k, v in values.items()}

    def size_fault(self, sizes: Mapping[str, int]) -> str | None:
        """Why it cannot be computed at these sizes, if it cannot."""
        if (head := self.graph.head) and sizes.get("n", 0) % head:
            return f"n is {sizes['n']}, which is no whole number of heads of {head}"
        if self.graph.norm and (sizes.get("k") == 0 or sizes.get("k", 0) % NORM_MULTIPLE):
            return f"rms_norm() needs a k that is a multiple of {NORM_MULTIPLE}, not {sizes['k']}"
        return self.format.size_fault(sizes)

    def with_sizes(self, sizes: Mapping[str, Any]) -> "GemmProblem":
        """The same kernels' problem at other sizes."""
        return replace(self, aligned=self.is_aligned, **sizes)

    def with_free_sizes(self, names: Sequence[str] = SIZE_NAMES) -> "GemmProblem":
        sizes: dict[str, Any] = {name: sympy.Symbol(name) for name in names}
        if "k" in names:
            sizes["_added_k"] = [*map(sympy.Symbol, self._added_sizes)]
        return self.with_sizes(sizes)

    def with_usual_types(self) -> "GemmProblem":
        """The types that were left open, as a model with 8-bit operands would have them.

        Outputs and inputs are bf16, but plain int8 sums are int32, and a `...scale` is fp32.
        """
        if self.dtype not in (*FP8, "int8"):
            return self
        usual = "int32" if self.dtype == "int8" and self.graph.is_identity else "bf16"
        outputs = self._usual_types(usual)
        vectors = (each.name for each in self.graph.inputs if each.kind)
        inputs = {name: "fp32" if name.endswith("scale") else "bf16" for name in vectors}
        return replace(
            self, out_dtype=self.out_dtype or outputs, input_dtypes=inputs | dict(self.input_dtypes)
        )

    def to_json(self) -> dict[str, Any]:
        """The canonical form, with defaults resolved. `GemmProblem(**...)` reads it back."""
        rare = {name: getattr(self, name) for name in _RARE_FIELDS}
        return {
            **{name: _size_to_json(getattr(self, name)) for name in SIZE_NAMES},
            **({"_added_k": [*map(_size_to_json, self._added_k)]} if self._added_k else {}),
            "dtype": self.dtype,
            "layout": self.layout,
            "epilogue": unparse(self.graph),
            "out_dtype": [x.dtype.name for x in self.outputs if x.dtype],
            "input_dtypes": {
                x.name: x.dtype.name for x in self.inputs if x.role == "input" and x.dtype
            },
            "aligned": self.is_aligned,
            **{name: value for name, value in rare.items() if value != getattr(GemmProblem, name)},
        }

    @property
    def form(self) -> str:
        """All but the sizes and the epilogue, as in "e4m3 rc fast-accum"."""
        is_unaligned = self.operand_alignment < TMA_ALIGNMENT_BYTES
        words = (
            f"{self.dtype}x{self.b_dtype}" if self.b_dtype else self.dtype,
            f"{self.layout}@{self.operand_alignment}" if is_unaligned else self.layout,
            self.sparse and "sparse",
            self._quantized,
            self.out_layout == "c" and "to-columns",
            self.grouped and "-".join(("grouped", *self._grouping)),
            self.fast_accum and "fast-accum",
            self.block_scales and f"{self.block_scales}-scaled",
        )
        return " ".join(word for word in words if isinstance(word, str))

    def __str__(self) -> str:
        batch = "" if self.batch == 1 else f"{self.batch} x "
        epilogue = "" if self.graph.is_identity else f" -> {self.epilogue}"
        return f"{batch}{self.m}x{self.n}x{self._depth_text} {self.form}{epilogue}"
