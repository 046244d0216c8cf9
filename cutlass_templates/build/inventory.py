"""What a cache folder holds. Others may add and remove entries while it is being read."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from cutlass_templates.build import files, records
from cutlass_templates.build.binaries import BINARY_FILES, SOURCE_FILES
from cutlass_templates.errors import InvalidInputError

_KEY = "[0-9a-f]{64}"
_NAMES = "|".join(map(re.escape, ("entry.json", *BINARY_FILES, *SOURCE_FILES)))
_BINARY = f"binaries/{_KEY}/{_KEY}/(?:{_NAMES})"
_RECORD = rf"winners/(?:{_KEY}/(?:(?:race-)?{_KEY}|candidates)|buckets/{_KEY})\.json"
#: Every path that a cache may hold, from its root.
FILE = re.compile(f"{_BINARY}|{_RECORD}")
_KERNEL_NAME = re.compile(rb"cutlass_[0-9a-f]{8}")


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
    def _texts(self) -> dict[Path, bytes]:
        result = {}
        for path in (self.root / each for each in self.paths if each.endswith(".json")):
            with contextlib.suppress(OSError):
                result[path] = path.read_bytes()
        return result

    @cached_property
    def records(self) -> dict[str, dict[str, Any] | None]:
        """By the name of the file. None for a damaged one, and those of a later format left out."""
        known = ((k, v) for k, v in self._texts.items() if not records.is_newer(v))
        return {path.name: records.parse(path, data) for path, data in known}

    @property
    def is_newer(self) -> bool:
        """Whether a later release has written any of it."""
        return len(self.records) < len(self._texts)

    @property
    def mentioned_kernels(self) -> set[str]:
        """All that can be said of what a record of a later format needs."""
        return {x.decode() for data in self._texts.values() for x in _KERNEL_NAME.findall(data)}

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
    record = records.parse("entry.json", by_name.get("entry.json", b"")) or {}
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
        found = (each for name, each in self.records.items() if re.match(_KEY, name))
        return [each for each in found if each and "winner" in each]

    @property
    def needed_kernels(self) -> set[str]:
        """The names of its winners or, while it has none, of its candidates."""
        if self.tunings:
            return {each["winner"]["name"] for each in self.tunings}
        return set((self.records.get("candidates.json") or {}).get("names", ()))


def warn_of_newer(entries: Iterable[Entry]) -> None:
    for entry in entries:
        if entry.is_newer:
            files.warn_newer(entry.folder)


def require_readable(root: Path) -> None:
    """The readers here pass over what they cannot open, so they would find such a cache empty."""
    for folder in (root, root / "binaries", root / "winners"):
        try:
            with contextlib.suppress(FileNotFoundError):
                os.scandir(folder).close()
        except OSError as error:
            raise InvalidInputError(
                f"cannot read the cache in {folder}: {error.strerror}"
            ) from error


def _folders(parent: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        yield from (x for x in sorted(parent.iterdir()) if re.fullmatch(_KEY, x.name))


def binaries(root: Path) -> list[BinaryEntry]:
    return [BinaryEntry(root, x) for home in _folders(root / "binaries") for x in _folders(home)]


def problems(root: Path) -> list[ProblemEntry]:
    return [ProblemEntry(root, folder) for folder in _folders(root / "winners")]


def buckets(root: Path) -> Entry:
    return Entry(root, root / "winners" / "buckets")
