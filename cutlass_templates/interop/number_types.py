"""The DSL's number types beside torch's, and the 4-bit formats that torch cannot convert."""

from typing import Any

import torch

from cutlass_templates.errors import InvalidInputError

FP4, INT4 = "Float4E2M1FN", "Int4"

#: By the name of the DSL's type, so that no import of it is needed.
_TORCH_TYPES: dict[str, torch.dtype] = {
    "Float64": torch.float64,
    "Float32": torch.float32,
    "TFloat32": torch.float32,
    "Float16": torch.float16,
    "BFloat16": torch.bfloat16,
    "Float8E4M3FN": torch.float8_e4m3fn,
    "Float8E5M2": torch.float8_e5m2,
    "Float8E8M0FNU": torch.float8_e8m0fnu,
    FP4: torch.float4_e2m1fn_x2,
    "Boolean": torch.bool,
    **{f"Int{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"Uint{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
#: The magnitudes of e2m1, in the order of their codes. The fourth bit is the sign.
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def dtype(ty: Any) -> torch.dtype:
    """The torch type of a DSL type. TF32 is stored as float32, and fp4 two to a byte."""
    if isinstance(ty, torch.dtype):
        return ty
    name: str = getattr(ty, "__name__", "")
    if name not in _TORCH_TYPES:
        raise InvalidInputError(
            f"torch has no type for {name or repr(ty)}; it has {', '.join(_TORCH_TYPES)}"
        )
    return _TORCH_TYPES[name]


def four_bit_name(ty: Any) -> str | None:
    """FP4 or INT4 for those types, and None for any other."""
    name = FP4 if ty is torch.float4_e2m1fn_x2 else getattr(ty, "__name__", None)
    return name if name in (FP4, INT4) else None


def to_codes(values: torch.Tensor, name: str) -> torch.Tensor:
    """One code a byte. Both saturate. fp4 rounds to nearest even, and int4 toward zero."""
    values = values if values.dtype == torch.float64 else values.float()
    if name == INT4:
        return values.nan_to_num(0).clamp(-8, 7).to(torch.int8).view(torch.uint8) & 15
    magnitudes, is_nan = values.abs(), values.isnan()
    codes = values.signbit().to(torch.uint8) << 3
    for code in range(1, len(_FP4_VALUES)):
        halfway = (_FP4_VALUES[code - 1] + _FP4_VALUES[code]) / 2
        codes += magnitudes > halfway if code % 2 else magnitudes >= halfway
    return codes.masked_fill_(is_nan, len(_FP4_VALUES) - 1)  # as the hardware's conversion does


def from_codes(codes: torch.Tensor, name: str) -> torch.Tensor:
    """As int8 for int4, and as float32 for fp4."""
    if name == INT4:
        return (codes << 4).view(torch.int8) >> 4
    # As the top bits of an fp16's exponent and fraction, a code is its value times 2^-14.
    bits = (codes.to(torch.int16) & 7) << 9 | (codes.to(torch.int16) & 8) << 12
    return bits.view(torch.float16).float() * 2**14
