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
from typing import Any, Literal

import numpy as np

from netbuilder.config.objects import Share, Whole, arguments_in, construct, type_of
from netbuilder.config.registry import type_hint
from netbuilder.config.tree import Node
from netbuilder.data import Table, TableEncoding, load_fashion_mnist, read_array, read_csv, read_npz
from netbuilder.data.columns import warn
from netbuilder.data.numbers import is_number
from netbuilder.data.table import name_key
from netbuilder.errors import DataError, NetBuilderError

DATA, LABEL = "data", "label"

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
        return f"{sizes} rows" + (f"; the target {name!r} {task}" if name else "")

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
        order = np.random.RandomState(self.seed % 2**32).permutation(rows)  # NumPy keeps this stream for ever
        if labels is not None:
            _, classes, counts = np.unique(np.asarray(labels)[order], return_inverse=True, return_counts=True)
            ranks = np.empty(rows)
            ranks[np.argsort(classes, kind="stable")] = np.arange(rows) - np.repeat(np.cumsum(counts) - counts, counts)
            places = np.where(ranks == counts[classes] - 1, 1, (ranks + 0.5) / counts[classes])
            order = order[np.argsort(places, kind="stable")]
        parts = {}
        for name, amount in (("test", test), ("validation", validation)):
            if isinstance(amount, int | float) and amount:
                count = amount if isinstance(amount, int) else max(1, round(rows * amount))
                if count >= len(order):
                    raise DataError(f"data.{name} holds out {count:,} of {len(order):,} rows. Leave some to train on.")
                parts[name], order = np.sort(order[:count]), order[count:]
        return {"train": np.sort(order), **parts}


@dataclass(frozen=True, kw_only=True)
class Csv(Source):
    path: Path
    target: str
    validation: Amount | Path | None = None
    test: Amount | Path | None = None
    task: Literal["classification", "regression"] | None = None
    categorical: Sequence[str] = ()
    ignore: Sequence[str] = ()
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    header: bool | None = None

    def load(self, encoding: TableEncoding | None = None, preferred: TableEncoding | None = None) -> Data:
        options: dict[str, Any] = {key: getattr(self, key) for key in ("delimiter", "decimal", "encoding", "header")}
        table = read_csv(self.path, columns=[self.target], **options)
        cells = table.text(self.target)
        looks_like_classes = len(set(cells)) <= _FEW_VALUES or not is_number(cells[0])
        has_classes = self.task == "classification" or (self.task is None and looks_like_classes)
        # Classes are numbered as they first appear, so that their spelling cannot move the split.
        numbers: dict[str, int] = {}
        labels = [numbers.setdefault(cell, len(numbers)) for cell in cells] if has_classes else None
        parts = self._divide(len(table), labels, self.validation, self.test)
        if encoding is None:
            choices: dict[str, Any] = {"task": self.task, "categorical": self.categorical, "ignore": self.ignore}
            encoding = TableEncoding.fit(table, self.target, rows=parts["train"], **choices)
            if preferred is not None and _can_stand_in(preferred, encoding):
                encoding = preferred
            elif preferred is not None:
                warn(f"{self.path} has other columns or classes than the table that train.init has learnt from.")
        whole = encoded(table, encoding)
        splits = {name: _take(whole, rows) for name, rows in parts.items()}
        for name, path in (("validation", self.validation), ("test", self.test)):
            if isinstance(path, Path):
                splits[name] = encoded(encoding.read(path, **options), encoding)
        return Data(splits, LABEL, encoding)


def _can_stand_in(earlier: TableEncoding, fresh: TableEncoding) -> bool:
    def kinds(encoding: TableEncoding) -> set[tuple[str, str]]:
        described = encoding.to_dict()
        return {(name_key(each["name"]), each["type"]) for each in (*described["inputs"], described["target"])}

    same_target = name_key(earlier.target_column) == name_key(fresh.target_column)
    return same_target and kinds(earlier) == kinds(fresh) and set(fresh.classes or ()) <= set(earlier.classes or ())


def encoded(table: Table, encoding: TableEncoding) -> Split:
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
