"""Follows each column of a head through the nodes behind a GEMM, as a formula in the product.

The result is seen as (rows..., heads, columns). Those leading dimensions may then only be permuted.
The columns may be sliced, joined and reshaped at will: a small tensor of formulas' numbers goes
through the same operators. So a rotation is found by what it does, however it is spelled.
"""

import heapq
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from cutlass_templates import compat
from cutlass_templates.compat import pytree
from cutlass_templates.errors import CantImplementError
from cutlass_templates.inductor.graph import effects, nodes, rounding, shapes
from cutlass_templates.inductor.graph.nodes import aten
from cutlass_templates.inductor.graph.schemas import arguments
from cutlass_templates.spec.epilogue.ir import HEAD_MULTIPLE, MAX_HEAD

_MAX_NODES = 64
#: They rearrange the dimension that their argument `dim` names.
_ALONG_DIM = ("slice", "select", "split", "split_with_sizes", "unbind", "unsqueeze", "cat")
_SUMS = (aten.sum.dim_IntList, aten.mean.dim)
#: Nothing here jumps, so the roundings that Inductor leaves out cannot show.
_SMOOTH = (
    *("add", "sub", "mul", "div", "neg", "pow", "rsqrt", "sqrt", "reciprocal", "fma", "abs"),
    *("clamp_min", "clamp_max", "convert_element_type"),
)
_FLOATS = (torch.float32, *rounding.NARROW)


@dataclass(frozen=True, eq=False)
class Outside:
    """A tensor that is broadcast against a head."""

    node: Node
    #: For each of its leading dimensions, which of the head view's that is.
    order: tuple[int, ...]
    #: Its shape, with the leading 1s that broadcasting adds.
    shape: tuple[Any, ...]

    def _varying(self) -> set[int]:
        return {
            x for x, size in zip(self.order, self.shape, strict=False) if not shapes.equal(size, 1)
        }

    @property
    def by_head(self) -> bool:
        return len(self.order) - 1 in self._varying()

    @property
    def by_row(self) -> bool:
        return len(self._varying()) > self.by_head

    @property
    def width(self) -> int:
        return int(math.prod(self.shape[len(self.order) :]))


@dataclass(frozen=True, eq=False)
class Formula:
    #: An operation or a sum of `args`, a value of an `Outside`, or None for the head view's.
    source: Node | Outside | None
    args: tuple[Any, ...] = ()
    #: Which value of the `Outside` it is.
    index: int = 0
    #: The columns of the head view that it reads, other than through a sum.
    columns: frozenset[int] = frozenset()
    reads_table: bool = False


@dataclass(frozen=True)
class _Probe:
    #: The numbers of formulas, shaped as the node is but for leading dimensions of 1. Or a list.
    numbers: Any
    order: tuple[int, ...]


def is_head_view(node: Node, width: Any) -> bool:
    """Whether it reshapes rows of that width into heads."""
    shape = nodes.value(node).shape
    if not nodes.is_reshape(node) or len(shape) < 3:
        return False
    is_known = all(isinstance(size, int) for size in (*shape[-2:], width))
    is_cut = is_known and shape[-2] * shape[-1] == width
    return is_cut and shape[-1] % HEAD_MULTIPLE == 0 and shape[-1] <= MAX_HEAD


def _require(condition: object) -> None:
    if not condition:
        raise CantImplementError("it does not work within a head")


class HeadTrace:
    def __init__(self, view: Node) -> None:
        self.view = view
        *self._leading, self.head = nodes.value(view).shape
        self._formulas: list[Formula] = []
        self._outside: dict[object, Any] = {}
        #: In the graph's order.
        self._probes: dict[Node, _Probe] = {}
        with compat.disable_current_modes():
            own = [Formula(None, columns=frozenset([i])) for i in range(self.head)]
            numbers = self._numbered(own, [self.head])
            self._probes[view] = _Probe(numbers, tuple(range(len(self._leading))))
            self._grow()

    @property
    def nodes(self) -> list[Node]:
        return list(self._probes)

    def order(self, node: Node) -> tuple[int, ...]:
        return self._probes[node].order

    def formulas(self, node: Node) -> list[Formula]:
        """For each value that the node has in a head."""
        with compat.disable_current_modes():
            return [self._formulas[i] for i in self._probes[node].numbers.flatten().tolist()]

    def _grow(self) -> None:
        heap, queued = sorted(self.view.users), set(self.view.users)
        while heap and len(self._probes) < _MAX_NODES:
            node = heapq.heappop(heap)
            if node.op != "call_function" or not effects.are_together([node, self.view]):
                continue
            try:
                self._probes[node] = self._follow(node)
            except CantImplementError:
                continue
            for user in node.users.keys() - queued:
                queued.add(user)
                heapq.heappush(heap, user)

    def _numbered(self, formulas: Sequence[Formula], shape: Sequence[int]) -> Any:
        first = len(self._formulas)
        self._formulas += formulas
        numbers = torch.arange(first, len(self._formulas), device="cpu")
        return numbers.view(*[1] * len(self._leading), *shape)

    def _follow(self, node: Node) -> _Probe:
        known = [self._probes[x] for x in node.all_input_nodes if x in self._probes]
        _require(len({x.order for x in known}) == 1 and not node.meta.get(rounding.BARRIER))
        (numbers, order), count = (known[0].numbers, known[0].order), len(self._leading)
        if node.target is operator.getitem:
            return _Probe(numbers[node.args[1]], order)
        if node.target is aten.permute.default:
            dims = [dim % numbers.dim() for dim in arguments(node)["dims"]]
            _require(max(dims[:count]) < count)
            return _Probe(numbers.permute(dims), tuple(order[dim] for dim in dims[:count]))
        for result in pytree.tree_leaves(node.meta.get("val")):
            _require(isinstance(result, torch.Tensor) and result.dtype in _FLOATS)
            _require(shapes.same_shape(result.shape[:count], [self._leading[i] for i in order]))
            own = result.shape[count:]
            _require(all(isinstance(size, int) for size in own) and 0 < math.prod(own) <= self.head)
        return _Probe(self._numbers(node, numbers, order), order)

    def _numbers(self, node: Node, first: Any, order: tuple[int, ...]) -> Any:
        name, count = nodes.op_name(node), len(order)
        if name in _SMOOTH:
            return self._pointwise(node, order, nodes.value(node).dim())
        if node.target in _SUMS:
            dims = sorted(dim % first.dim() for dim in arguments(node)["dim"] or ())
            _require(dims == [*range(count, first.dim())] and first.numel() == self.head)
            terms = tuple(self._formulas[i] for i in first.flatten().tolist())
            return self._numbered([Formula(node, terms)], nodes.value(node).shape[count:])
        if nodes.is_reshape(node) or name in ("clone", "squeeze"):
            return first.reshape(*[1] * count, *nodes.value(node).shape[count:])
        if name == "expand":
            _require(nodes.value(node).dim() == first.dim())
            return first.expand(*[1] * count, *nodes.value(node).shape[count:])
        _require(name in (*_ALONG_DIM, "rev"))
        _require(all(x in self._probes for x in node.all_input_nodes))
        given, rank = arguments(node), first.dim() + (name == "unsqueeze")
        _require(all(dim % rank >= count for dim in given.get("dims") or [given["dim"]]))
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: self._probes[x].numbers)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def _pointwise(self, node: Node, order: tuple[int, ...], rank: int) -> Any:
        _require(not any(isinstance(x, Node) for x in node.kwargs.values()))
        operands = [self._operand(x, order, rank) if isinstance(x, Node) else x for x in node.args]
        shape = torch.broadcast_shapes(*(x.shape for x in operands if isinstance(x, torch.Tensor)))
        lists = [
            [self._formulas[i] for i in x.expand(shape).flatten().tolist()]
            if isinstance(x, torch.Tensor)
            else [x] * shape.numel()
            for x in operands
        ]
        formulas = []
        for args in zip(*lists, strict=True):
            own = [x for x in args if isinstance(x, Formula)]
            columns = frozenset[int]().union(*(x.columns for x in own))
            formulas.append(Formula(node, args, 0, columns, any(x.reads_table for x in own)))
        return self._numbered(formulas, shape[len(self._leading) :])

    def _operand(self, node: Node, order: tuple[int, ...], rank: int) -> Any:
        if node in self._probes:
            _require(self._probes[node].numbers.dim() == rank)
            return self._probes[node].numbers
        if (number := nodes.constant(node)) is not None:
            return number
        while node.target is aten.expand.default:
            node = node.all_input_nodes[0]
        _require((tensor := nodes.value(node)) is not None)
        outside = Outside(node, order, (*[1] * (rank - tensor.dim()), *tensor.shape))
        own = outside.shape[len(order) :]
        _require(tensor.dtype in _FLOATS and all(isinstance(size, int) for size in own))
        _require(outside.by_row + outside.by_head <= (outside.width > 1))
        is_offset = nodes.op_name(node) == "add" and len(node.all_input_nodes) == 1
        is_cheap = nodes.is_widening(node) or (is_offset and not outside.by_row)
        inner = nodes.value(node.all_input_nodes[0]) if is_cheap else None
        if inner is not None and inner.dtype in _FLOATS:
            return self._pointwise(node, order, rank)  # it would be a kernel of its own
        key = (node, order, rank)
        if key not in self._outside:
            values = [
                Formula(outside, index=i, reads_table=outside.by_row) for i in range(outside.width)
            ]
            self._outside[key] = self._numbered(values, own)
        return self._outside[key]
