"""Puts an FX graph back as it was, after a failure has left it half rewritten."""

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from cutlass_templates import compat
from cutlass_templates.inductor import report
from cutlass_templates.inductor.passes import unsupported


class Checkpoint:
    """It copies no node, so it is cheap until it is needed."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes = [(x, x.op, x.target, x.args, x.kwargs, dict(x.meta)) for x in graph.nodes]
        self._tally = report.tally()

    def restore(self, reason: str) -> None:
        """Inductor holds on to the placeholders and the output, so those stay the same nodes."""
        graph = self._graph
        kept = {node for node, op, *_ in self._nodes if op in ("placeholder", "output")}
        for node in graph.nodes:
            node.args, node.kwargs = (), {}
        for node in [each for each in graph.nodes if each not in kept]:
            graph.erase_node(node)
        twins: dict[Node, Node] = {}
        with graph.inserting_before(graph.output_node()):
            for node, op, target, args, kwargs, meta in self._nodes:
                twin = twins[node] = node if node in kept else graph.create_node(op, target)
                twin.args, twin.kwargs = map_arg((args, kwargs), twins.__getitem__)
                twin.meta = dict(meta)
        compat.forget_node_order(graph)
        report.reset_to(self._tally)
        unsupported.record_all(graph, reason)
