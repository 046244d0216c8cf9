"""Finds the largest pointwise region behind a GEMM that can become its epilogue.

A reshape keeps the order of the values, so every node of a region holds one value for each of the
GEMM's, whatever its shape. Whatever else those nodes read must not depend on the GEMM, which rules
out both `y + y.T` and any cycle.
"""

import contextlib
import heapq
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from torch.fx import Node

from cutlass_templates.codegen.torch_ops import TORCH_OPS
from cutlass_templates.errors import CantImplementError, InvalidInputError
from cutlass_templates.inductor.fallback import runs_hoppers_kernels
from cutlass_templates.inductor.graph import (
    broadcast,
    effects,
    nodes,
    products,
    reductions,
    rounding,
    shapes,
)
from cutlass_templates.inductor.passes import residual
from cutlass_templates.inductor.passes.region import Region, build_region
from cutlass_templates.inductor.passes.translation import Absorb, Rules, outputs_of

#: For each value of the result, across its matrix inputs and outputs: so many of 2 bytes, which all
#: need shared memory, or of 4 for fp32 and 8 for fp64.
MAX_TRAFFIC_VALUES = 6
MAX_MEMBERS = 96
#: These two bound the search. Inputs that are computed from one tensor may count as one later.
_MAX_MATRIX_INPUTS = MAX_TRAFFIC_VALUES + 1
_MAX_PARTNERS = 3
_MAX_REDUCTIONS = 4


def match(gemm: Node, emulate_casts: bool = False, **allowed: bool) -> Region | None:
    """None when there is nothing to fuse. Raises CantImplementError for a GEMM we cannot take."""
    options = (match_all(gemms, emulate_casts, **allowed) for gemms in (*_pairs(gemm), (gemm,)))
    return next(filter(None, options), None)


def match_all(
    gemms: Sequence[Node], emulate_casts: bool, takes_runs: bool = False, fills: bool = False
) -> Region | None:
    """The region of one GEMM, or of a pair whose products meet in it."""
    rules = Rules(emulate_casts, takes_runs, fills)
    region = _largest(gemms, rules)
    return region and widened(region, rules)


def widened(region: Region, rules: Rules, may_be_large: bool = False) -> Region:
    """The region with its residual sums stored in fp32, where that costs little."""
    wide = residual.wide_outputs(region.members, may_be_large)
    if not wide or not runs_hoppers_kernels(region.problem, nodes.value(region.gemms[0]).device):
        return region
    return cheapest(region.gemms, region.members, replace(rules, wide=wide)) or region


def _largest(gemms: Sequence[Node], rules: Rules) -> Region | None:
    """Nodes are dropped from the region's end until it is legal.

    After that, those that Inductor could compute inside their readers are dropped if that stores
    less, as in the backward pass of a norm.
    """
    grown = grow(gemms, rules.takes_runs)
    best = None
    for size in range(len(grown), len(gemms) - 1, -1):
        if best and not all(map(nodes.is_fusible_by_inductor, grown[size].users)):
            break
        members = _trim(grown[:size], gemms)
        if len(gemms) == 2 and not _meet(members, gemms):
            break
        if all(x in gemms or nodes.is_reshape(x) for x in members):
            is_worse = best and best.stored_bytes > nodes.value(gemms[0]).dtype.itemsize
            return None if is_worse else best
        stored_bytes = sum(nodes.value(each[0]).dtype.itemsize for each in outputs_of(members))
        if best is None or stored_bytes < best.stored_bytes:
            best = cheapest(gemms, members, rules) or best
    return best


def alone(gemm: Node, emulate_casts: bool) -> Region:
    """The GEMM with no epilogue but its own bias."""
    if not gemm.users:
        raise CantImplementError("nothing reads it")
    return build_region(
        products.plain_problem(gemm), [gemm], [gemm], Absorb.CASTS, Rules(emulate_casts)
    )


def with_reductions(region: Region, emulate_casts: bool) -> Region | None:
    """The region with the sums and maxima of its values, if that saves a pass over them.

    Where Inductor must read those values anyway, as it does to apply a norm, its kernel gets a
    row's reduction almost for free. But a column's sum, as for the gradient of that norm's gain,
    takes a pass of its own, and so does the maximum of all the values, as for a tensor's fp8 scale.
    """
    gemms, result = region.gemms, nodes.value(region.gemms[0]).shape
    grown = grow(gemms, takes_runs=True)
    readers = (x for node in grown for x in node.users if effects.are_together([x, gemms[0]]))
    found = {x: reduced for x in readers if (reduced := reductions.classify(x, result))}
    if not found or not set(grown).issuperset(region.members):
        return None
    members = {*found, *leading_to([*region.members, *found], grown)}
    readers = (x for node in members.difference(found) for x in node.users if x not in members)
    is_a_pass = any(each.is_whole for each in found.values())
    rules = Rules(emulate_casts, takes_runs=True)
    if not is_a_pass and any(map(nodes.is_fusible_by_inductor, readers)):
        found = {x: each for x, each in found.items() if _is_column_sum_of(region, each)}
        members = {*found, *leading_to([*region.members, *found], grown)}
        steps = members.difference(found, region.members)
        rules = replace(rules, recomputed=still_read(steps, members))
    if not 0 < len(found) <= _MAX_REDUCTIONS:
        return None
    for cast in filter(None, map(reductions.final_cast, found)):
        members.update(() if rounding.is_magnified(cast[-1]) else cast)
    return cheapest(gemms, sorted(members), rules)


def _is_column_sum_of(region: Region, reduced: reductions.Reduced) -> bool:
    """One that a later GEMM feeds too is left to that GEMM, so that it is tuned only once."""
    others = set(feeding([reduced.terms])).difference(feeding(region.members))
    is_last = not any(each > region.gemms[-1] for each in others)
    return (reduced.name, reduced.axis) == ("sum", "m") and is_last


def still_read(steps: Iterable[Node], members: Collection[Node]) -> frozenset[Node]:
    """Those of these members that a node outside reads, directly or through others of them."""
    found: set[Node] = set()
    for node in sorted(steps, reverse=True):
        if any(user in found or user not in members for user in node.users):
            found.add(node)
    return frozenset(found)


def cheapest(gemms: Sequence[Node], members: Sequence[Node], rules: Rules) -> Region | None:
    """Of the ways to take in the producers of the inputs, the one that moves the fewest bytes."""
    plain = products.plain_problem(gemms[0])
    options = []
    for absorb in Absorb:
        with contextlib.suppress(CantImplementError, InvalidInputError):
            options.append(build_region(plain, gemms, members, absorb, rules))
    most_bytes = MAX_TRAFFIC_VALUES * {"fp32": 4, "fp64": 8}.get(plain.dtype, 2)
    # Where Inductor computes steps again, an input that it need not store is written for us alone.
    return min(
        (each for each in options if each.traffic_bytes <= most_bytes),
        key=lambda each: each.traffic_bytes + bool(rules.recomputed) * each.unstored_bytes,
        default=None,
    )


def _is_step(node: Node) -> bool:
    """A quick test for what could be part of a region."""
    return nodes.op_name(node) in TORCH_OPS or nodes.is_reshape(node)


def feeding(readers: Iterable[Node]) -> Iterator[Node]:
    """The GEMMs whose products reach these nodes through pointwise work, for each in turn."""
    seen: set[Node] = set()
    for reader in itertools.islice(filter(_is_step, readers), MAX_MEMBERS):
        waiting = [reader]
        for node in itertools.islice(waiting, MAX_MEMBERS):
            sources = [x for x in node.all_input_nodes if x not in seen]
            seen.update(sources)
            waiting += filter(_is_step, sources)
            yield from (x for x in sources if x.target in nodes.GEMMS)


def _pairs(gemm: Node) -> Iterator[tuple[Node, Node]]:
    """This GEMM with each other that has the same A, and a B of the same shape and layout."""
    a, b = nodes.operands(gemm)
    others = (x for x in feeding(nodes.downstream(gemm, _is_step)) if x is not gemm)
    for other in itertools.islice(others, _MAX_PARTNERS):
        its_a, weight = nodes.operands(other)
        if (
            nodes.without_reshapes(its_a) is nodes.without_reshapes(a)
            and shapes.same_shape(nodes.value(its_a).shape, nodes.value(a).shape)
            and shapes.same_shape(nodes.value(weight).shape, nodes.value(b).shape)
            and nodes.layout(weight)[1] == nodes.layout(b)[1]
            and products.can_pair(gemm, other)
        ):
            yield (gemm, other) if gemm < other else (other, gemm)


def grow(gemms: Sequence[Node], takes_runs: bool) -> list[Node]:
    """The GEMMs and the nodes that can follow them, in the graph's order."""
    if not effects.are_together(gemms):
        return []
    members: dict[Node, None] = {}
    tainted: set[Node] = set()  # these depend on a GEMM, but are not members
    inputs: set[Node] = set()
    heap, queued, hopeful = sorted(gemms), set(gemms), set(gemms)
    while hopeful and len(members) < MAX_MEMBERS and len(inputs) <= _MAX_MATRIX_INPUTS:
        hopeful.discard(node := heapq.heappop(heap))
        sources = node.all_input_nodes
        if node in gemms and any(x in members or x in tainted for x in sources):
            return []
        if node in gemms or (
            tainted.isdisjoint(sources) and _fits(node, members, gemms, takes_runs)
        ):
            members[node] = None
            if node not in gemms and not nodes.is_reshape(node):
                inputs.update(x for x in sources if x not in members and _is_matrix(x, node))
        else:
            tainted.add(node)
        for user in node.users:
            if effects.interval(user) == effects.interval(gemms[0]):
                if user not in queued:
                    queued.add(user)
                    heapq.heappush(heap, user)
                if node in members and _is_step(user):
                    hopeful.add(user)
    return list(members) if members.keys() >= set(gemms) else []


def leading_to(last: Node | Iterable[Node], grown: Sequence[Node]) -> list[Node]:
    """Of the grown nodes, the `last` one or ones, and those that they are computed from."""
    needed = {last} if isinstance(last, Node) else set(last)
    for node in reversed(grown):
        if not needed.isdisjoint(node.users):
            needed.add(node)
    return [node for node in grown if node in needed]


def _is_matrix(source: Node, reader: Node) -> bool:
    is_whole = shapes.same_shape(nodes.value(source).shape, nodes.value(reader).shape)
    return is_whole and nodes.constant(source) is None


def _fits(node: Node, members: dict[Node, None], gemms: Sequence[Node], takes_runs: bool) -> bool:
    if not effects.are_together([node, gemms[0]]):
        return False
    if nodes.is_reshape(node):
        return node.args[0] in members
    if not nodes.is_pointwise(node, members):
        return False
    if not shapes.is_contiguous(nodes.value(node), nodes.is_transposed_gemm(gemms[0])):
        return False
    if nodes.touches_fp64(node) and not nodes.touches_fp64(gemms[0]):
        return False
    seen, result = nodes.value(node).shape, nodes.value(gemms[0]).shape
    return all(
        shapes.same_shape(nodes.value(source).shape, seen)
        if source in members
        else nodes.constant(source) is not None
        or broadcast.classify(source, seen, result, takes_runs)
        for source in node.all_input_nodes
    )


def _trim(members: Sequence[Node], gemms: Sequence[Node]) -> list[Node]:
    """Drops a tail that only casts the values up for a kernel that could compute them itself.

    A norm's input is the usual case: its cast to fp32 belongs in the norm.
    """
    product_bytes = nodes.value(gemms[0]).dtype.itemsize
    kept: set[Node] = set()
    for node in reversed(members):
        if (
            node in gemms
            or not kept.isdisjoint(node.users)
            or nodes.value(node).dtype.itemsize <= product_bytes
            or not all(map(nodes.is_fusible_by_inductor, node.users))
        ):
            kept.add(node)
    return [node for node in members if node in kept]


def _meet(members: Sequence[Node], gemms: Sequence[Node]) -> bool:
    """Whether some member depends on both GEMMs."""
    reached: dict[Node, set[Node]] = {}
    for node in members:
        sources = (reached.get(x, set()) for x in node.all_input_nodes)
        reached[node] = {node} if node in gemms else set().union(*sources)
    return any(len(each) == len(gemms) for each in reached.values())
