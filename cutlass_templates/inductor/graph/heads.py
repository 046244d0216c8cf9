"""Finds the nodes behind a GEMM that work within its heads, and writes them down as steps.

The result is seen as (rows..., heads, columns). Those leading dimensions may then only be permuted.
The columns may be sliced, joined and reshaped at will. Steps name no node, so layers that are alike
give equal ones.
"""

import heapq
import math
import operator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from cutlass_templates.compat import pytree
from cutlass_templates.errors import CantImplementError, require
from cutlass_templates.inductor.graph import effects, nodes, rounding, shapes
from cutlass_templates.inductor.graph.nodes import aten
from cutlass_templates.inductor.graph.schemas import arguments
from cutlass_templates.spec.epilogue.ir import HEAD_MULTIPLE, MAX_HEAD, Kind

_MAX_NODES = 64
#: They rearrange the dimensions that their argument `dim` or `dims` names.
_ALONG_DIM = ("slice", "select", "split", "split_with_sizes", "unbind", "unsqueeze", "cat", "rev")
SUMS = (aten.sum.dim_IntList, aten.mean.dim)
#: Nothing here jumps, so the roundings that Inductor leaves out cannot show.
SMOOTH = (
    *("add", "sub", "mul", "div", "neg", "pow", "rsqrt", "sqrt", "reciprocal", "fma", "abs"),
    *("clamp_min", "clamp_max", "convert_element_type"),
)


@dataclass(frozen=True)
class Outside:
    """A tensor that is broadcast against a head."""

    node: Node
    #: For each of its leading dimensions, which of the head view's that is.
    order: tuple[int, ...]
    #: With the leading 1s that broadcasting adds.
    rank: int

    @property
    def shape(self) -> tuple[Any, ...]:
        own = nodes.value(self.node).shape
        return *[1] * (self.rank - len(own)), *own

    def _varying(self) -> set[int]:
        sizes = zip(self.order, self.shape, strict=False)
        return {dim for dim, size in sizes if not shapes.equal(size, 1)}

    @property
    def by_head(self) -> bool:
        return len(self.order) - 1 in self._varying()

    @property
    def by_row(self) -> bool:
        return len(self._varying()) > self.by_head

    @property
    def width(self) -> int:
        return int(math.prod(self.shape[len(self.order) :]))


@dataclass(frozen=True)
class Earlier:
    """As an argument, the value of that step."""

    position: int


class Step(NamedTuple):
    #: An operator, or for an `Outside` the kind of input that it is. The first step is the view.
    target: Any
    #: Of its value, with leading dimensions of 1. A list of tensors has none.
    shape: tuple[int, ...] = ()
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()


def is_head_view(node: Node, width: Any) -> bool:
    """Whether it reshapes rows of that width into heads."""
    shape = nodes.value(node).shape
    if not nodes.is_reshape(node) or len(shape) < 3:
        return False
    is_known = all(isinstance(size, int) for size in (*shape[-2:], width))
    is_cut = is_known and shape[-2] * shape[-1] == width
    return is_cut and shape[-1] % HEAD_MULTIPLE == 0 and shape[-1] <= MAX_HEAD


_require = partial(require, reason="it does not work within a head")


class HeadTrace:
    def __init__(self, view: Node) -> None:
        self.view = view
        *self._leading, self.head = nodes.value(view).shape
        self.steps: list[Step] = []
        #: The position of each one's step.
        self.outside: dict[Outside, int] = {}
        self.positions = {view: self._add(Step(None, self._shape([self.head]))).position}
        #: For each node's leading dimensions, which of the view's they are.
        self.orders = {view: tuple(range(len(self._leading)))}
        heap, queued = sorted(view.users), set(view.users)
        while heap and len(self.positions) < _MAX_NODES:
            if self._follow(node := heapq.heappop(heap)):
                for user in node.users.keys() - queued:
                    queued.add(user)
                    heapq.heappush(heap, user)

    def is_statistic(self, node: Node) -> bool:
        """Whether it has one value for each head, as a norm's factor does."""
        shape = self.steps[self.positions[node]].shape
        return bool(shape) and math.prod(shape) == 1

    def _add(self, step: Step) -> Earlier:
        self.steps.append(step)
        return Earlier(len(self.steps) - 1)

    def _shape(self, trailing: Any) -> tuple[int, ...]:
        _require(all(isinstance(x, int) for x in trailing) and 0 < math.prod(trailing) <= self.head)
        return *[1] * len(self._leading), *trailing

    def _follow(self, node: Node) -> bool:
        if node.op != "call_function" or not effects.are_together([node, self.view]):
            return False
        try:
            orders = {self.orders[x] for x in node.all_input_nodes if x in self.orders}
            _require(len(orders) == 1 and not node.meta.get(rounding.BARRIER))
            order, count = orders.pop(), len(self._leading)
            if node.target is aten.permute.default:
                dims = [dim % nodes.value(node).dim() for dim in arguments(node)["dims"][:count]]
                _require(max(dims) < count)
                order = tuple(order[dim] for dim in dims)
            for result in pytree.tree_leaves(node.meta.get("val")):
                _require(isinstance(result, torch.Tensor) and result.dtype in nodes.FLOATS)
                _require(shapes.same_shape(result.shape[:count], [self._leading[i] for i in order]))
                shape = self._shape(result.shape[count:])
            step = self._step(node, order, () if nodes.value(node) is None else shape)
        except CantImplementError:
            return False
        self.positions[node], self.orders[node] = self._add(step).position, order
        return True

    def _step(self, node: Node, order: tuple[int, ...], shape: tuple[int, ...]) -> Step:
        name, count = nodes.op_name(node), len(order)
        if name in SMOOTH:
            return self._pointwise(node, order, shape)
        first = node.all_input_nodes[0]
        _require(first in self.positions)
        own, rank = (Earlier(self.positions[first]),), len(self.steps[self.positions[first]].shape)
        if nodes.is_reshape(node) or name in ("clone", "squeeze"):
            return Step(aten.reshape.default, shape, (*own, shape))
        if name == "expand":
            _require(len(shape) == rank)
            return Step(node.target, shape, (*own, shape))
        if node.target in SUMS:
            dims = sorted(dim % rank for dim in arguments(node)["dim"] or ())
            _require(dims == [*range(count, rank)])
            return Step(node.target, shape, own)
        if node.target not in (operator.getitem, aten.permute.default):
            _require(name in _ALONG_DIM)
            given, rank = arguments(node), rank + (name == "unsqueeze")
            _require(all(dim % rank >= count for dim in given.get("dims") or [given["dim"]]))
        kwargs = tuple((key, self._within(x)) for key, x in node.kwargs.items())
        return Step(node.target, shape, self._within(node.args), kwargs)

    def _within(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return tuple(map(self._within, argument))
        _require(not isinstance(argument, Node) or argument in self.positions)
        return Earlier(self.positions[argument]) if isinstance(argument, Node) else argument

    def _pointwise(self, node: Node, order: tuple[int, ...], shape: tuple[int, ...]) -> Step:
        _require(not any(isinstance(each, Node) for each in node.kwargs.values()))
        args = (
            self._operand(x, order, len(shape)) if isinstance(x, Node) else x for x in node.args
        )
        return Step(node.target, shape, tuple(args), tuple(node.kwargs.items()))

    def _operand(self, node: Node, order: tuple[int, ...], rank: int) -> Earlier | float:
        if node in self.positions:
            _require(len(self.steps[self.positions[node]].shape) == rank)
            return Earlier(self.positions[node])
        if (number := nodes.constant(node)) is not None:
            return number
        while node.target is aten.expand.default:
            node = node.all_input_nodes[0]
        _require(nodes.value(node) is not None and nodes.value(node).dtype in nodes.FLOATS)
        outside = Outside(node, order, rank)
        shape = self._shape(outside.shape[len(order) :])
        _require(outside.by_row + outside.by_head <= (outside.width > 1))
        is_offset = nodes.op_name(node) == "add" and len(node.all_input_nodes) == 1
        is_cheap = nodes.is_widening(node) or (is_offset and not outside.by_row)
        if (
            is_cheap
            and getattr(nodes.value(node.all_input_nodes[0]), "dtype", None) in nodes.FLOATS
        ):
            return self._add(self._pointwise(node, order, shape))  # or it would take a kernel
        if outside not in self.outside:
            self.outside[outside] = self._add(Step(self._kind(outside), shape)).position
        return Earlier(self.outside[outside])

    def _kind(self, outside: Outside) -> Kind:
        if outside.width == 1:
            return ""
        return "n" if outside.by_head else "m," * outside.by_row + f"n%{self.head}"
