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
from cutlass_templates.inductor.loss.head import Head
from cutlass_templates.inductor.lowering import dispatch

#: A shift may lie this far from its row's maximum. e^40 is 2^58, which leaves half of the range
#: for the gradients' other factors.
_REACH = 40.0
#: The guess lies this far above the label's logit, so it serves up to a loss of 60.
_HEADROOM = 20.0


class Operands(NamedTuple):
    """In bf16. The last two have an entry for each token."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    x: torch.Tensor
    labels: torch.Tensor

    def of_tokens(self, tokens: slice) -> "Operands":
        return self._replace(x=self.x[tokens], labels=self.labels[tokens])


class Slopes(NamedTuple):
    """A token's loss changes with its y by `exponentials * factor`, and by `at_label` there."""

    #: Their rows are padded with zeros, and are 0 at the label.
    exponentials: torch.Tensor
    factor: torch.Tensor
    at_label: torch.Tensor


def label_rows(head: Head, labels: torch.Tensor) -> torch.Tensor:
    """Ignored tokens are spread out, as the gradient adds up equal rows one after another."""
    spread = torch.arange(len(labels), device=labels.device) % head.vocabulary
    return torch.where(labels == head.ignore_index, spread, labels)


def empty_exponentials(head: Head, x: torch.Tensor) -> torch.Tensor:
    return x.new_empty((x.shape[0], head.padded_vocabulary), dtype=torch.bfloat16)


def _guess(head: Head, operands: Operands, rows: torch.Tensor) -> torch.Tensor:
    is_inside = (rows >= 0) & (rows < head.vocabulary)
    compat.assert_async(is_inside.all(), "a label is neither in the vocabulary nor ignore_index")
    y = (operands.x * operands.weight.index_select(0, rows)).sum(1, dtype=torch.float32)
    return head.logits(y if operands.bias is None else y + operands.bias[rows]) + _HEADROOM


def _rounding_error(head: Head, top: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
    """That of the largest exponential. In the total, it keeps a probability near 1 exact."""
    slope = head.slope(top)
    exact = (top - shift).exp_() * slope
    return ((exact.bfloat16() - exact) / slope).nan_to_num_(0)


def losses_and_slopes(
    head: Head, spec: str, operands: Operands, logits: torch.Tensor | None = None
) -> tuple[torch.Tensor, Slopes | None]:
    """Each token's loss, which is 0 if it is ignored. Fills `logits`, if the head has them."""
    x, device = operands.x, operands.x.device
    is_ignored, rows = operands.labels == head.ignore_index, label_rows(head, operands.labels)
    guess = _guess(head, operands, rows).masked_fill_(is_ignored, math.inf)
    inputs = {
        "a": x,
        "b": operands.weight.T,
        "bias": operands.bias,
        "column": torch.arange(head.vocabulary, dtype=torch.float32, device=device),
        "label": rows.float()[:, None],
    }
    matrices = [] if logits is None else [logits]
    if any(head.trains):
        exponentials = empty_exponentials(head, x)
        exponentials[:, head.vocabulary :] = 0
        matrices.insert(0, exponentials[:, : head.vocabulary])

    def run(shift: torch.Tensor, is_needed: torch.Tensor, is_conditional: bool) -> torch.Tensor:
        given = inputs | {"shift": shift[:, None], "is_needed": is_needed}
        ordered = [given[each.name] for each in dispatch.task_of(spec).problem.inputs]
        reduced = guess.new_empty(3, len(x))
        dispatch.run_into(spec, ordered, [*reduced, *matrices], is_conditional)
        return reduced

    others, top, own = run(guess, is_ignored.new_ones(()), False)
    peak = torch.maximum(top, own)
    is_near = ((peak - guess).abs_() <= _REACH) | is_ignored
    shift, is_rerun = torch.where(is_near, guess, peak), ~is_near.all()
    others = torch.where(is_rerun, run(shift, is_rerun, True)[0], others)

    # The sum leaves the label out, so nothing cancels where its probability is near 1.
    own_exponent = own - shift
    losses = F.softplus(others.log() - own_exponent).masked_fill_(is_ignored, 0)
    if not any(head.trains):
        return losses, None
    total = (others + own_exponent.exp_()).masked_fill_(is_ignored, 1)
    at_label = others / total * (-head.gain * head.slope(own))
    factor = head.gain / (total + _rounding_error(head, top, shift))
    return losses, Slopes(exponentials, factor, at_label)
