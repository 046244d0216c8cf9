"""Reads and changes a node's arguments through its operator's schema."""

from collections.abc import Mapping
from typing import Any

from torch.fx import Node
from torch.fx.operator_schemas import normalize_function


def arguments(node: Node) -> dict[str, Any]:
    """By name, with the defaults filled in."""
    target: Any = node.target
    found = normalize_function(target, node.args, node.kwargs, normalize_to_only_use_kwargs=True)
    assert found, f"{node} does not fit its operator's schema"
    return found.kwargs


def with_arguments(node: Node, changes: Mapping[str, Any]) -> tuple[Any, Any]:
    """The node's args and kwargs, with these in place of its own."""
    positional = dict(zip(arguments(node), node.args, strict=False))
    args = tuple(changes.get(name, given) for name, given in positional.items())
    return args, {**node.kwargs, **{k: x for k, x in changes.items() if k not in positional}}
