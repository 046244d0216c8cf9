"""Finds again the products of one row that max-autotune has spelled as a sum, before we see them.

Each becomes an `mm` for the length of the pass. Those that stock keeps are then spelled out again.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from cutlass_templates import settings
from cutlass_templates.inductor import nodes, shapes
from cutlass_templates.inductor.fallback import runs_hoppers_kernels
from cutlass_templates.inductor.nodes import aten
from cutlass_templates.inductor.rewrite import add_node
from cutlass_templates.spec.problem import GemmProblem

_CONVERT = torch.ops.prims.convert_element_type.default
_ORIGINS = ("aten.mm.default", "aten.addmm.default")
_DTYPES = (torch.bfloat16, torch.float16)


def _inside(node: Any, target: Any, *others: Any) -> Any:
    """The first argument of a node that is `target(it, *others)`, or else None."""
    is_call = isinstance(node, Node) and node.target is target and not node.kwargs
    return node.args[0] if is_call and tuple(node.args[1:]) == others else None


def _without_views(node: Node) -> Node:
    while nodes.is_view(node):
        node = node.all_input_nodes[0]
    return node


def _is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target is _CONVERT


def _needs_a_kernel(a: Node) -> bool:
    """Stock computes a pointwise A inside the sum. We need a kernel that could store it anyway."""
    waiting, seen = [_without_views(a)], set()
    if not _is_pointwise(waiting[0]):
        return False
    for node in waiting:
        if node.target in nodes.GEMMS or nodes.is_reduction(node):
            return False
        if node not in seen and (_is_pointwise(node) or nodes.is_view(node)):
            seen.add(node)
            waiting += node.all_input_nodes
    return True


def _operands(total: Node) -> tuple[Node, Node] | None:
    """B has 16 bits. So had A, but Inductor may have dropped its cast."""
    product = _inside(total, aten.sum.dim_IntList, [1])
    origin = str(total.meta.get("original_aten"))  # the tracer stores a copy of the operator
    if origin not in _ORIGINS or not product:
        return None
    if product.target is not aten.mul.Tensor or len(product.users) > 1:
        return None
    a = _inside(product.args[0], aten.unsqueeze.default, 2)
    b = _inside(_inside(product.args[1], aten.unsqueeze.default, 0), _CONVERT, torch.float32)
    if not a or not b or nodes.value(b).dtype not in _DTYPES:
        return None
    a = _inside(a, _CONVERT, torch.float32) or a
    # Stock never stores a weight that is computed, as one that is dequantised or gathered is.
    is_stored = _without_views(b).op in ("placeholder", "get_attr")
    if not is_stored or not shapes.equal(nodes.value(a).shape[0], 1):
        return None
    weight = nodes.value(b)
    if not runs_hoppers_kernels(GemmProblem(1, 1, 1, weight.dtype), weight.device):
        return None
    return (a, b) if settings.force() or not _needs_a_kernel(a) else None


def _erase_unused(graph: Graph, last: Iterable[Node], kept: Iterable[Node]) -> None:
    waiting = list(last)
    for node in waiting:
        if not node.users and not node._erased and node not in kept:
            waiting += node.all_input_nodes
            graph.erase_node(node)


def recompose(graph: Graph) -> None:
    narrowed: dict[tuple[Node, torch.dtype], Node] = {}  # siblings must read the same A
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        if (found := _operands(total)) is None:
            continue
        a, b = found
        dtype, add = nodes.value(b).dtype, partial(add_node, graph, total)
        with graph.inserting_before(total):
            if nodes.value(a).dtype != dtype:
                if (a, dtype) not in narrowed:
                    narrowed[a, dtype] = add(_CONVERT, a, dtype)
                a = narrowed[a, dtype]
            gemm = add(aten.mm.default, a, b)
            wide = add(_CONVERT, gemm, torch.float32)
        gemm.meta[nodes.WAS_A_SUM] = True
        casts = [user for user in total.users if _inside(user, _CONVERT, dtype)]
        for cast in casts:
            cast.replace_all_uses_with(gemm)
        total.replace_all_uses_with(wide)
        _erase_unused(graph, (*casts, total, wide), (*found, gemm))


def decompose(graph: Graph) -> None:
    for gemm in [node for node in graph.nodes if node.meta.get(nodes.WAS_A_SUM)]:
        add = partial(add_node, graph, gemm)
        with graph.inserting_before(gemm):
            a, b = (
                add(aten.unsqueeze.default, add(_CONVERT, operand, torch.float32), dim)
                for operand, dim in zip(nodes.operands(gemm), (2, 0), strict=True)
            )
            total = add(aten.sum.dim_IntList, add(aten.mul.Tensor, a, b), [1])
            gemm.replace_all_uses_with(add(_CONVERT, total, nodes.value(gemm).dtype))
        total.meta["original_aten"] = aten.mm.default  # it names the kernel
        graph.erase_node(gemm)
