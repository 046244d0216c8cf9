"""Copies a TF32 product's operands so that they are contiguous along K, where that can pay.

Hopper's tensor cores read TF32 only in that layout, and a backward pass has the others. cuBLAS is
slower on them: a little for an input's gradient, and about half as fast for a weight's.
"""

from collections.abc import Collection, Iterator

import torch
from torch.fx import Node

from cutlass_templates import compat
from cutlass_templates.inductor.fallback import runs_hoppers_kernels
from cutlass_templates.inductor.graph import nodes, shapes
from cutlass_templates.inductor.graph.nodes import aten
from cutlass_templates.inductor.passes import epilogue
from cutlass_templates.inductor.passes.rewrite import Rewrite
from cutlass_templates.inductor.passes.temporary_edit import TemporaryEdit
from cutlass_templates.inductor.task import Task
from cutlass_templates.runtime.tensors import allows_tf32, layout_of
from cutlass_templates.spec.problem import GemmProblem

#: Copying B takes as long as multiplying it by about this many rows, and A by as many columns.
_COPY_LINES = 500
#: By layout, the most that cuBLAS loses, as a share of the product's time.
_MAX_LOSS = {"rr": 0.2, "cr": 1.3}


def _layout_worth_copying(gemm: Node) -> str | None:
    """Inference is left out, since its symbolic M may later be too small to repay the copy."""
    if gemm.target not in (aten.mm.default, aten.addmm.default):
        return None
    a, b = nodes.operands(gemm)
    if nodes.value(a).dtype != torch.float32 or not allows_tf32():
        return None
    (m, k), (_, n) = (shapes.hints(nodes.value(each).shape) for each in (a, b))
    layout = layout_of(nodes.layout(a)[1], nodes.layout(b)[1])
    if layout not in _MAX_LOSS or not m * n * k or not compat.is_training(gemm.graph):
        return None
    cost = _COPY_LINES / m + _COPY_LINES / n * (layout == "cr")
    has_kernel = runs_hoppers_kernels(GemmProblem(m, n, k, "tf32", "rc"), nodes.value(a).device)
    return layout if cost < _MAX_LOSS[layout] and has_kernel else None


class _WithCopies(TemporaryEdit):
    def _contiguous(self, matrix: Node) -> Node:
        form = torch.contiguous_format
        return self.add(self._like, aten.clone.default, matrix, memory_format=form)

    def _transposed(self, matrix: Node) -> Node:
        return self.add(self._like, aten.permute.default, matrix, [1, 0])

    def edit(self, layout: str) -> Node:
        """Gives the GEMM that stands in for the user's."""
        gemm = self._like
        a, b = nodes.operands(gemm)
        a = self._contiguous(a) if layout == "cr" else a
        b = self._transposed(self._contiguous(self._transposed(b)))
        self.redirect(
            gemm, twin := self.add(gemm, gemm.target, *gemm.args[:-2], a, b, **gemm.kwargs)
        )
        return twin


def propose(gemm: Node, _rejected: Collection[Node] = ()) -> Iterator[Rewrite]:
    if not (layout := _layout_worth_copying(gemm)):
        return
    with _WithCopies(gemm) as edited:
        region = epilogue.region_of(edited.edit(layout))
        rewrite = edited.rewrite([epilogue.rewrite_of(Task(region.problem), [region])], [gemm])
    if epilogue.has_kernels(rewrite.calls[0]):
        yield rewrite
