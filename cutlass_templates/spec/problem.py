"""`GemmProblem`: what to compute, with no word on how."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, Literal

import sympy

from cutlass_templates.errors import InvalidInputError
from cutlass_templates.spec.dtypes import DTYPES, DType, to_dtype
from cutlass_templates.spec.epilogue import GATED, Epilogue
from cutlass_templates.spec.expression import parse, unparse

LAYOUTS = ("rc", "rr", "cr", "cc")
SIZE_NAMES = ("batch", "m", "n", "k")
TMA_ALIGNMENT_BYTES = 16
ALIGNMENTS = (16, 8, 4, 2, 1)
MAX_SIZE = 2**31 - 2**12  # TMA's coordinates are 32-bit, and a tile may overhang the edge
#: What a symbolic size counts as when configs are ranked.
_TYPICAL_SIZES = {"batch": 8, "m": 4096, "n": 4096, "k": 4096}


@dataclass(frozen=True)
class Argument:
    """One value that a call passes or returns."""

    #: The name in generated code: a, b, gate, up, in_<input> or out<index>.
    field: str
    #: The name in a message, and the keyword of an epilogue input.
    name: str
    role: Literal["operand", "input", "output"]
    #: None for a Python number.
    dtype: DType | None
    #: The sizes that it spans, as (rows, columns). It is broadcast along a "".
    dims: tuple[str, str]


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


@dataclass(frozen=True)
class GemmProblem:
    """`epilogue(A @ B)`, with A of m x k and B of k x n, `batch` times over.

    Args:
        m, n, k, batch: Whole numbers, or sympy expressions for sizes known only at launch.
        dtype: The type of A and B, as our name ("bf16") or a torch dtype.
        layout: A then B, `r` for row-major and `c` for column-major. "rc" is `F.linear`.
        epilogue: An expression such as "gelu(acc + bias[n])".
        out_dtype: The output's type, or one type for each output. The default is `dtype`, or
            bool for a comparison.
        input_dtypes: The types of the epilogue's inputs, by name. A vector or matrix defaults
            to `dtype`. A scalar is a Python number, unless it is named here: then it is a tensor.
        aligned: Whether the outputs and the [m,n] inputs are row-major with rows that start and
            end on 16 bytes. The default is whether contiguous tensors would be.
        operand_alignment: The bytes that the rows of A and B start on (the columns, where those
            are contiguous): 16, 8, 4, 2 or 1. Below 16, TMA cannot read them in place.
        sparse: Whether B is a `SparseWeight`, with at most two values in each four along k.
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

    def __post_init__(self) -> None:
        # Defaults stay unresolved, so that `replace(problem, dtype=...)` resolves them afresh.
        def settle(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        for name in SIZE_NAMES:
            settle(name, _size(name, getattr(self, name)))
        settle("dtype", to_dtype(self.dtype).name)
        if self.layout not in LAYOUTS:
            raise InvalidInputError(
                f"unknown layout {self.layout!r}; use one of {', '.join(LAYOUTS)}"
            )
        if type(self.operand_alignment) is not int or self.operand_alignment not in ALIGNMENTS:
            raise InvalidInputError(
                f"operand_alignment must be one of {ALIGNMENTS}, not {self.operand_alignment!r}"
            )
        if not isinstance(self.sparse, bool):
            raise InvalidInputError(f"sparse must be True or False, not {self.sparse!r}")
        if self.sparse:
            settle("layout", self.layout[0] + "c")  # packing leaves B one layout
        if not isinstance(self.epilogue, str | None):
            raise InvalidInputError(f"the epilogue must be a string, not {self.epilogue!r}")
        settle("epilogue", (self.epilogue or "").strip() or None)
        if isinstance(self.out_dtype, list | tuple):
            settle("out_dtype", tuple(to_dtype(each).name for each in self.out_dtype))
        elif self.out_dtype is not None:
            settle("out_dtype", to_dtype(self.out_dtype).name)
        given = dict(self.input_dtypes)
        if unknown := sorted(given.keys() - {each.name for each in self.graph.inputs}):
            raise InvalidInputError(f"input_dtypes names {unknown[0]!r}, which the epilogue lacks")
        settle("input_dtypes", tuple(sorted((k, to_dtype(v).name) for k, v in given.items())))
        if isinstance(self.out_dtype, tuple) and len(self.out_dtype) != len(self.graph.outputs):
            raise InvalidInputError(
                f"out_dtype has {len(self.out_dtype)} types, "
                f"but the epilogue has {len(self.graph.outputs)} output(s)"
            )

    @cached_property
    def graph(self) -> Epilogue:
        return parse(self.epilogue or "acc", self.dtype == "fp64")

    @cached_property
    def inputs(self) -> tuple[Argument, ...]:
        """A, then B (or the gate and up weights), then the epilogue's inputs."""
        dtype = DTYPES[self.dtype]
        weights = GATED if self.graph.products == GATED else ("b",)
        result = [Argument("a", "a", "operand", dtype, ("m", "k"))]
        result += [Argument(name, name, "operand", dtype, ("k", "n")) for name in weights]
        given = dict(self.input_dtypes)
        for each in self.graph.inputs:
            own = DTYPES[given[each.name]] if each.name in given else dtype if each.kind else None
            dims = ("m" * ("m" in each.kind), "n" * ("n" in each.kind))
            result.append(Argument(f"in_{each.name}", each.name, "input", own, dims))
        return tuple(result)

    @cached_property
    def outputs(self) -> tuple[Argument, ...]:
        result = []
        for i, index in enumerate(self.graph.outputs):
            given = self.out_dtype[i] if isinstance(self.out_dtype, tuple) else self.out_dtype
            dtype = DTYPES[given or ("bool" if self.graph.nodes[index].is_bool else self.dtype)]
            name = "out" if len(self.graph.outputs) == 1 else f"out[{i}]"
            result.append(Argument(f"out{i}", name, "output", dtype, ("m", "n")))
        return tuple(result)

    @cached_property
    def matrices(self) -> tuple[tuple[Argument, DType], ...]:
        """The m x n inputs and outputs, with their types."""
        every = (*self.inputs, *self.outputs)
        return tuple((x, x.dtype) for x in every if x.dims == ("m", "n") and x.dtype)

    @property
    def is_aligned(self) -> bool:
        if self.aligned is not None:
            return self.aligned
        return bool(self.n.is_Integer) and all(
            self.n * dtype.size_bytes % TMA_ALIGNMENT_BYTES == 0 for _, dtype in self.matrices
        )

    @property
    def is_concrete(self) -> bool:
        return all(getattr(self, name).is_Integer for name in SIZE_NAMES)

    def sizes(self) -> dict[str, int]:
        """Whole numbers for every size, with a typical value in place of a symbolic one."""
        values = {name: getattr(self, name) for name in SIZE_NAMES}
        return {k: int(v) if v.is_Integer else _TYPICAL_SIZES[k] for k, v in values.items()}

    def with_sizes(self, sizes: Mapping[str, Any]) -> "GemmProblem":
        """The same kernels' problem at other sizes."""
        return replace(self, aligned=self.is_aligned, **sizes)

    def with_free_sizes(self, names: Sequence[str] = SIZE_NAMES) -> "GemmProblem":
        return self.with_sizes({name: sympy.Symbol(name) for name in names})

    def to_json(self) -> dict[str, Any]:
        """The canonical form, with defaults resolved. `GemmProblem(**...)` reads it back."""
        sizes = {name: getattr(self, name) for name in SIZE_NAMES}
        # Stored winners are found by this form, so these two appear only where they are set.
        rare = {name: getattr(self, name) for name in ("operand_alignment", "sparse")}
        return {
            **{name: int(v) if v.is_Integer else str(v) for name, v in sizes.items()},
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

    def __str__(self) -> str:
        batch = "" if self.batch == 1 else f"{self.batch} x "
        epilogue = "" if self.graph.is_identity else f" -> {self.epilogue}"
        form = f"{self.dtype} {self.layout}{' sparse' * self.sparse}"
        if self.operand_alignment < TMA_ALIGNMENT_BYTES:
            form += f" on {self.operand_alignment} bytes"
        return f"{batch}{self.m}x{self.n}x{self.k} {form}{epilogue}"
