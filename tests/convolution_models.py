"""Convolutions that are GEMMs, on values whose sums are exact."""

import torch
import torch.nn.functional as F

from tests.host.stand_in import ints


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def patch_embedding(x, weight, bias):
    return F.conv2d(x, weight, bias, stride=4)


def tokens(x, weight, bias, token):
    patches = patch_embedding(x, weight, bias).flatten(2).transpose(1, 2)
    return torch.cat([token.expand(len(x), 1, -1), patches], 1)


def bottleneck(x, weight, scale, shift, residual):
    return (F.conv2d(x, weight) * scale[:, None, None] + shift[:, None, None] + residual).relu()


IMAGE, FILTERS, BIAS = ints(2, 3, 16, 12), ints(24, 3, 4, 4), ints(24)
FEATURES, MIX = channels_last(ints(2, 16, 6, 6)), ints(24, 16, 1, 1)
BIASED = "bf16(acc) + x0[n]"
#: A function, its inputs, and the M, N, K and epilogue of its GEMM.
MODELS = {
    "patch embedding": (patch_embedding, (IMAGE, FILTERS, BIAS), "24x24x48", BIASED),
    "as tokens": (tokens, (IMAGE, FILTERS, BIAS, ints(1, 1, 24)), "24x24x48", BIASED),
    "channels last": (
        patch_embedding,
        (channels_last(IMAGE), channels_last(FILTERS), BIAS),
        "24x24x48",
        BIASED,
    ),
    "a remainder": (
        patch_embedding,
        (ints(2, 3, 18, 15), FILTERS, BIAS),
        "24x24x48",
        BIASED,
    ),
    "video": (
        lambda x, weight: F.conv3d(x, weight, stride=(2, 4, 4)),
        (ints(10, 3, 2, 4, 4), ints(24, 3, 2, 4, 4)),
        "10x24x96",
        None,
    ),
    "sound": (
        lambda x, weight: F.conv1d(x, weight, stride=8).relu(),
        (ints(2, 2, 40), ints(16, 2, 8)),
        "10x16x16",
        "max(acc, 0.0)",
    ),
    "bottleneck": (
        bottleneck,
        (FEATURES, MIX, BIAS, ints(24, seed=1), channels_last(ints(2, 24, 6, 6))),
        "72x24x16",
        "max(((bf16(acc) * x0[n]) + x1[n]) + x2[m,n], 0.0)",
    ),
    "shortcut": (lambda x, w: F.conv2d(x, w, stride=2), (FEATURES, MIX), "18x24x16", None),
}
