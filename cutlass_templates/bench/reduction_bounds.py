"""The range in which a reduction's result must lie, from the ranges of its terms."""

import math

import torch

from cutlass_templates.bench.evaluation import FP32_ROUNDING, Interval
from cutlass_templates.spec.epilogue.ir import Reduction
from cutlass_templates.spec.epilogue.ops import OPS, REDUCTIONS


def _longest_chain(count: int) -> float:
    """The most additions between a term and the result.

    A thread takes up to 64 terms and 3 shuffles to make a partial of at least 8 terms. The second
    kernel adds a sixteenth of the partials in each warp, and then its 16 warps.
    """
    return 64 + 3 + count / (8 * 16) + 1 + 16


class ReductionBounds:
    """Takes the terms of a (batch, m, n) product a block at a time.

    A maximum adds no error. A sum adds a rounding at each step of its longest chain, and no partial
    sum is larger than that of the terms' magnitudes. So terms that cancel widen the range.
    """

    def __init__(self, reduction: Reduction, shape: tuple[int, ...], device: torch.device) -> None:
        self._definition = REDUCTIONS[reduction.name]
        self._dim = -1 if reduction.axis == "n" else -2
        self._count = shape[self._dim]
        kept = list(shape)
        kept[self._dim] = 1
        start = torch.full(kept, self._definition.identity, dtype=torch.float64, device=device)
        self._totals = Interval(start, start.clone(), start.clone())
        self._magnitude = torch.zeros_like(start)
        self._is_unknown = torch.zeros_like(start, dtype=torch.bool)

    def add(self, terms: Interval, batches: slice, rows: slice) -> None:
        place = (batches, rows) if self._dim == -1 else (batches,)
        name, step = self._definition.name, OPS[self._definition.step]
        for total, own in zip(self._totals, terms, strict=True):
            total[place] = step.apply(total[place], getattr(own, name)(self._dim, keepdim=True))
        magnitude = torch.maximum(terms.low.abs(), terms.high.abs()).nan_to_num(0, 0)
        self._magnitude[place] += magnitude.sum(self._dim, keepdim=True)
        self._is_unknown[place] |= terms.is_unbounded.any(self._dim, keepdim=True)

    def result(self) -> Interval:
        exact, low, high = self._totals
        is_unknown = self._is_unknown | (low.isnan() != high.isnan())
        if OPS[self._definition.step].error:
            margin = self._magnitude * (_longest_chain(self._count) * FP32_ROUNDING)
            low, high = low - margin, high + margin
            is_unknown |= self._magnitude.float().isinf()  # the order decides whether it overflows
        return Interval(
            exact, low.masked_fill(is_unknown, -math.inf), high.masked_fill(is_unknown, math.inf)
        )
