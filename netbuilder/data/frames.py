"""Tables whose columns have types: frames of pandas, Polars and Arrow."""

from __future__ import annotations

import datetime
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from netbuilder.data.cells import BLOCK_ROWS, Cells, NumberCells, spell_number
from netbuilder.data.csv_reader import require_distinct
from netbuilder.data.table import Table
from netbuilder.data.text import tidy
from netbuilder.errors import DataError

_LARGEST_EXACT_FLOAT = 2**53


def is_frame(value: Any) -> bool:
    """Whether it is a frame of pandas or Polars, or a table of Arrow. None of them is imported to tell."""
    return not isinstance(value, Table) and hasattr(value, "shape") and hasattr(value, "columns")


def as_table(frame: Any, source: str = "the frame", **formats: Any) -> Table:
    """A frame as the table that its CSV file would give. A `Table` stays as it is, and `formats` go to a new one."""
    if isinstance(frame, Table):
        return frame
    if not is_frame(frame):
        raise DataError(
            f"A table is a pandas or Polars frame, or what read_table or read_csv gives, not a {type(frame).__name__}."
        )
    return table_of_series(list(_series_of(frame)), frame.shape[0], source, **formats)


def table_of_series(columns: Sequence[tuple[Any, Any]], rows: int, source: str, **formats: Any) -> Table:
    """A table of named series or arrays."""
    if not rows:
        raise DataError(f"{source} has no rows.")
    names = [" ".join(spell(name).split()) or f"Unnamed: {index}" for index, (name, _) in enumerate(columns)]
    require_distinct(names, source)
    cells = [_cells_of(series) for _, series in columns]
    # Numbers that the user has made categories are codes.
    codes = [
        name
        for name, (_, series), column in zip(names, columns, cells, strict=True)
        if str(getattr(series, "dtype", "")) == "category" and isinstance(column, NumberCells)
    ]
    return Table(names, cells, np.arange(rows), source=source, row_word="row", categorical=codes, **formats)


def spell(value: Any) -> str:
    """One value of a frame or a workbook, as a cell of text."""
    if isinstance(value, str):
        return tidy(value).strip()
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return ""
    if isinstance(value, datetime.timedelta):
        return spell_number(value.total_seconds())
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return spell_number(value) if isinstance(value, numbers.Real) else str(value)  # type: ignore[arg-type]


def _series_of(frame: Any) -> Iterator[tuple[Any, Any]]:
    if hasattr(frame, "iloc"):  # an index with a name, such as a date, is a column in the frame's file too
        named = [name for name in frame.index.names if name is not None and name not in frame.columns]
        yield from ((name, frame.index.get_level_values(name)) for name in named)
        yield from frame.items()
    elif hasattr(frame, "column_names"):
        pairs = zip(frame.column_names, frame.columns, strict=True)
        yield from ((name, series) for name, series in pairs if not name.startswith("__index_level_"))
    else:
        yield from ((name, frame[name]) for name in frame.columns)


def _cells_of(series: Any) -> Cells:
    values = np.asarray(series)
    if values.ndim == 1 and values.dtype.kind in "iuf" and not _may_be_rounded(values):
        return NumberCells(values.copy())
    if isinstance(series, np.ndarray):
        return Cells(map(spell, series))
    sliced = getattr(series, "iloc", series)
    blocks = (sliced[start : start + BLOCK_ROWS] for start in range(0, len(values), BLOCK_ROWS))
    return Cells(spell(x) for block in blocks for x in (getattr(block, "to_pylist", None) or block.to_list)())


def _may_be_rounded(values: np.ndarray) -> bool:
    """Long integers with a gap among them come out as floats, which have lost their last digits."""
    return values.dtype.kind == "f" and bool((np.abs(values) > np.float64(_LARGEST_EXACT_FLOAT)).any())
