"""Recognises a reduction of a GEMM's result along its rows or its columns, or its maximum."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from cutlass_templates.inductor.graph import broadcast, effects, nodes, rounding, shapes
from cutlass_templates.inductor.graph.nodes import aten

_NAMES: dict[Any, str] = {
    aten.sum.dim_IntList: "sum",
    aten.mean.dim: "sum",
    aten.amax.default: "amax",
}


@dataclass(frozen=True)
class Reduced:
    #: The epilogue's reduction, and the axis that it runs along.
    name: str
    axis: str
    terms: Node
    #: The node's shape, as a reshape takes it.
    shape: tuple[int, ...]
    #: For a mean, what its sum is divided by.
    count: int | None
    #: Whether it is the maximum of the whole result, and so of the rows' own.
    is_whole: bool = False


def _is_whole_maximum(node: Node) -> bool:
    is_maximum = node.target in (aten.max.default, aten.amax.default)
    return is_maximum and all(shapes.equal(size, 1) for size in nodes.value(node).shape)


def final_cast(node: Node) -> list[Node]:
    """The cast to 16 bits that alone reads an fp32 sum, after any reshapes, and those before it.

    The gradient of a 16-bit gain has one.
    """
    if node.target is not aten.sum.dim_IntList or nodes.value(node).dtype != torch.float32:
        return []
    steps = [node]
    while len(steps[-1].users) == 1 and (steps[-1] is node or nodes.is_reshape(steps[-1])):
        steps += steps[-1].users
    cast = steps[-1]
    is_narrowing = cast.target is nodes.CONVERT and cast.args[1] in rounding.NARROW
    # A `cat` of an epilogue's outputs would be taken for one of matrices.
    is_joined = any(nodes.op_name(x) == "cat" for x in cast.users)
    return steps[1:] if is_narrowing and not is_joined and effects.are_together(steps) else []


def classify(node: Node, result: Sequence[Any]) -> Reduced | None:
    """`node` reduces a GEMM's result of shape `result`, perhaps reshaped, or is a `final_cast`."""
    stored = node
    if node.target is nodes.CONVERT:
        total = nodes.without_reshapes(node.all_input_nodes[0])
        node = total if final_cast(total) else node
    is_whole = _is_whole_maximum(node)
    if not is_whole and (node.target not in _NAMES or len(node.args) < 2 or not node.args[1]):
        return None
    source = node.all_input_nodes[0]
    terms, own = nodes.value(source), nodes.value(node)
    if terms.dtype not in (*nodes.FLOATS, torch.bool) or own.dtype not in nodes.FLOATS:
        return None
    if own.dtype not in (terms.dtype, torch.float32):  # torch would round each term to it
        return None
    shape = broadcast.as_argument(nodes.value(stored).shape)
    groups = broadcast.dimension_groups(terms.shape, result)
    if shape is None or groups is None or not shapes.is_contiguous(own):
        return None
    if is_whole:
        return Reduced("amax", "n", source, shape, None, is_whole=True)

    def longer_than_one(dims: Any) -> set[int]:
        return {dim % terms.dim() for dim in dims if not shapes.equal(terms.shape[dim], 1)}

    for axis, group, size in zip("mn", groups[-2:], result[-2:], strict=True):
        if longer_than_one(node.args[1]) == longer_than_one(group) != set():
            if node.target is not aten.mean.dim:
                return Reduced(_NAMES[node.target], axis, source, shape, None)
            return Reduced("sum", axis, source, shape, size) if isinstance(size, int) else None
    return None
