"""Turns a Python function into an epilogue, by calling it on symbols.

That is done on every call, since a function's closure and globals can change between two.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch

from cutlass_templates.codegen import torch_ops
from cutlass_templates.errors import InvalidInputError
from cutlass_templates.spec.epilogue.expression import check_input_name, unparse
from cutlass_templates.spec.epilogue.ir import Builder, Value
from cutlass_templates.spec.epilogue.ops import REDUCTIONS

_OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "pow", "neg", "abs", *torch_ops.COMPARISONS)},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    "truediv": "div",
    "invert": "bitwise_not",
}
_REPEAT = "repeat_interleave"


def _kind(value: Any) -> str:
    """What a value varies with, by torch's rules of broadcasting."""
    rows, cols = (1, 1, *getattr(value, "shape", ()))[-2:]
    if rows != 1:
        return "m,n" if cols != 1 else "m"
    return "n" if cols != 1 else ""


class _Trace:
    def __init__(self, inputs: Mapping[str, Any], is_fp64: bool, operands: Sequence[Any]) -> None:
        self.builder = Builder(is_fp64)
        self.inputs = dict(inputs)
        self._operands = operands

    def input(self, name: str, kind: str | None = None) -> Value:
        value = self.builder.input(check_input_name(name), kind or _kind(self.inputs[name]))
        is_bool = getattr(self.inputs[name], "dtype", None) == torch.bool
        return self.builder.to_bool(value) if is_bool else value

    def lower(self, value: Any) -> Any:
        if isinstance(value, Symbol):
            return value._value
        if isinstance(value, torch.Tensor):  # one that the function closes over
            known = (name for name, each in self.inputs.items() if each is value)
            name = next(known, f"_captured{len(self.inputs)}")
            self.inputs[name] = value
            return self.input(name)
        return value

    def _reduce(self, name: str, x: Any, dim: Any = None, keepdim: bool = False) -> Value:
        every = (*self._operands, *self.inputs.values())
        is_flat = all(len(getattr(each, "shape", ())) <= 2 for each in every)
        axes = {-1: "n", -2: "m"} | ({1: "n", 0: "m"} if is_flat else {})
        dims = list(dim) if isinstance(dim, list | tuple) else [dim]
        if keepdim or len(dims) != 1 or dims[0] not in axes:
            raise InvalidInputError(f"{name}() in an epilogue takes dim=-1 or -2, and no keepdim")
        return self.builder.reduce(name, self.lower(x), axes[dims[0]])

    def _repeat_rows(self, x: Any, repeats: Any, dim: Any = None) -> Value:
        """`repeat_interleave` of an input gives it one row for each run of rows."""
        tensor = self.inputs.get(name := getattr(x, "_input_name", ""))
        rank = len(getattr(tensor, "shape", ()))
        if rank < 2 or dim not in (-2, rank - 2) or type(repeats) is not int or repeats < 1:
            raise InvalidInputError(
                "repeat_interleave() in an epilogue takes an input as it is given, "
                "a whole number above 0, and dim=-2"
            )
        if "m" not in (kind := _kind(tensor)):
            return self.input(name)  # its one row is broadcast
        name = f"{name[:48]}_by_{repeats}"
        while self.inputs.setdefault(name, tensor) is not tensor:
            name += "_"
        return self.input(name, kind.replace("m", f"m//{repeats}"))

    def apply(self, name: str, *args: Any, **kwargs: Any) -> "Symbol":
        if name in REDUCTIONS:
            return Symbol(self, self._reduce(name, *args, **kwargs))
        if name == _REPEAT:
            return Symbol(self, self._repeat_rows(*args, **kwargs))
        lowered = {key: self.lower(value) for key, value in kwargs.items()}
        return Symbol(self, torch_ops.apply(self.builder, name, [*map(self.lower, args)], lowered))


class Tracer(Protocol):
    def apply(self, name: str, *args: Any, **kwargs: Any) -> "Symbol": ...


class Symbol:
    def __init__(self, trace: Tracer, value: Any, input_name: str = "") -> None:
        self._trace = trace
        self._input_name = input_name
        self._value = value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        trace = next(x._trace for x in (*args, *kwargs.values()) if isinstance(x, Symbol))
        if func is torch.Tensor.where:
            args = (args[1], args[0], *args[2:])
        name = str(func.__name__)  # only so does Dynamo know it for a constant
        if name.startswith("__r") and name[3:-2] in (*_OPERATORS, "div"):  # as Dynamo may call it
            name, args = name[3:-2], args[::-1]
        name = name.strip("_") if name.startswith("__") else name
        return trace.apply(_OPERATORS.get(name, name), *args, **kwargs)

    def where(self, condition: Any, other: Any) -> "Symbol":
        return self._trace.apply("where", condition, self, other)

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        if name not in torch_ops.TORCH_OPS and name not in (*REDUCTIONS, _REPEAT):
            raise AttributeError(f"an epilogue cannot use `.{name}`")
        return lambda *args, **kwargs: self._trace.apply(name, self, *args, **kwargs)

    def __bool__(self) -> bool:
        raise InvalidInputError("an epilogue cannot branch on its values; use torch.where")


def _operator(name: str, reflected: bool) -> Callable[..., Symbol]:
    def method(self: Symbol, *other: Any) -> Symbol:
        return self._trace.apply(name, *((*other, self) if reflected else (self, *other)))

    return method


for _python, _torch in _OPERATORS.items():
    setattr(Symbol, f"__{_python}__", _operator(_torch, reflected=False))
    setattr(Symbol, f"__r{_python}__", _operator(_torch, reflected=True))


def returned(result: Any) -> Sequence[Symbol]:
    """The symbols that an epilogue function gave."""
    results = result if isinstance(result, list | tuple) else [result]
    if not all(isinstance(each, Symbol) for each in results):
        raise InvalidInputError("the epilogue must return values computed from its arguments")
    return results


def trace(
    function: Callable[..., Any],
    products: tuple[str, ...],
    inputs: Mapping[str, Any],
    is_fp64: bool = False,
    operands: Sequence[Any] = (),
) -> tuple[str, dict[str, Any]]:
    """The expression of `function(*products, **inputs)`, and the inputs that it uses."""
    state = _Trace(inputs, is_fp64, operands)
    args = [Symbol(state, state.builder.product(name)) for name in products]
    kwargs = {name: Symbol(state, state.input(name), name) for name in inputs}
    try:
        result = function(*args, **kwargs)
    except (TypeError, AttributeError) as error:
        wanted = inspect.Signature(
            [
                inspect.Parameter(x, inspect.Parameter.POSITIONAL_OR_KEYWORD)
                for x in (*products, *inputs)
            ]
        )
        raise InvalidInputError(f"the epilogue failed when called as f{wanted}: {error}") from error
    graph = state.builder.finish([each._value for each in returned(result)])
    return unparse(graph), {each.name: state.inputs[each.name] for each in graph.inputs}
