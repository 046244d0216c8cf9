"""Simplifies the work that takes tokens to their experts and back. None of it is timed.

`simplify` runs while forward and backward are one graph, as only there can backward's indices be
traced to the sort that made them.
"""

import contextlib
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from cutlass_templates import compat
from cutlass_templates.errors import CantImplementError
from cutlass_templates.inductor.graph import effects, nodes, rounding, routing, shapes
from cutlass_templates.inductor.graph.nodes import aten
from cutlass_templates.inductor.graph.schemas import arguments

#: A token's results are added one by one if it has no more experts than this.
_MAX_TERMS = 16
_END = 2**63 - 1
#: A smaller table of tokens stays in L2 while its copies are written.
MIN_SCATTERED_BYTES = 2**23
#: They tell the partitioner which pass a node is of, and whether to compute it again.
_TAGS = ("partitioner_tag", "recompute", "ac_graph_id", "seq_nr", "original_aten")


def _add(like: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    source = like if nodes.value(like) is not None else like.all_input_nodes[0]
    with like.graph.inserting_before(like):
        node = nodes.add_node(like.graph, source, target, *args, **kwargs)
    node.meta |= {key: like.meta[key] for key in _TAGS if key in like.meta}
    return node


def _unmasked(node: Node) -> Node | None:
    if node.target is not aten.where.self or not routing.is_never_true(node.all_input_nodes[0]):
        return None
    kept = node.all_input_nodes[-1]
    is_own = node.args[2] is kept and len(kept.users) == 1 and kept.op == "call_function"
    return kept if is_own and not nodes.is_view(kept) else None


def _length(like: Node, vector: Node) -> int | Node:
    size = nodes.value(vector).shape[0]
    return size if isinstance(size, int) else _add(like, aten.sym_size.int, vector, 0)


def _inverse(like: Node, order: Node) -> Node:
    made = (x for x in order.users if x.target is aten.index_put.default and x < like)
    if known := routing.inverted(order) or next((x for x in made if routing.inverted(x)), None):
        return known
    size = _length(like, order)
    kind = {"dtype": torch.int64, "device": nodes.value(order).device}
    places = _add(
        like, torch.ops.prims.iota.default, size, start=0, step=1, requires_grad=False, **kind
    )
    empty = _add(like, aten.empty.memory_format, [size], **kind)
    return _add(like, aten.index_put.default, empty, [order], places)


def _rows(like: Node, node: Node, places: Node, share: slice) -> Node:
    """`node[places[share]]`. A row's score or mask is applied after the lookup, for free."""
    add, tensor = partial(_add, like), nodes.value(node)
    cut = (0, share.start, share.stop, share.step)
    if not effects.can_repeat(node, like):
        return add(aten.index.Tensor, node, [add(aten.slice.Tensor, places, *cut)])
    if nodes.is_elementwise(node) and tensor.dim() == 2 and len(node.users) == 1:
        sources = [x for x in node.all_input_nodes if getattr(nodes.value(x), "ndim", 0)]
        forms = [nodes.value(x).shape for x in sources]
        has_rows = all(shapes.same_shape(x[:-1], tensor.shape[:1]) for x in forms)
        if has_rows and sum(not shapes.equal(x[-1], 1) for x in forms) == 1:
            picked = {x: _rows(like, x, places, share) for x in sources}
            args, kwargs = map_arg((node.args, node.kwargs), lambda x: picked.get(x, x))
            result = add(node.target, *args, **kwargs)
            result.meta[rounding.BARRIER] = node.meta.get(rounding.BARRIER, False)
            return result
    if unsorted := routing.before_sorting(node, places):
        return add(aten.view.default, add(aten.slice.Tensor, unsorted, *cut), [-1, 1])
    # Each of Inductor's bounds checks would make the next load wait.
    is_inside = routing.is_permutation(places) and shapes.equal(
        tensor.shape[0], nodes.value(places).shape[0]
    )
    own = add(aten.slice.Tensor, places, *cut)
    return add(compat.UNSAFE_INDEX if is_inside else aten.index.Tensor, node, [own])


def _combined(like: Node, rows: Node, places: Node, count: int, *more: Node) -> Node:
    """The sums of each `count` of `rows[places]`, in fp32 and from the first to the last.

    Inductor unrolls only a sum of fewer than 8 terms, and its reduction of so few is slow.
    """
    add = partial(_add, like)
    terms = [*more, *(_rows(like, rows, places, slice(i, _END, count)) for i in range(count))]
    dtype = nodes.value(like).dtype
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


def _gathered(node: Node) -> Node | None:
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
    places, more = _inverse(node, order), [] if nodes.constant(base) == 0 else [base]
    if count == 1 and not more:
        return _add(node, compat.UNSAFE_INDEX, rows, [places])
    return _combined(node, rows, places, count, *more)


def _unrolled(node: Node) -> Node | None:
    """For `rows[places].view(tokens, k, width).sum(1)`."""
    if node.target is not aten.sum.dim_IntList or node.args[1:] not in (([1],), ([-2],)):
        return None
    terms = node.all_input_nodes[0]
    picked, shape = nodes.without_reshapes(terms), nodes.value(terms).shape
    if not (found := routing.looked_up(picked)) or len(shape) != 3 or len(picked.users) > 1:
        return None
    is_by_rows = shapes.same_shape(nodes.value(picked).shape[1:], shape[2:])
    is_short = isinstance(shape[1], int) and 0 < shape[1] <= _MAX_TERMS
    is_float = nodes.value(node).dtype == nodes.value(terms).dtype in nodes.FLOATS
    if not (is_by_rows and is_short and is_float and effects.can_repeat(picked, node)):
        return None
    return _combined(node, *found, shape[1])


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
            add = partial(_add, node)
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
    add, places = partial(_add, node), _inverse(node, order)
    for later in [x for x in order.users if x > node and routing.inverted(x) is order]:
        if effects.can_repeat(places, later) and all(x.op != "output" for x in later.users):
            later.replace_all_uses_with(places)
            nodes.erase_from([later], nodes.is_pure_tensor)
    kind = {"dtype": nodes.value(node).dtype, "device": nodes.value(node).device}
    empty = add(aten.empty.memory_format, [_length(node, order), width], **kind)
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
    narrow = _add(
        sort, sort.target, _add(sort, nodes.CONVERT, keys, dtype), *sort.args[1:], **sort.kwargs
    )
    for old in list(sort.users):
        new = _add(old, operator.getitem, narrow, old.args[1])
        if old.args[1] == 0:
            new = _add(old, nodes.CONVERT, new, nodes.value(keys).dtype)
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
        for simpler in (_unmasked, _gathered, _unrolled):
            _replace_all(graph, simpler)
        for sort in [node for node in graph.nodes if nodes.op_name(node) == "sort"]:
            _narrow_keys(sort)
