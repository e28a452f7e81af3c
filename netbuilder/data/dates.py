"""Dates and times, as days since 1970. dateutil reads them; this tells it which cells are dates, and in what order."""

from __future__ import annotations

import datetime
import functools
import math
import re
from collections.abc import Callable

import numpy as np
from dateutil import parser

from netbuilder.data.table import Table
from netbuilder.errors import DataError

PARTS: dict[str, tuple[Callable[[np.ndarray], np.ndarray], float | None]] = {
    "trend": (lambda days: days, None),
    "month": (lambda days: _floor(days, "M").astype(np.int64) % 12, 12),
    "day of the year": (lambda days: (_floor(days, "D") - _floor(days, "Y")).astype(np.int64), 366),
    "day": (lambda days: (_floor(days, "D") - _floor(days, "M")).astype(np.int64), 31),
    "weekday": (lambda days: (np.floor(days) + 3) % 7, 7),
    "hour": (lambda days: np.round(days % 1 * 86400, 3) / 3600, 24),
}
"""How each part follows from the days, and the length of its cycle."""

_CLOCK = re.compile(
    r"(?:T|\s+at\s+|(?<![\d:]))(\d\d?:\d\d)(?::(\d\d(?:\.\d+)?))?(\s?[AaPp]\.?[Mm]\.?)?"
    r"(?:\s?(?:Z|[A-Z]{3,4})\b)?(?:\s?[+-]\d\d(?::?\d\d)?)?(?![\d:])"
)
_EITHER_ORDER = re.compile(r"(\d\d?)([/-])(\d\d?)\2(?:\d\d|\d{4})")
_DOTTED = re.compile(r"\d\d?\. ?\d\d?\. ?\d{4}|\d\d\.\d\d\.\d\d")  # unlike a version, such as 1.2.10
_YEAR_FIRST = re.compile(r"\d{4}([/.-])\d\d?\1\d\d?|(?:19|20)\d\d(?:[/-]\d\d|\d{4})|\d\d?/(?:19|20)\d\d")
_NAMED_MONTH = re.compile(r"(?=.*[A-Za-z]{3})(?=.*\d\d)[\w ,./-]{6,40}")
_SERIAL, _SERIAL_OF_1970 = re.compile(r"[1-6]\d{4}(?:[.,]\d+)?"), 25569
_REMEMBERED = 1 << 16
_EPOCH = datetime.datetime(1970, 1, 1)


class _Calendar(parser.parserinfo):
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """POSIX's centuries. dateutil's own move with today's date, and a saved net's inputs must not."""
        return year if century_specified or year >= 100 else year + (1900 if year >= 69 else 2000)


_PARSER = parser.parser(_Calendar())


def _floor(days: np.ndarray, unit: str) -> np.ndarray:
    return np.floor(days).astype(np.int64).astype("datetime64[D]").astype(f"datetime64[{unit}]")


def _split(cell: str) -> tuple[str, re.Match[str] | None]:
    """The day's text and the clock. Each repeats far more than the whole does, so dateutil has less to read."""
    clock = _CLOCK.search(cell)
    return (f"{cell[: clock.start()]} {cell[clock.end() :]}".strip(" ,"), clock) if clock else (cell, None)


@functools.lru_cache(_REMEMBERED)
def _day(text: str, day_first: bool) -> float:
    if _EITHER_ORDER.fullmatch(text) or _DOTTED.fullmatch(text):
        day_first = day_first or "." in text
    elif _YEAR_FIRST.fullmatch(text) or _NAMED_MONTH.fullmatch(text):
        day_first = False
    else:
        return math.nan
    try:
        # dateutil fills in what the text leaves out. Two defaults show whether it states the year and the month.
        date, other = (
            _PARSER.parse(text, default, ignoretz=True, dayfirst=day_first)
            for default in (_EPOCH, datetime.datetime(1972, 3, 1))
        )
    except (ValueError, OverflowError):
        return math.nan
    return float((date - _EPOCH).days) if date == other else math.nan


@functools.lru_cache(_REMEMBERED)
def _seconds(clock: str) -> float:
    try:
        return (_PARSER.parse(clock, _EPOCH) - _EPOCH).total_seconds()
    except ValueError:
        return math.nan


def parse_date(cell: str, day_first: bool = False, serials: bool = False) -> float:
    """Days since 1970 by the clock on the wall, whatever its time zone; NaN if the cell is no date and no time.

    With `serials`, the number that a spreadsheet shows for a date without its format is that date.
    """
    if serials and _SERIAL.fullmatch(cell):
        return round((float(cell.replace(",", ".")) - _SERIAL_OF_1970) * 86400) / 86400
    day, clock = _split(cell)
    if clock is None:
        return _day(day, day_first)
    seconds = _seconds(clock[1] + (clock[3] or "")) + float(clock[2] or 0)
    return (_day(day, day_first) if day else 0) + seconds / 86400


def _order(cell: str) -> str | None:
    """Whether the cell can only be "day"-first, only "month"-first, or "either"; None if that does not matter."""
    if (match := _EITHER_ORDER.search(cell)) and not cell[: match.start()][-1:].isdigit():
        first, second = int(match[1]), int(match[3])
        if first != second and min(first, second) <= 12 and max(first, second) <= 31:
            return "day" if first > 12 else "month" if second > 12 else "either"
    return None


class AmbiguousDateError(DataError):
    """A column's dates may be day-first or month-first throughout."""


def read_dates(table: Table, name: str, learnt: bool | None = None) -> tuple[np.ndarray, bool | None]:
    """A column's days, with NaN for any other cell; and whether the day comes first, if that matters.

    The table's option decides the order, then the column's own dates, then the order that was `learnt` in training.
    """
    cells = table._column(name)
    orders = dict.fromkeys(map(functools.lru_cache(_REMEMBERED)(_order), cells))

    def first_of(order: str) -> str:
        return table._quote(name, next(row for row, cell in enumerate(cells) if _order(cell) == order))

    shown = next((order == "day" for order in orders if order in ("day", "month")), learnt)
    day_first = shown if table._day_first is None else table._day_first
    usual, other = ("day", "month") if day_first else ("month", "day")
    if other in orders:
        raise DataError(
            f"{first_of(other)} cannot have the {usual} first, as this column's dates do. "
            "Write them all in one order, or declare the column categorical."
        )
    if day_first is None and "either" in orders:
        raise AmbiguousDateError(
            f"{first_of('either')} may be day-first or month-first, and no date in the column shows which. "
            "Set the option day_first (--day-first or --month-first)."
        )
    parse = functools.lru_cache(_REMEMBERED)(functools.partial(parse_date, day_first=bool(day_first), serials=True))
    return np.fromiter(map(parse, cells), np.float64, len(cells)), day_first
