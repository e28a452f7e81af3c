"""The vocabulary and scaling that turn a table into a net's inputs, and its outputs back into the table's terms."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from netbuilder.data.columns import CategoricalColumn, Column, NumericColumn, column_from_dict, column_to_dict, warn
from netbuilder.data.csv_reader import read_csv
from netbuilder.data.files import FilePath
from netbuilder.data.numbers import MISSING, is_number
from netbuilder.data.table import Table, name_key
from netbuilder.errors import ArgumentError, DataError, ShapeError, did_you_mean
from netbuilder.limits import reserve

FORMAT_VERSION = 1

_MAX_CATEGORIES = 1000
_MAX_GUESSED_CLASSES = 20
_ROWS_TO_JUDGE = 20  # among fewer rows, values that never repeat say little
_ROW_NAME = re.compile(r"id|index|rowid|rownumber|#|unnamed:\d+")
_KEY_NAME = re.compile(r".*(?:[\s_.\-](?i:id)|[a-z]I[dD])")


@dataclass(frozen=True)
class TableEncoding:
    """Learnt from the training table by `fit`, saved with the model by `to_dict`, and applied to new files."""

    _inputs: tuple[Column, ...]
    _target: Column

    @classmethod
    def fit(
        cls,
        table: Table,
        target: str,
        *,
        task: str | None = None,
        categorical: Collection[str] = (),
        ignore: Collection[str] = (),
        rows: ArrayLike | None = None,
    ) -> TableEncoding:
        """Learn how to encode each column. Columns that only name the rows are left out, with a warning.

        Args:
            table: The training table.
            target: The column to predict.
            task: "classification" or "regression". By default text, and a few whole numbers, are classes.
            categorical: Columns to treat as categories, whatever they hold.
            ignore: Columns to leave out.
            rows: The training rows, if some are held out: only they set the scaling and the inputs' vocabulary.
        """
        if task not in (None, "classification", "regression"):
            raise ArgumentError(f"task={task!r} must be 'classification' or 'regression'.")
        target, forced, ignored = table.find(target), _find_all(table, categorical), _find_all(table, ignore)
        if target in ignored or (target in forced and task == "regression"):
            raise ArgumentError(f"The target {target!r} can be neither ignored nor, in a regression, categorical.")
        chosen = np.arange(len(table))[slice(None) if rows is None else np.asarray(rows)]
        if not chosen.size:
            raise ArgumentError("rows= chooses no row to learn from.")
        _refuse_units_row(table)
        output = _fit_target(table, target, "classification" if target in forced else task, chosen)
        names = [name for name in table.columns if name != target and name not in ignored]
        inputs = tuple(column for name in names if (column := _fit_input(table, name, name in forced, chosen)))
        if not inputs:
            raise DataError(f"{table.source} has no column to predict {target!r} from.")
        return cls(inputs, output)

    @property
    def input_columns(self) -> tuple[str, ...]:
        """The columns that a new file must have, in any order."""
        return tuple(column.name for column in self._inputs)

    @property
    def target_column(self) -> str:
        """The target's name, as the training file spelt it."""
        return self._target.name

    @property
    def width(self) -> int:
        """The number of inputs of the net."""
        return sum(column.width for column in self._inputs)

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The label of each class, or None for a regression."""
        return self._target.categories if isinstance(self._target, CategoricalColumn) else None

    def read(self, path: FilePath, **options: Any) -> Table:
        """Read a new file with `read_csv`, finding its header by the names learnt."""
        return read_csv(path, columns=(*self.input_columns, self.target_column), **options)

    def features(self, table: Table) -> np.ndarray:
        """The net's inputs, float32 of shape (rows, width). Columns are matched by name; others are not read."""
        taken: dict[str, str] = {}
        for name in self.input_columns:
            if (other := taken.setdefault(table.find(name), name)) != name:
                raise DataError(f"{table.source} needs both the columns {other!r} and {name!r}, spelt exactly so.")
        reserve(4 * len(table) * self.width, f"the {self.width:,} inputs for each row of {table.source}")
        features = np.zeros((len(table), self.width), np.float32)
        start = 0
        for column in self._inputs:
            column.encode(table, features[:, start : start + column.width])
            start += column.width
        return features

    def targets(self, table: Table) -> np.ndarray:
        """Class indices as int32 of shape (rows,), or standardised values as float32 of shape (rows, 1)."""
        name = self.target_column
        if isinstance(self._target, NumericColumn):
            values = self._target.standardise(table)
            _refuse_missing(table, name, np.isnan(values))
            return values.astype(np.float32)[:, None]
        indices = self._target.indices(table)
        for row in np.flatnonzero(indices < 0)[:1]:
            suggestion = did_you_mean(table.text(name)[row], self._target.categories)
            raise DataError(f"{table._quote(name, row)} is not one of the classes learnt.{suggestion}")
        return indices

    def decode(self, outputs: ArrayLike) -> np.ndarray:
        """One prediction a row: the label for class scores or indices, or the value in the target's own unit."""
        values = np.asarray(outputs)
        if isinstance(self._target, NumericColumn):
            if values.ndim == 0 or values.shape[1:] not in ((), (1,)):
                raise ShapeError(f"A regression has one output a row, and these outputs have shape {values.shape}.")
            return values.reshape(-1).astype(np.float64) * self._target.scale + self._target.mean
        count = self._target.width
        if values.ndim == 2 and values.shape[1] == count:
            for row in np.flatnonzero(np.isnan(values).any(axis=1))[:1]:
                raise DataError(f"The scores of row {row} are NaN, so they name no class.")
            values = values.argmax(axis=1)
        elif values.ndim != 1 or values.dtype.kind not in "iu" or ((values < 0) | (values >= count)).any():
            raise ShapeError(f"Expected scores of shape (rows, {count}), or class indices below {count}.")
        return np.array(self._target.categories)[values]

    def to_dict(self) -> dict[str, Any]:
        """A versioned description, in JSON's types."""
        inputs = [column_to_dict(column) for column in self._inputs]
        return {"version": FORMAT_VERSION, "inputs": inputs, "target": column_to_dict(self._target)}

    @classmethod
    def from_dict(cls, description: Mapping[str, Any]) -> TableEncoding:
        """The inverse of `to_dict`."""
        try:
            if description["version"] == FORMAT_VERSION:
                return cls(tuple(map(column_from_dict, description["inputs"])), column_from_dict(description["target"]))
        except (KeyError, TypeError, ValueError) as error:
            raise DataError(f"The description of the table's encoding is damaged: {error!r}.") from error
        raise DataError(
            f"The table's encoding has version {description['version']!r}, and this netbuilder reads "
            f"version {FORMAT_VERSION}. Upgrade netbuilder."
        )


def _find_all(table: Table, names: Collection[str]) -> set[str]:
    return {table.find(name) for name in ([names] if isinstance(names, str) else names)}


def _numbers_or_none(table: Table, name: str) -> np.ndarray | None:
    """The values of a numeric column, or None for one of text. A stray word among numbers is an error."""
    values, text_rows = table._parse(name)
    numbers, words = int((~np.isnan(values)).sum()), len(text_rows)
    if 4 * words <= numbers or words <= min(2, numbers - 1):
        return table.numbers(name)
    if words < numbers:
        warn(f"{table._quote(name, text_rows[0])} is one of {words} words among numbers, so the column is categorical.")
    return None


def _refuse_units_row(table: Table) -> None:
    """Refuse a first row that has words in every column where the next rows have numbers."""
    heads = [table.text(name)[:4] for name in table.columns]
    tops = [cells[0] for cells in heads if len(cells) > 2 and all(map(is_number, cells[1:]))]
    if len(tops) > 1 and not any(map(is_number, tops)) and any(top.lower() not in MISSING for top in tops):
        raise DataError(f"{table.source}, line {table.lines[0]} looks like units or a second header. Remove it.")


def _refuse_missing(table: Table, name: str, missing: np.ndarray) -> None:
    for row in np.flatnonzero(missing)[:1]:
        hint = " Is it a row of totals?" if row == len(table) - 1 else " Is it a row of units?" if row == 0 else ""
        raise DataError(f"{table._quote(name, row)} leaves the target missing. Fill it in, or remove the row.{hint}")


def _fit_target(table: Table, name: str, task: str | None, rows: np.ndarray) -> Column:
    cells = table.text(name)
    _refuse_missing(table, name, np.array([not cell for cell in cells]))
    if task != "classification":
        values = table.numbers(name) if task == "regression" else _numbers_or_none(table, name)
        if values is not None:
            _refuse_missing(table, name, np.isnan(values))
            if task == "regression" or not _are_classes(name, values):
                return NumericColumn.fit(name, values[rows])
    if task is None and len(cells) >= _ROWS_TO_JUDGE and len(set(cells)) == len(cells):
        raise DataError(
            f"{table.source}: the target {name!r} never repeats (it starts with {cells[0][:60]!r}), so it cannot be "
            "learnt as classes. Choose another column; or, if it holds amounts, set the option task to regression."
        )
    column = CategoricalColumn.fit(name, cells)
    if column.width < 2:
        raise DataError(f"{table.source}: the target {name!r} is {cells[0]!r} in every row, so nothing can be learnt.")
    for label in column.categories:
        if label.lower() in MISSING - {"none", "-"}:
            warn(f"{table.source}: {label!r} in the target {name!r} is learnt as a class, not taken as missing.")
    return column


def _are_classes(name: str, values: np.ndarray) -> bool:
    if (values != np.round(values)).any():
        return False
    count = len(np.unique(values))
    return count <= max(2, min(_MAX_GUESSED_CLASSES, len(values) // 2)) or name_key(name) in ("label", "class")


def _is_key(name: str, cells: Collection[str]) -> bool:
    """As `customer_id` and `PassengerId` are, but not `lipid`, nor a measured `pipe ID`."""
    return len(cells) >= _ROWS_TO_JUDGE and bool(_KEY_NAME.fullmatch(name)) and all(map(str.isdigit, cells))


def _fit_input(table: Table, name: str, is_categorical: bool, rows: np.ndarray) -> Column | None:
    cells = table.text(name)
    if is_categorical:
        return CategoricalColumn.fit(name, (cells[row] for row in rows))
    distinct = len(set(cells))
    if distinct == len(cells) and (_ROW_NAME.fullmatch(name_key(name)) or _is_key(name, cells)):
        reason = "it only names the rows"
    elif (values := _numbers_or_none(table, name)) is not None:
        if not np.isnan(values[rows]).all():
            return NumericColumn.fit_input(name, values[rows])
        reason = "it has no values"
    elif len(cells) >= _ROWS_TO_JUDGE and 2 * distinct > len(cells):
        reason = f"its text hardly repeats ({distinct} values in {len(cells)} rows). To keep it, declare it categorical"
    else:
        return CategoricalColumn.fit(name, (cells[row] for row in rows), _MAX_CATEGORIES)
    warn(f"{table.source}: column {name!r} is left out, because {reason}.")
    return None
