"""Replaces a region of an FX graph with one call of a fused kernel."""

import operator
from typing import Any

import torch
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from cutlass_templates.inductor import nodes
from cutlass_templates.inductor.dispatch import FUSED_OP
from cutlass_templates.inductor.region import Region


def _add(graph: Graph, like: Node, target: Any, *args: Any) -> Node:
    """A new node, with the fake value that the rest of Inductor expects it to have."""
    node = graph.call_function(target, args)
    fake_args = map_arg(args, lambda each: each.meta["val"])
    with nodes.value(like).fake_mode:
        node.meta["val"] = target(*fake_args)
    node.meta |= {k: like.meta[k] for k in ("stack_trace", "nn_module_stack") if k in like.meta}
    if target is FUSED_OP:
        node.meta["eager_input_vals"] = (fake_args, {})  # the strides that it was tuned for
    return node


def _shape_argument(node: Node, region: Region) -> Any:
    """The node's shape as a reshape takes it, symbolic sizes included. None for the GEMM's own."""
    while node not in region.gemms and not nodes.is_reshape(node):
        node = next(each for each in node.all_input_nodes if each in region.members)
    return None if node in region.gemms else node.args[1]


def replace(graph: Graph, region: Region, spec: str) -> None:
    gemm = region.gemms[0]
    reshape = torch.ops.aten.reshape.default
    replacements = {}
    with graph.inserting_before(region.members[-1].next):
        inputs = [nodes.operands(gemm)[0], *(nodes.operands(each)[1] for each in region.gemms)]
        for source in region.sources:
            shape = source.shape
            inputs.append(
                source.node
                if shape is None
                else _add(graph, gemm, reshape, source.node, list(shape))
            )
        call = _add(graph, gemm, FUSED_OP, spec, inputs)
        for index, readers in enumerate(region.outputs):
            result = _add(graph, gemm, operator.getitem, call, index)
            for node in readers:
                shape = _shape_argument(node, region)
                replacements[node] = (
                    result if shape is None else _add(graph, gemm, reshape, result, shape)
                )

    for node, replacement in replacements.items():
        node.replace_all_uses_with(replacement)
    unused = list(region.members)
    while unused:
        node = unused.pop()
        is_ours = node in region.members or nodes.is_pointwise(node) or nodes.is_reshape(node)
        if is_ours and not node.users and not node._erased:
            unused = [*node.all_input_nodes, *unused]
            graph.erase_node(node)
    stable_topological_sort(graph)  # an early output's readers now stand before the call
