"""Norms across GEMMs. A row's factor commutes with the product that follows it.

So the GEMM before a norm also sums each row's squares, and the GEMMs after it scale their rows. At
M = 1 the GEMV kernel does all of an RMSNorm itself.
"""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import torch
from torch.fx import Node

from cutlass_templates import compat
from cutlass_templates.compat import config
from cutlass_templates.errors import CantImplementError, InvalidInputError, require
from cutlass_templates.inductor.fallback import runs_hoppers_kernels
from cutlass_templates.inductor.graph import (
    effects,
    nodes,
    norms,
    products,
    quantized,
    rounding,
    shapes,
)
from cutlass_templates.inductor.graph.nodes import aten
from cutlass_templates.inductor.graph.norms import RowNorm
from cutlass_templates.inductor.passes import (
    early_b,
    epilogue,
    gated,
    heads,
    horizontal,
    matcher,
    residual,
)
from cutlass_templates.inductor.passes.covering import cover
from cutlass_templates.inductor.passes.rewrite import Rewrite
from cutlass_templates.inductor.passes.translation import Rules
from cutlass_templates.inductor.passes.without_norm import WithoutNorm
from cutlass_templates.inductor.task import Task

#: A smaller norm takes no longer than the launch that would finish our sums of squares. It gains
#: only where the next weights can load meanwhile, which they cannot behind a kernel of Inductor's.
MIN_DEFERRED_VALUES = 2**19
#: A LayerNorm's gain goes into the weights in each call, which is cheaper only if they are smaller.
MIN_ROWS_PER_COLUMN = 2
_CONSUMERS = (aten.mm.default, aten.addmm.default)


def _keeps_rows(node: Node) -> bool:
    """Whether it only casts its input, or reshapes the dimensions before the last."""
    if not nodes.is_reshape(node):
        return norms.is_cast(node)
    return shapes.equal(*(nodes.value(x).shape[-1] for x in (node, node.all_input_nodes[0])))


def _consumes(reader: Node, views: Collection[Node]) -> bool:
    if reader.target not in _CONSUMERS or reader.kwargs or quantized.is_quantized(reader):
        return False
    return [x in views for x in reader.args[::-1]] in ([False, True], [False, True, False])


def _best_for(gemms: Sequence[Node], with_heads: bool = True) -> list[Rewrite]:
    """What the later passes would try first for these GEMMs."""
    passes = (*[heads.propose] * with_heads, gated.propose, horizontal.propose)
    found = cover(gemms, passes)
    covered_once = sorted(x for each in found for x in each.gemms) == sorted(gemms)
    require(covered_once, "the GEMMs that read it are fused with others")
    return found


def _producer(x: Node) -> tuple[Node, list[Node]]:
    """The last GEMM whose epilogue could compute `x`, with the nodes from it to `x`."""
    gemms = [x] if nodes.is_gemm(x) else sorted(matcher.feeding([x]), reverse=True)[:1]
    grown = matcher.grow(gemms, takes_runs=False) if gemms else []
    require(x in grown, "its input does not come from a GEMM's epilogue")
    return gemms[0], matcher.leading_to(x, grown)


def _deferred(norm: RowNorm, edited: WithoutNorm, consumers: Sequence[Node]) -> list[Rewrite]:
    """With the residual in fp32 where it can be."""
    require(
        all(nodes.value(x).dtype == torch.bfloat16 for x in consumers),
        "only bf16 has the range to hold a row before it is scaled",
    )
    require(
        not norm.is_centred or nodes.value(norm.input).dtype == torch.bfloat16,
        "its input would be rounded with its mean still in it",
    )
    gemm, members = _producer(norm.input)
    smaller = (*_best_for([gemm], with_heads=False), *_best_for(consumers))
    rules = Rules(emulates_casts=False)
    region = matcher.cheapest([gemm], [*members, *edited.defer()], rules)
    if not region or not runs_hoppers_kernels(region.problem, nodes.value(gemm).device):
        raise CantImplementError("the GEMM before it cannot sum its squares")
    following, wide = _best_for(consumers), region
    # A LayerNorm's sums must be those of its rounded input, which is A.
    if not norm.is_centred and not any(set(x.sources) & set(members) for x in following):
        wide = matcher.widened(region, rules, may_be_large=True)
    inner = [epilogue.rewrite_of(Task(wide.problem), [wide]), *following]
    allowance_us = 0.0 if wide is region else residual.cost_us(norm.input)
    rewrite = edited.rewrite(inner, edited.replaced)
    return [replace(rewrite, smaller=smaller, allowance_us=allowance_us)]


def _in_kernel(norm: RowNorm, edited: WithoutNorm, consumers: Sequence[Node]) -> list[Rewrite]:
    dtypes = {nodes.value(x).dtype for x in (norm.input, norm.gain, *consumers) if x}
    require(len(dtypes) == 1, "its input or its gain has another type than the weights")
    require(isinstance(norm.eps, float), "its eps is a tensor")
    smaller = tuple(_best_for(consumers))
    edited.into_kernel()
    inner, with_heads = _best_for(consumers, with_heads=False), _best_for(consumers)
    forms = [replace(edited.rewrite(inner, edited.replaced), smaller=smaller)]
    if any(call.task.problem.graph.has_heads for each in with_heads for call in each.calls):
        forms.insert(0, replace(edited.rewrite(with_heads, edited.replaced), smaller=(forms[0],)))
    return forms


def _has_kernels(rewrite: Rewrite) -> bool:
    with contextlib.suppress(CantImplementError):
        return all(x.task.template(x.device) and epilogue.has_kernels(x) for x in rewrite.calls)
    return False


def _rewrites(norm: RowNorm, views: Sequence[Node], consumers: Sequence[Node]) -> list[Rewrite]:
    own = {*norm.nodes, *views}
    require(not compat.is_training(norm.input.graph), "a backward pass would compute it otherwise")
    is_pinned = config.emulate_precision_casts or any(x.meta.get(rounding.BARRIER) for x in own)
    require(not is_pinned, "it must round as eager does")
    require(
        all(x in own or x in consumers for node in own for x in node.users),
        "more than GEMMs read it",
    )
    require(effects.are_together([*own, *consumers]), "an effect lies between them")
    problem = products.plain_problem(consumers[0])
    require(Task(problem).order == "any", "its sums must have a fixed order")
    require(
        runs_hoppers_kernels(problem, nodes.value(consumers[0]).device),
        "only Hopper's 16-bit kernels can do that",
    )
    rows = nodes.value(consumers[0]).shape[0]
    is_gemv = shapes.equal(rows, 1) and not norm.is_centred
    if norm.is_centred:
        columns = sum(shapes.hint(nodes.value(x).shape[1]) for x in consumers)
        require(
            isinstance(rows, int) and rows >= MIN_ROWS_PER_COLUMN * columns,
            "M may be too small to repay a pass over the weights",
        )
    is_large = int(problem.m * problem.k) >= MIN_DEFERRED_VALUES
    loads_early = all(early_b.is_unwritten(nodes.operands(x)[1]) for x in consumers)
    require(is_gemv or is_large or loads_early, "it is too small to gain")
    with WithoutNorm(norm, views, consumers) as edited:
        forms = (_in_kernel if is_gemv else _deferred)(norm, edited, consumers)
    require(found := list(filter(_has_kernels, forms)), "there is no kernel for it")
    return found


def propose(gemm: Node, rejected: Collection[Node] = ()) -> Iterator[Rewrite | str]:
    """It starts at the first GEMM that reads the norm."""
    if gemm.target not in _CONSUMERS:
        return
    result = nodes.operands(gemm)[0]
    while _keeps_rows(result):
        result = result.all_input_nodes[0]
    if not (norm := norms.find(result)):
        return
    views = nodes.reached([result], _keeps_rows)
    consumers = sorted({x for view in views for x in view.users if _consumes(x, views)})
    if consumers[:1] == [gemm]:
        try:
            yield from _rewrites(norm, views, consumers)
        except (CantImplementError, InvalidInputError) as error:
            yield f"the {norm.name} before it is not fused, since {error}"
