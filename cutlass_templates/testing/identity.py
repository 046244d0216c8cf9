"""Arguments and functions as JSON values that are the same in every process."""

import enum
import functools
import hashlib
import inspect
import numbers
from collections.abc import Mapping
from typing import Any

import torch

from cutlass_templates.interop.memory import is_cute_tensor
from cutlass_templates.runtime import driver

_MAX_DEPTH = 5


def _name(value: Any) -> str:
    return str(getattr(value, "__qualname__", type(value).__qualname__))


@functools.lru_cache(maxsize=256)
def _code(function: Any) -> list[Any]:
    """Its whole file is hashed, since the kernels that it launches are likely there too."""
    try:
        text = "".join(inspect.findsource(function)[0])
    except OSError:  # typed at the prompt
        code = function.__code__
        constants = [each for each in code.co_consts if not inspect.iscode(each)]
        text = repr((code.co_code, code.co_names, constants))
    place = function.__code__.co_firstlineno
    return [_name(function), place, hashlib.sha256(text.encode()).hexdigest()]


def _function(function: Any, depth: int) -> list[Any]:
    """A list or a dict that it captures is taken for state, and not for a part of what it is."""
    captured = []
    for cell in function.__closure__ or ():
        try:
            value = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
        if not isinstance(value, list | dict | set):
            captured.append(value)
    return [*_code(function), describe([*captured, *(function.__defaults__ or ())], depth)]


def describe(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """A tensor counts by its type and layout, and an object by its class and public attributes."""
    inner = functools.partial(describe, depth=depth - 1)
    if isinstance(value, enum.Enum | torch.dtype | torch.device):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, torch.Tensor):
        return [str(value.dtype), list(value.shape), list(value.stride())]
    if is_cute_tensor(value):
        return [_name(value.element_type), list(value.shape), list(value.stride)]
    if isinstance(value, numbers.Number):
        return str(value)
    if not isinstance(value, type) and hasattr(value, "strides") and hasattr(value, "dtype"):
        return [str(value.dtype), list(value.shape), list(value.strides)]
    if driver.stream_handle(value) is not None:
        return "stream"
    if isinstance(value, type) or inspect.ismodule(value) or not depth:
        return getattr(value, "__name__", _name(value))
    if isinstance(value, Mapping):
        return {str(key): inner(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [inner(item) for item in value]
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if inspect.ismethod(value):
        return [inner(value.__func__), inner(value.__self__)]
    if inspect.isfunction(function := inspect.unwrap(value)):
        return _function(function, depth - 1)
    public = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
    return [_name(value), inner(public)]
