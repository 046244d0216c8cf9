"""`ct.record`: writes each problem that the process meets to a workload file."""

import contextlib
import csv
import fcntl
import io
import json
import os
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from cutlass_templates import compat, settings
from cutlass_templates.errors import InvalidInputError
from cutlass_templates.workload.row import COLUMNS, FORMAT, FORMAT_COLUMN, REQUIRED, Row

_COLUMNS = [*COLUMNS, FORMAT_COLUMN]
#: Those of a CSV file that was begun in format 1 or 2.
_OLD_COLUMNS = [name for name in _COLUMNS if name != "subgraph"]
#: Called when a recording starts or ends, to forget what would let a problem pass unseen.
on_switch: list[Callable[[], object]] = []
#: Not for one thread, since a backward graph is compiled on another.
_paths: list[Path] = []


def targets() -> list[Path]:
    return [*_paths, *filter(None, [settings.record()])]


def _csv_line(values: object) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(values)  # type: ignore[arg-type]
    return text.getvalue()


def _first_row(lines: list[str], is_csv: bool) -> dict[str, Any]:
    try:
        found = next(csv.DictReader(lines), {}) if is_csv else json.loads(lines[0])
    except (ValueError, RecursionError, csv.Error):
        return {}
    return found if isinstance(found, dict) else {}


def _require_recording(path: Path, lines: list[str], headers: Collection[str]) -> None:
    """Whatever else the file is, it must not be added to."""
    row = _first_row(lines, bool(headers))
    if (version := str(row.get(FORMAT_COLUMN))).isdecimal() and float(version) > FORMAT:
        raise InvalidInputError(f"{path} is from a later cutlass-templates; record to a new file")
    if not (lines[0] in headers if headers else row.keys() >= set(REQUIRED)):
        raise InvalidInputError(f"{path} holds something else; record to a new file")


def _append(path: Path, row: Row | None) -> None:
    """Processes may share the file. It keeps all that it holds, and gets no row twice."""
    fields = {**(row.to_fields() if row else {}), FORMAT_COLUMN: FORMAT}
    is_csv = path.suffix.lower() == ".csv"
    header, old_header = map(_csv_line, (_COLUMNS, _OLD_COLUMNS))
    try:
        with path.open("a+", encoding="utf-8", errors="replace") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            text = file.read()
            lines = text.splitlines()
            if lines:
                _require_recording(path, lines, (header, old_header) if is_csv else ())
            if is_csv:
                columns = _OLD_COLUMNS if lines[:1] == [old_header] else _COLUMNS
                line = _csv_line(map(fields.get, columns))
            else:
                line = json.dumps({name: x for name, x in fields.items() if x is not None})
            added = [header] * (is_csv and not lines) + [line] * bool(row and line not in lines)
            is_open = bool(added and text and not text.endswith("\n"))
            file.write("\n" * is_open + "".join(f"{each}\n" for each in added))
    except OSError as error:
        raise InvalidInputError(f"cannot record to {path}: {error.strerror}") from error


def note(row: Row) -> None:
    for path in targets():
        _append(path, row)


def _switched() -> None:
    for forget in on_switch:
        forget()
    if compat.is_dynamo_loaded():
        sys.modules["torch"].compiler.reset()


@contextlib.contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Adds each GEMM that torch.compile or `gemm` meets to a file for `cutlass-templates warm`.

    Nothing is tuned meanwhile: compiled models run on Inductor, and `gemm` on an untuned kernel.
    torch.compile's graphs are dropped at the start and at the end, so that each is seen, and none
    stays on the baseline.

    Args:
        path: CSV if it ends in .csv, and otherwise JSON Lines. It may be an earlier recording.
    """
    if not isinstance(path, str | os.PathLike):
        raise InvalidInputError(f"the path must be a string or a Path, not {path!r}")
    target = settings.expanded(path, "the path to record to")
    _append(target, None)
    _paths.append(target)
    try:
        _switched()
        yield
    finally:
        _paths.remove(target)
        _switched()
