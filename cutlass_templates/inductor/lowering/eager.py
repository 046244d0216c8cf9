"""A task in torch's eager operations, for compiled code whose kernel cannot be had."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch

from cutlass_templates import compat
from cutlass_templates.bench.library_calls import LibraryCalls
from cutlass_templates.inductor.task import Task
from cutlass_templates.spec.problem import Argument, GemmProblem


@cache
def _stages(problem: GemmProblem, has_batch: bool) -> LibraryCalls:
    """Of the sizes, stages depend only on whether there is a batch."""
    return LibraryCalls(replace(problem, batch=2) if has_batch else problem)


def _as_torch_takes_it(argument: Argument, value: torch.Tensor) -> torch.Tensor:
    """A kernel takes a vector in several shapes, and torch's GEMMs in one."""
    if argument.role != "input":
        return value
    if argument.dims[0] and not argument.dims[1] and value.dim() == 1:
        return value[:, None]
    for axis, dim in enumerate(argument.dims, -2):
        if not dim and value.dim() >= -axis:
            value = value.narrow(axis, 0, min(1, value.shape[axis]))
    is_row = argument.dims == ("", "n") and value.dim() == 2 and len(value) == 1
    return value[0] if is_row else value


def compute(task: Task, inputs: Sequence[torch.Tensor], outs: Sequence[torch.Tensor]) -> None:
    """Fills the problem's outputs, those of each sibling in turn."""
    stages, shares = _stages(task.problem, inputs[0].dim() == 3), task.siblings.shares
    with compat.DisableAutocast(), torch.no_grad():
        members = zip(shares(inputs), shares(outs), task.siblings.first_columns, strict=True)
        for own, own_outs, at in members:
            values = map(_as_torch_takes_it, task.problem.inputs, own)
            for out, result in zip(own_outs, stages(*values, first_column=at), strict=True):
                out.copy_(result)
