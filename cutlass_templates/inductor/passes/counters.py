"""Steps a graph's counters in one launch. A static KV cache has one for each layer's length."""

import operator
from collections import defaultdict
from functools import partial

import torch
from torch.fx import Graph, Node

from cutlass_templates import compat
from cutlass_templates.inductor.graph import effects, nodes
from cutlass_templates.inductor.graph.nodes import aten


def _step(update: Node) -> int | None:
    """The number that `update` adds to an integer input of no dimension, if that is all it does."""
    counter, total = update.args[:2]
    if not isinstance(counter, Node) or not isinstance(total, Node) or update.users:
        return None
    own = nodes.value(counter)
    if counter.op != "placeholder" or own.dim() or own.dtype != torch.int64:
        return None
    is_sum = total.target is aten.add.Tensor and total.args[0] is counter and not total.kwargs
    step = total.args[1] if is_sum and len(total.users) == 1 else None
    return step if type(step) is int else None


def join(graph: Graph) -> None:
    """AOTAutograd writes a graph's inputs at its end, so each counter is unchanged until then."""
    groups: dict[object, list[Node]] = defaultdict(list)
    node = graph.output_node().prev
    while node.target is aten.copy_.default:
        if (step := _step(node)) is not None:
            groups[step, nodes.value(node).device, effects.placement(node)].insert(0, node)
        node = node.prev
    for updates in (each for each in groups.values() if len(each) > 1):
        first, counters = updates[0], [each.args[0] for each in updates]
        if len(set(counters)) < len(counters):
            continue
        add = partial(nodes.add_node, graph, first)
        with graph.inserting_before(node.next):
            totals = add(compat.FOREACH_ADD, counters, _step(first))
            results = [add(operator.getitem, totals, i) for i in range(len(updates))]
        for update, result in zip(updates, results, strict=True):
            old = update.all_input_nodes[1]
            update.update_arg(1, result)
            graph.erase_node(old)
