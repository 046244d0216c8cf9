"""Lets a call add to a gradient in place, where Inductor would copy its result there.

A graph spells `grad += product` as a sum, which is an epilogue, and a last copy into `grad`. When
all rewrites are done, the call becomes a mutating operator in torch's functional form.
"""

import itertools
import operator
from functools import cache, partial
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from cutlass_templates import compat
from cutlass_templates.codegen.families.built_in import HOPPER
from cutlass_templates.compat import config
from cutlass_templates.inductor.autotune import in_place
from cutlass_templates.inductor.fallback import falling_back
from cutlass_templates.inductor.graph import effects, nodes, shapes
from cutlass_templates.inductor.graph.nodes import aten
from cutlass_templates.inductor.lowering import call_spec, dispatch
from cutlass_templates.tune import kernels


def total_of(result: Node, producer: Node) -> Node | None:
    """The graph's input that `result` is only copied into, if only its `producer` reads that."""
    match [*result.users]:
        case [copy] if copy.target is aten.copy_.default and copy.args[1] is result:
            total = copy.all_input_nodes[0]
        case _:
            return None
    own, found = nodes.value(result), nodes.value(total)
    is_alike = found.dtype == own.dtype and shapes.same_shape(found.shape, own.shape)
    is_private = total.op == "placeholder" and total.users.keys() == {producer, copy}
    is_in_order = effects.placement(producer) == effects.placement(copy)
    return total if is_alike and is_private and is_in_order else None


def _can_overwrite(call: Node) -> bool:
    """The Hopper kernel reads each value of a matrix input in the warp that later stores it."""
    spec = str(call.args[0])
    task = call_spec.task_of(spec)
    routes = call_spec.kernels_of(spec, nodes.value(call.all_input_nodes[0]).device)
    families = [each and kernels.describe_config(each.config)["family"] for _, each in routes]
    is_dense = not task.problem.format.has_row_groups and not task.problem.format.packs_b
    return is_dense and len(task.problem.outputs) == 1 and families == [HOPPER.name]


def _totals(call: Node, results: list[Node]) -> list[Node] | None:
    """One for each sibling. No other may read it, and its own only as a matrix of the epilogue."""
    spec, inputs = str(call.args[0]), call.args[1]
    assert isinstance(inputs, list)
    task = call_spec.task_of(spec)
    totals = [total for x in results if (total := total_of(x, call))]
    if len(totals) != len(results) or len(totals) != task.siblings.count:
        return None
    for total, own in zip(totals, task.siblings.shares(inputs), strict=True):
        uses = itertools.compress(task.problem.inputs, (x is total for x in own))
        is_matrix = [(x.role, x.dims) for x in uses] == [("input", ("m", "n"))]
        if not is_matrix or inputs.count(total) > 1 or not shapes.is_contiguous(nodes.value(total)):
            return None
    return totals if _can_overwrite(call) else None


def _join(call: Node, results: list[Node], totals: list[Node]) -> None:
    spec, inputs = call.args
    add = partial(nodes.add_node, call.graph, results[0])
    with call.graph.inserting_before(call):
        arguments: dict[str, Any] = {"spec": spec, "inputs": inputs, "totals": totals}
        joined = add(compat.auto_functionalized, dispatch.ACCUMULATING_OP, **arguments)
        updated = add(operator.getitem, joined, 1)
        for i, result in enumerate(results):
            result.replace_all_uses_with(add(operator.getitem, updated, i))
    joined.meta["eager_input_vals"] = map_arg((joined.args, joined.kwargs), lambda x: x.meta["val"])
    nodes.erase_unused([call, *results])


def _is_checked(spec: str, positions: tuple[int, ...], device: torch.device) -> bool:
    failures: list[str] = []
    with falling_back(call_spec.task_of(spec), failures):
        in_place.require_same_bits(spec, positions, device)
    return not failures


def fuse(graph: Graph) -> None:
    if config.cpp_wrapper:
        return
    is_checked = cache(_is_checked)  # once for all layers
    for target in (dispatch.FUSED_ONE_OP, dispatch.FUSED_OP):
        for call in graph.find_nodes(op="call_function", target=target):
            results = [call]
            if target is dispatch.FUSED_OP:
                results = sorted(call.users, key=lambda each: str(each.args[1]))
            if totals := _totals(call, results):
                spec, inputs = call.args
                positions = tuple(map(inputs.index, totals))
                if is_checked(spec, positions, nodes.value(totals[0]).device):
                    _join(call, results, totals)
