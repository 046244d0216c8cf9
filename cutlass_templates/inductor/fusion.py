"""The graph pass: each GEMM's region races stock, and becomes our kernel if that wins."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch._inductor import config
from torch.fx import Graph, Node

from cutlass_templates import log, settings
from cutlass_templates.errors import CutlassTemplatesError
from cutlass_templates.inductor import dispatch, matcher, nodes, race, rewrite
from cutlass_templates.inductor.fallback import leaving_to_stock, require_usable
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.tune import api, loop


def _gemms(graph: Graph) -> Iterator[Node]:
    found = [
        node for node in graph.nodes if node.target in nodes.GEMMS and nodes.value(node) is not None
    ]
    return (node for node in found if not node._erased)


def choose(problem: GemmProblem, device: torch.device, is_m_symbolic: bool) -> str | None:
    """The spec of our kernel for a region, or None when stock is faster."""
    template = api.template_for(problem, device)
    with race.real_tensors(device):
        ours = api.tuned(template, device)
        outcome = None if settings.force() else race.Race(template, device, fused=True).run(ours)
        if outcome and not outcome.is_won:
            log.logger().info("%s: not fused, as stock is faster; %s", problem, outcome)
            return None
        log.logger().info(
            "%s: fused into %s (%s); %s", problem, ours.name, ours.config, outcome or "forced"
        )
        return dispatch.make_spec(ours, device, is_m_symbolic)


def _prebuild(graph: Graph) -> None:
    """Starts every GEMM's builds at once, so that nvcc works while the first ones are timed."""
    problems: dict[tuple[GemmProblem, torch.device], None] = {}
    paired: set[Node] = set()
    for gemm in _gemms(graph):
        # The real attempt will meet the same error, and report it.
        with contextlib.suppress(CutlassTemplatesError):
            device = nodes.value(gemm).device
            require_usable(device)
            if gemm in paired:
                continue
            if region := matcher.match(gemm, config.emulate_precision_casts):
                paired.update(region.gemms)
                problems[region.problem, device] = None
            elif len(gemm.args) == 2 or nodes.value(gemm.all_input_nodes[0]).dim() == 1:
                problem = nodes.plain_problem(gemm)
                epilogue = None if len(gemm.args) == 2 else "acc + x0[n]"
                problems[replace(problem, epilogue=epilogue), device] = None
    for problem, device in problems:
        with contextlib.suppress(CutlassTemplatesError):
            loop.prebuild(api.template_for(problem, device))


def fuse(graph: Graph) -> None:
    with leaving_to_stock("the graph"):
        _prebuild(graph)
    specs: dict[tuple[GemmProblem, torch.device, bool], str | None] = {}
    for gemm in _gemms(graph):
        region = spec = None
        with leaving_to_stock(f"the epilogue of {gemm}"):
            device = nodes.value(gemm).device
            require_usable(device)
            if region := matcher.match(gemm, config.emulate_precision_casts):
                key = (region.problem, device, not isinstance(nodes.value(gemm).shape[-2], int))
                if key not in specs:
                    specs[key] = None  # a failure is met once, not once a layer
                    specs[key] = choose(*key)
                spec = specs[key]
        if region and spec:
            rewrite.replace(graph, region, spec)
