"""QK-norm and RoPE in the QKV launch.

The GEMMs that share an A run as siblings. Their one epilogue asks where its column lies, so Q and K
are rotated, each with a gain of its own, and V is not.

The backward pass of a QK-norm reads its input and each head's factor. The launch then stores that
input too, and Inductor computes the factors from it.
"""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from cutlass_templates.compat import config
from cutlass_templates.errors import CantImplementError, InvalidInputError, require
from cutlass_templates.inductor.fallback import runs_hoppers_kernels
from cutlass_templates.inductor.graph import broadcast, effects, nodes, products, rounding, shapes
from cutlass_templates.inductor.graph.heads import HeadTrace, is_head_view
from cutlass_templates.inductor.graph.nodes import aten
from cutlass_templates.inductor.passes import epilogue, head_inputs, horizontal, matcher, stacked
from cutlass_templates.inductor.passes.covering import cover
from cutlass_templates.inductor.passes.head_translation import Translated, by_runs, translate
from cutlass_templates.inductor.passes.region import Region
from cutlass_templates.inductor.passes.rewrite import Op, Rewrite, Value
from cutlass_templates.inductor.passes.translation import Absorb, Rules, Translation, outputs_of
from cutlass_templates.inductor.task import Task
from cutlass_templates.spec.epilogue.expression import unparse
from cutlass_templates.spec.epilogue.ir import Builder, Epilogue
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.siblings import MAX_SIBLINGS, Siblings

_REFUSALS = (CantImplementError, InvalidInputError)


@dataclass(frozen=True)
class _Member:
    #: Its first output is the head view, which stands for `last`.
    region: Region
    #: The epilogue up to the head view.
    before: Epilogue
    #: The node that the rest of the graph reads. None for a GEMM with no work on its heads.
    last: Node | None = None
    order: tuple[int, ...] = ()


def _recomputed(trace: HeadTrace, steps: Sequence[Node]) -> frozenset[Node]:
    """The steps before the last that Inductor must compute too, for their other readers.

    That pays only if it need not store them whole.
    """
    for step in filter(rounding.is_stored, steps[:-1]):
        is_view = nodes.without_views(step) is nodes.without_views(trace.view)
        require(is_view or trace.is_statistic(step), "one of its steps must be stored")
    return matcher.still_read(steps[:-1], steps)


def _member(
    gemm: Node, grown: Sequence[Node], trace: HeadTrace, last: Node, translated: Translated
) -> _Member:
    view, dtype = trace.view, shapes.dtype_name(nodes.value(last).dtype)
    before = matcher.leading_to(view, grown)
    steps = matcher.leading_to(last, list(trace.positions))
    members, recomputed = (*before, *steps[1:]), _recomputed(trace, steps)
    kept = [x for x in outputs_of(members, recomputed) if x != (last,)]
    require(not rounding.is_magnified(last) or rounding.is_stored(last), "its rounding would show")
    require(not nodes.has_strided_reader(last), "a reader depends on its strides")
    rules = Rules(emulates_casts=False, recomputed=recomputed)
    translation = Translation([gemm], before, Absorb.CASTS, rules)
    builder, value = translation.builder, translation.member(view)
    reads_matrix = any(each.kind == "m,n" for each in translation.sources.values())
    require(not reads_matrix, "another matrix meets the product first")
    stored = [translation.output(own[0]) for own in kept]
    graph = builder.finish([*builder.copy(translated.graph, value), *(x for x, _ in stored)])
    sources: dict[str, broadcast.Source | Op] = dict(translation.sources)
    tensors = {name: each.node for name, each in translation.sources.items()}
    outside = {position: each for each, position in trace.outside.items()}
    for name, (position, indices) in translated.inputs.items():
        sources[name] = head_inputs.laid_out(outside[position], indices, view)
        tensors[name] = outside[position].node
    names = [each.name for each in graph.inputs]
    problem = replace(
        products.plain_problem(gemm),
        epilogue=unparse(graph),
        out_dtype=(dtype, *(shapes.dtype_name(x) for _, x in stored)),
        input_dtypes={x: shapes.dtype_name(nodes.value(tensors[x]).dtype) for x in names},
    )
    shapes.check_types(problem)
    region = Region(problem, (gemm,), members, tuple(sources[x] for x in names), ((view,), *kept))
    plain = builder.finish([builder.without_rounding(value, dtype)])
    return _Member(region, plain, last, trace.orders[last])


def _with_heads(gemm: Node) -> _Member | None:
    """As far as an epilogue can go. Raises for work across heads of which it can do none."""
    grown, width = matcher.grow([gemm], takes_runs=False), nodes.value(gemm).shape[-1]
    reasons = []
    for trace in (HeadTrace(x) for x in reversed(grown) if is_head_view(x, width)):
        for last, position in reversed(trace.positions.items()):
            if nodes.is_view(last) or nodes.op_name(last) == "clone":
                continue
            if isinstance(found := translate(tuple(trace.steps[: position + 1])), str):
                reasons.append(found)
            elif found:
                try:
                    return _member(gemm, grown, trace, last, found)
                except _REFUSALS as error:
                    reasons.append(str(error))
    if reasons:
        raise CantImplementError(reasons[0])
    return None


def _beside(first: _Member, gemm: Node) -> _Member | None:
    """A GEMM that could share the launch, with no work for the others' tiles to repeat."""
    with contextlib.suppress(*_REFUSALS):
        if found := _with_heads(gemm):
            return found
    with contextlib.suppress(CantImplementError):
        region = epilogue.region_of(gemm)
        return _Member(region, first.before) if region.problem.graph == first.before else None
    return None


def _types(problem: GemmProblem) -> list[str]:
    return [each.dtype.name for each in problem.outputs if each.dtype]


def _without_epilogue(region: Region) -> Region:
    first = _types(region.problem)[:1]
    problem = replace(region.problem, epilogue=None, input_dtypes={}, out_dtype=first)
    return replace(region, problem=problem)


def _joined(members: Sequence[_Member]) -> tuple[Task, list[Region]]:
    """A member is given another's table or gain for each that it does not read.

    It also computes another's output for each that it lacks, and nothing reads that.
    """
    regions = [each.region for each in members]
    if len(regions) == 1:
        return Task(regions[0].problem), regions
    sizes, builder = tuple(int(each.problem.n) for each in regions), Builder()
    builder.norm = regions[0].problem.graph.norm
    values = [builder.copy(each.problem.graph) for each in regions]
    most = max(values, key=len)
    outputs = zip(*([*own, *most[len(own) :]] for own in values), strict=True)
    graph = builder.finish([by_runs(builder, [*zip(x, sizes, strict=True)]) for x in outputs])
    fullest = regions[values.index(most)].problem
    own = [
        {x.name: source for x, source in zip(each.problem.graph.inputs, each.sources, strict=True)}
        for each in regions
    ]
    dtypes = {pair for each in regions for pair in dict(each.problem.input_dtypes).items()}
    spare = {name: source for sources in own for name, source in sources.items()}
    needed = [x for x in graph.inputs if x.kind and not x.domain.head]
    forms = {horizontal.form_of(_without_epilogue(x), "n") for x in regions}
    require(
        len(forms) == len({each.problem.graph.norm for each in regions}) == 1
        and None not in forms
        and all(_types(x.problem) == _types(fullest)[: len(x.outputs)] for x in regions)
        and len(dict(dtypes)) == len(dtypes)
        and all(size % graph.head == 0 for size in sizes)
        and all(x.name in sources for x in needed for sources in own)
        and effects.are_together(each.gemms[0] for each in regions)
        and horizontal.are_independent(regions),
        "they differ too much",
    )
    problem = replace(fullest, epilogue=unparse(graph), input_dtypes=dict(dtypes))
    task = Task(problem.with_sizes({"n": sum(sizes)}), Siblings("n", sizes))
    return task, [
        replace(
            region,
            sources=tuple((spare | sources)[x.name] for x in graph.inputs),
            outputs=(*region.outputs, *[()] * (len(most) - len(region.outputs))),
        )
        for region, sources in zip(regions, own, strict=True)
    ]


def _as_read(value: Value, member: _Member) -> Value:
    """From the head view's shape to that of the last node."""
    assert member.last
    count = len(member.order)
    if member.order != tuple(range(count)):
        value = Op(aten.permute.default, (value, [*member.order, count]))
    if nodes.value(member.last).dim() > count + 1:
        if (shape := broadcast.as_argument(nodes.value(member.last).shape)) is None:
            raise CantImplementError("its result has several symbolic sizes")
        value = Op(aten.reshape.default, (value, list(shape)))
    return value


def _rewrite(first: _Member, others: Sequence[Node]) -> Rewrite:
    group = [first]
    for gemm in others:
        if len(group) < MAX_SIBLINGS and (member := _beside(first, gemm)):
            larger = sorted([*group, member], key=lambda each: each.region.gemms[0])
            with contextlib.suppress(*_REFUSALS):
                _joined(larger)
                group = larger
    rewrite = epilogue.rewrite_of(*_joined(group))
    results = dict(rewrite.results)
    for member in (each for each in group if each.last):
        assert member.last
        results[member.last] = _as_read(results.pop(member.region.outputs[0][0]), member)
    return replace(rewrite, results=results)


def _of_siblings(gemm: Node, rejected: Collection[Node]) -> Rewrite | None:
    if not (first := _with_heads(gemm)):
        return None
    others = sorted(x for x in nodes.sharing_operand(gemm, 0) if x not in rejected)
    return _rewrite(first, others[: horizontal.MAX_TRIED])


def _of_stacked(gemm: Node) -> Rewrite | None:
    if not (found := stacked.find(gemm)) or len(found.columns) > MAX_SIBLINGS:
        return None
    with stacked.Unstacked(found) as edited:
        gemms = edited.edit()
        if not (first := next(filter(None, map(_with_heads, gemms)), None)):
            return None
        inner = _rewrite(first, [x for x in gemms if x not in first.region.gemms])
        require(len(inner.gemms) == len(gemms), "the parts of its weight differ too much")
        require(not any(map(nodes.has_strided_reader, inner.results)), "a reader needs its strides")
        return edited.rewrite([inner], edited.replaced)


def propose(gemm: Node, rejected: Collection[Node] = ()) -> Iterator[Rewrite | str]:
    if gemm in rejected or nodes.value(gemm).dim() != 2 or nodes.is_transposed_gemm(gemm):
        return
    try:
        if not (rewrite := _of_siblings(gemm, rejected) or _of_stacked(gemm)):
            return
        (call,) = rewrite.calls
        require(not config.emulate_precision_casts, "it must round as eager does")
        require(call.task.order == "any", "its sums must have a fixed order")
        problem = call.task.problem
        is_served = problem.graph.norm or runs_hoppers_kernels(problem, call.device)
        require(is_served and epilogue.has_kernels(call), "there is no kernel for it")
        yield replace(rewrite, smaller=tuple(cover(rewrite.gemms, [horizontal.propose], rejected)))
    except _REFUSALS as error:
        yield f"the work on its heads is not fused, since {error}"
