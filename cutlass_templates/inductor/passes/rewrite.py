"""Replaces the regions of a site in an FX graph with one call of ours."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from cutlass_templates import compat
from cutlass_templates.inductor.graph import effects, nodes, products, rounding
from cutlass_templates.inductor.graph.nodes import add_node
from cutlass_templates.inductor.lowering.dispatch import FUSED_ONE_OP, FUSED_OP
from cutlass_templates.inductor.passes.region import Region
from cutlass_templates.inductor.passes.sites import Site

_RESHAPE = torch.ops.aten.reshape.default
_INSIDE_A_SPARSE_GEMM = ("_cslt_sparse_mm", "permute")


def _shape_argument(node: Node, region: Region) -> Any:
    """The node's shape as a reshape takes it, symbolic sizes included. None for the GEMM's own."""
    while node not in region.gemms and not nodes.is_reshape(node):
        node = next(each for each in node.all_input_nodes if each in region.members)
    return None if node in region.gemms else node.args[1]


def _readers(site: Site) -> list[dict[Node, Any]]:
    """For each result of the call, the nodes that it replaces, with their shapes."""
    result = [
        {node: _shape_argument(node, region) for node in readers}
        for region in site.regions
        for readers in region.outputs
    ]
    if site.packer:
        (shape,) = result[site.task.packed[0]].values()
        result = [each for i, each in enumerate(result) if i not in site.task.packed]
        result.append({site.packer: shape and [*shape[:-1], nodes.value(site.packer).shape[-1]]})
    return result


def _move_after(call: Node, last: Node, results: Collection[Node]) -> None:
    """An early output's readers stand before the call. They go after its last result, in order."""
    early = set(nodes.reached(results, lambda user: user < call)).difference(results)
    for node in early:
        rounding.keep_stores(node, call)
    for node in sorted(early, reverse=True):
        last.append(node)


def replace(graph: Graph, site: Site, spec: str) -> None:
    gemm = site.gemms[0]
    members = [node for region in site.regions for node in region.members]

    if not effects.are_together([*members, *filter(None, [site.packer])]):
        raise AssertionError(f"the rewrite of {gemm} would cross an effect, a stream or a pool")

    def shaped(node: Node, shape: Any) -> Node:
        return node if shape is None else add_node(graph, gemm, _RESHAPE, node, list(shape))

    def extra_input(extra: products.Extra) -> Node:
        if extra.is_transposed:
            return add_node(graph, gemm, nodes.aten.permute.default, extra.node, [1, 0])
        if extra.rows is not None:
            return add_node(graph, gemm, nodes.aten.slice.Tensor, extra.node, 0, 0, extra.rows)
        return extra.node

    replacements: dict[Node, Node] = {}
    following = max(members).next
    with graph.inserting_before(following):
        inputs = []
        for region in site.regions:
            inputs.append(nodes.operands(region.gemms[0])[0])
            inputs += [nodes.operands(each)[1] for each in region.gemms]
            inputs += [shaped(source.node, source.shape) for source in region.sources]
            inputs += map(extra_input, products.product_of(region.gemms[0]).extras)
        results = _readers(site)
        is_one = len(results) == 1
        call = add_node(graph, gemm, FUSED_ONE_OP if is_one else FUSED_OP, spec, inputs)
        fake_args = map_arg(call.args, lambda each: each.meta["val"])
        call.meta["eager_input_vals"] = (fake_args, {})  # the strides that it was tuned for
        for index, readers in enumerate(results):
            result = call if is_one else add_node(graph, gemm, operator.getitem, call, index)
            replacements |= {node: shaped(result, shape) for node, shape in readers.items()}

    for node, replacement in replacements.items():
        node.replace_all_uses_with(replacement)
    for each in site.gemms:
        rounding.keep_stores(each, call)
    _move_after(call, following.prev, set(replacements.values()))
    replaced = {*members, *replacements}
    unused = sorted(replaced)
    while unused:
        node = unused.pop()
        is_ours = node in replaced or nodes.is_pointwise(node) or nodes.is_reshape(node)
        is_ours = is_ours or nodes.op_name(node) in _INSIDE_A_SPARSE_GEMM
        if is_ours and not node.users and not compat.is_erased(node):
            unused = [*node.all_input_nodes, *unused]
            graph.erase_node(node)
