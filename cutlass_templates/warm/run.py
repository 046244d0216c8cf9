"""Warms the cache for the rows of a workload, and carries on past those that fail.

Each binary and winner is stored as soon as it exists, so a run that is cut short loses nothing.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from cutlass_templates import settings
from cutlass_templates.build.binaries import Binary
from cutlass_templates.build.files import digest
from cutlass_templates.codegen.families.user_template import TaggedConfig
from cutlass_templates.errors import CutlassTemplatesError
from cutlass_templates.tune import winners
from cutlass_templates.tune.result import progress
from cutlass_templates.warm import plan
from cutlass_templates.warm.workers import Workers
from cutlass_templates.workload.row import Row

#: How far planning runs ahead of the oldest unfinished row: enough to keep a cluster building.
ROWS_AHEAD = 256


@dataclass
class Summary:
    """It is filled in as the work goes, so it is true after an interruption too."""

    compiled: int = 0
    cached: int = 0
    tuned: int = 0
    #: The path of each binary, by the kernel's name.
    kernels: dict[str, Path | None] = field(default_factory=dict)
    failures: dict[Row, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Build:
    name: str
    future: Future[Binary]
    is_users: bool


class _Builds:
    """Starts each kernel once. Problems that differ only in size share those of our families."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._by_form: dict[str, dict[Any, _Build]] = {}
        self.by_key: dict[str, _Build] = {}

    def start(self, tuning: plan.Tuning) -> list[_Build]:
        template = tuning.template
        form = template.problem.with_free_sizes().to_json()
        siblings = (template._siblings.axis, template._siblings.count)
        known = self._by_form.setdefault(digest(form, siblings), {})
        for config in (configs := tuning.configs):
            is_users = isinstance(config, TaggedConfig)  # its source may hold the sizes
            if is_users or config not in known:
                job = template.generate(config).request._job
                if job.key not in self.by_key:
                    self.by_key[job.key] = _Build(job.name, self._workers.build(job), is_users)
                known[config] = self.by_key[job.key]
        return [known[config] for config in configs]


@contextlib.contextmanager
def _noting_failure(row: Row, summary: Summary) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # such as a GPU out of memory, which the next row may not be
        is_ours = isinstance(error, CutlassTemplatesError)
        summary.failures[row] = str(error) if is_ours else repr(error)


def warm(rows: Iterable[Row], workers: Workers, top: int | None, summary: Summary) -> None:
    builds = _Builds(workers)
    distinct = list(dict.fromkeys(rows))
    threads = ThreadPoolExecutor(max(1, workers.tuners))

    def begin(row: Row) -> Callable[[], int]:
        """Starts a row's builds. The result waits for the rest, and counts the problems tuned."""
        finish = partial(_finish, row, _start(row, workers, top, builds), workers, top)
        # A lone tuner stays on this thread, where Ctrl-C can reach it.
        return threads.submit(finish).result if workers.tuners > 1 else finish

    under_way: deque[tuple[Row, Callable[[], int]]] = deque()
    title = "building and tuning" if workers.tuners else "building"
    try:
        with progress(title, len(distinct)) as advance:

            def finish_all_but(count: int) -> None:
                while len(under_way) > count:
                    row, finish = under_way.popleft()
                    with _noting_failure(row, summary):
                        summary.tuned += finish()
                    advance()

            for row in distinct:
                with _noting_failure(row, summary):
                    under_way.append((row, begin(row)))
                if row in summary.failures:
                    advance()
                finish_all_but(ROWS_AHEAD)
            finish_all_but(0)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for build in builds.by_key.values():
            if not build.future.cancel() and build.future.done() and not build.future.exception():
                binary = build.future.result()
                summary.kernels[build.name] = binary.path
                summary.compiled += binary.is_new
                summary.cached += not binary.is_new


def _start(row: Row, workers: Workers, top: int | None, builds: _Builds) -> list[_Build]:
    result = []
    for tuning in plan.tunings(row, workers.device, top):
        result += (started := builds.start(tuning))
        if not workers.tuners:
            winners.note_candidates(tuning.template, [each.name for each in started])
    return result


def _finish(row: Row, needs: list[_Build], workers: Workers, top: int | None) -> int:
    for build in needs:
        if build.is_users and workers.tuners and build.future.exception():
            continue  # the tuner rejects it, with a warning
        if build.future.result().path is None:
            raise CutlassTemplatesError(f"the cache in {settings.cache_dir()} cannot be written")
    return workers.tune(row, top) if workers.tuners else 0
