"""Groups of A's rows, each with its own matrix of B."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from cutlass_templates import compat
from cutlass_templates.errors import InvalidInputError
from cutlass_templates.runtime.formats.dense import Block, Folded, Operands
from cutlass_templates.runtime.tensors import View
from cutlass_templates.spec.signature import Argument


class GroupedOperands(Operands):
    baseline_folds = False

    def view(self, argument: Argument, value: Any, sizes: Mapping[str, int]) -> View:
        name, shape = argument.name, tuple(value.shape)
        if argument.role == "offsets":
            if shape != (groups := sizes["batch"],):
                raise InvalidInputError(f"offsets has shape {shape}, but b has {groups} groups")
            return View((groups, 1, 1), (value.stride(0), 0, 0))
        if argument.dims == ("k", "n"):
            if len(shape) != 3 or not shape[0]:
                raise InvalidInputError(f"{name} must be (groups, k, n), not {shape}")
        elif argument.dims != ("", "n") and len(shape) > 2:
            raise InvalidInputError(
                f"{name} has shape {shape}, "
                "but only b and an [n] input can have a dimension for the groups"
            )
        return super().view(argument, value, sizes)

    def has_batch(self, argument: Argument) -> bool:
        return argument.dims == ("k", "n")

    def draw_extra(self, argument: Argument, generator: torch.Generator, exact: bool) -> Any:
        """Uneven groups that cover all the rows. For a check, one of them is empty."""
        sizes = self.problem.sizes()
        shares = torch.rand(sizes["batch"], generator=generator, device=generator.device) + 0.5
        if exact and len(shares) > 2:
            shares[1] = 0
        ends = shares.double().cumsum(0)
        return (ends / ends[-1] * sizes["m"]).round().int()

    def blocks(self, sizes: Mapping[str, int], inputs: Sequence[Any], rows: int) -> Iterator[Block]:
        start = 0
        for group, offset in enumerate(inputs[-1].tolist()):
            end = min(max(offset, start), sizes["m"])
            for row in range(start, end, rows):
                yield Block(slice(group, group + 1), slice(row, min(row + rows, end)))
            start = end

    def baseline(
        self, a: torch.Tensor, b: torch.Tensor, extras: Sequence[Any], folded: Folded
    ) -> Any:
        return compat.grouped_mm(a, b, *extras)
