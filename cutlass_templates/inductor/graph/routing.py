"""What can be proved of the indices that route tokens to experts."""

import math
import operator
from typing import Any

import torch
from torch.fx import Node

from cutlass_templates.inductor.graph import nodes, shapes
from cutlass_templates.inductor.graph.nodes import aten
from cutlass_templates.inductor.graph.schemas import arguments

#: With more bins, `histc` might round a whole number of fp32 into its neighbour's.
_MAX_BINS = 1024
_INTEGERS = (torch.uint8, torch.int16, torch.int32, torch.int64)
_KEEP_VALUES = (
    "reshape",
    "view",
    "_unsafe_view",
    "unsqueeze",
    "squeeze",
    "expand",
    "alias",
    "clone",
)


def _source(node: Node) -> Node:
    """What it is a copy or a reshaped form of."""
    while nodes.op_name(node) in _KEEP_VALUES and node.target is not aten.view.dtype:
        node = node.all_input_nodes[0]
    return node


def _part_of(node: Node, name: str, index: int) -> Node | None:
    """The call of that name, if the node is its result number `index`."""
    is_part = node.target is operator.getitem and node.args[1] == index
    return call if is_part and nodes.op_name(call := node.all_input_nodes[0]) == name else None


def _keeps_values(cast: Node) -> bool:
    (low, high), dtype = bounds(cast.all_input_nodes[0]), nodes.value(cast).dtype
    if dtype in _INTEGERS:
        return bool(torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max)
    return dtype == torch.float32 and low >= -(2**24) and high <= 2**24


def _without_casts(ids: Node) -> Node:
    while ids.target is nodes.CONVERT and _keeps_values(ids):
        ids = ids.all_input_nodes[0]
    return ids


def narrowest(ids: Node) -> torch.dtype:
    """The type of fewest bytes that holds an integer tensor's values."""
    low, high = bounds(ids)
    fitting = (x for x in _INTEGERS if torch.iinfo(x).min <= low and high <= torch.iinfo(x).max)
    return next(fitting, nodes.value(ids).dtype)


def bounds(ids: Node) -> tuple[float, float]:
    """The least and the greatest of an integer tensor's values."""
    ids = _source(ids)
    if (uncast := _without_casts(ids)) is not ids:
        return bounds(uncast)
    if top := _part_of(ids, "topk", 1):
        size = nodes.value(top.all_input_nodes[0]).shape[arguments(top)["dim"]]
        return 0, shapes.bounds(size)[1] - 1
    if sort := _part_of(ids, "sort", 0):
        return bounds(sort.all_input_nodes[0])
    return -math.inf, math.inf


def is_never_true(mask: Node) -> bool:
    """Such as the test for an expert that lies on another rank, where all lie on this one."""
    test = _source(mask)
    if test.target not in (aten.ge.Scalar, aten.gt.Scalar, aten.eq.Scalar, aten.lt.Scalar):
        return False
    ids, limit = test.all_input_nodes[0], test.args[1]
    if not isinstance(limit, int) or nodes.value(ids).is_floating_point():
        return False
    low, high = bounds(ids)
    never = {"ge": high < limit, "gt": high <= limit, "lt": low >= limit}
    return never.get(nodes.op_name(test), not low <= limit <= high)


def is_range(node: Node) -> bool:
    return nodes.op_name(node) == "iota" and (node.kwargs["start"], node.kwargs["step"]) == (0, 1)


def inverted(node: Node) -> Node | None:
    """The permutation that this one is the inverse of, if it is made as such."""
    if sort := _part_of(node, "sort", 1):
        source = sort.all_input_nodes[0]
        is_rising = not arguments(sort)["descending"]
        return source if is_rising and is_permutation(source) else None
    if node.target is not aten.index_put.default or (given := arguments(node))["accumulate"]:
        return None
    (order, *others), values = given["indices"], given["values"]
    is_whole = not others and is_permutation(order) and is_range(values)
    is_whole = is_whole and all(
        shapes.same_shape(nodes.value(x).shape, nodes.value(order).shape) for x in (node, values)
    )
    return order if is_whole else None


def is_permutation(node: Node) -> bool:
    is_vector = getattr(nodes.value(node), "ndim", 0) == 1
    return is_vector and bool(_part_of(node, "sort", 1) or inverted(node))


def as_shares(indices: Node) -> tuple[Node, int] | None:
    """The permutation and the k of `permutation // k`, in which each index comes k times."""
    if is_permutation(indices):
        return indices, 1
    is_division = nodes.op_name(indices) == "floor_divide" or (
        nodes.op_name(indices) == "div" and indices.kwargs.get("rounding_mode")
    )
    order, count = indices.args if is_division else (None, None)
    is_known = isinstance(order, Node) and isinstance(count, int) and count > 0
    return (order, count) if is_known and is_permutation(order) else None  # type: ignore[arg-type,return-value]


def row_indices(index: Any, width: Any) -> Node | None:
    """The vector that the index of a `gather` or a `scatter_add` repeats along each row."""
    tensor, vector = nodes.value(index), _source(index)
    is_repeated = tensor.dim() == 2 and shapes.equal(tensor.stride(1), 0)
    is_vector = shapes.same_shape(nodes.value(vector).shape, tensor.shape[:1])
    return vector if is_repeated and is_vector and shapes.equal(tensor.shape[1], width) else None


def looked_up(node: Any) -> tuple[Node, Node] | None:
    """The table and the vector of indices, if the node is `table[indices]`."""
    table, indices = None, None
    if getattr(node, "target", None) is aten.index.Tensor and len(node.args[1]) == 1:
        table, (indices,) = node.args
    elif getattr(node, "target", None) is aten.gather.default and node.args[1] == 0:
        table = node.args[0]
        indices = row_indices(node.args[2], (1, *nodes.value(table).shape)[-1])
    if not table or not indices or nodes.value(indices).dim() != 1:
        return None
    return (table, indices) if nodes.value(indices).itemsize > 1 else None  # or it is a mask


def before_sorting(column: Node, places: Node) -> Node | None:
    """The values, if the column is `values[order]` and `places` is the inverse of `order`."""
    found, shape = looked_up(_source(column)), nodes.value(column).shape
    if not found or found[1] is not inverted(places):
        return None
    rows, own = nodes.value(places).shape[0], nodes.value(found[0]).shape
    is_column = shapes.same_shape(shape, (rows, 1)) and shapes.same_shape(own, shape[: len(own)])
    return found[0] if is_column else None


def _counted(offsets: Node, groups: Any) -> Node | None:
    """The sorted ids that the offsets are `cumsum(histc(ids))` of, with a bin for each group."""
    if nodes.op_name(offsets) != "cumsum":
        return None
    counts = offsets.all_input_nodes[0]
    if nodes.op_name(counts) != "histc" or not isinstance(groups, int) or groups > _MAX_BINS:
        return None
    if [arguments(counts)[x] for x in ("bins", "min", "max")] != [groups, 0, groups - 1]:
        return None
    ids = _without_casts(counts.all_input_nodes[0])
    sort = _part_of(ids, "sort", 0)
    return ids if sort and not arguments(sort)["descending"] and bounds(ids)[0] >= 0 else None


def table_by_group(node: Node, gemm: Node) -> Node | None:
    """The table, if each of the node's rows is the table's row for that row's group of the GEMM."""
    if not (found := looked_up(node)):
        return None
    (table, ids), groups = found, nodes.value(nodes.operands(gemm)[1]).shape[0]
    if not shapes.same_shape(nodes.value(table).shape, (groups, nodes.value(gemm).shape[-1])):
        return None
    if ids.target is aten.clamp_max.default and ids.args[1] == groups - 1:
        ids = ids.all_input_nodes[0]
    return table if _without_casts(ids) is _counted(arguments(gemm)["offs"], groups) else None
