"""Proves that the bias of an attention is a causal mask, or one that keeps everything."""

import enum

from torch.fx import Node

from cutlass_templates.inductor.graph import formulas, nodes
from cutlass_templates.inductor.graph.schemas import arguments

#: The name of that argument, in each of `nodes.BIASED_ATTENTIONS` and in its backward operator.
BIAS = "attn_bias"
#: A bias this low hides a key. It is fp16's lowest number, which torch hands to cuDNN for False.
HIDDEN = -65504.0


class Mask(enum.Enum):
    FULL = "a mask that keeps everything"
    #: Query i sees keys 0 to i, however many there are of each.
    CAUSAL = "a mask that is_causal=True replaces"


def bias_of(node: Node) -> Node | None:
    return arguments(node)[BIAS] if node.target in nodes.BIASED_ATTENTIONS else None


def proved(bias: Node, queries: int, keys: int) -> Mask | None:
    """The sizes may be symbolic. None if the bias is anything else, or may be."""
    tensor = nodes.value(bias)
    whole = formulas.box([*tensor.shape[:-2], queries, keys])
    *leading, rows, (column, _, last_column) = whole
    row = rows[0]

    def within(*ranges: formulas.Range) -> object:
        bounds = [whole, [*leading, *ranges]] if ranges else [whole]
        region = formulas.Region(bounds, tensor.fake_mode.shape_env)
        return region.read(bias, tuple(index for index, _, _ in whole))

    if within() == 0:
        return Mask.FULL
    if within((column, 0, row), rows) != 0:
        return None
    above = within((column, row + 1, last_column), (row, 0, last_column - 1))
    return Mask.CAUSAL if isinstance(above, float) and above <= HIDDEN else None
