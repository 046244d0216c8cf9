"""Questions about sizes that may be symbolic. None of them adds a guard to the graph."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true

from cutlass_templates.codegen.families import registry
from cutlass_templates.errors import CantImplementError
from cutlass_templates.runtime.tensors import allows_tf32, layout_of, operand_alignments
from cutlass_templates.spec.dtypes import FP8, find_dtype
from cutlass_templates.spec.problem import TMA_ALIGNMENT_BYTES, GemmProblem


def hint(size: Any) -> int:
    """The value of a size in the call that is being compiled."""
    value = size if isinstance(size, int) else size.node.hint
    if value is None:
        raise CantImplementError("a size depends on the data")
    return int(value)


def hints(sizes: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(hint, sizes))


def bounds(size: Any) -> tuple[float, float]:
    """The least and the greatest value that the graph's guards allow."""
    if isinstance(size, int):
        return size, size
    found = size.node.shape_env.bound_sympy(size.node.expr)
    return float(found.lower), float(found.upper)


def text(size: Any) -> str:
    """The size in the call that is being compiled, or its symbol if that depends on the data."""
    return str(size if isinstance(size, int) or size.node.hint is None else size.node.hint)


def shape_text(shape: Sequence[Any]) -> str:
    return "x".join(map(text, shape))


def equal(left: Any, right: Any) -> bool:
    return bool(statically_known_true(left == right))


def same_shape(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return len(left) == len(right) and all(map(equal, left, right))


def is_contiguous(tensor: Any, by_columns: bool = False) -> bool:
    """`by_columns` asks whether it would be with its last dimension first."""
    order = [*range(tensor.dim())]
    return is_contiguous_in(tensor, order[-1:] + order[:-1] if by_columns else order)


def is_contiguous_in(tensor: Any, order: Sequence[int]) -> bool:
    """Whether it would be with its dimensions in that order."""
    shape, strides = (hints([each[i] for i in order]) for each in (tensor.shape, tensor.stride()))
    return all(n == 1 or strides[i] == math.prod(shape[i + 1 :]) for i, n in enumerate(shape))


def has_even_rows(tensor: Any, width: Any) -> bool:
    """Whether it can be viewed as contiguous rows of that width, the same distance apart."""
    *leading, last = zip(tensor.shape, tensor.stride(), strict=True)
    kept = [(size, stride) for size, stride in leading if not equal(size, 1)]
    return (equal(last[0], width) and equal(last[1], 1)) and all(
        equal(outer, size * stride) for (_, outer), (size, stride) in itertools.pairwise(kept)
    )


def dtype_text(dtype: Any) -> str:
    """For the report, which also lists the types that we lack."""
    return found.name if (found := find_dtype(dtype)) else str(dtype)


def dtype_name(dtype: Any) -> str:
    if (found := find_dtype(dtype)) is None:
        raise CantImplementError(f"no kernel supports {dtype}")
    return found.name


#: An operand's shape, strides and offset, in values.
Operand = tuple[Sequence[int], Sequence[int], int]


def check_types(problem: GemmProblem) -> None:
    """Raises CantImplementError for types that no family takes."""
    registry.check_types(problem)


def plain_problem(
    a: Operand, b: Operand, dtype: Any, b_dtype: Any = None, **fields: Any
) -> GemmProblem:
    """The product of two operands. Raises CantImplementError unless both can be read in place."""
    *batch, m, k = (*b[0][:-2], *a[0][-2:])
    name, other = dtype_name(dtype), dtype_name(b_dtype or dtype)
    if name != other and {name, other} != set(FP8):
        raise CantImplementError(f"no kernel multiplies {name} by {other}")
    if name == "fp32" and allows_tf32():
        name = other = "tf32"
    layout = layout_of(a[1], b[1])
    fields.setdefault("batch", math.prod(batch))
    problem = GemmProblem(m, b[0][-1], k, name, layout, b_dtype=other, **fields)
    if not all(problem.sizes().values()):
        raise CantImplementError("it is empty")
    check_types(problem.with_usual_types())
    found = operand_alignments(problem.layout, dtype.itemsize, a[:2], b[:2])
    if None in found:
        side, strides = ("A", a[1]) if found[0] is None else ("B", b[1])
        raise CantImplementError(
            f"neither the rows nor the columns of {side} are contiguous and apart: "
            f"its strides are {tuple(strides)}"
        )
    if name == "fp32":  # its kernels load one value at a time
        return problem
    starts = (offset * dtype.itemsize for _, _, offset in (a, b))
    alignment = math.gcd(*filter(None, found), *starts)
    needs_tma = dtype.itemsize not in (2, 8) or problem.format.feature is not None
    problem = replace(problem, operand_alignment=alignment)
    is_refused = alignment < TMA_ALIGNMENT_BYTES and needs_tma
    if is_refused and not registry.has_registered_template(problem.with_usual_types()):
        raise CantImplementError(
            f"TMA cannot address operands whose rows start on {alignment} bytes"
        )
    return problem
