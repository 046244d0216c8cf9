"""Times our kernel beside what the baseline would run in its place, and stores the outcome."""

import enum
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from cutlass_templates import settings
from cutlass_templates.bench.library_calls import precision_of
from cutlass_templates.bench.timer import measure
from cutlass_templates.build import files
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.compat import config
from cutlass_templates.errors import FrozenMissError
from cutlass_templates.inductor.autotune import baseline, contenders, triton_search
from cutlass_templates.inductor.autotune.outcome import Outcome
from cutlass_templates.inductor.autotune.subgraph import Subgraph
from cutlass_templates.inductor.task import Task
from cutlass_templates.tune import winners
from cutlass_templates.workload.row import BASELINE_OPTIONS

#: Inductor's timer counts the host, so on a busy one its search can pick a kernel that is several
#: times too slow. A baseline this far behind is timed again, beside plain torch.compile.
_SUSPECT_RATIO = 2.0
#: A few disturbed samples widen a short timing's spread, so a gain within it is timed at length.
_CLOSE_ROUNDS = 41


class Against(enum.Enum):
    CUBLAS = "one cuBLAS call"
    INDUCTOR = "what Inductor would compile"
    ANY_M = "what a bucket of M would run in our place"


def baseline_options() -> dict[str, Any]:
    return {name: getattr(config, name) for name in BASELINE_OPTIONS}


def path_of(folder: Path, key: dict[str, Any]) -> Path:
    return folder / f"race-{files.digest(key)}.json"


def stored(path: Path, wanted: dict[str, Any]) -> Outcome | None:
    record = winners.read(path) or {}
    ours_us, stock_us, spread_us = map(record.get, ("ours_us", "stock_us", "spread_us"))
    is_wanted = all(record.get(name) == value for name, value in wanted.items())
    if not (is_wanted and winners.is_time(ours_us) and winners.is_time(stock_us)):
        return None
    return Outcome(ours_us, stock_us, spread_us if winners.is_time(spread_us) else 0.0)  # type: ignore[arg-type]


def measured_once(path: Path, key: dict[str, Any], timing: Callable[[], Outcome]) -> Outcome:
    """Of the processes that share a cache, one times and stores it, and the others wait."""
    with files.locked(files.digest(path.parent.name, path.name)):
        if (outcome := stored(path, key)) is None:
            outcome = timing()
            winners.write(path, key | asdict(outcome))
    return outcome


def run(
    task: Task,
    ours: CUTLASSTemplateCaller,
    against: Against,
    device: torch.device,
    subgraph: Subgraph | None = None,
) -> Outcome:
    """The stored outcome for this subgraph, or else the one that `warm` stored for the task.

    A frozen cache also takes one from another subgraph, other options or another torch.
    """
    matched = {
        "kernel": ours.name,
        "runtime_args": dict(ours.runtime_args),
        "against": against.name,
        "stacked": task.is_stacked,
        "packed": list(task.packed),
    }
    folder = winners.folder(task.template(device))
    is_warming = bool(subgraph and subgraph.is_recorded)
    forms = [baseline_options() if against is Against.INDUCTOR else {}]
    if against is Against.INDUCTOR and triton_search.is_needless_in(subgraph, task, device):
        forms.append(forms[0] | triton_search.without_it())  # one with the search stands for it

    def keys(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """That of this subgraph, and that of the task in any subgraph."""
        general = {**matched, "torch": str(torch.__version__), "options": options}
        return general | ({"subgraph": files.digest(subgraph.text)} if subgraph else {}), general

    paths = [path_of(folder, key) for x in forms for key in keys(x)[: 1 if is_warming else 2]]
    for each in [*paths, *(winners.listed(folder, "race-*.json") if settings.frozen() else ())]:
        if outcome := stored(each, matched):
            return outcome
    if settings.frozen():
        raise FrozenMissError(
            "the cache has no comparison with the baseline, "
            f"and {settings.PREFIX}FROZEN forbids timing"
        )
    exact, general = keys(forms[-1])
    timing = partial(_measure, task, ours, against, device, subgraph)
    with precision_of(task.problem), config.patch(forms[-1]):
        outcome = measured_once(path_of(folder, exact), exact, timing)
    # The recording took each rewrite to win, so a later graph's neighbours may differ.
    if is_warming and not stored(path := path_of(folder, general), matched):
        winners.write(path, general | asdict(outcome))
    return outcome


def _measure(
    task: Task,
    ours: CUTLASSTemplateCaller,
    against: Against,
    device: torch.device,
    subgraph: Subgraph | None = None,
) -> Outcome:
    if subgraph:
        sides = contenders.of_subgraph(subgraph, ours, device)
    else:
        sides = contenders.of_task(task, ours, device)
    theirs: baseline.Baseline
    if against is Against.CUBLAS:
        theirs = baseline.cublas
    elif against is Against.INDUCTOR:
        theirs = sides.compile_baseline()
    else:
        theirs = baseline.for_any_m(task.at(0), device)
    return outcome_of(sides, theirs, is_inductors=against is Against.INDUCTOR)


def outcome_of(
    sides: contenders.Contenders, theirs: baseline.Baseline, *, is_inductors: bool
) -> Outcome:
    theirs(*sides.sets[0])  # it may compile more, which must not keep others from the benchmarker
    timed = {"ours": sides.ours, "baseline": theirs}

    def timing(**options: Any) -> Outcome:
        times = measure(timed, sides.sets, **options)
        return Outcome.of(times.pop("ours"), min(times.values()))

    outcome = timing()
    if is_inductors and outcome.stock_us > _SUSPECT_RATIO * outcome.ours_us:
        timed["plain"] = sides.compile_baseline(**baseline.UNTUNED)
        outcome = timing()
    return timing(rounds=_CLOSE_ROUNDS) if outcome.is_close else outcome
