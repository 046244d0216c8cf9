"""Marks each `mm` whose B our kernel can decode itself, so that the passes take it as quantised."""

import contextlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from cutlass_templates import compat
from cutlass_templates.errors import CantImplementError
from cutlass_templates.inductor.graph import nodes, products, quantized, rounding, shapes
from cutlass_templates.inductor.graph.nodes import CONVERT, aten


def can_decode(a: Node, b: Node, dtype: torch.dtype) -> bool:
    """Whether our kernel could multiply these two, once they are cast to that type."""
    with contextlib.suppress(CantImplementError):
        return bool(products.quantized_problem(a, quantized.decoded(b, dtype), dtype))
    return False


def mark(graph: Graph) -> list[Node]:
    """Any other stays a dense GEMM, of the weight that Inductor decodes for it."""
    plain = (x for x in nodes.gemms_in(graph) if x.target in (aten.mm.default, aten.addmm.default))
    narrow = (gemm for gemm in plain if nodes.value(gemm).dtype in rounding.NARROW)
    found = [gemm for gemm in narrow if can_decode(*nodes.operands(gemm), nodes.value(gemm).dtype)]
    for gemm in found:
        gemm.meta[quantized.DECODES] = True
    return found


def unmark(gemms: Iterable[Node]) -> None:
    for gemm in gemms:
        del gemm.meta[quantized.DECODES]


def _split(node: Node) -> None:
    given: Any = node.kwargs
    x, weight, scales = (given[name] for name in ("x", "weight", "scales"))
    *rows, k = nodes.value(x).shape
    n, add = nodes.value(node).shape[-1], partial(nodes.add_node, node.graph, node)
    if not isinstance(k, int) or not shapes.same_shape(nodes.value(weight).shape, (n, k)):
        return
    if not shapes.same_shape(nodes.value(node).shape[:-1], rows):
        return
    with node.graph.inserting_before(node):
        a = x if len(rows) == 1 else add(aten.reshape.default, x, [-1, k])
        b = add(CONVERT, add(aten.permute.default, weight, [1, 0]), nodes.value(x).dtype)
        if not can_decode(a, b, nodes.value(x).dtype):
            nodes.erase_from([a, b], lambda each: each not in (x, weight))
            return
        product = add(aten.mm.default, a, b)
        if a is not x:
            sizes = [
                size if isinstance(size, int) else add(aten.sym_size.int, x, dim)
                for dim, size in enumerate(rows)
            ]
            product = add(aten.reshape.default, product, [*sizes, n])
        node.replace_all_uses_with(add(aten.mul.Tensor, product, scales))
    node.graph.erase_node(node)


def split_woq(graph: Graph, require: Callable[[Node], None]) -> None:
    """Spells Inductor's int8 weight-only pattern as the user did. `require` is the policy's.

    It stays so if we then leave the GEMM, since the pattern's CUDA kernel is slower than that.
    """
    for node in [each for each in graph.nodes if compat.is_woq_int8(each)]:
        with contextlib.suppress(CantImplementError):
            require(node)
            _split(node)
