"""Tells what a column means: an amount, a date, a code, free text, or only the name of its row."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

from netbuilder.data.columns import CategoricalColumn, Column, DateColumn, NumericColumn, WordsColumn, words_of
from netbuilder.data.dates import AmbiguousDateError, parse_date, read_dates
from netbuilder.data.numbers import MISSING, is_number
from netbuilder.data.table import Table, name_key, warn
from netbuilder.errors import DataError

Kind = Literal["numeric", "categorical", "dates", "text"]

COUNTS_ROWS = "it counts the rows. To keep it, declare it numeric"

_MAX_GUESSED_CLASSES = 20
_ROWS_TO_JUDGE = 20  # among fewer rows, values that never repeat say little
_NEARLY_ALL = 0.9
_ROW_NAME = re.compile(r"id|index|rowid|rownumber|#|unnamed:\d+")
_CODE_NAME = re.compile(
    r"(?i:(?:.*[\s_.\-])?(?:id|code|zip|zipcode|postcode|plz|sku|ean|isbn|phone))|.*[a-z](?:I[dD]|Code|Zip)"
    r"|(?i:account|customer|client|shop|store|postalcode)"
    r"|(?i:(?:account|customer|client|order|invoice|item|product|serial|shop|store|phone)[\s_.\-]?(?:no|nr|number)\.?)"
)
_DATE_NAME = re.compile(r"(?i:(?:^|[\s_.\-])date)$|[a-z]Date$")
_LEADING_ZERO = r"\x000\d+\0"


@dataclass(frozen=True)
class Reader:
    """Fits the columns of a table. Only `rows` set the scaling and the inputs' vocabulary."""

    table: Table
    rows: np.ndarray
    embed: bool

    def target(self, name: str, task: str | None) -> NumericColumn | CategoricalColumn:
        table = self.table
        if task != "classification":
            values = table.numbers(name) if task == "regression" else self._numbers(name)
            if values is not None and (task == "regression" or not self._are_classes(name, values)):
                return NumericColumn.fit(name, values[self.rows])
        cells, codes = table._column(name).distinct()
        if task is None and len(cells) == len(table) >= _ROWS_TO_JUDGE:
            raise DataError(
                f"{table.source}: the target {name!r} never repeats (it starts with {cells[0][:60]!r}), so it cannot "
                "be learnt as classes. Choose another column; or, if it holds amounts, set the option task to "
                "regression."
            )
        column = CategoricalColumn.fit(name, cells, np.bincount(codes), is_input=False)
        if column.width < 2:
            raise DataError(
                f"{table.source}: the target {name!r} is {cells[0]!r} in every row, so nothing can be learnt."
            )
        return column

    def input(self, name: str, kind: Kind | None) -> Column | str:
        """The column as the `kind` that the user declared, or as what it looks like; or why it is left out."""
        if kind == "numeric":
            return self._amount(name, self.table.numbers(name))
        if kind == "categorical":
            return self._categories(name, *self.table._column(name).distinct())
        if kind == "text":
            return self._words(name)
        if kind == "dates":
            return self._dates(name)
        stated = [cell for cell in self.table._column(name).sample(200) if cell.lower() not in MISSING]
        # Eight digits are a date only if all are: some amounts would be one by chance.
        least = len(stated) if all(map(str.isdecimal, stated)) else 0.8 * len(stated)
        is_named = bool(_DATE_NAME.search(name))
        if stated and sum(not math.isnan(parse_date(cell, serials=is_named)) for cell in stated) >= least:
            try:
                return self._dates(name)
            except AmbiguousDateError as error:
                warn(f"{error} Until then the column is not read as dates.")
                return self._text(name, may_be_words=False)
        values = self._numbers(name)
        return self._text(name) if values is None else self._digits(name, values)

    def _numbers(self, name: str) -> np.ndarray | None:
        """The values of a numeric column, or None for one of text. A stray word among numbers is an error."""
        stated = [cell for cell in self.table._column(name).sample() if cell.lower() not in MISSING]
        if len(stated) > 100 and 4 * sum(map(is_number, stated)) < len(stated):
            return None
        values, is_text = self.table._parse(name)
        numbers, words = int((~np.isnan(values)).sum()), int(is_text.sum())
        if 4 * words <= numbers or words <= min(2, numbers - 1):
            return self.table._checked(name, values, is_text)
        if words < numbers:
            first = self.table._quote(name, int(is_text.argmax()))
            warn(f"{first} is one of {words} words among numbers, so the column is categorical.")
        return None

    def _digits(self, name: str, values: np.ndarray) -> Column | str:
        known = values[~np.isnan(values)]
        distinct = np.unique(known)
        if len(distinct) == len(values) and _ROW_NAME.fullmatch(name_key(name)):
            return "it only names the rows"
        is_whole = known.size > 0 and (known == np.round(known)).all()
        if is_whole and _counts_rows(known, distinct, is_first=name == self.table.columns[0]):
            return COUNTS_ROWS
        return self._text(name, False) if self._are_codes(name, known, distinct) else self._amount(name, values)

    def _are_codes(self, name: str, values: np.ndarray, distinct: np.ndarray) -> bool:
        """By their name, by how they repeat, or by digits that no amount needs: those of 007, or of 3.10 beside 3.1."""
        cells = self.table._column(name)
        if (distinct == np.round(distinct)).all():
            may_be_keys = len(values) >= _ROWS_TO_JUDGE and distinct[0] >= 0
            if may_be_keys and (_CODE_NAME.fullmatch(name) or _are_serials(values, distinct)):
                return True
            return cells.holds(_LEADING_ZERO) and not cells.holds(r"[^\d\0]\d")
        if len(distinct) > _MAX_GUESSED_CLASSES and not _CODE_NAME.fullmatch(name) and "version" not in name.lower():
            return False
        fractions = {cell for cell in cells.distinct()[0] if re.fullmatch(r"\d+\.\d*[1-9]0*", cell)}
        return len(set(map(float, fractions))) < len(fractions)

    def _are_classes(self, name: str, values: np.ndarray) -> bool:
        distinct = np.unique(values)
        if 2 * len(distinct) <= len(values) and self._are_codes(name, values, distinct):
            return True
        is_few = len(distinct) <= max(2, min(_MAX_GUESSED_CLASSES, len(values) // 2))
        return bool((distinct == np.round(distinct)).all()) and (is_few or name_key(name) in ("label", "class"))

    def _text(self, name: str, may_be_words: bool = True) -> Column | str:
        cells, codes = self.table._column(name).distinct()
        stated = np.array([cell.lower() not in MISSING for cell in cells])[codes].sum()
        if len(cells) == len(codes) and _ROW_NAME.fullmatch(name_key(name)):
            return "it only names the rows"
        if may_be_words and len(cells) >= _ROWS_TO_JUDGE:
            sample = cells[:: max(1, len(cells) // 200)]
            # The parts of a key such as AB-12-X are no words.
            words = np.mean([len(words_of(cell)) if " " in cell or not cell.isascii() else 1 for cell in sample])
            if words >= 4 or (words >= 1.5 and 2 * len(cells) > stated):
                return self._words(name)
        if stated >= _ROWS_TO_JUDGE and len(cells) > _NEARLY_ALL * stated:
            return f"it hardly repeats ({len(cells):,} values in {stated:,} rows). To keep it, declare it categorical"
        return self._categories(name, cells, codes)

    def _amount(self, name: str, values: np.ndarray) -> Column | str:
        chosen = values[self.rows]
        return "it has no values" if np.isnan(chosen).all() else NumericColumn.fit_input(name, chosen, self.embed)

    def _categories(self, name: str, cells: list[str], codes: np.ndarray) -> Column:
        return CategoricalColumn.fit(name, cells, np.bincount(codes[self.rows], minlength=len(cells)), is_input=True)

    def _words(self, name: str) -> Column:
        return WordsColumn.fit(name, self.table._column(name).take(np.unique(self.rows)), self.embed)

    def _dates(self, name: str) -> Column:
        days, day_first = read_dates(self.table, name)
        if np.isnan(days[self.rows]).all():
            raise DataError(f"{self.table._quote(name, self.rows[0])} is no date, nor is any other. Write 2024-12-31.")
        return DateColumn.fit(name, days[self.rows], day_first, self.embed)


def _counts_rows(values: np.ndarray, distinct: np.ndarray, is_first: bool) -> bool:
    """Whether whole numbers repeat far less than chance would have them, as a counter does even when it is shuffled."""
    rows = len(values)
    if len(distinct) < max(8, _NEARLY_ALL * rows) or np.abs(distinct).max() > 2**53:
        return False
    if rows < _ROWS_TO_JUDGE:
        return is_first and values[0] in (0, 1) and bool((np.diff(values) == 1).all())
    steps = np.diff(distinct).astype(np.int64)
    by_chance = rows * (rows - 1) / 2 / (steps.sum() / np.gcd.reduce(steps) + 1)
    return bool(by_chance >= 8 * (1 + rows - len(distinct)))


def _are_serials(values: np.ndarray, distinct: np.ndarray) -> bool:
    """Whether long numbers of one length repeat exactly, though they are far apart and not round: no amount does."""
    shortest, longest = (len(f"{value:.0f}") for value in (distinct[0], distinct[-1]))
    is_sparse = distinct[-1] - distinct[0] > 20 * len(distinct) and np.mean(distinct % 5 == 0) < 0.5
    is_telling = shortest >= 8 or (shortest >= 5 and len(distinct) >= 20)
    return shortest == longest and is_telling and 3 * len(distinct) <= len(values) and bool(is_sparse)
