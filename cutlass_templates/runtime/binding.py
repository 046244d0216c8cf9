"""Checks the values of a call against its problem."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from cutlass_templates.errors import InvalidInputError
from cutlass_templates.runtime import tensors
from cutlass_templates.runtime.formats import operands_of
from cutlass_templates.spec.problem import SIZE_NAMES, GemmProblem


def _check_declared_sizes(problem: GemmProblem, sizes: dict[str, int]) -> None:
    symbols: dict[sympy.Expr, int] = {}
    for name in SIZE_NAMES:
        declared = getattr(problem, name)
        wanted = declared if declared.is_Integer else symbols.setdefault(declared, sizes[name])
        if wanted != sizes[name]:
            raise InvalidInputError(
                f"the tensors have {name} = {sizes[name]}, but the problem has {name} = {declared}"
                + ("" if declared.is_Integer else f" = {wanted}")
            )


def product_shape(problem: GemmProblem, a: Any, b: Any) -> tuple[int, ...]:
    sizes = tensors.product_sizes(a, b)
    has_batch = 3 in (a.dim(), b.dim()) and not problem.format.has_row_groups
    return (*[sizes["batch"]] * has_batch, sizes["m"], sizes["n"])


def bind(
    problem: GemmProblem, inputs: Sequence[Any], outs: Sequence[torch.Tensor] | None
) -> tensors.Binding:
    """Raises InvalidInputError, naming the argument, when the values do not fit the problem."""
    for given, wanted in ((inputs, problem.inputs), (outs, problem.outputs)):
        if given is not None and len(given) != len(wanted):
            names = ", ".join(each.name for each in wanted)
            raise InvalidInputError(f"expected {len(wanted)} values ({names}), not {len(given)}")
    operands = operands_of(problem)
    pairs = list(zip((*problem.inputs, *problem.outputs), (*inputs, *(outs or ())), strict=False))
    for argument, value in pairs:
        operands.check_type(argument, value)

    a, b = inputs[:2]
    sizes = tensors.product_sizes(a, b)
    _check_declared_sizes(problem, sizes)
    batch, m, n = sizes["batch"], sizes["m"], sizes["n"]
    out_shape = product_shape(problem, a, b)
    down, along = (1, m) if problem.out_layout == "c" else (n, 1)
    out_strides = (0 if problem.format.has_row_groups else m * n, down, along)
    views = {each.field: tensors.View((batch, m, n), out_strides) for each in problem.outputs}
    pairs = [(argument, value) for argument, value in pairs if argument.dtype]
    for argument, value in pairs:
        if argument.role == "output":
            tensors.check_output(argument.name, value, out_shape)
        views[argument.field] = operands.view(argument, value, sizes)
    for argument, value in pairs:
        operands.check_device(argument, value, a.device)
    return tensors.Binding(sizes, views, out_shape, a.device)
