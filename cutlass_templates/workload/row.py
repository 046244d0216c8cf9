"""`Row`: one line of a workload file, and its fields as text."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

from cutlass_templates.errors import InvalidInputError
from cutlass_templates.spec.config import Order
from cutlass_templates.spec.dtypes import FP8, to_dtype
from cutlass_templates.spec.epilogue.expression import parse
from cutlass_templates.spec.formats import GROUPINGS
from cutlass_templates.spec.problem import (
    ALIGNMENTS,
    BLOCK_SCALES,
    LAYOUTS,
    SIZE_NAMES,
    TMA_ALIGNMENT_BYTES,
    GemmProblem,
    depth_text,
)
from cutlass_templates.spec.quantization import NUMBERS, Quantization
from cutlass_templates.spec.siblings import ALONE, MAX_SIBLINGS, SIZE_MULTIPLE, Siblings
from cutlass_templates.workload import cells

#: A row with no `workload_format` is of this format too. For format 1, see `upgrade`.
#: Format 2 lacks only the column `subgraph`.
FORMAT = 3
OPS = ("mm", "bmm", "sparse", *("-".join(("grouped", *words)) for words in GROUPINGS))
_FAST = "fast"
_SUM = re.compile(r"(\d+) ?\+ ?(?:(-?\d+(?:\.\d+)?(?:e[+-]?\d+)?) ?\* ?)?(\([\d +]+\)|[\d +]+)")
#: A spreadsheet's cell and a JSON record hold this much beside the rest of the row.
MAX_SUBGRAPH_CHARS = 24_000
RACES = ("cublas", "inductor")
#: The options of Inductor that decide how fast the baseline is. A row may set these and no others.
BASELINE_OPTIONS = {
    "max_autotune": bool,
    "max_autotune_gemm": bool,
    "max_autotune_gemm_backends": str,
    "coordinate_descent_tuning": bool,
}


@dataclass(frozen=True, kw_only=True)
class Row:
    name: str = field(default="", compare=False)
    op: str = "mm"
    m: int
    #: The end of a range of M that starts at `m`.
    max_m: int | None = None
    n: int
    k: int
    #: These two share the column of k, as in "2048+1024" or "1024+0.5*16".
    added_k: tuple[int, ...] = ()
    added_scale: float = 1.0
    batch: int = 1
    dtype: str = "bf16"
    #: These three share the column of the dtype, as in "e4m3 e5m2 fast" or "e4m3 128x128".
    b_dtype: str | None = None
    fast_accum: bool = False
    block_scales: str | None = None
    #: It shares that column too, as in "bf16 int8-channel".
    quantized: str | None = None
    out_dtype: tuple[str, ...] = ()
    layout: str = "rc"
    #: These two share the column of the layout, as in "rc@2" or "rc>c".
    operand_alignment: int = TMA_ALIGNMENT_BYTES
    out_layout: str = "r"
    epilogue: str | None = None
    input_dtypes: tuple[tuple[str, str], ...] = ()
    aligned: bool | None = None
    #: The order of summation that torch's switches asked for. It shares the column of `options`.
    sum_order: Order = "any"
    #: What torch.compile times it against, or "" for a direct call. The rest are for such rows.
    race: str = ""
    options: tuple[tuple[str, Any], ...] = ()
    dynamic: tuple[str, ...] = ()
    siblings: Siblings = ALONE
    stacked: bool = False
    packed: tuple[int, ...] = ()
    #: The piece of the model's graph in which it is timed, as `inductor.autotune.subgraph` has it.
    subgraph: str = ""
    #: Whether it is from a recording of format 1.
    lacks_roundings: bool = field(default=False, compare=False)

    @classmethod
    def of(cls, problem: GemmProblem, **rest: Any) -> "Row":
        known = problem.to_json()
        kinds = [op for op in ("sparse", "grouped") if known.pop(op, False)]
        known["op"] = kinds[0] if kinds else "mm" if problem.batch == 1 else "bmm"
        known["op"] = "-".join((known["op"], *known.pop("_grouping", ())))
        known["added_k"] = tuple(known.pop("_added_k", ()))
        known["added_scale"] = known.pop("_added_scale", 1.0)
        known["quantized"] = known.pop("_quantized", None)
        known["epilogue"] = problem.epilogue
        known["out_dtype"] = tuple(known["out_dtype"])
        known["input_dtypes"] = tuple(known["input_dtypes"].items())
        return cls(**known, **rest)

    @property
    def symbolic(self) -> frozenset[str]:
        """The sizes that may differ from call to call."""
        return frozenset((*self.dynamic, *(["m"] if self.max_m else [])))

    def problem(self) -> GemmProblem:
        kind, *grouping = self.op.split("-")
        return GemmProblem(
            *(self.m, self.n, self.k, self.dtype, self.layout, self.epilogue),
            batch=self.batch,
            out_dtype=self.out_dtype[0] if len(self.out_dtype) == 1 else self.out_dtype or None,
            input_dtypes=self.input_dtypes,
            aligned=self.aligned,
            operand_alignment=self.operand_alignment,
            sparse=self.op == "sparse",
            out_layout=self.out_layout,
            grouped=kind == "grouped",
            b_dtype=self.b_dtype,
            fast_accum=self.fast_accum,
            block_scales=self.block_scales,
            _added_k=self.added_k,
            _added_scale=self.added_scale,
            _quantized=self.quantized,
            _grouping=grouping,
        ).with_usual_types()

    def to_fields(self) -> dict[str, Any]:
        """Numbers, flags and text that `from_fields` reads back. What is not set is None."""
        sizes = "+".join(map(str, self.siblings.sizes))
        order = {} if self.sum_order == "any" else {"sum_order": self.sum_order}
        operands = self.b_dtype, _FAST * self.fast_accum, self.block_scales, self.quantized
        values = {
            **{name: getattr(self, name) for name in COLUMNS},
            "m": self.m if self.max_m is None else f"{self.m}..{self.max_m}",
            "k": depth_text(self.k, self.added_k, self.added_scale) if self.added_k else self.k,
            "layout": self.layout
            + f"@{self.operand_alignment}" * (self.operand_alignment < TMA_ALIGNMENT_BYTES)
            + ">c" * (self.out_layout == "c"),
            "dtype": " ".join(filter(None, (self.dtype, *operands))),
            "out_dtype": " ".join(self.out_dtype),
            "input_dtypes": cells.text(dict(self.input_dtypes)),
            "options": cells.text(dict(self.options) | order),
            "dynamic": " ".join(self.dynamic),
            "siblings": sizes and f"{self.siblings.axis}={sizes}",
            "stacked": self.stacked or None,
            "packed": " ".join(map(str, self.packed)),
        }
        return {name: None if value == "" else value for name, value in values.items()}

    def __str__(self) -> str:
        sizes = "x".join(str(self.to_fields()[name]) for name in SIZE_NAMES[self.batch == 1 :])
        return f"{self.name} ({sizes})" if self.name else sizes


def _depths(cell: str) -> dict[str, Any]:
    if not (found := _SUM.fullmatch(cell)):
        return {"k": cells.size(cell)}
    first, scale, listed = found.groups()
    if scale and "+" in listed and not listed.startswith("("):
        raise InvalidInputError("one scale is for all the added products, as in 1024+0.5*(16+16)")
    added = tuple(cells.size(each.strip()) for each in listed.strip("()").split("+"))
    return {"k": cells.size(first), "added_k": added, "added_scale": float(scale or 1)}


def _dtype(cell: str) -> str:
    return to_dtype(cell[:40]).name


def _operands(cell: str) -> dict[str, Any]:
    first, *words = cell.lower().split()
    result: dict[str, Any] = {"dtype": _dtype(first)}
    if result["dtype"] in ("bf16", "fp16") and words and words[0].partition("-")[0] in NUMBERS:
        result["quantized"] = str(Quantization.parse("-".join(words)[:80]))
        return result
    for word in words:
        if result["dtype"] not in FP8:
            raise InvalidInputError(f"only fp8 can be followed by {word[:40]!r}")
        if word == _FAST:
            result["fast_accum"] = True
        elif word in BLOCK_SCALES:
            result["block_scales"] = word
        else:
            result["b_dtype"] = _dtype(word)
    return result


def _layout(cell: str) -> dict[str, Any]:
    operands, has_output, output = cell.partition(">")
    layout, is_given, alignment = operands.partition("@")
    size_bytes = cells.choice(alignment, tuple(map(str, ALIGNMENTS))) if is_given else ALIGNMENTS[0]
    return {
        "layout": cells.choice(layout, LAYOUTS),
        "operand_alignment": int(size_bytes),
        "out_layout": cells.choice(output, ("r", "c")) if has_output else "r",
    }


def _epilogue(cell: str) -> str:
    """The names of inputs keep their case, unless it is only in lower case that the text parses."""
    try:
        parse(cell)
    except InvalidInputError as error:
        try:
            parse(cell := cell.lower())
        except InvalidInputError:
            raise error from None
    return cell


def _options(cell: str) -> dict[str, Any]:
    given = {cells.choice(k, (*BASELINE_OPTIONS, "sum_order")): v for k, v in cells.pairs(cell)}
    order = cells.choice(given.pop("sum_order", "any"), get_args(Order))
    options = (
        (k, cells.flag(v) if BASELINE_OPTIONS[k] is bool else v.upper()) for k, v in given.items()
    )
    return {"options": tuple(options), "sum_order": order}


def _siblings(cell: str) -> Siblings:
    axis, _, listed = cell.partition("=")
    sizes = tuple(cells.size(each.strip()) for each in listed.split("+"))
    if not 2 <= len(sizes) <= MAX_SIBLINGS or any(size % SIZE_MULTIPLE for size in sizes):
        raise InvalidInputError(f"there must be 2 to {MAX_SIBLINGS} multiples of {SIZE_MULTIPLE}")
    return Siblings("m" if cells.choice(axis.strip(), ("m", "n")) == "m" else "n", sizes)


#: How to read each column, in the order in which they are written.
COLUMNS: dict[str, Callable[[str], Any]] = {
    "name": str,
    "op": lambda cell: cells.choice(cell, OPS),
    "m": cells.size_range,
    "n": cells.size,
    "k": _depths,
    "batch": cells.size,
    "dtype": _operands,
    "out_dtype": lambda cell: tuple(map(_dtype, cell.split())),
    "layout": _layout,
    "epilogue": _epilogue,
    "input_dtypes": lambda cell: tuple((k, _dtype(v)) for k, v in cells.pairs(cell)),
    "aligned": cells.flag,
    "race": lambda cell: cells.choice(cell, RACES),
    "options": _options,
    "dynamic": lambda cell: tuple(cells.choice(each, SIZE_NAMES) for each in cell.split()),
    "siblings": _siblings,
    "stacked": cells.flag,
    "packed": lambda cell: tuple(int(cells.choice(x, tuple("0123456789"))) for x in cell.split()),
    "subgraph": str,
}
REQUIRED = ("m", "n", "k")
FORMAT_COLUMN = "workload_format"


def from_fields(given: Mapping[str, Any]) -> Row:
    """Raises InvalidInputError, naming the column."""
    if (version := cells.text(given.get(FORMAT_COLUMN))) and cells.size(version) > FORMAT:
        raise InvalidInputError("it was written by a later cutlass-templates; upgrade that")
    values = {}
    for column, read in COLUMNS.items():
        if cell := cells.text(given.get(column)):
            try:
                values[column] = read(cell)
            except InvalidInputError as error:
                raise InvalidInputError(f"{column}: {error}") from None
        elif column in REQUIRED:
            raise InvalidInputError(f"{column} is missing")
    values["m"], values["max_m"] = values["m"]
    values |= values.pop("k")
    values |= values.pop("dtype", {}) | values.pop("layout", {}) | values.pop("options", {})
    is_old = bool(version) and cells.size(version) == 1 and values.get("race") == "inductor"
    row = Row(**values, lacks_roundings=is_old)
    _check(row)
    return row


def _check(row: Row) -> None:
    graph = parse(row.epilogue or "acc")
    outputs = range(len(graph.outputs))
    axis, sizes = row.siblings.axis, row.siblings.sizes
    faults = {
        "out_dtype must have one type, or one for each output": len(row.out_dtype)
        not in (0, 1, len(outputs)),
        "input_dtypes names an input that the epilogue lacks": dict(row.input_dtypes).keys()
        - {each.name for each in graph.inputs},
        f"the siblings must add up to a fixed {axis}": sizes
        and (sum(sizes) != getattr(row, axis) or axis in row.symbolic),
        "packed must list different outputs": len(set(row.packed) & set(outputs)) < len(row.packed),
        "only a gated pair with no siblings can be stacked": row.stacked
        and (len(graph.products) < 2 or sizes),
        "only a sparse row can have column-major outputs": row.out_layout == "c"
        and (row.op != "sparse" or row.packed),
        "only a dense product of floats with no groups is compared with cuBLAS": row.race
        == "cublas"
        and (row.op not in ("mm", "bmm") or row.dtype in (*FP8, "int8") or row.quantized),
        "a quantised row is an mm, and is not stacked": row.quantized
        and (row.op != "mm" or row.stacked),
        "a sum of products needs race=inductor": row.added_k and row.race != "inductor",
        "siblings cannot be packed": sizes and row.packed,
        "siblings, stacked, packed and dynamic need race=inductor": row.race != "inductor"
        and (sizes or row.stacked or row.packed or row.dynamic),
    }
    if fault := next((message for message, is_so in faults.items() if is_so), None):
        raise InvalidInputError(fault)
