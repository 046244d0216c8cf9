"""Ways in which models build attention masks, from Q and K: batch, heads, tokens, values."""

import math

import torch
import torch.nn.functional as F


def as_bias(mask, dtype=torch.bfloat16, hidden=-math.inf):
    if mask.dtype != torch.bool:
        return mask.to(dtype)
    kept, low = (torch.full((), x, dtype=dtype, device=mask.device) for x in (0.0, hidden))
    return torch.where(mask, kept, low)


def rows(q, dtype=torch.int64):
    return torch.arange(q.shape[2], dtype=dtype, device=q.device)[:, None]


def columns(k, dtype=torch.int64):
    return torch.arange(k.shape[2], dtype=dtype, device=k.device)


def filled(q, k, value, dtype=torch.bfloat16):
    return torch.full((q.shape[2], k.shape[2]), value, dtype=dtype, device=q.device)


def causal(q, k):
    return (columns(k) <= rows(q)).expand(q.shape[0], 1, -1, -1)


def packed(q, k, positions=lambda x: x, before=1):
    """A sequence ends wherever the positions do not go up by one."""
    found = positions(columns(k)).expand(q.shape[0], -1)
    sequence = (torch.diff(found, prepend=found[:, :1] - before) != 1).cumsum(-1)
    batch = torch.arange(q.shape[0], device=q.device)[:, None, None, None]
    return causal(q, k) & (sequence[batch, rows(q)] == sequence[batch, columns(k)])


def with_padding(q, k, is_token):
    return causal(q, k) & is_token[:, None, None, :]


LOWEST = torch.finfo(torch.bfloat16).min
CAUSAL = {
    "compared": causal,
    "packed": packed,
    "tril": lambda q, k: filled(q, k, True, torch.bool).tril(),
    "triu": lambda q, k: filled(q, k, -math.inf).triu(1),
    "transposed": lambda q, k: filled(k, q, LOWEST).tril(-1).T,
    "negated": lambda q, k: ~(columns(k) - rows(q) >= 1),
    "multiplied": lambda q, k: filled(q, k, LOWEST) * (columns(k) > rows(q)),
    "inverted": lambda q, k: (1.0 - causal(q, k).bfloat16()) * LOWEST,
    "both offset": lambda q, k: columns(k) + k.shape[2] < rows(q) + 1 + k.shape[2],
    "as cuDNN gets it": lambda q, k: as_bias(causal(q, k), hidden=-65504.0),
    "aligned": lambda q, k: F.pad(as_bias(causal(q, k)), (0, 8 - k.shape[2] % 8))[
        ..., : k.shape[2]
    ],
}
FULL = {
    "compared": lambda q, k: (rows(q) >= 0).expand(q.shape[0], 1, -1, k.shape[2]),
    "ones": lambda q, k: (1.0 - filled(q, k, 1.0).flatten()[: k.shape[2]]) * LOWEST,
    "all keys are past": lambda q, k: columns(k) <= rows(q) + k.shape[2] - 1,
}
#: Each is neither, at some number of tokens up to 300.
NEAR_MISSES = {
    "strict": lambda q, k: columns(k) < rows(q),
    "one ahead": lambda q, k: columns(k) <= rows(q) + 1,
    "reversed": lambda q, k: columns(k) >= rows(q),
    "diagonal": lambda q, k: columns(k) == rows(q),
    "window": lambda q, k: causal(q, k) & (columns(k) > rows(q) - 64),
    "prefix": lambda q, k: causal(q, k) | (columns(k) < 2),
    "all but the last key": lambda q, k: columns(k) < k.shape[2] - 1,
    "by the batch": lambda q, k: columns(k) <= rows(q) + torch.arange(len(q))[:, None, None, None],
    "alibi": lambda q, k: as_bias(causal(q, k)) + (columns(k) - rows(q)) * 0.5,
    "not low enough": lambda q, k: as_bias(causal(q, k), hidden=-10000.0),
    "high": lambda q, k: as_bias(causal(q, k), hidden=math.inf),
    "nan": lambda q, k: filled(q, k, -math.inf) * (columns(k) > rows(q)),
    "wraps around": lambda q, k: columns(k).to(torch.int8) <= rows(q).to(torch.int8),
    "overflows": lambda q, k: columns(k) * 2**62 <= rows(q) * 2**62,
    "rounded": lambda q, k: columns(k).bfloat16() <= rows(q).bfloat16(),
    "every other": lambda q, k: torch.arange(2 * k.shape[2])[::2] <= rows(q),
    "the last of more": lambda q, k: torch.arange(k.shape[2] + 1)[-k.shape[2] :] <= rows(q),
    "shifted by padding": lambda q, k: F.pad(as_bias(causal(q, k)), (1, 0))[..., : k.shape[2]],
    "padding is read": lambda q, k: F.pad(as_bias(causal(q, k))[..., :-1], (0, 1)),
    "reshaped": lambda q, k: (columns(k) <= rows(q)).flatten().roll(1).view(q.shape[2], -1),
    "two sequences": lambda q, k: packed(q, k, lambda x: torch.cat([x[:2], x[:-2]])),
    "one token apart": lambda q, k: packed(q, k, lambda x: torch.cat([x[:1], x[:-1]])),
    "tokens apart": lambda q, k: packed(q, k, lambda x: x * 2, before=2),
}
