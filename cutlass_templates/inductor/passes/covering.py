"""What other passes would do with some GEMMs, for one that builds on them or competes."""

from collections.abc import Callable, Collection, Iterator, Sequence

from torch.fx import Node

from cutlass_templates.inductor.passes import epilogue
from cutlass_templates.inductor.passes.rewrite import Rewrite

#: Yields the rewrites that start at a GEMM, the best first. It is also given the GEMMs of those
#: that were rejected. A string tells the report why something that it has found cannot be fused.
#: It raises CantImplementError for a GEMM that we cannot take at all.
Pass = Callable[[Node, Collection[Node]], Iterator[Rewrite | str]]


def cover(
    gemms: Sequence[Node], passes: Sequence[Pass], rejected: Collection[Node] = ()
) -> list[Rewrite]:
    """For each GEMM, the first rewrite that these passes propose, or else its own epilogue."""
    found, covered = list[Rewrite](), set(rejected)
    for gemm in (each for each in gemms if each not in covered):
        proposed = (x for each in passes for x in each(gemm, covered) if isinstance(x, Rewrite))
        found.append(next(proposed, None) or epilogue.rewrite_alone(epilogue.region_of(gemm)))
        covered.update(found[-1].gemms)
    return found
