"""fp8 operands with a scale for each block."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cutlass_templates import compat
from cutlass_templates.runtime import tensors
from cutlass_templates.runtime.formats.dense import Block, Folded, Operands
from cutlass_templates.spec.formats import BlockScaled
from cutlass_templates.spec.signature import SCALE_BLOCK, Argument


class BlockScaledOperands(Operands):
    baseline_folds = False

    def draw_extra(self, argument: Argument, generator: torch.Generator, exact: bool) -> Any:
        """Powers of two, laid out as torch wants them."""
        shape = self.shape(argument)
        values = 2.0 ** torch.randint(-1, 2, shape, generator=generator, device=generator.device)
        if argument.dims[1] == "n_blocks":
            return tensors.empty_aligned(shape, torch.float32, values.device, True).copy_(values)
        return values.float() if argument.dims[1] == "n" else values.float().mT.contiguous().mT

    def values(self, field: str, views: Mapping[str, Any], block: Block) -> torch.Tensor:
        operand, own = super().values(field, views, block), self.problem.format
        assert isinstance(own, BlockScaled)
        if field == "a":
            scales, rows, cols = views["a_blocks"][block.batches, block.rows], 1, SCALE_BLOCK
        else:
            scales, rows, cols = views["b_blocks"][block.batches], SCALE_BLOCK, own.columns
        spread: torch.Tensor = scales.repeat_interleave(rows, 1).repeat_interleave(cols, 2)
        return operand.double() * spread[:, : operand.shape[1], : operand.shape[2]]

    def baseline(
        self, a: torch.Tensor, b: torch.Tensor, extras: Sequence[Any], folded: Folded
    ) -> Any:
        return compat.scaled_mm(a, b, *extras, None, None, folded.out_dtype, False)
