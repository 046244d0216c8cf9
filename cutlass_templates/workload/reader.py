"""Reads a workload file, be it CSV in any dialect or JSON Lines."""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import eq
from pathlib import Path
from typing import Any

import charset_normalizer

from cutlass_templates.errors import InvalidInputError
from cutlass_templates.workload import cells
from cutlass_templates.workload.row import COLUMNS, FORMAT_COLUMN, REQUIRED, Row, from_fields

MAX_BYTES = 64 * 2**20
MAX_ROWS = 100_000
#: The header must be among this many first lines.
MAX_TITLE_LINES = 50
#: The csv module makes a list of a row's cells, which takes many times the row's size.
MAX_ROW_CHARS = 2**20
#: Sizes and epilogues read the same in any of these. Another code page only garbles names.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_DELIMITERS = ",;\t|"
_MAX_RECORD = 2**15
_COMMENT = re.compile(r"^(#|//).*", re.MULTILINE)
_TOTALS = ("total", "totals", "grand total", "sum")
_RECORD_START = re.compile(r"[^\s,\[\]]")

#: A line's number, and its fields or what is wrong with it.
_Record = tuple[int, Mapping[str, Any] | str]


@dataclass(frozen=True)
class Workload:
    #: Each with the line that it starts on.
    rows: list[tuple[int, Row]]
    #: The lines that could not be read, each with its cause.
    errors: list[tuple[int, str]]


def read_workload(path: Path) -> Workload:
    """Raises InvalidInputError for a fault in the file as a whole."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from error
    try:
        return parse_workload(data)
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from None


def parse_workload(data: bytes) -> Workload:
    if len(data) > MAX_BYTES:
        raise InvalidInputError(f"it is larger than {MAX_BYTES // 2**20} MiB")
    text = _decode(data)
    is_json = re.match(r"\s*(\{|\[\s*\{)", _COMMENT.sub("", text[:_MAX_RECORD]))
    found = _json_records(text) if is_json else _csv_records(text)
    workload = Workload([], [])
    for count, (line, fields) in enumerate(found, 1):  # one at a time, as fields may be large
        if count > MAX_ROWS:
            raise InvalidInputError(f"it has more than {MAX_ROWS} rows")
        try:
            if isinstance(fields, str):
                raise InvalidInputError(fields)
            workload.rows.append((line, from_fields(fields)))
        except InvalidInputError as error:
            workload.errors.append((line, str(error)))
        except RecursionError:
            workload.errors.append((line, "it nests too deep"))
    return workload


def _decode(data: bytes) -> str:
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise InvalidInputError("it is a spreadsheet or an archive; save it as CSV")
    # A table is no prose to judge an encoding by. With no sample, the first that fits is taken.
    found = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    text = str(found.best())
    if not found or "\0" in text:
        raise InvalidInputError("it is not text; save it as CSV in UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def _column(name: str) -> str:
    return re.sub(r"[ -]+", "_", cells.text(name).lower().lstrip("# "))


def _repeated(columns: Sequence[str]) -> str | None:
    known = [each for each in columns if each in (*COLUMNS, FORMAT_COLUMN)]
    twice = next((each for each in known if known.count(each) > 1), None)
    return twice and f"`{twice}` is there twice"


def _fields(value: Any) -> Mapping[str, Any] | str:
    if not isinstance(value, tuple):
        return "it is not a JSON object"
    columns = [_column(name) for name, _ in value]
    values = (dict(each) if isinstance(each, tuple) else each for _, each in value)
    return _repeated(columns) or dict(zip(columns, values, strict=True))


def _json_records(text: str) -> Iterator[_Record]:
    """Objects one after another, on any number of lines each, or in one array."""
    decoder = json.JSONDecoder(object_pairs_hook=tuple, parse_int=str, parse_float=str)
    at, line = 0, 1
    while start := _RECORD_START.search(text, at):
        line += text.count("\n", at, start.start())
        at = start.start()
        if comment := _COMMENT.match(text, at):
            length = len(comment[0])
        else:
            piece = text[at : at + _MAX_RECORD]  # an error costs time in proportion to its text
            try:
                value, length = decoder.raw_decode(piece)
                yield line, _fields(value)
            except (ValueError, RecursionError) as error:
                length = len(re.split(r"\n\s*\{", piece, maxsplit=1)[0])
                yield line, f"it is not JSON: {getattr(error, 'msg', 'it nests too deep')}"
        line += text.count("\n", at, at + length)
        at += length


def _lines(text: str) -> Iterator[str]:
    return (found[0] for found in re.finditer(r".+\n?|\n", text))


def _find_header(text: str) -> tuple[int, str, list[str]]:
    for index, line in enumerate(itertools.islice(_lines(text), MAX_TITLE_LINES)):
        for delimiter in _DELIMITERS:
            names = next(
                csv.reader([line[:_MAX_RECORD]], delimiter=delimiter, skipinitialspace=True)
            )
            if set(REQUIRED) <= set(columns := [_column(name) for name in names]):
                if repeated := _repeated(columns):
                    raise InvalidInputError(f"line {index + 1}: {repeated}")
                return index + 1, delimiter, columns
    raise InvalidInputError(
        f"none of its first {MAX_TITLE_LINES} lines is a header with the columns m, n and k, "
        "parted by commas, semicolons or tabs"
    )


def _csv_rows(text: str, skipped: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row, with the line that it starts on."""
    line, row_chars = skipped + 1, 0

    def lines() -> Iterator[str]:
        nonlocal row_chars
        for each in itertools.islice(_lines(text), skipped, None):
            if len(each) > MAX_ROW_CHARS:
                each = each.rstrip(delimiter + "\n") + "\n"  # empty cells at the end say nothing
            if (row_chars := row_chars + len(each)) > MAX_ROW_CHARS:
                raise InvalidInputError(
                    f"line {line}: the row is longer than {MAX_ROW_CHARS} characters"
                )
            yield each

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True)
    try:
        for values in reader:
            yield line, values
            line, row_chars = skipped + reader.line_num + 1, 0
    except csv.Error as error:
        raise InvalidInputError(f"line {line}: {error}; is a quote left open?") from None


def _csv_records(text: str) -> Iterator[_Record]:
    skipped, delimiter, columns = _find_header(text)
    width = max(i for i, column in enumerate(columns) if column) + 1
    for line, values in _csv_rows(text, skipped, delimiter):
        if not any(map(cells.text, filter(None, values))) or values[0].lstrip().startswith("#"):
            continue
        if len(values) >= width and all(map(eq, map(_column, values), columns[:width])):
            continue  # two files were joined
        if cells.text(values[0]).lower() in _TOTALS:
            continue  # a spreadsheet's sums would pass for sizes
        if any(map(cells.text, filter(None, values[len(columns) :]))):
            yield (
                line,
                f"it has more cells than the header; put quotes round one with {delimiter!r}",
            )
        elif any(each.count(delimiter) >= width - 1 for x in values for each in x.split("\n")[1:]):
            yield line, "a quote is left open, and takes in the rows below it"
        else:
            yield line, dict(zip(columns, values, strict=False))
