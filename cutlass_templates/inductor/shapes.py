"""Questions about sizes that may be symbolic. None of them adds a guard to the graph."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true

from cutlass_templates.errors import CantImplementError
from cutlass_templates.runtime.tensors import View, layout_of
from cutlass_templates.space import sm90
from cutlass_templates.spec.dtypes import find_dtype
from cutlass_templates.spec.problem import TMA_ALIGNMENT_BYTES, GemmProblem


def hint(size: Any) -> int:
    """The value of a size in the call that is being compiled."""
    value = size if isinstance(size, int) else size.node.hint
    if value is None:
        raise CantImplementError("a size depends on the data")
    return int(value)


def hints(sizes: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(hint, sizes))


def text(size: Any) -> str:
    """The size in the call that is being compiled, or its symbol if that depends on the data."""
    return str(size if isinstance(size, int) or size.node.hint is None else size.node.hint)


def equal(left: Any, right: Any) -> bool:
    return bool(statically_known_true(left == right))


def same_shape(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return len(left) == len(right) and all(map(equal, left, right))


def is_contiguous(tensor: Any) -> bool:
    shape, strides = hints(tensor.shape), hints(tensor.stride())
    return all(n == 1 or strides[i] == math.prod(shape[i + 1 :]) for i, n in enumerate(shape))


def has_even_rows(tensor: Any, width: Any) -> bool:
    """Whether it can be viewed as contiguous rows of that width, the same distance apart."""
    *leading, last = zip(tensor.shape, tensor.stride(), strict=True)
    kept = [(size, stride) for size, stride in leading if not equal(size, 1)]
    return (equal(last[0], width) and equal(last[1], 1)) and all(
        equal(outer, size * stride) for (_, outer), (size, stride) in itertools.pairwise(kept)
    )


def dtype_name(dtype: Any) -> str:
    if (found := find_dtype(dtype)) is None:
        raise CantImplementError(f"no kernel supports {dtype}")
    return found.name


#: An operand's shape, strides and offset, in values.
Operand = tuple[Sequence[int], Sequence[int], int]


def plain_problem(a: Operand, b: Operand, dtype: Any) -> GemmProblem:
    """The product of two operands. Raises CantImplementError unless TMA can read both in place."""
    *batch, m, k = a[0]
    problem = GemmProblem(
        m, b[0][-1], k, dtype_name(dtype), layout_of(a[1], b[1]), batch=math.prod(batch)
    )
    if not all(problem.sizes().values()):
        raise CantImplementError("it is empty")
    sm90.check_types(problem)
    for name, (shape, strides, offset), order in zip("AB", (a, b), problem.layout, strict=True):
        view = View((1, *shape)[-3:], (0, *strides)[-3:])  # type: ignore[arg-type]
        view = view.transposed() if order == "c" else view
        if offset * dtype.itemsize % TMA_ALIGNMENT_BYTES or not view.tma_strides_bytes(
            dtype.itemsize
        ):
            raise CantImplementError(
                f"TMA cannot address {name}, whose strides are {tuple(strides)} and offset "
                f"{offset}: its rows must be contiguous and start on {TMA_ALIGNMENT_BYTES} bytes"
            )
    return problem
