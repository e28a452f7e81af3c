"""How one column becomes numbers.

Each kind has two forms. `encode` fills `width` inputs that any net can take. `compact` gives one array for each of the
column's `fields`, which `embed_columns` turns into learned vectors.
"""

from __future__ import annotations

import math
import re
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from netbuilder.data.csv_writer import SINGLE_QUOTED
from netbuilder.data.dates import PARTS, read_dates
from netbuilder.data.numbers import MISSING, is_number, parse_number
from netbuilder.data.table import Table, warn
from netbuilder.errors import DataError

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_FEWEST_VALUES_OF_A_TAIL = 30
_MOST_OWN_INPUTS = 1000
_MOST_WORDS, _MOST_BUCKETS = 256, 1 << 15
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # Chinese and Japanese have no spaces
_NEEDLESS_FRACTION = re.compile(r"(?<=\d)[.,]0+$")


class Amount(NamedTuple):
    """A scaled number, and the rising values between which a net may bend its response to it."""

    knots: tuple[float, ...]


class Category(NamedTuple):
    """An id from 1 to `size`, or 0 for a value that training never saw."""

    size: int


class Bag(NamedTuple):
    """`slots` ids from 1 to `size`, padded with 0."""

    size: int
    slots: int


Field = Amount | Category | Bag
_FLAG = Amount((0.0, 1.0))


@dataclass(frozen=True)
class LogScale:
    """`(asinh((value - origin) / knee) - mean) / scale`: a logarithm that also takes zero and negative values."""

    origin: float
    knee: float
    mean: float = 0.0
    scale: float = 1.0

    @classmethod
    def fit(cls, values: np.ndarray, deviation: float) -> LogScale | None:
        """One for a column whose long tail squeezes the usual values together, and else None."""
        distinct = np.unique(values)
        if len(distinct) < _FEWEST_VALUES_OF_A_TAIL or np.abs(distinct).max() > _FLOAT32_MAX:
            return None
        low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
        if deviation <= high - low:  # for a normal distribution, it is three quarters of that
            return None
        origin = 0.0 if distinct[0] >= 0 else float(median)
        distances = np.abs(values - origin)
        bent = cls(origin, max(float(np.quantile(distances[distances > 0], 0.1)), 1 / _FLOAT32_MAX))
        logs = bent(values)
        return cls(origin, bent.knee, float(logs.mean()), float(logs.std()) or 1.0)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return (np.arcsinh((values - self.origin) / self.knee) - self.mean) / self.scale


@dataclass(frozen=True)
class NumericColumn:
    """`(value - mean) / scale`. A missing value becomes `mean`.

    `flags_missing` adds an input that marks it, and `log_scale` one with the same value on that scale. The compact form
    has `knots` instead, and its `mean` and `scale` are the median and the interquartile range.
    """

    name: str
    mean: float
    scale: float
    flags_missing: bool = False
    log_scale: LogScale | None = None
    knots: tuple[float, ...] = ()

    @classmethod
    def fit(cls, name: str, values: np.ndarray) -> NumericColumn:
        """Learn from a column that has at least one value."""
        known = values[~np.isnan(values)]
        if known.min() == known.max():  # the deviation of a constant is rounding noise, not always zero
            return cls(name, float(known[0]), 1.0, len(known) < len(values))
        largest = float(np.abs(known).max())  # so that squares neither overflow nor vanish
        unit = known / largest
        return cls(name, float(unit.mean()) * largest, float(unit.std()) * largest or 1.0, len(known) < len(values))

    @classmethod
    def fit_input(cls, name: str, values: np.ndarray, embed: bool) -> NumericColumn:
        """As `fit`, with the `knots` to `embed` it, or else a `log_scale` if the column has a long tail."""
        column, known = cls.fit(name, values), values[~np.isnan(values)]
        if not embed:
            return replace(column, log_scale=LogScale.fit(known, column.scale))
        low, median, high = np.quantile(known, [0.25, 0.5, 0.75], method="nearest").tolist()
        column = replace(column, mean=median, scale=max(high - low or column.scale, column.scale * 1e-12))
        # Quantiles by the root of each value's count: a value that fills most rows leaves knots for the others.
        distinct, counts = np.unique(known, return_counts=True)
        pieces = int(np.clip(math.sqrt(len(known)) / 2, 4, 48))
        if len(distinct) > pieces + 1:
            ranks = np.cumsum(np.sqrt(counts))
            distinct = distinct[np.searchsorted(ranks, np.linspace(ranks[0], ranks[-1], pieces + 1))]
        return replace(column, knots=tuple(np.unique(column.scaled(distinct).astype(np.float32)).tolist()))

    @property
    def width(self) -> int:
        return 1 + self.flags_missing + (self.log_scale is not None)

    @property
    def fields(self) -> list[Field]:
        return [Amount(self.knots), *[_FLAG] * self.flags_missing]

    def describe(self) -> str:
        return "a number" + ", with gaps" * self.flags_missing

    def scaled(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return (values - self.mean) / self.scale

    def standardise(self, table: Table) -> np.ndarray:
        """The scaled column, with NaN where a value is missing."""
        scaled = self.scaled(table.numbers(self.name))
        for row in np.flatnonzero(np.abs(scaled) > _FLOAT32_MAX)[:1]:
            raise DataError(f"{table._quote(self.name, row)} is too large for float32, even after scaling.")
        return scaled

    def compact(self, table: Table) -> list[np.ndarray]:
        scaled = self.standardise(table)
        missing = np.isnan(scaled)
        for row in np.flatnonzero(missing)[:1]:
            first, usual = table._quote(self.name, row), "median" if self.knots else "mean"
            warn(f"{first} is a missing value ({missing.sum()} in this column), and is taken as the {usual}.")
        return [np.where(missing, 0, scaled), *[missing] * self.flags_missing]

    def encode(self, table: Table, out: np.ndarray) -> None:
        for place, values in enumerate(self.compact(table)):
            out[:, place] = values
        if self.log_scale is not None:
            out[:, -1] = np.nan_to_num(self.log_scale(table.numbers(self.name)))


@dataclass(frozen=True)
class DateColumn:
    """A trend, and those parts of the calendar that varied in training. Each is scaled as a number is."""

    name: str
    parts: tuple[NumericColumn, ...]
    day_first: bool | None
    flags_missing: bool

    @classmethod
    def fit(cls, name: str, days: np.ndarray, day_first: bool | None, embed: bool) -> DateColumn:
        known = days[~np.isnan(days)]
        parts = []
        for part, (function, cycle) in PARTS.items():
            values = function(known).astype(np.float64)
            if cycle is None or np.ptp(values):
                parts.append(NumericColumn.fit_input(part, values, True) if embed else NumericColumn.fit(part, values))
        return cls(name, tuple(parts), day_first, len(known) < len(days))

    @property
    def width(self) -> int:
        return sum(3 if PARTS[part.name][1] else 1 for part in self.parts) + self.flags_missing

    @property
    def fields(self) -> list[Field]:
        return [*(Amount(part.knots) for part in self.parts), *[_FLAG] * self.flags_missing]

    def describe(self) -> str:
        order = {None: "", True: ", day first", False: ", month first"}[self.day_first]
        return f"a date{order} ({', '.join(part.name for part in self.parts)})"

    def compact(self, table: Table) -> Iterator[np.ndarray]:
        return self._inputs(table, as_circles=False)

    def encode(self, table: Table, out: np.ndarray) -> None:
        for place, values in enumerate(self._inputs(table, as_circles=True)):
            out[:, place] = values

    def _inputs(self, table: Table, as_circles: bool) -> Iterator[np.ndarray]:
        days, _ = read_dates(table, self.name, self.day_first)
        missing = np.isnan(days)
        for row in np.flatnonzero(missing)[:1]:
            warn(f"{table._quote(self.name, row)} is no date ({missing.sum()} in this column), and is taken as a gap.")
        days[missing] = 0
        for part in self.parts:
            function, cycle = PARTS[part.name]
            values = function(days)
            yield np.where(missing, 0, part.scaled(values))
            for wave in (np.sin, np.cos) if as_circles and cycle else ():
                yield np.where(missing, 0, wave(2 * np.pi * values / cycle))
        if self.flags_missing:
            yield missing


@dataclass(frozen=True)
class CategoricalColumn:
    """One input for each category. A value outside the vocabulary sets none of them.

    The last `rare` categories share inputs: each sets its own pair, as a row and a column of a square. With
    `matches_gaps`, any spelling of a missing value finds the vocabulary's.
    """

    name: str
    categories: tuple[str, ...]
    rare: int = 0
    matches_gaps: bool = False

    @classmethod
    def fit(cls, name: str, cells: Sequence[str], counts: Iterable[int], is_input: bool) -> CategoricalColumn:
        """Learn from distinct cells. The vocabulary is sorted, so that the order of rows does not matter."""
        spellings: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
        for cell, count in zip(map(_spaced, cells), counts, strict=True):
            if count:
                spellings[_code(cell)][cell] += count
        totals = {min(group, key=lambda x: (len(x), x)): sum(group.values()) for group in spellings.values()}
        categories = sorted(totals, key=lambda cell: (_sort_key(_gap(cell) if is_input else cell), cell))
        if twins := next((group for group in _grouped(categories, _folded).values() if len(group) > 1), None):
            values = [categories[index] for index in twins]
            warn(f"Column {name!r} has the values {values}, which differ only in letter case and are kept apart.")
        if not is_input:
            return cls(name, tuple(categories))
        rare = set(sorted(categories, key=lambda cell: -totals[cell])[_MOST_OWN_INPUTS:])
        return cls(name, tuple(sorted(categories, key=rare.__contains__)), len(rare), True)

    @property
    def _side(self) -> int:
        return math.ceil(math.sqrt(self.rare))

    @property
    def width(self) -> int:
        return len(self.categories) - self.rare + 2 * self._side

    @property
    def fields(self) -> list[Field]:
        return [Category(len(self.categories))]

    def describe(self) -> str:
        return f"{len(self.categories):,} categories" if len(self.categories) > 1 else "1 category"

    def indices(self, table: Table) -> np.ndarray:
        """Each row's place in the vocabulary, or -1. Its spelling matters only where the vocabulary depends on it."""
        cells, codes = table._column(self.name).distinct()
        cells, places = list(map(_spaced, cells)), np.full(len(cells), -1, np.int32)
        keys: list[Callable[[str], Hashable]] = [str, _code, _value, _folded, _without_first_quote]
        for key in [*keys, _gap] if self.matches_gaps else keys:
            if (unknown := np.flatnonzero(places < 0)).size:
                sole = {found: group[0] for found, group in _grouped(self.categories, key).items() if len(group) == 1}
                places[unknown] = [sole.get(key(cells[index]), -1) for index in unknown]
        return places[codes]

    def compact(self, table: Table) -> list[np.ndarray]:
        indices = self.indices(table)
        for row in np.flatnonzero(indices < 0)[:1]:
            first, count = table._quote(self.name, row), (indices < 0).sum()
            warn(f"{first} is not among the categories learnt ({count} such rows), and counts as none.")
        return [indices + 1]

    def encode(self, table: Table, out: np.ndarray) -> None:
        indices, own = self.compact(table)[0] - 1, len(self.categories) - self.rare
        common, rare = np.flatnonzero((indices >= 0) & (indices < own)), np.flatnonzero(indices >= own)
        out[common, indices[common]] = 1
        if self.rare:
            row, column = np.divmod(indices[rare] - own, self._side)
            out[rare, own + row] = out[rare, own + self._side + column] = 1


@dataclass(frozen=True)
class WordsColumn:
    """A bag of words, each hashed to one of `buckets`. The compact form holds a text's first `slots` distinct ones."""

    name: str
    buckets: int
    slots: int

    @classmethod
    def fit(cls, name: str, cells: Iterable[str], embed: bool) -> WordsColumn:
        seen, longest = set[str](), 1
        for words in map(words_of, cells):
            longest = max(longest, len(words))
            if len(seen) < _MOST_BUCKETS:
                seen.update(words)
        # Spare buckets keep words apart, and spare slots take longer texts than those of training.
        buckets = min(max(8 * len(seen), 64), _MOST_BUCKETS if embed else _MOST_OWN_INPUTS)
        return cls(name, buckets, min(longest + longest // 4 + 2, _MOST_WORDS))

    @property
    def width(self) -> int:
        return self.buckets

    @property
    def fields(self) -> list[Field]:
        return [Bag(self.buckets, self.slots)]

    def describe(self) -> str:
        return "free text, as a bag of hashed words"

    def _bags(self, table: Table) -> Iterator[list[int]]:
        for cell in table._column(self.name):
            yield [zlib.crc32(word.encode()) % self.buckets for word in words_of(cell)]

    def compact(self, table: Table) -> list[np.ndarray]:
        ids, cut = np.full((len(table), self.slots), -1, np.int32), []
        for row, bag in enumerate(self._bags(table)):
            ids[row, : len(bag)] = bag[: self.slots]
            cut += [row] * (len(bag) > self.slots)
        for row in cut[:1]:
            warn(f"{table._quote(self.name, row)} is read up to {self.slots} different words ({len(cut)} such rows).")
        return [ids + 1]

    def encode(self, table: Table, out: np.ndarray) -> None:
        for row, bag in enumerate(self._bags(table)):
            out[row, bag] = 1


Column = NumericColumn | DateColumn | CategoricalColumn | WordsColumn


def words_of(cell: str) -> list[str]:
    """The different words of a text, in their order."""
    return list(dict.fromkeys(_WORD.findall(_folded(cell))))


def _spaced(cell: str) -> str:
    return " ".join(cell.split())


def _code(cell: str) -> str:
    """What makes two cells one category: 2 and 2.0 are the same, but 3.1 and 3.10 are not, nor 7 and 007."""
    whole = _NEEDLESS_FRACTION.sub("", cell)
    return whole if whole.lstrip("-").isdecimal() else cell


def _value(cell: str) -> str | float:
    """What is left of a code that a spreadsheet has taken for a number. Long codes would collide as floats."""
    if len(cell) > 15 or "e" in cell.lower() or not is_number(cell):
        return cell
    value = parse_number(cell, ".")
    return value if value is not None else parse_number(cell, ",") or 0.0


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _without_first_quote(cell: str) -> str:
    """Vocabularies of version 1 hold the label '-1' as -1'."""
    return cell[1:] if SINGLE_QUOTED.fullmatch(cell) else cell


def _gap(cell: str) -> str:
    return "" if cell.lower() in MISSING else cell


def _sort_key(cell: str) -> tuple[bool, float, str]:
    value = _value(cell)
    return (True, 0.0, cell) if isinstance(value, str) else (False, value, cell)


def _grouped(categories: Sequence[str], key: Callable[[str], Hashable]) -> dict[Hashable, list[int]]:
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, category in enumerate(categories):
        groups[key(category)].append(index)
    return groups
