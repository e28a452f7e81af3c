"""The vocabulary and scaling that turn a table into a net's inputs, and its outputs back into the table's terms."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from netbuilder.data.columns import Amount, Bag, CategoricalColumn, Category, Column, Field, NumericColumn
from netbuilder.data.files import FilePath
from netbuilder.data.formats import read_table
from netbuilder.data.frames import as_table
from netbuilder.data.meaning import COUNTS_ROWS, Reader
from netbuilder.data.numbers import MISSING
from netbuilder.data.rows import samples_of
from netbuilder.data.stored import column_from_dict, column_to_dict
from netbuilder.data.table import Table, warn
from netbuilder.errors import ArgumentError, DataError, ShapeError, did_you_mean
from netbuilder.limits import reserve

FORMAT_VERSION = 2
IGNORED = "it is ignored"

TableLike = Any
"""A `Table`, or a frame of pandas, Polars or Arrow."""


@dataclass(frozen=True)
class TableEncoding:
    """Learnt from the training table by `fit`, saved with the model by `to_dict`, and applied to new tables.

    Wherever a method takes a table, it takes a pandas or Polars frame too.
    """

    _inputs: tuple[Column, ...]
    _target: NumericColumn | CategoricalColumn
    # The defaults are those of version 1, whose pickles lack these.
    _version: int = 1
    _embeds: bool = False
    _keeps_totals: bool = True
    _left_out: tuple[tuple[str, str], ...] = field(default=(), compare=False)

    @classmethod
    def fit(
        cls,
        table: TableLike,
        target: str,
        *,
        task: str | None = None,
        categorical: Collection[str] = (),
        ignore: Collection[str] = (),
        rows: ArrayLike | None = None,
        numeric: Collection[str] = (),
        dates: Collection[str] = (),
        text: Collection[str] = (),
        keep_totals: bool = False,
        embed: bool = False,
    ) -> TableEncoding:
        """Learn how to encode each column. Counters, totals and rows without a target are left out, with a warning.

        Args:
            table: The training table.
            target: The column to predict.
            task: "classification" or "regression". By default text, and a few whole numbers, are classes.
            categorical: Columns to treat as categories, whatever they hold.
            ignore: Columns to leave out.
            rows: The training rows, if some are held out: only they set the scaling and the inputs' vocabulary.
            numeric: Columns to treat as amounts, though they look like counters or codes.
            dates: Columns to treat as dates.
            text: Columns to treat as bags of words.
            keep_totals: Whether a row that adds up others is a sample all the same.
            embed: Whether `features` are for `embed_columns`. They then hold ids, which no other layer should read.
        """
        if task not in (None, "classification", "regression"):
            raise ArgumentError(f"task={task!r} must be 'classification' or 'regression'.")
        table = as_table(table)
        target = table.find(target)
        kinds = _declared(table, numeric=numeric, categorical=categorical, dates=dates, text=text, ignore=ignore)
        implied = {None: task, "categorical": "classification", "numeric": "regression"}
        if kinds.get(target) not in implied or task not in (None, implied[kinds.get(target)]):
            raise ArgumentError(f"The target {target!r} cannot be listed under {kinds[target]} for this task.")
        is_chosen = np.zeros(len(table), bool)
        is_chosen[slice(None) if rows is None else np.asarray(rows)] = True
        kept = samples_of(table, target, MISSING if kinds.get(target) == "categorical" else (), keep_totals)
        if not is_chosen[kept].any():
            raise ArgumentError("rows= chooses no row to learn from.")
        reader = Reader(table._where(kept), np.flatnonzero(is_chosen[kept]), embed)
        output = reader.target(target, implied[kinds.get(target)])
        fitted = _fit_inputs(reader, target, dict.fromkeys(table._categorical, "categorical") | kinds)
        inputs = tuple(column for column in fitted.values() if not isinstance(column, str))
        if not inputs:
            raise DataError(f"{table.source} has no column to predict {target!r} from.")
        left_out = tuple((name, reason) for name, reason in fitted.items() if isinstance(reason, str))
        return cls(inputs, output, FORMAT_VERSION, bool(embed), bool(keep_totals), left_out)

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
        if self._embeds:
            return sum(each.slots if isinstance(each, Bag) else 1 for each in self._fields)
        return sum(column.width for column in self._inputs)

    @property
    def _fields(self) -> list[Field]:
        return [each for column in self._inputs for each in column.fields]

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The label of each class, or None for a regression."""
        return self._target.categories if isinstance(self._target, CategoricalColumn) else None

    def describe(self) -> dict[str, str]:
        """What each column of the training table became, in words."""
        task = f"{len(self.classes):,} classes" if self.classes else "a number"
        described = {
            column.name: column.describe() + ", embedded" * (self._embeds and isinstance(column, CategoricalColumn))
            for column in self._inputs
        }
        left_out = {name: f"left out, because {reason}" for name, reason in self._left_out}
        return described | left_out | {self.target_column: f"the target, {task}"}

    def read(self, path: FilePath, **options: Any) -> Table:
        """Read a new file with `read_table`, finding its header by the names learnt."""
        return read_table(path, columns=(*self.input_columns, self.target_column), **options)

    def labelled(self, table: TableLike) -> Table:
        """The rows to train on or to score: those that have a target and are no totals. Warns of the others."""
        table = as_table(table)
        return table._where(samples_of(table, self.target_column, self.classes or (), self._keeps_totals))

    def features(self, table: TableLike) -> np.ndarray:
        """The net's inputs, float32 of shape (rows, width). Columns are matched by name; others are not read."""
        table = as_table(table)
        taken: dict[str, str] = {}
        for name in self.input_columns:
            if (other := taken.setdefault(table.find(name), name)) != name:
                raise DataError(f"{table.source} needs both the columns {other!r} and {name!r}, spelt exactly so.")
        reserve(4 * len(table) * self.width, f"the {self.width:,} inputs for each row of {table.source}")
        features = np.zeros((len(table), self.width), np.float32)
        if self._embeds:
            self._fill_compact(table, features)
            return features
        start = 0
        for column in self._inputs:
            column.encode(table, features[:, start : start + column.width])
            start += column.width
        return features

    def _fill_compact(self, table: Table, features: np.ndarray) -> None:
        """All amounts come first, then all categories, then the bags, so that a net takes each kind as one slice."""
        kinds = list(map(type, self._fields))
        starts = {Amount: 0, Category: kinds.count(Amount), Bag: len(kinds) - kinds.count(Bag)}
        for column in self._inputs:
            for kind, values in zip(map(type, column.fields), column.compact(table), strict=True):
                block = values.reshape(len(table), -1)
                features[:, starts[kind] : starts[kind] + block.shape[1]] = block
                starts[kind] += block.shape[1]

    def targets(self, table: TableLike) -> np.ndarray:
        """Class indices as int32 of shape (rows,), or standardised values as float32 of shape (rows, 1)."""
        table, name = as_table(table), self.target_column
        if isinstance(self._target, NumericColumn):
            values = self._target.standardise(table).astype(np.float32)[:, None]
            faulty = np.isnan(values[:, 0])
        else:
            values = self._target.indices(table)
            faulty = values < 0
        for row in np.flatnonzero(faulty)[:1]:
            cell, place = table._column(name)[row], table._quote(name, row)
            if cell.lower() in MISSING:
                raise DataError(f"{place} leaves the target missing. encoding.labelled(table) has the other rows.")
            raise DataError(f"{place} is not one of the classes learnt.{did_you_mean(cell, self.classes or ())}")
        return values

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
        described = {"version": self._version, "inputs": inputs, "target": column_to_dict(self._target)}
        if self._version == 1:
            return described
        return described | {"embed": self._embeds, "keep_totals": self._keeps_totals, "left_out": dict(self._left_out)}

    @classmethod
    def from_dict(cls, description: Mapping[str, Any]) -> TableEncoding:
        """The inverse of `to_dict`, for every version so far."""
        try:
            if (version := description["version"]) in (1, FORMAT_VERSION):
                inputs = tuple(map(column_from_dict, description["inputs"]))
                if not isinstance(target := column_from_dict(description["target"]), NumericColumn | CategoricalColumn):
                    raise ValueError("the target is neither numeric nor categorical")
                if version == 1:
                    return cls(inputs, target)
                embeds, keeps_totals = bool(description["embed"]), bool(description["keep_totals"])
                return cls(inputs, target, version, embeds, keeps_totals, tuple(dict(description["left_out"]).items()))
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise DataError(f"The description of the table's encoding is damaged: {error!r}.") from error
        raise DataError(
            f"The table's encoding has version {version!r}, and this netbuilder reads versions up to "
            f"{FORMAT_VERSION}. Upgrade netbuilder."
        )


def _declared(table: Table, **lists: Collection[str]) -> dict[str, Any]:
    """The list that each column is named in. To ignore a column wins over the others."""
    kinds: dict[str, str] = {}
    for kind, names in lists.items():
        for name in map(table.find, [names] if isinstance(names, str) else names):
            if kinds.get(name, kind) != kind != "ignore":
                raise ArgumentError(f"The column {name!r} is listed under both {kinds[name]} and {kind}. Choose one.")
            kinds[name] = kind
    return kinds


def _fit_inputs(reader: Reader, target: str, kinds: Mapping[str, Any]) -> dict[str, Column | str]:
    """Each column but the target, or the reason why it is left out."""
    names = [name for name in reader.table.columns if name != target and kinds.get(name) != "ignore"]
    fitted = {name: reader.input(name, kinds.get(name)) for name in names}
    if all(isinstance(column, str) for column in fitted.values()):  # as in a table of x and f(x)
        fitted |= {name: reader.input(name, "numeric") for name, reason in fitted.items() if reason == COUNTS_ROWS}
    for name, reason in fitted.items():
        if isinstance(reason, str):
            warn(f"{reader.table.source}: column {name!r} is left out, because {reason}.")
    return fitted | {name: IGNORED for name, kind in kinds.items() if kind == "ignore"}
