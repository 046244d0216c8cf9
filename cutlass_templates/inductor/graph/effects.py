"""The rule that effects stay put: a rewrite may join only nodes that have the same `place`."""

from collections.abc import Callable, Iterable

import torch
from torch.fx import Graph, Node

from cutlass_templates import compat

_INTERVAL = "cutlass_templates_interval"
_WRITES = "cutlass_templates_writes"
#: An operator of any other namespace may be a collective, a stream's event or a random draw.
_KNOWN_NAMESPACES = ("aten", "prims", "cutlass_templates", "semi_structured")
#: These take their seed as an argument.
_SEEDED = ("prims::inductor_random", "prims::inductor_randint", "prims::inductor_lookup_seed")
#: The one draw that gives a graph the seeds of all those. Inductor puts it before their first.
_SEEDS = "prims::inductor_seeds"
#: Under a checkpoint, these run the operator among their arguments with a saved generator's state.
_REPLAYS = ("graphsafe_run_with_rng_state", "run_with_rng_state")
#: The keys of `meta["custom"]` that say where a node runs and allocates.
_PLACEMENT = ("stream", "mempool", "mempool_device")


def has_effect(node: Node) -> bool:
    """Whether it mutates, draws random numbers, or is opaque and so may do anything."""
    if isinstance(target := node.target, compat.OpOverload):
        draws = torch.Tag.nondeterministic_seeded in target.tags and target.name() not in _SEEDED
        return draws or compat.is_mutable(target) or target.namespace not in _KNOWN_NAMESPACES
    return isinstance(target, compat.HigherOrderOperator)


def _is_barrier(node: Node) -> bool:
    """The draw of the seeds reads no tensor, so no rewrite moves it, and pure work may pass it."""
    is_seeds = isinstance(node.target, compat.OpOverload) and node.target.name() == _SEEDS
    return has_effect(node) and not is_seeds


def _may_write(node: Node) -> bool:
    """Any effect but a draw, which attention may be too."""
    target: object = node.target
    if isinstance(target, compat.HigherOrderOperator) and target.name() in _REPLAYS:
        target = next(filter(callable, node.args), None)
    is_draw = isinstance(target, compat.OpOverload) and target.namespace in ("aten", "prims")
    return has_effect(node) and (not is_draw or compat.is_mutable(target))


def _count(node: Node, key: str, counts: Callable[[Node], bool]) -> int:
    """Of such effects up to this node. No rewrite changes that, so it is kept in its meta."""
    unknown = []
    while node.op != "root" and key not in node.meta:
        unknown.append(node)
        node = node.prev
    count: int = node.meta.get(key, 0)
    for each in reversed(unknown):
        each.meta[key] = count = count + counts(each)
    return count


def interval(node: Node) -> int:
    """How many effects that no rewrite may cross there are up to this node."""
    return _count(node, _INTERVAL, _is_barrier)


def can_repeat(earlier: Node, later: Node) -> bool:
    """Whether a pure node would give the same if it were computed again beside the `later` one."""
    writes = {_count(each, _WRITES, _may_write) for each in (earlier, later)}
    return len(writes) == 1 and placement(earlier) == placement(later)


def place(node: Node) -> tuple[object, ...]:
    """Nodes of one place have no effect between them, and share their stream and memory pool."""
    return interval(node), *placement(node)


def placement(node: Node) -> tuple[object, ...]:
    annotations = node.meta.get("custom") or {}
    return tuple(annotations.get(key) for key in _PLACEMENT)


def are_together(nodes: Iterable[Node]) -> bool:
    return len(set(map(place, nodes))) == 1


def in_order(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if has_effect(node)]
