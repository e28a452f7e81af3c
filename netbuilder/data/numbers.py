"""Numbers as people write them: 1,234.5, 1.234,5, 1 234,5, (12), $3 and 45%."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

MISSING = frozenset(["", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", "\\n", "?", ".", "-", "--"])

_FULL_WIDTH = {code + 0xFEE0: chr(code) for code in range(ord("!"), ord("~"))}
_SPELLINGS = _FULL_WIDTH | str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u2014": "-", "\u2019": "'", "\xa0": " ", "\u202f": " "}
)
_CURRENCY = re.compile(r" ?[$€£¥₹] ?")
_INFINITY = re.compile(r"[+-]?inf(inity)?", re.IGNORECASE)
_PLAIN_COLUMN = {".": re.compile(r"[0-9.eE+\-\n]*"), ",": re.compile(r"[0-9,eE+\-\n]*")}


def _number_pattern(mark: str, group: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?P<group>[{group} '])(?:\d{{2,3}}(?P=group))*\d{{3}}"
    return re.compile(rf"[+-]?(?:(?:{grouped}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?")


_NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def parse_number(cell: str, decimal: str) -> float | None:
    """The value of a cell: NaN if it is missing, and None if it is text."""
    text = cell.translate(_SPELLINGS)
    if text.lower() in MISSING:
        return math.nan
    if _INFINITY.fullmatch(text):
        return float(text)
    text, divisor = _CURRENCY.sub("", text.removeprefix("'"), count=1), 1
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    elif text.endswith("-"):
        text = "-" + text[:-1]
    if text.endswith("%"):
        text, divisor = text[:-1].rstrip(), 100
    match = _NUMBER[decimal].fullmatch(text)
    if match is None:
        return None
    if match["group"]:
        text = text.replace(match["group"], "")
    return float(text.replace(",", ".")) / divisor


def parse_column(cells: Sequence[str], decimal: str) -> tuple[np.ndarray, list[int]]:
    """A column's values, NaN where missing or text, and the rows that are text."""
    if _PLAIN_COLUMN[decimal].fullmatch("\n".join(cells)):
        try:
            if decimal == "," or "" in cells:
                return np.array([float(cell.replace(",", ".") or "nan") for cell in cells]), []
            return np.fromiter(map(float, cells), np.float64, len(cells)), []
        except ValueError:
            pass  # dates and dashes are made of the same characters
    parsed = {cell: parse_number(cell, decimal) for cell in set(cells)}
    text_rows = [row for row, cell in enumerate(cells) if parsed[cell] is None]
    return np.array([parsed[cell] for cell in cells], np.float64), text_rows


def decimal_mark_of(cells: Iterable[str]) -> str | None:
    """The mark of the first cell that can be read in one way only: 1.5 shows it, and 1.500 does not."""
    for cell in cells:
        if "." in cell or "," in cell:
            marks = [mark for mark in ".," if parse_number(cell, mark) is not None]
            if len(marks) == 1:
                return marks[0]
    return None


def is_ambiguous(cell: str) -> bool:
    """Whether the cell is one number with a decimal point and another with a decimal comma."""
    if "." not in cell and "," not in cell:
        return False
    point, comma = parse_number(cell, "."), parse_number(cell, ",")
    return point is not None and comma is not None and abs(point - comma) > 0


def is_number(cell: str) -> bool:
    """Whether the cell is a finite number under either decimal mark."""
    return any(value is not None and math.isfinite(value) for value in (parse_number(cell, mark) for mark in ".,"))
