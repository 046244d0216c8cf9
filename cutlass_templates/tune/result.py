"""What a tuning found, and how it is shown."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from cutlass_templates.bench.timer import Timing
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.spec.problem import GemmProblem


@dataclass(frozen=True)
class Candidate:
    """One kernel that was tried. It has a time, or a reason why it was rejected."""

    config: Any
    name: str = ""
    runtime_args: Mapping[str, Any] | None = None
    #: None if it was rejected, or if the effort is `none`.
    time_us: Timing | None = None
    rejection: str | None = None


@dataclass(frozen=True, repr=False)
class AutotuneResult:
    problem: GemmProblem
    winner: CUTLASSTemplateCaller
    #: The winner first, then the other finalists, the rest by time, and the rejected.
    candidates: tuple[Candidate, ...]
    #: Whether it was read from the cache.
    cached: bool

    @property
    def time_us(self) -> Timing | None:
        return self.candidates[0].time_us

    def __str__(self) -> str:
        rows = [("kernel", "us", "spread", "config")]
        for each in self.candidates:
            knobs = "".join(f", {k}={v}" for k, v in (each.runtime_args or {}).items())
            if each.rejection is not None:
                reason = each.rejection.partition("\n")[0]
                rows.append((each.name, "", "", f"{each.config}: rejected: {reason}"))
            elif (time := each.time_us) is None:
                rows.append((each.name, "", "", f"{each.config}{knobs}"))
            else:
                rows.append(
                    (each.name, f"{time:.2f}", f"{time.spread_us:.2f}", f"{each.config}{knobs}")
                )
        lines = [f"  {name:<16} {us:>9} {spread:>7}  {rest}" for name, us, spread, rest in rows]
        return "\n".join([f"{self.problem}{' (cached)' if self.cached else ''}", *lines])

    def __repr__(self) -> str:
        return f"AutotuneResult({self.problem}, winner={self.winner!r})"


#: Held while a bar is shown, since a terminal has room for one.
_showing = threading.Lock()


@contextlib.contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[], None]]:
    """A bar on a terminal, and nothing elsewhere. Yields the function that advances it."""
    console = Console(stderr=True)
    if not console.is_terminal or not _showing.acquire(blocking=False):
        yield lambda: None
        return
    text = TextColumn("{task.description}", markup=False)
    columns = (text, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    try:
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(title if len(title) <= 60 else title[:57] + "...", total=total)
            yield lambda: bar.advance(task)
    finally:
        _showing.release()
