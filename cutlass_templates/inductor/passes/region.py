"""Turns the nodes that the matcher found into a problem, its inputs and its outputs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from cutlass_templates.errors import require
from cutlass_templates.inductor.graph import (
    broadcast,
    nodes,
    rounding,
    shapes,
)
from cutlass_templates.inductor.passes.rewrite import Op
from cutlass_templates.inductor.passes.translation import Absorb, Rules, Translation, outputs_of
from cutlass_templates.spec.epilogue.analysis import passes_nan_on
from cutlass_templates.spec.epilogue.expression import unparse
from cutlass_templates.spec.epilogue.ir import Epilogue, Operand
from cutlass_templates.spec.problem import GemmProblem

_TESTS_FOR_GARBAGE = ("isnan", "isinf", "isfinite", "nan_to_num", "eq", "ne")


@dataclass(frozen=True)
class Region:
    #: At the sizes of the call that is being compiled.
    problem: GemmProblem
    gemms: tuple[Node, ...]
    #: The nodes that the fused kernel replaces, in the graph's order.
    members: tuple[Node, ...]
    #: The epilogue's inputs, in the problem's order.
    sources: tuple[broadcast.Source | Op, ...]
    #: For each output of the problem, the members that are read from outside and hold its values.
    outputs: tuple[tuple[Node, ...], ...]
    #: Those of them that have 16 bits, and are stored in fp32.
    wide: frozenset[Node] = frozenset()
    #: Nodes before it that it replaces too. See `Translation.lookups`.
    lookups: tuple[Node, ...] = ()

    @property
    def traffic_bytes(self) -> int:
        return sum(dtype.size_bytes for _, dtype in self.problem.matrices)

    @property
    def unstored_bytes(self) -> int:
        """Of its matrix inputs, those that the baseline computes in their readers."""
        found = (x for x in self.sources if isinstance(x, broadcast.Source) and x.kind == "m,n")
        inlined = filter(nodes.is_elementwise, (nodes.without_views(x.node) for x in found))
        return sum(nodes.value(x).dtype.itemsize for x in inlined if not rounding.is_stored(x))

    @property
    def stored_bytes(self) -> int:
        return sum(x.dtype.size_bytes for x in self.problem.outputs if x.dtype)


def _is_only_multiplied(node: Node, members: Sequence[Node]) -> bool:
    return all(
        user in members
        or user.target in nodes.GEMMS
        or (nodes.is_view(user) and _is_only_multiplied(user, members))
        for user in node.users
    )


def _may_clean(graph: Epilogue, outputs: Sequence[Sequence[Node]]) -> bool:
    """Whether it may clean the rows past the last group, which torch does not write."""
    if graph.is_identity:
        return False
    later = (
        reader
        for readers in outputs
        for reader in nodes.downstream(
            readers[0], lambda x: nodes.is_elementwise(x) or nodes.is_view(x)
        )
    )
    return not passes_nan_on(graph) or any(nodes.op_name(x) in _TESTS_FOR_GARBAGE for x in later)


def _by_type(outputs: Iterable[Sequence[Node]], wide: frozenset[Node]) -> Iterator[list[Node]]:
    """A value that some read in fp32 and others in 16 bits is two outputs."""
    for own in outputs:
        parts = [x for x in own if x in wide], [x for x in own if x not in wide]
        yield from filter(None, parts)


def build_region(
    plain: GemmProblem,
    gemms: Sequence[Node],
    members: Sequence[Node],
    absorb: Absorb,
    rules: Rules,
) -> Region:
    translation = Translation(gemms, members, absorb, rules)
    stored: dict[tuple[Operand, torch.dtype, Node | None], tuple[Node, ...]] = {}
    for own in _by_type(outputs_of(members, rules.recomputed), rules.wide):
        # Equal values stay two tensors, since a reader may write to one. No GEMM does.
        may_share = all(_is_only_multiplied(node, members) for node in own)
        key = (*translation.output(own[0]), None if may_share else own[0])
        stored[key] = (*stored.get(key, ()), *own)
    outputs = tuple(stored.values())
    graph = translation.builder.finish([value for value, _, _ in stored])
    if plain.format.has_row_groups and (translation.may_mask or _may_clean(graph, outputs)):
        require(rules.fills, "its epilogue may clean the rows past the last group")
        plain = replace(plain, _grouping=("filled",))
    sources = {each.name: translation.sources[each.name] for each in graph.inputs}
    problem = replace(
        plain,
        epilogue=unparse(graph),
        out_dtype=tuple(shapes.dtype_name(dtype) for _, dtype, _ in stored),
        input_dtypes={k: shapes.dtype_name(nodes.value(x.node).dtype) for k, x in sources.items()},
    )
    shapes.check_types(problem)
    return Region(
        problem,
        tuple(gemms),
        tuple(members),
        tuple(sources.values()),
        outputs,
        rules.wide,
        tuple(x for x in dict.fromkeys(translation.lookups) if x.users.keys() <= set(members)),
    )
