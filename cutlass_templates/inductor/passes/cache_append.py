"""Lets the QKV launch write K and V into a static cache, in place of a kernel for each.

It runs when all rewrites are done. The call becomes a mutating operator in torch's functional form,
so Inductor decides whether the cache may be written in place, as it does for any other.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from cutlass_templates import compat
from cutlass_templates.compat import config
from cutlass_templates.inductor.graph import effects, nodes, shapes
from cutlass_templates.inductor.graph.nodes import aten
from cutlass_templates.inductor.lowering import call_spec, dispatch
from cutlass_templates.spec.launch import APPEND

#: A cache is sequences, heads, positions and values, or has its positions before its heads.
_POSITION_DIMS = (1, 2)


@dataclass(frozen=True)
class _Put:
    node: Node
    cache: Node
    position_dim: int
    #: As `runtime.append.Append` takes them.
    positions: Node
    #: From the call's result to the values that are put.
    views: tuple[Node, ...]


def _counts_from_zero(node: Node) -> bool:
    """Inductor folds `arange(1)` into a constant."""
    if node.target is torch.ops.prims.iota.default:
        return (node.kwargs["start"], node.kwargs["step"]) == (0, 1)
    return nodes.constant(node) == 0 and shapes.same_shape(nodes.value(node).shape, [1])


def _first_of_run(index: Node) -> Node | None:
    """The tensor `first`, where the index is `first + arange(tokens)`."""
    if index.target is not aten.add.Tensor or index.kwargs or len(index.all_input_nodes) != 2:
        return None
    for count, first in (index.all_input_nodes, index.all_input_nodes[::-1]):
        if _counts_from_zero(count):
            own = nodes.value(first)
            is_scalar = own is not None and own.dim() == 0 and own.dtype == torch.int64
            return first if is_scalar and own.device == nodes.value(index).device else None
    return None


def _is_split_into_heads(views: Sequence[Node], position_dim: int) -> bool:
    """Whether the last view only splits the rows into sequences, and the columns into heads.

    The views are taken again, as their fake values may be from before a rewrite.
    """
    values = result = nodes.value(views[0])
    with result.fake_mode:
        for view in views[1:]:
            _, *args = map_arg(view.args, lambda each: each.meta["val"])  # type: ignore[misc]
            values = view.target(values, *args, **view.kwargs)  # type: ignore[operator]
        values = values[(None,) * (4 - values.dim())].transpose(1, position_dim)
    return (
        values.untyped_storage() is result.untyped_storage()
        and values.dtype == result.dtype
        and shapes.is_contiguous(values)
        and shapes.equal(values.numel(), result.numel())
        and shapes.equal(values.shape[2] * values.shape[3], result.shape[1])
    )


def _put_of(result: Node, head: int) -> _Put | None:
    """The `index_put` that alone reads this result, into an input that the graph updates."""
    views = [result]
    while len(views[-1].users) == 1 and nodes.is_view(reader := next(iter(views[-1].users))):
        views.append(reader)
    match [*views[-1].users]:
        case [put] if put.target is aten.index_put.default and not any(put.args[3:]):
            args: Any = put.args
            cache, (*before, index), values = args[:3]
        case _:
            return None
    if put.kwargs or any(before) or len(before) not in _POSITION_DIMS or values is not views[-1]:
        return None
    assert isinstance(cache, Node) and isinstance(index, Node)
    whole, part, at = (nodes.value(x) for x in (cache, views[-1], index))
    if (whole.dim(), at.dim()) != (4, 1) or at.dtype != torch.int64:
        return None
    wanted = [*whole.shape[:3], head]
    wanted[len(before)] = at.shape[0]
    others = [(x.target, x.args) for x in cache.users if x is not put]
    if (
        cache.op in ("placeholder", "get_attr")
        and others == [(aten.copy_.default, (cache, put))]
        and (whole.dtype, whole.device, at.device) == (part.dtype, part.device, part.device)
        and shapes.equal(whole.shape[3], head)
        and shapes.equal(whole.stride(3), 1)
        and shapes.same_shape((*[1] * (4 - part.dim()), *part.shape), wanted)
        and _is_split_into_heads(views, len(before))
    ):
        return _Put(put, cache, len(before), _first_of_run(index) or index, tuple(views))
    return None


def _can_append(call: Node) -> bool:
    """Whether the kernel for the M in hand can. For any other, torch may have to."""
    spec, a = str(call.args[0]), nodes.value(call.all_input_nodes[0])
    if not call_spec.task_of(spec).problem.is_appendable or a.dim() != 2:
        return False
    routes = call_spec.kernels_of(spec, a.device)
    kernel = next(each for max_m, each in routes if shapes.hint(a.shape[0]) <= max_m)
    return kernel is not None and APPEND in kernel.request._launch.args


def _join(call: Node, puts: dict[int, _Put], kept: Node) -> None:
    """The new call follows the old one and the positions, which must come before every reader."""
    graph, (spec, inputs) = call.graph, call.args
    own = [puts[member] for member in sorted(puts)]
    views = nodes.reached([kept], nodes.is_view)
    readers = [x for view in views for x in view.users if x not in views]
    readers += [x for put in own for x in put.node.users]
    last = max(call, *(each.positions for each in own))
    if min(readers) <= last or not effects.are_together([call, last, *(x.node for x in own)]):
        return
    dims = [puts[i].position_dim if i in puts else 0 for i in range(len(puts) + 1)]
    arguments = {
        "spec": call_spec.with_appends(str(spec), dims),
        "inputs": inputs,
        "caches": [each.cache for each in own],
        "positions": [each.positions for each in own],
    }
    add = partial(nodes.add_node, graph, kept)
    with graph.inserting_before(following := last.next):
        joined = add(compat.auto_functionalized, dispatch.APPENDING_OP, **arguments)
        kept.replace_all_uses_with(add(operator.getitem, joined, 0))
        caches = add(operator.getitem, joined, 1)
        for i, put in enumerate(own):
            put.node.replace_all_uses_with(add(operator.getitem, caches, i))
    joined.meta["eager_input_vals"] = map_arg((joined.args, joined.kwargs), lambda x: x.meta["val"])
    placed = following.prev
    for view in sorted((x for x in views[1:] if x < placed), reverse=True):
        placed.append(view)
    nodes.erase_unused([call, kept, *(x for put in own for x in (put.node, *put.views))])


def fuse(graph: Graph) -> None:
    """torch's functional form allows the call one other result, which is Q."""
    if config.cpp_wrapper and not compat.V.aot_compilation:
        return
    for node in graph.nodes:  # each new call is an effect, which the next one need not wait for
        effects.interval(node)
    for call in graph.find_nodes(op="call_function", target=dispatch.FUSED_OP):
        task = call_spec.task_of(str(call.args[0]))
        results = {int(x.args[1]): x for x in call.users}  # type: ignore[arg-type]
        found = {i: _put_of(x, task.problem.graph.head) for i, x in results.items()}
        puts = {i: each for i, each in found.items() if each}
        if len(results) == len(call.users) == task.siblings.count == len(puts) + 1:
            (kept,) = (x for i, x in results.items() if i not in puts)
            if puts and _can_append(call):
                _join(call, puts, kept)
