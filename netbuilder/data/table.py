"""The cells of a table, by column, with the line that each row came from."""

from __future__ import annotations

import copy
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import islice

import numpy as np

from netbuilder.data.cells import Cells, NumberCells
from netbuilder.data.numbers import decimal_mark_of, is_ambiguous, is_number
from netbuilder.errors import DataError, NetBuilderWarning, did_you_mean

_SAMPLE_ROWS = 1000


def warn(message: str) -> None:
    """Tell the user of a choice that was made about the data."""
    warnings.warn(message, NetBuilderWarning, stacklevel=4)


def name_key(name: str) -> str:
    """What spellings of one column's name share: `Petal Width`, `petal_width` and `PetalWidth` have one key."""
    return re.sub(r"[\s_.\-]+", "", unicodedata.normalize("NFKC", name).casefold()) or name


class Table:
    """Cells under column names, as `read_table` and `read_csv` return them.

    `columns` holds the names, `lines` the file's line of each row, and `source` the file's name. The rows of a frame or
    a Parquet file are counted from 0.
    """

    def __init__(
        self,
        columns: Sequence[str],
        cells: Sequence[Sequence[str] | Cells],
        lines: Sequence[int] | np.ndarray,
        *,
        source: str,
        delimiter: str = ",",
        decimal: str | None = None,
        day_first: bool | None = None,
        row_word: str = "line",
        categorical: Collection[str] = (),
    ) -> None:
        self.columns = tuple(columns)
        self.source = source
        self._lines = np.asarray(lines)
        self._cells = {name: x if isinstance(x, Cells) else Cells(x) for name, x in zip(columns, cells, strict=True)}
        self._delimiter = delimiter
        self._decimal = decimal
        self._day_first = day_first
        self._row_word = row_word
        self._categorical = categorical
        self._marks: dict[str, str] = {}

    @cached_property
    def lines(self) -> Sequence[int]:
        return self._lines.tolist()

    def __len__(self) -> int:
        return len(self._lines)

    def __contains__(self, name: str) -> bool:
        return bool(self._matches(name))

    def __repr__(self) -> str:
        return f"<Table of {self.source}: {len(self)} rows, columns {list(self.columns)}>"

    def find(self, name: str) -> str:
        """The file's own spelling of a column's name. Letter case, spaces and underscores do not matter."""
        matches = self._matches(name)
        if len(matches) > 1:
            raise DataError(f"{self.source}: {name!r} could be any of the columns {matches}. Use the exact spelling.")
        if not matches:
            listed = ", ".join(map(repr, self.columns[:20])) + (", ..." if len(self.columns) > 20 else "")
            raise DataError(
                f"{self.source} has no column {name!r}; its columns are {listed}.{did_you_mean(name, self.columns)}"
            )
        return matches[0]

    def text(self, name: str) -> Sequence[str]:
        """A column's cells, without the spaces around them."""
        return list(self._column(name))

    def numbers(self, name: str) -> np.ndarray:
        """A column as float64, with NaN where a value is missing. Text and infinities are errors."""
        return self._checked(name, *self._parse(name))

    def _checked(self, name: str, values: np.ndarray, is_text: np.ndarray) -> np.ndarray:
        for row in np.flatnonzero(is_text)[:1]:
            raise DataError(
                f"{self._quote(name, row)} is not a number, or not in this column's format. "
                "Correct it, leave the cell empty, or declare the column categorical when training."
            )
        for row in np.flatnonzero(np.isinf(values))[:1]:
            raise DataError(f"{self._quote(name, row)} is infinite. Correct it, or leave the cell empty.")
        return values

    def _matches(self, name: str) -> list[str]:
        if name in self._cells:
            return [name]
        key = name_key(name)
        return [column for column in self.columns if name_key(column) == key]

    def _column(self, name: str) -> Cells:
        return self._cells[self.find(name)]

    def _where(self, kept: np.ndarray) -> Table:
        """The rows that a mask keeps."""
        if kept.all():
            return self
        rows, table = np.flatnonzero(kept), copy.copy(self)
        table._lines, table._cells = self._lines[rows], {name: x.take(rows) for name, x in self._cells.items()}
        table._marks = dict(self._marks)
        vars(table).pop("lines", None)
        return table

    def _with(self, name: str, cells: Cells) -> Table:
        """With one more column."""
        table = copy.copy(self)
        table.columns, table._cells, table._marks = (*self.columns, name), self._cells | {name: cells}, {}
        return table

    def _place(self, row: int) -> str:
        """The start of a message about one row."""
        return f"{self.source}, {self._row_word} {self._lines[row]}"

    def _quote(self, name: str, row: int) -> str:
        """The start of a message about one cell."""
        return f"{self._place(row)}, column {self.find(name)!r}: {self._column(name)[row][:60]!r}"

    def _parse(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        if name not in self._marks:
            self._marks[name] = self._decimal_mark(name)
        return self._column(name).parse(self._marks[name])

    def _decimal_mark(self, name: str) -> str:
        """The column's own evidence decides, then the rest of the file's. A true ambiguity is never guessed."""
        cells = self._column(name)
        if not cells.holds("[.,]"):
            return "."
        if mark := self._decimal or decimal_mark_of(_seldom_repeated(cells)):
            return mark
        row = next((row for row, cell in enumerate(cells) if is_ambiguous(cell)), None)
        if row is None:
            return "."
        if len(self._marks_in_file) == 1:
            return next(iter(self._marks_in_file))
        usual = "," if self._delimiter == ";" else "."  # semicolons are there to leave the comma to the numbers
        if usual in cells[row]:
            return usual
        raise DataError(
            f"{self._quote(name, row)} may have a decimal mark or a thousands separator, and nothing in the file "
            "shows which. Set the option decimal to '.' or ','."
        )

    @cached_property
    def _marks_in_file(self) -> set[str]:
        samples = (list(islice(x, _SAMPLE_ROWS)) for x in self._cells.values() if not isinstance(x, NumberCells))
        numeric = (cells for cells in samples if 2 * sum(map(is_number, cells)) > sum(map(bool, cells)))
        return {mark for cells in numeric if (mark := decimal_mark_of(cells))}


def _seldom_repeated(cells: Cells) -> Iterator[str]:
    return (cell for block in cells.blocks() for cell in dict.fromkeys(block))
