"""Find a CSV file's delimiter and header from its first rows."""

from __future__ import annotations

import csv
import io
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from netbuilder.data.numbers import MISSING, is_number
from netbuilder.data.table import name_key

# On a tie the comma loses, because it may be a decimal mark.
_DELIMITERS = "\t;|,"
SAMPLE_ROWS = 200
_BUFFER_CHARACTERS = 1 << 16


class Row(NamedTuple):
    """The cells of one record, and the line on which it starts."""

    line: int
    cells: list[str]

    @property
    def extent(self) -> int:
        """How many cells there are, up to the last that is not empty."""
        return next((end for end in range(len(self.cells), 0, -1) if self.cells[end - 1]), 0)


def lines_of(text: str) -> Iterator[str]:
    """The lines, with their ends. One buffer for all of the text would take four bytes a character."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + _BUFFER_CHARACTERS) + 1 or len(text)
        yield from io.StringIO(text[start:end])
        start = end


def sample_rows(text: str, delimiter: str) -> list[Row]:
    """The first rows that are not empty. Bad quoting is left for the full reading to report."""
    reader = csv.reader(islice(lines_of(text), 10 * SAMPLE_ROWS), delimiter=delimiter, skipinitialspace=True)
    rows, line = [], 1
    with suppress(csv.Error):
        for record in reader:
            if any(cells := [cell.strip() for cell in record]):
                rows.append(Row(line, cells))
            if len(rows) == SAMPLE_ROWS:
                break
            line = reader.line_num + 1
    return rows


def find_delimiter(text: str, expected: Collection[str]) -> str:
    """The delimiter that reveals the expected names, and then splits the most rows into equally many cells."""
    keys = _keys(expected)

    def merit(delimiter: str) -> tuple[int, int]:
        rows = sample_rows(text, delimiter)
        widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        return max((len(keys & _keys(row.cells)) for row in rows), default=0), max(widths.values(), default=0)

    merits = {delimiter: merit(delimiter) for delimiter in _DELIMITERS}
    best = max(merits, key=merits.__getitem__)
    if best == "," and _is_one_column_of_numbers(sample_rows(text, ";")):
        return ";"
    if merits[best][1]:
        return best
    spaced = sample_rows(text, " ")
    is_spaced = merit(" ")[0] >= merits[best][0] and any(sum(map(is_number, row.cells)) > 1 for row in spaced)
    return " " if is_spaced else ","


def find_named_row(rows: list[Row], expected: Collection[str]) -> Row | None:
    """The header, if the expected names give it away. A title above it or a value below may equal a name too."""
    keys, start = _keys(expected), find_first_row(rows).line
    named = [row for row in rows if keys & _keys(row.cells)]

    def merit(row: Row) -> tuple[int, bool, bool]:
        return len(keys & _keys(row.cells)), not any(map(is_number, row.cells)), row.line >= start

    return max(named, key=merit, default=None)


def find_first_row(rows: list[Row]) -> Row:
    """The first row of the table itself, below any title: the first that is about as full as most."""
    extents = Counter(row.extent for row in rows)
    usual = max(extents, key=lambda extent: (extents[extent], extent))
    return next((row for row in rows if row.extent >= usual and 2 * sum(map(bool, row.cells)) > usual), rows[0])


def looks_like_data(first: Row, rows: list[Row]) -> bool:
    """Whether the first row has a number or a gap wherever the rows below have a number, so that it is no header."""
    names = first.cells[not first.cells[0] : first.extent]
    if names == [str(index) for index in range(len(names))]:
        return False  # the names that pandas gives by default, perhaps after its unnamed index
    below = list(islice((row for row in rows if row.line > first.line), 20))
    numeric = [
        cell
        for index, cell in enumerate(first.cells)
        if cell.lower() not in MISSING
        and 2 * sum(is_number(row.cells[index]) for row in below if index < len(row.cells)) >= len(below)
    ]
    return bool(numeric) and all(map(is_number, numeric))


def with_data_above(first: Row, rows: list[Row]) -> Row:
    """Where the data begins that `first` is part of. Rows with gaps may come before it, and are no title."""
    for row in reversed([row for row in rows if row.line < first.line]):
        if not (looks_like_data(row, rows) and (row.extent > 1 or len(row.cells) == len(first.cells))):
            break
        first = row
    return first


def _is_one_column_of_numbers(rows: list[Row]) -> bool:
    """Whether the commas are decimal marks: there is none in the one name, and only numbers follow it."""
    lines = [";".join(row.cells) for row in rows]
    has_name = bool(lines) and "," not in lines[0] and not is_number(lines[0])
    return has_name and any("," in line for line in lines) and all(map(is_number, lines[1:]))


def _keys(names: Collection[str]) -> set[str]:
    return {name_key(name.removeprefix("# ")) for name in set(names)}
