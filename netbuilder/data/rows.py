"""The rows that are no samples: units, totals, and those that lack the target."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterator

import numpy as np

from netbuilder.data.numbers import MISSING, is_number, parse_column
from netbuilder.data.table import Table, warn
from netbuilder.errors import DataError

_SUM_WORDS = ("total", "totaal", "sum", "somme", "gesamt", "average", "mean", "合计", "合計", "итого")
_SUM_LABEL = re.compile(rf"\b(?:sub)?(?:{'|'.join(_SUM_WORDS)})(?:s|es?|me|a|summe|ergebnis)?\b", re.IGNORECASE)
_FEWEST_TERMS = 10
"""A row without such a word must be the sum of so many values, or it may be one by chance."""
_ROUNDING = 1e-3


def samples_of(table: Table, target: str, classes: Collection[str], keep_totals: bool) -> np.ndarray:
    """Whether each row can be learnt from or scored. Warns of the others. `classes` are labels, and never gaps."""
    _refuse_units_row(table)
    kept = np.ones(len(table), bool) if keep_totals else ~totals_of(table)
    cells = table._column(target)
    stated = [cell for cell in cells.sample() if cell.lower() not in MISSING]
    # Among words, "none" and "-" are answers.
    gaps = MISSING if 2 * sum(map(is_number, stated)) > len(stated) else MISSING - {"none", "-"}
    gaps -= {label.lower() for label in classes if label}
    missing = kept & np.fromiter(map(gaps.__contains__, map(str.lower, cells)), bool, len(cells))
    if not (kept & ~missing).any():
        raise DataError(f"{table.source}: the target {table.find(target)!r} is missing in every row.")
    for row in np.flatnonzero(missing)[:1]:
        way_out = " If that is a class, declare the target categorical." if cells[row] else ""
        warn(
            f"{table._quote(target, row)} leaves the target missing. Such rows are skipped: "
            f"{missing.sum():,} of {len(table):,}.{way_out}"
        )
    return kept & ~missing


def totals_of(table: Table) -> np.ndarray:
    """Whether each row adds up others: by its label and a number; or, at either end of the table, by a number alone."""
    labelled = np.zeros(len(table), bool)
    for cells in map(table._column, table.columns):
        if cells.mentions(_SUM_WORDS):
            labelled |= [len(cell) < 40 and bool(_SUM_LABEL.search(cell)) for cell in cells]
    totals = np.zeros(len(table), bool)
    if labelled.any() and not labelled.all():
        for values in _amounts(table, table.columns):
            totals[labelled] |= _adds_up(values, labelled)
        if 2 * totals.sum() <= labelled.sum():  # a category that happens to have such a name
            totals[:] = False
    for end in (len(table) - 1, 0):
        for values in () if totals[end] else _amounts(table, _largest_in(table, end)):
            others = np.delete(np.where(totals, 0, values), end)
            totals[end] |= np.count_nonzero(others) >= _FEWEST_TERMS and _is_near(values[end], others.sum())
    for row in np.flatnonzero(totals)[:1]:
        more = f", as are {totals.sum() - 1:,} more" if totals.sum() > 1 else ""
        warn(f"{table._place(row)} is a row of totals, and is left out{more}. To keep it, train with keep_totals.")
    return totals


def _amounts(table: Table, names: Collection[str]) -> Iterator[np.ndarray]:
    """The columns that hold numbers, with zero in their other cells."""
    for name in names:
        if any(map(is_number, table._column(name).sample(20))):
            with contextlib.suppress(DataError):  # an unclear decimal mark matters only if the column is used
                yield np.nan_to_num(table._parse(name)[0], posinf=0, neginf=0).clip(-1e290, 1e290)


def _largest_in(table: Table, row: int) -> list[str]:
    """The columns in which this row dwarfs a sample of the others. It spares reading most columns whole."""
    names = []
    for name in table.columns:
        cells = table._column(name).sample(50)  # it has both ends
        for mark in ".,":
            sizes = np.abs(np.nan_to_num(parse_column(cells, mark)[0]))
            if sizes[-1 if row else 0] > np.delete(sizes, -1 if row else 0).max(initial=0):
                names.append(name)
                break
    return names


def _adds_up(values: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    """Whether each labelled row is the sum or the mean of all other rows, or the sum of those since the last one."""
    plain = np.where(labelled, 0, values)
    if np.ptp(values[~labelled]) == 0:
        return np.zeros(labelled.sum(), bool)
    stated, since = values[labelled], np.diff(np.cumsum(plain)[labelled], prepend=0)
    terms = np.diff(np.cumsum(plain != 0)[labelled], prepend=0)
    is_whole = _is_near(stated, plain.sum()) | _is_near(stated, plain.sum() / (~labelled).sum())
    return is_whole | ((terms > 1) & _is_near(stated, since))


def _is_near(stated: np.ndarray, exact: np.ndarray) -> np.ndarray:
    return np.abs(stated - exact) < _ROUNDING * np.abs(exact)


def _refuse_units_row(table: Table) -> None:
    """Refuse a first row that has words in every column where the next rows have numbers."""
    heads = [table._column(name).block(0)[:4] for name in table.columns]
    tops = [cells[0] for cells in heads if len(cells) > 2 and all(map(is_number, cells[1:]))]
    if len(tops) > 1 and not any(map(is_number, tops)) and any(top.lower() not in MISSING for top in tops):
        raise DataError(f"{table._place(0)} looks like units or a second header. Remove it.")
