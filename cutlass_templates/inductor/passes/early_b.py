"""Lets a call load its weights before the kernel ahead of it has finished, where that is safe.

A parameter that the graph does not write was last written before the graph began. Inductor's own
kernels start only when all earlier ones are done. So behind one, no such writer is still running.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from cutlass_templates.inductor.graph import effects, nodes, shapes
from cutlass_templates.inductor.lowering import call_spec, dispatch

_IS_PARAMETER = "cutlass_templates_is_parameter"


def mark_parameters(graph: Graph, positions: Iterable[int]) -> None:
    """Inductor's static inputs: the parameters and buffers of an inference graph."""
    placeholders = graph.find_nodes(op="placeholder")
    for position in positions:
        placeholders[position].meta[_IS_PARAMETER] = True


def is_unwritten(node: Node) -> bool:
    """A reshape may be a copy, which Inductor would make just before the call."""
    while nodes.is_view(node) and not nodes.is_reshape(node):
        node = node.all_input_nodes[0]
    readers = (user for view in nodes.reached([node], nodes.is_view) for user in view.users)
    is_parameter = _IS_PARAMETER in node.meta or node.op == "get_attr"  # as in an exported graph
    return is_parameter and not any(map(effects.has_effect, readers))


def _is_stored_as_read(node: Node) -> bool:
    """For a quantised weight's tensors, which a call reads through views that need no copy."""
    while node.target is nodes.aten.permute.default or (
        nodes.is_reshape(node) and shapes.is_contiguous(nodes.value(node.all_input_nodes[0]))
    ):
        node = node.all_input_nodes[0]
    return not nodes.is_view(node) and is_unwritten(node)


def _is_inductors(node: Node) -> bool:
    is_kernel = nodes.is_elementwise(node) or nodes.op_name(node) == "embedding"
    return is_kernel and nodes.value(node) is not None


def _has_fixed_weights(spec: Any, inputs: Any) -> bool:
    problem = call_spec.task_of(spec).problem
    pairs = zip(itertools.cycle(problem.inputs), inputs)
    if problem._quantized:
        early = (x for each, x in pairs if each.role == "scale" or each.dims[0].startswith("k"))
        return all(map(_is_stored_as_read, early))
    early = (x for each, x in pairs if each.role == "gain" or each.dims == ("k", "n"))
    return not problem.format.packs_b and all(map(is_unwritten, early))


def allow(graph: Graph) -> None:
    """For a graph whose rewrites are all done, as a later one might take that kernel away."""
    behind: dict[Node, set[object]] = {}  # the streams on which such a kernel leads to the node
    for node in graph.nodes:
        is_size = isinstance(node.meta.get("val"), torch.SymInt)
        behind[node] = {x for each in node.all_input_nodes for x in behind[each] if not is_size}
        if _is_inductors(node):
            behind[node].add((nodes.value(node).device, effects.placement(node)))
        elif node.target in (dispatch.FUSED_OP, dispatch.FUSED_ONE_OP):
            stream = nodes.value(node.all_input_nodes[0]).device, effects.placement(node)
            if stream in behind[node] and _has_fixed_weights(*node.args):
                node.update_arg(0, call_spec.with_early_b(str(node.args[0])))
