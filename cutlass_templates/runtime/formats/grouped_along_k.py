"""Groups of K, each with a matrix of the result."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from cutlass_templates import compat
from cutlass_templates.errors import InvalidInputError
from cutlass_templates.runtime.formats.dense import Block, Folded, Operands
from cutlass_templates.runtime.formats.grouped import draw_offsets, offsets_view, spans
from cutlass_templates.runtime.tensors import View
from cutlass_templates.spec.signature import Argument


class AlongKOperands(Operands):
    baseline_folds = False

    def sizes(self, inputs: Sequence[Any]) -> dict[str, int]:
        return super().sizes(inputs) | {"batch": inputs[-1].numel()}

    def view(self, argument: Argument, value: Any, sizes: Mapping[str, int]) -> View:
        if argument.role == "offsets":
            return offsets_view(value, sizes["batch"])
        if argument.role == "operand" and value.dim() != 2:
            raise InvalidInputError(
                f"{argument.name} has shape {tuple(value.shape)}, but groups along k cut matrices"
            )
        return super().view(argument, value, sizes)

    def has_batch(self, argument: Argument) -> bool:
        return argument.role != "operand"

    def draw_extra(self, argument: Argument, generator: torch.Generator, exact: bool) -> Any:
        sizes = self.problem.sizes()
        return draw_offsets(sizes["batch"], sizes["k"], generator, exact)

    def blocks(self, sizes: Mapping[str, int], inputs: Sequence[Any], rows: int) -> Iterator[Block]:
        self._spans = list(spans(inputs[-1], sizes["k"]))
        for group, span in enumerate(self._spans):
            step = max(rows, rows * sizes["k"] // max(len(span), sizes["n"]))
            for row in range(0, sizes["m"], step):
                yield Block(slice(group, group + 1), slice(row, row + step))

    def values(self, field: str, views: Mapping[str, Any], block: Block) -> torch.Tensor:
        span, own = self._spans[block.batches.start], super().values(field, views, block)
        return own.narrow(-1 if field == "a" else -2, span.start, len(span))

    def baseline(
        self, a: torch.Tensor, b: torch.Tensor, extras: Sequence[Any], folded: Folded
    ) -> Any:
        return compat.grouped_mm(a, b, *extras)

    def graph_shape(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        return (inputs[-1].shape[0], *super().graph_shape(inputs))
