"""Read a table from whichever file holds it: CSV, Parquet or an Excel workbook."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

from netbuilder.data.csv_reader import check_options, find_start, parse_csv, table_of
from netbuilder.data.files import FilePath
from netbuilder.data.frames import as_table, spell
from netbuilder.data.layout import SAMPLE_ROWS, Row
from netbuilder.data.table import Table, warn
from netbuilder.data.text import read_content, text_of
from netbuilder.errors import ArgumentError, DataError, NetBuilderError, did_you_mean, require
from netbuilder.limits import reserve

_PARQUET, _ZIP = b"PAR1", b"PK\x03\x04"


def read_table(
    path: FilePath,
    *,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
    columns: Collection[str] = (),
    day_first: bool | None = None,
    sheet: str | None = None,
) -> Table:
    """Read a CSV, Parquet or .xlsx file, whatever its name. The last two need the `tables` extra.

    The arguments are those of `read_csv`. `sheet` names a workbook's sheet; by default it is the first that shows.
    Up to one row in 200 may have the wrong number of cells: its values count as missing, with a warning.
    """
    check_options(delimiter, decimal, header, day_first)
    formats: dict[str, Any] = {"decimal": decimal, "day_first": day_first}
    content = read_content(path)
    if content.startswith(_PARQUET):
        _refuse(path, "a Parquet file", delimiter=delimiter, encoding=encoding, header=header, sheet=sheet)
        return _parquet(content, path, formats)
    if content.startswith(_ZIP):
        _refuse(path, "a workbook", delimiter=delimiter, encoding=encoding)
        with _damage(path, "an .xlsx workbook"):
            rows = _sheet_rows(content, path, sheet)
            sample = list(islice(rows, SAMPLE_ROWS))
            first, has_header = find_start(sample, [columns] if isinstance(columns, str) else columns, header, path)
            width = max(len(row.cells) for row in sample)
            padded = (Row(line, cells + [""] * (width - len(cells))) for line, cells in chain(sample, rows))
            return table_of((row for row in padded if row.line >= first.line), has_header, path, **formats)
    _refuse(path, "a CSV file", sheet=sheet)
    text = text_of(content, path, encoding)
    del content  # or the bytes, the text and the cells would all be held at once
    return parse_csv(text, path, delimiter, header, columns, **formats)


def _refuse(path: FilePath, kind: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise ArgumentError(f"{name}={value!r} means nothing for {path}, which is {kind}. Leave it out.")


@contextmanager
def _damage(path: FilePath, kind: str) -> Iterator[None]:
    """The libraries have no one class for a faulty file."""
    try:
        yield
    except (NetBuilderError, MemoryError, Warning):
        raise
    except Exception as error:
        raise DataError(f"{path} is damaged, or is not {kind} ({error}). Save the table again.") from error


def _parquet(content: bytearray, path: FilePath, formats: dict[str, Any]) -> Table:
    parquet = require("pyarrow.parquet", "tables")
    with _damage(path, "a Parquet file"):
        file = parquet.ParquetFile(io.BytesIO(content))
        reserve(16 * file.metadata.num_rows * file.metadata.num_columns, f"reading {path}")
        return as_table(file.read(use_threads=False), str(path), **formats)


def _sheet_rows(content: bytearray, path: FilePath, name: str | None) -> Iterator[Row]:
    """The rows that are not empty. A formula gives the value that was saved with it, and is never run."""
    openpyxl = require("openpyxl", "tables")
    reserve(sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).infolist()), f"reading {path}")
    book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if name is None:
        name, *others = [title for title, sheet in sheets.items() if sheet.sheet_state == "visible"]
        if others:
            warn(f"{path}: the sheet {name!r} is read, and not {others}. Set the option sheet to choose.")
    elif name not in sheets:
        raise ArgumentError(f"sheet={name!r} is not among those of {path}, {list(sheets)}.{did_you_mean(name, sheets)}")
    sheets[name].reset_dimensions()  # some programs state a wrong size
    for line, values in enumerate(sheets[name].iter_rows(values_only=True), 1):
        if any(cells := [spell(value) for value in values]):
            yield Row(line, cells)
