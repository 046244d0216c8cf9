"""The functions of the epilogue language that are written in terms of its primitives."""

import inspect
import math
from collections.abc import Callable

from cutlass_templates.errors import InvalidInputError
from cutlass_templates.spec.epilogue.ir import Builder, Operand, Value
from cutlass_templates.spec.epilogue.ops import OPS

MAX_UNROLLED_POWER = 8


def _gelu(b: Builder, x: Operand) -> Value:
    erf = b.op("erf", b.op("mul", x, math.sqrt(0.5)))
    return b.op("mul", b.op("mul", x, 0.5), b.op("add", erf, 1.0))


def _gelu_tanh(b: Builder, x: Operand) -> Value:
    scale = math.sqrt(2 / math.pi)
    slope = b.op("add", b.op("mul", b.op("mul", x, x), 0.044715 * scale), scale)
    tanh = b.op("tanh", b.op("mul", x, slope))
    return b.op("mul", b.op("mul", x, 0.5), b.op("add", tanh, 1.0))


def _clamp(b: Builder, x: Operand, low: Operand, high: Operand) -> Value:
    return b.op("min", b.op("max", x, low), high)


def _hardsigmoid(b: Builder, x: Operand) -> Value:
    return b.op("mul", _clamp(b, b.op("add", x, 3.0), 0.0, 6.0), 1 / 6)


def _leaky_relu(b: Builder, x: Operand, slope: Operand = 0.01) -> Value:
    return b.op("where", b.op("gt", x, 0.0), x, b.op("mul", x, slope))


def _softplus(b: Builder, x: Operand) -> Value:
    return b.op("where", b.op("gt", x, 20.0), x, b.op("log1p", b.op("exp", x)))


def _pow(b: Builder, x: Operand, exponent: Operand) -> Value:
    """Small whole powers become products, and the roots their own instructions, as in torch."""
    if isinstance(exponent, Value):
        return b.op("pow", x, exponent)
    if abs(exponent) == 0.5:
        return b.op("sqrt" if exponent > 0 else "rsqrt", x)
    if not 1 <= abs(exponent) <= MAX_UNROLLED_POWER or exponent % 1:
        return b.op("pow", x, exponent)
    result = b.to_float(x)
    for _ in range(int(abs(exponent)) - 1):
        result = b.op("mul", result, x)
    return result if exponent > 0 else b.op("div", 1.0, result)


COMPOSITES: dict[str, Callable[..., Value]] = {
    "clamp": _clamp,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda b, x: b.op("mul", x, _hardsigmoid(b, x)),
    "leaky_relu": _leaky_relu,
    "pow": _pow,
    "relu": lambda b, x: b.op("max", x, 0.0),
    "silu": lambda b, x: b.op("mul", x, b.op("sigmoid", x)),
    "softplus": _softplus,
    "square": lambda b, x: b.op("mul", x, x),
}

FUNCTIONS = frozenset(OPS) | frozenset(COMPOSITES)


def call(builder: Builder, name: str, *args: Operand) -> Value:
    """Applies the function of that name, which must be in FUNCTIONS."""
    if (function := COMPOSITES.get(name)) is None:
        return builder.op(name, *args)
    try:
        inspect.signature(function).bind(builder, *args)
    except TypeError as error:
        raise InvalidInputError(f"{name}() does not take {len(args)} argument(s)") from error
    return function(builder, *args)
