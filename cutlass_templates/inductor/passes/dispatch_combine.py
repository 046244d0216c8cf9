"""Simplifies the work that takes tokens to their experts and back. None of it is timed.

`simplify` runs while forward and backward are one graph, as only there can backward's indices be
traced to the sort that made them.
"""

import contextlib
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from cutlass_templates import compat
from cutlass_templates.errors import CantImplementError
from cutlass_templates.inductor.graph import effects, nodes, rounding, routing, shapes
from cutlass_templates.inductor.graph.nodes import aten
from cutlass_templates.inductor.passes import combine
from cutlass_templates.inductor.passes.joint_nodes import add_before, inverse, length

#: A smaller table of tokens stays in L2 while its copies are written.
MIN_SCATTERED_BYTES = 2**23


def _unmasked(node: Node) -> Node | None:
    if node.target is not aten.where.self or not routing.is_never_true(node.all_input_nodes[0]):
        return None
    kept = node.all_input_nodes[-1]
    is_own = node.args[2] is kept and len(kept.users) == 1 and kept.op == "call_function"
    return kept if is_own and not nodes.is_view(kept) else None


def _in_place(node: Node) -> Node | None:
    """`bmm` reads a copy of each chosen expert's weight, and a sum of products the weight."""
    if node.target is not aten.bmm.default or nodes.value(node).dtype not in rounding.NARROW:
        return None
    a, b = nodes.operands(node)
    for weight, width in ((a, nodes.value(b).shape[2]), (b, nodes.value(a).shape[1])):
        chosen = nodes.without_views(weight)
        readers = nodes.reached([chosen], nodes.is_view)
        is_private = all(x is node or x in readers for each in readers for x in each.users)
        if shapes.equal(width, 1) and routing.looked_up(chosen) and is_private:
            add = partial(add_before, node)
            left, right = (add(nodes.CONVERT, x, torch.float32) for x in (a, b))
            left, right = (
                add(aten.unsqueeze.default, left, 3),
                add(aten.unsqueeze.default, right, 1),
            )
            total = add(aten.sum.dim_IntList, add(aten.mul.Tensor, left, right), [2])
            return add(nodes.CONVERT, total, nodes.value(node).dtype)
    return None


def _is_large(tokens: Any) -> bool:
    with contextlib.suppress(CantImplementError):  # their number may depend on the data
        return bool(shapes.hint(tokens.numel()) * tokens.itemsize >= MIN_SCATTERED_BYTES)
    return False


def _scattered(node: Node) -> Node | None:
    """`tokens[order // k]` reads each token k times, far apart. A scatter reads it once."""
    tokens, indices = routing.looked_up(node) or (node, None)
    if not indices or not (found := routing.as_shares(indices)) or nodes.value(node).dim() != 2:
        return None
    (order, count), (rows, width) = found, nodes.value(tokens).shape
    is_large = _is_large(nodes.value(tokens))
    is_whole = shapes.equal(nodes.value(order).shape[0], count * rows) and isinstance(width, int)
    is_stored = not any(nodes.is_fusible_by_inductor(x) or nodes.is_view(x) for x in node.users)
    if not (count > 1 and is_large and is_whole and is_stored and effects.can_repeat(order, node)):
        return None
    add, places = partial(add_before, node), inverse(node, order)
    for later in [x for x in order.users if x > node and routing.inverted(x) is order]:
        if effects.can_repeat(places, later) and all(x.op != "output" for x in later.users):
            later.replace_all_uses_with(places)
            nodes.erase_from([later], nodes.is_pure_tensor)
    kind = {"dtype": nodes.value(node).dtype, "device": nodes.value(node).device}
    empty = add(aten.empty.memory_format, [length(node, order), width], **kind)
    shares, each = (
        add(aten.view.default, places, [-1, count]),
        add(aten.unsqueeze.default, tokens, 1),
    )
    return add(compat.UNSAFE_INDEX_PUT, empty, [shares], each)


def _narrow_keys(sort: Node) -> None:
    """A radix sort takes a pass for each byte of its keys."""
    keys = sort.all_input_nodes[0]
    if (dtype := routing.narrowest(keys)).itemsize >= nodes.value(keys).itemsize:
        return
    narrow = add_before(
        sort,
        sort.target,
        add_before(sort, nodes.CONVERT, keys, dtype),
        *sort.args[1:],
        **sort.kwargs,
    )
    for old in list(sort.users):
        new = add_before(old, operator.getitem, narrow, old.args[1])
        if old.args[1] == 0:
            new = add_before(old, nodes.CONVERT, new, nodes.value(keys).dtype)
        old.replace_all_uses_with(new)
        sort.graph.erase_node(old)
    sort.graph.erase_node(sort)


def _replace_all(graph: Graph, simpler: Callable[[Node], Node | None]) -> None:
    for node in list(graph.nodes):
        if not node.users or nodes.value(node) is None or not (new := simpler(node)):
            continue
        old, own = nodes.value(node), nodes.value(new)
        is_alike = old.dtype == own.dtype and shapes.same_shape(old.shape, own.shape)
        if is_alike and shapes.is_contiguous(old) and shapes.is_contiguous(own):
            node.replace_all_uses_with(new)
        nodes.erase_from([node, new], nodes.is_pure_tensor)


def scatter_tokens(graph: Graph) -> None:
    """After the rewrites, one of which may have taken the lookup into a GEMM."""
    _replace_all(graph, _scattered)


def simplify(graph: Graph) -> None:
    _replace_all(graph, _in_place)
    if any(node.target in nodes.GROUPED_GEMMS for node in graph.nodes):
        for simpler in (
            _unmasked,
            combine.unsorted,
            combine.gathered,
            combine.unrolled_sum,
            combine.unrolled_bmm,
        ):
            _replace_all(graph, simpler)
        for sort in [node for node in graph.nodes if nodes.op_name(node) == "sort"]:
            _narrow_keys(sort)
