"""Takes back the rows of zeros that Inductor has added to a GEMM's A, for the length of the pass.

Our kernels need none, and they keep Q from its siblings and any GEMM from its epilogue. Padding of
N or K stays, since it also aligns the rows that other kernels read.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch.fx import Graph, Node

from cutlass_templates.inductor import report
from cutlass_templates.inductor.graph import effects, nodes, shapes
from cutlass_templates.inductor.graph.nodes import aten


def _padded_rows(gemm: Node) -> int:
    """For `mm(pad(a), b)[:rows of a]`, with any bias that is the same for all rows. Or else 0."""
    if gemm.target not in (aten.mm.default, aten.addmm.default) or len(gemm.users) != 1:
        return 0
    (pad, b), (cut,) = nodes.operands(gemm), gemm.users
    if pad.target is not aten.constant_pad_nd.default or cut.target is not aten.slice.Tensor:
        return 0
    a, amounts = nodes.value(pad.all_input_nodes[0]), pad.args[1]
    if not isinstance(amounts, Sequence) or list(amounts[:-1]) != [0, 0, 0] or pad is b:
        return 0
    bias = nodes.value(gemm.all_input_nodes[0]) if gemm.target is aten.addmm.default else None
    result = nodes.value(cut)
    if (
        isinstance(rows := amounts[-1], int)
        and isinstance(a.shape[0], int)
        and shapes.is_contiguous(a)
        and (bias is None or shapes.equal((1, 1, *bias.shape)[-2], 1))
        and shapes.same_shape(result.shape, (a.shape[0], nodes.value(gemm).shape[1]))
        and shapes.equal(result.storage_offset(), 0)
        and shapes.is_contiguous(result)
        and effects.are_together([pad, gemm, cut])
    ):
        return max(rows, 0)
    return 0


def remove(graph: Graph) -> list[Node]:
    """Gives the GEMMs that it has unpadded."""
    unpadded = []
    for old in nodes.gemms_in(graph):
        if rows := _padded_rows(old):
            (pad, b), (cut,) = nodes.operands(old), old.users
            args = (*old.args[:-2], pad.args[0], b)
            with graph.inserting_before(old):
                unpadded.append(nodes.add_node(graph, old, old.target, *args, **old.kwargs))
            unpadded[-1].meta[nodes.PADDED_ROWS] = rows
            cut.replace_all_uses_with(unpadded[-1])
            nodes.erase_unused((cut, old, pad))
    return unpadded


def padded(gemm: Node, args: Sequence[Any], add: Callable[..., Any]) -> Any:
    """The GEMM as Inductor wrote it, on these arguments. `add` makes each operation."""
    *bias, a, b = args
    a = add(aten.constant_pad_nd.default, a, [0, 0, 0, gemm.meta[nodes.PADDED_ROWS]])
    whole = add(gemm.target, *bias, a, b, **gemm.kwargs)
    return add(aten.slice.Tensor, whole, 0, 0, nodes.value(gemm).shape[0])


def restore(gemms: Iterable[Node]) -> None:
    for gemm in [each for each in gemms if nodes.PADDED_ROWS in each.meta]:
        with gemm.graph.inserting_before(gemm):
            cut = padded(gemm, gemm.args, partial(nodes.add_node, gemm.graph, gemm))
        report.hand_over(gemm, cut.all_input_nodes[0])
        gemm.replace_all_uses_with(cut)
        gemm.graph.erase_node(gemm)
