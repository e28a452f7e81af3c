"""The `data` section: where the rows come from, and which of them are held out."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from netbuilder.config import folds
from netbuilder.config.objects import Range, Share, Whole, arguments_in, construct, type_of
from netbuilder.config.registry import type_hint
from netbuilder.config.tree import Node
from netbuilder.data import Table, TableEncoding, load_fashion_mnist, read_array, read_npz, read_table
from netbuilder.data.columns import NumericColumn
from netbuilder.data.encoding import IGNORED
from netbuilder.data.frames import as_table
from netbuilder.data.numbers import MISSING, is_number
from netbuilder.data.rows import samples_of
from netbuilder.data.table import name_key, warn
from netbuilder.errors import DataError, NetBuilderError

DATA, LABEL = "data", "label"
FORMAT_OPTIONS = ("delimiter", "decimal", "encoding", "header", "day_first", "sheet")

Split = dict[str, np.ndarray]
Amount = Whole | Share
"""A number of rows, or a share of them."""

_FEWEST_ROWS_TO_SPLIT, _FEW_VALUES = 50, 20
_USUAL_SHARE, _MOST_HELD_OUT = 0.1, 10_000


@dataclass(frozen=True)
class Data:
    """The splits "train" and, where there are any, "validation" and "test"."""

    splits: dict[str, Split]
    target: str | None = LABEL
    encoding: TableEncoding | None = None

    @property
    def train(self) -> Split:
        return self.splits["train"]

    @property
    def rows(self) -> int:
        return rows_in(self.train)

    @property
    def members(self) -> int:
        """How many copies of the net there are: one for each fold of an ensemble."""
        return self.train[folds.WEIGHTS].shape[1] if self.encoding and folds.WEIGHTS in self.train else 1

    @property
    def embeds(self) -> bool:
        """Whether the input is for `embed_columns`."""
        return self.encoding is not None and self.encoding._embeds

    @functools.cached_property
    def classes(self) -> int | None:
        """How many classes there are, if the target holds their indices."""
        if self.encoding is not None:
            return None if self.encoding.classes is None else len(self.encoding.classes)
        if self.target is None or self.train[self.target].dtype.kind not in "iub" or self.train[self.target].ndim != 1:
            return None
        return 1 + max(int(split[self.target].max()) for split in self.splits.values())

    @property
    def outputs(self) -> int | None:
        """The width of a net's last layer."""
        return None if self.target is None else self.classes or math.prod(self.train[self.target].shape[1:])

    def describe(self) -> str:
        sizes = ", ".join(f"{rows_in(split):,} {name}" for name, split in self.splits.items())
        name = self.encoding.target_column if self.encoding else self.target
        task = f"has {self.classes:,} classes" if self.classes else "is a number"
        return (
            f"{sizes} rows"
            + f", in {self.members} folds" * (self.members > 1)
            + (f"; the target {name!r} {task}" if name else "")
        )

    def sample(self, rows: int = 256) -> Split:
        """Training rows from all over the data, which may be sorted."""
        return _take(self.train, np.linspace(0, self.rows - 1, min(rows, self.rows)).astype(np.int64))

    def checksum(self) -> str:
        """Tells whether a run goes on with the rows that it began with."""
        total = 0
        for name in ("train", "validation"):
            for _, array in sorted(self.splits.get(name, {}).items()):
                total = zlib.crc32(np.ascontiguousarray(array).data, total)
        return f"{total:08x}"


def rows_in(split: Split) -> int:
    return len(next(iter(split.values())))


def _take(split: Split, rows: np.ndarray) -> Split:
    return split if len(rows) == rows_in(split) else {name: array[rows] for name, array in split.items()}


@dataclass(frozen=True, kw_only=True)
class Source:
    """The split depends on `seed` alone, so that runs with other training seeds are judged on the same rows."""

    seed: Whole = 0

    def load(self, encoding: TableEncoding | None = None, preferred: TableEncoding | None = None) -> Data:
        """Read the data. A table is encoded by `encoding`; or else by the `preferred` one, if that has its columns."""
        raise NotImplementedError

    def _divide(self, rows: int, labels: Any, validation: Any, test: Any = None) -> dict[str, np.ndarray]:
        """The rows of each split, in the file's order. Each class has its share of them, and some row to train on."""
        if validation is None:
            validation = 0 if rows < _FEWEST_ROWS_TO_SPLIT else min(round(rows * _USUAL_SHARE), _MOST_HELD_OUT)
        order = self._order(rows, labels)
        parts = {}
        for name, amount in (("test", test), ("validation", validation)):
            if isinstance(amount, int | float) and amount:
                count = amount if isinstance(amount, int) else max(1, round(rows * amount))
                if count >= len(order):
                    raise DataError(f"data.{name} holds out {count:,} of {len(order):,} rows. Leave some to train on.")
                parts[name], order = np.sort(order[:count]), order[count:]
        return {"train": np.sort(order), **parts}

    def _order(self, rows: int, labels: Any) -> np.ndarray:
        """The rows, shuffled so that each class is spread evenly among them."""
        order = np.random.RandomState(self.seed % 2**32).permutation(rows)  # NumPy keeps this stream for ever
        if labels is None:
            return order
        _, classes, counts = np.unique(np.asarray(labels)[order], return_inverse=True, return_counts=True)
        ranks = np.empty(rows)
        ranks[np.argsort(classes, kind="stable")] = np.arange(rows) - np.repeat(np.cumsum(counts) - counts, counts)
        places = np.where(ranks == counts[classes] - 1, 1, (ranks + 0.5) / counts[classes])
        return order[np.argsort(places, kind="stable")]


@dataclass(frozen=True, kw_only=True)
class Csv(Source):
    """A table in any file that `read_table` reads."""

    path: Path
    target: str
    validation: Amount | Path | None = None
    test: Amount | Path | None = None
    folds: Annotated[int, Range(2, 32)] | None = None
    task: Literal["classification", "regression"] | None = None
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    dates: Sequence[str] = ()
    text: Sequence[str] = ()
    ignore: Sequence[str] = ()
    keep_totals: bool = False
    embed: bool = False
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    header: bool | None = None
    day_first: bool | None = None
    sheet: str | None = None

    def load(self, encoding: TableEncoding | None = None, preferred: TableEncoding | None = None) -> Data:
        return self.prepare(None, encoding, preferred)

    def prepare(self, frame: Any, encoding: TableEncoding | None, preferred: TableEncoding | None) -> Data:
        """As `load`; but a `frame` stands in for the file at `path`."""
        options = {key: getattr(self, key) for key in FORMAT_OPTIONS}
        table = self._samples(frame, options, encoding)
        labels = self._strata(table)
        is_out_of_fold = self.folds is not None and self.validation is None
        parts = self._divide(len(table), labels, 0 if is_out_of_fold else self.validation, self.test)
        encoding = encoding or self._fit(table, parts["train"], preferred)
        whole = {DATA: encoding.features(table), LABEL: encoding.targets(table)}
        del table  # the cells take more memory than the splits
        splits = {name: _take(whole, rows) for name, rows in parts.items()}
        for name, path in (("validation", self.validation), ("test", self.test)):
            if isinstance(path, Path):
                splits[name] = encoded(encoding.read(path, **options), encoding)
        if self.folds is not None:
            splits = {name: {**x, folds.WEIGHTS: folds.alike(rows_in(x), self.folds)} for name, x in splits.items()}
            splits |= self._folded(splits["train"], self.folds, None if labels is None else labels[parts["train"]])
        return Data(splits, LABEL, encoding)

    def _samples(self, frame: Any, options: dict[str, Any], encoding: TableEncoding | None) -> Table:
        if frame is None:
            table = read_table(self.path, columns=[self.target], **options)
        else:
            table = as_table(frame, decimal=self.decimal, day_first=self.day_first)
        if encoding is not None:
            return encoding.labelled(table)
        are_classes = table.find(self.target) in map(table.find, self.categorical)
        return table._where(samples_of(table, self.target, MISSING if are_classes else (), self.keep_totals))

    def _strata(self, table: Table) -> np.ndarray | None:
        """Each row's class, numbered as they first appear, so that their spelling cannot move the split."""
        cells = table._column(self.target)
        if self.task == "regression":
            return None
        may_be_amount = self.task is None and is_number(cells[0])
        if may_be_amount and len(set(cells.block(0))) > _FEW_VALUES:
            return None
        classes, labels = cells.distinct()
        return None if may_be_amount and len(classes) > _FEW_VALUES else labels

    def _fit(self, table: Table, rows: np.ndarray, preferred: TableEncoding | None) -> TableEncoding:
        choices = {key: getattr(self, key) for key in ("task", "categorical", "numeric", "dates", "text", "ignore")}
        fresh = TableEncoding.fit(
            table, self.target, rows=rows, keep_totals=self.keep_totals, embed=self.embed, **choices
        )
        if preferred is not None and _can_stand_in(preferred, fresh):
            return preferred
        if preferred is not None:
            warn(f"{self.path} has other columns or classes than the table that train.init has learnt from.")
        return fresh

    def _folded(self, train: Split, members: int, labels: np.ndarray | None) -> dict[str, Split]:
        """The training rows, weighted by their folds; and, unless others are named, the same rows for validation."""
        rows = rows_in(train)
        if rows < members:
            raise DataError(f"data.folds is {members}, but there are only {rows} rows to train on.")
        order, fold_of = self._order(rows, None), np.empty(rows, np.int8)
        fold_of[order if labels is None else order[np.argsort(labels[order], kind="stable")]] = (
            np.arange(rows) % members
        )
        splits = {"train": {**train, folds.WEIGHTS: folds.trained_on(fold_of, members)}}
        if self.validation is None:
            chosen = np.sort(order[:_MOST_HELD_OUT])
            splits["validation"] = {**_take(train, chosen), folds.WEIGHTS: folds.held_out(fold_of[chosen], members)}
        return splits


def _can_stand_in(earlier: TableEncoding, fresh: TableEncoding) -> bool:
    def kinds(encoding: TableEncoding) -> set[tuple[str, type]]:
        return {(name_key(each.name), type(each)) for each in (*encoding._inputs, encoding._target)}

    same_columns = kinds(earlier) == kinds(fresh)
    if earlier._version == 1:  # it took dates, codes and counters for other things, and left text out
        names = {name for name, _ in kinds(earlier)}
        present = {name_key(name) for name, what in fresh.describe().items() if not what.endswith(IGNORED)}
        amounts = {each for each in kinds(fresh) if each[1] is NumericColumn}
        same_columns = names <= present and amounts <= kinds(earlier) and bool(earlier.classes) == bool(fresh.classes)
    same_target = name_key(earlier.target_column) == name_key(fresh.target_column)
    has_classes = set(fresh.classes or ()) <= set(earlier.classes or ())
    return same_target and same_columns and has_classes and earlier._embeds == fresh._embeds


def encoded(table: Table, encoding: TableEncoding) -> Split:
    """The rows that can be scored."""
    table = encoding.labelled(table)
    return {DATA: encoding.features(table), LABEL: encoding.targets(table)}


Files = Path | Mapping[str, Path]
"""An .npz file, or a file for each input."""


@dataclass(frozen=True, kw_only=True)
class Arrays(Source):
    path: Files
    target: str | None = LABEL
    validation: Amount | Files | None = None
    test: Amount | Files | None = None

    def load(self, encoding: TableEncoding | None = None, preferred: TableEncoding | None = None) -> Data:
        whole = read_split(self.path, self.target)
        labels = whole[self.target] if self.target and Data({"train": whole}, self.target).classes else None
        parts = self._divide(rows_in(whole), labels, self.validation, self.test)
        splits = {name: _take(whole, rows) for name, rows in parts.items()}
        for name, files in (("validation", self.validation), ("test", self.test)):
            if isinstance(files, Path | Mapping):
                splits[name] = read_split(files, self.target)
        return Data(splits, self.target)


def read_split(files: Files, target: str | None) -> Split:
    """Arrays with one row for each sample. A target of single numbers gets the shape (rows, 1) of a net's output."""
    split = read_npz(files) if isinstance(files, Path) else {name: read_array(path) for name, path in files.items()}
    source = files if isinstance(files, Path) else ", ".join(map(str, files.values()))
    shapes = {name: array.shape for name, array in split.items()}
    if len({shape[:1] for shape in shapes.values()}) != 1 or not all(shape and shape[0] for shape in shapes.values()):
        raise DataError(f"{source}: each array needs one row for each sample, but the shapes are {shapes}.")
    if target is not None:
        if target not in split or len(split) < 2:
            raise DataError(f"{source} must hold an input and the target {target!r}, but has {list(split)}.")
        if split[target].dtype.kind == "f" and split[target].ndim == 1:
            split[target] = split[target][:, None]
    return split


@dataclass(frozen=True, kw_only=True)
class FashionMnist(Source):
    folder: Path | None = None
    validation: Amount = 5000
    download: bool = True

    def load(self, encoding: TableEncoding | None = None, preferred: TableEncoding | None = None) -> Data:
        train, test = load_fashion_mnist(self.folder, download=self.download)
        parts = self._divide(rows_in(train), train[LABEL], self.validation)
        return Data({**{name: _take(train, rows) for name, rows in parts.items()}, "test": test})


_SOURCES: dict[str, type] = {"csv": Csv, "arrays": Arrays, "fashion_mnist": FashionMnist}


def make_source(node: Node) -> Source:
    if node.value is None:
        raise node.error("The config needs a data section, as in data: {type: csv, path: table.csv, target: COLUMN}.")
    name = type_of(node)
    if name.value not in _SOURCES:
        raise name.error(f"There is no data of the type {name.describe()}.{type_hint(name.value, _SOURCES)}")
    return construct(_SOURCES[name.value], arguments_in(node), f"Data of the type {name.value}")


@contextlib.contextmanager
def located(section: Node) -> Iterator[None]:
    """Give its place in the config to an error about one of its values: a file, a column or an option."""
    try:
        yield
    except NetBuilderError as error:
        message = str(error)
        for key, entry in arguments_in(section).mapping().items():
            for node in entry.children or [entry]:
                text = node.text or str(node.value)
                signs = (f"no column {text!r}", f"{Path(text).name}: there is no such file", f"data.{key} ")
                if message.startswith(f"{key}=") or any(sign in message for sign in signs):
                    raise node.error(message) from error
        raise


def describe_source(source: Source) -> dict[str, Any]:
    """The section that states `source` from any working folder."""

    def stated(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: stated(each) for key, each in value.items()}
        return value.resolve() if isinstance(value, Path) else value

    name = next(name for name, cls in _SOURCES.items() if type(source) is cls)
    fields = dataclasses.fields(source)
    changed = {each.name: value for each in fields if (value := getattr(source, each.name)) != each.default}
    return {"type": name, **stated(changed)}
