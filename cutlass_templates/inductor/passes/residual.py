"""Keeps the residual stream in fp32 between epilogues, as Inductor keeps it inside its kernels.

A call stores the sum in fp32, and the user's node becomes a cast of that. Inductor leaves the cast
out of the kernels that read it, and so does a later epilogue.
"""

from collections.abc import Sequence

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cutlass_templates import compat
from cutlass_templates.compat import config
from cutlass_templates.inductor.graph import nodes, rounding, shapes
from cutlass_templates.inductor.task import sum_order_for

#: A stream of more values would slow the norm kernel that passes over it.
MAX_SMALL_VALUES = 2**19
#: About what an epilogue's loads and stores sustain.
_BYTES_PER_US = 2e6


def cost_us(total: Node) -> float:
    """What fp32 adds to reading one such sum and storing the next: two bytes a value for each."""
    return 4 * shapes.hint(nodes.value(total).numel()) / _BYTES_PER_US


def _is_sum(node: Node) -> bool:
    """Whether it adds two tensors of its own shape."""
    terms = [nodes.value(x) for x in node.all_input_nodes]
    return (
        node.target is nodes.aten.add.Tensor
        and len(terms) == 2
        and all(
            x is not None and shapes.same_shape(x.shape, nodes.value(node).shape) for x in terms
        )
    )


def _is_free(node: Node) -> bool:
    """Whether it has 16 bits, and neither the baseline nor a switch holds it to them."""
    if (result := nodes.value(node)) is None or result.dtype not in rounding.NARROW:
        return False
    is_pinned = any(x.meta.get(rounding.BARRIER) for x in (node, *node.users))
    return not is_pinned and not rounding.is_stored(node) and sum_order_for(result.dtype) == "any"


def mark(graph: Graph) -> bool:
    """Marks the values that need no rounding, and says whether there are any.

    It comes before any rewrite, as our own calls would pass for readers that the baseline has.
    """
    if config.emulate_precision_casts or compat.is_training(graph):
        return False
    found = [
        node
        for node in graph.nodes
        if nodes.WAS_A_SUM in node.meta
        or (_is_sum(node) and all(map(nodes.is_fusible_by_inductor, node.users)))
        if _is_free(node)
    ]
    for node in found:
        node.meta[rounding.NEVER_ROUNDED] = True
    return bool(found)


def _ends_a_wide_stream(total: Node) -> bool:
    """A model has one such sum, before its last norm, so its size costs little."""
    readers = (x for view in nodes.reached([total], nodes.is_view) for x in view.users)
    is_last = not rounding.is_stored(total) and not any(map(_is_sum, readers))
    return is_last and any(map(rounding.unrounded, total.all_input_nodes))


def wide_outputs(members: Sequence[Node], may_be_large: bool = False) -> frozenset[Node]:
    """The members that are best stored in fp32. `may_be_large` is for a sum whose norm is fused.

    A reshape that one of our calls reads is not among them, so the sum may be stored in both types.
    """
    inside, found = set(members), set[Node]()
    for node in members:
        total, readers = nodes.without_reshapes(node), node.users.keys() - inside
        if not readers or not _is_sum(total) or not rounding.may_skip(total):
            continue
        if may_be_large:
            is_cheap = all(map(_is_sum, readers))
        else:
            is_small = statically_known_true(nodes.value(node).numel() <= MAX_SMALL_VALUES)
            is_cheap = is_small or _ends_a_wide_stream(total)
        if is_cheap and all(map(nodes.is_fusible_by_inductor, readers)):
            found.add(node)
    return frozenset(found)
