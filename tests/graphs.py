"""Seeded random epilogues."""

import random

from cutlass_templates.spec.epilogue.ops import OPS

#: Each entry has {} for its arguments. Guards keep the values finite and of modest size.
_FORMS = [
    *("{} + {}", "{} - {}", "{} * {}", "{} / (1 + abs({}))", "min({}, {})", "max({}, {})"),
    *("-{}", "{} * 0.5", "sqrt(abs({}))", "rsqrt(1 + square({}))", "log(2 + abs({}))"),
    *("log2(1 + abs({}))", "log1p(abs({}))", "exp(-abs({}))", "exp2(tanh({}))", "expm1(sin({}))"),
    *("cos({})", "sigmoid({})", "erf({})", "(1 + abs({})) ** sigmoid({})", "clamp({}, -1, 2)"),
    *("gelu({})", "gelu_tanh({})", "silu({})", "relu({})", "softplus({})", "hardswish({})"),
    *("leaky_relu({}, 0.2)", "{} / (exp(-{}) + 1)", "where(whole[m,n] > 0, {}, {})"),
    *("sign(col[n]) * {}", "floor(row[m]) + ceil(col[n]) + {}", "{} + bf16(number) * fp16(row[m])"),
    "round(whole[m,n]) - trunc(row[m]) * {}",
    "{} * ((row[m] < 0.3) & ~(col[n] >= 1) | (whole[m,n] == 1) ^ (col[n] != 0))",
    "{} + (row[m] <= col[n])",
    *("div_rn({}, 2 + abs({}))", "exp2_ftz(-abs({}))"),
]
PRIMITIVES = frozenset(OPS)


def random_epilogue(seed, steps=6):
    """Later steps read any earlier ones, which makes diamonds."""
    rng = random.Random(seed)
    values = ["acc", "col[n]", "row[m]", "whole[m,n]", "number", "0.25"]
    statements, last = [], "acc"
    for step in range(steps):
        form = rng.choice(_FORMS)
        args = [last, *rng.choices(values, k=form.count("{}") - 1)]
        rng.shuffle(args)
        last = f"v{step}"
        statements.append(f"{last} = {form.format(*args)}")
        values.append(last)
    return "; ".join([*statements, last if seed % 3 else f"{last}, v1"])
