"""Reads a node's arguments through its operator's schema."""

from typing import Any

from torch.fx import Node
from torch.fx.operator_schemas import normalize_function


def arguments(node: Node) -> dict[str, Any]:
    """By name, with the defaults filled in."""
    target: Any = node.target
    found = normalize_function(target, node.args, node.kwargs, normalize_to_only_use_kwargs=True)
    assert found, f"{node} does not fit its operator's schema"
    return found.kwargs
