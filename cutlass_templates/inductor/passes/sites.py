"""The ways that one call of ours could take the place of a GEMM and of what follows it."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from torch.fx import Node

from cutlass_templates.compat import config
from cutlass_templates.errors import CantImplementError
from cutlass_templates.inductor.graph import effects, nodes, shapes
from cutlass_templates.inductor.passes import horizontal, matcher
from cutlass_templates.inductor.passes.region import Region
from cutlass_templates.inductor.task import Task

TABLE_OPS = ("mm", "addmm", "bmm")


@dataclass(frozen=True)
class Site:
    task: Task
    #: One for each sibling.
    regions: tuple[Region, ...]
    #: The `cat` of the outputs that the task packs.
    packer: Node | None = None

    @property
    def gemms(self) -> list[Node]:
        return [gemm for region in self.regions for gemm in region.gemms]

    @property
    def symbolic(self) -> frozenset[str]:
        """The sizes that may differ in later calls."""
        a, n = nodes.value(nodes.operands(self.gemms[0])[0]), nodes.value(self.gemms[0]).shape[-1]
        sizes = {"batch": (1, *a.shape)[-3], "m": a.shape[-2], "n": n, "k": a.shape[-1]}
        return frozenset(name for name, size in sizes.items() if not isinstance(size, int))


def table_takes_our_kernel() -> bool:
    """Inductor cannot call it from C++, nor time it in another process or on another rank."""
    elsewhere = config.pipeline_max_autotune_gemm or config.distributed_max_autotune_gemm
    return not config.cpp_wrapper and not elsewhere


def _packer(region: Region) -> tuple[Node, tuple[int, ...]] | None:
    """A `cat` that is the only reader of some outputs, which the kernel can then store in place."""
    index_of = {readers[0]: i for i, readers in enumerate(region.outputs) if len(readers) == 1}
    width = nodes.value(region.gemms[0]).shape[-1]
    for cat in (x for node in index_of for x in node.users if x.target is nodes.aten.cat.default):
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
    return None


def _site(region: Region, is_stacked: bool = False) -> Site:
    packer, packed = _packer(region) or (None, ())
    return Site(Task(region.problem, is_stacked=is_stacked, packed=packed), (region,), packer)


def of_stacked(pair: Sequence[Node]) -> Site | None:
    region = matcher.match_all(pair, config.emulate_precision_casts)
    return _site(region, is_stacked=True) if region else None


def _region_of(gemm: Node) -> Region:
    emulate_casts = config.emulate_precision_casts
    return matcher.match(gemm, emulate_casts) or matcher.alone(gemm, emulate_casts)


def around(gemm: Node, unjoinable: Collection[Node] = ()) -> Iterator[Site]:
    """The best first. Raises CantImplementError for a GEMM that we cannot take at all.

    A plain GEMM has none, as it belongs in Inductor's own table. But that table is for one M,
    has a place only for TABLE_OPS, and is closed to us under some options. Nor is it what Inductor
    runs for a product that it had made a sum.
    """

    def sibling(other: Node) -> Region | None:
        with contextlib.suppress(CantImplementError):
            return None if other in unjoinable else _region_of(other)
        return None

    region = _region_of(gemm)
    if gemm not in unjoinable and (found := horizontal.find(region, sibling)):
        yield Site(found[0], tuple(found[1]))
    site = _site(region)
    is_plain = region.members == (gemm,) and nodes.op_name(gemm) in TABLE_OPS
    is_for_table = is_plain and "m" not in site.symbolic and nodes.WAS_A_SUM not in gemm.meta
    if not is_for_table or not table_takes_our_kernel():
        yield site
