"""Horizontal fusion: one launch for GEMMs that share an operand, as Q, K and V do."""

import contextlib
import heapq
from collections.abc import Collection, Iterator, Sequence
from typing import Literal

from torch.fx import Node

from cutlass_templates.errors import CantImplementError
from cutlass_templates.inductor.fallback import runs_hoppers_kernels
from cutlass_templates.inductor.graph import effects, nodes
from cutlass_templates.inductor.passes import epilogue
from cutlass_templates.inductor.passes.region import Region
from cutlass_templates.inductor.passes.rewrite import Rewrite
from cutlass_templates.inductor.task import Task
from cutlass_templates.spec.problem import TMA_ALIGNMENT_BYTES
from cutlass_templates.spec.siblings import MAX_SIBLINGS, SIZE_MULTIPLE, Siblings

Axis = Literal["m", "n"]
#: For each side that siblings may be joined along: its dimension, and the operand that they share.
_SIDES: dict[Axis, tuple[int, int]] = {"n": (-1, 0), "m": (-2, 1)}
#: Of the GEMMs that share an operand, so that matching stays linear in their number.
MAX_TRIED = 2 * MAX_SIBLINGS


def propose(gemm: Node, rejected: Collection[Node] = ()) -> Iterator[Rewrite]:
    """Joins later GEMMs that differ from it in one size. One that has lost is not tried again."""

    def region_of(other: Node) -> Region | None:
        with contextlib.suppress(CantImplementError):
            return None if other in rejected else epilogue.region_of(other)
        return None

    has_siblings = any(x for side in (0, 1) for x in nodes.sharing_operand(gemm, side))
    if not has_siblings or (first := region_of(gemm)) is None:
        return
    for axis, (_, shared) in _SIDES.items():
        if (form := form_of(first, axis)) is None:
            continue
        group = [first]
        later = (x for x in nodes.sharing_operand(first.gemms[0], shared) if x > first.gemms[0])
        for other in heapq.nsmallest(MAX_TRIED, later):
            if (
                len(group) < MAX_SIBLINGS
                and effects.are_together([first.gemms[0], other])
                and (region := region_of(other))
                and form_of(region, axis) == form
                and are_independent([*group, region])
            ):
                group.append(region)
        if len(group) > 1:
            sizes = tuple(int(getattr(each.problem, axis)) for each in group)
            task = Task(first.problem.with_sizes({axis: sum(sizes)}), Siblings(axis, sizes))
            yield epilogue.rewrite_of(task, group)
            return


def _can_join(region: Region) -> bool:
    """A norm is taken only where the GEMV kernel runs, and that has siblings too."""
    problem, device = region.problem, nodes.value(region.gemms[0]).device
    return bool(problem.graph.norm) or (
        runs_hoppers_kernels(problem, device) and bool(problem._quantized or not problem.extras)
    )


def form_of(region: Region, axis: Axis) -> object:
    """What siblings must have in common. None for a region that can have none."""
    size = nodes.value(region.gemms[0]).shape[_SIDES[axis][0]]
    is_whole = isinstance(size, int) and size % SIZE_MULTIPLE == 0
    problem = region.problem
    is_aligned = problem.is_aligned and problem.operand_alignment == TMA_ALIGNMENT_BYTES
    if len(region.gemms) > 1 or not is_whole or not is_aligned or not _can_join(region):
        return None
    if problem._quantized and axis == "m":
        return None
    return region.problem.with_free_sizes([axis]), nodes.value(region.gemms[0]).dim()


def are_independent(regions: Sequence[Region]) -> bool:
    """Whether all can run at one point, as none needs another."""
    members = [node for region in regions for node in region.members]
    if len(set(members)) < len(members):
        return False
    last = max(members)
    for region in regions:
        reached = set(nodes.reached(region.members, lambda user: not user > last))
        if len(reached.intersection(members)) > len(region.members):
            return False
    return True
