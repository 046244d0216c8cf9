"""A GEMM whose result is cut along N, as that of a stacked weight is, shown as one for each part.

The parts' weights are views of the one, so nothing is copied.
"""

import operator
from dataclasses import dataclass, replace

from torch.fx import Node

from cutlass_templates.inductor.graph import effects, nodes, norms, quantized, shapes
from cutlass_templates.inductor.graph.nodes import aten
from cutlass_templates.inductor.passes.temporary_edit import TemporaryEdit

_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)


@dataclass(frozen=True)
class Stacked:
    gemm: Node
    bias: Node | None
    #: The GEMM with its bias, then the reshapes and splits between that and the parts.
    chain: tuple[Node, ...]
    #: Each node that is a part: its columns, and the view that it is cut from.
    parts: dict[Node, tuple[range, Node]]

    @property
    def columns(self) -> list[range]:
        return sorted({own for own, _ in self.parts.values()}, key=lambda own: own.start)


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


def _columns(node: Node, parent: Node) -> range | None:
    part, whole = nodes.value(node), nodes.value(parent)
    if not shapes.same_shape(part.shape[:-1], whole.shape[:-1]):
        return None
    start, width = part.storage_offset() - whole.storage_offset(), part.shape[-1]
    step = part.stride(-1)
    is_known = all(isinstance(x, int) for x in (start, width, step)) and step > 0
    return range(start, start + width * step, step) if is_known else None


def find(gemm: Node) -> Stacked | None:
    """For a dense GEMM, whose parts are runs of columns."""
    if gemm.target not in nodes.DENSE_GEMMS or nodes.value(gemm).dim() != 2:
        return None
    if quantized.is_quantized(gemm) or (biased := _biased(gemm)) is None:
        return None
    found = cut_up(gemm, *biased)
    return found if found and found.columns[0].step == 1 else None


def cut_up(gemm: Node, whole: Node, bias: Node | None = None) -> Stacked | None:
    """None unless `whole` is cut into several runs of columns, or into the even and the odd."""
    if not isinstance(n := nodes.value(gemm).shape[-1], int):
        return None
    views = [whole]
    splits: list[Node] = []
    parts: dict[Node, tuple[range, Node]] = {}
    for view in views:
        for user in view.users:
            cut = [user] if user.target is aten.slice.Tensor else []
            if user.target in _SPLITS:
                splits.append(user)
                cut = [each for each in user.users if each.target is operator.getitem]
            elif nodes.is_reshape(user) and shapes.same_shape(nodes.value(user).shape[-1:], [n]):
                views.append(user)
            for part in cut:
                if not (columns := _columns(part, view)):
                    return None
                parts[part] = (columns, view)
    found = Stacked(gemm, bias, (*views, *splits), parts)
    starts, stops = [x.start for x in found.columns], [x.stop for x in found.columns]
    are_runs = [*starts, n] == [0, *stops] and all(x.step == 1 for x in found.columns)
    if len(starts) < 2 or not (are_runs or found.columns == [range(0, n, 2), range(1, n, 2)]):
        return None
    return found if effects.are_together([gemm, *views, *parts]) else None


class Unstacked(TemporaryEdit):
    """The graph with a GEMM for each part, in place of the one."""

    def __init__(self, stacked: Stacked) -> None:
        super().__init__(stacked.gemm)
        self._stacked = stacked
        self.replaced: tuple[Node, ...] = (stacked.gemm, stacked.chain[0])

    def edit(self) -> list[Node]:
        """Gives the GEMMs, in the order of their columns."""
        stacked, whole = self._stacked, self._stacked.chain[0]
        gemms, parts = zip(*map(self._product, stacked.columns), strict=True)
        products = dict(zip(stacked.columns, parts, strict=True))
        for node, (columns, parent) in stacked.parts.items():
            part = products[columns]
            if parent is not whole:
                shape = [*parent.args[1][:-1], len(columns)]  # type: ignore[index,misc]
                part = self.add(node, aten.reshape.default, part, shape)
            self.redirect(node, part)
        self.detach(*stacked.parts, *reversed(stacked.chain))
        if whole.users:
            self.redirect(whole, self.add(whole, aten.cat.default, [*products.values()], -1))
        self.detach(*sorted(self.replaced, reverse=True))
        for each, columns in zip(gemms, products, strict=True):
            each.meta[norms.LEFT_TO] = self._norm(each, columns)
        return list(gemms)

    def _cut(self, before: Node, whole: Node | None, columns: range) -> Node | None:
        return whole and self.add(before, aten.slice.Tensor, whole, -1, columns.start, columns.stop)

    def _norm(self, part: Node, columns: range) -> norms.Deferred | norms.RowNorm | None:
        if not isinstance(norm := norms.left_to(self._stacked.gemm), norms.Deferred):
            return norm
        weight_sums, shift = (self._cut(part, x, columns) for x in (norm.weight_sums, norm.shift))
        return replace(norm, weight_sums=weight_sums, shift=shift)

    def _product(self, columns: range) -> tuple[Node, Node]:
        """A part's GEMM, and the part. addmm rounds once, and a later addition twice."""
        gemm, whole = self._stacked.gemm, self._stacked.chain[0]
        a, b = nodes.operands(gemm)
        weight, bias = (self._cut(whole, x, columns) for x in (b, self._stacked.bias))
        if bias and whole is gemm:
            return (result := self.add(whole, aten.addmm.default, bias, a, weight)), result
        result = self.add(whole, aten.mm.default, a, weight)
        return result, self.add(whole, aten.add.Tensor, result, bias) if bias else result
