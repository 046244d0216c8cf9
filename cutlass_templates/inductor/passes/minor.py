"""A graph's minor GEMMs, which get a shorter search.

A model's first and last layers have fusions of their own. Each would take as long to tune as one
that every layer runs, for a small part of the gain.
"""

import contextlib
from collections import Counter
from collections.abc import Iterable, Sequence

from torch.fx import Node

from cutlass_templates import settings
from cutlass_templates.inductor.task import Task

#: Of the time of a graph's GEMMs. A search that is 2% worse for these then costs 0.25% of it.
MAX_SHARE = 1 / 8
_MARK = "cutlass_templates_minor"
_LOWER = {"default": "fast", "fast": "none"}
#: Hopper's rough rates for 16-bit values, in a microsecond. Only ratios of times count.
_MULTIPLY_ADDS, _VALUES, _LAUNCH_US = 3.5e8, 1.3e6, 2


def _rough_us(task: Task) -> float:
    batch, m, n, k = (task.problem.sizes()[name] for name in ("batch", "m", "n", "k"))
    n *= len(task.problem.graph.products)
    return _LAUNCH_US + batch * max(m * n * k / _MULTIPLY_ADDS, (m * k + k * n + m * n) / _VALUES)


def among(rewrites: Sequence[tuple[Task, ...]]) -> set[tuple[Task, ...]]:
    """Of those whose tasks run only once in a graph that repeats others, the shortest."""
    counts = Counter(task for each in rewrites for task in each)
    if max(counts.values(), default=0) < 2:
        return set()
    times = {each: sum(map(_rough_us, each)) for each in rewrites}
    left_us, found = MAX_SHARE * sum(times[each] for each in rewrites), set()
    for each in sorted(times, key=times.__getitem__):
        if all(counts[task] == 1 for task in each) and (left_us := left_us - times[each]) >= 0:
            found.add(each)
    return found


def mark(gemm: Node) -> None:
    gemm.meta[_MARK] = True


def lower_effort() -> contextlib.AbstractContextManager[None]:
    """An effort that the user has set still holds."""
    return settings.usual_effort(_LOWER.get(settings.effort(), settings.effort()))


def effort_for(gemms: Iterable[Node]) -> contextlib.AbstractContextManager[None]:
    return lower_effort() if all(x.meta.get(_MARK) for x in gemms) else contextlib.nullcontext()
