"""The head as a differentiable operator. Its loop over the chunks runs at each call."""

from collections.abc import Sequence
from typing import Any

import torch

from cutlass_templates import compat
from cutlass_templates.errors import CantImplementError
from cutlass_templates.inductor.loss import gradients, softmax
from cutlass_templates.inductor.loss.head import Head, Specs
from cutlass_templates.inductor.lowering import dispatch
from cutlass_templates.runtime.tensors import torch_dtype
from cutlass_templates.spec.dtypes import DTYPES

Tensor = torch.Tensor


def _operands(x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> softmax.Operands:
    """Under autocast, any of them may be in fp32."""
    x, weight = (each.bfloat16().contiguous() for each in (x, weight))
    return softmax.Operands(weight, None if bias is None else bias.bfloat16(), x, labels)


def _empty_logits(head: Head, x: Tensor) -> list[Tensor]:
    dtypes = [torch_dtype(DTYPES[head.logits_dtype])] if head.logits_dtype else []
    return [x.new_empty((x.shape[0], head.vocabulary), dtype=each) for each in dtypes]


@torch.library.custom_op("cutlass_templates::head_loss", mutates_args=())
def head_loss(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, text: str, spec: str
) -> list[Tensor]:
    """The loss, then any logits, which have no gradient, then what the backward pass needs."""
    head, operands = Head.parse(text), _operands(x, weight, bias, labels)
    specs, logits, parts, saved = Specs.parse(spec), _empty_logits(head, x), [], list[Tensor]()
    with compat.DisableAutocast():
        total = gradients.Accumulator(head, specs, operands) if head.method == "summed" else None
        for tokens in reversed(head.chunks(len(x))):
            own, stored = operands.of_tokens(tokens), [each[tokens] for each in logits]
            losses, slopes = softmax.losses_and_slopes(head, specs.softmax, own, *stored)
            parts.append(losses)
            if total and slopes:
                total.add(tokens, slopes)
                saved = [*total.gradients, *total.deferred]
            elif slopes and head.method == "kept":
                saved = list(slopes)
            del slopes  # before the next chunk takes its memory
    losses = torch.cat(parts[::-1])
    return [losses.sum() if head.is_summed else losses, *logits, *saved]


@head_loss.register_fake
def _(x: Tensor, _weight: Tensor, _bias: Any, _labels: Tensor, text: str, _spec: str) -> Any:
    head, saved = Head.parse(text), []
    if head.method == "summed":
        saved = [*gradients.empty_gradients(head, x), *gradients.empty_deferred(head, x)]
    elif head.method == "kept":
        by_token = (x.new_empty(x.shape[0], dtype=torch.float32) for _ in range(2))
        saved = [softmax.empty_exponentials(head, x), *by_token]
    loss = x.new_empty(() if head.is_summed else x.shape[0], dtype=torch.float32)
    return [loss, *_empty_logits(head, x), *saved]


@torch.library.custom_op("cutlass_templates::head_gradients", mutates_args=())
def head_gradients(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    text: str,
    spec: str,
    upstream: Tensor,
    kept: list[Tensor],
) -> list[Tensor]:
    """For a loss that is not summed."""
    head, operands = Head.parse(text), _operands(x, weight, bias, labels)
    specs = Specs.parse(spec)
    with compat.DisableAutocast():
        total = gradients.Accumulator(head, specs, operands)
        for tokens in reversed(head.chunks(len(x))):
            own, slopes = operands.of_tokens(tokens), softmax.Slopes(*kept) if kept else None
            slopes = slopes or softmax.losses_and_slopes(head, specs.softmax, own)[1]
            assert slopes
            total.add(tokens, slopes, upstream)
            del slopes
    return total.gradients


@head_gradients.register_fake
def _(x: Tensor, _weight: Tensor, _bias: Any, _labels: Tensor, text: str, *_: Any) -> Any:
    return gradients.empty_gradients(Head.parse(text), x)


@torch.library.custom_op("cutlass_templates::deferred_gradient", mutates_args=())
def deferred_gradient(
    total: Tensor, exponentials: Tensor, scaled: Tensor, scale: Tensor, spec: str
) -> Tensor:
    """The weight's gradient, in bf16: `total` and the last product, times `scale`."""
    result = torch.empty_like(total, dtype=torch.bfloat16)
    dispatch.run_into(spec, (exponentials.T, scaled, total, scale), [result])
    return result


@deferred_gradient.register_fake
def _(total: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(total, dtype=torch.bfloat16)


def finished(
    head: Head, spec: str, saved: list[Tensor], scale: Tensor, dtypes: Sequence[Any]
) -> list[Tensor | None]:
    """The gradients of x, the weight and the bias, times `scale` and in these types."""

    def finish(found: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        if found is None:
            return None
        like = found.new_empty(0, dtype=dtype)
        return gradients.scaled_as(head, found, scale=scale, like=like)[0]

    found = gradients.split(head, saved)
    if not head.defers:
        return [*map(finish, found, dtypes)]
    of_weight = deferred_gradient(*saved[1:], scale, Specs.parse(spec).deferred)
    return [finish(found[0], dtypes[0]), of_weight[: head.vocabulary], None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, weight, bias, labels, *ctx.texts = inputs
    head = Head.parse(ctx.texts[0])
    ctx.dtypes = [each is not None and each.dtype for each in (x, weight, bias)]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    operands = (None,) * 3 if head.is_summed else (x, weight, bias)
    ctx.save_for_backward(*operands, labels, *output[1 + bool(head.logits_dtype) :])


def _backward(ctx: Any, upstreams: list[Tensor]) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise CantImplementError("a fused head and loss has no second derivative")
    head, upstream = Head.parse(ctx.texts[0]), upstreams[0]
    x, weight, bias, labels, *saved = ctx.saved_tensors
    if head.is_summed:
        # A mean of no tokens has an infinite gradient, which eager gives to none of them.
        scale = torch.where((labels == head.ignore_index).all(), 0, upstream)
        return *finished(head, ctx.texts[1], saved, scale, ctx.dtypes), None, None, None
    totals = head_gradients(x, weight, bias, labels, *ctx.texts, upstream, saved)
    pairs = zip(gradients.split(head, totals), ctx.dtypes, strict=True)
    return *(None if each is None else each.to(dtype) for each, dtype in pairs), None, None, None


head_loss.register_autograd(_backward, setup_context=_save)


def run(x: Any, weight: Any, bias: Any, labels: Any, text: str, spec: str) -> Any:
    """`head_loss`, for tensors or for proxies of a graph's nodes."""
    return torch.ops.cutlass_templates.head_loss.default(x, weight, bias, labels, text, spec)
