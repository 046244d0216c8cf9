"""Finds the first of several nodes that compute the same, as each layer's view of a table does."""

from torch.fx import Node
from torch.fx.node import map_arg

from cutlass_templates.inductor.graph import effects

_MAX_DEPTH = 8


def earliest(node: Node, depth: int = _MAX_DEPTH) -> Node:
    """It may be the node itself. Values are never written in a post-grad graph, so any will do."""
    if not depth or effects.has_effect(node) or not node.all_input_nodes:
        return node
    firsts = {each: earliest(each, depth - 1) for each in node.all_input_nodes}
    wanted = (node.target, *map_arg((node.args, node.kwargs), firsts.__getitem__))
    equal = (
        other
        for other in firsts[node.all_input_nodes[0]].users
        if (other.target, other.args, other.kwargs) == wanted
        and effects.placement(other) == effects.placement(node)
    )
    return min([node, *equal])
