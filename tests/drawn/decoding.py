"""What a quantised weight stands for. It shares no code with the product."""

import re

import torch

_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
NIBBLES = {
    "uint4": [*range(16)],
    "uint4b8": [x - 8 for x in range(16)],
    "int4": [x - 16 * (x > 7) for x in range(16)],
    "e2m1": [*_E2M1, *(-x for x in _E2M1)],
}


def group_of(form):
    return int(found[1]) if (found := re.search(r"-g(\d+)", form)) else None


def nibble_places(form, k, n, device):
    """For each value of the k x n weight, its nibble's place in memory."""
    depth, column = torch.arange(k, device=device)[:, None], torch.arange(n, device=device)
    if "tiled" not in form:
        return column * k + (depth ^ ("swapped" in form))
    tile = column // 8 * (k // 128) + depth // 128
    word = 4 * (4 * (column % 8) + depth % 8 // 2) + depth % 128 // 32
    return 1024 * tile + 8 * word + depth % 32 // 8 + 4 * (depth % 2)


def decoded(form, b, scales=None, zeros=None):
    """In fp64, with no rounding. The tensors are as a problem has them."""
    values = b.double()
    if table := NIBBLES.get(form.split("-")[0]):
        stored = b.T.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
        places = nibble_places(form, 2 * b.itemsize * len(b), b.shape[1], b.device)
        values = values.new_tensor(table)[stored[places // 2] >> 4 * (places % 2) & 15]
    if scales is None:
        return values
    if "tiled" in form:
        scales, zeros = scales[..., 0::2], scales[..., 1::2]
    if "e8m0" in form:
        scales = (2 ** (scales.double() - 127)).masked_fill(scales == 255, torch.nan)
    group = group_of(form) or len(values)
    scales, zeros = (
        0 if x is None else torch.atleast_2d(x).double().repeat_interleave(group, 0)
        for x in (scales, zeros)
    )
    return values * scales + zeros if "offsets" in form else (values - zeros) * scales


def weights_of(problem, inputs):
    """By name, B or the gated pair, rounded to A's type."""
    names, dtype = {"b", "gate", "up"} & inputs.keys(), inputs["a"].dtype
    tensors = {x: [inputs.get(x + end) for end in ("", "_scales", "_zeros")] for x in names}
    return {x: decoded(problem._quantized, *each).to(dtype) for x, each in tensors.items()}
