"""Listing, verifying and pruning the cache, while others use it."""

import contextlib
import os
import shutil
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cutlass_templates import settings
from cutlass_templates.build import files, inventory
from cutlass_templates.build.inventory import BinaryEntry, Entry
from cutlass_templates.errors import CutlassTemplatesError
from cutlass_templates.spec.problem import GemmProblem

#: A draft this old belongs to a process that died.
_STALE_DRAFT_S = 3600


def _line(record: dict[str, Any], state: str) -> str:
    return f"{GemmProblem(**record['problem'])}\n    {record['gpu']}: {state}"


def _lines(entry: inventory.ProblemEntry) -> Iterator[str]:
    for record in entry.tunings:
        samples = record["winner"]["samples_us"]
        speed = f"{statistics.median(samples):.1f} us" if samples else "not timed"
        yield _line(record, f"{record['winner']['name']}, {speed}")
    if not entry.tunings and (built := entry.records.get("candidates.json")):
        yield _line(built, f"not tuned, {len(built['names'])} candidates")


def listing(root: Path) -> list[str]:
    inventory.require_readable(root)
    lines: list[str] = []
    problems, built = inventory.problems(root), inventory.binaries(root)
    inventory.warn_of_newer([*problems, *built, inventory.buckets(root)])
    for entry in problems:
        try:
            lines += _lines(entry)
        except (TypeError, ValueError):
            lines.append(f"{entry.folder}\n    this release cannot read it")
    megabytes = sum(each.size_bytes for each in (*problems, *built)) / 1e6
    tuned = sum(bool(each.tunings) for each in problems)
    total = f"{len(problems)} problems ({tuned} tuned), {len(built)} binaries, {megabytes:.1f} MB"
    return [*sorted(lines), f"{root}: {total}"]


def _unreadable(root: Path) -> Iterator[str]:
    for store in ("binaries", "winners"):
        for parent, folders, names in os.walk(root / store):
            for path in (os.path.join(parent, name) for name in (*folders, *names)):
                try:
                    with contextlib.suppress(FileNotFoundError):  # it has just been pruned
                        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
                except OSError as error:
                    yield f"cannot read {path}: {error.strerror}"


def faults() -> Iterator[str]:
    roots = settings.cache_dirs()
    for root in roots:
        inventory.require_readable(root)
        yield from _unreadable(root)
    # Above base caches, the writable one is made only when there is something to write.
    yield from (f"there is no cache in {x}" for x in roots[1:] or roots if not x.exists())
    # A winner is written after its binary, so one that is read first finds its binary there.
    problems = [x for root in roots for x in inventory.problems(root) if x.records or x.is_newer]
    built = [each for root in roots for each in inventory.binaries(root)]
    buckets = [*map(inventory.buckets, roots)]
    inventory.warn_of_newer([*problems, *built, *buckets])
    names = set()
    for entry in built:
        if entry.is_newer or entry.whole_contents():
            names |= entry.mentioned_kernels
        elif entry.folder.exists() and not BinaryEntry(entry.root, entry.folder).whole_contents():
            yield f"{entry.folder} is damaged"
    for each in (*problems, *buckets):
        yield from (f"{each.folder / k} is damaged" for k, v in each.records.items() if not v)
    for problem in problems:
        if problem.tunings and problem.folder.exists():
            missing = sorted(problem.needed_kernels - names)
            yield from (f"{problem.folder} lacks the binary of its winner {x}" for x in missing)


@dataclass
class Pruned:
    binaries: int = 0
    problems: int = 0
    size_bytes: int = 0


def _remove(entry: Entry, pruned: Pruned) -> None:
    """It leaves in one rename, under the lock of whoever would write it."""
    is_binary = isinstance(entry, BinaryEntry)
    size_bytes = entry.size_bytes
    trash = files.draft_in(entry.root)
    with files.locked(entry.folder.parent.name if is_binary else entry.folder.name):
        if Entry(entry.root, entry.folder).is_newer:  # as it is now, and not as it was listed
            return
        try:
            entry.folder.rename(trash)
        except FileNotFoundError:
            return
        except OSError as error:
            raise CutlassTemplatesError(
                f"cannot remove {entry.folder}: {error.strerror}"
            ) from error
        if is_binary:
            with contextlib.suppress(OSError):
                entry.folder.parent.rmdir()
    shutil.rmtree(trash, ignore_errors=True)
    pruned.binaries += is_binary
    pruned.problems += not is_binary
    pruned.size_bytes += size_bytes


def _remove_drafts(root: Path) -> None:
    for pattern in (".*.tmp", "winners/*/.*.tmp", "binaries/*/.*.tmp", "binaries/*/.draft"):
        for path in root.glob(pattern):
            with contextlib.suppress(OSError):
                if path.stat().st_mtime < time.time() - _STALE_DRAFT_S:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()


def _remove_idle_buckets(root: Path) -> None:
    """A bucket's record points to a problem, so all are useless once no problem is left."""
    buckets = inventory.buckets(root)
    if not buckets.is_newer and not any(map(inventory.problems, settings.cache_dirs())):
        for path in buckets.paths:
            with contextlib.suppress(OSError):
                (root / path).unlink()


def prune(max_age_s: float | None, max_bytes: float | None) -> Pruned:
    """Prunes the writable cache. A binary stays for as long as a problem needs it.

    To reach a size, the binaries that nothing needs go first, and then the problems that were
    used longest ago, each with its own. What a later release wrote stays, with its binaries.
    """
    root, pruned = settings.cache_dir(), Pruned()
    inventory.require_readable(root)
    _remove_drafts(root)
    problems = sorted(inventory.problems(root), key=lambda each: each.last_used)
    built = sorted(inventory.binaries(root), key=lambda each: each.last_used)
    total_bytes = sum(each.size_bytes for each in (*problems, *built))
    inventory.warn_of_newer([*problems, *built, inventory.buckets(root)])
    spared = set().union(*(each.mentioned_kernels for each in problems if each.is_newer))
    built = [each for each in built if each.name not in spared]
    oldest = 0 if max_age_s is None else time.time() - max_age_s

    def remove_if_due(entry: Entry) -> bool:
        is_over = max_bytes is not None and total_bytes - pruned.size_bytes > max_bytes
        if is_due := is_over or entry.last_used < oldest:
            _remove(entry, pruned)
        return is_due

    last_needed_by = {name: each for each in problems for name in each.needed_kernels}
    waiting: dict[Entry | None, list[Entry]] = {}
    for binary in built:
        waiting.setdefault(last_needed_by.get(binary.name), []).append(binary)
    for spare in waiting.get(None, ()):
        remove_if_due(spare)
    for problem in problems:
        if remove_if_due(problem):
            for freed in waiting.get(problem, ()):
                remove_if_due(freed)
    _remove_idle_buckets(root)
    files.remove_free_locks()
    return pruned
