"""The regions of a model, found without compiling it and without a GPU."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import Graph, GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from cutlass_templates.compat import select_decomp_table
from cutlass_templates.inductor.graph import nodes
from cutlass_templates.inductor.passes import matcher
from cutlass_templates.inductor.passes.region import Region


def trace(function: Callable[..., Any], *inputs: Any) -> GraphModule:
    """The function's graph, in the operations that Inductor decomposes it into."""
    tracer = make_fx(function, select_decomp_table(), "fake", _allow_non_fake_inputs=True)
    module: GraphModule = tracer(*inputs)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def regions(graph: Graph) -> Iterator[Region]:
    """Each GEMM's region, as if the others stayed unfused."""
    for node in graph.nodes:
        if nodes.is_gemm(node) and (region := matcher.match(node)) and region.gemms[0] is node:
            yield region
