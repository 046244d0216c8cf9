"""The one driver: it asks the passes for rewrites, checks each, and applies those that are taken.

Compiling, recording and looking ahead differ only in their `Policy`.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Protocol

from torch.fx import Graph, Node

from cutlass_templates.errors import CantImplementError, CutlassTemplatesError
from cutlass_templates.inductor.fallback import falling_back
from cutlass_templates.inductor.graph import convolutions, effects, nodes, rounding
from cutlass_templates.inductor.passes import (
    convolution,
    epilogue,
    experts,
    gated,
    heads,
    horizontal,
    k_major,
    matcher,
    norm,
    splice,
    sums,
)
from cutlass_templates.inductor.passes.covering import Pass
from cutlass_templates.inductor.passes.rewrite import Call, Rewrite

#: Each stage goes over all the GEMMs that are left, and tries its passes on each in order.
STAGES: Sequence[Sequence[Pass]] = (
    (norm.propose,),
    (heads.propose,),
    (sums.propose,),
    (gated.propose, experts.propose),
    (k_major.propose,),
    (horizontal.propose, epilogue.propose),
)


class Policy(Protocol):
    def require(self, gemm: Node) -> None:
        """Raises CantImplementError for a GEMM that no pass should see."""

    def take(self, rewrite: Rewrite, notes: list[str]) -> Mapping[Call, str] | None:
        """Each call's spec. To reject the rewrite, it adds the reason to `notes` and gives None."""

    def leave(self, gemm: Node, notes: list[str]) -> None:
        """Hears of a GEMM for which no rewrite was taken."""


def check(rewrite: Rewrite) -> None:
    """Raises CantImplementError unless effects stay put, and the calls can run at one point."""
    joined = [*rewrite.subgraph, *rewrite.results]
    if any(map(effects.has_effect, joined)) or not effects.are_together(joined):
        raise CantImplementError("the rewrite would cross an effect, a stream or a memory pool")
    last = max(rewrite.subgraph)
    later = set(nodes.reached(rewrite.subgraph, lambda user: user < last))
    if any(source in later or source > last for source in rewrite.sources):
        raise CantImplementError("the rewrite needs a value that is computed after it")


def _proposals(
    gemm: Node, passes: Sequence[Pass], rejected: Collection[Node]
) -> Iterator[Rewrite | str]:
    """Where nothing can be built, the cache may hold only the forms that round as eager does."""
    passes = passes if nodes.is_gemm(gemm) else (convolution.propose,)

    def proposed() -> Iterator[Rewrite | str]:
        found = (rewrite for propose in passes for rewrite in propose(gemm, rejected))
        return (rewrite for each in found for rewrite in experts.with_gathering(each))

    if epilogue.can_build():
        return proposed()
    found = list(proposed())
    best = next((x for x in found if isinstance(x, Rewrite)), None)
    if found and not (best and all(map(epilogue.has_kernels, best.calls))):
        with rounding.none_skipped():
            found = list(proposed())
    return iter(found)


def preview(graph: Graph, policy: Policy) -> Iterator[Rewrite]:
    """For each GEMM that `run` is likely to start from, the first rewrite that it would try."""
    covered: set[Node] = set()
    for gemm in convolutions.products_in(graph):
        if gemm in covered:
            continue
        with contextlib.suppress(CutlassTemplatesError):  # `run` will meet it, and report it
            policy.require(gemm)
            proposals = _proposals(gemm, [x for stage in STAGES for x in stage], ())
            rewrite = next((x for x in proposals if isinstance(x, Rewrite)), None)
            if rewrite:  # a GEMM that feeds this epilogue will find its own gone
                covered.update(rewrite.gemms, matcher.feeding(rewrite.subgraph))
                yield rewrite


def _try(rewrite: Rewrite, policy: Policy, notes: list[str]) -> bool:
    specs = None
    with falling_back(rewrite.calls[0].task, notes):
        check(rewrite)
        specs = policy.take(rewrite, notes)
    if specs:
        splice.apply(rewrite, specs)  # a failure here leaves the graph half rewritten
    return bool(specs)


def run(graph: Graph, policy: Policy) -> None:
    before = effects.in_order(graph)
    notes: dict[Node, list[str]] = {}
    for passes in STAGES:
        is_last, rejected = passes is STAGES[-1], set[Node]()
        for gemm in convolutions.products_in(graph) if is_last else nodes.gemms_in(graph):
            own, proposals = notes.setdefault(gemm, []), list[Rewrite | str]()
            with falling_back(gemm, own if is_last else []):
                policy.require(gemm)
                proposals = list(_proposals(gemm, passes, rejected))
            own += (x for x in proposals if isinstance(x, str))
            for rewrite in (x for x in proposals if isinstance(x, Rewrite)):
                if _try(rewrite, policy, own):
                    break
                rejected.update(rewrite.gemms)
            else:
                if is_last:
                    policy.leave(gemm, own)
    if effects.in_order(graph) != before:
        raise AssertionError("a rewrite has changed the order of the graph's effects")
