"""Applies a rewrite to its graph."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from cutlass_templates.inductor.graph import nodes, rounding, twins
from cutlass_templates.inductor.lowering import dispatch
from cutlass_templates.inductor.passes.rewrite import Call, Op, Rewrite


def _move_after(call: Node, last: Node, results: Collection[Node]) -> None:
    """An early output's readers stand before the call. They go after its last result, in order."""
    early = set(nodes.reached(results, lambda user: user < call)).difference(results)
    for node in early:
        rounding.keep_stores(node, call)
    for node in sorted(early, reverse=True):
        last.append(node)


def apply(rewrite: Rewrite, specs: Mapping[Call, str]) -> None:
    gemm = rewrite.gemms[0]
    graph, added, operands = gemm.graph, list[Node](), list[Node]()

    def add_op(op: Op, args: tuple[Any, ...]) -> Node:
        node = nodes.add_node(graph, gemm, op.target, *args, **op.kwargs)
        if op.is_shared and (twin := twins.earliest(node)) is not node:
            graph.erase_node(node)
            node = twin
        if op.is_shared and op.target is nodes.aten.clone.default:
            node.meta[rounding.STORE_AT_ONCE] = True  # or each call would get a copy of its own
        if op.is_elided:
            node.meta[rounding.ELIDED] = True
        return node

    def add_call(call: Call, inputs: list[Node]) -> Node:
        target = dispatch.FUSED_ONE_OP if call.has_one_result else dispatch.FUSED_OP
        added.append(node := nodes.add_node(graph, call.gemms[0], target, specs[call], inputs))
        fake_args = map_arg(node.args, lambda each: each.meta["val"])
        node.meta["eager_input_vals"] = (fake_args, {})  # the strides that it was tuned for
        roles = itertools.cycle(each.role for each in call.task.problem.inputs)
        operands.extend(
            x for x, role in zip(inputs, roles, strict=False) if role in ("operand", "addend")
        )
        return node

    following = max(rewrite.subgraph).next
    with graph.inserting_before(following):
        replacements = rewrite.build(lambda node: node, add_op, add_call)
    for node, replacement in replacements.items():
        node.replace_all_uses_with(replacement)
    for each in rewrite.gemms:
        rounding.keep_stores(each, added[0])
    _move_after(added[0], following.prev, set(replacements.values()))
    decodes = any(call.task.problem._quantized for call in rewrite.calls)
    nodes.erase_unused([*rewrite.subgraph, *replacements], with_all_producers=decodes)
    for operand in operands:
        rounding.store_once(operand)
