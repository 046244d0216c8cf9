"""Bundles: a part of a cache as one zip file, with a manifest of every file's sha256."""

import hashlib
import lzma
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from cutlass_templates import log, settings
from cutlass_templates.build import binaries, files, inventory, records
from cutlass_templates.build.inventory import BinaryEntry, Entry
from cutlass_templates.errors import CutlassTemplatesError, InvalidInputError

MANIFEST = "manifest.json"
MAX_FILE_BYTES = 256 * 2**20
MAX_BYTES = 16 * 2**30
_FROM_LATER = "it is from a later cutlass-templates; upgrade that"
#: What zipfile raises for a damaged archive.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError)


def _kind(path: str) -> str | None:
    """What a file counts as in a summary."""
    if path.rpartition("/")[2] in binaries.BINARY_FILES:
        return "binaries"
    return "records" if path.startswith("winners/") else None


def _sound_files(entries: Iterable[Entry]) -> Iterator[tuple[str, bytes]]:
    for entry in entries:
        if isinstance(entry, BinaryEntry):
            contents = entry.whole_contents() or {}
        else:
            contents = {k: v for k, v in entry.contents().items() if records.parse(k, v)}
        if len(contents) < len(entry.paths) and entry.folder.exists() and not entry.is_newer:
            files.warn_damaged(entry.folder)
        yield from contents.items()


def pack(entries: Iterable[Entry], target: IO[bytes]) -> Counter[str]:
    hashes: dict[str, str] = {}
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
        for path, data in _sound_files(entries):
            if path not in hashes:  # the writable cache comes first, and hides those beneath it
                hashes[path] = hashlib.sha256(data).hexdigest()
                archive.writestr(path, data)
        archive.writestr(MANIFEST, records.to_bytes({"sha256": hashes}))
    return Counter(filter(None, map(_kind, hashes)))


def worth_shipping() -> list[Entry]:
    """Every record, and the binaries that they need. With no record, every binary."""
    for root in (roots := settings.cache_dirs()):
        inventory.require_readable(root)
    problems = [each for root in roots for each in inventory.problems(root)]
    tuned = {each.folder.name for each in problems if each.tunings}
    current = [each for each in problems if each.tunings or each.folder.name not in tuned]
    needed = set().union(*(each.needed_kernels for each in current))
    built = [each for root in roots for each in inventory.binaries(root)]
    buckets = [*map(inventory.buckets, roots)]
    inventory.warn_of_newer([*problems, *built, *buckets])
    if missing := needed - {each.name for each in built}:
        log.warn_once(
            f"{len(missing)} binaries are not in the cache; run `warm` again to build them"
        )
    shipped = [each for each in built if each.name in needed or not problems]
    return [*problems, *buckets, *shipped]


def export(path: Path) -> Counter[str]:
    entries = worth_shipping()
    if not any(each.paths for each in entries):
        raise InvalidInputError(f"the cache in {settings.cache_dir()} is empty")
    try:
        _require_replaceable(path)
        with files.replacing(path) as file:
            return pack(entries, file)
    except OSError as error:
        raise InvalidInputError(f"cannot write {path}: {error.strerror}") from error


def _require_replaceable(path: Path) -> None:
    """An empty file is, since a caller may have made one to reserve the name."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = archive.read(MANIFEST)
    except (OSError, KeyError, *_ZIP_ERRORS):
        manifest = b""
    if not records.parse(MANIFEST, manifest):
        what = "from a later cutlass-templates" if records.is_newer(manifest) else "no bundle"
        raise InvalidInputError(f"{path} exists and is {what}, so it is not replaced")


def _verified_paths(archive: zipfile.ZipFile) -> list[str]:
    sizes = [each.file_size for each in archive.infolist()]
    if max(sizes, default=0) > MAX_FILE_BYTES or sum(sizes) > MAX_BYTES:
        raise InvalidInputError("it unpacks to more than a cache can hold")
    names = archive.namelist()
    data = archive.read(MANIFEST) if MANIFEST in names else b""
    if not (manifest := records.parse(MANIFEST, data)):
        raise InvalidInputError(_FROM_LATER if records.is_newer(data) else "it has no manifest")
    hashes = manifest["sha256"]
    paths = [name for name in names if name != MANIFEST]
    if strange := [x for x in (*paths, *hashes) if not inventory.FILE.fullmatch(x)]:
        raise InvalidInputError(f"{strange[0][:200]!r} is no path of a cache")
    if sorted(paths) != sorted(hashes):
        raise InvalidInputError("its files are not those of its manifest")
    for path in paths:
        data = archive.read(path)
        if hashlib.sha256(data).hexdigest() != hashes[path]:
            raise InvalidInputError(f"{path} has the wrong hash")
        if path.endswith(".json") and not records.parse(path, data):
            raise InvalidInputError(
                _FROM_LATER if records.is_newer(data) else f"{path} is no record"
            )
    for folder in {path.rpartition("/")[0] for path in paths if path.startswith("binaries/")}:
        own = (f"{folder}/{name}" for name in ("entry.json", *binaries.BINARY_FILES))
        if not inventory.is_whole({x: archive.read(x) for x in own if x in hashes}):
            raise InvalidInputError(f"{folder} is no whole binary")
    return paths


def _merge(archive: zipfile.ZipFile, paths: list[str]) -> Counter[str]:
    """What the cache has already stays, unless it is damaged. Binaries go in before winners."""
    root, counts = settings.cache_dir(), Counter[str]()
    folders: dict[str, list[str]] = {}
    for path in sorted(paths):
        folders.setdefault(path.rpartition("/")[0], []).append(path)
    for name, members in folders.items():
        folder = root / name
        with files.locked(name.split("/")[1]):
            if name.startswith("binaries/"):
                is_newer = files.is_newer(folder / "entry.json")
                if is_new := not is_newer and not BinaryEntry(root, folder).whole_contents():
                    contents = {x.rpartition("/")[2]: archive.read(x) for x in members}
                    files.write_folder(folder, contents)
                counts["binaries" if is_new else "kept"] += 1
                continue
            for path in members:
                target = root / path
                if is_new := not files.is_newer(target) and not files.read_record(target):
                    files.write_file(target, archive.read(path))
                counts["records" if is_new else "kept"] += 1
    return counts


def unpack(source: Path | IO[bytes]) -> Counter[str]:
    """Merges a bundle into the cache. Nothing is written unless all of it is sound."""
    label = source if isinstance(source, Path) else "the bundle"
    paths = None
    try:
        with zipfile.ZipFile(source) as archive:
            paths = _verified_paths(archive)
            return _merge(archive, paths)
    except InvalidInputError as error:
        raise InvalidInputError(f"{label} is refused: {error}") from None
    except OSError as error:
        doing = f"read {label}" if paths is None else f"write to {settings.cache_dir()}"
        raise CutlassTemplatesError(f"cannot {doing}: {error.strerror or error}") from error
    except _ZIP_ERRORS as error:
        raise InvalidInputError(f"{label} is damaged, or is no bundle: {error}") from error
