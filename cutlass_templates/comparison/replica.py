"""Copies a model and its arguments, but not their tensors, so that running it changes no object."""

import copy
import types
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from cutlass_templates.errors import InvalidInputError


class _SharingTensors(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return args[0] if func is torch.Tensor.__deepcopy__ else func(*args, **kwargs or {})


def _captured(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    named = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    return named | {name: cell.cell_contents for name, cell in cells}


def modules_of(model: Any) -> list[torch.nn.Module]:
    """The model itself, the owner of a method, or those that a function is given or names."""
    if isinstance(model, partial):
        return [x for each in (model.func, *model.args) for x in modules_of(each)]
    is_function = isinstance(model, types.FunctionType)
    found = _captured(model).values() if is_function else [getattr(model, "__self__", model)]
    return [each for each in found if isinstance(each, torch.nn.Module)]


def _copy_function(function: types.FunctionType, memo: dict[int, Any]) -> types.FunctionType:
    """`deepcopy` would give the same function, with the same modules."""
    modules = {
        name: copy.deepcopy(value, memo)
        for name, value in _captured(function).items()
        if isinstance(value, torch.nn.Module)
    }
    names = function.__code__.co_freevars
    cells = tuple(
        types.CellType(modules.pop(name)) if name in modules else cell
        for name, cell in zip(names, function.__closure__ or (), strict=True)
    )
    scope = function.__globals__ | modules if modules else function.__globals__
    result = types.FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def replicate(model: Any, arguments: Any) -> tuple[Any, Any]:
    memo: dict[int, Any] = {id(x): x for module in modules_of(model) for x in module.parameters()}
    copier: Any = _copy_function if isinstance(model, types.FunctionType) else copy.deepcopy
    try:
        with _SharingTensors():
            return copier(model, memo), copy.deepcopy(arguments, memo)
    except TypeError as error:
        raise InvalidInputError(
            f"compare runs copies of the model and its arguments, and cannot make them: {error}"
        ) from error
