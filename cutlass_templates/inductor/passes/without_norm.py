"""`WithoutNorm`: a graph in which a norm's work is handed to the GEMMs around it."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.fx import Node

from cutlass_templates.inductor.graph import nodes, norms, shapes
from cutlass_templates.inductor.graph.nodes import CONVERT, aten
from cutlass_templates.inductor.graph.norms import Deferred, RowNorm
from cutlass_templates.inductor.passes.temporary_edit import TemporaryEdit

#: A row-major weight is summed in slices of so many rows, and one kernel adds the slices of both
#: sums. Inductor would split them too, but finish each in a kernel of its own.
_SLICE_ROWS = 64


class WithoutNorm(TemporaryEdit):
    def __init__(self, norm: RowNorm, views: Sequence[Node], consumers: Sequence[Node]) -> None:
        super().__init__(consumers[0])
        self._norm, self._consumers = norm, consumers
        self._width: int = nodes.value(norm.input).shape[-1]
        self.replaced = sorted({*norm.nodes, *views})

    def __exit__(self, *error: object) -> None:
        for gemm in self._consumers:
            gemm.meta.pop(norms.LEFT_TO, None)
        super().__exit__(*error)

    def into_kernel(self) -> None:
        self._hand_over(self._norm.input, self._norm)

    def defer(self) -> list[Node]:
        """Gives the new nodes that are the producer's to compute.

        An RMSNorm's gain goes into A. A LayerNorm's goes into B: A would be rounded with its mean
        still in it, and the error would grow with that mean.
        """
        norm = self._norm
        gain = norm.gain and self._cast(norm.gain, torch.float32)
        first = len(self.added)
        x = self._cast(norm.input, torch.float32)
        is_scaled = gain and not norm.is_centred
        a = self._cast(self._with_gain(x, gain) if is_scaled else norm.input, torch.bfloat16)
        rows = self._add(aten.reshape.default, x, [-1, self._width])  # with one symbolic size
        terms = [self._add(aten.mul.Tensor, rows, rows), *[rows] * norm.is_centred]
        totals = [self._add(aten.sum.dim_IntList, each, [-1], True) for each in terms]
        produced = self.added[first:]
        self._hand_over(a, self._deferred(*totals))
        for gemm in self._consumers if norm.is_centred else ():
            self._fold_into_weight(gemm, gain)
        return produced

    def _add(self, target: object, *args: object) -> Node:
        return self.add(self._consumers[0], target, *args)

    def _cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if nodes.value(node).dtype == dtype else self._add(CONVERT, node, dtype)

    def _with_gain(self, x: Node, gain: Node | None) -> Node:
        """`gain + offset` would be a kernel of its own."""
        scaled, offset = self._add(aten.mul.Tensor, x, gain), self._norm.offset
        if not offset:
            return scaled
        rest = x if offset == 1 else self._add(aten.mul.Tensor, x, offset)
        return self._add(aten.add.Tensor, scaled, rest)

    def _deferred(self, *totals: Node) -> Deferred:
        """The consumers name the sums only in their meta, and an output needs a reader."""
        squares, *sums = (self._add(aten.reshape.default, each, [-1, 1]) for each in totals)
        if isinstance(eps := self._norm.eps, float):
            return Deferred(squares, 1 / self._width, eps, *sums)
        squares, *sums = (self._add(aten.mul.Tensor, x, 1 / self._width) for x in (squares, *sums))
        return Deferred(self._add(aten.add.Tensor, squares, eps), 1.0, 0.0, *sums)

    def _hand_over(self, a: Node, rest: Deferred | RowNorm) -> None:
        a = self._add(aten.reshape.default, a, [-1, self._width])
        for gemm in self._consumers:
            if (own := nodes.operands(gemm)[0]) is not a:
                self.redirect(own, a)
            gemm.meta[norms.LEFT_TO] = rest
        self.detach(*reversed(self.replaced))

    def _fold_into_weight(self, gemm: Node, gain: Node | None) -> None:
        """The mean cancels only against the sums of the very values that are multiplied."""

        def add(target: object, *args: object) -> Node:
            return self.add(gemm, target, *args)

        norm, b = self._norm, nodes.operands(gemm)[1]
        is_sliced = shapes.equal(nodes.value(b).stride(1), 1) and self._width % _SLICE_ROWS == 0
        depth = [self._width // _SLICE_ROWS, _SLICE_ROWS] if is_sliced else [self._width]

        def times(weight: Node, vector: Node) -> Node:
            return add(aten.mul.Tensor, weight, add(aten.reshape.default, vector, [*depth, 1]))

        folded = wide = add(CONVERT, b, torch.float32)
        if is_sliced:
            folded = wide = add(aten.reshape.default, wide, [*depth, -1])
        if gain:
            whole = add(aten.add.Tensor, gain, norm.offset) if norm.offset else gain
            narrow = add(CONVERT, times(wide, whole), torch.bfloat16)
            # By its bits, since Inductor would skip both casts of a round trip through bf16.
            bits = add(CONVERT, add(aten.view.dtype, narrow, torch.int16), torch.int32)
            folded = add(aten.view.dtype, add(aten.mul.Tensor, bits, 2**16), torch.float32)
            if is_sliced:
                narrow = add(aten.reshape.default, narrow, [self._width, -1])
            self.replace_input(gemm, b, narrow)
        terms = [folded, times(wide, norm.shift)] if norm.shift else [folded]
        totals = [add(aten.sum.dim_IntList, each, [-2]) for each in terms]
        if is_sliced:
            parts = add(aten.cat.default, totals) if norm.shift else totals[0]
            parts = add(aten.reshape.default, parts, [len(terms), depth[0], -1])
            both = add(aten.sum.dim_IntList, parts, [1])
            totals = [add(aten.select.int, both, 0, i) for i in range(len(terms))]
        gemm.meta[norms.LEFT_TO] = replace(
            gemm.meta[norms.LEFT_TO], weight_sums=totals[0], shift=norm.shift and totals[1]
        )
