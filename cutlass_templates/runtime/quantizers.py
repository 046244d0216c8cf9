"""Rounds a dense weight to the nearest codes of a format, with no calibration.

Each function takes fp32 values of (n, groups, values in a group), and the type that the weight will
have. It gives the codes in that shape, and then the factors as (n, groups, 1).
"""

from collections.abc import Callable

import torch

from cutlass_templates.runtime.codes import E8M0_BIAS, powers_of_two
from cutlass_templates.spec.quantization import NUMBERS

Tensors = tuple[torch.Tensor, ...]
_E2M1_MAX_EXPONENT = 2


def _scales(reach: torch.Tensor, steps: float, dtype: torch.dtype) -> torch.Tensor:
    return (reach / steps).clamp(min=torch.finfo(dtype).tiny).to(dtype)


def _int4(values: torch.Tensor, dtype: torch.dtype) -> Tensors:
    low, high = values.amin(-1, True).clamp(max=0), values.amax(-1, True).clamp(min=0)
    scales = _scales(high - low, 15, dtype)
    points = (-low / scales).round().clamp(0, 15)
    return ((values / scales).round() + points).clamp(0, 15).byte(), scales, points.to(dtype)


def _int8(values: torch.Tensor, dtype: torch.dtype) -> Tensors:
    scales = _scales(values.abs().amax(-1, True), 127, dtype)
    return (values / scales).round().clamp(-127, 127).char(), scales


def _e4m3(values: torch.Tensor, dtype: torch.dtype) -> Tensors:
    most = torch.finfo(torch.float8_e4m3fn).max
    scales = _scales(values.abs().amax(-1, True), most, torch.float32)
    return (values / scales).clamp(-most, most).to(torch.float8_e4m3fn), scales


def _mxfp4(values: torch.Tensor, dtype: torch.dtype) -> Tensors:
    """As the OCP's specification: the scale is rounded down, and a tie goes to the even code."""
    exponents = values.abs().amax(-1, True).frexp().exponent - 1 - _E2M1_MAX_EXPONENT
    scales = (exponents + E8M0_BIAS).clamp(min=0).byte()
    sizes, levels = values.abs() / powers_of_two(scales), NUMBERS["e2m1"].nibbles
    codes = 8 * (values < 0).byte()
    for code in range(1, 8):
        middle = (levels[code - 1] + levels[code]) / 2
        codes += sizes > middle if code % 2 else sizes >= middle
    return codes, scales


#: By a format's public name: its number type, its usual group, and its function.
QUANTIZERS: dict[str, tuple[str, int, Callable[[torch.Tensor, torch.dtype], Tensors]]] = {
    "int4": ("uint4", 128, _int4),
    "int8": ("int8", 0, _int8),
    "e4m3": ("e4m3", 0, _e4m3),
    "mxfp4": ("e2m1", 32, _mxfp4),
}
