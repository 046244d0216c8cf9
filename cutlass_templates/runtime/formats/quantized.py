"""A quantised B: a tensor of codes, with its scales and zeros among the extras."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cutlass_templates.errors import InvalidInputError
from cutlass_templates.runtime import codes, tensors, tinygemm
from cutlass_templates.runtime.formats.dense import Block, Draw, Folded, Operands
from cutlass_templates.spec.dtypes import DTYPES
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.quantization import TILE_COLUMNS, Quantization, Quantized
from cutlass_templates.spec.signature import Argument

#: The reference decodes so many weights at a time.
_DECODED_VALUES = 2**23
#: The e4m3 codes that are drawn lie from 1 to 15, of either sign, so that sums stay exact.
_E4M3_ONE, _E4M3_DRAWN = 0x38, 0x20
_TYPICAL_CODES = {"int8": 64, "e2m1": 2}


def product_sizes(own: Quantization, a: torch.Tensor, b: torch.Tensor) -> dict[str, int]:
    if b.dim() != 2 or a.dim() not in (2, 3) or math.prod(a.shape[:-2]) != 1:
        raise InvalidInputError(f"a quantised b takes no batch, and a is {tuple(a.shape)}")
    k, n = own.packing * b.shape[0], b.shape[1]
    if a.shape[-1] != k:
        raise InvalidInputError(
            f"the shapes cannot be multiplied: a is {tuple(a.shape)} and b is {(k, n)}"
        )
    return {"batch": 1, "m": a.shape[-2], "n": n, "k": k}


class QuantizedOperands(Operands):
    baseline_folds = False

    def __init__(self, problem: GemmProblem) -> None:
        super().__init__(problem)
        assert isinstance(problem.format, Quantized)
        self._format, self._own = problem.format, problem.format.quantization
        self._dtype = tensors.torch_dtype(DTYPES[problem.dtype])

    def product_sizes(self, a: Any, b: Any) -> dict[str, int]:
        return product_sizes(self._own, a, b)

    def view(self, argument: Argument, value: Any, sizes: Mapping[str, int]) -> tensors.View:
        view = super().view(argument, value, sizes)
        if not self._own.is_tiled or argument.field not in self._format.weights:
            return view
        # TMA sees the columns of a tile as one.
        (_, words, n), (_, down, along) = view
        if (down, along) != (1, words):
            raise InvalidInputError(f"the tiles of {argument.name} must be contiguous")
        length = TILE_COLUMNS * words
        return tensors.View((1, length, n // TILE_COLUMNS), (0, 1, length))

    def pack(self, argument: Argument, draw: Draw, generator: torch.Generator) -> Any:
        if argument.field == "a" or argument.dtype is None:
            return None
        words, n = self.shape(argument)
        shape = (n, words * argument.dtype.size_bytes)
        stored = torch.empty(shape, dtype=torch.uint8, device=generator.device)
        stored.random_(generator=generator)
        if self._own.number == "e4m3":
            stored = (stored & (0x80 | _E4M3_DRAWN - 1)) + _E4M3_ONE
        return stored.view(tensors.torch_dtype(argument.dtype)).T

    def draw_extra(self, argument: Argument, generator: torch.Generator, exact: bool) -> Any:
        """Scales that bring the products near 1. With `exact`, they are powers of two."""
        assert argument.dtype
        own, sizes, device = self._own, self.problem.sizes(), generator.device
        shape = (sizes["n"], argument.extents(sizes)[0])
        least = -(sizes["k"].bit_length() // 2) - _TYPICAL_CODES.get(own.number, 4).bit_length()
        exponents = torch.randint(least, least + 3, shape, generator=generator, device=device)
        scales = torch.exp2(exponents.float())
        if not exact:
            scales *= 0.75 + torch.rand(shape, generator=generator, device=device) / 2
        zeros = torch.randint(0, 16, shape, generator=generator, device=device).float()
        if own.zeros == "offsets":
            zeros = (zeros - 8) * 2.0**least
        dtype = tensors.torch_dtype(argument.dtype)
        if own.is_tiled:
            return torch.stack([scales.T, zeros.T], -1).flatten(1).to(dtype)
        if argument.field.endswith("zeros"):
            return zeros.to(dtype).T
        return (exponents + codes.E8M0_BIAS if own.scale_type == "e8m0" else scales).to(dtype).T

    def values(self, field: str, views: Mapping[str, Any], block: Block) -> torch.Tensor:
        if field == "a":
            return super().values(field, views, block)
        stored = [views[field][0], *(views[x.field][0] for x in self._format.factors(field))]
        k, n = self._own.packing * len(stored[0]), stored[0].shape[1]
        step = TILE_COLUMNS * max(1, _DECODED_VALUES // k // TILE_COLUMNS)
        parts = zip(*(x.split(step * x.shape[1] // n, 1) for x in stored), strict=True)
        return torch.cat([self._dense(b, factors) for b, *factors in parts], 1)[None]

    def _dense(self, b: torch.Tensor, factors: Sequence[torch.Tensor]) -> torch.Tensor:
        return codes.dequantize(self._own, b, factors, self._dtype)

    def extras_of(self, product: int, extras: Sequence[Any]) -> Sequence[Any]:
        count = len(extras) // len(self._format.weights)
        return extras[product * count : (product + 1) * count]

    def baseline(
        self, a: torch.Tensor, b: torch.Tensor, extras: Sequence[Any], folded: Folded
    ) -> Any:
        if tinygemm.takes(self._own, a.dtype, a.device):
            return tinygemm.multiply(self._own, a, b, extras[0])
        return a @ self._dense(b, extras)

    def require_graph_format(self, device: torch.device) -> None:
        if tinygemm.takes(self._own, self._dtype, device):
            tinygemm.require_our_order(self._own, device)
