"""Calls a `@cute.jit` function through binaries that are compiled once."""

import inspect
import threading
from collections.abc import Callable, Container, Hashable
from typing import Any

import torch

from cutlass_templates.runtime import driver
from cutlass_templates.testing.identity import describe

#: The DSL's compiler is not thread-safe.
_compiling = threading.RLock()


def is_jit(function: Any) -> bool:
    return hasattr(function, "set_name_prefix") and hasattr(function, "__wrapped__")


def _constant_key(value: Any) -> object:
    if type(value) in (bool, int, float, str):
        return repr(value)
    if isinstance(value, list | tuple):
        return type(value), *map(_constant_key, value)
    return value if isinstance(value, Hashable) else id(value), repr(describe(value))


def _runtime_key(value: Any) -> object:
    """All that a binary may assume of a value that it is given at each call."""
    if (key := getattr(value, "__cache_key__", None)) is not None:
        return key
    if isinstance(value, torch.Tensor):
        unit = [
            (min(n, 2), min(step, 2)) for n, step in zip(value.shape, value.stride(), strict=True)
        ]
        return value.dtype, value.device, *unit
    if type(value) is int:
        return int, -(2**31) <= value < 2**31
    if isinstance(value, list | tuple):
        return type(value), *map(_runtime_key, value)
    is_dsl_number = hasattr(value, "ir_value") and hasattr(value, "width")
    if isinstance(value, type) or not (
        isinstance(value, bool | float) or is_dsl_number or driver.stream_handle(value) is not None
    ):
        return _constant_key(value)
    return type(value)


def _runtime_signature(binary: Any, whole: inspect.Signature) -> inspect.Signature:
    """That of the function, without its `Constexpr` parameters."""
    if hasattr(binary, "execution_args"):
        signature: inspect.Signature = binary.execution_args.signature
        return signature
    spec = binary.args_spec.args_spec  # before DSL 4.5
    return inspect.Signature([whole.parameters[name] for name in (*spec.args, *spec.kwonlyargs)])


class Compiled:
    """Called directly, the function would be traced again each time, which takes milliseconds."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._signature = inspect.signature(function)
        #: The parameters that are not `Constexpr`, as the first binary tells.
        self._runtime_names: Container[str] = ()
        #: Beside each binary are its constants, since a key may hold no more than their ids.
        self._binaries: dict[object, tuple[Any, list[Any]]] = {}

    def bind(self, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
        """The call, compiled and ready to make."""
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        values = bound.arguments
        if (found := self._binaries.get(self._key(values))) is None:
            from cutlass import cute

            with _compiling:
                binary = cute.compile(self._function, *args, **kwargs)
            self._runtime_names = _runtime_signature(binary, self._signature).parameters
            constants = [v for name, v in values.items() if name not in self._runtime_names]
            found = self._binaries[self._key(values)] = binary, constants
        binary = found[0]
        kept = {name: value for name, value in values.items() if name in self._runtime_names}
        call = inspect.BoundArguments(_runtime_signature(binary, self._signature), kept)  # type: ignore[arg-type]
        args, kwargs = call.args, call.kwargs
        return lambda: binary(*args, **kwargs)

    def _key(self, values: dict[str, Any]) -> object:
        return tuple(
            (_runtime_key if name in self._runtime_names else _constant_key)(value)
            for name, value in values.items()
        )
