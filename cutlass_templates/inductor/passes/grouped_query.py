"""Grouped-query attention: it reads K and V in place, where a model copies each head several times.

Models repeat them for kernels that need a head of K for each head of Q. cuDNN's and Flash's do not.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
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
from cutlass_templates.inductor.graph import effects, nodes, shapes
from cutlass_templates.inductor.graph.nodes import aten
from cutlass_templates.inductor.graph.schemas import arguments
from cutlass_templates.inductor.report import Decision

#: Attention's operands are batch, heads, tokens, values.
_HEADS = 1
_ALIGNMENT = 8
_STEPS = (aten.permute.default, aten.clone.default, nodes.CONVERT)
_DROPPED = "the copies that repeat K and V"


@dataclass(frozen=True)
class Repeat:
    """An operand that has each head `count` times in a row."""

    count: int
    #: The dimension that `expand` repeats along. The heads' is the one before it.
    dim: int
    expand: Node
    #: The copy, the reshapes that join those two dimensions, and any later steps, in order.
    chain: tuple[Node, ...]

    @property
    def steps(self) -> list[tuple[Any, Any]]:
        """Each operator, with its second argument, that makes the operand with no repeats."""
        kept = (x for x in self.chain if x.target in (aten.permute.default, nodes.CONVERT))
        return [(aten.squeeze.dim, self.dim), *((x.target, x.args[1]) for x in kept)]

    @property
    def value(self) -> Any:
        """That operand's fake tensor."""
        tensor = nodes.value(self.expand.all_input_nodes[0])
        with tensor.fake_mode:
            for target, argument in self.steps:
                tensor = target(tensor, argument)
        return tensor


def _repeat(operand: Node) -> Repeat | None:
    chain, heads = [operand], _HEADS
    while (node := chain[-1]).target in _STEPS:
        if node.target is aten.permute.default:
            heads = arguments(node)["dims"][heads] % 4
        chain.append(node.all_input_nodes[0])
    joined = nodes.value(chain[-1]).shape
    while nodes.is_reshape(chain[-1]):
        chain.append(chain[-1].all_input_nodes[0])
    if chain[-1].target is not aten.clone.default:
        return None
    if (expand := chain[-1].all_input_nodes[0]).target is not aten.expand.default:
        return None
    before, after = (nodes.value(x).shape for x in (expand.all_input_nodes[0], expand))
    dim = heads + 1
    if len(after) != len(joined) + 1 or not isinstance(count := after[dim], int):
        return None
    is_repeat = shapes.same_shape(before, (*after[:dim], 1, *after[dim + 1 :]))
    is_joined = shapes.same_shape(joined, (*after[:heads], after[heads] * count, *after[dim + 1 :]))
    return Repeat(count, dim, expand, tuple(reversed(chain))) if is_repeat and is_joined else None


def _found(graph: Graph) -> Iterator[tuple[Node, list[Repeat]]]:
    """Each attention whose K and V are repeated alike."""
    for node in [x for x in graph.nodes if x.target in nodes.GROUPED_QUERY_ATTENTIONS]:
        given = arguments(node)
        key, value = _repeat(given["key"]), _repeat(given["value"])
        if key and value and key.count == value.count:
            yield node, [key, value]


def _check(node: Node, repeats: list[Repeat]) -> None:
    copies = {x for each in repeats for x in each.chain}
    if arguments(node)["dropout_p"]:
        raise CantImplementError("it has dropout")
    if any(user is not node and user not in copies for x in copies for user in x.users):
        raise CantImplementError("something else reads the repeated K or V, as backward does")
    own = (effects.interval(node) - effects.has_effect(node), *effects.place(node)[1:])
    if any(effects.place(each) != own for each in copies):
        raise CantImplementError("the rewrite would cross an effect, a stream or a memory pool")
    for tensor in (each.value for each in repeats):
        *leading, last = tensor.stride()
        starts = [x for x, n in zip(leading, tensor.shape, strict=False) if not shapes.equal(n, 1)]
        starts.append(tensor.storage_offset())
        if not shapes.equal(last, 1) or not all(shapes.equal(x % _ALIGNMENT, 0) for x in starts):
            raise CantImplementError("the rows of K or V are not contiguous and aligned")
    if not all(subgraph_text.is_known(x.meta.get("val")) for x in node.all_input_nodes):
        raise CantImplementError("a size depends on the data")


def _subgraph(node: Node, repeats: list[Repeat]) -> Subgraph:
    """Attention with its copies, and without."""
    writer = subgraph_text.Writer(repeats[0].value.device)
    after = {each.chain[-1]: writer.input(each.value) for each in repeats}
    before = {}
    for each in repeats:
        batch, heads, *rest = shapes.hints(each.value.shape)
        copy = writer.op(aten.unsqueeze.default, (after[each.chain[-1]], 2), {})
        copy = writer.op(aten.expand.default, (copy, [batch, heads, each.count, *rest]), {})
        before[each.chain[-1]] = writer.op(aten.reshape.default, (copy, [batch, -1, *rest]), {})
    others = {x: writer.input(x.meta["val"]) for x in node.all_input_nodes if x not in after}

    def attend(operands: dict[Node, Any]) -> list[subgraph_text.Name]:
        args, kwargs = map_arg((node.args, node.kwargs), (others | operands).__getitem__)
        return [writer.op(operator.getitem, (writer.op(node.target, args, kwargs), 0), {})]

    return Subgraph(writer.finish(attend(before), attend(after)))


def _apply(node: Node, repeats: list[Repeat]) -> None:
    for each in repeats:
        operand = each.expand.all_input_nodes[0]
        with node.graph.inserting_before(node):
            for target, argument in each.steps:
                operand = nodes.add_node(node.graph, each.expand, target, operand, argument)
        node.replace_input_with(each.chain[-1], operand)
    nodes.erase_unused(x for each in repeats for x in (each.expand, *each.chain))


def _decide(title: str, subgraph: Subgraph, device: Any, is_training: bool) -> Decision:
    """In training the bits must stay, since backward may compute the other form again."""
    compare = partial(attention.compare, subgraph, device, "fewer heads of K and V", is_training)
    return attention.decide(title, _DROPPED, compare)


def drop_repeats(graph: Graph) -> None:
    """Wherever attention is then as right, and faster."""
    known: dict[Subgraph, Decision] = {}
    for node, repeats in _found(graph):
        query = nodes.value(arguments(node)["query"])
        title, notes = f"{shapes.shape_text(query.shape)} attention", list[str]()
        with falling_back(title, notes):
            require_usable(query.device)
            _check(node, repeats)
            subgraph = _subgraph(node, repeats)
        if not notes and subgraph not in known:
            known[subgraph] = _decide(title, subgraph, query.device, compat.is_training(graph))
        decision = Decision(gemm=title, notes=tuple(notes)) if notes else known[subgraph]
        log.logger().info("%s: %s", title, report.record([node], decision).summary)
        if decision.dropped:
            _apply(node, repeats)


def assume_dropped(graph: Graph) -> None:
    """For a recording, so that the GEMMs have the neighbours that a compilation will give them."""
    for node, repeats in _found(graph):
        try:
            _check(node, repeats)
        except CantImplementError:
            continue
        _apply(node, repeats)
