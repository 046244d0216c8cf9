"""Ways in which models spell RMSNorm and rotary embeddings, and blocks that are made of them."""

import torch
import torch.nn.functional as F

EPS = 1e-5


def _inverse_root(x):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS)


def llama_norm(x, gain):
    return gain * (x.float() * _inverse_root(x.float())).to(x.dtype)


def _by_sum(x, gain):
    wide = x.float()
    mean = (wide * wide).sum(-1, keepdim=True) / x.shape[-1]
    return (wide / (EPS + mean).sqrt() * gain).to(x.dtype)


NORMS = {
    "llama": llama_norm,
    "gemma": lambda x, g: (x.float() * _inverse_root(x.float()) * (1.0 + g.float())).type_as(x),
    "torch": lambda x, g: F.rms_norm(x, x.shape[-1:], g, EPS),
    "no gain": lambda x, g: F.rms_norm(x, x.shape[-1:], eps=EPS),
    "by a sum and a division": _by_sum,
    "gain first": lambda x, g: (x * g) * (x.square().mean(-1, keepdim=True) + EPS) ** -0.5,
    "reciprocal": lambda x, g: x * (1 / torch.sqrt(x.pow(2).mean(-1, keepdim=True) + EPS)) * g,
}


def _by_hand(x, gain):
    wide = x.float()
    mean = wide.mean(-1, keepdim=True)
    variance = (wide - mean).pow(2).mean(-1, keepdim=True)
    return (gain.float() * ((wide - mean) * torch.rsqrt(variance + EPS))).to(x.dtype)


LAYER_NORMS = {
    "torch": lambda x, g: F.layer_norm(x, x.shape[-1:], g, g.flip(0), EPS),
    "no shift": lambda x, g: F.layer_norm(x, x.shape[-1:], g),
    "no gain": lambda x, g: F.layer_norm(x, x.shape[-1:]),
    "one plus the gain": lambda x, g: F.layer_norm(x, x.shape[-1:], 1 + g, g),
    "by hand": _by_hand,
}
#: Each differs from one of those in one place.
OTHER_NORMS = {
    "eps outside": lambda x, g: g * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + EPS),
    "along the tokens": lambda x, g: g * x * torch.rsqrt(x.pow(2).mean(-2, keepdim=True) + EPS),
    "a sum": lambda x, g: g * x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + EPS),
    "fourth powers": lambda x, g: g * x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + EPS),
    "of another tensor": lambda x, g: g * x * _inverse_root(x + 1),
    "times the root": lambda x, g: g * x * torch.sqrt(x.pow(2).mean(-1, keepdim=True) + EPS),
    "by the gain": lambda x, g: x * _inverse_root(x) / (g.abs() + 1),
    "with a bias": lambda x, g: llama_norm(x, g) + g,
    "only the variance": lambda x, g: g * x * (x.var(-1, False, True) + EPS).rsqrt(),
    "only the mean": lambda x, g: g * (x - x.mean(-1, True)) * _inverse_root(x),
    "unbiased": lambda x, g: g * (x - x.mean(-1, True)) * (x.var(-1, keepdim=True) + EPS).rsqrt(),
}


def halves(x, cos, sin):
    """`x` is batch, heads, tokens, values. The tables have a column for each pair of values."""
    first, second = x.chunk(2, -1)
    return x * cos.tile(2) + torch.cat([-second, first], -1) * sin.tile(2)


def _halves_apart(x, cos, sin):
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _pairs(x, cos, sin):
    even, odd = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2).type_as(x)


def _every_second(x, cos, sin):
    turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * cos.repeat_interleave(2, -1) + turned * sin.repeat_interleave(2, -1)


def _partial(rotate, is_last=False):
    def apply(x, cos, sin):
        parts = list(x.chunk(2, -1))
        parts[is_last] = rotate(parts[is_last], *(y[..., ::2] for y in (cos, sin)))
        return torch.cat(parts, -1)

    return apply


def _flipped(x, cos, sin):
    turned = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return x * cos.tile(2) + turned * torch.cat([-sin, sin], -1)


ROTATIONS = {
    "halves": halves,
    "halves apart": _halves_apart,
    "pairs": _pairs,
    "every second": _every_second,
    "first half only": _partial(halves),
    "last half only": _partial(_pairs, is_last=True),
    "every second of the first half": _partial(_every_second),
    "flipped": _flipped,
}
#: No swap does these.
OTHER_ROTATIONS = {
    "reversed": lambda x, cos, sin: x.flip(-1) * cos.tile(2),
    "shifted": lambda x, cos, sin: torch.cat([x[..., 8:], x[..., :8]], -1) * cos.tile(2),
    "across heads": lambda x, cos, sin: x.flip(1) * cos.tile(2),
    "across tokens": lambda x, cos, sin: x.flip(2) * cos.tile(2),
}


class Block(torch.nn.Module):
    """A decoder layer, on values like a trained model's: some channels are far larger."""

    def __init__(self, width=64, head=32, norm=llama_norm, rotate=halves, **options):
        super().__init__()
        self.norm, self.rotate, self.head, self.options = norm, rotate, head, options
        self.widths = [4 * head, 2 * head, 2 * head]
        sizes = [sum(self.widths)] if options.get("stacked") else self.widths
        self.qkv = torch.nn.ModuleList(
            torch.nn.Linear(width, size, options.get("bias", False)) for size in sizes
        )
        self.out = torch.nn.Linear(4 * head, width, False)
        self.gate, self.up = (torch.nn.Linear(width, 2 * width, False) for _ in range(2))
        self.down = torch.nn.Linear(2 * width, width, False)
        self.gains = torch.nn.ParameterList(torch.randn(n) for n in (width, width, head, head))

    def project(self, x, cos, sin):
        parts = [each(x) for each in self.qkv]
        parts = parts[0].split(self.widths, -1) if len(parts) == 1 else parts
        q, k, v = (each.unflatten(-1, (-1, self.head)) for each in parts)
        if self.options.get("qk_norm"):
            q, k = self.norm(q, self.gains[2]), self.norm(k, self.gains[3])
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        return self.rotate(q, cos, sin), self.rotate(k, cos, sin), v

    def forward(self, x, cos, sin):
        q, k, v = self.project(self.norm(x, self.gains[0]), cos, sin)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.norm(x, self.gains[1])
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Blocks(torch.nn.ModuleList):
    def __init__(self, count=2, **options):
        super().__init__(Block(**options) for _ in range(count))

    def forward(self, x, cos, sin):
        for block in self:
            x = block(x, cos, sin)
        return x


def block_inputs(batch, tokens, width=64, head=32, dtype=torch.bfloat16):
    x, angles = torch.randn(batch, tokens, width), 6 * torch.rand(tokens, head // 2)
    x[..., ::29] *= 8
    return [each.to(dtype) for each in (x, angles.cos(), angles.sin())]


def error(found, expected):
    """The worst of the outputs' relative errors."""
    pairs = zip(
        *(x if isinstance(x, tuple | list) else [x] for x in (found, expected)), strict=True
    )
    return max(((x.double() - y).norm() / y.norm()).item() for x, y in pairs)
