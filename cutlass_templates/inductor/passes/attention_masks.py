"""Calls attention with no bias, where the graph proves that it is causal or keeps everything.

Under torch.compile, models build such a mask even if they were given none. The kernel then reads
it, and works through the blocks above the diagonal, which `is_causal` skips.
"""

import operator
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from cutlass_templates import compat, log
from cutlass_templates.errors import CantImplementError
from cutlass_templates.inductor import report
from cutlass_templates.inductor.autotune import attention, subgraph_text
from cutlass_templates.inductor.autotune.subgraph import Subgraph
from cutlass_templates.inductor.fallback import falling_back, require_usable
from cutlass_templates.inductor.graph import masks, nodes, shapes
from cutlass_templates.inductor.graph.masks import Mask
from cutlass_templates.inductor.graph.schemas import arguments, with_arguments
from cutlass_templates.inductor.report import Decision

#: In a node's meta, what was decided on the joint graph.
_DECISION = "cutlass_templates_mask_decision"
_TOKENS = 2


def _backward_calls(node: Node) -> list[Node]:
    """Those that differentiate this call."""
    bias = arguments(node)[masks.BIAS]
    return [
        user
        for user in bias.users
        if user.target is nodes.BIASED_ATTENTIONS[node.target]
        and arguments(user)[masks.BIAS] is bias
        and nodes.without_views(arguments(user)["logsumexp"]) is node
    ]


def _check(calls: list[Node]) -> None:
    given = arguments(calls[0])
    query = nodes.value(given["query"])
    require_usable(query.device)
    attention.require_replaceable(given["dropout_p"], query.dtype)
    if any(arguments(call).get("grad_input_mask", [False])[-1] for call in calls):
        raise CantImplementError("its bias has a gradient")
    values = (x.meta.get("val") for call in calls for x in call.all_input_nodes)
    if not all(subgraph_text.is_known(each) for each in values if each is not None):
        raise CantImplementError("a size depends on the data")


def _unmasked(call: Node, mask: Mask) -> tuple[Any, Any]:
    changes = {"is_causal": True} if mask is Mask.CAUSAL else {}
    return with_arguments(call, {masks.BIAS: None, **changes})


def _subgraph(calls: list[Node], mask: Mask) -> Subgraph:
    """The calls with their bias, which is the first input, and without."""
    forward, bias = calls[0], arguments(calls[0])[masks.BIAS]
    writer = subgraph_text.Writer(nodes.value(bias).device)
    sources = dict.fromkeys([bias, *(x for call in calls for x in call.all_input_nodes)])
    saved = {x for x in sources if nodes.without_views(x) is forward}
    inputs = {x: writer.input(x.meta.get("val")) for x in sources if x not in saved}

    def side(forms: list[tuple[Any, Any]]) -> list[subgraph_text.Name]:
        results: list[subgraph_text.Name] = []

        def operand(node: Node) -> Any:
            if node in inputs:
                return inputs[node]
            while node.target is not operator.getitem:
                node = node.all_input_nodes[0]  # an alias
            return writer.op(operator.getitem, (results[0], node.args[1]), {})

        for call, form in zip(calls, forms, strict=True):
            results.append(writer.op(call.target, *map_arg(form, operand)))
        parts: list[tuple[Any, Any]] = [(results[0], 0)]
        for call, result in zip(calls[1:], results[1:], strict=True):
            parts += [(result, x.args[1]) for x in call.users if x.users]
        return [writer.op(operator.getitem, each, {}) for each in parts]

    before = side([(call.args, call.kwargs) for call in calls])
    return Subgraph(writer.finish(before, side([_unmasked(call, mask) for call in calls])))


def _proved(graph: Graph) -> Iterator[tuple[Node, Mask]]:
    for node in list(graph.nodes):
        if (bias := masks.bias_of(node)) is not None:
            sizes = (nodes.value(arguments(node)[x]).shape[_TOKENS] for x in ("query", "key"))
            mask = None
            with falling_back("a mask", []):
                mask = masks.proved(bias, *sizes)
            if mask:
                yield node, mask


def _drop(graph: Graph) -> list[tuple[Node, Decision]]:
    """Gives each decision with the last call that it is about.

    Forward calls that are alike share one, so a call that is computed again keeps its bits.
    """
    known: dict[tuple[Subgraph, Mask], Decision] = {}
    decisions = []
    for node, mask in _proved(graph):
        calls, given = [node, *_backward_calls(node)], arguments(node)
        query, notes = nodes.value(given["query"]), list[str]()
        title = f"{shapes.shape_text(query.shape)} attention"
        with falling_back(title, notes):
            _check(calls)
            if (key := (_subgraph([node], mask), mask)) not in known:
                whole = _subgraph(calls, mask)
                compare = partial(attention.compare_unmasked, whole, mask, query.device)
                known[key] = attention.decide(title, mask.value, compare)
        decision = Decision(gemm=title, notes=tuple(notes)) if notes else known[key]
        decisions.append((calls[-1], decision))
        if decision.dropped:
            for call in calls:
                call.args, call.kwargs = _unmasked(call, mask)
            nodes.erase_from([given[masks.BIAS]], nodes.is_pure_tensor)
    return decisions


def drop_in_training(joint: Graph) -> None:
    """Once forward and backward are apart, the bias is an input of backward, and has no proof.

    The decisions wait in the nodes for `drop`, since Inductor's cache keeps only what is reported
    while it compiles a graph.
    """
    for node, decision in _drop(joint):
        node.meta[_DECISION] = decision


def drop(graph: Graph) -> None:
    """Wherever attention is then as right, and faster."""
    decisions = [(x, x.meta[_DECISION]) for x in graph.nodes if _DECISION in x.meta]
    for node, decision in decisions if compat.is_training(graph) else _drop(graph):
        log.logger().info("%s: %s", decision.gemm, report.revise(None, [node], decision).summary)
