"""What a row of a workload asks for: kernels to build, and tuning and comparisons to run."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from cutlass_templates.codegen.template import CUTLASSTemplate
from cutlass_templates.inductor.autotune import selection
from cutlass_templates.inductor.autotune.benchmark import Against
from cutlass_templates.inductor.task import Task
from cutlass_templates.runtime import driver
from cutlass_templates.spec.device import Device
from cutlass_templates.tune import api, loop, winners
from cutlass_templates.workload.row import Row
from cutlass_templates.workload.upgrade import as_compiled_today


@dataclass(frozen=True)
class Tuning:
    template: CUTLASSTemplate
    effort: str | None
    top: int | None

    @property
    def configs(self) -> list[Any]:
        return loop.to_build(self.template, self.effort, self.top)


def _task(row: Row) -> Task:
    return Task(row.problem(), row.siblings, row.stacked, row.packed, row.sum_order)


def _direct_sizes(row: Row) -> Iterator[int]:
    """The largest M of the row in each of `gemm`'s buckets."""
    m, last = row.m - 1, row.max_m or row.m
    while m < last:
        yield (m := min(winners.bucket(m + 1), last))


def tunings(row: Row, device: Device, top: int | None) -> list[Tuning]:
    """Needs no GPU. Raises CantImplementError for a row that we have no kernel for."""
    return [x for each in as_compiled_today(row) for x in _tunings(each, device, top)]


def _tunings(row: Row, device: Device, top: int | None) -> list[Tuning]:
    task = _task(row)
    if row.race == "inductor":
        wanted = [(task, None), *selection.bucket_tasks(task, row.symbolic)]
    else:
        wanted = [(task.at(m), None) for m in _direct_sizes(row)]
    return [
        Tuning(api.template_on(each.problem, device, each.siblings, each.order), effort, top)
        for each, effort in wanted
    ]


def tune(row: Row, index: int, top: int | None) -> None:
    """Stores all that the row's call will look for, on the GPU of that index."""
    for each in as_compiled_today(row):
        _tune(each, index, top)


def _tune(row: Row, index: int, top: int | None) -> None:
    device, task = torch.device("cuda", index), _task(row)
    for each in _tunings(row, driver.describe(index), top):
        api.tuned(each.template, device, each.effort, len(each.configs))
        if not row.race:
            winners.claim_bucket(each.template)
    is_plain = task.problem.graph.is_identity and task.problem.is_plain_product
    if row.race == "inductor":
        selection.rehearse(task, row.symbolic, dict(row.options), device, row.subgraph)
    elif row.race or is_plain:  # a plain row may become one of Inductor's choices too
        for m in _direct_sizes(row):
            selection.compare(task.at(m), Against.CUBLAS, device)
        if row.m == 1 and not row.race and task.problem.dtype in ("bf16", "fp16"):
            selection.rehearse(task.at(1), frozenset(), {}, device)  # see `passes.gemv`
