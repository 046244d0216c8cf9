"""Spells an fp32 product with a K of 1 as a multiplication, which joins its readers' kernel.

A rotary table's angles are one. Inductor does this itself in torch 2.13. In 2.11 it runs cuBLAS, or
searches Triton's GEMMs.
"""

from functools import partial

import torch
from torch.fx import Graph

from cutlass_templates import settings
from cutlass_templates.inductor.graph import nodes, shapes
from cutlass_templates.inductor.graph.nodes import add_node, aten


def decompose(graph: Graph) -> None:
    """For a graph whose rewrites are all done."""
    for gemm in [] if settings.force() else [*nodes.gemms_in(graph)]:
        if gemm.target not in (aten.mm.default, aten.bmm.default):
            continue
        a, b = nodes.operands(gemm)
        left = nodes.value(a)
        if left.is_cuda and left.dtype == torch.float32 and shapes.equal(left.shape[-1], 1):
            add = partial(add_node, graph, gemm)
            with graph.inserting_before(gemm):
                product = add(aten.mul.Tensor, a, b)
                result = add(aten.clone.default, product, memory_format=torch.contiguous_format)
            gemm.replace_all_uses_with(result)
            graph.erase_node(gemm)
