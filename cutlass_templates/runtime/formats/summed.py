"""A sum of products, which is one product of all its pairs laid end to end along K."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cutlass_templates.errors import InvalidInputError
from cutlass_templates.runtime import tensors
from cutlass_templates.runtime.formats.dense import Block, Folded, Operands
from cutlass_templates.spec.signature import Argument

#: A few fp32 roundings of the largest sums in a check.
_SCALED_ERROR = 2.0**-17


class SummedOperands(Operands):
    baseline_folds = False

    def sizes(self, inputs: Sequence[Any]) -> dict[str, int]:
        sizes, extras = super().sizes(inputs), self.problem.extras
        for argument, value in zip(extras, inputs[-len(extras) :], strict=True):
            if value.dim() not in (2, 3):
                raise InvalidInputError(
                    f"{argument.name} must have 2 dimensions, or 3 for a batch, not {value.dim()}"
                )
            if argument.dims[0] == "m":
                sizes[argument.dims[1]] = value.shape[-1]
        return sizes

    def draw_extra(self, argument: Argument, generator: torch.Generator, exact: bool) -> Any:
        """As A and B are drawn, so that each product is near 1."""
        assert argument.dtype
        shape, device, is_b = self.shape(argument), generator.device, argument.dims[1] == "n"
        draft = torch.empty(shape, dtype=torch.float16, device=device)
        if exact:
            draft.random_(-8, 9, generator=generator).div_(4)
        else:
            draft.normal_(generator=generator)
        if is_b:
            draft.mul_(2.0 ** -(shape[-2].bit_length() // 2))
        dtype, transposed = tensors.torch_dtype(argument.dtype), self.problem.layout[is_b] == "c"
        return tensors.empty_aligned(shape, dtype, device, transposed).copy_(draft)

    @property
    def sum_error(self) -> float:
        """A scale rounds the added products in fp32, and the first may then cancel them."""
        scale = self.problem._added_scale
        return 0.0 if scale == 1 else _SCALED_ERROR * (1 + abs(scale))

    def values(self, field: str, views: Mapping[str, Any], block: Block) -> torch.Tensor:
        own = super().values(field, views, block)
        added = [views[x.field][block.batches] for x in self.problem.extras[field != "a" :: 2]]
        if field != "a":
            return torch.cat([own, *added], -2)
        scaled = (each[:, block.rows].double() * self.problem._added_scale for each in added)
        return torch.cat([own.double(), *scaled], -1)

    def baseline(
        self, a: torch.Tensor, b: torch.Tensor, extras: Sequence[Any], folded: Folded
    ) -> Any:
        """Each product is rounded. Inductor adds them in fp32, in the kernel that reads them."""
        total = (a @ b).float()
        for left, right in zip(extras[::2], extras[1::2], strict=True):
            total = total + (left @ right).float() * self.problem._added_scale
        stored = self.problem.outputs[0].dtype
        is_result = self.problem.graph.is_identity
        return total.to(tensors.torch_dtype(stored)) if is_result and stored else total
