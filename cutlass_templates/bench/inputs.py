"""Inputs for checking and timing. They never touch torch's own random state."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from cutlass_templates.bench.timer import set_count, tensor_bytes
from cutlass_templates.errors import InvalidInputError
from cutlass_templates.runtime import driver, tensors
from cutlass_templates.runtime.formats import operands_of
from cutlass_templates.runtime.packed_weight import PackedWeight
from cutlass_templates.spec.dtypes import DTYPES, FP8
from cutlass_templates.spec.launch import round_up
from cutlass_templates.spec.problem import TMA_ALIGNMENT_BYTES, Argument, GemmProblem
from cutlass_templates.spec.siblings import ALONE, Siblings
from cutlass_templates.spec.signature import PAIRED_COLUMNS

NUMBER = 0.75
_STEPS = 8
_DRAFT_VALUES = 2**25
#: Smaller values of e4m3 are subnormal.
_MIN_FP8_SCALE = 2.0**-4


def _empty_operand(problem: GemmProblem, position: int, device: torch.device) -> torch.Tensor:
    """Where a problem is unaligned, its contiguous operands are taken to be so, or else both."""
    argument = problem.inputs[position]
    dtype = tensors.torch_dtype(argument.dtype or DTYPES[problem.dtype])
    shape = operands_of(problem).shape(argument)
    transposed = problem.layout[min(position, 1)] == "c"
    if problem.operand_alignment == TMA_ALIGNMENT_BYTES:
        return tensors.empty_aligned(shape, dtype, device, transposed)
    *batch, rows, cols = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    widths = [
        problem.sizes()[each.dims[order == "r"]] * dtype.itemsize
        for each, order in zip(problem.inputs, problem.layout, strict=False)
    ]
    pitch = cols
    if math.gcd(TMA_ALIGNMENT_BYTES, *widths) != problem.operand_alignment:
        pitch = round_up(cols, TMA_ALIGNMENT_BYTES) + problem.operand_alignment // dtype.itemsize
    result = torch.empty((*batch, rows, pitch), dtype=dtype, device=device)[..., :cols]
    return result.mT if transposed else result


def _fill_8_bit(
    problem: GemmProblem, draft: torch.Tensor, generator: torch.Generator, exact: bool
) -> None:
    """Checks need small values: an fp8 sum keeps only about 14 bits."""
    if problem.dtype == "int8":
        most = 4 if exact and not problem.graph.is_identity else 127
        draft.random_(-most, most + 1, generator=generator)
    elif exact:
        scale = max(_MIN_FP8_SCALE, 2.0 ** -(int(problem.k).bit_length() // 4))
        draft.random_(-1, 2, generator=generator).mul_(scale)
    else:
        draft.normal_(generator=generator)


def is_flag(argument: Argument) -> bool:
    """One bool for the whole tensor, whose value may hide a branch of the epilogue."""
    return argument.dtype == DTYPES["bool"] and not any(argument.dims)


def _draw(
    problem: GemmProblem, position: int, generator: torch.Generator, exact: bool, to: torch.Tensor
) -> torch.Tensor:
    """Fills a tensor for the input at this position, a slice at a time."""
    argument = problem.inputs[position]
    is_operand, rows = argument.role == "operand", torch.atleast_1d(to)
    for part in rows.split(max(1, _DRAFT_VALUES * len(rows) // max(1, rows.numel()))):
        draft = torch.empty(part.shape, dtype=torch.float16, device=to.device)
        if is_8_bit := is_operand and problem.dtype in (*FP8, "int8"):
            _fill_8_bit(problem, draft, generator, exact)
        elif is_flag(argument):
            draft.fill_(1)  # the checker tries 0 too
        elif not to.dtype.is_floating_point:
            draft.random_(0, 2 if to.dtype == torch.bool else 4, generator=generator)
        elif exact:
            draft.random_(-_STEPS, _STEPS + 1, generator=generator).mul_(2 / _STEPS)
        else:
            draft.normal_(generator=generator)
        if is_operand and position > 0 and not is_8_bit:
            draft.mul_(2.0 ** -(int(problem.k).bit_length() // 2))
        part.copy_(draft)
    return to


def make_inputs(
    problem: GemmProblem, device: torch.device, *, exact: bool = False, seed: int = 0
) -> list[Any]:
    """One value for each of the problem's inputs, scaled so that the products are near 1.

    Timing needs normal values, since the bits that flip decide the power drawn. With `exact` they
    are small multiples of a power of two, and so fp32 holds every sum with no rounding.
    """
    if not problem.is_concrete:
        raise InvalidInputError(f"the sizes of {problem} must be numbers to run it")
    generator = torch.Generator(device).manual_seed(seed)
    operands = operands_of(problem)
    values: list[Any] = []
    for position, argument in enumerate(problem.inputs):
        if argument.dtype is None:
            values.append(NUMBER + position / 8)
            continue
        if argument in problem.extras:
            values.append(operands.draw_extra(argument, generator, exact))
            continue
        shape, dtype = operands.shape(argument), tensors.torch_dtype(argument.dtype)
        is_operand = argument.role == "operand"
        draw = partial(_draw, problem, position, generator, exact)
        if is_operand and (packed := operands.pack(argument, draw, generator)) is not None:
            values.append(packed)
        elif is_operand:
            values.append(draw(_empty_operand(problem, position, device)))
        elif all(argument.dims) and problem.is_aligned:
            values.append(draw(tensors.empty_aligned(shape, dtype, device)))
        else:
            values.append(draw(torch.empty(shape, dtype=dtype, device=device)))
    return operands.as_drawn(values)


def _copy(value: Any) -> Any:
    """A copy at another address, with the same strides."""
    if isinstance(value, PackedWeight):
        return value.clone()
    if not isinstance(value, torch.Tensor) or not value.numel():
        return value
    span = 1 + sum((n - 1) * step for n, step in zip(value.shape, value.stride(), strict=True))
    return value.detach().as_strided((span,), (1,)).clone().as_strided(value.shape, value.stride())


def cold_sets(problem: GemmProblem, inputs: Sequence[Any]) -> list[Sequence[Any]]:
    """These inputs, and enough copies that a call never finds its own in L2."""
    sizes = operands_of(problem).sizes(inputs)
    value_bytes = sum(dtype.size_bytes for x, dtype in problem.matrices if x.role == "output")
    rows = sizes["m"] * (1 if problem.format.has_row_groups else sizes["batch"])
    stored = [x._packed if isinstance(x, PackedWeight) else x for x in inputs]
    set_bytes = tensor_bytes(stored) + rows * sizes["n"] * value_bytes
    count = set_count(set_bytes, driver.describe(inputs[0].device.index).l2_bytes)
    return [inputs, *([_copy(x) for x in inputs] for _ in range(count - 1))]


def cut(arguments: Sequence[Argument], values: Sequence[Any], siblings: Siblings) -> list[Any]:
    """Each member's views of the whole problem's values, one member after another."""

    def parts(argument: Argument, value: Any) -> Sequence[Any]:
        if siblings.sizes and siblings.axis == "n" and PAIRED_COLUMNS in argument.dims:
            return value.split([2 * size for size in siblings.sizes], -1)  # type: ignore[no-any-return]
        if not siblings.sizes or siblings.axis not in argument.dims:
            return [value] * siblings.count
        return value.split(siblings.sizes, argument.dims.index(siblings.axis) - 2)  # type: ignore[no-any-return]

    columns = [parts(*pair) for pair in zip(arguments, values, strict=True)]
    return [column[member] for member in range(siblings.count) for column in columns]


def timing_sets(
    problem: GemmProblem, device: torch.device, siblings: Siblings = ALONE
) -> list[Sequence[Any]]:
    sets = cold_sets(problem, make_inputs(problem, device))
    return [cut(problem.inputs, each, siblings) for each in sets]
