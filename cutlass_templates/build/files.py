"""What both disk stores stand on: keys, locks, and records that are written whole or not at all."""

import contextlib
import errno
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from filelock import FileLock

from cutlass_templates import log, settings
from cutlass_templates.build import records

_WRITE_TRIES = 3
_NO_LOCKS = (errno.ENOLCK, errno.EOPNOTSUPP)
_LOCK_NAME = re.compile(r"([0-9a-f]{64}|buckets)(\.lock)?")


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


def warn_newer(path: Path) -> None:
    root = next(filter(path.is_relative_to, settings.cache_dirs()), path)
    log.warn_once(
        f"{root} has entries from a newer cutlass-templates, which are left as they are and not "
        f"used. Upgrade, or set {settings.PREFIX}CACHE_DIR to another folder."
    )


@contextlib.contextmanager
def _holding(path: Path, timeout_s: float) -> Iterator[None]:
    """The file goes before the lock is released, and filelock's waiters then open a new one."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path, timeout_s))
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            log.warn_once(
                f"the file system of {settings.cache_dir()} has no locks, so processes that share "
                "the cache may repeat one another's work"
            )
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                path.unlink()


@contextlib.contextmanager
def locked(key: str) -> Iterator[None]:
    """Excludes other threads and processes. The system frees the lock of a holder that dies.

    Where flock is not implemented, filelock takes any empty file for a lock that is held. So no
    file is left behind, and none is named `<key>.lock`, as are those of older caches.
    """
    with contextlib.ExitStack() as stack:
        try:
            folder = settings.cache_dir() / "locks"
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_holding(folder / key, timeout_s=-1))
        except OSError as error:
            warn_unwritable(error)
        yield


def remove_free_locks() -> None:
    """The files that nobody holds, such as those of a process that was killed."""
    for path in (settings.cache_dir() / "locks").glob("*"):
        if _LOCK_NAME.fullmatch(path.name):
            with contextlib.suppress(OSError), _holding(path, timeout_s=0):
                pass


def is_newer(path: Path) -> bool:
    """Whether a later release wrote this record. Such a record is never replaced or removed."""
    try:
        found = records.is_newer(path.read_bytes())
    except OSError:
        return False
    if found:
        warn_newer(path)
    return found


def read_record(path: Path) -> records.Record | None:
    """None if it is missing, damaged or of a later format."""
    try:
        record = records.parse(path, path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        log.warn_once(f"cannot read the cache entry {path}: {error.strerror}")
        return None
    if record is None and not is_newer(path):
        warn_damaged(path)
    return record


def draft_in(folder: Path) -> Path:
    """A name that no reader takes for an entry, and that `cache prune` clears once it is stale."""
    return folder / f".{uuid.uuid4().hex}.tmp"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole."""
    draft = draft_in(path.parent)
    try:
        with draft.open("wb") as file:
            yield file
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_file(path: Path, data: bytes) -> None:
    """`cache prune` may take the folder away at any moment, so there is more than one try."""
    for tries_left in reversed(range(_WRITE_TRIES)):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(data)
            return
        except FileNotFoundError:
            if not tries_left:
                raise


def write_folder(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Where there are no locks, another process may write it too. Either's is then kept."""
    draft = draft_in(folder.parent)
    try:
        draft.mkdir(parents=True)
        for name, data in contents.items():
            (draft / name).write_bytes(data)
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    except OSError as error:
        if error.errno != errno.ENOTEMPTY:
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_record(path: Path, record: records.Record) -> bool:
    """Returns whether the record is now on disk."""
    if is_newer(path):
        return False
    try:
        write_file(path, records.to_bytes(record))
    except OSError as error:
        warn_unwritable(error)
        return False
    return True


def mark_used(path: Path) -> None:
    """`cache prune` goes by this time. The caches beneath the writable one are never touched."""
    if path.is_relative_to(settings.cache_dir()):
        with contextlib.suppress(OSError):
            os.utime(path)
