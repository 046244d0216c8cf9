"""The softmax of a chunk of tokens, from the epilogue of the GEMM that makes their logits.

A tile does not know its rows' maxima. But bf16 has fp32's range, so any shift near the maximum will
do, and the label's own logit is nearly always near enough. If it is not, for any token, the GEMM
runs again with that token's true maximum. The GPU decides that, so the host never waits.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from cutlass_templates import compat
from cutlass_templates.inductor.loss.by_token import by_token
from cutlass_templates.inductor.loss.head import Head
from cutlass_templates.inductor.lowering import dispatch

Tensor = torch.Tensor
#: A shift may lie this far from its row's maximum. e^40 is 2^58, which leaves half of the range
#: for the gradients' other factors.
_REACH = 40.0
#: The guess lies this far above the label's logit, so it serves up to a loss of 60.
_HEADROOM = 20.0


class Operands(NamedTuple):
    """In bf16. The last two have an entry for each token."""

    weight: Tensor
    bias: Tensor | None
    x: Tensor
    labels: Tensor

    def of_tokens(self, tokens: slice) -> "Operands":
        return self._replace(x=self.x[tokens], labels=self.labels[tokens])


class Slopes(NamedTuple):
    """A token's loss changes with its y by `exponentials * factor`, and by `at_label` there."""

    #: Their rows are padded with zeros, and are 0 at the label.
    exponentials: Tensor
    factor: Tensor
    at_label: Tensor


def label_rows(head: Head, labels: Tensor) -> Tensor:
    """Ignored tokens are spread out, as the gradient adds up equal rows one after another."""
    spread = torch.arange(labels.shape[0], device=labels.device) % head.vocabulary
    return torch.where(labels == head.ignore_index, spread, labels)


def empty_exponentials(head: Head, x: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], head.padded_vocabulary), dtype=torch.bfloat16)


@by_token
def _kernel_inputs(
    head: Head, x: Tensor, labels: Tensor, *, weight: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    """The columns' numbers, the labels, the guessed shifts, and whether every label is valid."""
    given = label_rows(head, labels)
    rows = given.clamp(0, head.vocabulary - 1)
    y = (x * weight.index_select(0, rows)).sum(1, dtype=torch.float32)
    guess = head.logits(y if bias is None else y + bias[rows]) + _HEADROOM
    columns = torch.arange(head.vocabulary, dtype=torch.float32, device=x.device)
    guess = guess.masked_fill(labels == head.ignore_index, math.inf)
    return columns, rows.float(), guess, (rows == given).all()


@by_token
def _shifts(
    head: Head, labels: Tensor, guess: Tensor, top: Tensor, own: Tensor
) -> tuple[Tensor, Tensor]:
    """Also whether any of them is not the guess."""
    peak = torch.maximum(top, own)
    is_near = ((peak - guess).abs() <= _REACH) | (labels == head.ignore_index)
    return torch.where(is_near, guess, peak), (~is_near).any()


def rounded(value: Tensor) -> Tensor:
    """A finite fp32 value's nearest bf16, in fp32. Inductor would drop a cast there and back."""
    bits = value.view(torch.int32)
    return ((bits + (0x7FFF + ((bits >> 16) & 1))) & -0x10000).view(torch.float32)


def _rounding_error(head: Head, top: Tensor, shift: Tensor) -> Tensor:
    """That of the largest exponential. In the total, it keeps a probability near 1 exact."""
    slope = head.slope(top)
    exact = (top - shift).exp() * slope
    return ((rounded(exact) - exact) / slope).nan_to_num(0)


@by_token
def _finish(
    head: Head, labels: Tensor, shift: Tensor, *sums: Tensor, is_rerun: Tensor
) -> tuple[Tensor, ...]:
    """The losses, then any factors and slopes at the labels."""
    first, top, own, second = sums
    is_ignored, others = labels == head.ignore_index, torch.where(is_rerun, second, first)
    # The sum leaves the label out, so nothing cancels where its probability is near 1.
    losses = F.softplus(others.log() - (own - shift)).masked_fill(is_ignored, 0)
    if not any(head.trains):
        return (losses,)
    total = (others + (own - shift).exp()).masked_fill(is_ignored, 1)
    at_label = others / total * (-head.gain * head.slope(own))
    return losses, head.gain / (total + _rounding_error(head, top, shift)), at_label


def losses_and_slopes(
    head: Head, spec: str, operands: Operands, logits: Tensor | None = None
) -> tuple[Tensor, Slopes | None]:
    """Each token's loss, which is 0 if it is ignored. Fills `logits`, if the head has them."""
    weight, bias, x, labels = operands
    columns, rows, guess, is_valid = _kernel_inputs(head, x, labels, weight=weight, bias=bias)
    compat.assert_async(is_valid, "a label is neither in the vocabulary nor ignore_index")
    inputs = {"a": x, "b": weight.T, "bias": bias, "column": columns, "label": rows[:, None]}
    matrices = [] if logits is None else [logits]
    if any(head.trains):
        exponentials = empty_exponentials(head, x)
        exponentials[:, head.vocabulary :] = 0
        matrices.insert(0, exponentials[:, : head.vocabulary])

    def run(shift: Tensor, is_needed: Tensor, is_conditional: bool) -> list[Tensor]:
        given = inputs | {"shift": shift[:, None], "is_needed": is_needed}
        ordered = [given[each.name] for each in dispatch.task_of(spec).problem.inputs]
        reduced = [torch.empty_like(guess) for _ in range(3)]
        dispatch.run_into(spec, ordered, [*reduced, *matrices], is_conditional)
        return reduced

    sums = run(guess, is_valid, False)  # it is always needed
    shift, is_rerun = _shifts(head, labels, guess, *sums[1:])
    sums.append(run(shift, is_rerun, True)[0])
    losses, *slopes = _finish(head, labels, shift, *sums, is_rerun=is_rerun)
    return losses, Slopes(exponentials, *slopes) if slopes else None
