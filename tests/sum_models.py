"""Functions that add products, and their inputs' shapes, for the host's tests and the GPU's."""

import torch
import torch.nn.functional as F
from torch import nn

X, H = (2, 24, 64), (2, 24, 40)
W, V, BIAS, OUT = (48, 64), (48, 40), (48,), (2, 24, 48)
LORA = (X, W, (16, 64), (48, 16))
ROWS = ((24, 64), (64, 48), (24, 64), (64, 48))


def lora(x, w, a, b):
    return F.linear(x, w) + F.linear(F.linear(x, a), b) * 0.5


def two(x, w, h, v):
    return F.linear(x, w) + F.linear(h, v)


#: A function, its inputs' shapes, and the depths and the epilogue of the sum that it must become.
SUMS = {
    "through views": (two, (X, W, H, V), "64+40", "acc"),
    "matrices": (lambda a, b, c, d: a @ b + c @ d, ROWS, "64+64", "acc"),
    "addmm": (lambda a, b, c, d: torch.addmm(a @ b, c, d), ROWS, "64+64", "acc"),
    "addmm with factors": (
        lambda a, b, c, d: torch.addmm(a @ b, c, d, alpha=1, beta=2),
        ROWS,
        "64+2.0*64",
        "acc",
    ),
    "alpha": (lambda a, b, c, d: torch.add(a @ b, c @ d, alpha=3), ROWS, "64+3.0*64", "acc"),
    "difference": (
        lambda x, w, h, v: F.linear(h, v) - F.linear(x, w),
        (X, W, H, V),
        "40+-1.0*64",
        "acc",
    ),
    "batches": (
        lambda a, b, c, d: a @ b + c @ d,
        (X, (2, 64, 48), H, (2, 40, 48)),
        "64+40",
        "acc",
    ),
    "lora": (lora, LORA, "64+0.5*16", "acc"),
    "lora with a tail": (
        lambda *x: (lora(*x[:4]) + x[4]).relu(),
        (*LORA, OUT),
        "64+0.5*16",
        "max(bf16(acc) + x0[m,n], 0.0)",
    ),
    "three in fp32": (
        lambda x, w, h, v, y: F.linear(x, w).float() + F.linear(h, v).float() + F.linear(y, w),
        (X, W, H, V, X),
        "64+40+64",
        "acc",
    ),
    "one bias": (
        lambda x, w, h, v, bias: F.linear(x, w) + F.linear(h, v, bias) * 2,
        (X, W, H, V, BIAS),
        "64+2.0*40",
        "acc + (x0[n] * 2.0)",
    ),
    "two biases": (
        lambda x, w, h, v, p, q: F.linear(x, w, p) + F.linear(h, v, q),
        (X, W, H, V, BIAS, BIAS),
        "64+40",
        "(acc + x0[n]) + x1[n]",
    ),
    "a residual between": (
        lambda x, w, h, v, y: F.linear(x, w) - y + F.linear(h, v),
        (X, W, H, V, OUT),
        "64+40",
        "bf16(acc) + (x0[m,n] * (-1.0))",
    ),
}


class Lora(nn.Module):
    """As peft has it: a frozen base, and fp32 factors of rank 16."""

    def __init__(self, width, out, scale):
        super().__init__()
        self.base = nn.Linear(width, out, bias=False).bfloat16().requires_grad_(False)
        self.a, self.b = nn.Linear(width, 16, bias=False), nn.Linear(16, out, bias=False)
        self.scale = scale

    def forward(self, x):
        return self.base(x) + self.b(self.a(x)) * self.scale


class LoraMlp(nn.Module):
    def __init__(self, width=64, hidden=128, scale=0.3):
        super().__init__()
        self.gate, self.up = Lora(width, hidden, scale), Lora(width, hidden, scale)
        self.down = Lora(hidden, width, scale)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))
