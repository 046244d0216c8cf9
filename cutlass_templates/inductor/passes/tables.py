"""Makes Inductor store a rotary table in training, where it would compute it in every reader.

Our QKV launch reads the stored table, and so a 16-bit one rounded. The backward pass computes the
table again from its angles, and must turn the gradients by those same values. It then also takes
each sine once, and not once for each head of each sequence in each layer.
"""

import contextlib
from collections.abc import Iterator

from torch.fx import Graph, Node

from cutlass_templates import compat
from cutlass_templates.errors import CantImplementError
from cutlass_templates.inductor.graph import nodes, rounding, shapes

_SOURCES = ("sin", "cos")
_COPIES = ("cat", "clone", "repeat")


def _is_broadcast(table: Node, reader: Node) -> bool:
    with contextlib.suppress(CantImplementError):
        own, result = (shapes.hint(nodes.value(x).numel()) for x in (table, reader))
        return own < result
    return False


def _as_stored(node: Node) -> Node:
    """A cast up to fp32 is left to its reader."""
    node = nodes.without_views(node)
    return _as_stored(node.all_input_nodes[0]) if nodes.is_widening(node) else node


def _tables(graph: Graph) -> Iterator[Node]:
    """Sines and cosines, after any work on them alone, where they meet a larger tensor."""
    computed: set[Node] = set()
    for node in graph.nodes:
        sources = [x for x in node.all_input_nodes if x in computed]
        is_copy = nodes.is_view(node) or nodes.op_name(node) in _COPIES
        if nodes.op_name(node) in _SOURCES or (sources and is_copy):
            computed.add(node)
        elif sources and nodes.is_elementwise(node):
            others = (nodes.value(x) for x in node.all_input_nodes if x not in computed)
            if all(x is None or x.dim() == 0 for x in others):
                computed.add(node)
            else:
                yield from (x for x in map(_as_stored, sources) if _is_broadcast(x, node))


def store(graph: Graph) -> None:
    """For a graph whose rewrites are all done."""
    for table in _tables(graph) if compat.is_training(graph) else ():
        if nodes.value(table).dtype not in rounding.NARROW or not rounding.is_magnified(table):
            table.meta[rounding.STORE_AT_ONCE] = True
