"""Gated fusion for a stacked weight: a GEMM whose result is cut in half becomes a gated pair.

The two weights are views of the one, so nothing is copied.
"""

import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from torch.fx import Node

from cutlass_templates.compat import config
from cutlass_templates.inductor.graph import effects, nodes, shapes
from cutlass_templates.inductor.graph.nodes import aten
from cutlass_templates.inductor.passes import epilogue, matcher
from cutlass_templates.inductor.passes.rewrite import Rewrite
from cutlass_templates.inductor.passes.temporary_edit import TemporaryEdit
from cutlass_templates.inductor.task import Task

_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)


@dataclass(frozen=True)
class Stacked:
    gemm: Node
    bias: Node | None
    #: The GEMM with its bias, then the reshapes and splits between that and the halves.
    chain: tuple[Node, ...]
    #: Each node that is a half: which one it is, and the view that it is cut from.
    halves: dict[Node, tuple[int, Node]]


def _biased(gemm: Node) -> tuple[Node, Node | None] | None:
    """The product with its bias, and that bias. Inductor may have taken addmm apart."""
    if gemm.target is aten.addmm.default:
        whole, bias = gemm, gemm.args[0]
    elif [user.target for user in gemm.users] == [aten.add.Tensor]:
        (whole,) = gemm.users
        bias = whole.args[whole.args[0] is gemm]
    else:
        return gemm, None
    vector = nodes.value(bias) if isinstance(bias, Node) else None
    result = nodes.value(gemm)
    if whole.kwargs or vector is None or vector.dtype != result.dtype:
        return None
    assert isinstance(bias, Node)
    return (whole, bias) if shapes.same_shape(vector.shape, result.shape[-1:]) else None


def _which_half(node: Node, parent: Node, width: int) -> int | None:
    part, whole = nodes.value(node), nodes.value(parent)
    if not shapes.same_shape(part.shape, (*whole.shape[:-1], width)):
        return None
    if not shapes.equal(part.stride(-1), 1):
        return None
    offset = part.storage_offset() - whole.storage_offset()
    return next((i for i in (0, 1) if shapes.equal(offset, i * width)), None)


def find(gemm: Node) -> Stacked | None:
    """Only pointwise operations may read a half, since it will no longer be a view of the whole."""
    n = nodes.value(gemm).shape[-1]
    if gemm.target not in nodes.DENSE_GEMMS:
        return None
    if nodes.value(gemm).dim() != 2 or not isinstance(n, int) or n % 2:
        return None
    if (biased := _biased(gemm)) is None:
        return None
    views = [biased[0]]
    splits: list[Node] = []
    halves: dict[Node, tuple[int, Node]] = {}
    for view in views:
        for user in view.users:
            parts = [user] if user.target is aten.slice.Tensor else []
            if user.target in _SPLITS:
                splits.append(user)
                parts = [each for each in user.users if each.target is operator.getitem]
            elif nodes.is_reshape(user) and shapes.same_shape(nodes.value(user).shape[-1:], [n]):
                views.append(user)
            for part in parts:
                half = _which_half(part, view, n // 2)
                if half is None or not all(map(nodes.is_pointwise, part.users)):
                    return None
                halves[part] = (half, view)
    if {half for half, _ in halves.values()} != {0, 1}:
        return None
    if not effects.are_together([gemm, *views, *halves]):
        return None
    return Stacked(gemm, biased[1], (*views, *splits), halves)


class _Unstacked(TemporaryEdit):
    """The graph with two GEMMs in place of the one."""

    def __init__(self, stacked: Stacked) -> None:
        super().__init__(stacked.gemm)
        self._stacked = stacked

    def edit(self) -> list[Node]:
        """Gives the two GEMMs."""
        stacked, whole = self._stacked, self._stacked.chain[0]
        width = nodes.value(whole).shape[-1] // 2
        pair = [self._product(index * width, (index + 1) * width) for index in (0, 1)]
        for node, (index, parent) in stacked.halves.items():
            half = pair[index]
            if parent is not whole:
                shape = [*parent.args[1][:-1], width]  # type: ignore[index,misc]
                half = self.add(node, aten.reshape.default, half, shape)
            self.redirect(node, half)
        self.detach(*stacked.halves, *reversed(stacked.chain))
        if whole.users:
            self.redirect(whole, self.add(whole, aten.cat.default, pair, -1))
        self.detach(whole, stacked.gemm)
        return [each if nodes.is_gemm(each) else each.all_input_nodes[0] for each in pair]

    def _product(self, start: int, end: int) -> Node:
        """addmm rounds once, and a product with its bias added afterwards twice."""
        gemm, whole = self._stacked.gemm, self._stacked.chain[0]
        a, b = nodes.operands(gemm)
        weight, bias = (
            x and self.add(whole, aten.slice.Tensor, x, -1, start, end)
            for x in (b, self._stacked.bias)
        )
        if bias and whole is gemm:
            return self.add(whole, aten.addmm.default, bias, a, weight)
        result = self.add(whole, aten.mm.default, a, weight)
        return self.add(whole, aten.add.Tensor, result, bias) if bias else result


def _rewrite(stacked: Stacked, edited: _Unstacked) -> Rewrite | None:
    """The epilogue pass's rewrite of the pair, in terms of the user's own nodes."""
    if not (region := matcher.match_all(edited.edit(), config.emulate_precision_casts)):
        return None
    cat, packed = epilogue.packing_cat(region)
    task = Task(region.problem, is_stacked=True, packed=packed)
    inner = epilogue.rewrite_of(task, [region], cat, edited.read, [stacked.gemm])
    edited.results.update(inner.results)
    inside = {*region.members, *edited.added}
    escaping = {
        x: edited.read(new) for x, new in edited.stand_ins.items() if new.users.keys() - inside
    }
    members = [node for node in region.members if node not in edited.added]
    own = {node: value for node, value in inner.results.items() if node not in edited.added}
    subgraph = tuple(dict.fromkeys([stacked.gemm, stacked.chain[0], *members]))
    return Rewrite(subgraph, inner.calls, own | escaping)


def propose(gemm: Node, rejected: Collection[Node] = ()) -> Iterator[Rewrite]:
    if stacked := find(gemm):
        with _Unstacked(stacked) as edited:
            rewrite = _rewrite(stacked, edited)
        yield from filter(None, [rewrite])
