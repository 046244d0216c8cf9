"""Gated fusion for a stacked weight: a GEMM whose result is cut in half becomes a gated pair."""

from collections.abc import Collection, Iterator

from torch.fx import Node

from cutlass_templates.compat import config
from cutlass_templates.inductor.graph import nodes
from cutlass_templates.inductor.passes import epilogue, matcher, stacked
from cutlass_templates.inductor.passes.rewrite import Rewrite
from cutlass_templates.inductor.task import Task


def _is_gated(found: stacked.Stacked) -> bool:
    """Only pointwise operations may read a half, since it will no longer be a view of the whole."""
    widths = [*map(len, found.columns)]
    readers = (user for half in found.parts for user in half.users)
    return widths == widths[:1] * 2 and all(map(nodes.is_pointwise, readers))


def propose(gemm: Node, rejected: Collection[Node] = ()) -> Iterator[Rewrite]:
    if not (found := stacked.find(gemm)) or not _is_gated(found):
        return
    with stacked.Unstacked(found) as edited:
        if not (region := matcher.match_all(edited.edit(), config.emulate_precision_casts)):
            return
        cat, packed = epilogue.packing_cat(region)
        task = Task(region.problem, is_stacked=True, packed=packed)
        rewrite = edited.rewrite([epilogue.rewrite_of(task, [region], cat)], edited.replaced)
    yield rewrite
