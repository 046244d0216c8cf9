"""What `convert` must give, worked out a value at a time. It holds on the CPU and on a GPU."""

import itertools
import math

import cutlass
import torch
from cutlass.cute.runtime import from_dlpack

from cutlass_templates import testing

TORCH_TYPES = {
    cutlass.Float32: torch.float32,
    cutlass.Float16: torch.float16,
    cutlass.BFloat16: torch.bfloat16,
    cutlass.Float8E4M3FN: torch.float8_e4m3fn,
    cutlass.Float8E5M2: torch.float8_e5m2,
    cutlass.Int8: torch.int8,
}
_E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
TABLES = {
    cutlass.Float4E2M1FN: [*_E2M1, *(-x for x in _E2M1)],
    cutlass.Int4: [*range(8), *range(-8, 0)],
}
PAIRS = list(itertools.product([*TORCH_TYPES, *TABLES], repeat=2))
SHAPE = (64, 16, 4)


def pair_id(kind):
    return kind.__name__


def code_of(value, kind):
    if kind is cutlass.Int4:
        return 0 if math.isnan(value) else int(max(-8, min(7, value))) % 16
    if math.isnan(value):
        return 7
    nearest = min(range(8), key=lambda code: (abs(_E2M1[code] - min(abs(value), 6)), code % 2))
    return nearest + 8 * (math.copysign(1, value) < 0)


def laid_out(values, order):
    """The same values, with the dimensions in that order in memory."""
    back = [order.index(dim) for dim in range(len(order))]
    return values.permute(order).contiguous().permute(back)


def as_cute(backing, kind):
    tensor = from_dlpack(backing)
    tensor.element_type = kind
    return tensor


def source(kind, order, device):
    """A CuTe tensor that holds ties, specials and random bits, and its values in torch."""
    count, generator = math.prod(SHAPE), torch.Generator().manual_seed(0)
    if kind in TABLES:
        codes = torch.randint(16, SHAPE, generator=generator)
        backing = laid_out(torch.zeros(SHAPE, dtype=torch.uint8, device=device), order)
        flat = codes.permute(order).flatten()
        backing.permute(order).view(-1)[: count // 2] = flat[::2] + 16 * flat[1::2]
        return as_cute(backing, kind), torch.tensor(TABLES[kind])[codes].to(device)
    dtype = TORCH_TYPES[kind]
    bits = torch.randint(256, (count * dtype.itemsize,), generator=generator).byte()
    values = bits.view(dtype)
    chosen = torch.cat([torch.arange(-80, 81) / 8, torch.tensor([-0.0, math.inf, -math.inf])])
    if dtype.is_floating_point:
        values[: len(chosen)] = chosen.to(dtype)
    values = laid_out(values.view(SHAPE).to(device), order)
    return as_cute(values, kind), values


def assert_converts(src_kind, dst_kind, device):
    for src_order, dst_order in (((0, 1, 2), (0, 1, 2)), ((2, 1, 0), (0, 2, 1))):
        src, values = source(src_kind, src_order, device)
        dtype = TORCH_TYPES.get(dst_kind, torch.uint8)
        memory = torch.full((values.numel() * dtype.itemsize,), 0xA5, device=device).byte()
        sizes = [SHAPE[dim] for dim in dst_order]
        backing = memory.view(dtype).view(sizes).permute([dst_order.index(x) for x in range(3)])
        testing.convert(src, as_cute(backing, dst_kind))

        if dst_kind in TABLES:
            flat = values.permute(dst_order).float().flatten().tolist()
            codes = [code_of(value, dst_kind) for value in flat]
            packed = [low + 16 * high for low, high in zip(codes[::2], codes[1::2], strict=True)]
            assert memory.tolist() == packed + [0xA5] * len(packed)
        else:
            expected = values.to(dtype).permute(dst_order).contiguous()
            assert torch.equal(memory, expected.flatten().view(torch.uint8))
