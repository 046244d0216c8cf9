"""The gradients of a head, from two plain GEMMs on its exponentials.

A token's factor goes onto the result of one, and onto x in the other. The label's term stays out of
both, and is added in fp32: it is most of the gradient, and would otherwise be rounded twice.
"""

import torch
import torch.nn.functional as F

from cutlass_templates.inductor.loss.by_token import by_token
from cutlass_templates.inductor.loss.head import ALIGNMENT, Head, Specs
from cutlass_templates.inductor.loss.softmax import Operands, Slopes, label_rows, rounded
from cutlass_templates.inductor.lowering import dispatch


def multiply(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, adds: bool = False) -> None:
    """cuBLAS, from bf16 to fp32."""
    torch.addmm(out, a, b, out_dtype=torch.float32, beta=int(adds), out=out)


def empty_gradients(head: Head, x: torch.Tensor) -> list[torch.Tensor]:
    """That of x, and that of the weight and the bias side by side. Either may have no columns."""
    shapes = [
        (x.shape[0], head.width * head.trains[0]),
        (head.padded_vocabulary, head.trained_columns),
    ]
    return [x.new_empty(shape, dtype=torch.float32) for shape in shapes]


def empty_deferred(head: Head, x: torch.Tensor) -> list[torch.Tensor]:
    """The operands of the GEMM that waits for the backward pass, if one does."""
    tokens, widths = head.chunk_size(x.shape[0]), (head.padded_vocabulary, head.width)
    return [x.new_empty((tokens, each), dtype=torch.bfloat16) for each in widths if head.defers]


def split(head: Head, gradients: list[torch.Tensor]) -> list[torch.Tensor | None]:
    """Those of x, the weight and the bias."""
    of_x, of_parameters = gradients[0], gradients[1][: head.vocabulary]
    return [
        of_x if head.trains[0] else None,
        of_parameters[:, : head.width] if head.trains[1] else None,
        of_parameters[:, -ALIGNMENT:].sum(1) if head.trains[2] else None,
    ]


@by_token
def scaled_as(
    _head: Head, gradient: torch.Tensor, *, scale: torch.Tensor, like: torch.Tensor
) -> tuple[torch.Tensor]:
    """In the type of `like`. Eager's kernel for this is not vectorised, and is a third as fast."""
    return ((gradient * scale).to(like.dtype),)


@by_token
def _around_gemms(
    head: Head, *by_row: torch.Tensor, weight: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """Makes the product in `of_x` x's gradient. Gives what the parameters' gradient needs.

    That is the scaled x, and the labels' rows with their terms.
    """
    x, labels, of_x, factor, at_label, *upstream = by_row
    for each in upstream:
        counted = each.masked_fill(labels == head.ignore_index, 0)
        factor, at_label = factor * counted, at_label * counted
    factor, at_label, rows = factor[:, None], at_label[:, None], label_rows(head, labels)
    if head.trains[0]:
        of_x.copy_(of_x * factor + weight.index_select(0, rows) * at_label)
    if not head.trained_columns:
        return ()
    x = x[:, : head.width * head.trains[1]]
    scaled, terms = x * factor, x * at_label
    if head.trains[2]:
        # A bias is the weight of an input of 1. A spare column takes what the rounding loses.
        zeros = factor.new_zeros(x.shape[0], ALIGNMENT - 2)
        scaled = torch.cat([scaled, zeros, factor - rounded(factor), factor], 1)
        terms = torch.cat([terms, F.pad(at_label, (ALIGNMENT - 1, 0))], 1)
    return scaled.bfloat16(), rows, terms


class Accumulator:
    """Takes the chunks from the last to the first, which is the one that may be deferred."""

    def __init__(self, head: Head, specs: Specs, operands: Operands) -> None:
        self._head, self._operands, self._weight = head, operands, operands.weight
        self._specs, self._has_total = specs, False
        if head.trains[0] and (padding := head.padded_vocabulary - head.vocabulary):
            self._weight = F.pad(operands.weight, (0, 0, 0, padding))
        self.gradients = empty_gradients(head, operands.x)
        self.deferred: list[torch.Tensor] = []

    def _add_product(self, exponentials: torch.Tensor, scaled: torch.Tensor, waits: bool) -> None:
        total = self.gradients[1]
        if waits:
            self.deferred = [exponentials, scaled]
            if not self._has_total:
                total.zero_()
        elif self._has_total:
            dispatch.cutlass_accumulating(
                self._specs.later, (exponentials.T, scaled, total), [total]
            )
        else:
            dispatch.run_into(self._specs.first, (exponentials.T, scaled), [total])
        self._has_total = True

    def add(self, tokens: slice, slopes: Slopes, upstream: torch.Tensor | None = None) -> None:
        """`upstream` has the gradient of each token's loss. The default is 1."""
        head, (*_, x, labels) = self._head, self._operands.of_tokens(tokens)
        (exponentials, *by_row), of_x = slopes, self.gradients[0][tokens]
        by_row += [] if upstream is None else [upstream[tokens]]
        if head.trains[0]:
            multiply(exponentials, self._weight, of_x)
        if found := _around_gemms(head, x, labels, of_x, *by_row, weight=self._weight):
            scaled, rows, terms = found
            self._add_product(exponentials, scaled, waits=head.defers and tokens.start == 0)
            # It sorts the rows, and so adds in a fixed order.
            self.gradients[1].index_put_((rows,), terms, accumulate=True)
