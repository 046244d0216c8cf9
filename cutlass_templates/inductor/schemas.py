"""Reads a node's arguments through its operator's schema."""

from typing import Any

from torch.fx import Node


def arguments(node: Node) -> dict[str, Any]:
    """By name, with the defaults filled in."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    given = dict(zip((each.name for each in schema), node.args, strict=False)) | node.kwargs
    return {each.name: given.get(each.name, each.default_value) for each in schema}
