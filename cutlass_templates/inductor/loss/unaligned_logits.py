"""Returned logits whose rows are no multiple of 16 bytes, as GPT-2's are before its graph break.

AOTAutograd hands a backward graph each gradient contiguous, so Inductor copies theirs to pad its
rows for the two GEMMs. Those GEMMs therefore run outside the graph, where any strides will do. If
the loss is in another graph of ours, that one pads the rows as it writes them.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable
from torch.fx import GraphModule, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from cutlass_templates import compat
from cutlass_templates.errors import require
from cutlass_templates.inductor import report
from cutlass_templates.inductor.fallback import falling_back
from cutlass_templates.inductor.graph import shapes
from cutlass_templates.inductor.loss import gradients, matcher, returned_logits
from cutlass_templates.inductor.loss.by_token import by_token
from cutlass_templates.inductor.loss.head import ALIGNMENT, Head
from cutlass_templates.inductor.loss.matcher import name_of, value
from cutlass_templates.inductor.loss.returned_logits import Returned
from cutlass_templates.inductor.report import Decision
from cutlass_templates.inductor.task import sum_order_for

Tensor = torch.Tensor
#: With fewer, the copy takes less time than the launches from outside the graph.
MIN_LOGITS = 2**25
_NOTE = "they run on cuBLAS outside the graph, so that no copy pads the logits' gradient"


@by_token
def _padded(head: Head, rows: Tensor) -> tuple[Tensor]:
    return (F.pad(rows, (0, head.padded_vocabulary - head.vocabulary)),)


def _aligned(head: Head, rows: Tensor) -> Tensor:
    pitch, step = rows.stride()
    if step == 1 and pitch >= head.vocabulary and pitch % ALIGNMENT == 0:
        return rows
    return _padded(head, rows)[0][:, : head.vocabulary]


class _Linear(torch.autograd.Function):
    """The last few columns have GEMMs of their own, since what lies beyond them may be anything."""

    @staticmethod
    def forward(ctx: Any, head: Head, logits: list[Tensor], *operands: Tensor) -> Any:
        ctx.unaligned_head = head
        ctx.save_for_backward(*operands[:2])
        return logits[0].detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Any:
        head, (x, weight), needs = ctx.unaligned_head, ctx.saved_tensors, ctx.needs_input_grad[2:]
        whole = head.padded_vocabulary - ALIGNMENT
        found: list[Tensor | None] = [None] * len(needs)
        with compat.DisableAutocast():
            rows = _aligned(head, upstream.reshape(-1, head.vocabulary))
            most, last = rows[:, :whole], rows[:, whole:]
            if needs[0]:
                of_x = rows.new_empty((len(rows), head.width), dtype=torch.float32)
                gradients.multiply(last, weight[whole:], of_x)
                gradients.multiply(most, weight[:whole], of_x, adds=True)
                found[0] = of_x.to(x.dtype).view(x.shape)
            if needs[1]:
                x, of_weight = x.reshape(-1, head.width), weight.new_empty(weight.shape)
                torch.mm(most.T, x, out=of_weight[:whole])
                of_last = torch.empty_like(of_weight[whole:], dtype=torch.float32)
                gradients.multiply(last.T, x, of_last)
                of_weight[whole:], found[1] = of_last, of_weight
            if any(needs[2:]):
                found[2] = rows.sum(0)
        return None, None, *found


def among(inputs: Iterable[object]) -> frozenset[int]:
    """The vocabularies of a graph's inputs that are such logits."""
    makers: Iterable[Any] = (getattr(each, "grad_fn", None) for each in inputs)
    return frozenset(x.unaligned_head.vocabulary for x in makers if hasattr(x, "unaligned_head"))


def _head_of(product: Node, output: Node) -> Head:
    """Raises CantImplementError for a product that stays as it is."""
    logits, operands = value(product), [x for x in matcher.linear_operands(product) if x]
    vocabulary, width = value(operands[1]).shape
    require(isinstance(vocabulary, int) and isinstance(width, int), "its weight's size may change")
    require(vocabulary % ALIGNMENT and not width % ALIGNMENT, "padding its logits is no help")
    is_large = vocabulary > width and shapes.hint(logits.numel()) >= MIN_LOGITS
    require(is_large, "it has too few logits to gain")
    require(sum_order_for(logits.dtype) == "any", "the order of sums is fixed")
    require(all(x is output or matcher.is_size_query(x) for x in product.users), "it is read")
    matcher.require_untouched(product, output, operands)
    return Head(vocabulary=vocabulary, width=width)


def _detach(product: Node, head: Head, output: Node) -> Returned:
    graph, dtype = product.graph, value(product).dtype
    tracer, casts = GraphAppendingTracer(graph), []
    with graph.inserting_before(product):  # those of autocast, whose gradients stay in the graph
        for operand in filter(None, matcher.linear_operands(product)):
            casts.append(Proxy(operand, tracer).to(dtype).node)
            product.replace_input_with(operand, casts[-1])
    returned = returned_logits.beside_operands(output, product, casts, partial(_Linear.apply, head))
    with graph.inserting_before(output):
        output.replace_input_with(product, Proxy(product, tracer).detach().node)
    return returned


def detach(module: GraphModule) -> list[Returned]:
    """Gives the logits that the graph now returns without their gradient."""
    output, returned = module.graph.output_node(), []
    for product in output.all_input_nodes:
        head = None
        if name_of(product) == "linear" and value(product).requires_grad:
            with falling_back(product.name, []):
                head = _head_of(product, output)
        if head:
            title = f"the gradients of a {head.vocabulary}x{head.width} head"
            report.revise(None, [product], Decision(gemm=title, notes=(_NOTE,)))
            returned.append(_detach(product, head, output))
    if returned:
        module.recompile()
    return returned
