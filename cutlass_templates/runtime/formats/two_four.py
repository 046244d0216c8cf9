"""A 2:4 sparse B. Our kernel takes a `SparseWeight`, and a graph holds cuSPARSELt's tensor."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cutlass_templates.errors import InvalidInputError
from cutlass_templates.runtime import cusparselt, tensors
from cutlass_templates.runtime.formats.dense import Draw, Folded, Operands
from cutlass_templates.runtime.sparse import SparseWeight, pruned
from cutlass_templates.spec.signature import Argument


class TwoFourOperands(Operands):
    def check_type(self, argument: Argument, value: Any) -> None:
        if argument.field != "b":
            super().check_type(argument, value)
        elif isinstance(value, SparseWeight):
            tensors.require_dtype(argument, value)
        else:
            raise InvalidInputError(f"b must be a SparseWeight, not {type(value).__name__}")

    def check_device(self, argument: Argument, value: Any, device: torch.device) -> None:
        if argument.field != "b":
            super().check_device(argument, value, device)
        elif value.device != device:
            raise InvalidInputError(f"b is on {value.device}, but a is on {device}")

    def view(self, argument: Argument, value: Any, sizes: Mapping[str, int]) -> tensors.View:
        if argument.field != "b":
            return super().view(argument, value, sizes)
        kept = sizes["k"] // 2
        return tensors.View((1, kept, sizes["n"]), (0, 1, kept))

    def pack(self, argument: Argument, draw: Draw, generator: torch.Generator) -> Any:
        if argument.field != "b" or argument.dtype is None:
            return None
        values = draw(torch.empty(self.shape(argument), dtype=torch.half, device=generator.device))
        return SparseWeight(pruned(values, generator).to(tensors.torch_dtype(argument.dtype)))

    def baseline(
        self, a: torch.Tensor, b: torch.Tensor, extras: Sequence[Any], folded: Folded
    ) -> Any:
        return cusparselt.multiply(a, b, folded.bias, self.problem.out_layout)

    def columns(self, b: torch.Tensor) -> Any:
        return b.shape[0]

    def require_graph_format(self, device: torch.device) -> None:
        cusparselt.require_our_order(self.problem, device)

    def from_graph(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return cusparselt.around(inputs)

    def to_graph(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return [inputs[0], cusparselt.compress(inputs[1].to_dense()), *inputs[2:]]
