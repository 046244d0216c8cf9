"""How far a step's results are from the reference's."""

import math
from collections.abc import Sequence

import torch

_BLOCK_VALUES = 2**24
#: A gradient that should be 0, as that of attention's key bias is, holds only noise. So a tensor
#: counts as no smaller than this share of the typical value among them all.
_LEAST_SHARE = 0.01


def _squares(found: torch.Tensor | None, true: torch.Tensor) -> tuple[float, float]:
    """The sums of squares of the error and of the truth. Equal infinities and NaNs add nothing."""
    found = torch.zeros_like(true) if found is None else found
    if found.shape != true.shape:
        return math.inf, 1.0
    error = size = 0.0
    blocks = (each.reshape(-1).split(_BLOCK_VALUES) for each in (found, true))
    for x, y in ((x.double(), y.double()) for x, y in zip(*blocks, strict=True)):
        is_same = (x == y) | (x.isnan() & y.isnan())
        error += float(
            (x - y).masked_fill(is_same, 0).nan_to_num(math.inf, math.inf, math.inf).square().sum()
        )
        size += float(y.nan_to_num(0, 0, 0).square().sum())
    return error, size


def worst_error(
    found: Sequence[torch.Tensor | None], true: Sequence[torch.Tensor | None], *, pooled: bool
) -> float | None:
    """The largest ‖found - true‖ / ‖true‖ among the tensors. `pooled` ones share one scale."""
    if len(found) != len(true):
        return math.inf
    rows = [(*_squares(x, y), y.numel()) for x, y in zip(found, true, strict=True) if y is not None]
    typical = sum(size for _, size, _ in rows) / max(1, sum(count for *_, count in rows))
    least = pooled * _LEAST_SHARE**2 * typical
    return max(
        (math.sqrt(error / (max(size, least * count) or 1)) for error, size, count in rows),
        default=None,
    )
