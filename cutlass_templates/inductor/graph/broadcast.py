"""Decides whether a tensor that meets a GEMM's result can be an input of its epilogue."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from cutlass_templates.inductor.graph import nodes, shapes
from cutlass_templates.spec.epilogue.domains import MAX_RUN, Domain
from cutlass_templates.spec.epilogue.ir import Kind


@dataclass(frozen=True)
class Source:
    node: Node
    kind: Kind
    #: What to reshape it to, or None if it will do as it is.
    shape: tuple[int, ...] | None


def dimension_groups(seen: Sequence[Any], result: Sequence[Any]) -> list[range] | None:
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


def _run(own: Sequence[Any], seen: Sequence[Any], group: range) -> int | None:
    """How many neighbours along one dimension of the result share a value of the tensor.

    It is 0 if all do, and None if those that do are no neighbours.
    """
    varying = [i for i in group if not shapes.equal(own[i], 1)]
    if not varying:
        return 0
    if not all(shapes.equal(own[i], seen[i]) for i in range(group.start, varying[-1] + 1)):
        return None
    run = math.prod(seen[varying[-1] + 1 : group.stop])
    return run if isinstance(run, int) else None


def _runs(own: Sequence[Any], seen: Sequence[Any], result: Sequence[Any]) -> list[int] | None:
    """`_run` for each dimension of the result."""
    if all(shapes.equal(size, 1) for size in own):
        return [0] * len(result)
    if shapes.same_shape(own, seen):
        return [int(not shapes.equal(size, 1)) for size in result]
    found = [_run(own, seen, group) for group in dimension_groups(seen, result) or ()]
    runs = [run for run in found if run is not None]
    return runs if len(runs) == len(result) else None


def as_argument(shape: Sequence[Any]) -> tuple[int, ...] | None:
    """A shape as a reshape takes it. None if more than one size is symbolic."""
    result = tuple(size if isinstance(size, int) else -1 for size in shape)
    return result if result.count(-1) <= 1 else None


def classify(
    node: Node, seen: Sequence[Any], result: Sequence[Any], takes_runs: bool = False
) -> Source | None:
    """`node` is broadcast against a GEMM's result, whose shape has been changed to `seen`.

    With `takes_runs`, it may have one row for each run of the result's rows.
    """
    while node.target is nodes.aten.expand.default:
        node = node.all_input_nodes[0]
    tensor = nodes.value(node)
    if tensor is None or tensor.dtype not in nodes.INPUT_DTYPES or tensor.dim() > len(seen):
        return None
    runs = _runs([1] * (len(seen) - tensor.dim()) + list(tensor.shape), seen, result)
    if runs is None:
        return None
    *batch, rows, columns = runs
    if max([*batch, columns]) > 1 or rows > (MAX_RUN if takes_runs else 1):
        return None
    kind = str(Domain(rows, bool(columns)))
    wanted = [
        size // run if run > 1 else size if run else 1
        for size, run in zip(result, runs, strict=True)
    ]
    if shapes.same_shape(tensor.shape, wanted) or (
        tensor.dim() <= 1 and kind in ("", "n") and not any(batch)
    ):
        is_usable = kind != "m,n" or shapes.hint(tensor.stride(-1)) == 1
        return Source(node, kind, None) if is_usable else None
    # A reshape that has to copy a whole matrix would cost what fusing saves.
    if kind == "m,n" and not (
        shapes.is_contiguous(tensor) or shapes.has_even_rows(tensor, result[-1])
    ):
        return None
    return Source(node, kind, shape) if (shape := as_argument(wanted)) else None
