"""Times our winner beside what the baseline would run in its place, and remembers the outcome."""

import enum
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from cutlass_templates import settings
from cutlass_templates.bench.inputs import cut, make_inputs, timing_sets
from cutlass_templates.bench.library_calls import precision_of
from cutlass_templates.bench.timer import measure
from cutlass_templates.build import files
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.compat import config
from cutlass_templates.errors import FrozenMissError
from cutlass_templates.inductor.autotune import baseline
from cutlass_templates.inductor.autotune.outcome import Outcome
from cutlass_templates.inductor.task import Task
from cutlass_templates.runtime import cusparselt
from cutlass_templates.tune import winners
from cutlass_templates.tune.gpu_benchmarker import contender
from cutlass_templates.workload.row import BASELINE_OPTIONS

#: Inductor's timer counts the host, so on a busy one its search can pick a kernel that is several
#: times too slow. A baseline this far behind is timed again, beside plain torch.compile.
_SUSPECT_RATIO = 2.0


class Against(enum.Enum):
    CUBLAS = "one cuBLAS call"
    INDUCTOR = "what Inductor would compile"
    ANY_M = "what a bucket of M would run in our place"


def baseline_options() -> dict[str, Any]:
    return {name: getattr(config, name) for name in BASELINE_OPTIONS}


def _stored(path: Path, wanted: dict[str, Any]) -> Outcome | None:
    record = winners.read(path) or {}
    times = [record.get(name) for name in ("ours_us", "stock_us")]
    is_wanted = all(record.get(name) == value for name, value in wanted.items())
    return Outcome(*times) if is_wanted and all(map(winners.is_time, times)) else None  # type: ignore[arg-type]


def run(task: Task, ours: CUTLASSTemplateCaller, against: Against, device: torch.device) -> Outcome:
    """A frozen cache takes a race that was run under other options, or with another torch."""
    contest = {
        "kernel": ours.name,
        "runtime_args": dict(ours.runtime_args),
        "against": against.name,
        "stacked": task.is_stacked,
        "packed": list(task.packed),
    }
    options = baseline_options() if against is Against.INDUCTOR else {}
    subject = {**contest, "torch": str(torch.__version__), "options": options}
    key, folder = files.digest(subject), winners.folder(task.template(device))
    path = folder / f"race-{key}.json"

    for each in (path, *(winners.listed(folder, "race-*.json") if settings.frozen() else ())):
        if outcome := _stored(each, contest):
            return outcome
    if settings.frozen():
        raise FrozenMissError(
            f"the cache has no race with the baseline, and {settings.PREFIX}FROZEN forbids timing"
        )
    with files.locked(files.digest(folder.name, key)):
        if (outcome := _stored(path, contest)) is None:
            with precision_of(task.problem):
                outcome = _measure(task, ours, against, device)
            winners.write(path, {**subject, **asdict(outcome)})
    return outcome


def with_one_weight(inputs: Sequence[Any]) -> list[Any]:
    """The inputs of a gated pair, with its weights moved into the two halves of one."""
    a, gate, up, *rest = inputs
    is_k_major = gate.stride(-2) == 1
    whole = torch.cat([gate.mT, up.mT], -2).mT if is_k_major else torch.cat([gate, up], -1)
    return [a, *whole.chunk(2, -1), *rest]


def _as_in_a_graph(task: Task, inputs: Sequence[Any]) -> Sequence[Any]:
    if task.problem.sparse:
        return [inputs[0], cusparselt.compress(inputs[1].to_dense()), *inputs[2:]]
    return with_one_weight(inputs) if task.is_stacked else inputs


def give_head_start(task: Task, device: torch.device) -> None:
    """Starts the builds of a later race against Inductor."""
    inputs = cut(task.problem.inputs, make_inputs(task.problem, device), task.siblings)
    with precision_of(task.problem):
        baseline.start_building(task, _as_in_a_graph(task, inputs))


def _measure(
    task: Task, ours: CUTLASSTemplateCaller, against: Against, device: torch.device
) -> Outcome:
    sets = [_as_in_a_graph(task, x) for x in timing_sets(task.problem, device, task.siblings)]
    kernel = contender(ours)
    own = (lambda *inputs: kernel(*cusparselt.around(inputs))) if task.problem.sparse else kernel
    stock: baseline.Baseline
    if against is Against.CUBLAS:
        stock = baseline.cublas
    elif against is Against.INDUCTOR:
        stock = baseline.as_compiled(task, sets[0])
    else:
        stock = baseline.for_any_m(task.at(0), device)
    stock(*sets[0])  # it may compile more, which must not keep others from the benchmarker
    times = measure({"ours": own, "stock": stock}, sets)
    if against is Against.INDUCTOR and times["stock"] > _SUSPECT_RATIO * times["ours"]:
        plain = baseline.as_compiled(task, sets[0], **baseline.UNTUNED)
        times = measure({"ours": own, "stock": stock, "plain": plain}, sets)
    return Outcome(float(times.pop("ours")), float(min(times.values())))
