"""Lets Triton's kernels for all of a graph's comparisons build side by side, and beside ours.

One comparison after another would wait each time for the slowest of its own.
"""

from collections.abc import Mapping

from cutlass_templates import compat
from cutlass_templates.bench.library_calls import precision_of
from cutlass_templates.compat import config
from cutlass_templates.inductor.autotune import baseline, contenders, triton_search
from cutlass_templates.inductor.autotune.precedents import Race
from cutlass_templates.tune import api, loop


def is_new(race: Race, effort: str | None) -> bool:
    task = race.tasks[0]
    return not task.problem.format.packs_b and not loop.stored(task.template(race.device), effort)


def _start(race: Race) -> None:
    task, subgraph, device = race.tasks[0], race.subgraph, race.device
    assert subgraph
    is_needless = triton_search.is_needless_in(subgraph, task, device)
    options = triton_search.without_it() if is_needless else {}
    with baseline.real_tensors(device), precision_of(task.problem), config.patch(options):
        if triton_search.is_on():
            contenders.start_search(subgraph, device)
        if compat.AsyncCompile.use_process_pool():
            contenders.start_kernels(subgraph, device, has_search=triton_search.is_on())


def give(races: Mapping[Race, str | None]) -> None:
    """For the comparisons that are likely, in their order, each with its effort."""
    contenders.drop_compiled_ahead()
    new = [x for x, effort in races.items() if x.subgraph and is_new(x, effort)]
    if len(new) < 2:
        return
    first = new[0]
    if not compat.AsyncCompile.use_process_pool():
        with baseline.real_tensors(first.device):  # Inductor's workers start up meanwhile
            api.tuned(first.tasks[0].template(first.device), first.device, races[first])
    for race in new:
        _start(race)
