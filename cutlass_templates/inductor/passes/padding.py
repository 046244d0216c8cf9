"""Takes back the zeros that Inductor has added to a GEMM's M or N, for the length of the pass.

Our kernels need none. They cost a copy of A or of the weight in each call, and keep Q from its
siblings and any GEMM from its epilogue. Padding of K stays, since it aligns the operands' rows.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from cutlass_templates import compat
from cutlass_templates.inductor import report
from cutlass_templates.inductor.autotune import subgraph_text
from cutlass_templates.inductor.graph import effects, nodes, shapes
from cutlass_templates.inductor.graph.nodes import aten

_PAD = aten.constant_pad_nd.default
#: In the meta of a graph's inputs, which a copy of the graph keeps.
_HAS_FREE_OUTPUTS = "cutlass_templates_has_free_outputs"


def free_outputs(graph: Graph) -> None:
    """For a graph whose results only the user's code reads, which expects eager's strides.

    A backward graph, or the graph around a subgraph, is compiled for the padded ones.
    """
    for node in graph.find_nodes(op="placeholder"):
        node.meta[_HAS_FREE_OUTPUTS] = True


def _zeros_in(gemm: Node, side: int) -> int:
    """For `mm(pad(a), b)[:rows]` on side 0, or `mm(a, pad(b))[:, :columns]` on side 1. Or 0."""
    if gemm.target not in (aten.mm.default, aten.addmm.default) or len(gemm.users) != 1:
        return 0
    pad, other, (cut,) = nodes.operands(gemm)[side], nodes.operands(gemm)[1 - side], gemm.users
    if pad.target is not _PAD or cut.target is not aten.slice.Tensor or pad is other:
        return 0
    if not isinstance(amounts := pad.args[1], Sequence) or len(amounts) != 4:
        return 0
    others = list(amounts)
    zeros = others.pop(3 - 2 * side)  # they start from the last dimension
    operand, whole, result = map(nodes.value, (pad.all_input_nodes[0], gemm, cut))
    sizes = list(whole.shape)
    sizes[side] = operand.shape[side]
    if (
        isinstance(zeros, int)
        and others == [0, 0, 0]
        and all(isinstance(size, int) for size in (sizes[0], sizes[side]))
        and shapes.is_contiguous(operand, by_columns=bool(side))
        and shapes.same_shape(result.shape, sizes)
        and shapes.equal(result.storage_offset(), 0)
        and all(
            shapes.equal(size, 1) or shapes.equal(own, step)
            for size, own, step in zip(sizes, result.stride(), whole.stride(), strict=True)
        )
        and effects.are_together([pad, gemm, cut])
    ):
        return max(zeros, 0)
    return 0


def _without_rows(gemm: Node) -> tuple[Any, ...] | None:
    """Its arguments, if any bias is the same for all rows."""
    *bias, pad, b = list[Any](gemm.args)
    if bias and not shapes.equal((1, 1, *nodes.value(bias[0]).shape)[-2], 1):
        return None
    return (*bias, pad.args[0], b)


def _takes_any_strides(reader: Node) -> bool:
    """Inductor's own kernels do. A library call may be slower on rows that are not aligned."""
    if reader.op == "output":
        inputs = reader.graph.find_nodes(op="placeholder")
        return any(_HAS_FREE_OUTPUTS in each.meta for each in inputs)
    is_own = subgraph_text.is_neighbour_op(reader.target) and reader.target is not aten.view.dtype
    return is_own or nodes.op_name(reader) in ("argmax", "gather")


def _without_columns(gemm: Node) -> tuple[Any, ...] | None:
    """Its arguments, if nothing else needs the padded weight, or the result's strides."""
    *bias, a, pad = list[Any](gemm.args)
    readers = (x for view in nodes.reached(gemm.users, nodes.is_view) for x in view.users)
    if len(pad.users) > 1 or not all(map(_takes_any_strides, readers)):
        return None
    if shapes.equal(nodes.value(pad.args[0]).shape[1], 1):
        return None  # a GEMV
    if bias and _has_columns(nodes.value(bias[0]).shape):
        whole, width = bias[0], nodes.value(pad.args[0]).shape[1]
        is_appended = whole.target is _PAD and not any(whole.args[1][::2])
        if whole.target is not aten.cat.default and not is_appended:
            return None
        bias = whole.all_input_nodes[:1]
        found, wanted = nodes.value(bias[0]), nodes.value(whole)
        if found.dtype != wanted.dtype or not shapes.same_shape(
            found.shape, (*wanted.shape[:-1], width)
        ):
            return None
    return (*bias, a, pad.args[0])


def _has_columns(bias_shape: Sequence[Any]) -> bool:
    return not shapes.equal((1, *bias_shape)[-1], 1)


def _replace(old: Node, new: Node) -> None:
    """The views of it follow its strides, also those that the graph returns."""
    old.replace_all_uses_with(new)
    views = sorted(nodes.reached([new], nodes.is_view))
    before = {view: nodes.value(view) for view in views} | {new: nodes.value(old)}
    for view in views[1:]:
        target: Any = view.target
        args, kwargs = map_arg((view.args, view.kwargs), lambda each: each.meta["val"])
        with nodes.value(new).fake_mode:
            view.meta["val"] = target(*args, **kwargs)

    def revised(node: Node, strides: Any) -> Any:
        is_stale = node in before and shapes.same_shape(strides, before[node].stride())
        return nodes.value(node).stride() if is_stale else strides

    compat.update_output_strides(new.graph, revised)


def _unpad(old: Node, side: int) -> Node:
    """Gives the GEMM that stands in its place, which may be the same."""
    zeros = _zeros_in(old, side)
    if not zeros or not (args := (_without_rows, _without_columns)[side](old)):
        return old
    with old.graph.inserting_before(old):
        new = nodes.add_node(old.graph, old, old.target, *args, **old.kwargs)
    rows, _ = old.meta.get(nodes.PADDING, (0, 0))
    new.meta[nodes.PADDING] = (rows, zeros) if side else (zeros, 0)
    (cut,) = old.users
    _replace(cut, new)
    nodes.erase_from([cut], nodes.is_pure_tensor)
    return new


def remove(graph: Graph) -> list[Node]:
    """Gives the GEMMs that it has unpadded."""
    gemms = [_unpad(_unpad(gemm, side=0), side=1) for gemm in nodes.gemms_in(graph)]
    return [gemm for gemm in gemms if nodes.PADDING in gemm.meta]


def padded(gemm: Node, args: Sequence[Any], add: Callable[..., Any]) -> Any:
    """The GEMM as Inductor wrote it, on these arguments. `add` makes each operation."""
    (*bias, a, b), (rows, columns) = args, gemm.meta[nodes.PADDING]
    if rows:
        a = add(_PAD, a, [0, 0, 0, rows])
    if columns:
        b = add(_PAD, b, [0, columns, 0, 0])
        if bias and _has_columns(nodes.value(gemm.all_input_nodes[0]).shape):
            bias = [add(_PAD, bias[0], [0, columns])]
    result = add(gemm.target, *bias, a, b, **gemm.kwargs)
    for dim, zeros in enumerate((rows, columns)):
        if zeros:
            result = add(aten.slice.Tensor, result, dim, 0, nodes.value(gemm).shape[dim])
    return result


def restore(gemms: Iterable[Node]) -> None:
    for gemm in [each for each in gemms if nodes.PADDING in each.meta]:
        with gemm.graph.inserting_before(gemm):
            cut = padded(gemm, gemm.args, partial(nodes.add_node, gemm.graph, gemm))
        report.hand_over(gemm, nodes.without_views(cut))
        _replace(gemm, cut)
        gemm.graph.erase_node(gemm)
