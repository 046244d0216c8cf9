"""Folds the leading dimensions of a call into its rows, or else into its batch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cutlass_templates.errors import InvalidInputError
from cutlass_templates.spec.epilogue.domains import WHOLE
from cutlass_templates.spec.epilogue.ir import Epilogue
from cutlass_templates.spec.signature import result_shape


def needs_folding(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (a.dim(), b.dim()) == (3, 2) or max(a.dim(), b.dim()) > 3


def fold(
    a: torch.Tensor, weights: Sequence[torch.Tensor], epilogue: Epilogue, inputs: Mapping[str, Any]
) -> tuple[torch.Tensor, list[torch.Tensor], dict[str, Any], tuple[int, ...]]:
    """The same call on tensors that need no folding, and the shape of its unfolded product."""
    b = weights[0]
    try:
        lead = tuple(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
        m, n = a.shape[-2], b.shape[-1]
    except (RuntimeError, IndexError) as error:
        raise InvalidInputError(
            f"the shapes cannot be multiplied: a is {tuple(a.shape)} and b is {tuple(b.shape)}"
        ) from error
    domains = {each.name: each.domain for each in epilogue.inputs}
    tensors = {name: x for name, x in inputs.items() if isinstance(x, torch.Tensor)}
    upright = {name for name, each in domains.items() if each.run and not each.by_column}
    tensors |= {k: x[:, None] for k, x in tensors.items() if k in upright and x.dim() == 1}
    shared = {name for name, x in tensors.items() if math.prod(x.shape[:-2]) == 1}
    by_row = {name for name in tensors if domains.get(name, WHOLE).run == 1}
    # One tall product fills its tiles better than a batch, but only rows can tell batches apart.
    into_rows = b.dim() == 2 and shared | by_row == tensors.keys()
    # A run, and a reduction along m, end with their own matrix.
    into_rows &= all(each.run <= 1 for each in domains.values())
    into_rows &= all(each.axis == "n" for each in epilogue.reductions)

    def folded(name: str, x: torch.Tensor, rows: int | None = None) -> torch.Tensor:
        last = tuple((1, 1, *x.shape)[-2:])
        try:
            x = x.expand(*lead, last[0] if rows is None else rows, last[1])
        except RuntimeError as error:
            raise InvalidInputError(
                f"{name} has shape {tuple(x.shape)}, but the result is {(*lead, m, n)}"
            ) from error
        return x.flatten(0, -2 if rows is not None else -3)

    result = dict(inputs)
    for name, x in tensors.items():
        if into_rows and name in by_row:
            result[name] = folded(name, x, m)
        elif name in shared:
            result[name] = x.reshape(x.shape[-2:]) if x.dim() > 2 else x
        else:
            result[name] = folded(name, x)
    if into_rows:
        return a.flatten(0, -2), list(weights), result, (*lead, m, n)
    return folded("a", a), [folded("b", each) for each in weights], result, (*lead, m, n)


def unfolded(
    results: Sequence[torch.Tensor], epilogue: Epilogue, product_shape: tuple[int, ...]
) -> list[torch.Tensor]:
    dims = (epilogue.stored_domain(i).dims for i in range(len(results)))
    return [x.view(result_shape(own, product_shape)) for x, own in zip(results, dims, strict=True)]
