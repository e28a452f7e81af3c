"""Read a CSV file as people really save it, or say which line stands in the way."""

from __future__ import annotations

import csv
import re
import warnings
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice, pairwise, zip_longest
from typing import Any

import numpy as np

from netbuilder.data import layout
from netbuilder.data.cells import Cells, in_blocks
from netbuilder.data.csv_writer import unescape
from netbuilder.data.files import FilePath
from netbuilder.data.layout import Row
from netbuilder.data.numbers import is_number
from netbuilder.data.table import Table, name_key, warn
from netbuilder.data.text import read_content, text_of
from netbuilder.errors import ArgumentError, DataError, NetBuilderWarning

_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*(?=\n)', re.IGNORECASE)
_ROWS_FOR_A_FAULT = 200


def read_csv(
    path: FilePath,
    *,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
    columns: Collection[str] = (),
    day_first: bool | None = None,
) -> Table:
    """Read a table from a text file, gzipped or not. What is left as None is told from the content.

    Args:
        path: The file.
        delimiter: The one character between cells.
        decimal: The decimal mark, "." or ",".
        encoding: The text's encoding, by Python's name for it.
        header: Whether a row of names comes first. Without one, the columns are `column1`, `column2` and so on.
        columns: Names that the header is expected to hold. They only help to find it below a title.
        day_first: Whether 01/02/2024 is the first of February, or the second of January.
    """
    check_options(delimiter, decimal, header, day_first)
    text = text_of(read_content(path), path, encoding)
    return parse_csv(text, path, delimiter, header, columns, strict=True, decimal=decimal, day_first=day_first)


def parse_csv(
    text: str, path: FilePath, delimiter: str | None, header: bool | None, columns: Collection[str], **formats: Any
) -> Table:
    """The table in a file's text. `formats` go to `table_of`."""
    expected = [columns] if isinstance(columns, str) else columns
    if hint := _EXCEL_HINT.match(text):
        text, delimiter = text[hint.end() :], delimiter or hint[1]
    delimiter = delimiter or layout.find_delimiter(text, expected)
    sample = layout.sample_rows(text, delimiter) or list(islice(_records(text, delimiter, 1, path), 1))
    first, has_header = find_start(sample, expected, header, path)
    return table_of(_records(text, delimiter, first.line, path), has_header, path, delimiter=delimiter, **formats)


def table_of(rows: Iterator[Row], has_header: bool, path: FilePath, strict: bool = False, **formats: Any) -> Table:
    """Gather rows, from the table's first on, into the columns that have a name or a cell.

    Unless `strict`, a rare row with too few or too many cells is all gaps, since no cell of it can be placed.
    """
    faults: list[str] = []
    first = next(rows)
    names = _names(first) if has_header else [""] * len(first.cells)
    columns, lines = [Cells() for _ in names], array("i")
    for block in in_blocks(_body(first, rows, has_header, path, faults)):
        lines.extend(row.line for row in block)
        # Rows may end in more or fewer empty cells than the header.
        transposed = zip_longest(*(row.cells for row in block), fillvalue="")
        for column in columns:
            column.add_block(next(transposed, ("",) * len(block)))
    if faults and (strict or len(faults) * _ROWS_FOR_A_FAULT > len(lines)):
        raise DataError(faults[0])
    if faults:
        warn(f"{faults[0]} Until then, all its values count as missing (such rows: {len(faults):,}).")
    if not lines:
        raise DataError(f"{path} has a header on line {first.line}, and no rows below it.")
    if len(names) == 1:
        _warn_of_blank_line(lines, columns[0], path)
    kept = [index for index, name in enumerate(names) if name or any(columns[index])]
    names = [names[index] or (f"Unnamed: {index}" if has_header else f"column{index + 1}") for index in kept]
    require_distinct(names, f"{path}, line {first.line}")
    return Table(names, [columns[index] for index in kept], np.asarray(lines), source=str(path), **formats)


def require_distinct(names: Iterable[str], place: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise DataError(f"{place}: {count} columns are named {name!r}. Give each a name of its own.")


def check_options(delimiter: str | None, decimal: str | None, header: bool | None, day_first: bool | None) -> None:
    if day_first is not None and not isinstance(day_first, bool):
        raise ArgumentError(f"day_first={day_first!r} must be True or False.")
    if delimiter is not None and (not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n\0'):
        raise ArgumentError(f"delimiter={delimiter!r} must be one character, and no quote or line break.")
    if decimal not in (None, ".", ","):
        raise ArgumentError(f"decimal={decimal!r} must be '.' or ','.")
    if header is not None and not isinstance(header, bool):
        raise ArgumentError(f"header={header!r} must be True or False. A title above the header is skipped by itself.")


def find_start(sample: list[Row], expected: Collection[str], header: bool | None, path: FilePath) -> tuple[Row, bool]:
    """The table's first row, and whether it is a header."""
    if not sample:
        raise DataError(f"{path} is empty.")
    if header is False:
        widest = len(layout.find_first_row(sample).cells)
        return layout.with_data_above(next(row for row in sample if len(row.cells) >= widest), sample), False
    if named := layout.find_named_row(sample, expected):
        return named, True
    first = layout.find_first_row(sample)
    is_data = layout.looks_like_data(first, sample)
    if is_data and not header:
        first = layout.with_data_above(first, sample)
    if (above := next((row for row in reversed(sample) if row.line < first.line), None)) and above.extent > 1:
        # A header may lack names. If it lacks their cells too, the rows below it are refused by line.
        is_as_wide = len(above.cells) == len(first.cells) <= above.extent + 1
        is_series = is_as_wide and len(first.cells) == 2 and not any(is_number(row.cells[-1]) for row in sample)
        if is_series or (is_data and (is_as_wide or not header)):
            return above, True
    if header or not is_data:
        return first, True
    warnings.warn(
        f"{path}, line {first.line} looks like data, not like a header, so the columns are named column1, column2 "
        "and so on. Set the option header to say which it is.",
        NetBuilderWarning,
        stacklevel=3,
    )
    return first, False


def _records(text: str, delimiter: str, line: int, path: FilePath) -> Iterator[Row]:
    """The rows from `line` on that are not empty."""
    if delimiter != " " and '" ' in text:  # columns aligned with spaces, which the parser forbids after a closing quote
        text = re.sub(rf'(?<!")" +(?={re.escape(delimiter)}|$)', '"', text, flags=re.MULTILINE)
    skipped = line - 1
    lines = islice(layout.lines_of(text), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    is_escaped = "'" in text or '="' in text
    empty, has_warned = None, False
    try:
        for record in reader:
            if not any(cells := list(map(str.strip, record))):
                empty = empty or (line if cells and line > skipped + 1 else None)
            else:
                if empty and not has_warned:  # among the rows, it may be a sample whose values are all missing
                    has_warned = True
                    warn(f"{path}, line {empty} has only empty cells, so it is skipped, as all such rows are.")
                yield Row(line, [unescape(cell) for cell in cells] if is_escaped else cells)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}, line {line}: a quote is not closed, or a cell is far too long ({error}). "
            'Within a quoted cell, write a quote twice: "a ""b"" c".'
        ) from error


def _names(header: Row) -> list[str]:
    names = [" ".join(cell.split()) for cell in header.cells]
    names[0] = names[0].removeprefix("# ")  # as numpy.savetxt writes a header
    return names


def _body(first: Row, rows: Iterator[Row], has_header: bool, path: FilePath, faults: list[str]) -> Iterator[Row]:
    """The rows of data: no comments, and no repeated header. One of the wrong width is emptied, and adds a fault."""
    width, opening = first.extent, first.cells[0].casefold()
    may_repeat = has_header and width > 1 and not all(map(is_number, filter(None, first.cells)))
    for row in rows if has_header else chain([first], rows):
        if width > 1 and row.cells[0].startswith(("#", "```")) and len(row.cells) < width:
            continue
        if may_repeat and row.cells[0].casefold() == opening and _spelling(row) == _spelling(first):
            continue
        if len(row.cells) < width or any(row.cells[len(first.cells) :]):
            found = len(row.cells) if len(row.cells) < width else row.extent
            advice = (
                "Complete the row with empty cells, or remove it."
                if found < width
                else "Put quotes around a cell that holds the delimiter, such as a number with a decimal comma."
            )
            faults.append(f"{path}, line {row.line} has {found} cells, but line {first.line} has {width}. {advice}")
            yield Row(row.line, [""] * width)
        else:
            yield row


def _warn_of_blank_line(lines: Iterable[int], cells: Cells, path: FilePath) -> None:
    """In a table of one column, that is how a spreadsheet saves an empty cell."""
    for (start, following), cell in zip(pairwise(lines), cells, strict=False):
        if (line := start + cell.count("\n") + 1) < following:
            warn(f"{path}, line {line} is empty, so it is skipped, as all such rows are. Write NA for a missing value.")
            return


def _spelling(row: Row) -> list[str]:
    return [name_key(cell) for cell in row.cells[: row.extent]]
