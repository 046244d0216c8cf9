"""`Rewrite`: what a pass proposes. It is plain data, and changes no graph."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from cutlass_templates.inductor.autotune.subgraph import result_count
from cutlass_templates.inductor.graph import nodes, shapes
from cutlass_templates.inductor.task import Task


@dataclass(frozen=True, eq=False)
class Op:
    """An ATen call to be added. Its arguments may hold nodes, `Op`s and `Call`s."""

    target: Any
    args: tuple[Any, ...]
    #: These hold no tensor.
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    #: Whether an equal node that is there already will do. So every layer reads one rotary table.
    is_shared: bool = False
    #: Whether it is a cast to 16 bits that its readers leave out. See `passes.residual`.
    is_elided: bool = False


@dataclass(frozen=True, eq=False)
class Call:
    """One launch of ours."""

    task: Task
    #: In the task's order.
    inputs: tuple["Value", ...]
    #: The user's GEMMs that it computes.
    gemms: tuple[Node, ...]
    #: The sizes that may differ in later calls.
    symbolic: frozenset[str]

    @property
    def has_one_result(self) -> bool:
        return result_count(self.task) == 1

    def result(self, index: int) -> "Value":
        return self if self.has_one_result else Op(operator.getitem, (self, index))

    @property
    def bounds(self) -> tuple[float, float]:
        """Those of its M."""
        return shapes.bounds(nodes.value(self.gemms[0]).shape[-2])

    @property
    def device(self) -> torch.device:
        device: torch.device = nodes.value(self.gemms[0]).device
        return device


Value = Node | Op | Call


def fake_value(value: Any) -> Any:
    """Of a node, or of an `Op` that reads no `Call`."""
    if isinstance(value, Op):
        return value.target(*map_aggregate(value.args, fake_value), **value.kwargs)
    return value.meta["val"] if isinstance(value, Node) else value


@dataclass(frozen=True, eq=False)
class Rewrite:
    #: The nodes whose work the calls do. The calls go after the last of them.
    subgraph: tuple[Node, ...]
    calls: tuple[Call, ...]
    #: What takes the place of each node that the rest of the graph reads.
    results: Mapping[Node, Value]
    #: What would be tried for its GEMMs in its place. It is taken only if it saves more than they.
    smaller: tuple["Rewrite", ...] = ()
    #: How much less than they it may save, for being more precise.
    allowance_us: float = 0.0

    @property
    def gemms(self) -> list[Node]:
        return [gemm for call in self.calls for gemm in call.gemms]

    @cached_property
    def recomputed(self) -> set[Node]:
        """The nodes of its subgraph that other readers still need.

        They stay in the graph, and Inductor computes them again from the calls' results.
        """
        own = {*nodes.reached(self.subgraph, nodes.is_view), *self.results}
        found: set[Node] = set()
        for node in sorted(own.difference(self.results), reverse=True):
            if any(user in found or user not in own for user in node.users):
                found.add(node)
        return found.intersection(self.subgraph)

    @property
    def sources(self) -> list[Node]:
        """The nodes that the replacement reads."""
        found: dict[Node, None] = {}
        self.build(found.setdefault, lambda op, args: None, lambda call, inputs: None)
        return list(found)

    def build(
        self,
        node: Callable[[Node], Any],
        op: Callable[[Op, tuple[Any, ...]], Any],
        call: Callable[[Call, list[Any]], Any],
        shared: Callable[[Op], Any] | None = None,
    ) -> dict[Node, Any]:
        """`results` in another form. Each `Op` and `Call` is built once, after its arguments.

        `shared` builds those `Op`s that are, with no need of their arguments.
        """
        built: dict[Op | Call, Any] = {}

        def visit(value: Any) -> Any:
            if not isinstance(value, Op | Call):
                return node(value) if isinstance(value, Node) else value
            if value not in built and isinstance(value, Op) and value.is_shared and shared:
                built[value] = shared(value)
            elif value not in built and isinstance(value, Op):
                built[value] = op(value, map_aggregate(value.args, visit))
            elif value not in built and isinstance(value, Call):
                built[value] = call(value, [*map(visit, value.inputs)])
            return built[value]

        return {replaced: visit(value) for replaced, value in self.results.items()}
