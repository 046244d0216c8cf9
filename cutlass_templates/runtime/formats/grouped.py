"""Groups of A's rows, each with its own matrix of B."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from cutlass_templates import compat
from cutlass_templates.errors import InvalidInputError
from cutlass_templates.runtime import tensors
from cutlass_templates.runtime.formats.dense import Block, Folded, Operands
from cutlass_templates.runtime.tensors import View
from cutlass_templates.spec.formats import Grouped
from cutlass_templates.spec.launch import ceil_div
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.signature import Argument

#: In a check or a timing, so many rows are gathered from each token.
_EXPERTS_PER_TOKEN = 4


def offsets_view(offsets: torch.Tensor, groups: int) -> View:
    if (shape := tuple(offsets.shape)) != (groups,):
        raise InvalidInputError(f"offsets has shape {shape}, but b has {groups} groups")
    return View((groups, 1, 1), (offsets.stride(0), 0, 0))


def draw_offsets(groups: int, total: int, generator: torch.Generator, exact: bool) -> torch.Tensor:
    """Uneven groups. For a check, one of them is empty."""
    shares = torch.rand(groups, generator=generator, device=generator.device) + 0.5
    if exact and groups > 2:
        shares[1] = 0
    ends = shares.double().cumsum(0)
    return (ends / ends[-1] * total).round().int()


def spans(offsets: torch.Tensor, total: int) -> Iterator[range]:
    """Each group's, as the kernel clamps them."""
    start = 0
    for offset in offsets.tolist():
        yield range(start, start := min(max(offset, start), total))


def _gathered(table: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """A row of zeros follows the table, for the indices that are out of range."""
    count = len(table)
    rows = torch.where(indices < 0, indices + count, indices)
    rows = torch.where((rows < 0) | (rows >= count), count, rows)
    return torch.cat([table, table.new_zeros(1, table.shape[1])])[rows]


class GroupedOperands(Operands):
    baseline_folds = False

    def __init__(self, problem: GemmProblem) -> None:
        super().__init__(problem)
        assert isinstance(problem.format, Grouped)
        self._own = problem.format
        if self._own.gathered:
            self.rows_at = (-2, 0)

    def sizes(self, inputs: Sequence[Any]) -> dict[str, int]:
        sizes = super().sizes(inputs)
        if self._own.gathered:
            sizes |= {"m": inputs[-2].numel(), "tokens": sizes["m"]}
        return sizes | {"n": self.columns(inputs[1])}

    def view(self, argument: Argument, value: Any, sizes: Mapping[str, int]) -> View:
        name, shape = argument.name, tuple(value.shape)
        if argument.role == "offsets":
            return offsets_view(value, sizes["batch"])
        if argument.dims[0] == "k":
            if len(shape) != 3 or not shape[0]:
                raise InvalidInputError(f"{name} must be (groups, k, n), not {shape}")
        elif argument.role == "indices" and len(shape) != 1:
            raise InvalidInputError(f"indices must have one dimension, not {shape}")
        elif argument.dims != ("", "n") and len(shape) > 2:
            raise InvalidInputError(
                f"{name} has shape {shape}, "
                "but only b and an [n] input can have a dimension for the groups"
            )
        if argument.field == "a" and self._own.gathered:
            argument = replace(argument, dims=("tokens", "k"))
        return super().view(argument, value, sizes)

    def has_batch(self, argument: Argument) -> bool:
        return argument.dims[0] == "k"

    def shape(self, argument: Argument) -> tuple[int, ...]:
        shape = super().shape(argument)
        is_table = argument.field == "a" and self._own.gathered
        return (ceil_div(shape[0], _EXPERTS_PER_TOKEN), shape[1]) if is_table else shape

    def as_drawn(self, inputs: list[Any]) -> list[Any]:
        return [*inputs[:2], inputs[1], *inputs[3:]] if self._own.interleaved else inputs

    def draw_extra(self, argument: Argument, generator: torch.Generator, exact: bool) -> Any:
        """The check of a kernel that fills has rows past the last group."""
        groups, rows = (self.problem.sizes()[name] for name in ("batch", "m"))
        if argument.role == "indices":
            order = torch.randperm(rows, generator=generator, device=generator.device)
            return (order // _EXPERTS_PER_TOKEN).int()
        covered = rows - rows // 8 if exact and self._own.filled else rows
        return draw_offsets(groups, covered, generator, exact)

    def blocks(self, sizes: Mapping[str, int], inputs: Sequence[Any], rows: int) -> Iterator[Block]:
        found = list(enumerate(spans(inputs[-1], sizes["m"])))
        last, span = found[-1]
        for group, own in found + [(last, range(span.stop, sizes["m"]))] * self._own.filled:
            for row in own[::rows]:
                yield Block(slice(group, group + 1), slice(row, min(row + rows, own.stop)))

    def values(self, field: str, views: Mapping[str, Any], block: Block) -> torch.Tensor:
        if field == "a" and self._own.gathered:
            rows = views["indices"][0, block.rows, 0]
            return views["a"][:1, rows]  # type: ignore[no-any-return]
        own = super().values(field, views, block)
        return own[..., int(field == "up") :: 2] if field != "a" and self._own.interleaved else own

    def scaled(self, sums: torch.Tensor, views: Mapping[str, Any], block: Block) -> torch.Tensor:
        return sums.where(block.rows.start < views["offsets"].max(), 0)

    def baseline(
        self, a: torch.Tensor, b: torch.Tensor, extras: Sequence[Any], folded: Folded
    ) -> Any:
        *indices, offsets, product = extras
        a = _gathered(a, *indices) if indices else a
        if tensors.is_fp8(a):  # bf16 holds every value
            a, b = a.bfloat16(), b.bfloat16()
        result = compat.grouped_mm(a, b, offsets)
        if self._own.filled:
            result = result.where(torch.arange(len(a), device=a.device)[:, None] < offsets[-1], 0)
        return result[:, product::2] if self._own.interleaved else result

    def extras_of(self, product: int, extras: Sequence[Any]) -> Sequence[Any]:
        return (*extras, product)

    def epilogue_input(self, value: Any, rows: int, extras: Sequence[Any]) -> Any:
        if getattr(value, "ndim", 0) < 3:
            return value
        every = torch.arange(rows, device=value.device)
        return value[torch.bucketize(every, extras[-1], right=True).clamp(max=len(value) - 1), 0]

    def graph_shape(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        position, dim = self.rows_at
        return inputs[position].shape[dim], self.columns(inputs[1])

    def columns(self, b: torch.Tensor) -> Any:
        return b.shape[-1] // (1 + self._own.interleaved)
