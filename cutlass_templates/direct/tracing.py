"""Turns a Python function into an epilogue, by calling it on symbols.

That is done on every call, since a function's closure and globals can change between two.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from cutlass_templates.codegen import torch_ops
from cutlass_templates.errors import InvalidInputError
from cutlass_templates.spec.epilogue.expression import check_input_name, unparse
from cutlass_templates.spec.epilogue.ir import Builder, Kind, Value

_OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "pow", "neg", "abs", *torch_ops.COMPARISONS)},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    "truediv": "div",
    "invert": "bitwise_not",
}


def _kind(value: Any) -> Kind:
    """What a value varies with, by torch's rules of broadcasting."""
    rows, cols = (1, 1, *getattr(value, "shape", ()))[-2:]
    if rows != 1:
        return "m,n" if cols != 1 else "m"
    return "n" if cols != 1 else ""


class _Trace:
    def __init__(self, inputs: Mapping[str, Any], is_wide: bool) -> None:
        self.builder = Builder(is_wide)
        self.inputs = dict(inputs)

    def input(self, name: str) -> Value:
        value = self.builder.input(check_input_name(name), _kind(self.inputs[name]))
        is_bool = getattr(self.inputs[name], "dtype", None) == torch.bool
        return self.builder.to_bool(value) if is_bool else value

    def lower(self, value: Any) -> Any:
        if isinstance(value, _Symbol):
            return value._value
        if isinstance(value, torch.Tensor):  # one that the function closes over
            known = (name for name, each in self.inputs.items() if each is value)
            name = next(known, f"_captured{len(self.inputs)}")
            self.inputs[name] = value
            return self.input(name)
        return value

    def apply(self, name: str, *args: Any, **kwargs: Any) -> "_Symbol":
        lowered = {key: self.lower(value) for key, value in kwargs.items()}
        return _Symbol(self, torch_ops.apply(self.builder, name, [*map(self.lower, args)], lowered))


class _Symbol:
    def __init__(self, trace: _Trace, value: Value) -> None:
        self._trace = trace
        self._value = value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        trace = next(x._trace for x in (*args, *kwargs.values()) if isinstance(x, _Symbol))
        if func is torch.Tensor.where:
            args = (args[1], args[0], *args[2:])
        name = func.__name__.strip("_") if func.__name__.startswith("__") else func.__name__
        return trace.apply(_OPERATORS.get(name, name), *args, **kwargs)

    def where(self, condition: Any, other: Any) -> "_Symbol":
        return self._trace.apply("where", condition, self, other)

    def __getattr__(self, name: str) -> Callable[..., "_Symbol"]:
        if name not in torch_ops.TORCH_OPS:
            raise AttributeError(f"an epilogue cannot use `.{name}`")
        return lambda *args, **kwargs: self._trace.apply(name, self, *args, **kwargs)

    def __bool__(self) -> bool:
        raise InvalidInputError("an epilogue cannot branch on its values; use torch.where")


def _operator(name: str, reflected: bool) -> Callable[..., _Symbol]:
    def method(self: _Symbol, *other: Any) -> _Symbol:
        return self._trace.apply(name, *((*other, self) if reflected else (self, *other)))

    return method


for _python, _torch in _OPERATORS.items():
    setattr(_Symbol, f"__{_python}__", _operator(_torch, reflected=False))
    setattr(_Symbol, f"__r{_python}__", _operator(_torch, reflected=True))


def trace(
    function: Callable[..., Any],
    products: tuple[str, ...],
    inputs: Mapping[str, Any],
    is_wide: bool = False,
) -> tuple[str, dict[str, Any]]:
    """The expression of `function(*products, **inputs)`, and the inputs that it uses."""
    state = _Trace(inputs, is_wide)
    args = [_Symbol(state, state.builder.product(name)) for name in products]
    kwargs = {name: _Symbol(state, state.input(name)) for name in inputs}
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
    results = result if isinstance(result, list | tuple) else [result]
    if not all(isinstance(each, _Symbol) for each in results):
        raise InvalidInputError("the epilogue must return values computed from its arguments")
    graph = state.builder.finish([each._value for each in results])
    return unparse(graph), {each.name: state.inputs[each.name] for each in graph.inputs}
