"""Starts all of a graph's likely builds at once, so that they run while the first are timed."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.fx import Graph, Node

from cutlass_templates.errors import CutlassTemplatesError
from cutlass_templates.inductor.autotune import head_start, selection
from cutlass_templates.inductor.autotune.precedents import Race
from cutlass_templates.inductor.graph import nodes, products
from cutlass_templates.inductor.passes import (
    rewrite_driver,
)
from cutlass_templates.inductor.passes.comparisons import race_of, subgraph_of
from cutlass_templates.inductor.passes.rewrite import Rewrite
from cutlass_templates.inductor.task import Task
from cutlass_templates.tune import loop


def _plain_task(gemm: Node) -> Task | None:
    """What Inductor's lowering will offer us, for a GEMM with no rewrite."""
    if not nodes.is_gemm(gemm):
        return None
    has_bias = len(gemm.args) != 2
    if has_bias and nodes.value(gemm.all_input_nodes[0]).dim() != 1:
        return None
    return Task(replace(products.plain_problem(gemm), epilogue="acc + x0[n]" if has_bias else None))


def _races(rewrite: Rewrite) -> Iterator[tuple[Rewrite, Race]]:
    """Its own, and then those of the smaller rewrites that it must beat."""
    for each in (tried := [rewrite]):
        tried += () if each.calls[0].task.is_forced else each.smaller
        with contextlib.suppress(CutlassTemplatesError):
            yield each, race_of(each, subgraph_of(each))


def start(graph: Graph, policy: rewrite_driver.Policy) -> None:
    tasks: dict[tuple[Task, torch.device], None] = {}
    with_buckets: dict[tuple[Task, selection.Bounds, torch.device], None] = {}
    races: dict[Race, None] = {}
    for gemm, rewrite in rewrite_driver.preview(graph, policy, layers=2):  # the first may differ
        if not rewrite and (plain := _plain_task(gemm)):
            tasks.setdefault((plain, nodes.value(gemm).device))
        for each, race in _races(rewrite) if rewrite else ():
            races.setdefault(race)
            for task, call in zip(race.tasks, each.calls, strict=True):
                tasks.setdefault((task, call.device))
                if each is rewrite and "m" in call.symbolic:
                    with_buckets.setdefault((task, call.bounds, call.device))
    for task, device in tasks:
        with contextlib.suppress(CutlassTemplatesError):
            loop.prebuild(task.template(device))
    for task, bounds, device in with_buckets:
        with contextlib.suppress(CutlassTemplatesError):
            selection.prebuild_buckets(task, bounds, device)
    with contextlib.suppress(CutlassTemplatesError):
        head_start.give(races)
