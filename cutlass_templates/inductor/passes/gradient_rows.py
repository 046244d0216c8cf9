"""Pads the rows of a gradient as it is written, for `loss.unaligned_logits` to read in place."""

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from cutlass_templates import compat
from cutlass_templates.inductor.autotune import subgraph_text
from cutlass_templates.inductor.graph import nodes
from cutlass_templates.inductor.loss.head import ALIGNMENT
from cutlass_templates.spec.launch import round_up

#: In the meta of a graph's inputs, which a copy of the graph keeps.
_WIDTHS = "cutlass_templates_padded_gradients"


def mark(graph: Graph, widths: Collection[int]) -> None:
    """For a whole backward graph, whose results autograd takes with any strides."""
    for node in graph.find_nodes(op="placeholder"):
        node.meta[_WIDTHS] = widths


def pad(graph: Graph) -> None:
    """Each bf16 result of a marked width, if a kernel of Inductor's own writes it."""
    widths = {x for node in graph.find_nodes(op="placeholder") for x in node.meta.get(_WIDTHS, ())}

    def revised(node: Node, strides: Any) -> Any:
        found = node.meta.get("val") if isinstance(node, Node) else None
        if not isinstance(found, torch.Tensor) or found.dim() < 2 or found.dtype != torch.bfloat16:
            return strides
        width, writer = found.shape[-1], nodes.without_views(node).target
        if not (
            isinstance(width, int) and width in widths and subgraph_text.is_neighbour_op(writer)
        ):
            return strides
        return found.new_empty((*found.shape[:-1], round_up(width, ALIGNMENT))).stride()

    if widths:
        compat.update_output_strides(graph, revised)
