"""tinygemm, the kernel behind `_weight_int4pack_mm`, whose packed weights we read in place."""

from functools import cache

import torch

from cutlass_templates import compat
from cutlass_templates.errors import CantImplementError, require
from cutlass_templates.runtime import codes, driver
from cutlass_templates.spec.quantization import TILE_COLUMNS, TILE_DEPTH, Quantization

#: The last two dimensions of its packed weight, with `innerKTiles = 8`: lanes, and their words.
TILE_SHAPE = (32, 4)
#: Several tiles and groups along each side.
_PROBED_N, _PROBED_K = 40, 768


def quantization(group: int) -> Quantization:
    return Quantization("uint4b8", "tiled", group, zeros="offsets")


def takes(own: Quantization, dtype: torch.dtype, device: torch.device) -> bool:
    """On other devices, the operator has other layouts."""
    is_its_own = own.is_tiled and own == quantization(own.group or 0)
    return is_its_own and dtype == torch.bfloat16 and device.type == "cuda"


def multiply(
    own: Quantization, a: torch.Tensor, b: torch.Tensor, pairs: torch.Tensor
) -> torch.Tensor:
    """`b` and `pairs` are as our kernel takes them."""
    packed = b.T.reshape(b.shape[1] // TILE_COLUMNS, -1, *TILE_SHAPE)
    pairs = pairs.unflatten(1, (-1, 2)).contiguous()
    result: torch.Tensor = compat.INT4_MM(a.contiguous(), packed, own.group, pairs)
    return result


@cache
def _reads_like_us(own: Quantization, device: torch.device) -> bool:
    """Times the identity, it gives the weight that it reads. Each of these is exact in bf16."""
    if driver.is_capturing(device.index):
        raise CantImplementError("tinygemm's layout cannot be checked in a CUDA graph's capture")
    assert own.group and _PROBED_K % max(own.group, TILE_DEPTH) == 0
    generator = torch.Generator(device).manual_seed(0)
    stored = torch.empty(_PROBED_N, _PROBED_K // 2, dtype=torch.uint8, device=device)
    packed = stored.random_(generator=generator).view(torch.int32)
    pairs = torch.empty(_PROBED_K // own.group, 2 * _PROBED_N, dtype=torch.bfloat16, device=device)
    pairs.random_(1, 16, generator=generator)
    identity = torch.eye(_PROBED_K, dtype=pairs.dtype, device=device)
    ours = codes.dequantize(own, packed.T, [pairs], pairs.dtype)
    return torch.equal(multiply(own, identity, packed.T, pairs), ours)


def require_our_order(own: Quantization, device: torch.device) -> None:
    """The layout is not documented, so each process checks it on a weight of its own."""
    require(_reads_like_us(own, device), "torch packs int4 in an order that we cannot read")
