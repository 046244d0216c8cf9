"""torch's pointwise operations in terms of the epilogue graph.

They go by name and take torch's own arguments, so one table serves ATen nodes, `torch.*`
functions and tensor methods.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from cutlass_templates.errors import CantImplementError, InvalidInputError
from cutlass_templates.spec.epilogue import functions
from cutlass_templates.spec.epilogue.ir import Builder, Operand, Value
from cutlass_templates.spec.epilogue.ops import OPS

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_COMPOSITES = ("square", "relu", "silu", "softplus", "hardswish", "hardsigmoid")
_ROUNDINGS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


def cast(b: Builder, x: Operand, dtype: torch.dtype) -> Value:
    if dtype == torch.bool:
        return b.to_bool(x)
    if dtype == torch.float64 and b.is_fp64:
        return b.to_float(x)
    if dtype not in _ROUNDINGS:
        raise CantImplementError(f"an epilogue cannot compute in {dtype}")
    return b.op("fp32" if b.is_bool(x) else _ROUNDINGS[dtype], x)


def scaled(b: Builder, x: Operand, factor: Operand) -> Operand:
    return x if factor == 1 else b.op("mul", x, factor)


def scaled_product(b: Builder, name: str, alpha: Any, beta: Any) -> Operand:
    """addmm's alpha times its product. With alpha = 0, torch ignores even a NaN in the product."""
    if not all(isinstance(x, int | float) for x in (alpha, beta)) or alpha == 0:
        raise CantImplementError("alpha and beta must be constants, and alpha not 0")
    return scaled(b, b.product(name), alpha)


def _add(b: Builder, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    if b.is_bool(x) and b.is_bool(y):
        return b.op("logical_or", x, y)
    return b.op("add", x, scaled(b, y, alpha))


def _sub(b: Builder, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    return b.op("sub", x, scaled(b, y, alpha))


def _div(b: Builder, x: Operand, y: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is not None:
        raise CantImplementError("an epilogue cannot round a division")
    return b.op("div", x, y)


def _clamp(b: Builder, x: Operand, min: Operand | None = None, max: Operand | None = None) -> Value:
    x = x if min is None else b.op("max", x, min)
    return b.value(x) if max is None else b.op("min", x, max)


def _bitwise(name: str, b: Builder, *args: Operand) -> Value:
    if not all(map(b.is_bool, args)):
        raise CantImplementError("an epilogue has bitwise operations only on bools")
    return b.op(name, *args)


def _gelu(b: Builder, x: Operand, approximate: str = "none") -> Value:
    if approximate not in ("none", "tanh"):
        raise InvalidInputError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return functions.call(b, "gelu" if approximate == "none" else "gelu_tanh", x)


def _same(name: str) -> Callable[..., Value]:
    def apply(b: Builder, *args: Operand, inplace: bool = False) -> Value:
        if inplace:
            raise CantImplementError("an epilogue cannot work in place")
        return functions.call(b, name, *args)

    return apply


def _leaky_relu(b: Builder, x: Operand, negative_slope: Operand = 0.01, **rest: Any) -> Value:
    return _same("leaky_relu")(b, x, negative_slope, **rest)


TORCH_OPS: dict[str, Callable[..., Value]] = {
    **{name: _same(name) for name in _COMPOSITES},
    **{op.torch_name or name: _same(name) for name, op in OPS.items() if op.torch_name is not None},
    **{f"bitwise_{x}": partial(_bitwise, f"logical_{x}") for x in ("and", "or", "xor", "not")},
    "add": _add,
    "sub": _sub,
    "rsub": lambda b, x, y, alpha=1: _sub(b, y, x, alpha),
    "div": _div,
    "true_divide": _div,
    "reciprocal": lambda b, x: b.op("div", 1.0, x),
    "fma": lambda b, x, y, z: b.op("add", b.op("mul", x, y), z),
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": lambda b, x, min: _clamp(b, x, min=min),
    "clamp_max": lambda b, x, max: _clamp(b, x, max=max),
    "gelu": _gelu,
    "leaky_relu": _leaky_relu,
    "isnan": lambda b, x: b.op("ne", x, x),
    "masked_fill": lambda b, x, mask, value: b.op("where", mask, value, x),
    "to": cast,
    "convert_element_type": cast,
    "float": partial(cast, dtype=torch.float32),
    "double": partial(cast, dtype=torch.float64),
    "half": partial(cast, dtype=torch.float16),
    "bfloat16": partial(cast, dtype=torch.bfloat16),
    "bool": partial(cast, dtype=torch.bool),
}


def apply(builder: Builder, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Value:
    if name not in TORCH_OPS:
        raise CantImplementError(f"an epilogue cannot use `{name}`")
    try:
        return TORCH_OPS[name](builder, *args, **kwargs)
    except TypeError as error:
        raise CantImplementError(f"an epilogue cannot use `{name}` with these arguments") from error
