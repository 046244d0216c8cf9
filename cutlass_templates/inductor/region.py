"""Turns the nodes that the matcher found into a problem, its inputs and its outputs."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from cutlass_templates.codegen import torch_ops
from cutlass_templates.errors import CantImplementError
from cutlass_templates.inductor import broadcast, nodes, products, shapes
from cutlass_templates.runtime.tensors import is_fp8
from cutlass_templates.spec.epilogue import GATED, PLAIN, Builder, Operand
from cutlass_templates.spec.expression import unparse
from cutlass_templates.spec.problem import GemmProblem

_MAX_ABSORBED_DEPTH = 24
_STEPS = ("floor", "ceil", "round", "trunc")


class Absorb(enum.Enum):
    """Which pointwise producers of an input are computed in the epilogue instead.

    A backward pass needs this: it recomputes an activation's derivative from a saved tensor.
    """

    PRIVATE = "those that nothing else reads"
    CASTS = "only casts to fp32"
    ALL = "also those that are then computed twice"


@dataclass(frozen=True)
class Region:
    #: At the sizes of the call that is being compiled.
    problem: GemmProblem
    gemms: tuple[Node, ...]
    #: The nodes that the fused kernel replaces, in the graph's order.
    members: tuple[Node, ...]
    #: The epilogue's inputs, in the problem's order.
    sources: tuple[broadcast.Source, ...]
    #: For each output of the problem, the members that are read from outside and hold its values.
    outputs: tuple[tuple[Node, ...], ...]

    @property
    def traffic_bytes(self) -> int:
        return sum(dtype.size_bytes for _, dtype in self.problem.matrices)

    @property
    def stored_bytes(self) -> int:
        return sum(x.dtype.size_bytes for x in self.problem.outputs if x.dtype)


def _has_step(node: Node) -> bool:
    """Whether the node jumps at a value other than 0, where a missing rounding would show."""
    name = nodes.op_name(node)
    return name in _STEPS or (name in torch_ops.COMPARISONS and bool(node.args[1] != 0))


class _Lowering:
    def __init__(
        self, gemms: Sequence[Node], members: Sequence[Node], absorb: Absorb, rounds: bool
    ) -> None:
        self.builder = Builder(nodes.touches_fp64(gemms[0]))
        self.sources: dict[str, broadcast.Source] = {}
        self._gemms = gemms
        self._members = set(members)
        self._absorb = absorb
        self._rounds = rounds or any(map(_has_step, members))
        self._result = nodes.value(gemms[0]).shape
        self._lowered: dict[Node, Operand] = {}

    def member(self, node: Node, depth: int = 0) -> Operand:
        """A node that holds one value for each of the GEMM's."""
        if node not in self._lowered:
            self._lowered[node] = self._compute(node, nodes.value(node).shape, depth)
        return self._lowered[node]

    def _compute(self, node: Node, seen: Sequence[Any], depth: int) -> Operand:
        if nodes.is_reshape(node):
            source = node.all_input_nodes[0]
            inner: Operand = self._operand(source, nodes.value(source).shape, depth)
            return inner
        if node in self._gemms:
            result = self._gemm(node)
            if nodes.value(node).dtype not in nodes.VALUE_DTYPES:
                return result
        elif is_fp8(nodes.value(node)):  # storing it does the rounding
            return self.builder.to_float(self._operand(node.args[0], seen, depth))
        else:
            name = nodes.op_name(node)
            args = [self._promoted(x, node, depth) for x in self._in_order(node)]
            kwargs = {key: self._promoted(x, node, depth) for key, x in node.kwargs.items()}
            if name in torch_ops.COMPARISONS and not isinstance(node.args[1], Node):
                dtype = nodes.value(node.all_input_nodes[0]).dtype
                args[1] = nodes.rounded(args[1], dtype) if dtype.is_floating_point else args[1]
            result = torch_ops.apply(self.builder, name, args, kwargs)
            if name == "convert_element_type":
                return result
        dtype = nodes.value(node).dtype
        if self._rounds or dtype == torch.bool:
            return torch_ops.cast(self.builder, result, dtype)
        return result

    def _promoted(self, argument: Any, node: Node, depth: int) -> Any:
        """Eager first converts integers, and tensors of no dimension, to the operation's type."""
        operand = self._operand(argument, nodes.value(node).shape, depth)
        name = nodes.op_name(node)
        if not self._rounds or not isinstance(argument, Node) or name == "convert_element_type":
            return operand
        dtype = nodes.value(node).dtype
        if name in torch_ops.COMPARISONS:
            sides: Any = map_arg(node.args, nodes.value)
            dtype = torch.result_type(*sides)
        is_kept = nodes.value(argument).dtype in (dtype, torch.bool) or not dtype.is_floating_point
        return operand if is_kept else torch_ops.cast(self.builder, operand, dtype)

    def _in_order(self, node: Node) -> Sequence[Any]:
        """`bias + acc` becomes `acc + bias`, so that the two share their kernels and winners."""
        commutes = nodes.op_name(node) in ("add", "mul") and not node.kwargs
        is_reversed = commutes and [x in self._members for x in node.args] == [False, True]
        return node.args[::-1] if is_reversed else node.args

    def _gemm(self, node: Node) -> Operand:
        names = PLAIN if len(self._gemms) == 1 else GATED
        product = products.product_of(node)
        name = names[self._gemms.index(node)]
        result = torch_ops.scaled_product(self.builder, name, product.alpha, product.beta)
        for scale in product.scales:
            result = self.builder.op("mul", result, self._input(scale, self._result))
        if product.bias is None or product.beta == 0:  # even a NaN in the bias is then ignored
            return result
        bias = self._operand(product.bias, self._result, 0)
        return self.builder.op("add", result, torch_ops.scaled(self.builder, bias, product.beta))

    def _operand(self, node: Any, seen: Sequence[Any], depth: int) -> Any:
        if not isinstance(node, Node):
            return node
        if node in self._members:
            return self.member(node)
        is_bool = nodes.value(node).dtype == torch.bool
        if (number := nodes.constant(node)) is not None:
            return self.builder.to_bool(number) if is_bool else number
        if nodes.is_widening(node):
            inner = node.all_input_nodes[0]
            if broadcast.classify(inner, seen, self._result):
                return self.builder.op("fp32", self._operand(inner, seen, depth))
        if depth < _MAX_ABSORBED_DEPTH and self._absorbs(node):
            return self.member(node, depth + 1)
        result = self._input(node, seen)
        return self.builder.to_bool(result) if is_bool else result

    def _input(self, node: Node, seen: Sequence[Any]) -> Operand:
        if (source := broadcast.classify(node, seen, self._result)) is None:
            raise CantImplementError(f"{node} is neither a scalar, a vector nor a whole matrix")
        if "m" in source.kind and nodes.op_name(self._gemms[0]) == "_grouped_mm":
            raise CantImplementError(f"{node} may mask the rows past the last group, which we skip")
        known = (name for name, each in self.sources.items() if each == source)
        name = next(known, f"x{len(self.sources)}")
        self.sources[name] = source
        return self.builder.input(name, source.kind)

    def _absorbs(self, node: Node) -> bool:
        if nodes.touches_fp64(nodes.without_reshapes(node)) and not self.builder.is_wide:
            return False
        if self._absorb is Absorb.CASTS or not self._is_computable(node) or _has_step(node):
            return False
        return self._absorb is Absorb.ALL or self._is_private(node, _MAX_ABSORBED_DEPTH)

    def _is_computable(self, node: Node) -> bool:
        if not shapes.equal(math.prod(nodes.value(node).shape), math.prod(self._result)):
            return False
        return nodes.is_pointwise(nodes.without_reshapes(node))

    def _is_private(self, node: Node, depth: int) -> bool:
        return depth > 0 and all(
            user in self._members
            or (
                (nodes.is_pointwise(user) or nodes.is_reshape(user))
                and self._is_private(user, depth - 1)
            )
            for user in node.users
        )


def build_region(
    plain: GemmProblem,
    gemms: Sequence[Node],
    members: Sequence[Node],
    absorb: Absorb,
    emulate_casts: bool,
) -> Region:
    lowering = _Lowering(gemms, members, absorb, emulate_casts)
    outputs: dict[tuple[Operand, torch.dtype, int], list[Node]] = {}
    returned: dict[tuple[Operand, torch.dtype], dict[Node, int]] = {}
    for node in members:
        if not set(members).issuperset(node.users):
            dtype = nodes.value(node).dtype
            stored = lowering.builder.without_rounding(
                lowering.member(node), shapes.dtype_name(dtype)
            )
            copy = 0
            if nodes.is_returned(node):  # the caller may write to one of two equal results
                copies = returned.setdefault((stored, dtype), {})
                copy = copies.setdefault(nodes.without_reshapes(node), len(copies))
            outputs.setdefault((stored, dtype, copy), []).append(node)
    graph = lowering.builder.finish([stored for stored, _, _ in outputs])
    sources = {each.name: lowering.sources[each.name] for each in graph.inputs}
    problem = replace(
        plain,
        epilogue=unparse(graph),
        out_dtype=tuple(shapes.dtype_name(dtype) for _, dtype, _ in outputs),
        input_dtypes={k: shapes.dtype_name(nodes.value(x.node).dtype) for k, x in sources.items()},
    )
    shapes.check_types(problem)
    return Region(
        problem,
        tuple(gemms),
        tuple(members),
        tuple(sources.values()),
        tuple(map(tuple, outputs.values())),
    )
