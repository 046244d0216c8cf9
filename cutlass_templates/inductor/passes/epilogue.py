"""Epilogue fusion: one call for a GEMM, or a gated pair, and the region that follows it."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from cutlass_templates import settings
from cutlass_templates.build.toolchain import find_toolchain
from cutlass_templates.compat import config
from cutlass_templates.errors import BuildError, CantImplementError
from cutlass_templates.inductor.autotune import selection
from cutlass_templates.inductor.fallback import runs_hoppers_kernels
from cutlass_templates.inductor.graph import (
    effects,
    nodes,
    products,
    quantized,
    reductions,
    shapes,
    sums,
)
from cutlass_templates.inductor.graph.nodes import aten
from cutlass_templates.inductor.passes import accumulation, matcher
from cutlass_templates.inductor.passes.region import Region
from cutlass_templates.inductor.passes.rewrite import Call, Op, Rewrite, Value
from cutlass_templates.inductor.task import Task
from cutlass_templates.tune import loop
from cutlass_templates.workload import recorder

#: The operators whose autotune choices Inductor lets us add to.
CHOICE_OPS = ("mm", "addmm", "bmm")


def can_be_a_choice() -> bool:
    """Inductor cannot call our kernel from C++, nor time it in another process or on a rank."""
    elsewhere = config.pipeline_max_autotune_gemm or config.distributed_max_autotune_gemm
    return not config.cpp_wrapper and not elsewhere


def region_of(gemm: Node) -> Region:
    """Raises CantImplementError for a GEMM that we cannot take at all."""
    emulate_casts = config.emulate_precision_casts
    return matcher.match(gemm, emulate_casts) or matcher.alone(gemm, emulate_casts)


def packing_cat(region: Region) -> tuple[Node | None, tuple[int, ...]]:
    """A `cat` that alone reads some outputs, and those outputs, which can be stored in place."""
    index_of = {
        readers[0]: i
        for i, readers in enumerate(region.outputs)
        if len(readers) == 1 and not nodes.is_reduction(readers[0])
    }
    width = nodes.value(region.gemms[0]).shape[-1]
    for cat in (x for node in index_of for x in node.users if x.target is aten.cat.default):
        parts, result = cat.all_input_nodes, nodes.value(cat)
        if (
            isinstance(width, int)
            and region.problem.out_layout == "r"
            and cat.args[0] == parts  # so none is there twice
            and cat.args[1:] in ((-1,), (result.dim() - 1,))
            and shapes.is_contiguous(result)
            and effects.are_together([cat, *parts])
            and all(
                part in index_of
                and set(part.users) - set(region.members) == {cat}
                and nodes.value(part).dtype == result.dtype
                and shapes.equal(nodes.value(part).shape[-1], width)
                for part in parts
            )
        ):
            return cat, tuple(index_of[part] for part in parts)
    return None, ()


def _shaped(value: Value, shape: Any) -> Value:
    return value if shape is None else Op(aten.reshape.default, (value, list(shape)))


def _result(value: Value, node: Node, shape: Any, regions: Sequence[Region]) -> Value:
    """What replaces `node`, from the call's result for it."""
    if any(node in each.wide for each in regions):
        return Op(nodes.CONVERT, (_shaped(value, shape), nodes.value(node).dtype), is_elided=True)
    if not (reduced := reductions.classify(node, nodes.value(regions[0].gemms[0]).shape)):
        return _shaped(value, shape)
    value = _shaped(Op(aten.max.default, (value,)) if reduced.is_whole else value, reduced.shape)
    if reduced.count:
        value = Op(aten.div.Tensor, (value, reduced.count))
        if (dtype := nodes.value(node).dtype) != torch.float32:
            value = Op(nodes.CONVERT, (value, dtype))
    return value


def _shape_argument(node: Node, region: Region) -> Any:
    """The node's shape as a reshape takes it, symbolic sizes included. None for the GEMM's own."""
    while node not in region.gemms and not nodes.is_reshape(node):
        node = next(each for each in node.all_input_nodes if each in region.members)
    return None if node in region.gemms else node.args[1]


def _viewed(tensor: quantized.Viewed) -> Value:
    value: Value = tensor.node
    for target, argument in tensor.views:
        value = Op(target, (value, argument))
    return value


def _inputs(region: Region) -> Iterator[Value]:
    yield nodes.operands(region.gemms[0])[0]
    weights = [weight for x in region.gemms if (weight := quantized.weight_of(x))]
    yield from [_viewed(x.codes) for x in weights] or (nodes.operands(x)[1] for x in region.gemms)
    yield from (x if isinstance(x, Op) else _shaped(x.node, x.shape) for x in region.sources)
    yield from (_viewed(factor) for each in weights for factor in each.factors)
    for extra in products.product_of(region.gemms[0]).extras:
        if extra.is_transposed:
            yield Op(aten.permute.default, (extra.node, [1, 0]))
        elif extra.rows is not None:
            yield Op(aten.slice.Tensor, (extra.node, 0, 0, extra.rows))
        else:
            yield extra.node


def _users_gemms(gemm: Node) -> list[Node]:
    return total.gemms if (total := sums.stood_for(gemm)) else [gemm]


def rewrite_of(task: Task, regions: Sequence[Region], cat: Node | None = None) -> Rewrite:
    """One call for these regions. `cat` is the node that the task's packed outputs stand for."""
    readers = [
        {node: _shape_argument(node, region) for node in holders}
        for region in regions
        for holders in region.outputs
    ]
    if cat:
        (shape,) = readers[task.packed[0]].values()
        readers = [each for i, each in enumerate(readers) if i not in task.packed]
        readers.append({cat: shape and [*shape[:-1], nodes.value(cat).shape[-1]]})
    call = Call(
        task,
        tuple(value for region in regions for value in _inputs(region)),
        tuple(x for region in regions for gemm in region.gemms for x in _users_gemms(gemm)),
        frozenset().union(*map(nodes.symbolic_sizes, _users_gemms(regions[0].gemms[0]))),
    )
    results = {
        node: _result(result, node, shape, regions)
        for result, own in zip(map(call.result, range(len(readers))), readers, strict=True)
        for node, shape in own.items()
    }
    replaced = (node for each in regions for node in (*each.lookups, *each.members))
    return Rewrite(tuple(replaced), (call,), results)


def rewrite_alone(region: Region) -> Rewrite:
    cat, packed = packing_cat(region)
    return rewrite_of(Task(region.problem, packed=packed), [region], cat)


def _extended(gemm: Node, pointwise: Region) -> Region | None:
    """A larger region, if there is one: with reductions, or inputs by runs or groups of rows."""
    problem, emulate_casts = pointwise.problem, config.emulate_precision_casts
    if problem._quantized or not runs_hoppers_kernels(problem, nodes.value(gemm).device):
        return None
    if problem.grouped:
        found = matcher.match(gemm, emulate_casts, fills=True)
        return found if found and found.problem != problem else None
    if problem.m == 1:  # there the GEMV kernel is faster
        return None
    found = matcher.match(gemm, emulate_casts, takes_runs=True)
    region = found if found and found.problem.features != problem.features else pointwise
    # Under a fixed order nothing is timed, and Inductor alone must order a sum at every size.
    if Task(problem).order == "any":
        region = matcher.with_reductions(region, emulate_casts) or region
    return None if region is pointwise else region


def can_build() -> bool:
    with contextlib.suppress(BuildError):
        return bool(recorder.targets() or (not settings.frozen() and find_toolchain()))
    return False


def has_kernels(call: Call) -> bool:
    """Where nvcc cannot run, a cache from before a kind of rewrite existed is still complete."""
    if can_build():
        return True
    tasks = [call.task, *(x for x, _ in selection.bucket_tasks(call.task, call.symbolic))]
    with contextlib.suppress(CantImplementError):
        return any(loop.stored(each.template(call.device)) for each in tasks)
    return False


def propose(gemm: Node, rejected: Collection[Node] = ()) -> Iterator[Rewrite]:
    """The extended region, if there is one, and then the pointwise one.

    A plain GEMM has no rewrite, as it becomes one of Inductor's own autotune choices. But such a
    choice is for one M, exists only for CHOICE_OPS, and is closed to us under some options. Nor
    would it meet the sum that Inductor makes of a GEMV, or its padded GEMM.
    """
    region = region_of(gemm)
    rewrite = rewrite_alone(region)
    if extended := _extended(gemm, region):
        larger = rewrite_alone(extended)
        if has_kernels(larger.calls[0]):
            yield replace(larger, smaller=(rewrite,))
    if region.problem._grouping and not has_kernels(rewrite.calls[0]):
        return
    is_plain = region.members == (gemm,) and nodes.op_name(gemm) in CHOICE_OPS
    is_plain = is_plain and not sums.stood_for(gemm) and not quantized.is_quantized(gemm)
    is_fixed = "m" not in rewrite.calls[0].symbolic and nodes.WAS_A_SUM not in gemm.meta
    is_fixed = is_fixed and nodes.PADDING not in gemm.meta
    is_plain = is_plain and not accumulation.total_of(gemm, gemm)  # a choice cannot add in place
    if not (is_plain and is_fixed and can_be_a_choice()):
        yield rewrite
