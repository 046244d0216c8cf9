"""Reads single cells as people and spreadsheets write them. An ambiguous one is refused."""

import re
from collections.abc import Collection
from decimal import Decimal
from typing import Any

from cutlass_templates.errors import InvalidInputError
from cutlass_templates.spec.problem import MAX_SIZE

_BLANKS = ("", "-", "na", "n/a", "#n/a", "none", "null")
_YES, _NO = ("1", "true", "yes"), ("0", "false", "no")
_RANGE = re.compile(r"\s*(?:\.\.|-|:|\N{EN DASH}|\bto\b)\s*")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\N{RIGHT SINGLE QUOTATION MARK} _])\d{3}(?:\1\d{3})*")
_SCIENTIFIC = re.compile(r"\d(?:[.,](\d+))?e\+?(\d{1,2})")
_MAX_DIGITS = 40


def text(value: Any) -> str:
    """The cell with no padding, and none of the marks that keep a spreadsheet from altering it."""
    if isinstance(value, list):
        return " ".join(map(text, value))
    if isinstance(value, dict):
        return " ".join(f"{key}={text(each)}" for key, each in value.items())
    plain = " ".join(
        ("" if value is None else str(value)).replace("\N{ZERO WIDTH SPACE}", "").split()
    )
    if formula := re.fullmatch(r'="(.*)"', plain):
        plain = formula[1]
    plain = plain.removeprefix("'")
    return "" if plain.lower() in _BLANKS else plain


def _whole(cell: str) -> int | None:
    if len(cell) > _MAX_DIGITS:
        return None
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", cell):
        low = int(cell[:-4])
        raise InvalidInputError(
            f"{cell} could be {low} or {low * 1000}; write it with digits alone"
        )
    if plain := re.fullmatch(r"\+?(\d+)(?:[.,]0*)?", cell):
        return int(plain[1])
    if (grouped := _GROUPED.match(cell)) and re.fullmatch(r"([.,]0+)?", cell[grouped.end() :]):
        return int(grouped[0].replace(grouped[1], ""))
    if scientific := _SCIENTIFIC.fullmatch(cell):
        if len(scientific[1] or "") < int(scientific[2]):
            raise InvalidInputError(f"{cell} may have been rounded; write it with digits alone")
        number = Decimal(cell.replace(",", "."))
        return int(number) if number == int(number) else None
    return None


def size(cell: str) -> int:
    number = _whole(cell.lower())
    if number is None or not 1 <= number <= MAX_SIZE:
        raise InvalidInputError(
            f"{cell[:_MAX_DIGITS]!r} is not a whole number from 1 to {MAX_SIZE}"
        )
    return number


def size_range(cell: str) -> tuple[int, int | None]:
    """A size, or the two ends of a range such as 1..8192."""
    ends = _RANGE.split(cell.lower())
    if len(ends) != 2 or not all(ends):
        return size(cell), None
    low, high = map(size, ends)
    if low > high:
        raise InvalidInputError(f"the range {cell} runs backwards")
    return low, high


def flag(cell: str) -> bool:
    return choice(cell.removesuffix(".0"), _YES + _NO) in _YES


def choice(cell: str, choices: Collection[str]) -> str:
    if cell.lower() not in choices:
        raise InvalidInputError(f"{cell[:_MAX_DIGITS]!r} is none of {', '.join(choices)}")
    return cell.lower()


def pairs(cell: str) -> list[tuple[str, str]]:
    """The entries of `name=value name=value`."""
    found = [word.partition("=") for word in cell.split()]
    if not all(name and value for name, _, value in found):
        raise InvalidInputError(f"{cell[:_MAX_DIGITS]!r} is not a list of name=value")
    return [(name, value) for name, _, value in found]
