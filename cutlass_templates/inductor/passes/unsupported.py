"""Lists in the report the matrix products that the pass does not take."""

import re

import torch
from torch.fx import Graph, Node

from cutlass_templates.compat import pytree
from cutlass_templates.inductor import report
from cutlass_templates.inductor.graph import convolutions, nodes, shapes
from cutlass_templates.inductor.report import Decision

#: Operators of torch and of other libraries, and the functions that Inductor's patterns put in.
_PRODUCT = re.compile(
    r"(^|_)((add|b|badd|addb)?mm|matmul|gem[mv]|q?linear|q?conv(olution|[123]d)?|woq)(_|$)"
)
#: These only prepare a weight.
_PACKING = re.compile(r"prepack|unpack|reorder|search")
#: Inductor may spell these as a sum of products.
_SPELLED_OUT = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "vdot")


def _describe(node: Node) -> tuple[str, str] | None:
    """The kind of product, and why it is left."""
    if node.op != "call_function" or nodes.is_gemm(node) or convolutions.patches(node):
        return None
    if node.target is nodes.aten.sum.dim_IntList or node.target is nodes.aten.sum.default:
        origin = nodes.origin(node)
        return (origin, "Inductor computes it as a sum") if origin in _SPELLED_OUT else None
    name = getattr(node.target, "__name__", "").removesuffix(".default")
    words = name.replace(".", "_")
    if not _PRODUCT.search(words) or _PACKING.search(words):
        return None
    is_listed = any(map(nodes.is_transposed_gemm, node.users))
    return None if is_listed else (name, "we have no kernel for it")


def record_all(graph: Graph, reason: str) -> None:
    """For a graph of which the pass takes nothing, its GEMMs included."""
    for gemm in convolutions.products_in(graph):
        report.record([gemm], Decision(gemm=nodes.title(gemm), notes=(reason,)))
    record(graph)


def record(graph: Graph) -> None:
    for node in graph.nodes:
        if found := _describe(node):
            results = pytree.tree_leaves(node.meta.get("val"))
            shape = next((x.shape for x in results if isinstance(x, torch.Tensor)), ())
            title = f"{shapes.shape_text(shape)} {found[0]}".strip()
            report.record([node], Decision(gemm=title, notes=(found[1],)))
