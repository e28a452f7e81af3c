"""The cells of a CSV file, by column, with the line that each row came from."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from netbuilder.data.numbers import decimal_mark_of, is_ambiguous, is_number, parse_column
from netbuilder.errors import DataError, did_you_mean

_SAMPLE_ROWS = 1000


def name_key(name: str) -> str:
    """What spellings of one column's name share: `Petal Width`, `petal_width` and `PetalWidth` have one key."""
    return re.sub(r"[\s_.\-]+", "", unicodedata.normalize("NFKC", name).casefold()) or name


class Table:
    """Text cells under column names, as `read_csv` returns them.

    `columns` holds the names, `lines` the file's line of each row, and `source` the file's name.
    """

    def __init__(
        self,
        columns: Sequence[str],
        cells: Sequence[Sequence[str]],
        lines: Sequence[int],
        *,
        source: str,
        delimiter: str = ",",
        decimal: str | None = None,
    ) -> None:
        self.columns = tuple(columns)
        self.lines = lines
        self.source = source
        self._cells = dict(zip(columns, cells, strict=True))
        self._delimiter = delimiter
        self._decimal = decimal

    def __len__(self) -> int:
        return len(self.lines)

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
        return self._cells[self.find(name)]

    def numbers(self, name: str) -> np.ndarray:
        """A column as float64, with NaN where a value is missing. Text and infinities are errors."""
        values, text_rows = self._parse(name)
        if text_rows:
            raise DataError(
                f"{self._quote(name, text_rows[0])} is not a number, or not in this column's format. "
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

    def _quote(self, name: str, row: int) -> str:
        """The start of a message about one cell."""
        return f"{self.source}, line {self.lines[row]}, column {self.find(name)!r}: {self.text(name)[row][:60]!r}"

    def _parse(self, name: str) -> tuple[np.ndarray, list[int]]:
        return parse_column(self.text(name), self._decimal_mark(name))

    def _decimal_mark(self, name: str) -> str:
        """The column's own evidence decides, then the rest of the file's. A true ambiguity is never guessed."""
        cells = self.text(name)
        joined = "".join(cells)
        if "." not in joined and "," not in joined:
            return "."
        if mark := self._decimal or decimal_mark_of(cells):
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
        samples = (cells[:_SAMPLE_ROWS] for cells in self._cells.values())
        numeric = (cells for cells in samples if 2 * sum(map(is_number, cells)) > sum(map(bool, cells)))
        return {mark for cells in numeric if (mark := decimal_mark_of(cells))}
