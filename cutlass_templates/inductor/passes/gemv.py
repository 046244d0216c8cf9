"""Finds again the products of one row that max-autotune has spelled as a sum, before we see them.

Each becomes an `mm` for the length of the pass. Those that we leave are then spelled out again.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from cutlass_templates.inductor.fallback import runs_hoppers_kernels
from cutlass_templates.inductor.graph import effects, nodes, rounding, shapes
from cutlass_templates.inductor.graph.nodes import CONVERT, add_node, aten
from cutlass_templates.inductor.passes import quantized
from cutlass_templates.inductor.task import Task
from cutlass_templates.spec.problem import GemmProblem

_ORIGINS = ("mm", "addmm")


def _inside(node: Any, target: Any, *others: Any) -> Any:
    """The first argument of a node that is `target(it, *others)`, or else None."""
    is_call = isinstance(node, Node) and node.target is target and not node.kwargs
    return node.args[0] if is_call and tuple(node.args[1:]) == others else None


def _needs_a_kernel(a: Node) -> bool:
    """Inductor computes a pointwise A inside the sum. We need a kernel that stores it anyway."""
    waiting, seen = [nodes.without_views(a)], set()
    if not nodes.is_elementwise(waiting[0]):
        return False
    for node in waiting:
        if node.target in nodes.GEMMS or nodes.is_reduction(node):
            return False
        if node not in seen and (nodes.is_elementwise(node) or nodes.is_view(node)):
            seen.add(node)
            waiting += node.all_input_nodes
    return True


def _was_narrow(total: Node, wide_b: Node) -> bool:
    """Whether the user's own product had the type that `wide_b` widens.

    An fp32 product of widened operands looks the same, but for who made the casts. A cast proves
    nothing once Inductor has merged it with an equal one, or with the one before it, which renames
    it.
    """
    is_merged = len(wide_b.users) > 1 or wide_b.name.startswith("convert_element_type_default")
    is_shared = len(next(iter(wide_b.users)).users) > 1
    is_cast = {user.target is CONVERT and user.args[1] in rounding.NARROW for user in total.users}
    return (
        nodes.origin(wide_b) in _ORIGINS and not is_merged and not is_shared and len(is_cast) == 1
    )


def _product_type(total: Node, wide_a: Node, wide_b: Node) -> torch.dtype | None:
    """Where B is decoded, Inductor may have merged its cast away. Any other of the mm's will do."""

    def is_mms(cast: Node) -> bool:
        is_own = cast.target is CONVERT and nodes.origin(cast) in _ORIGINS
        return is_own and not cast.name.startswith("convert_element_type_default")

    widened = (x for x in (wide_a, wide_b) if is_mms(x) and len(x.users) == 1)
    found = {
        nodes.value(x.all_input_nodes[0]).dtype
        for x in widened
        if len(next(iter(x.users)).users) == 1
    }
    if all(map(is_mms, total.users)):
        found |= {nodes.value(x).dtype for x in total.users}
    is_mixed = len({x.target is CONVERT and x.args[1] in rounding.NARROW for x in total.users}) > 1
    return None if is_mixed or len(found) != 1 else found.pop()


def _decoded(total: Node, wide_a: Node, wide_b: Node) -> tuple[Node, Node, torch.dtype] | None:
    """The operands and the type of a product whose B our kernel can decode."""
    a, b = (_inside(x, CONVERT, torch.float32) or x for x in (wide_a, wide_b))
    if (dtype := _product_type(total, wide_a, wide_b)) not in rounding.NARROW:
        return None
    assert dtype
    return (a, b, dtype) if quantized.can_decode(a, b, dtype) else None


def _stored(total: Node, wide_a: Node, wide_b: Node) -> tuple[Node, Node, torch.dtype] | None:
    """B has 16 bits. So had A, but Inductor may have dropped its cast."""
    b = _inside(wide_b, CONVERT, torch.float32)
    if not b or nodes.value(b).dtype not in rounding.NARROW or not _was_narrow(total, wide_b):
        return None
    # Inductor never stores a weight that is computed, as one that is gathered is.
    if nodes.without_views(b).op not in ("placeholder", "get_attr"):
        return None
    return _inside(wide_a, CONVERT, torch.float32) or wide_a, b, nodes.value(b).dtype


def _operands(total: Node) -> tuple[Node, Node, torch.dtype] | None:
    product = _inside(total, aten.sum.dim_IntList, [1])
    if nodes.origin(total) not in _ORIGINS or not product:
        return None
    if product.target is not aten.mul.Tensor or len(product.users) > 1:
        return None
    wide_a = _inside(product.args[0], aten.unsqueeze.default, 2)
    wide_b = _inside(product.args[1], aten.unsqueeze.default, 0)
    if not wide_a or not wide_b or not shapes.equal(nodes.value(wide_a).shape[0], 1):
        return None
    found = _stored(total, wide_a, wide_b) or _decoded(total, wide_a, wide_b)
    if not found or not effects.are_together([product, total]):
        return None
    if rounding.is_magnified(total):  # another copy of it may stay a sum, which nothing rounds
        return None
    a, b, dtype = found
    if not runs_hoppers_kernels(problem := GemmProblem(1, 1, 1, dtype), nodes.value(b).device):
        return None
    return found if Task(problem).is_forced or not _needs_a_kernel(a) else None


def _is_none_of(kept: Iterable[Node], node: Node) -> bool:
    return node not in kept


def recompose(graph: Graph) -> None:
    narrowed: dict[object, Node] = {}  # siblings must read the same A
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        if (found := _operands(total)) is None:
            continue
        (a, b, dtype), add = found, partial(add_node, graph, total)
        with graph.inserting_before(total):
            if nodes.value(a).dtype != dtype:
                if (key := (a, dtype, effects.place(total))) not in narrowed:
                    narrowed[key] = add(CONVERT, a, dtype)
                a = narrowed[key]
            gemm = add(
                aten.mm.default, a, b if nodes.value(b).dtype == dtype else add(CONVERT, b, dtype)
            )
            wide = add(CONVERT, gemm, torch.float32)
        gemm.meta[nodes.WAS_A_SUM] = True
        casts = [user for user in total.users if _inside(user, CONVERT, dtype)][:1]
        for cast in casts:  # any other stays a tensor of its own
            cast.replace_all_uses_with(gemm)
        total.replace_all_uses_with(wide)
        nodes.erase_from((*casts, total, wide), partial(_is_none_of, (*found[:2], gemm)))


def decompose(graph: Graph) -> None:
    """Where ours would round A and the product, so do these: another copy may run on ours."""
    for gemm in [node for node in graph.nodes if node.meta.get(nodes.WAS_A_SUM)]:
        add = partial(add_node, graph, gemm)
        with graph.inserting_before(gemm):
            a, b = (add(CONVERT, operand, torch.float32) for operand in nodes.operands(gemm))
            factors = add(aten.unsqueeze.default, a, 2), add(aten.unsqueeze.default, b, 0)
            total = add(aten.sum.dim_IntList, add(aten.mul.Tensor, *factors), [1])
            gemm.replace_all_uses_with(result := add(CONVERT, total, nodes.value(gemm).dtype))
        if not rounding.may_skip(gemm):
            a.meta[rounding.BARRIER] = result.meta[rounding.BARRIER] = True
        total.meta["original_aten"] = aten.mm.default  # it names the kernel
        graph.erase_node(gemm)
