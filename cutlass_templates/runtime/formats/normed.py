"""Operands whose A is RMS-normalised by the kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cutlass_templates.runtime import tensors
from cutlass_templates.runtime.formats.dense import Block, Folded, Operands
from cutlass_templates.spec.epilogue.ir import Norm
from cutlass_templates.spec.signature import Argument


class NormedOperands(Operands):
    @property
    def _norm(self) -> Norm:
        assert self.problem.graph.norm
        return self.problem.graph.norm

    def _with_gain(self, a: torch.Tensor, gains: Sequence[torch.Tensor]) -> torch.Tensor:
        return a * (gains[0].to(a.dtype) + self._norm.offset) if gains else a

    def _factor(self, a: torch.Tensor) -> torch.Tensor:
        return (a.square().mean(-1, keepdim=True) + self._norm.eps).rsqrt()

    def draw_extra(self, argument: Argument, generator: torch.Generator, exact: bool) -> Any:
        assert argument.dtype
        shape, dtype = self.shape(argument), tensors.torch_dtype(argument.dtype)
        return (torch.randint(-2, 3, shape, generator=generator, device=generator.device) / 2).to(
            dtype
        )

    def values(self, field: str, views: Mapping[str, Any], block: Block) -> torch.Tensor:
        operand = super().values(field, views, block)
        gains = [views[each.field][block.batches] for each in self.problem.extras]
        return self._with_gain(operand.double(), gains) if field == "a" else operand

    def scaled(self, sums: torch.Tensor, views: Mapping[str, Any], block: Block) -> torch.Tensor:
        return sums * self._factor(super().values("a", views, block).double())

    def baseline(
        self, a: torch.Tensor, b: torch.Tensor, extras: Sequence[Any], folded: Folded
    ) -> Any:
        normed = self._with_gain(a.float() * self._factor(a.float()), extras)
        return super().baseline(normed.to(a.dtype), b, (), folded)
