"""Translates the pointwise nodes behind a GEMM into the epilogue IR, with their roundings."""

import enum
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from cutlass_templates.codegen import torch_ops
from cutlass_templates.compat import config
from cutlass_templates.errors import CantImplementError, require
from cutlass_templates.inductor.graph import (
    broadcast,
    effects,
    nodes,
    norms,
    products,
    reductions,
    rounding,
    routing,
    shapes,
)
from cutlass_templates.runtime.tensors import is_fp8
from cutlass_templates.spec.epilogue.ir import GATED, PLAIN, Builder, Norm, Operand

_MAX_ABSORBED_DEPTH = 24
_MAX_ABSORBED = 40
_STEPS = ("floor", "ceil", "round", "trunc")


class Absorb(enum.Enum):
    """Which pointwise producers of an input are computed in the epilogue instead.

    A backward pass needs this: it recomputes an activation's derivative from a saved tensor.
    """

    PRIVATE = "those that nothing else reads"
    CASTS = "only casts to fp32"
    ALL = "also those that are then computed twice"


@dataclass(frozen=True)
class Rules:
    #: Whether every step rounds as eager's does.
    emulates_casts: bool
    #: Whether an input may have one row for each run of rows.
    takes_runs: bool = False
    #: Whether a grouped GEMM may write the rows past its last group, and so clean them.
    fills: bool = False
    #: The 16-bit members that are stored in fp32.
    wide: frozenset[Node] = frozenset()
    #: The members that are not stored for their other readers, as Inductor computes them again.
    recomputed: frozenset[Node] = frozenset()


def _has_step(node: Node) -> bool:
    """Whether the node jumps at a value other than 0, where a missing rounding would show."""
    name = nodes.op_name(node)
    return name in _STEPS or (name in torch_ops.COMPARISONS and bool(node.args[1] != 0))


def _unrounded(source: broadcast.Source) -> broadcast.Source:
    """The same input, from the fp32 tensor that an earlier call has stored, if there is one."""
    if (wide := rounding.unrounded(source.node)) is None:
        return source
    wanted = nodes.value(source.node).shape
    if source.shape or shapes.same_shape(nodes.value(wide).shape, wanted):
        return replace(source, node=wide)
    shape = broadcast.as_argument(wanted)
    return replace(source, node=wide, shape=shape) if shape else source


class Translation:
    def __init__(
        self, gemms: Sequence[Node], members: Sequence[Node], absorb: Absorb, rules: Rules
    ) -> None:
        self.builder = Builder(
            nodes.touches_fp64(gemms[0]), config.eager_numerics.division_rounding
        )
        self.sources: dict[str, broadcast.Source] = {}
        #: The nodes that spread a table's rows over their groups. The kernel reads the table.
        self.lookups: list[Node] = []
        #: Whether an input may mask the rows past the last group.
        self.may_mask = False
        self._gemms, self._fills = gemms, rules.fills
        self._members = set(members)
        self._absorb = absorb
        self._emulates, self._takes_runs = rules.emulates_casts, rules.takes_runs
        self._rounds = self._emulates or any(map(_has_step, members))
        #: The baseline's sum of one row stays in fp32 through the work that follows it.
        self._skips_casts = not self._rounds and all(map(rounding.may_skip, gemms))
        self._wide, self._repeats_steps = rules.wide, bool(rules.recomputed)
        self._wide_sums = {nodes.without_reshapes(node) for node in rules.wide}
        self._result = nodes.value(gemms[0]).shape
        #: A reduction, or a step that is computed again, must see each stored value as its other
        #: readers will, and so rounded.
        self._stored: set[Node] = set()
        if rules.recomputed or any(map(nodes.is_reduction, members)):
            outputs = outputs_of(members, rules.recomputed)
            self._stored = {nodes.without_reshapes(each[0]) for each in outputs}
        self._lowered: dict[Node, Operand] = {}
        self._absorbed: set[Node] = set()
        self._private: dict[Node, bool] = {}

    def member(self, node: Node, depth: int = 0) -> Operand:
        """A node that holds one value for each of the GEMM's."""
        if node not in self._lowered:
            self._lowered[node] = self._compute(node, nodes.value(node).shape, depth)
        return self._lowered[node]

    def output(self, node: Node) -> tuple[Operand, torch.dtype]:
        """Its value, and the type that it is stored as. Storing it does the last rounding."""
        if reduced := reductions.classify(node, self._result):
            return self._reduction(node, reduced)
        value = self.member(node)
        if node in self._wide:
            return value, torch.float32
        if (dtype := nodes.value(node).dtype) in rounding.NARROW:
            self._check_rounding(value, node)
        return self.builder.without_rounding(value, shapes.dtype_name(dtype)), dtype

    def _reduction(self, node: Node, reduced: reductions.Reduced) -> tuple[Operand, torch.dtype]:
        """A mean is stored as its sum, in fp32."""
        terms = reduced.terms
        dtype = torch.float32 if reduced.count else nodes.value(node).dtype
        if reduced.name == "amax":
            self._require_reproducible(terms)
        elif dtype in rounding.NARROW and not rounding.is_stored(node):
            self._check_rounding(None, node)
        return self.builder.reduce(reduced.name, self.member(terms), reduced.axis), dtype

    def _require_reproducible(self, terms: Node) -> None:
        """A maximum's gradient goes to the terms that equal it.

        The backward pass may compute them again in Inductor's kernels, where a last bit may differ.
        """
        while terms not in self._stored and terms not in self._gemms:
            is_exact = nodes.is_reshape(terms) or nodes.is_widening(terms)
            if not is_exact and nodes.op_name(terms) not in ("abs", "neg"):
                raise CantImplementError(f"a maximum of {terms} might equal none of its values")
            terms = terms.all_input_nodes[0]

    def _holds(self, value: Operand, dtype: torch.dtype) -> bool:
        exact = [name for name, x in self.sources.items() if nodes.value(x.node).dtype == dtype]
        return self.builder.fits(value, shapes.dtype_name(dtype), exact)

    def _check_rounding(self, value: Operand | None, node: Node) -> None:
        """For a rounding of this node's value that the baseline may not make."""
        if self._emulates or node.meta.get(rounding.BARRIER):
            return
        is_exact = value is not None and self._holds(value, nodes.value(node).dtype)
        if not is_exact and rounding.is_magnified(node):
            raise CantImplementError(f"rounding {node} would show in an exponential or a maximum")

    def _rounded(self, value: Operand, node: Node) -> Operand:
        if (dtype := nodes.value(node).dtype) in rounding.NARROW:
            if self._holds(value, dtype):
                return self.builder.to_float(value)
            if node not in self._gemms:
                self._check_rounding(value, node)
        return torch_ops.cast(self.builder, value, dtype)

    def _compute(self, node: Node, seen: Sequence[Any], depth: int) -> Operand:
        if nodes.is_reshape(node):
            source = node.all_input_nodes[0]
            inner: Operand = self._operand(source, nodes.value(source).shape, depth)
            return inner
        dtype, name = nodes.value(node).dtype, nodes.op_name(node)
        if node in self._gemms:
            result = self._gemm(node)
            is_rounded = dtype in nodes.VALUE_DTYPES and not self._is_skipped(node)
            return self._rounded(result, node) if is_rounded else result
        if is_fp8(nodes.value(node)):  # storing it does the rounding
            return self.builder.to_float(self._operand(node.args[0], seen, depth))
        args = [self._promoted(x, node, depth) for x in self._in_order(node)]
        kwargs = {key: self._promoted(x, node, depth) for key, x in node.kwargs.items()}
        if name == "convert_element_type":
            is_skipped = dtype in rounding.NARROW and self._is_skipped(node)
            return self.builder.to_float(args[0]) if is_skipped else self._rounded(args[0], node)
        if name in torch_ops.COMPARISONS and not isinstance(node.args[1], Node):
            compared = nodes.value(node.all_input_nodes[0]).dtype
            args[1] = nodes.rounded(args[1], compared) if compared.is_floating_point else args[1]
        result = torch_ops.apply(self.builder, name, args, kwargs)
        if self._rounds or dtype == torch.bool or (dtype in rounding.NARROW and self._keeps(node)):
            return self._rounded(result, node)
        return result

    def _keeps(self, node: Node) -> bool:
        """Whether the epilogue's own later steps must read the node's value rounded."""
        is_stored = rounding.is_stored(node) or node in self._stored
        return bool(node.meta.get(rounding.BARRIER)) or (is_stored and node not in self._wide_sums)

    def _is_skipped(self, node: Node) -> bool:
        """For the rounding of a product, or of a cast."""
        return self._skips_casts and node in self._members and not self._keeps(node)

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
        if isinstance(norm := product.norm, norms.Deferred):
            result = self._normed(result, norm)
        elif norm:
            assert isinstance(norm.eps, float)
            self.builder.norm = Norm("gain" if norm.gain else None, norm.offset, norm.eps)
        for scale in product.scales:
            own = self._input(scale, self._result) if isinstance(scale, Node) else self._read(scale)
            result = self.builder.op("mul", result, own)
        if product.bias is None or product.beta == 0:  # even a NaN in the bias is then ignored
            return result
        bias = self._operand(product.bias, self._result, 0)
        return self.builder.op("add", result, torch_ops.scaled(self.builder, bias, product.beta))

    def _normed(self, product: Operand, norm: norms.Deferred) -> Operand:
        """With `abs` it is a number for any input, as the tuner's random ones need it to be."""
        op = self.builder.op

        def mean(sums: Node) -> Operand:
            return torch_ops.scaled(self.builder, self._input(sums, self._result), norm.scale)

        variance = mean(norm.squares)
        if norm.sums and norm.weight_sums:
            centre, weights = mean(norm.sums), self._input(norm.weight_sums, self._result)
            variance = op("sub", variance, op("mul", centre, centre))
            product = op("sub", product, op("mul", centre, weights))
        radicand = op("add", op("abs", variance), norm.eps) if norm.eps else op("abs", variance)
        result = op("mul", product, op("rsqrt", radicand))
        return op("add", result, self._input(norm.shift, self._result)) if norm.shift else result

    def _operand(self, node: Any, seen: Sequence[Any], depth: int) -> Any:
        if not isinstance(node, Node):
            return node
        if node in self._members:
            return self.member(node)
        is_bool = nodes.value(node).dtype == torch.bool
        if (number := nodes.constant(node)) is not None:
            return self.builder.to_bool(number) if is_bool else number
        if nodes.is_widening(node) and self._is_at_hand(node):
            inner = node.all_input_nodes[0]
            if broadcast.classify(inner, seen, self._result, self._takes_runs):
                return self.builder.op("fp32", self._operand(inner, seen, depth))
        if depth < _MAX_ABSORBED_DEPTH and self._absorbs(node):
            self._absorbed.add(node)
            if len(self._absorbed) > _MAX_ABSORBED:
                raise CantImplementError("its inputs take too many operations to compute")
            return self.member(node, depth + 1)
        result = self._input(node, seen)
        return self.builder.to_bool(result) if is_bool else result

    def _input(self, node: Node, seen: Sequence[Any]) -> Operand:
        if (source := broadcast.classify(node, seen, self._result, self._takes_runs)) is None:
            raise CantImplementError(f"{node} is neither a scalar, a vector nor a whole matrix")
        if "m" in source.kind and nodes.has_row_groups(self._gemms[0]):
            require(self._fills, f"{node} may mask the rows past the last group, which we skip")
            if table := routing.table_by_group(node, self._gemms[0]):
                self.lookups.append(node)
                return self._read(products.by_group(table))
            self.may_mask = True
        source = source if self._rounds else _unrounded(source)
        base = nodes.without_views(source.node)
        is_16_bit = nodes.value(source.node).dtype in rounding.NARROW
        if is_16_bit and nodes.is_elementwise(base) and not rounding.is_stored(base):
            self._check_rounding(None, base)  # the baseline would compute it in place
        return self._read(source)

    def _read(self, source: broadcast.Source) -> Operand:
        known = (name for name, each in self.sources.items() if each == source)
        name = next(known, f"x{len(self.sources)}")
        self.sources[name] = source
        return self.builder.input(name, source.kind)

    def _is_at_hand(self, node: Node) -> bool:
        """Under a checkpoint, attention lies between a norm's steps and its gain's gradient."""
        if self._repeats_steps:
            return effects.can_repeat(node, self._gemms[0])
        return effects.are_together([node, self._gemms[0]])

    def _absorbs(self, node: Node) -> bool:
        if rounding.ELIDED in nodes.without_reshapes(node).meta:
            return False
        if nodes.touches_fp64(nodes.without_reshapes(node)) and not self.builder.is_fp64:
            return False
        if not self._is_at_hand(nodes.without_reshapes(node)):
            return False
        if self._absorb is Absorb.CASTS or not self._is_computable(node) or _has_step(node):
            return False
        return self._absorb is Absorb.ALL or self._is_private(node, _MAX_ABSORBED_DEPTH)

    def _is_computable(self, node: Node) -> bool:
        if not shapes.equal(math.prod(nodes.value(node).shape), math.prod(self._result)):
            return False
        return nodes.is_pointwise(nodes.without_reshapes(node))

    def _is_private(self, node: Node, depth: int) -> bool:
        if depth > 0 and node not in self._private:
            self._private[node] = all(
                user in self._members
                or (
                    (nodes.is_pointwise(user) or nodes.is_reshape(user))
                    and self._is_private(user, depth - 1)
                )
                for user in node.users
            )
        return self._private.get(node, False)


def outputs_of(
    members: Sequence[Node], recomputed: Collection[Node] = ()
) -> tuple[tuple[Node, ...], ...]:
    """The members that are read from outside or by a `recomputed` one, each with its reshapes."""
    inside, found = set(members).difference(recomputed), dict[Node, list[Node]]()
    for node in members:
        if node in inside and not inside.issuperset(node.users):
            found.setdefault(nodes.without_reshapes(node), []).append(node)
    return tuple(map(tuple, found.values()))
