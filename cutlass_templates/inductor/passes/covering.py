"""What other passes would do with some GEMMs, for one that builds on them or competes."""

from collections.abc import Callable, Collection, Iterator, Sequence

from torch.fx import Node

from cutlass_templates.inductor.passes import epilogue
from cutlass_templates.inductor.passes.rewrite import Rewrite

#: Yields the rewrites that start at a GEMM, the best first. It is also given the GEMMs of those
#: that were rejected. A string tells the report why something that it has found cannot be fused.
#: It raises CantImplementError for a GEMM that we cannot take at all.
Pass = Callable[[Node, Collection[Node]], Iterator[Rewrite | str]]


def _alone(gemm: Node, _covered: Collection[Node]) -> Iterator[Rewrite]:
    yield epilogue.rewrite_alone(epilogue.region_of(gemm))


def cover(
    gemms: Sequence[Node], passes: Sequence[Pass], rejected: Collection[Node] = ()
) -> list[Rewrite]:
    """Each pass's first rewrite for the GEMMs that are left, and for the rest their own epilogues.

    As in the driver, a pass sees every GEMM before the next pass sees any. Otherwise a V that comes
    first would take Q and K as plain siblings.
    """
    found, covered = dict[Node, Rewrite](), set(rejected)
    for propose in (*passes, _alone):
        for gemm in (each for each in gemms if each not in covered):
            if rewrite := next((x for x in propose(gemm, covered) if isinstance(x, Rewrite)), None):
                found[gemm] = rewrite
                covered.update(rewrite.gemms)
    return [found[gemm] for gemm in gemms if gemm in found]
