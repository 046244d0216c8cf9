"""What both disk stores stand on: keys, locks, and records that are written whole or not at all."""

import contextlib
import hashlib
import json
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from cutlass_templates import log, settings


def digest(*parts: object) -> str:
    """The sha256 of JSON values: the same in every process, folder and release."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def warn_unwritable(error: OSError) -> None:
    log.warn_once(
        f"cannot write to the cache in {settings.cache_dir()} ({error.strerror}), so new work "
        f"lasts only as long as this process. Set {settings.PREFIX}CACHE_DIR to another folder."
    )


def warn_damaged(path: Path) -> None:
    log.warn_once(f"ignoring the damaged cache entry {path}")


@contextlib.contextmanager
def locked(key: str) -> Iterator[None]:
    """Excludes other threads and processes. The system frees the lock of a holder that dies."""
    with contextlib.ExitStack() as stack:
        try:
            folder = settings.cache_dir() / "locks"
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / f"{key}.lock"))
        except OSError as error:
            warn_unwritable(error)
        yield


def is_newer(path: Path, version: int) -> bool:
    """Whether a later release wrote this record. Such a record is never replaced."""
    try:
        return bool(json.loads(path.read_bytes())["format"] > version)
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return False


def read_record(path: Path, version: int) -> dict[str, Any] | None:
    """The JSON object at `path`, or None if it is missing, damaged or of a later format."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, RecursionError):
        record = None
    if isinstance(record, dict) and record.get("format") == version:
        return record
    if is_newer(path, version):
        log.warn_once(f"{path} is from a newer cutlass-templates, and is left as it is")
    else:
        warn_damaged(path)
    return None


def write_record(path: Path, version: int, record: dict[str, Any]) -> bool:
    """Returns whether the record is now on disk."""
    if is_newer(path, version):
        return False
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps({"format": version, **record}, indent=2) + "\n")
        draft.replace(path)
    except OSError as error:
        warn_unwritable(error)
        with contextlib.suppress(OSError):
            draft.unlink()
        return False
    return True
