"""What each JSON file of a cache must hold. The name of a file says which kind it is."""

import json
import math
from pathlib import PurePath
from typing import Any

from cutlass_templates.settings import EFFORTS

#: Of every record, and of a bundle's manifest.
FORMAT = 1

Record = dict[str, Any]


def _is_word(value: Any) -> bool:
    return isinstance(value, str) and value.isprintable()


def _is_time(value: Any) -> bool:
    return isinstance(value, float) and 0 < value < math.inf


def _is_size(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_sample(value: Any) -> bool:
    return isinstance(value, float) or (type(value) is int and abs(value) < 2**53)


def _is_states(value: Any) -> bool:
    return isinstance(value, dict) and _fits(
        [*value.values()], [{"signature": str, "configs": list}]
    )


_SUBJECT = {"problem": dict, "gpu": _is_word}
_CANDIDATE = {
    "config": object,
    "name": _is_word,
    "runtime_args": (dict, None),
    "samples_us": ([_is_sample], None),
    "rejection": (str, None),
}
_BINARY = {"name": _is_word, "sha256": str}
_MANIFEST = {"sha256": dict}
_CANDIDATES = {**_SUBJECT, "names": [_is_word]}
_BUCKET = {"tuned_at": {"batch": _is_size, "m": _is_size}}
_COMPARISON = {"kernel": _is_word, "ours_us": _is_time, "stock_us": _is_time}
_GEMM_WINNER = {**_SUBJECT, "winner": _CANDIDATE, "others": [_CANDIDATE]}
#: The first release wrote only the fields above. A winner may also have an `artifact`.
_SEARCH = {
    "effort": EFFORTS.__contains__,
    "order": _is_word,
    "families": [_is_word],
    "templates": _is_states,
}
_TAGGED = {**_CANDIDATE, "family": _is_word}
_SEARCHED_WINNER = {**_SUBJECT, "search": _SEARCH, "winner": _TAGGED, "others": [_TAGGED]}
_FUNCTION_WINNER = {"function": object, "best": object, "tried": list}
_BY_NAME: dict[str, Record] = {
    "entry.json": _BINARY,
    "manifest.json": _MANIFEST,
    "candidates.json": _CANDIDATES,
}


def _fits(value: Any, shape: Any) -> bool:
    """A shape is a dict of fields, [each item's], a tuple of choices, a type, a test or None."""
    if isinstance(shape, dict):
        return isinstance(value, dict) and all(
            name in value and _fits(value[name], each) for name, each in shape.items()
        )
    if isinstance(shape, list):
        return isinstance(value, list) and all(_fits(item, shape[0]) for item in value)
    if isinstance(shape, tuple):
        return any(_fits(value, each) for each in shape)
    if isinstance(shape, type):
        return isinstance(value, shape)
    return value is None if shape is None else bool(shape(value))


def _shape(path: PurePath, record: Record) -> Record:
    if path.name in _BY_NAME:
        return _BY_NAME[path.name]
    if path.parent.name == "buckets":
        return _BUCKET
    if path.name.startswith("race-"):
        return _COMPARISON
    if "search" in record:
        return _SEARCHED_WINNER
    return _GEMM_WINNER if "winner" in record else _FUNCTION_WINNER


def _versioned(data: bytes) -> Record | None:
    try:
        record = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and type(record.get("format")) is int else None


def is_newer(data: bytes) -> bool:
    """Whether a later release wrote it. Nothing else about such a record can be known."""
    return (record := _versioned(data)) is not None and record["format"] > FORMAT


def parse(path: str | PurePath, data: bytes) -> Record | None:
    """None if it is damaged, or of a later format."""
    record = _versioned(data)
    if record is None or record["format"] != FORMAT:
        return None
    return record if _fits(record, _shape(PurePath(path), record)) else None


def to_bytes(record: Record) -> bytes:
    return (json.dumps({"format": FORMAT, **record}, indent=2) + "\n").encode()
