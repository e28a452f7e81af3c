"""Read a CSV file as people really save it, or say which line stands in the way."""

from __future__ import annotations

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice, pairwise, zip_longest

from netbuilder.data import layout
from netbuilder.data.columns import warn
from netbuilder.data.csv_writer import unescape
from netbuilder.data.files import FilePath
from netbuilder.data.layout import Row
from netbuilder.data.numbers import is_number
from netbuilder.data.table import Table, name_key
from netbuilder.data.text import read_text
from netbuilder.errors import ArgumentError, DataError, NetBuilderWarning
from netbuilder.limits import reserve

_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*(?=\n)', re.IGNORECASE)
_BYTES_PER_CELL = 80
_BYTES_PER_ROW = 250


def read_csv(
    path: FilePath,
    *,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
    columns: Collection[str] = (),
) -> Table:
    """Read a table from a text file, gzipped or not. What is left as None is told from the content.

    Args:
        path: The file.
        delimiter: The one character between cells.
        decimal: The decimal mark, "." or ",".
        encoding: The text's encoding, by Python's name for it.
        header: Whether a row of names comes first. Without one, the columns are `column1`, `column2` and so on.
        columns: Names that the header is expected to hold. They only help to find it below a title.
    """
    _check_options(delimiter, decimal, header)
    expected = [columns] if isinstance(columns, str) else columns
    text = read_text(path, encoding)
    if hint := _EXCEL_HINT.match(text):
        text, delimiter = text[hint.end() :], delimiter or hint[1]
    delimiter = delimiter or layout.find_delimiter(text, expected)
    lines = text.count("\n") + 1
    reserve(len(text) + (text.count(delimiter) + lines) * _BYTES_PER_CELL + lines * _BYTES_PER_ROW, f"reading {path}")

    sample = layout.sample_rows(text, delimiter) or list(islice(_records(text, delimiter, 1, path), 1))
    if not sample:
        raise DataError(f"{path} is empty.")
    first, has_header = _find_start(sample, expected, header, path)
    rows = list(_records(text, delimiter, first.line, path))
    names = _names(rows[0]) if has_header else [""] * len(rows[0].cells)
    body = _body(rows, has_header, path)
    if len(names) == 1:
        _warn_of_blank_line(body, path)
    kept, cells = _columns(names, body, first.line, path, has_header)
    return Table(kept, cells, [row.line for row in body], source=str(path), delimiter=delimiter, decimal=decimal)


def _check_options(delimiter: str | None, decimal: str | None, header: bool | None) -> None:
    if delimiter is not None and (not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n\0'):
        raise ArgumentError(f"delimiter={delimiter!r} must be one character, and no quote or line break.")
    if decimal not in (None, ".", ","):
        raise ArgumentError(f"decimal={decimal!r} must be '.' or ','.")
    if header is not None and not isinstance(header, bool):
        raise ArgumentError(f"header={header!r} must be True or False. A title above the header is skipped by itself.")


def _find_start(sample: list[Row], expected: Collection[str], header: bool | None, path: FilePath) -> tuple[Row, bool]:
    """The table's first row, and whether it is a header."""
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
    lines = islice(io.StringIO(text), skipped, None)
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


def _body(rows: list[Row], has_header: bool, path: FilePath) -> list[Row]:
    """The rows of data: no comments, and no header repeated where files were joined."""
    first = rows[0]
    width, opening = first.extent, first.cells[0].casefold()
    may_repeat = has_header and width > 1 and not all(map(is_number, filter(None, first.cells)))
    body = []
    for row in rows[1:] if has_header else rows:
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
            raise DataError(f"{path}, line {row.line} has {found} cells, but line {first.line} has {width}. {advice}")
        body.append(row)
    if not body:
        raise DataError(f"{path} has a header on line {first.line}, and no rows below it.")
    return body


def _warn_of_blank_line(body: list[Row], path: FilePath) -> None:
    """In a table of one column, that is how a spreadsheet saves an empty cell."""
    for row, following in pairwise(body):
        if (line := row.line + row.cells[0].count("\n") + 1) < following.line:
            warn(f"{path}, line {line} is empty, so it is skipped, as all such rows are. Write NA for a missing value.")
            return


def _spelling(row: Row) -> list[str]:
    return [name_key(cell) for cell in row.cells[: row.extent]]


def _columns(
    names: list[str], body: list[Row], line: int, path: FilePath, has_header: bool
) -> tuple[list[str], list[list[str]]]:
    """The names and cells of the columns that have either."""
    kept, columns = [], []
    transposed = zip_longest(*(row.cells for row in body), fillvalue="")
    for index, (name, cells) in enumerate(zip(names, transposed, strict=False)):  # either may end in empty cells
        if name or any(cells):
            kept.append(name or (f"Unnamed: {index}" if has_header else f"column{index + 1}"))
            columns.append(list(cells))
    for name, count in Counter(kept).items():
        if count > 1:
            raise DataError(f"{path}, line {line}: {count} columns are named {name!r}. Give each a name of its own.")
    return kept, columns
