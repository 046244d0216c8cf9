"""Tells whether two results have the same bits, without keeping the first."""

from collections.abc import Sequence

import torch

_SLICE_WORDS = 2**22


def fingerprint(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """Each slice's 32-bit words, times random 64-bit weights, are added with wrap-around.

    Two slices that differ have the same sum with a chance of under 2^-31.
    """
    sums = []
    for each in tensors:
        data = each.contiguous().view(-1).view(torch.uint8)
        whole = len(data) // 4 * 4
        parts = [*data[:whole].view(torch.int32).split(_SLICE_WORDS), data[whole:]]
        weights = torch.empty(max(3, len(parts[0])), dtype=torch.int64, device=each.device)
        weights.random_(-(2**63), None, generator=torch.Generator(each.device).manual_seed(0))
        sums += [(weights[: len(part)] * part).sum() for part in parts]
    return tuple(torch.stack(sums).tolist()) if sums else ()
