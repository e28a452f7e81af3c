"""How one column becomes numbers: standardised, or one-hot over a vocabulary."""

from __future__ import annotations

import math
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

import numpy as np

from netbuilder.data.numbers import is_number, parse_number
from netbuilder.data.table import Table
from netbuilder.errors import DataError, NetBuilderWarning

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_FEWEST_VALUES_OF_A_TAIL = 30


def warn(message: str) -> None:
    """Tell the user of a choice that was made about the data."""
    warnings.warn(message, NetBuilderWarning, stacklevel=4)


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
    """`(value - mean) / scale`. A missing value becomes the mean.

    `flags_missing` adds an input that marks it, and `log_scale` one with the same value on that scale.
    """

    name: str
    mean: float
    scale: float
    flags_missing: bool = False
    log_scale: LogScale | None = None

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
    def fit_input(cls, name: str, values: np.ndarray) -> NumericColumn:
        """As `fit`, and with a `log_scale` if the column has a long tail."""
        column = cls.fit(name, values)
        return replace(column, log_scale=LogScale.fit(values[~np.isnan(values)], column.scale))

    @property
    def width(self) -> int:
        return 1 + self.flags_missing + (self.log_scale is not None)

    def standardise(self, table: Table) -> np.ndarray:
        """The scaled column, with NaN where a value is missing."""
        with np.errstate(over="ignore"):
            scaled = (table.numbers(self.name) - self.mean) / self.scale
        for row in np.flatnonzero(np.abs(scaled) > _FLOAT32_MAX)[:1]:
            raise DataError(f"{table._quote(self.name, row)} is too large for float32, even after scaling.")
        return scaled

    def encode(self, table: Table, out: np.ndarray) -> None:
        """Fill this column's part of the inputs."""
        scaled = self.standardise(table)
        missing = np.isnan(scaled)
        if missing.any():
            first = table._quote(self.name, int(missing.argmax()))
            warn(f"{first} is a missing value ({missing.sum()} in this column), and is taken as the mean.")
        out[:, 0] = np.where(missing, 0, scaled)
        if self.flags_missing:
            out[:, 1] = missing
        if self.log_scale is not None:
            out[:, -1] = np.where(missing, 0, self.log_scale(table.numbers(self.name)))


@dataclass(frozen=True)
class CategoricalColumn:
    """One input for each category. A value outside the vocabulary sets none of them."""

    name: str
    categories: tuple[str, ...]

    @classmethod
    def fit(cls, name: str, cells: Iterable[str], limit: int | None = None) -> CategoricalColumn:
        """Learn the vocabulary: the commonest `limit` values, sorted so that the order of rows does not matter."""
        counts = Counter(" ".join(cell.split()) for cell in cells)
        spellings: dict[str | float, list[str]] = defaultdict(list)
        for cell in sorted(counts, key=lambda cell: (len(cell), cell)):
            spellings[_identity(cell)].append(cell)
        totals = Counter({group[0]: sum(counts[cell] for cell in group) for group in spellings.values()})
        if limit is not None and len(totals) > limit:
            warn(f"Column {name!r} has {len(totals)} categories, and only the commonest {limit} are told apart.")
        categories = sorted((cell for cell, _ in totals.most_common(limit)), key=_sort_key)
        if twins := next((group for group in _by_lower_case(categories).values() if len(group) > 1), None):
            warn(f"Column {name!r} has the values {twins}, which differ only in letter case and are kept apart.")
        return cls(name, tuple(categories))

    @property
    def width(self) -> int:
        return len(self.categories)

    def indices(self, table: Table) -> np.ndarray:
        """Each row's place in the vocabulary, or -1. Letter case matters only where the vocabulary depends on it."""
        exact = {_identity(category): index for index, category in enumerate(self.categories)}
        lower = {key: exact[_identity(g[0])] for key, g in _by_lower_case(self.categories).items() if len(g) == 1}
        cells = table.text(self.name)
        tidy = {cell: " ".join(cell.split()) for cell in set(cells)}
        places = {cell: exact.get(_identity(text), lower.get(_folded(text), -1)) for cell, text in tidy.items()}
        return np.array([places[cell] for cell in cells], np.int32)

    def encode(self, table: Table, out: np.ndarray) -> None:
        """Fill this column's part of the inputs, which is zero before."""
        indices = self.indices(table)
        known = indices >= 0
        if not known.all():
            first = table._quote(self.name, int(known.argmin()))
            warn(f"{first} is not among the categories learnt ({(~known).sum()} such rows), and counts as none.")
        out[np.flatnonzero(known), indices[known]] = 1


Column = NumericColumn | CategoricalColumn


def column_to_dict(column: Column) -> dict[str, Any]:
    """A column's description, in JSON's types."""
    if isinstance(column, NumericColumn):
        return {"type": "numeric", **{key: value for key, value in asdict(column).items() if value is not None}}
    return {"type": "categorical", "name": column.name, "categories": list(column.categories)}


def column_from_dict(description: Mapping[str, Any]) -> Column:
    """The inverse of `column_to_dict`. A faulty description raises KeyError, TypeError or ValueError."""
    name, kind = description["name"], description["type"]
    if not isinstance(name, str):
        raise ValueError(f"the name {name!r} is not text")
    if kind == "numeric":
        mean, scale = float(description["mean"]), float(description["scale"])
        log = LogScale(**description["log_scale"]) if "log_scale" in description else None
        is_sound = log is None or (all(map(math.isfinite, astuple(log))) and min(log.knee, log.scale) > 0)
        if math.isfinite(mean) and 0 < scale < math.inf and is_sound:
            return NumericColumn(name, mean, scale, bool(description["flags_missing"]), log)
    elif kind == "categorical":
        categories = description["categories"]
        if isinstance(categories, list) and categories and all(isinstance(cell, str) for cell in categories):
            return CategoricalColumn(name, tuple(categories))
    raise ValueError(f"column {name!r} is not a valid numeric or categorical column")


def _identity(cell: str) -> str | float:
    """What makes two cells one category: 1, 1.0 and 1,0 are the same. Long codes would collide as floats."""
    if len(cell) > 15 or "e" in cell.lower() or not is_number(cell):
        return cell
    value = parse_number(cell, ".")
    return value if value is not None else parse_number(cell, ",") or 0.0


def _sort_key(cell: str) -> tuple[bool, float, str]:
    identity = _identity(cell)
    return (True, 0.0, cell) if isinstance(identity, str) else (False, identity, cell)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _by_lower_case(categories: Sequence[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = defaultdict(list)
    for category in categories:
        groups[_folded(category)].append(category)
    return groups
