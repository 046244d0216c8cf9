"""What a cache folder holds. Others may add and remove entries while it is being read."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from cutlass_templates.build.binaries import BINARY_FILES, SOURCE_FILES

_KEY = "[0-9a-f]{64}"
_NAMES = "|".join(map(re.escape, ("entry.json", *BINARY_FILES, *SOURCE_FILES)))
_BINARY = f"binaries/{_KEY}/{_KEY}/(?:{_NAMES})"
_RECORD = rf"winners/(?:{_KEY}/(?:(?:race-)?{_KEY}|candidates)|buckets/{_KEY})\.json"
#: Every path that a cache may hold, from its root.
FILE = re.compile(f"{_BINARY}|{_RECORD}")


def parse_record(data: bytes) -> dict[str, Any] | None:
    """A JSON object with a format, be it a later one. None for anything else."""
    try:
        record = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and type(record.get("format")) is int else None


@dataclass(frozen=True)
class Entry:
    """A folder that stands or falls as one: a binary, or the records of a problem."""

    root: Path
    folder: Path

    @cached_property
    def paths(self) -> list[str]:
        """Its files, from the root of the cache."""
        try:
            found = [x.relative_to(self.root).as_posix() for x in sorted(self.folder.iterdir())]
        except OSError:
            return []
        return list(filter(FILE.fullmatch, found))

    def contents(self) -> dict[str, bytes]:
        result = {}
        for path in self.paths:
            with contextlib.suppress(OSError):
                result[path] = (self.root / path).read_bytes()
        return result

    @cached_property
    def records(self) -> dict[str, dict[str, Any] | None]:
        """By the name of the file. None for a damaged one."""
        result = {}
        for path in (self.root / each for each in self.paths if each.endswith(".json")):
            with contextlib.suppress(OSError):
                result[path.name] = parse_record(path.read_bytes())
        return result

    @cached_property
    def _stats(self) -> list[Any]:
        result = []
        for path in self.paths:
            with contextlib.suppress(OSError):
                result.append((self.root / path).stat())
        return result

    @property
    def size_bytes(self) -> int:
        return sum(each.st_size for each in self._stats)

    @property
    def last_used(self) -> float:
        return max((float(each.st_mtime) for each in self._stats), default=0.0)


def is_whole(contents: Mapping[str, bytes]) -> bool:
    """Whether these files, by their paths, are one binary and the record of its hash."""
    by_name = {path.rpartition("/")[2]: data for path, data in contents.items()}
    record = parse_record(by_name.get("entry.json", b"")) or {}
    hashes = [hashlib.sha256(by_name[x]).hexdigest() for x in BINARY_FILES if x in by_name]
    return hashes == [record.get("sha256")]


class BinaryEntry(Entry):
    @property
    def name(self) -> str:
        return str((self.records.get("entry.json") or {}).get("name", ""))

    def whole_contents(self) -> dict[str, bytes] | None:
        contents = self.contents()
        return contents if is_whole(contents) else None


class ProblemEntry(Entry):
    @property
    def tunings(self) -> list[dict[str, Any]]:
        found = (each or {} for each in self.records.values())
        return [each for each in found if isinstance(each.get("winner"), dict)]

    @property
    def needed_kernels(self) -> set[str]:
        """The names of its winners or, while it has none, of its candidates."""
        if self.tunings:
            return {str(each["winner"].get("name")) for each in self.tunings}
        names = (self.records.get("candidates.json") or {}).get("names")
        return set(map(str, names)) if isinstance(names, list) else set()


def _folders(parent: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        yield from (x for x in sorted(parent.iterdir()) if re.fullmatch(_KEY, x.name))


def binaries(root: Path) -> list[BinaryEntry]:
    return [BinaryEntry(root, x) for home in _folders(root / "binaries") for x in _folders(home)]


def problems(root: Path) -> list[ProblemEntry]:
    return [ProblemEntry(root, folder) for folder in _folders(root / "winners")]


def buckets(root: Path) -> Entry:
    return Entry(root, root / "winners" / "buckets")
