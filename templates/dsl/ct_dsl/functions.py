"""The scalar functions that printed epilogues call. Their errors are those of ct/math.cuh."""

import math
from collections.abc import Callable

import cutlass
from cutlass import Boolean, Float32, cute

from . import formats
from .ptx import pure


def _instruction(name: str) -> Callable[..., Float32]:
    def apply(*args: Float32) -> Float32:
        operands = ", ".join(f"${i}" for i in range(len(args) + 1))
        return pure(Float32, f"{name} {operands};", *args)

    return apply


def _library(name: str) -> Callable[..., Float32]:
    return lambda *args: Float32(getattr(cute.math, name)(*args))


def _comparison(name: str) -> Callable[[Float32, Float32], Boolean]:
    return lambda x, y: pure(Boolean, f"setp.{name}.f32 $0, $1, $2;", x, y)


def const(value: float | str) -> Float32:
    """A value of the IR from the start, so that Python's own arithmetic never folds it."""
    return Float32(Float32(float(value)).ir_value())


# Hardware approximations, each within 2 ulp. The first two flush denormals.
exp2_ftz = _instruction("ex2.approx.ftz.f32")
_rcp_ftz = _instruction("rcp.approx.ftz.f32")
exp2 = _instruction("ex2.approx.f32")
div = _instruction("div.full.f32")
rsqrt = _instruction("rsqrt.approx.f32")
fast_tanh = _instruction("tanh.approx.f32")

div_rn = _instruction("div.rn.f32")
sqrt = _instruction("sqrt.rn.f32")

# As in torch, a NaN on either side wins.
min = _instruction("min.NaN.f32")
max = _instruction("max.NaN.f32")

_fma = _instruction("fma.rn.f32")
abs = _instruction("abs.f32")
neg = _instruction("neg.f32")
floor, ceil, round, trunc = (_instruction(f"cvt.r{mode}i.f32.f32") for mode in "mpnz")
lt, le, gt, ge, eq, ne = map(_comparison, ("lt", "le", "gt", "ge", "eq", "neu"))
pow, expm1, log, log2, log1p = map(_library, ("pow", "expm1", "log", "log2", "log1p"))
exp, sin, cos, tanh, erf, erfc = map(_library, ("exp", "sin", "cos", "tanh", "erf", "erfc"))


def where(condition: Boolean, yes: Float32, no: Float32) -> Float32:
    return Float32(cutlass.select_(condition, yes, no))


def fp32(condition: Boolean) -> Float32:
    return where(condition, const(1), const(0))


def logical_not(condition: Boolean) -> Boolean:
    return pure(Boolean, "not.pred $0, $1;", condition)


def bf16(x: Float32) -> Float32:
    return formats.decode("fp32", formats.pack("bf16", const(0), x))


def fp16(x: Float32) -> Float32:
    return formats.decode("fp16", formats.encode("fp16", x))


def sign(x: Float32) -> Float32:
    return fp32(gt(x, const(0))) - fp32(lt(x, const(0)))


def sigmoid(x: Float32) -> Float32:
    return div(const(1), exp(neg(x)) + 1.0)


def logistic2(x: Float32) -> Float32:
    """1 / (1 + 2^x)."""
    return _rcp_ftz(exp2_ftz(x - 2.0) + 0.25) * 0.25


#: From the fifth power to the first, a minimax fit of log2(erfc(t)).
_ERFC = (-2.40811822e-3, 2.70422846e-2, -1.44566074e-1, -9.21065569e-1, -1.62740088)


def half_one_plus_erf(x: Float32, c: Float32) -> Float32:
    """(1 + erf(c x)) / 2 for a constant c > 0, for outputs of 16 bits."""
    t, terms = abs(x), []
    for power, coefficient in zip(range(len(_ERFC), 0, -1), _ERFC, strict=True):
        terms.append(math.prod([c] * power, start=const(coefficient)))
    total = terms[0]
    for term in (*terms[1:], const(-1)):
        total = _fma(total, t, term)
    tail = exp2_ftz(total)
    return where(lt(x, const(0)), tail, 1.0 - tail)
