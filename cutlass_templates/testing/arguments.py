"""A call's arguments, and the tensors and streams among them."""

from collections.abc import Callable
from typing import Any

import torch

from cutlass_templates.compat import pytree
from cutlass_templates.errors import InvalidInputError
from cutlass_templates.interop.memory import is_cute_tensor, is_gpu_array
from cutlass_templates.runtime import driver


class JitArguments:
    """The arguments of one call."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args = args
        self.kwargs = kwargs

    def __repr__(self) -> str:
        words = [*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.kwargs.items())]
        return f"JitArguments({', '.join(words)})"


def require_arguments(name: str, value: object) -> JitArguments:
    if not isinstance(value, JitArguments):
        raise InvalidInputError(f"{name} must be a JitArguments, not {type(value).__name__}")
    return value


def require_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise InvalidInputError(f"{name} must be a whole number from {least}, not {value!r}")


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or is_cute_tensor(value) or is_gpu_array(value)


def tensors_in(arguments: JitArguments) -> list[Any]:
    """Those inside lists, tuples and dicts too."""
    return list(filter(is_tensor, pytree.tree_leaves((arguments.args, arguments.kwargs))))


def with_tensors(arguments: JitArguments, change: Callable[[Any], Any]) -> JitArguments:
    args, kwargs = pytree.tree_map_only(is_tensor, change, (arguments.args, arguments.kwargs))
    return JitArguments(*args, **kwargs)


def streams_in(arguments: JitArguments) -> list[int]:
    handles = map(driver.stream_handle, (*arguments.args, *arguments.kwargs.values()))
    return [handle for handle in handles if handle is not None]
