"""Sums of products: GEMMs that are only added to one another share one accumulator.

The data gradients of Q, K and V are such a sum, and so is a LoRA layer with its base.
"""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from cutlass_templates import compat
from cutlass_templates.compat import config
from cutlass_templates.errors import CantImplementError, InvalidInputError, require
from cutlass_templates.inductor.fallback import runs_hoppers_kernels
from cutlass_templates.inductor.graph import effects, nodes, products, rounding, shapes, sums
from cutlass_templates.inductor.graph.nodes import CONVERT, aten
from cutlass_templates.inductor.graph.sums import Sum, Term
from cutlass_templates.inductor.passes import epilogue, matcher
from cutlass_templates.inductor.passes.rewrite import Rewrite
from cutlass_templates.inductor.passes.temporary_edit import TemporaryEdit
from cutlass_templates.inductor.task import Task
from cutlass_templates.space.sm90 import MAX_PAIRS
from cutlass_templates.spec.problem import TMA_ALIGNMENT_BYTES

#: The added products are summed in fp32 before they are scaled, and must stay within its range.
_MAX_SCALE = 2.0**24
_is_on = ContextVar("proposes_sums", default=True)


class _AsOneGemm(TemporaryEdit):
    """The graph with one GEMM for all the products, and the sum's other terms added after it."""

    def __init__(self, total: Sum) -> None:
        super().__init__(total.first)
        self._sum, self._root = total, total.members[-1]

    def edit(self) -> Node:
        """Gives that GEMM. It rounds once, with all the biases, and only if the sum has 16 bits."""
        total, dtype = self._sum, nodes.value(self._root).dtype
        result = gemm = self._gemm(*total.biases[:1])
        if dtype == torch.float32 or total.biases[1:]:
            with nodes.value(gemm).fake_mode:
                gemm.meta["val"] = nodes.value(gemm).float()
        for bias in total.biases[1:]:
            result = self._plus(result, bias)
        if nodes.value(result).dtype != dtype:
            result = self.add(self._root, CONVERT, result, dtype)
        shape = nodes.value(gemm).shape
        for term, reader in sorted(total.others, key=lambda x: not self._has_shape(x[1], shape)):
            result = self._plus(self._shaped_as(result, reader), term)
        if total.others and rounding.NEVER_ROUNDED in self._root.meta:
            result.meta[rounding.NEVER_ROUNDED] = True
        self.redirect(self._root, self._shaped_as(result, self._root))
        return gemm

    def _gemm(self, bias: Term | None = None) -> Node:
        a, b = nodes.operands(self._sum.first)
        is_batched = nodes.value(a).dim() == 3
        if bias is None:
            gemm = self.add(self._root, aten.bmm.default if is_batched else aten.mm.default, a, b)
        else:
            target = aten.baddbmm.default if is_batched else aten.addmm.default
            gemm = self.add(self._root, target, bias.node, a, b, beta=bias.scale)
        gemm.meta[sums.STANDS_FOR] = self._sum
        return gemm

    def _plus(self, node: Node, term: Term) -> Node:
        alpha: dict[str, Any] = {} if term.scale == 1 else {"alpha": term.scale}
        return self.add(self._root, aten.add.Tensor, node, term.node, **alpha)

    @staticmethod
    def _has_shape(node: Node, shape: Sequence[Any]) -> bool:
        return shapes.same_shape(nodes.value(node).shape, shape)

    def _shaped_as(self, node: Node, member: Node) -> Node:
        """One of the sum's own reshapes has the argument, with its symbolic sizes."""
        if self._has_shape(node, shape := nodes.value(member).shape):
            return node
        reshapes = filter(nodes.is_reshape, self._sum.members)
        like = next((x for x in reshapes if self._has_shape(x, shape)), None)
        if like is None:
            raise CantImplementError("its terms have different shapes")
        return self.add(self._root, aten.reshape.default, node, like.args[1])


def _require_summable(gemm: Node) -> None:
    """Raises CantImplementError for a product that can be in no sum."""
    require(nodes.value(gemm).dtype in rounding.NARROW, "only 16-bit products can be summed")
    problem = products.plain_problem(gemm)
    require(not config.emulate_precision_casts, "it must round as eager does")
    require(Task(problem).order == "any", "its sums must have a fixed order")
    require(
        not (compat.is_training(gemm.graph) and compat.may_be_recomputed(gemm)),
        "a backward pass may compute it again, and must then round it the same way",
    )
    is_hopper = runs_hoppers_kernels(problem, nodes.value(gemm).device)
    require(is_hopper, "only Hopper's kernels can do that")
    require(problem.m != 1, "it is a GEMV")
    require(problem.operand_alignment == TMA_ALIGNMENT_BYTES, "TMA cannot address its operands")


def _joined(group: Sequence[Node], other: Node) -> Sum:
    """Raises CantImplementError unless `other` can join these earlier GEMMs."""
    _require_summable(other)
    own, its = (products.plain_problem(x) for x in (group[0], other))
    require(
        shapes.same_shape(nodes.value(group[0]).shape, nodes.value(other).shape)
        and (own.dtype, own.layout) == (its.dtype, its.layout),
        "the products differ in shape, type or layout",
    )
    total = sums.sum_of([*group, other])
    if total is None or not 1 / _MAX_SCALE < abs(total.scale) < _MAX_SCALE:
        raise CantImplementError("one product must have no scale, and the others a common one")
    require(effects.are_together(total.members), "an effect lies between them")
    is_plain = all(shapes.is_contiguous(nodes.value(x)) for x in total.members)
    require(is_plain, "their sum is not contiguous")
    is_pinned = any(x.meta.get(rounding.BARRIER) for x in total.members)
    require(not is_pinned, "it must round as eager does")
    is_fp16 = nodes.value(total.members[-1]).dtype == torch.float16
    require(not (is_fp16 and total.others), "fp16 could overflow in another order of its terms")
    require(not sums.would_hold_memory(group, other), "its operands would have to stay in memory")
    return total


def _largest(gemm: Node, partners: Sequence[Node]) -> Sum:
    _require_summable(gemm)
    total, refusals = None, list[CantImplementError]()
    for other in partners[: 2 * MAX_PAIRS]:
        if len(group := total.gemms if total else [gemm]) < MAX_PAIRS:
            try:
                total = _joined(group, other)
            except CantImplementError as error:
                refusals.append(error)
    if total is None:
        raise refusals[0]
    return total


def _separate(total: Sum) -> tuple[Rewrite, ...]:
    """The first GEMM's epilogue takes the sum. It reads the others' products, which stay plain."""
    region = epilogue.region_of(total.gemms[0])
    others = (matcher.alone(x, emulate_casts=False) for x in total.gemms if x not in region.gemms)
    return tuple(map(epilogue.rewrite_alone, (region, *others)))


def _rewrites(total: Sum) -> list[Rewrite]:
    separate = _separate(total)

    def in_users_graph(inner: Rewrite) -> Rewrite:
        smaller = tuple(map(in_users_graph, inner.smaller)) or separate
        return replace(edited.rewrite([inner], total.members), smaller=smaller)

    with _AsOneGemm(total) as edited:
        forms = list(map(in_users_graph, epilogue.propose(edited.edit())))
    require(found := [x for x in forms if epilogue.has_kernels(*x.calls)], "there is no kernel")
    return found


@contextlib.contextmanager
def left_apart() -> Iterator[None]:
    """Meanwhile no sum is proposed, as if each had lost."""
    token = _is_on.set(False)
    try:
        yield
    finally:
        _is_on.reset(token)


def _starting_at(gemm: Node, rejected: Collection[Node] = ()) -> Sequence[Rewrite | str]:
    partners = [x for x in sums.partners(gemm) if x > gemm and x not in rejected]
    try:
        return _rewrites(_largest(gemm, partners)) if partners else []
    except (CantImplementError, InvalidInputError) as error:
        return [f"the products that are added to it stay apart, since {error}"]


def is_in_a_sum(gemm: Node) -> bool:
    """Whether a rewrite that has kernels starts at it, or at a GEMM before it, and takes it."""
    starts = [x for x in sums.partners(gemm) if x < gemm][-MAX_PAIRS:]
    found = (each for start in (gemm, *starts) for each in _starting_at(start))
    return any(isinstance(each, Rewrite) and gemm in each.gemms for each in found)


def propose(gemm: Node, rejected: Collection[Node] = ()) -> Iterator[Rewrite | str]:
    """It starts at the first GEMM of a sum."""
    if gemm not in rejected and _is_on.get():
        yield from _starting_at(gemm, rejected)
