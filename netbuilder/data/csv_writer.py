"""Write CSV that a spreadsheet cannot take for formulas."""

from __future__ import annotations

import csv
import io
import os
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import IO

from netbuilder.atomic import replacing
from netbuilder.data.files import FilePath
from netbuilder.errors import DataError

_FORMULA = re.compile(r"'*(?:[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_SIGNED_NUMBER = re.compile(r"[+-](?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
SINGLE_QUOTED = re.compile(r"'[^']*'")
"""A label as Weka writes it. Its first quote is no apostrophe of ours."""
_EXCEL_TEXT = re.compile(r'="([^"]*)"')


def write_csv(destination: FilePath | IO[str], header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a table to a text stream, or to a UTF-8 file that is replaced only once it is whole.

    Text that a spreadsheet would run as a formula gets an apostrophe in front, which `read_csv` takes off again.
    """
    lines = map(_format_row, chain([header], rows))
    if not isinstance(destination, (str, os.PathLike)):
        destination.writelines(lines)
        return
    try:
        with replacing(destination) as stream:
            stream.writelines(line.encode() for line in lines)
    except OSError as error:
        raise DataError(f"{destination} cannot be written: {error.strerror or error}.") from error


def unescape(cell: str) -> str:
    """A cell without the marks that keep it text in a spreadsheet: our apostrophe, or Excel's ="..."."""
    if cell.startswith("'") and _FORMULA.match(cell) and not SINGLE_QUOTED.fullmatch(cell):
        return cell[1:]
    quoted = _EXCEL_TEXT.fullmatch(cell)
    return quoted[1] if quoted else cell


def _escape(cell: object) -> object:
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _SIGNED_NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def _format_row(row: Iterable[object]) -> str:
    # The writer quotes a cell that holds a character of its line ending, so that has to include the carriage return.
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\r\n").writerow(map(_escape, row))
    return buffer.getvalue()[:-2] + "\n"
