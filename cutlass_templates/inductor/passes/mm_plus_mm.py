"""Takes Inductor's `mm_plus_mm` apart, so that the passes can see its two GEMMs."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from cutlass_templates import compat
from cutlass_templates.errors import CantImplementError
from cutlass_templates.inductor.graph import nodes, shapes
from cutlass_templates.inductor.graph.nodes import aten
from cutlass_templates.inductor.passes import sums

_NAMES = ("mat1", "mat2", "mat3", "mat4")


class _Parts(NamedTuple):
    #: Inductor's lowering.
    target: Any
    gemms: tuple[Node, Node]
    total: Node


def _split(node: Node) -> _Parts:
    """As Inductor would run it on cuBLAS: with equal K the second GEMM adds, or else a kernel."""
    graph, alpha = node.graph, compat.mm_plus_mm_alpha(node)
    a, b, c, d = (node.kwargs[name] for name in _NAMES)
    assert isinstance(b, Node) and isinstance(d, Node)
    left, right = nodes.value(b), nodes.value(d)
    with graph.inserting_before(node):
        first = nodes.add_node(graph, node, aten.mm.default, a, b)
        if alpha == 1 and left.dtype == right.dtype and shapes.same_shape(left.shape, right.shape):
            total = second = nodes.add_node(graph, node, aten.addmm.default, first, c, d)
        else:
            second = nodes.add_node(graph, node, aten.mm.default, c, d)
            kwargs = {} if alpha == 1 else {"alpha": alpha}
            total = nodes.add_node(graph, node, aten.add.Tensor, first, second, **kwargs)
    for each in (first, second, total):
        each.meta = node.meta | each.meta
    node.replace_all_uses_with(total)
    graph.erase_node(node)
    return _Parts(node.target, (first, second), total)


def _join(parts: _Parts) -> None:
    target, gemms, total = parts
    operands = (x for gemm in gemms for x in nodes.operands(gemm))
    with total.graph.inserting_before(total):
        node = total.graph.call_function(target, (), dict(zip(_NAMES, operands, strict=True)))
    node.meta = dict(total.meta)
    total.replace_all_uses_with(node)
    nodes.erase_unused([*gemms, total])


def keep_alphas(graph: Graph) -> None:
    """The pattern drops the `alpha` of `torch.add`, and our backend turns it on in every mode."""
    for node in [x for x in graph.nodes if compat.mm_plus_mm_alpha(x) not in (None, 1)]:
        _split(node)


def split(graph: Graph, require: Callable[[Node], None]) -> list[Node]:
    """Gives the new GEMMs. `require` is the policy's.

    A node that we have no sum for stays whole, since Triton has a template for it.
    """
    found = []
    for node in [x for x in graph.nodes if compat.mm_plus_mm_alpha(x) == 1]:
        with contextlib.suppress(CantImplementError):
            require(node)
            found.append(_split(node))
    for parts in [each for each in found if not sums.is_in_a_sum(each.gemms[0])]:
        _join(parts)
    return [gemm for parts in found for gemm in parts.gemms if not compat.is_erased(gemm)]
