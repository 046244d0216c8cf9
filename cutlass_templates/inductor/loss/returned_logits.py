"""Gives returned logits their gradient outside the compiled graph.

AOTAutograd hands the backward graph a gradient for every result, and fills it with zeros if nothing
used that result. Adding those to the softmax's gradient is a pass over the logits. So the graph
returns them with no gradient, beside the head's operands, and they are joined up afterwards.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable
from torch.fx import Node

from cutlass_templates import log
from cutlass_templates.inductor.loss.head import Head


@dataclass(frozen=True)
class Returned:
    #: Where the logits stand among the graph's results, and where x, the weight and any bias do.
    positions: tuple[int, ...]
    operands: tuple[int, ...]
    #: Takes a list of the logits, and then the operands. Gives the logits with their gradient.
    attach: Callable[..., torch.Tensor]


def beside_operands(
    output: Node, logits: Node, operands: Sequence[Node], attach: Callable[..., torch.Tensor]
) -> Returned:
    """Adds the operands to a graph's results."""
    results: Any = output.args[0]
    output.args = ((*results, *operands),)
    positions = tuple(i for i, each in enumerate(results) if each is logits)
    return Returned(positions, tuple(range(len(results), len(results) + len(operands))), attach)


class FusedLogits(torch.autograd.Function):
    """Those of a fused head and loss. `form` is the head, and whether its weight is transposed."""

    @staticmethod
    def forward(ctx: Any, form: tuple[Head, bool], logits: list[Any], *operands: Any) -> Any:
        ctx.head, ctx.is_transposed = form
        ctx.save_for_backward(*operands)
        return logits[0].detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: torch.Tensor) -> Any:
        log.warn_once(
            "the logits that a compiled model returns beside its loss got a gradient too, which "
            "costs three more GEMMs; compute both losses inside the compiled code, or both outside"
        )
        needs = ctx.needs_input_grad[2:]
        leaves = [
            x.detach().requires_grad_(y) for x, y in zip(ctx.saved_tensors, needs, strict=True)
        ]
        with torch.enable_grad(), torch.autocast(upstream.device.type, enabled=False):
            x, weight, *bias = (each.bfloat16() for each in leaves)
            y = F.linear(x, weight.T if ctx.is_transposed else weight, *bias)
            logits = ctx.head.logits(y).to(upstream.dtype)
        logits.backward(upstream.reshape_as(logits))
        return None, None, *(each.grad for each in leaves)


def with_gradients(compiled: Callable[..., Any], returned: Sequence[Returned]) -> Any:
    if not returned:
        return compiled
    count = min(each.operands[0] for each in returned)

    def call(*inputs: Any) -> list[Any]:
        results = list(compiled(*inputs))
        for each in returned:
            operands = (results[i] for i in each.operands)
            with torch.enable_grad():  # the graph may have switched it off since
                logits = each.attach([results[each.positions[0]]], *operands)
            for position in each.positions:
                results[position] = logits
        return results[:count]

    return call
