"""Turns the adding up of each token's results into lookups in one pointwise kernel."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from cutlass_templates import compat
from cutlass_templates.inductor.graph import effects, nodes, rounding, routing, shapes
from cutlass_templates.inductor.graph.nodes import aten
from cutlass_templates.inductor.graph.schemas import arguments
from cutlass_templates.inductor.passes.joint_nodes import add_before, inverse

#: A token's results are added one by one if it has no more experts than this.
_MAX_TERMS = 16
_END = 2**63 - 1


def _tensors_in(node: Node) -> list[Node]:
    return [x for x in node.all_input_nodes if getattr(nodes.value(x), "ndim", 0)]


def _wide_source(node: Node) -> Node | None:
    """Of a pointwise node whose other tensors have one value for each row, as scores do."""
    if not nodes.is_elementwise(node):
        return None
    forms = {x: nodes.value(x).shape for x in _tensors_in(node)}
    has_rows = all(shapes.same_shape(x[:-1], nodes.value(node).shape[:-1]) for x in forms.values())
    wide = [x for x, form in forms.items() if not shapes.equal(form[-1], 1)]
    return wide[0] if has_rows and len(wide) == 1 else None


def _repeated(like: Node, node: Node, sources: Mapping[Node, Node]) -> Node:
    """The node's operation, on other sources."""
    args, kwargs = map_arg((node.args, node.kwargs), lambda x: sources.get(x, x))
    result = add_before(like, node.target, *args, **kwargs)
    result.meta[rounding.BARRIER] = node.meta.get(rounding.BARRIER, False)
    return result


def _rows(like: Node, node: Node, places: Node, share: slice) -> Node:
    """`node[places[share]]`. A row's score or mask is applied after the lookup, for free."""
    add, tensor = partial(add_before, like), nodes.value(node)
    cut = (0, share.start, share.stop, share.step)
    if not effects.can_repeat(node, like):
        return add(aten.index.Tensor, node, [add(aten.slice.Tensor, places, *cut)])
    if tensor.dim() == 2 and len(node.users) == 1 and _wide_source(node):
        return _repeated(like, node, {x: _rows(like, x, places, share) for x in _tensors_in(node)})
    if unsorted := routing.before_sorting(node, places):
        return add(aten.view.default, add(aten.slice.Tensor, unsorted, *cut), [-1, 1])
    # Each of Inductor's bounds checks would make the next load wait.
    is_inside = routing.is_permutation(places) and shapes.equal(
        tensor.shape[0], nodes.value(places).shape[0]
    )
    own = add(aten.slice.Tensor, places, *cut)
    return add(compat.UNSAFE_INDEX if is_inside else aten.index.Tensor, node, [own])


def _total(like: Node, terms: Sequence[Node]) -> Node:
    """In fp32, and from the first to the last.

    Inductor unrolls only a sum of fewer than 8 terms, and its reduction of so few is slow.
    """
    add, dtype = partial(add_before, like), nodes.value(like).dtype
    wide = torch.promote_types(dtype, torch.float32)
    total = reduce(partial(add, aten.add.Tensor), (add(nodes.CONVERT, x, wide) for x in terms))
    return add(nodes.CONVERT, total, dtype)


def _scatter_parts(node: Node) -> tuple[Node, Node | None, Node] | None:
    """Those of `base[indices] += rows`."""
    if node.target not in (
        aten.index_put.default,
        aten.index_add.default,
        aten.scatter_add.default,
    ):
        return None
    given = arguments(node)
    base = node.all_input_nodes[0]
    if node.target is aten.index_put.default:
        is_sum = given["accumulate"] and len(given["indices"]) == 1
        return (base, given["indices"][0], given["values"]) if is_sum else None
    if given["dim"] != 0 or given.get("alpha", 1) != 1:
        return None
    if node.target is aten.index_add.default:
        return base, given["index"], given["source"]
    return base, routing.row_indices(given["index"], nodes.value(base).shape[-1]), given["src"]


def gathered(node: Node) -> Node | None:
    """A scatter's atomic additions become lookups, where each row gets a known number of terms."""
    base, indices, rows = _scatter_parts(node) or (node, None, node)
    if not indices or not (found := routing.as_shares(indices)):
        return None
    (order, count), result = found, nodes.value(node)
    wanted = (count * result.shape[0], *result.shape[1:])
    is_whole = shapes.same_shape(nodes.value(rows).shape, wanted)
    is_whole = is_whole and shapes.equal(nodes.value(order).shape[0], wanted[0])
    if not is_whole or count > _MAX_TERMS or not result.is_floating_point():
        return None
    places, more = inverse(node, order), [] if nodes.constant(base) == 0 else [base]
    if count == 1 and not more:
        return add_before(node, compat.UNSAFE_INDEX, rows, [places])
    shares = (_rows(node, rows, places, slice(i, _END, count)) for i in range(count))
    return _total(node, [*more, *shares])


def unsorted(node: Node) -> Node | None:
    """`base[order] = rows` leaves nothing of the base, and a lookup fuses into what reads it."""
    if node.target is not aten.index_put.default or (given := arguments(node))["accumulate"]:
        return None
    (order, *others), rows, result = given["indices"], given["values"], nodes.value(node)
    if others or not routing.is_permutation(order) or not result.is_floating_point():
        return None
    is_whole = shapes.same_shape(nodes.value(rows).shape, result.shape)
    if not is_whole or not shapes.equal(nodes.value(order).shape[0], result.shape[0]):
        return None
    return add_before(node, aten.index.Tensor, rows, [inverse(node, order)])


def _without_reshapes(node: Node) -> Node:
    """Nor the `expand` to the same shape that `matmul` leaves."""
    while (node := nodes.without_reshapes(node)).target is aten.expand.default:
        source = node.all_input_nodes[0]
        if not shapes.same_shape(nodes.value(source).shape, nodes.value(node).shape):
            break
        node = source
    return node


def _steps(terms: Node, like: Node) -> list[Node] | None:
    """From a lookup of rows, each by its wide source, to `terms`, which is tokens x k x width."""
    shape, steps, node = nodes.value(terms).shape, [], terms
    if len(shape) != 3 or not isinstance(shape[1], int) or not 0 < shape[1] <= _MAX_TERMS:
        return None
    while True:
        steps.append(node := _without_reshapes(node))
        own = nodes.value(node).shape
        is_by_rows = shapes.same_shape(own, shape) or shapes.same_shape(own[1:], shape[2:])
        if not is_by_rows or not effects.can_repeat(node, like):
            return None
        if routing.looked_up(node):
            return steps[::-1] if len(own) == 2 and len(node.users) == 1 else None
        if not (wide := _wide_source(node)):
            return None
        node = wide


def _term(like: Node, steps: Sequence[Node], index: int, count: int) -> Node:
    """Each token's result number `index`, as tokens x width."""
    add, lookup = partial(add_before, like), routing.looked_up(steps[0])
    assert lookup
    term = _rows(like, *lookup, slice(index, _END, count))
    for step in steps[1:]:
        sources = {}
        for each in _tensors_in(step):
            if shapes.same_shape(nodes.value(each).shape, nodes.value(step).shape):
                sources[each] = term
            elif nodes.value(each).dim() == 3:
                sources[each] = add(aten.select.int, each, 1, index)
            else:
                sources[each] = add(aten.slice.Tensor, each, 0, index, _END, count)
        term = _repeated(like, step, sources)
    return term


def unrolled_sum(node: Node) -> Node | None:
    """For `(rows[places].view(tokens, k, width) * scores).sum(1)`."""
    if node.target is not aten.sum.dim_IntList or node.args[1:] not in (([1],), ([-2],)):
        return None
    terms = node.all_input_nodes[0]
    is_float = nodes.value(node).dtype == nodes.value(terms).dtype in nodes.FLOATS
    if not is_float or not (steps := _steps(terms, node)):
        return None
    count = nodes.value(terms).shape[1]
    return _total(node, [_term(node, steps, i, count) for i in range(count)])


def unrolled_bmm(node: Node) -> Node | None:
    """For `bmm(scores[:, None], rows[places].view(tokens, k, width))`.

    In training, the backward pass has a `bmm` that needs those rows in memory anyway.
    """
    if node.target is not aten.bmm.default or nodes.value(node).dtype not in nodes.FLOATS:
        return None
    (scores, terms), add = nodes.operands(node), partial(add_before, node)
    if not shapes.equal(nodes.value(scores).shape[1], 1) or len(terms.users) > 1:
        return None
    if not (steps := _steps(terms, node)):
        return None
    count, products = nodes.value(terms).shape[1], []
    for i in range(count):
        factors = add(aten.select.int, scores, 2, i), _term(node, steps, i, count)
        products.append(
            add(aten.mul.Tensor, *(add(nodes.CONVERT, x, torch.float32) for x in factors))
        )
    return add(aten.unsqueeze.default, _total(node, products), 1)
