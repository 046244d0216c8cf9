"""A call of `ct.gemm` as an operator's arguments: a text, some tensors and some numbers.

Exported programs hold the text, so every later release must read it.
"""

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch

from cutlass_templates.direct.problem_inference import Variant
from cutlass_templates.direct.tracing import Symbol, returned
from cutlass_templates.errors import CantImplementError

FORMAT = 1
# Dynamo cannot trace every union of types.
_WHOLE, _CONTAINERS = (Integral, torch.SymInt), (dict, list, tuple)
_LEAVES = (str, Real, torch.SymInt, torch.Tensor, torch.dtype)
_parsed = lru_cache(maxsize=1024)(ast.literal_eval)


class Description(NamedTuple):
    a: torch.Tensor
    weights: Sequence[torch.Tensor]
    #: An expression, or what `recorded` gives.
    epilogue: Any
    #: The extras are among them.
    inputs: Mapping[str, Any]
    out_dtype: Any
    variant: Variant
    extras: Sequence[str]


def _encoded(value: Any, tensors: list[torch.Tensor], numbers: list[float]) -> Any:
    """Sequences become lists, and a tuple is a tensor, a number or a type."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return "tensor", len(tensors) - 1
    if isinstance(value, bool):
        return value
    if isinstance(value, _WHOLE):
        return operator.index(value)  # it may be symbolic
    if isinstance(value, Real):
        numbers.append(float(value))
        return "number", len(numbers) - 1
    if isinstance(value, torch.dtype):
        return "dtype", str(value).removeprefix("torch.")
    if isinstance(value, dict):
        return {key: _encoded(each, tensors, numbers) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_encoded(each, tensors, numbers) for each in value]
    return value


def can_encode(value: Any) -> bool:
    """Dynamo takes one of NumPy's numbers for an array, which has no encoding."""
    if isinstance(value, _CONTAINERS):
        parts = value.values() if isinstance(value, dict) else value
        return all(can_encode(each) for each in parts)
    return value is None or isinstance(value, _LEAVES)


def encode(*fields: Any) -> tuple[str, list[torch.Tensor], list[float]]:
    """The fields are those of a `Description`. Dynamo traces this."""
    tensors: list[torch.Tensor] = []
    numbers: list[float] = []
    return repr((FORMAT, _encoded(fields, tensors, numbers))), tensors, numbers


def decode(text: str, tensors: Sequence[Any], numbers: Sequence[float]) -> Description:
    def decoded(value: Any) -> Any:
        match value:
            case list():
                return tuple(map(decoded, value))
            case dict():
                return {key: decoded(each) for key, each in value.items()}
            case ("tensor", index):
                return tensors[index]
            case ("number", index):
                return numbers[index]
            case ("dtype", name):
                return getattr(torch, name)
        return value

    version, fields = _parsed(text)
    if version > FORMAT:
        raise CantImplementError("this model was compiled by a later cutlass-templates; upgrade it")
    return Description(*decoded(fields))


class _Steps:
    """Notes what a function does with its symbols. A symbol is noted as {"step": its number}."""

    def __init__(self, arguments: int) -> None:
        self.arguments = arguments
        self.steps: list[Any] = []

    def apply(self, name: str, *args: Any, **kwargs: Any) -> Symbol:
        named = {key: _noted(value) for key, value in kwargs.items()}
        self.steps.append((name, [_noted(each) for each in args], named))
        return Symbol(self, self.arguments + len(self.steps) - 1)


def _noted(value: Any) -> Any:
    return {"step": value._value} if isinstance(value, Symbol) else value


def recorded(function: Callable[..., Any], products: int, names: Sequence[str]) -> Any:
    """An epilogue function as plain data. Dynamo traces this, and guards on the closure."""
    notes = _Steps(products + len(names))
    named = {name: Symbol(notes, products + i) for i, name in enumerate(names)}
    result = function(*[Symbol(notes, i) for i in range(products)], **named)
    return notes.steps, [_noted(each) for each in returned(result)]


def replayed(epilogue: Any) -> Callable[..., Any]:
    """The function that was `recorded`."""

    def function(*products: Symbol, **inputs: Symbol) -> Any:
        values = [*products, *inputs.values()]

        def found(value: Any) -> Any:
            return values[value["step"]] if isinstance(value, dict) else value

        steps, results = epilogue
        for name, args, kwargs in steps:
            named = {key: found(value) for key, value in kwargs.items()}
            values.append(products[0]._trace.apply(name, *map(found, args), **named))
        return [*map(found, results)]

    return function
