"""A router's `topk`, as reductions that Inductor fuses with its softmax. It is not timed.

torch's own kernel selects by radix, with a CTA for each token, and a second one sorts the result.
"""

import operator
from functools import partial

import torch
from torch.fx import Graph, Node

from cutlass_templates import compat
from cutlass_templates.inductor.graph import nodes, routing, shapes
from cutlass_templates.inductor.graph.nodes import aten
from cutlass_templates.inductor.graph.schemas import arguments

#: Inductor unrolls a shorter reduction, and loops over a longer one.
_EXPERTS = range(8, 1025)
_MAX_CHOSEN = 16
#: A key holds a score above this many bits of its place, so that no two keys are equal.
_PLACE_BITS = 16
_BITS_OF = {torch.float32: torch.int32, torch.bfloat16: torch.int16, torch.float16: torch.int16}


def _reads_experts(node: Node) -> bool:
    table, _ = routing.looked_up(node) or (None, None)
    return node.target in nodes.GROUPED_GEMMS or bool(table and nodes.value(table).dim() == 3)


def _is_short(top: Node) -> bool:
    scores, given = nodes.value(top.all_input_nodes[0]), arguments(top)
    experts, chosen = (1, *scores.shape)[-1], given["k"]
    return (
        scores.dtype in _BITS_OF
        and given["largest"]
        and given["dim"] in (-1, scores.dim() - 1)
        and isinstance(experts, int)
        and experts in _EXPERTS
        and isinstance(chosen, int)
        and 0 < chosen <= _MAX_CHOSEN
        and all(map(shapes.is_contiguous, top.meta["val"]))
    )


def _selected(top: Node) -> tuple[Node, Node]:
    """The values and the indices. As in torch, NaN is the greatest, and a tie goes to the first."""
    scores, count = top.all_input_nodes[0], arguments(top)["k"]
    add, tensor = partial(nodes.add_node, top.graph, next(iter(top.users))), nodes.value(scores)
    integer, last = _BITS_OF[tensor.dtype], tensor.shape[-1] - 1
    greatest = torch.iinfo(integer).max
    kind = {"dtype": torch.int64, "device": tensor.device}

    def flipped(bits: Node) -> Node:
        """Turns a float's bits into an integer of the same order, and back."""
        mirrored = add(aten.bitwise_xor.Scalar, bits, greatest)
        return add(aten.where.self, add(aten.lt.Scalar, bits, 0), mirrored, bits)

    def place(keys: Node) -> Node:
        return add(aten.bitwise_and.Scalar, keys, 2**_PLACE_BITS - 1)

    ranks = flipped(add(nodes.CONVERT, add(aten.view.dtype, scores, integer), torch.int64))
    is_nan = add(aten.isnan.default, scores)
    ranks = add(aten.where.self, is_nan, add(aten.full.default, [], greatest, **kind), ranks)
    iota = torch.ops.prims.iota.default
    places = add(iota, last + 1, start=last, step=-1, requires_grad=False, **kind)
    keys = add(aten.add.Tensor, add(aten.mul.Tensor, ranks, 2**_PLACE_BITS), places)
    taken = add(aten.full.default, [], -(greatest + 2) * 2**_PLACE_BITS, **kind)
    best = [add(aten.amax.default, keys, [-1], True)]
    while len(best) < count:
        keys = add(aten.where.self, add(aten.eq.Tensor, places, place(best[-1])), taken, keys)
        best.append(add(aten.amax.default, keys, [-1], True))
    found = add(aten.cat.default, best, -1)
    bits = flipped(add(aten.bitwise_right_shift.Tensor_Scalar, found, _PLACE_BITS))
    values = add(aten.view.dtype, add(nodes.CONVERT, bits, integer), tensor.dtype)
    return values, add(aten.add.Tensor, add(aten.neg.default, place(found)), last)


def find(graph: Graph) -> list[Node]:
    """None in training, where backward may run torch's kernel again, which orders ties its way."""
    tops = graph.find_nodes(op="call_function", target=aten.topk.default)
    if not tops or compat.is_training(graph) or not any(map(_reads_experts, graph.nodes)):
        return []
    return list(filter(_is_short, tops))


def unroll(top: Node) -> None:
    """After the rewrites, which take the bounds of the experts' ids from `topk`."""
    if {x.target for x in top.users} == {operator.getitem}:
        with top.graph.inserting_before(top):
            results = _selected(top)
        for part in list(top.users):
            part.replace_all_uses_with(results[part.args[1]])  # type: ignore[index]
            top.graph.erase_node(part)
        top.graph.erase_node(top)
        nodes.erase_from(results, nodes.is_pure_tensor)
