"""Lets layers whose attention biases are equal read one tensor, where each would write its own.

A training graph needs none of this, since torch merges its equal nodes.
"""

import math
from functools import cache

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from cutlass_templates import compat
from cutlass_templates.inductor.autotune import subgraph_text
from cutlass_templates.inductor.graph import effects, masks, nodes, rounding, shapes
from cutlass_templates.inductor.graph.schemas import arguments, with_arguments

#: Enough for what each layer does to the model's mask: a slice, a `where`, a cast and padding.
_MAX_DEPTH = 12


def _is_pure(node: Node) -> bool:
    is_constant = node.target is nodes.aten.scalar_tensor.default
    is_known = is_constant or subgraph_text.is_neighbour_op(node.target)
    return is_known and not effects.has_effect(node)


def _is_small(node: Node, bias: Node) -> bool:
    """A shared bias stays in memory between the layers, so it may be no larger than Q, K and V."""
    given = arguments(node)
    tensors = [nodes.value(given[x]) for x in ("query", "key", "value")]
    tensors.append(nodes.value(nodes.without_views(bias)))
    if not all(map(subgraph_text.is_known, tensors)):
        return False
    *operands, stored = (math.prod(shapes.hints(x.shape)) for x in tensors)
    return stored <= sum(operands)


def share(graph: Graph) -> None:
    if compat.is_training(graph):
        return
    numbers: dict[object, int] = {}

    @cache
    def number(node: Node, depth: int) -> str:
        """The same for nodes that compute the same. As text, 0.0 is not -0.0, nor 1 True."""
        if isinstance(value := node.meta.get("val"), torch.SymInt):
            return f"size {value}"
        key: object = node
        if depth and _is_pure(node):
            operands = map_arg((node.args, node.kwargs), lambda each: number(each, depth - 1))
            key = (node.target, repr(operands), effects.placement(node))
        return f"node {numbers.setdefault(key, len(numbers))}"

    firsts: dict[str, Node] = {}
    for node in list(graph.nodes):
        if (bias := masks.bias_of(node)) is None or not _is_small(node, bias):
            continue
        if (first := firsts.setdefault(number(bias, _MAX_DEPTH), bias)) is not bias:
            node.args, node.kwargs = with_arguments(node, {masks.BIAS: first})
            nodes.erase_from([bias], nodes.is_pure_tensor)
            if _is_pure(stored := nodes.without_views(first)):
                stored.meta[rounding.STORE_AT_ONCE] = True
