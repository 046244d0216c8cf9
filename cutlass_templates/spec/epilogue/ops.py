"""The epilogue's operations. All that is known about one is in its `OpDef`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

#: Relative errors, as shares of the checker's slack. In fp32 they come to 2 ulp and 32 ulp.
_ARITHMETIC_ERROR, _FUNCTION_ERROR = 2.0**-8, 2.0**-4


@dataclass(frozen=True)
class OpDef:
    """A form has `{}` for each argument. One that is left empty is a call of `name`."""

    name: str
    #: One letter for each argument, and one for the result: f for float, b for bool.
    arguments: str = "f"
    result: str = "f"
    #: Its operator in the expression language.
    symbol: str = ""
    #: In C++ on floats (the `ct::` functions are in ct/math.cuh), and about how many instructions.
    cpp: str = ""
    instructions: int = 1
    #: In C++ on doubles.
    fp64: str = ""
    #: In the CuTe DSL, whose functions are in ct_dsl/functions.py.
    dsl: str = ""
    #: On torch tensors, for the reference and the baseline. The default is the method `name`.
    torch: Callable[..., Any] | None = None
    #: What the checker allows it. 0 if it is exact.
    error: float = 0.0
    #: The torch function that it stands for, where that is not `name`. None if torch has none, or
    #: if the arguments differ: codegen/torch_ops.py translates those.
    torch_name: str | None = ""
    #: What it does to an error in an argument. "selects" gives one of its float arguments, but for
    #: the sign, so a rounding may come before or after. "linear" passes the error on with no
    #: growth, if a product's factors are moderate. "unbounded" makes huge values of moderate ones.
    growth: Literal["", "selects", "linear", "unbounded"] = ""
    #: Whether it may give a number for a NaN, as all that give a bool do.
    hides_nan: bool = False

    def call(self, prefix: str = "") -> str:
        return f"{prefix}{self.name}({', '.join(['{}'] * len(self.arguments))})"

    def apply(self, first: Any, *rest: Any) -> Any:
        """The operation on torch tensors."""
        return self.torch(first, *rest) if self.torch else getattr(first, self.name)(*rest)


def _function(name: str, cpp: str, instructions: int, arguments: str = "f", **rest: Any) -> OpDef:
    rest = {"error": _FUNCTION_ERROR, **rest}
    return OpDef(name, arguments, cpp=cpp, instructions=instructions, **rest)


def _plain(name: str, arguments: str, result: str, form: str, **rest: Any) -> OpDef:
    """One that C++ writes the same way for floats and for doubles."""
    return OpDef(name, arguments, result, cpp=form, fp64=form, **rest)


def _arithmetic(name: str, symbol: str, **rest: Any) -> OpDef:
    form = f"{{}} {symbol} {{}}"
    op = _plain(name, "ff", "f", form, symbol=symbol, dsl=form, **rest)
    return replace(op, error=_ARITHMETIC_ERROR, growth="linear")


def _comparison(name: str, symbol: str) -> OpDef:
    return _plain(name, "ff", "b", f"{{}} {symbol} {{}}", symbol=symbol)


def _logical(name: str, symbol: str, cpp: str) -> OpDef:
    return _plain(name, "bb", "b", f"{{}} {cpp} {{}}", symbol=symbol, dsl=f"{{}} {symbol} {{}}")


def _extremum(name: str, torch_name: str) -> OpDef:
    cpp, fp64 = (f"{space}::{name}({{}}, {{}})" for space in ("ct", "ct::fp64"))
    op = OpDef(name, "ff", cpp=cpp, fp64=fp64, torch_name=torch_name, growth="selects")
    return replace(op, torch=lambda x, y: getattr(x, torch_name)(y))


def _rounding(name: str, instructions: int, torch: Callable[[Any], Any]) -> OpDef:
    cpp, fp64 = (f"ct::round_to_{name}({x})" for x in ("{}", "float({})"))
    op = OpDef(name, cpp=cpp, instructions=instructions, fp64=fp64, torch_name=None)
    return replace(op, torch=lambda x: torch(x).to(x.dtype), growth="linear")


def _table(*ops: OpDef) -> dict[str, OpDef]:
    return {op.name: op for op in ops}


#: The pointwise primitives of the language. functions.py writes the other functions with these.
OPS = _table(
    _arithmetic("add", "+", torch_name=None),
    _arithmetic("sub", "-", torch_name=None),
    _arithmetic("mul", "*"),
    _function(
        "div", "ct::div({}, {})", 6, "ff", symbol="/", fp64="{} / {}", torch_name=None,
        growth="unbounded",
    ),
    _plain(
        "div_rn", "ff", "f", "{} / {}", instructions=12, torch=lambda x, y: x / y,
        error=_ARITHMETIC_ERROR, torch_name=None, growth="unbounded",
    ),
    _function("pow", "powf({}, {})", 70, "ff", symbol="**", growth="unbounded", hides_nan=True),
    _extremum("min", "minimum"),
    _extremum("max", "maximum"),
    _plain("neg", "f", "f", "-{}", instructions=0, growth="selects"),
    OpDef("abs", cpp="fabsf({})", instructions=0, fp64="fabs({})", growth="selects"),
    OpDef("sign", cpp="ct::sign({})", instructions=3, fp64="ct::fp64::sign({})", hides_nan=True),
    OpDef("floor", cpp="floorf({})"),
    OpDef("ceil", cpp="ceilf({})"),
    OpDef("round", cpp="rintf({})", fp64="rint({})"),
    OpDef("trunc", cpp="truncf({})"),
    _function("sqrt", "ct::sqrt({})", 8),
    _function("rsqrt", "ct::rsqrt({})", 4, fp64="1.0 / sqrt({})", growth="unbounded"),
    _function("exp", "ct::exp({})", 8, growth="unbounded"),
    _function("exp2", "exp2f({})", 4, growth="unbounded"),
    _function(
        "exp2_ftz", "ct::exp2_ftz({})", 1, fp64="exp2({})", torch=lambda x: x.exp2(),
        torch_name=None, growth="unbounded",
    ),
    _function("expm1", "expm1f({})", 25, growth="unbounded"),
    _function("log", "logf({})", 25),
    _function("log2", "log2f({})", 25),
    _function("log1p", "log1pf({})", 30),
    _function("sin", "sinf({})", 100),
    _function("cos", "cosf({})", 100),
    _function("tanh", "tanhf({})", 16),
    _function("sigmoid", "ct::sigmoid({})", 15, fp64="1.0 / (1.0 + exp(-{}))"),
    _function("erf", "erff({})", 22),
    _rounding("bf16", 1, lambda x: x.bfloat16()),
    _rounding("fp16", 2, lambda x: x.half()),
    OpDef(
        "fp32", "b", cpp="{} ? 1.0f : 0.0f", fp64="float({})", torch=lambda x: x.float(),
        torch_name=None, hides_nan=True,
    ),
    _comparison("lt", "<"),
    _comparison("le", "<="),
    _comparison("gt", ">"),
    _comparison("ge", ">="),
    _comparison("eq", "=="),
    _comparison("ne", "!="),
    _logical("logical_and", "&", "&&"),
    _logical("logical_or", "|", "||"),
    _logical("logical_xor", "^", "!="),
    _plain("logical_not", "b", "b", "!{}", instructions=0),
    _plain(
        "where", "bff", "f", "{} ? {} : {}", torch=lambda test, x, y: x.where(test, y),
        growth="selects",
    ),
)  # fmt: skip

_AFFINE, _ODD_CUBIC = "{1} * {0} + {1}", "{0} * ({0} * {0} * {1} + {2})"
#: These too can be printed, but no epilogue names them: simplify.py puts them in.
KERNEL_OPS = OPS | _table(
    OpDef("erfc", cpp="erfcf({})", instructions=50),
    OpDef("fast_tanh", cpp="ct::fast_tanh({})"),
    OpDef("logistic2", cpp="ct::logistic2({})", instructions=4),
    OpDef("half_one_plus_erf", "ff", cpp="ct::half_one_plus_erf({}, {})", instructions=8),
    OpDef("scaled_one_plus", "ff", cpp=_AFFINE, dsl=_AFFINE),
    OpDef("odd_cubic", "fff", cpp=_ODD_CUBIC, instructions=3, dsl=_ODD_CUBIC),
)

SELECTIONS = tuple(name for name, op in OPS.items() if op.growth == "selects")


@dataclass(frozen=True)
class ReductionDef:
    """Its name is also that of torch's method."""

    name: str
    #: The struct in ct/reductions.cuh that combines two values.
    cpp: str
    #: The primitive that does the same.
    step: str
    #: Combining a value with this gives that value.
    identity: float
    #: Whether torch takes it over no values, and gives the identity.
    allows_empty: bool


REDUCTIONS = {
    each.name: each
    for each in (
        ReductionDef("sum", "ct::Add", "add", 0.0, allows_empty=True),
        ReductionDef("amax", "ct::Max", "max", -math.inf, allows_empty=False),
    )
}
