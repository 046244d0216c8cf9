"""fp8, int8 and grouped products as models write them, with inputs that sum exactly."""

from unittest import mock

import torch
import torch.nn.functional as F

E4M3, E5M2, BF16 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16
M, N, K = 144, 256, 512
BY_BLOCK = F.ScalingType.BlockWise1x128


def ints(*shape, dtype, seed=0):
    generator = torch.Generator().manual_seed(sum(shape) + seed)
    return torch.randint(-1, 2, shape, generator=generator).to(dtype)


def scales(*shape, seed=0):
    return 2.0 ** ints(*shape, dtype=torch.float32, seed=seed) / 4


def fp8(a=E4M3, b=E4M3):
    return ints(M, K, dtype=a), ints(N, K, dtype=b).T


def by_row(a, b, a_scale, b_scale, bias=None, fast=False):
    return torch._scaled_mm(a, b, a_scale, b_scale, bias, out_dtype=BF16, use_fast_accum=fast)


def v2(recipe_a, recipe_b):
    """The operator itself, as Dynamo cannot trace `F.scaled_mm` in every release."""
    a_kind, b_kind = [recipe_a.value], [recipe_b.value]
    operator = torch.ops.aten._scaled_mm_v2.default
    return lambda a, b, x, y: operator(a, b, [x], a_kind, [], [y], b_kind, [], None, BF16)


def dequantised(a, b, a_scale, b_scale, bias=None, **_):
    def scaled(operand, scale):
        scale = torch.atleast_2d(scale)
        rows, cols = (whole // part for whole, part in zip(operand.shape, scale.shape, strict=True))
        return operand.double() * scale.repeat_interleave(rows, 0).repeat_interleave(cols, 1)

    return (scaled(a, a_scale) @ scaled(b, b_scale) + (0 if bias is None else bias)).to(BF16)


def experts(a, gate, up, offsets):
    return torch._grouped_mm(a, gate, offsets).relu() * torch._grouped_mm(a, up, offsets)


ROWS = (scales(M, 1), scales(1, N))
A_BLOCKS = scales(K // 128, M).T
INT8 = (ints(M, K, dtype=torch.int8), ints(N, K, dtype=torch.int8).T)
OFFSETS = torch.tensor([7, 7, 140, M], dtype=torch.int32)
WEIGHTS = [ints(4, N, 64, dtype=BF16, seed=seed).mT for seed in (0, 1)]

#: Each is one launch: the function, its inputs, and the form of the problem that it poses.
MODELS = {
    "by_tensor": (by_row, (*fp8(E5M2), scales(), scales(seed=1)), "e5m2xe4m3 rc"),
    "by_row": (
        lambda *inputs: by_row(*inputs, fast=True).relu(),
        (*fp8(), *ROWS, ints(N, dtype=BF16)),
        "e4m3 rc fast-accum",
    ),
    "fp8_out": (
        lambda *inputs: (by_row(*inputs).float() * 64).clamp(-448, 448).to(E4M3),
        (*fp8(), *ROWS),
        "e4m3 rc",
    ),
    "v2_by_row": (v2(F.ScalingType.RowWise, F.ScalingType.RowWise), (*fp8(), *ROWS), "e4m3 rc"),
    "blocks": (by_row, (*fp8(), A_BLOCKS, scales(2, 4).T), "e4m3 rc 128x128-scaled"),
    "column_blocks": (by_row, (*fp8(), A_BLOCKS, scales(4, N)), "e4m3 rc 1x128-scaled"),
    "v2_blocks": (
        v2(BY_BLOCK, F.ScalingType.BlockWise128x128),
        (*fp8(), A_BLOCKS, scales(2, 4).T),
        "e4m3 rc 128x128-scaled",
    ),
    "v2_column_blocks": (
        v2(BY_BLOCK, BY_BLOCK),
        (*fp8(), A_BLOCKS, scales(4, N).T),
        "e4m3 rc 1x128-scaled",
    ),
    "int8": (lambda a, b: torch._int_mm(a, b), INT8, "int8 rc"),
    "dequantised": (
        lambda a, b, x, y: (torch._int_mm(a, b) * x * y).to(BF16),
        (*INT8, *ROWS),
        "int8 rc",
    ),
    "grouped": (
        lambda a, b, offsets: torch._grouped_mm(a, b, offsets),
        (ints(M, 64, dtype=BF16), WEIGHTS[0], OFFSETS),
        "bf16 rc grouped",
    ),
    "experts": (experts, (ints(M, 64, dtype=BF16), *WEIGHTS, OFFSETS), "bf16 rc grouped"),
}


def expected(name):
    """On the CPU, where torch's own fp8 product lacks most kinds of scale."""
    function, inputs, _ = MODELS[name]
    if name == "v2_column_blocks":
        return dequantised(*inputs[:3], inputs[3].T)
    with mock.patch("torch._scaled_mm", dequantised):
        return (dequantised if "v2" in name else function)(*inputs)


def halved(x, w):
    """With an epilogue in the gradient of x too."""
    return torch.nn.functional.linear(x * 0.5, w) * 0.5
