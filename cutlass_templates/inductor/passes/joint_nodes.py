"""Adds nodes to a graph that may still hold both the forward and the backward pass."""

from typing import Any

import torch
from torch.fx import Node

from cutlass_templates.inductor.graph import nodes, routing
from cutlass_templates.inductor.graph.nodes import aten

#: They tell the partitioner which pass a node is of, and whether to compute it again.
_TAGS = ("partitioner_tag", "recompute", "ac_graph_id", "seq_nr", "original_aten")


def add_before(like: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    source = like if nodes.value(like) is not None else like.all_input_nodes[0]
    with like.graph.inserting_before(like):
        node = nodes.add_node(like.graph, source, target, *args, **kwargs)
    node.meta |= {key: like.meta[key] for key in _TAGS if key in like.meta}
    return node


def length(like: Node, vector: Node) -> int | Node:
    size = nodes.value(vector).shape[0]
    return size if isinstance(size, int) else add_before(like, aten.sym_size.int, vector, 0)


def inverse(like: Node, order: Node) -> Node:
    made = (x for x in order.users if x.target is aten.index_put.default and x < like)
    if known := routing.inverted(order) or next((x for x in made if routing.inverted(x)), None):
        return known
    size = length(like, order)
    kind = {"dtype": torch.int64, "device": nodes.value(order).device}
    places = add_before(
        like, torch.ops.prims.iota.default, size, start=0, step=1, requires_grad=False, **kind
    )
    empty = add_before(like, aten.empty.memory_format, [size], **kind)
    return add_before(like, aten.index_put.default, empty, [order], places)
