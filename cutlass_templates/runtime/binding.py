"""Checks the values of a call against its problem."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from cutlass_templates.errors import InvalidInputError
from cutlass_templates.runtime import tensors
from cutlass_templates.runtime.formats import operands_of
from cutlass_templates.spec.epilogue.ops import REDUCTIONS
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.signature import Argument, result_shape


def _check_declared_sizes(problem: GemmProblem, sizes: dict[str, int]) -> None:
    symbols: dict[sympy.Expr, int] = {}
    for name, declared in problem._declared_sizes.items():
        wanted = declared if declared.is_Integer else symbols.setdefault(declared, sizes[name])
        if wanted != sizes[name]:
            raise InvalidInputError(
                f"the tensors have {name} = {sizes[name]}, but the problem has {name} = {declared}"
                + ("" if declared.is_Integer else f" = {wanted}")
            )


def product_shape(problem: GemmProblem, inputs: Sequence[Any]) -> tuple[int, ...]:
    sizes, has_batch = operands_of(problem).sizes(inputs), any(x.dim() == 3 for x in inputs[:2])
    has_batch = (has_batch or problem.grouped) and not problem.format.has_row_groups
    return (*[sizes["batch"]] * has_batch, sizes["m"], sizes["n"])


def _new_output(problem: GemmProblem, output: Argument, sizes: dict[str, int]) -> tensors.View:
    rows, cols = output.extents(sizes)
    down, along = (1, rows) if problem.out_layout == "c" else (cols, 1)
    across = 0 if problem.format.has_row_groups else rows * cols
    return tensors.View((sizes["batch"], rows, cols), (across, down, along))


def bind(
    problem: GemmProblem, inputs: Sequence[Any], outs: Sequence[torch.Tensor] | None
) -> tensors.Binding:
    """Raises InvalidInputError, naming the argument, when the values do not fit the problem."""
    binding, operands = bind_shapes(problem, inputs, outs), operands_of(problem)
    values = (*inputs, *(outs or ()))
    for argument, value in zip((*problem.inputs, *problem.outputs), values, strict=False):
        if argument.dtype:
            operands.check_device(argument, value, binding.device)
    return binding


def bind_shapes(
    problem: GemmProblem, inputs: Sequence[Any], outs: Sequence[torch.Tensor] | None
) -> tensors.Binding:
    """As `bind`, for tensors that may be fake."""
    for given, wanted in ((inputs, problem.inputs), (outs, problem.outputs)):
        if given is not None and len(given) != len(wanted):
            names = ", ".join(each.name for each in wanted)
            raise InvalidInputError(f"expected {len(wanted)} values ({names}), not {len(given)}")
    operands = operands_of(problem)
    pairs = list(zip((*problem.inputs, *problem.outputs), (*inputs, *(outs or ())), strict=False))
    for argument, value in pairs:
        operands.check_type(argument, value)

    a, sizes = inputs[0], operands.sizes(inputs)
    _check_declared_sizes(problem, sizes)
    if fault := problem.size_fault(sizes):
        raise InvalidInputError(fault)
    out_shape = product_shape(problem, inputs)
    for _, name, axis in problem.graph.reductions:
        if not sizes[axis] and not REDUCTIONS[name].allows_empty:
            raise InvalidInputError(f"{name}() along {axis} has no value, since {axis} is 0")
    views = {each.field: _new_output(problem, each, sizes) for each in problem.outputs}
    pairs = [(argument, value) for argument, value in pairs if argument.dtype]
    for argument, value in pairs:
        if argument.role == "output":
            tensors.check_output(argument.name, value, result_shape(argument.dims, out_shape))
            if axis := argument.reduced_axis:
                value = value.unsqueeze(-1 if axis == "n" else -2)
        views[argument.field] = operands.view(argument, value, sizes)
    return tensors.Binding(sizes, views, out_shape, a.device)
