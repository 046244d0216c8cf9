"""Recognises a convolution that is one GEMM: no value of its input is in two of its windows."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from cutlass_templates import compat
from cutlass_templates.inductor.graph import nodes, rounding, shapes
from cutlass_templates.inductor.graph.schemas import arguments


@dataclass(frozen=True)
class Patches:
    """Each window of the input is a row of A, and each filter a column of B."""

    input: Node
    weight: Node
    bias: Node | None
    window: tuple[int, ...]
    stride: tuple[int, ...]


def channels_last(rank: int) -> list[int]:
    """The permutation that puts them there."""
    return [0, *range(2, rank), 1]


def is_channels_last(tensor: torch.Tensor) -> bool:
    return shapes.is_contiguous_in(tensor, channels_last(tensor.dim()))


def patches(node: Node) -> Patches | None:
    """For a patch embedding, and for a 1x1 convolution whose channels are last.

    With channels first, a 1x1 convolution would have to transpose its input and its result.
    """
    if node.target is not nodes.aten.convolution.default:
        return None
    given = arguments(node)
    x, weight = nodes.value(given["input"]), nodes.value(given["weight"])
    window = tuple(weight.shape[2:])
    stride, dilation = (
        tuple(given[name]) * (len(window) // len(given[name])) for name in ("stride", "dilation")
    )
    numbers = (*weight.shape, *stride, *dilation, *given["padding"], given["groups"])
    if not all(isinstance(each, int) for each in numbers) or x.dtype not in rounding.NARROW:
        return None
    is_plain = not given["transposed"] and given["groups"] == 1 and x.dim() == weight.dim()
    if not is_plain or any(given["padding"]):
        return None
    steps = zip(window, stride, dilation, strict=True)
    if any(size > 1 and (step != size or gap != 1) for size, step, gap in steps):
        return None
    if max(window) == 1 and not is_channels_last(x):
        return None
    return Patches(given["input"], given["weight"], given["bias"], window, stride)


def products_in(graph: Graph) -> Iterator[Node]:
    """The convolutions that are GEMMs, then the GEMMs, less any that a rewrite has since taken."""
    found = [node for node in graph.nodes if patches(node)]
    return itertools.chain((x for x in found if not compat.is_erased(x)), nodes.gemms_in(graph))
