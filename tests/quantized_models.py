"""Products with quantised weights as models write them, with inputs that sum exactly."""

import torch
import torch.nn.functional as F

from tests.drawn.decoding import decoded

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
N, K, GROUP = 96, 256, 64


def whole(low, high, *shape, dtype=BF16, seed=0):
    generator = torch.Generator().manual_seed(sum(shape) + seed)
    return torch.randint(low, high + 1, shape, generator=generator).to(dtype)


def scales(*shape, dtype=BF16, seed=0):
    return 2 ** whole(-3, -1, *shape, dtype=dtype, seed=seed)


def tinygemm_weight(n=N, k=K, group=GROUP, seed=0):
    packed = whole(-(2**31), 2**31 - 1, n // 8, k // 128, 32, 4, dtype=torch.int32, seed=seed)
    pairs = scales(k // group, n, seed=seed), whole(-2, 2, k // group, n, seed=seed) / 4
    return packed, torch.stack(pairs, -1)


def tinygemm_on_cpu(x, packed, group, pairs):
    """torch has the operator only for CUDA."""
    b = packed.view(8 * len(packed), -1).T
    weight = decoded(f"uint4b8-tiled-g{group}-offsets", b, pairs.flatten(1)).to(x.dtype)
    return (x.double() @ weight.double()).to(x.dtype)


def tinygemm(x, packed, pairs):
    return torch._weight_int4pack_mm(x, packed, x.shape[-1] // len(pairs), pairs)


def woq(x, codes, scale):
    return x @ codes.t().to(x.dtype) * scale


def woq_of_tokens(x, codes, scale):
    return F.linear(x, codes.to(x.dtype)) * scale


def affine(x, codes, scale, point):
    grouped = codes.view(N, -1, GROUP).to(x.dtype) - point.view(N, -1, 1).to(x.dtype)
    return F.linear(x, (grouped * scale.view(N, -1, 1)).view(N, K))


def low_first(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(1)


def high_first(packed):
    return torch.stack([packed // 16, packed % 16], -1).flatten(1)


def signed(packed):
    return torch.stack([packed << 4 >> 4, packed >> 4], -1).flatten(1)


def by_where(packed):
    codes = low_first(packed).int()
    return torch.where(codes > 7, codes - 16, codes)


def by_groups(unpack):
    def linear(x, packed, scale):
        groups = unpack(packed).view(N, -1, GROUP).to(x.dtype)
        return F.linear(x, (groups * scale[..., None]).flatten(1))

    return linear


def repeated(x, packed, scale, offset):
    scale, offset = (each.repeat_interleave(GROUP, 1) for each in (scale, offset))
    return F.linear(x, scale * low_first(packed).to(x.dtype) + offset)


INT8, FP8 = whole(-128, 127, N, K, dtype=torch.int8), whole(-15, 15, N, K, dtype=E4M3)
PACKED, BY_GROUP = whole(0, 255, N, K // 2, dtype=torch.uint8), scales(N, K // GROUP)
SMALL, POINTS = INT8 // 8, whole(-3, 3, N, K // GROUP, dtype=torch.int8)
TOKENS_AND_INT8 = (whole(-1, 1, 2, 5, K), INT8, scales(N))

#: Each is one launch: the function of x and these tensors, and its weight's format.
MODELS = {
    "int4": (tinygemm, tinygemm_weight(), "uint4b8-tiled-g64-offsets"),
    "int8": (woq, (INT8, scales(N)), "int8"),
    "int8 groups": (affine, (SMALL, BY_GROUP, POINTS), "int8-g64-int8points"),
    "fp8": (
        lambda x, codes, scale: F.relu(x @ (codes.t().float() * scale.t()).to(x.dtype)),
        (FP8, scales(N, 1, dtype=torch.float32)),
        "e4m3-channel-fp32",
    ),
    "one scale": (
        lambda x, codes, scale, bias: F.linear(x, codes.to(x.dtype) * scale, bias),
        (FP8, scales(), whole(-3, 3, N)),
        "e4m3-channel",
    ),
    "part of a weight": (
        lambda x, codes, scale: F.linear(x, codes[32:].to(x.dtype) * scale[32:]),
        (INT8, scales(N, 1)),
        "int8-channel",
    ),
    "less 8": (by_groups(lambda x: low_first(x).char() - 8), (PACKED, BY_GROUP), "uint4b8-g64"),
    "high first": (by_groups(high_first), (PACKED, BY_GROUP), "uint4-swapped-g64"),
    "signed": (by_groups(signed), (PACKED.view(torch.int8), BY_GROUP), "int4-g64"),
    "by where": (by_groups(by_where), (PACKED, BY_GROUP), "int4-g64"),
    "repeated": (repeated, (PACKED, BY_GROUP, POINTS.to(BF16)), "uint4-g64-offsets"),
}
#: These are spelled as torchao spells them.
TORCHAO = ("int4", "int8", "int8 groups", "fp8")


def at(name, m):
    function, tensors, _ = MODELS[name]
    return function, (whole(-1, 1, m, K), *tensors)
