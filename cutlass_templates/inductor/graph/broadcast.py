"""Decides whether a tensor that meets a GEMM's result can be an input of its epilogue."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from cutlass_templates.inductor.graph import nodes, shapes
from cutlass_templates.spec.epilogue.ir import Kind

_KINDS: dict[tuple[bool, bool], Kind] = {
    (False, False): "",
    (False, True): "n",
    (True, False): "m",
    (True, True): "m,n",
}


@dataclass(frozen=True)
class Source:
    node: Node
    kind: Kind
    #: What to reshape it to, or None if it will do as it is.
    shape: tuple[int, ...] | None


def _groups(seen: Sequence[Any], result: Sequence[Any]) -> list[range] | None:
    """For each dimension of the result, the dimensions of its reshaped form that make it up."""
    groups = []
    end = len(seen)
    for size in reversed(result[1:]):
        starts = (i for i in range(end, -1, -1) if shapes.equal(math.prod(seen[i:end]), size))
        if (start := next(starts, None)) is None:
            return None
        groups.append(range(start, end))
        end = start
    return [range(end), *reversed(groups)]


def _spans(own: Sequence[Any], seen: Sequence[Any], result: Sequence[Any]) -> list[bool] | None:
    """Along which dimensions of the result a tensor varies. None if along only a part of one."""
    if all(shapes.equal(size, 1) for size in own):
        return [False] * len(result)
    if shapes.same_shape(own, seen):
        return [not shapes.equal(size, 1) for size in result]
    if (groups := _groups(seen, result)) is None:
        return None
    spans = [not all(shapes.equal(own[i], 1) for i in group) for group in groups]
    whole = (all(shapes.equal(own[i], seen[i]) for i in group) for group in groups)
    return spans if all(full or not span for span, full in zip(spans, whole, strict=True)) else None


def classify(node: Node, seen: Sequence[Any], result: Sequence[Any]) -> Source | None:
    """`node` is broadcast against a GEMM's result, whose shape has been changed to `seen`."""
    while node.target is nodes.aten.expand.default:
        node = node.all_input_nodes[0]
    tensor = nodes.value(node)
    if tensor is None or tensor.dtype not in nodes.INPUT_DTYPES or tensor.dim() > len(seen):
        return None
    spans = _spans([1] * (len(seen) - tensor.dim()) + list(tensor.shape), seen, result)
    if spans is None:
        return None
    kind = _KINDS[spans[-2], spans[-1]]
    wanted = [size if span else 1 for size, span in zip(result, spans, strict=True)]
    if shapes.same_shape(tensor.shape, wanted) or (
        tensor.dim() <= 1 and kind in ("", "n") and not any(spans[:-2])
    ):
        is_usable = kind != "m,n" or shapes.hint(tensor.stride(-1)) == 1
        return Source(node, kind, None) if is_usable else None
    # A reshape that has to copy a whole matrix would cost what fusing saves.
    if kind == "m,n" and not (
        shapes.is_contiguous(tensor) or shapes.has_even_rows(tensor, result[-1])
    ):
        return None
    shape = tuple(size if isinstance(size, int) else -1 for size in wanted)
    return Source(node, kind, shape) if shape.count(-1) <= 1 else None
