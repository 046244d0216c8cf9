"""Lays out what a head's formulas read: a gain as a vector, and a rotary table as a matrix."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from cutlass_templates.errors import CantImplementError
from cutlass_templates.inductor.graph import nodes, shapes, twins
from cutlass_templates.inductor.graph.heads import Outside
from cutlass_templates.inductor.graph.nodes import aten
from cutlass_templates.inductor.passes.rewrite import Op, fake_value

_MAX_PIECES = 4


def _shared(target: Any, *args: Any, **kwargs: Any) -> Op:
    return Op(target, args, kwargs, is_shared=True)


def _rows(outside: Outside, view: Node) -> Op:
    """As a matrix, with a row for each of the GEMM's, for each head, or for all."""
    value: Node | Op = twins.earliest(outside.node)
    if outside.by_row:
        rank, count = len(outside.shape), len(outside.order)
        for _ in range(rank - nodes.value(outside.node).dim()):
            value = _shared(aten.unsqueeze.default, value, 0)
        back = [*map(outside.order.index, range(count)), *range(count, rank)]
        value = _shared(aten.permute.default, value, back)
        sizes = [
            _size(view, i) if i < count - 1 and shapes.equal(outside.shape[own], 1) else -1
            for i, own in enumerate(back)
        ]
        value = _shared(aten.expand.default, value, sizes)
    return _shared(aten.reshape.default, value, [-1, outside.width])


def _size(view: Node, dim: int) -> Any:
    if isinstance(size := nodes.value(view).shape[dim], int):
        return size
    given = view.args[1][dim]  # type: ignore[index]
    known = (given, *view.graph.find_nodes(op="placeholder"))
    for each in known:
        found = each.meta.get("val") if isinstance(each, Node) else None
        if isinstance(found, torch.SymInt) and shapes.equal(found, size):
            return each
    raise CantImplementError("its table would have to be repeated an unknown number of times")


def _gathered(matrix: Op, width: int, indices: list[int]) -> Op:
    """Those of its columns."""
    if indices == [*range(width)]:
        return matrix
    if indices[::2] == indices[1::2]:
        each = _shared(aten.unsqueeze.default, _gathered(matrix, width, indices[::2]), -1)
        return _shared(
            aten.reshape.default, _shared(aten.cat.default, [each] * 2, -1), [-1, len(indices)]
        )
    if indices[::2] == [each + 1 for each in indices[1::2]]:  # neighbours have changed places
        before = _gathered(matrix, width, [indices[i ^ 1] for i in range(len(indices))])
        pairs = _shared(aten.reshape.default, before, [-1, len(indices) // 2, 2])
        sides = [_shared(aten.slice.Tensor, pairs, 2, i, i + 1) for i in (1, 0)]
        return _shared(
            aten.reshape.default, _shared(aten.cat.default, sides, -1), [-1, len(indices)]
        )
    groups = itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    runs = [[index for _, index in run] for _, run in groups]
    if len(runs) > _MAX_PIECES:
        raise CantImplementError("a head's columns read their table in too many pieces")
    pieces = [_shared(aten.slice.Tensor, matrix, 1, run[0], run[-1] + 1) for run in runs]
    return _shared(aten.cat.default, pieces, -1)


def _scalar(node: Node, device: torch.device) -> Op:
    """Under `dynamic=True` a Python float, such as a norm's eps, is a tensor on the CPU."""
    value: Node | Op = node
    if (own := nodes.value(node)).device != device:
        one = Op(aten.full.default, ([], 1.0), {"dtype": own.dtype, "device": device})
        value = Op(aten.mul.Tensor, (one, node))
    return Op(aten.reshape.default, (value, []))


def laid_out(outside: Outside, indices: Mapping[int, int], view: Node) -> Op:
    """`indices` says which of its values each column of a head reads."""
    if outside.width == 1:
        return _scalar(outside.node, nodes.value(view).device)
    head, columns = nodes.value(view).shape[-1], sorted(indices)
    if columns[-1] - columns[0] >= len(columns):
        raise CantImplementError("the columns that read a table are no neighbours")
    value = _gathered(_rows(outside, view), outside.width, [indices[x] for x in columns])
    if len(columns) < head:
        value = _shared(aten.constant_pad_nd.default, value, [columns[0], head - 1 - columns[-1]])
    if not outside.by_row:
        value = _shared(aten.reshape.default, value, [-1])
    own = nodes.value(outside.node)
    is_given = nodes.without_views(outside.node).op in ("placeholder", "get_attr")
    is_view = is_given and fake_value(value).untyped_storage() is own.untyped_storage()
    if is_view and shapes.is_contiguous(own):
        return value
    return _shared(aten.clone.default, value, memory_format=torch.contiguous_format)
