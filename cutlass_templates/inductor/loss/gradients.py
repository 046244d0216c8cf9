"""The gradients of a head, from two plain GEMMs on its exponentials.

A token's factor goes onto the result of one, and onto x in the other. The label's term stays out of
both, and is added in fp32: it is most of the gradient, and would otherwise be rounded twice.
"""

import torch
import torch.nn.functional as F

from cutlass_templates.inductor.loss.head import ALIGNMENT, Head
from cutlass_templates.inductor.loss.softmax import Operands, Slopes, label_rows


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


def split(head: Head, gradients: list[torch.Tensor]) -> list[torch.Tensor | None]:
    """Those of x, the weight and the bias."""
    of_x, of_parameters = gradients[0], gradients[1][: head.vocabulary]
    return [
        of_x if head.trains[0] else None,
        of_parameters[:, : head.width] if head.trains[1] else None,
        of_parameters[:, -ALIGNMENT:].sum(1) if head.trains[2] else None,
    ]


class Accumulator:
    """Takes the chunks in order."""

    def __init__(self, head: Head, operands: Operands) -> None:
        self._head, self._operands, self._weight = head, operands, operands.weight
        if head.trains[0] and (padding := head.padded_vocabulary - head.vocabulary):
            self._weight = F.pad(operands.weight, (0, 0, 0, padding))
        self.gradients = empty_gradients(head, operands.x)

    def add(self, tokens: slice, slopes: Slopes, upstream: torch.Tensor | None = None) -> None:
        """`upstream` has the gradient of each token's loss. The default is 1."""
        head, (*_, x, labels) = self._head, self._operands.of_tokens(tokens)
        exponentials, factor, at_label = slopes
        if upstream is not None:
            counted = upstream[tokens].masked_fill(labels == head.ignore_index, 0)
            factor, at_label = factor * counted, at_label * counted
        factor, at_label, rows = factor[:, None], at_label[:, None], label_rows(head, labels)

        if head.trains[0]:
            multiply(exponentials, self._weight, of_x := self.gradients[0][tokens])
            of_x.mul_(factor).addcmul_(self._weight.index_select(0, rows), at_label)
        if head.trains[2]:  # a bias is the weight of an input that is always 1
            x = F.pad(x[:, : head.width * head.trains[1]], (0, ALIGNMENT))
            x[:, -1] = 1
        if head.trained_columns:
            scaled = torch.mul(x, factor, out=x.new_empty(x.shape))
            if head.trains[2]:  # a spare column takes what the rounding lost
                scaled[:, -2] = factor[:, 0] - scaled[:, -1]
            multiply(exponentials.T, scaled, self.gradients[1], adds=tokens.start > 0)
            # It sorts the rows, and so adds in a fixed order.
            self.gradients[1].index_put_((rows,), x * at_label, accumulate=True)
