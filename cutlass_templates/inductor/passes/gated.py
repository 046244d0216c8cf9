"""Rewrites a GEMM on a stacked weight, whose result is cut in half, as a gated pair.

The two weights are views of the one, so nothing is copied.
"""

import contextlib
import operator
from dataclasses import dataclass

from torch.fx import Graph, Node

from cutlass_templates import compat
from cutlass_templates.errors import CantImplementError
from cutlass_templates.inductor.graph import effects, nodes, shapes
from cutlass_templates.inductor.graph.nodes import add_node, aten
from cutlass_templates.inductor.passes import sites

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


def unstack(graph: Graph, stacked: Stacked) -> tuple[Node, Node]:
    """Returns the two new GEMMs. Whatever else read the whole now reads their concatenation."""
    gemm, whole = stacked.gemm, stacked.chain[0]
    a, b = nodes.operands(gemm)
    width = nodes.value(gemm).shape[-1] // 2

    def half_of(node: Node, index: int) -> Node:
        return add_node(
            graph, gemm, aten.slice.Tensor, node, -1, index * width, (index + 1) * width
        )

    def product(index: int) -> Node:
        """addmm rounds once, and a product with its bias added afterwards twice."""
        weight, bias = half_of(b, index), stacked.bias and half_of(stacked.bias, index)
        if bias and whole is gemm:
            return add_node(graph, gemm, aten.addmm.default, bias, a, weight)
        result = add_node(graph, gemm, aten.mm.default, a, weight)
        return add_node(graph, gemm, aten.add.Tensor, result, bias) if bias else result

    with graph.inserting_before(whole):
        gate, up = product(0), product(1)
        joined = add_node(graph, gemm, aten.cat.default, [gate, up], -1)
    for node, (index, parent) in stacked.halves.items():
        replacement = (gate, up)[index]
        if parent is not whole:
            with graph.inserting_before(node):
                shape = [*parent.args[1][:-1], width]  # type: ignore[index,misc]
                replacement = add_node(graph, gemm, aten.reshape.default, replacement, shape)
        node.replace_all_uses_with(replacement)
    whole.replace_all_uses_with(joined)
    for node in (*stacked.halves, *reversed(stacked.chain), gemm, joined):
        if not node.users and not compat.is_erased(node):
            graph.erase_node(node)
    return (gate, up) if nodes.is_gemm(gate) else (gate.all_input_nodes[0], up.all_input_nodes[0])


def site_in(trial: Graph, gemm: Node) -> sites.Site | None:
    """Unstacks the GEMM in a copy of a graph, and gives what the pair would become."""
    stacked = find(gemm)
    return sites.of_stacked(unstack(trial, stacked)) if stacked else None


def trial_sites(graph: Graph) -> dict[Node, sites.Site]:
    """What each GEMM on a stacked weight would become. The sites are in a copy of the graph."""
    found = [gemm for gemm in nodes.gemms_in(graph) if find(gemm)]
    if not found:
        return {}
    trial, twins = nodes.copy_of(graph)
    result = {}
    for gemm in found:
        with contextlib.suppress(CantImplementError):
            if site := site_in(trial, twins[gemm]):
                result[gemm] = site
    return result
