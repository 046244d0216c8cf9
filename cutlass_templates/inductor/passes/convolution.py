"""A patch embedding or a 1x1 convolution becomes a GEMM, with its epilogue.

The GEMM's result has its channels last. So the matcher is shown the pointwise nodes that follow the
convolution in that order too, where they are a reshape away from the product.
"""

import itertools
import math
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from cutlass_templates.errors import CantImplementError
from cutlass_templates.inductor.graph import (
    broadcast,
    convolutions,
    effects,
    nodes,
    rounding,
    shapes,
)
from cutlass_templates.inductor.graph.convolutions import Patches, channels_last, is_channels_last
from cutlass_templates.inductor.graph.nodes import aten
from cutlass_templates.inductor.passes import epilogue, matcher
from cutlass_templates.inductor.passes.rewrite import Op, Rewrite, Value
from cutlass_templates.inductor.passes.temporary_edit import TemporaryEdit
from cutlass_templates.inductor.task import Task


def _as_argument(shape: Any) -> list[int]:
    if (found := broadcast.as_argument(shape)) is None:
        raise CantImplementError("more than one of its sizes is symbolic")
    return list(found)


def _has_known_strides(node: Node) -> bool:
    """Whether a result of ours can be given the node's own."""
    return is_channels_last(nodes.value(node)) or shapes.is_contiguous(nodes.value(node))


class _AsGemm(TemporaryEdit):
    """The graph with a GEMM in place of the convolution, and a twin for each node that follows."""

    def __init__(self, convolution: Node) -> None:
        super().__init__(convolution)
        self._convolution = convolution
        self._add = partial(self.add, convolution)
        self._order = channels_last(nodes.value(convolution).dim())
        #: The permutation that puts the channels first again.
        self.back = [self._order.index(i) for i in range(len(self._order))]
        #: For each of the user's nodes, the one that has its values with the channels last.
        self.twins: dict[Node, Node] = {}

    def edit(self, patches: Patches) -> Node:
        """Gives the GEMM."""
        whole = self._convolution
        followers = sorted(nodes.reached([whole], self._is_follower))[1 : matcher.MAX_MEMBERS]
        gemm = self._product(patches)
        shape = _as_argument([nodes.value(whole).shape[i] for i in self._order])
        twin = self._add(aten.reshape.default, gemm, shape)
        self.twins[whole] = self._add(aten.add.Tensor, twin, patches.bias) if patches.bias else twin
        for node in followers:
            args = map_arg(node.args, partial(self._permuted, node))
            self.twins[node] = twin = self.add(node, node.target, *args, **node.kwargs)
            twin.meta[rounding.BARRIER] = node.meta.get(rounding.BARRIER)
        for node, twin in reversed(self.twins.items()):
            if node.users:
                self.redirect(node, self.add(node, aten.permute.default, twin, self.back))
            self.detach(node)
        return gemm

    def _is_follower(self, node: Node) -> bool:
        return (
            nodes.is_pointwise(node)
            and not any(isinstance(each, Node) for each in node.kwargs.values())
            and shapes.same_shape(nodes.value(node).shape, nodes.value(self._convolution).shape)
            and _has_known_strides(node)
            and effects.are_together([node, self._convolution])
        )

    def _permuted(self, reader: Node, source: Node) -> Node:
        if source in self.twins or nodes.value(source).dim() == 0:
            return self.twins.get(source, source)
        while nodes.value(source).dim() < len(self._order):
            source = self.add(reader, aten.unsqueeze.default, source, 0)
        return self.add(reader, aten.permute.default, source, self._order)

    def _as_rows(self, node: Node, order: list[int], depth: int) -> Node:
        rows = self._add(aten.permute.default, node, order)
        if not shapes.is_contiguous(nodes.value(rows)):
            rows = self._add(aten.clone.default, rows, memory_format=torch.contiguous_format)
        count = math.prod(nodes.value(rows).shape) // depth
        return self._add(aten.reshape.default, rows, _as_argument([count, depth]))

    def _product(self, patches: Patches) -> Node:
        """K runs in the order in which the weight is stored."""
        x, weight = patches.input, nodes.value(patches.weight)
        batch, _, *counts = nodes.value(self._convolution).shape
        for dim, (count, size, step) in enumerate(
            zip(counts, patches.window, patches.stride, strict=True), 2
        ):
            if size == 1 and step > 1:
                x = self._add(aten.slice.Tensor, x, dim, None, None, step)
            elif not shapes.equal(count * size, nodes.value(x).shape[dim]):
                if not isinstance(count, int):
                    raise CantImplementError("its windows may not cover a symbolic size")
                x = self._add(aten.slice.Tensor, x, dim, 0, count * size)
        split = (
            batch,
            weight.shape[1],
            *itertools.chain(*zip(counts, patches.window, strict=True)),
        )
        x = self._add(aten.reshape.default, x, _as_argument(split))
        inner = self._order if is_channels_last(weight) else [*range(weight.dim())]
        order = [0, *range(2, len(split), 2), *(2 * i - 1 for i in inner[1:])]
        depth = math.prod(weight.shape[1:])
        a, b = self._as_rows(x, order, depth), self._as_rows(patches.weight, inner, depth)
        return self._add(aten.mm.default, a, self._add(aten.permute.default, b, [1, 0]))


def _with_strides_of(node: Node, value: Value) -> Value:
    """Inductor makes this copy only for a reader that depends on the strides."""
    if is_channels_last(nodes.value(node)):
        return value
    return Op(aten.clone.default, (value,), {"memory_format": torch.contiguous_format})


def _rewrite(convolution: Node, patches: Patches, edited: _AsGemm) -> Rewrite:
    region = epilogue.region_of(edited.edit(patches))
    calls = edited.translate(epilogue.rewrite_of(Task(region.problem), [region]))
    replaced = [x for x, twin in edited.twins.items() if x is convolution or twin in region.members]
    results = {
        node: _with_strides_of(node, Op(aten.permute.default, (edited.read(twin), edited.back)))
        for node in replaced
        if (twin := edited.twins[node]).users.keys() - set(region.members)
    }
    return Rewrite(tuple(replaced), calls, results)


def propose(convolution: Node, rejected: Collection[Node] = ()) -> Iterator[Rewrite]:
    patches = convolutions.patches(convolution)
    assert patches
    if not _has_known_strides(convolution):
        raise CantImplementError("its channels are neither first nor last")
    with _AsGemm(convolution) as edited:
        rewrite = _rewrite(convolution, patches, edited)
    if not epilogue.has_kernels(rewrite.calls[0]):
        raise CantImplementError("the cache has no kernel for it, and none can be built")
    yield rewrite
