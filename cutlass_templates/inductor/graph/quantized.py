"""The forms that a product with a quantised weight takes in a graph.

One is torch's int4 operator. The other is an `mm` whose B is decoded and scaled first.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from cutlass_templates import compat
from cutlass_templates.errors import CantImplementError, InvalidInputError, require
from cutlass_templates.inductor.graph import nodes, shapes, unpacking
from cutlass_templates.inductor.graph.nodes import CONVERT, aten
from cutlass_templates.runtime import tinygemm
from cutlass_templates.spec.quantization import GROUPS, TILE_COLUMNS, TILE_DEPTH, Quantization

#: In an mm's meta, it says that our kernel is to decode its B. See `passes.quantized`.
DECODES = "cutlass_templates_decodes"
_POINT_TYPES = {torch.int8: "int8points", torch.uint8: "uint8points"}
#: A difference of bytes cannot wrap around in these.
_WIDE_INTEGERS = (torch.int16, torch.int32, torch.int64)
#: By the type of a point, the codes whose difference from it bf16 holds exactly.
_EXACT_DIFFERENCES = {torch.int8: ("uint4", "uint4b8", "int4", "int8"), torch.uint8: ("uint4",)}
#: Each is an operator, and its second argument.
_Views = tuple[tuple[Any, Any], ...]
_TRANSPOSE = (aten.permute.default, [1, 0])


@dataclass(frozen=True)
class Viewed:
    """A node, and the views that give it the shape which a problem has for it."""

    node: Node
    views: _Views


@dataclass(frozen=True)
class Weight:
    quantization: Quantization
    codes: Viewed
    #: Its scales, and then its zeros.
    factors: tuple[Viewed, ...]
    #: That of the codes, once viewed.
    layout: shapes.Operand


class _Step(NamedTuple):
    factor: Viewed
    #: The types of the factor, and of the result of applying it.
    dtype: torch.dtype
    result: torch.dtype


def _is_static(node: Node) -> bool:
    tensor = nodes.value(node)
    return all(isinstance(x, int) for x in (*tensor.shape, *tensor.stride()))


def _reshaped(node: Node, *shape: int) -> _Views:
    return () if nodes.value(node).shape == shape else ((aten.reshape.default, list(shape)),)


def _of_tinygemm(gemm: Node) -> Weight:
    args: Any = gemm.args
    a, packed, group, pairs = args
    require(_is_static(packed) and _is_static(pairs), "it is quantised, with a symbolic N or K")
    codes, factors = nodes.value(packed), nodes.value(pairs)
    require(
        codes.shape[2:] == tinygemm.TILE_SHAPE and codes.dtype == torch.int32,
        "its weight is not packed with 8 inner tiles along K",
    )
    require(isinstance(group, int) and group in GROUPS, f"it has groups of {group}")
    n, k = TILE_COLUMNS * codes.shape[0], TILE_DEPTH * codes.shape[1]
    require(
        factors.shape == (k // group, n, 2)
        and shapes.hint(nodes.value(a).shape[-1]) == k
        and factors.dtype == nodes.value(a).dtype == torch.bfloat16
        and codes.is_contiguous()
        and factors.is_contiguous(),
        "its weight and its scales are not as tinygemm takes them",
    )
    own = tinygemm.quantization(group)
    words = k // own.packing
    return Weight(
        own,
        Viewed(packed, (*_reshaped(packed, n, words), _TRANSPOSE)),
        (Viewed(pairs, _reshaped(pairs, k // group, 2 * n)),),
        ((words, n), (1, words), 0),
    )


class _Reader:
    """Walks from B towards its codes."""

    def __init__(self, b: Node, dtype: torch.dtype) -> None:
        self._node, self._is_by_column, self._dtype = b, False, dtype
        self._k, self._n = nodes.value(b).shape
        self._groups: set[int] = set()

    def _is_whole(self, node: Any) -> bool:
        found = nodes.value(node) if isinstance(node, Node) else None
        return found is not None and shapes.equal(found.numel(), self._n * self._k)

    def _skip_views_and_casts(self) -> None:
        while True:
            is_cast = self._node.target is CONVERT
            is_cast = is_cast and nodes.value(self._node).dtype in (self._dtype, torch.float32)
            if unpacking.is_transpose(self._node, self._n, self._is_by_column):
                self._is_by_column = not self._is_by_column
            elif not is_cast and not unpacking.keeps_order(self._node):
                return
            self._node = self._node.all_input_nodes[0]

    def _factor(self, node: Node) -> Viewed | None:
        """The tensor that gives each value of the node in hand its scale, or its zero."""
        shape, is_by_column = nodes.value(self._node).shape, self._is_by_column
        while self._is_whole(node):  # as after `repeat_interleave`
            if unpacking.is_transpose(node, self._n, is_by_column):
                is_by_column = not is_by_column
            elif not unpacking.keeps_order(node) and node.target is not aten.expand.default:
                return None
            shape, node = nodes.value(node).shape, node.all_input_nodes[0]
        while node.target is CONVERT and self._is_exact(node):
            node = node.all_input_nodes[0]
        if not _is_static(node):
            return None
        own = (*[1] * (len(shape) - nodes.value(node).dim()), *nodes.value(node).shape)
        if math.prod(own) == 1:
            self._groups.add(0)
            return Viewed(node, (*_reshaped(node, 1), (aten.expand.default, [self._n])))
        # The dimensions that it is broadcast along must be the last ones of K.
        spread = [i for i, size in enumerate(own) if size != shape[i]]
        group, after = math.prod(shape[i] for i in spread), math.prod(shape[spread[-1] + 1 :])
        is_one_run = math.prod(shape[spread[0] :]) == group * after
        if not is_one_run or after != (1 if is_by_column else self._n) or self._k % group:
            return None
        self._groups.add(group % self._k)
        if (count := self._k // group) == 1:
            return Viewed(node, _reshaped(node, self._n))
        if is_by_column:
            return Viewed(node, (*_reshaped(node, self._n, count), _TRANSPOSE))
        return Viewed(node, _reshaped(node, count, self._n))

    def _is_exact(self, cast: Node) -> bool:
        source, result = (nodes.value(x).dtype for x in (cast.all_input_nodes[0], cast))
        if source in _POINT_TYPES:
            return result in (self._dtype, torch.float32, *_WIDE_INTEGERS)
        return (source, result) == (self._dtype, torch.float32)

    def _take(self, target: Any) -> _Step | None:
        """Passes the node in hand, if it applies a factor with this operator."""
        self._skip_views_and_casts()
        node = self._node
        if node.target is not target or node.kwargs or len(node.all_input_nodes) != 2:
            return None
        inputs = node.all_input_nodes
        for rest, other in (inputs, inputs[::-1])[: 1 if target is aten.sub.Tensor else 2]:
            is_tensor = nodes.value(other) is not None and nodes.constant(other) is None
            is_tensor = is_tensor and nodes.value(other).device == nodes.value(node).device
            if is_tensor and self._is_whole(rest) and (factor := self._factor(other)):
                self._node = rest
                return _Step(factor, nodes.value(factor.node).dtype, nodes.value(node).dtype)
        return None

    def _zeros(self, offsets: _Step | None, points: _Step | None, number: str) -> str:
        """The kernel rounds a code less its point, which must be exact or as it is written."""
        floats = (self._dtype, torch.float32)
        if offsets:
            is_fit = offsets.dtype == self._dtype and offsets.result in floats and not points
            require(is_fit, "its offsets fit no format")
            return "offsets"
        if not points:
            return ""
        is_exact = number in _EXACT_DIFFERENCES.get(points.dtype, ())
        results = (*floats, *_WIDE_INTEGERS) if is_exact else floats[:1]
        require(
            points.dtype in (self._dtype, *_POINT_TYPES) and points.result in results,
            "its zero points fit no format",
        )
        return _POINT_TYPES.get(points.dtype, "points")

    def _codes(self, found: unpacking.Unpacked, own: Quantization) -> tuple[Viewed, shapes.Operand]:
        stored, shape = nodes.value(found.stored), (self._k // own.packing, self._n)
        views: _Views = ()
        if stored.dtype != torch.uint8 and own.bits == 4:
            views += ((aten.view.dtype, torch.uint8),)
        if found.is_by_column:
            is_view = stored.shape == shape[::-1] or stored.is_contiguous()
            views += (*_reshaped(found.stored, *shape[::-1]), _TRANSPOSE)
        else:
            is_view = stored.shape == shape
        require(is_view, "its codes are not a matrix")
        with stored.fake_mode:
            for target, argument in views:
                stored = target(stored, argument)
        return Viewed(found.stored, views), (shape, stored.stride(), stored.storage_offset())

    def weight(self) -> Weight:
        offsets, scales, points = map(
            self._take, (aten.add.Tensor, aten.mul.Tensor, aten.sub.Tensor)
        )
        found = unpacking.find(self._node, self._n, self._is_by_column)
        if not found or not _is_static(found.stored) or not (number := unpacking.number_of(found)):
            raise CantImplementError("its B is not decoded from stored codes")
        require(len(self._groups) <= 1, "its scales and its zeros have different groups")
        scale_type = "fp32" if scales and scales.dtype == torch.float32 else ""
        if scales:
            results = (torch.float32, scales.dtype)
            is_fit = scales.dtype in (self._dtype, torch.float32) and scales.result in results
            require(is_fit, "its scales fit no format")
        zeros = self._zeros(offsets, points, number[0])
        require(scales or not zeros, "it has zeros, and no scales")
        try:
            own = Quantization(*number, min(self._groups, default=None), scale_type, zeros)
        except InvalidInputError as error:
            raise CantImplementError(str(error)) from None
        codes, layout = self._codes(found, own)
        return Weight(own, codes, tuple(x.factor for x in (scales, offsets, points) if x), layout)


def decoded(b: Node, dtype: torch.dtype) -> Weight:
    """Raises CantImplementError unless a kernel of ours could compute this B from its codes."""
    require(nodes.value(b).dim() == 2 and _is_static(b), "its B is not a matrix of a fixed size")
    return _Reader(b, dtype).weight()


def is_quantized(gemm: Node) -> bool:
    return gemm.target is compat.INT4_MM or DECODES in gemm.meta


def weight_of(gemm: Node) -> Weight | None:
    """Raises CantImplementError for a form of torch's int4 operator that we cannot read."""
    if gemm.target is compat.INT4_MM:
        return _of_tinygemm(gemm)
    a, b = nodes.operands(gemm)
    return decoded(b, nodes.value(a).dtype) if DECODES in gemm.meta else None
