"""Turns what users hand over into arrays by blob name, and cuts those into batches."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.errors import ArgumentError, DataError, MissingBlobError, NetBuilderWarning, did_you_mean
from netbuilder.training.feeding.inputs import Input
from netbuilder.training.feeding.sequences import Sequences

Columns = dict[str, np.ndarray]
"""Until rows are taken from them, some may be `Sequences`."""
Inputs = Mapping[str, Input]
Reader = Callable[[Any, Inputs], Columns]
"""Takes these inputs from a table of the user's."""

NO_BATCH = "The data is empty: it gave no batch. A generator can be run through only once."
_PAD_ADVICE = " For sequences of different lengths, pass pad=."
_LARGEST_COPY = 1 << 28
"""An array in a slow layout is copied once if it has no more bytes than this."""


def is_table(data: object) -> bool:
    """Whether `data` maps names to arrays, as a dict, an `.npz` file and a pandas or Polars frame do."""
    return isinstance(data, Mapping) or _has_named_columns(data)


def _has_named_columns(data: object) -> bool:
    return hasattr(data, "columns") and hasattr(data, "to_numpy")


def is_stream(data: object) -> bool:
    """Whether `data` may yield batches. An array, or a pair of them, is a common slip and no such thing."""
    if isinstance(data, list | tuple) and data:
        return is_table(data[0])
    is_array = isinstance(data, np.ndarray | str | bytes)
    return callable(data) or (isinstance(data, Iterable) and not is_table(data) and not is_array)


def tables_of(data: Any) -> Iterator[Any]:
    """The one table that `data` is, or the batches that it yields."""
    batches = data() if callable(data) else data
    if not is_stream(batches):
        yield batches
        return
    count = 0
    for count, batch in enumerate(batches, 1):  # noqa: B007
        yield batch
    if not count:
        raise DataError(NO_BATCH)


def checked_pad(pad: Any, inputs: Collection[str]) -> dict[str, Any]:
    if not isinstance(pad, Mapping | None):
        raise ArgumentError(f'pad maps inputs to what they are padded with, as in {{"tokens": 0}}, but is {pad!r:.60}.')
    for name in map(str, pad or ()):
        if name not in inputs:
            raise ArgumentError(f"pad names {name!r}, which is no input of the net.{did_you_mean(name, inputs)}")
    return {str(name): fill for name, fill in (pad or {}).items()}


def columns_of(
    data: Any,
    needed: Inputs,
    known: Collection[str],
    pad: Mapping[str, Any] = {},
    frame_columns: Mapping[str, list[str]] = {},
) -> Columns:
    """The arrays for the `needed` inputs, not copied where they are arrays already. `known` keys may be there too.

    The inputs in `pad` become `Sequences`. A frame for one in `frame_columns` gives those columns, in that order.
    """
    if not is_table(data):
        example = ", ".join(f"{name!r}: ..." for name in needed)
        raise DataError(f"Data maps input blobs to arrays, as in {{{example}}}, but this is a {type(data).__name__}.")
    keys = {str(key): key for key in (data if isinstance(data, Mapping) else data.columns)}
    for name, blob in needed.items():
        if name not in keys:
            reader = f", which {blob.reader} reads" if blob.reader else ""
            hint = did_you_mean(name, keys.keys() - needed.keys()).replace("Did you mean", "Is it the key")
            raise MissingBlobError(f"The data has no {name!r}{reader}. Its keys are {list(keys)[:20]}.{hint}")
    if isinstance(data, Mapping):
        for name in keys:
            if name not in known and name not in needed:
                message = f"The data's key {name!r} is no input of the net, so it is not used."
                warnings.warn(message + did_you_mean(name, known), NetBuilderWarning, stacklevel=5)
    columns: dict[str, Any] = {}
    for name in needed:
        value = data[keys[name]]
        if name in pad:
            rows = [as_array(name, row) for row in value] if isinstance(value, Iterable) else [np.asarray(value)]
            columns[name] = Sequences.of(name, rows, pad[name])
        else:
            columns[name] = as_array(name, _in_order(name, value, frame_columns.get(name)))
    for name, blob in needed.items():
        if name in pad and blob.bags is not None:
            raise ArgumentError(f"{name!r} holds bags, which need no pad=. Pass its ids one bag after the other.")
        if blob.lists_ids and columns[name].ndim == 2:
            if blob.lengths in columns:
                columns[name] = _flat_bags(name, columns[name], blob.lengths, columns[blob.lengths])
            else:
                columns[name] = columns[name].reshape(-1)
    return columns


def column_names(value: Any) -> list[str] | None:
    """Those of a frame, unless they are only its numbering."""
    names = list(value.columns) if _has_named_columns(value) else []
    return names if names and all(isinstance(x, str) for x in names) and len(set(names)) == len(names) else None


def _in_order(name: str, value: Any, wanted: list[str] | None) -> Any:
    if wanted is None or (given := column_names(value)) in (None, wanted):
        return value
    if missing := [column for column in wanted if column not in given]:
        raise DataError(
            f"The frame for {name!r} has no column {missing[0]!r}, which the net was trained on."
            f"{did_you_mean(missing[0], set(given) - set(wanted))} To go by position, pass its .to_numpy()."
        )
    return value[wanted]


def as_array(name: str, value: Any) -> np.ndarray:
    """`value` as an array of real numbers."""
    if np.ma.is_masked(value):
        raise DataError(f"{name!r} is masked in row {np.argwhere(np.atleast_1d(value.mask))[0][0]}. Fill it first.")
    if hasattr(value, "toarray"):
        raise DataError(f"{name!r} is a sparse matrix. Pass its .toarray(), or batches of it from a generator.")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{name!r} is no array with rows of one shape: {error}{_PAD_ADVICE}") from error
    if array.dtype == object:
        array = _unboxed(name, array)
    if array.dtype.kind not in "fiub":
        advice = " netbuilder.data.TableEncoding turns text into numbers." if array.dtype.kind in "UST" else ""
        raise DataError(f"{name!r} must hold real numbers, but holds {array.dtype}.{advice}")
    if array.itemsize > 8:
        with np.errstate(over="ignore"):
            return array.astype(np.float64)
    return array


def _unboxed(name: str, array: np.ndarray) -> np.ndarray:
    """pandas gives objects for nullable or mixed columns, and for a column that holds an array in each row."""
    try:
        unboxed = np.array(array.tolist())
    except ValueError as error:
        raise DataError(f"The rows of {name!r} differ in shape.{_PAD_ADVICE}") from error
    if unboxed.dtype.kind not in "fiub":
        for index, value in np.ndenumerate(np.atleast_1d(array)):
            if np.asarray(value).dtype.kind not in "fiub":
                raise DataError(f"{name!r} has {value!r:.60} in row {index[0]}, which is no number that fits 64 bits.")
    return unboxed


def _flat_bags(name: str, table: np.ndarray, lengths_name: str, lengths: np.ndarray) -> np.ndarray:
    """Bags given as the rows of a table: the first `lengths[i]` entries of row i count."""
    width = table.shape[1]
    if lengths.shape != table.shape[:1]:
        raise unequal_rows({name: table, lengths_name: lengths})
    if (lengths == width).all():
        return table.reshape(-1)
    if (bad := np.flatnonzero(~((lengths >= 0) & (lengths <= width)))).size:
        raise DataError(f"{lengths_name!r} is {lengths[bad[0]]} in row {bad[0]}, but {name!r} has {width} in a row.")
    return table[np.arange(width) < lengths[:, None]]


def whole(columns: Columns, inputs: Inputs) -> Columns:
    """All rows as one batch."""
    is_ragged = any(isinstance(x, Sequences) for x in columns.values())
    return Dataset(columns, inputs).take(slice(None)) if is_ragged else columns


def stand_ins(
    forward: Iterable[ex.Instruction],
    held: Mapping[str, Any],
    inputs: Inputs,
    batch: Columns,
    sizes: Mapping[str, Any] = {},
    axis: int = 0,
) -> dict[str, g.Tensor]:
    """What a trace of `forward` on such a batch starts from. The inputs in `sizes` have that one along `axis`."""
    blobs = ex.placeholders({name: held[name] for name in ex.free_inputs(forward) if name in held})
    for name, x in batch.items():
        shape = (*x.shape[:axis], sizes[name], *x.shape[axis + 1 :]) if name in sizes else x.shape
        blobs[name] = inputs[name].cast(g.placeholder(name, shape, x.dtype))
    return blobs


def row_columns(columns: Mapping[str, Any], inputs: Inputs) -> dict[str, Any]:
    """Those with one row for each sample: neither scalars, nor the flat members of bags."""
    return {name: x for name, x in columns.items() if x.ndim and not inputs[name].is_flat(x)}


def unequal_rows(columns: Columns, cause: object = "") -> DataError:
    counts = ", ".join(f"{name!r} has {len(array) if array.ndim else 1}" for name, array in columns.items())
    advice = "Each needs one row for each sample; pass a setting that holds for all rows as a scalar."
    return DataError(f"The inputs differ in their number of rows: {counts}. {cause or advice}")


def count_rows(columns: Columns) -> int:
    """The rows of the last of some `row_columns`: the labels, where inputs are time-major."""
    for name, array in columns.items():
        if not len(array):
            raise DataError(f"The data is empty: {name!r} has no rows.")
    return len(next(reversed(columns.values()))) if columns else 1


def _require_full_bags(columns: Columns, inputs: Inputs) -> None:
    for name, array in columns.items():
        if (lengths := inputs[name].lengths) in columns and inputs[name].is_flat(array):
            if (bad := np.flatnonzero(~((columns[lengths] >= 0) & (columns[lengths] <= len(array))))).size:
                raise DataError(
                    f"{lengths!r} has the length {columns[lengths].flat[bad[0]]} in row {bad[0]}, but {name!r} has "
                    f"{len(array)} entries. {inputs[name].reader} reads them."
                )
            if (total := columns[lengths].sum(dtype=np.float64)) != len(array):
                raise DataError(
                    f"The lengths in {lengths!r} add up to {total:.0f}, but {name!r} has {len(array)} entries. "
                    f"{inputs[name].reader} reads them."
                )


class Dataset:
    """Arrays with one row for each sample, and bags of any size beside their lengths."""

    def __init__(self, columns: Columns, inputs: Inputs) -> None:
        self.columns, self.inputs = columns, inputs
        by_row = row_columns(columns, inputs)
        if len({len(array) for array in by_row.values()}) > 1:
            raise unequal_rows(by_row)
        self.rows = count_rows(by_row)
        _require_full_bags(columns, inputs)
        self.bags = {name: self._lengths_of(name, by_row) for name, x in columns.items() if inputs[name].is_flat(x)}
        """The size of each row's bag, for each flat array."""
        self.uneven = [name for name, lengths in self.bags.items() if (lengths != lengths[0]).any()]
        """The flat arrays whose bags differ in size."""
        self.sequences: dict[str, Sequences] = {name: x for name, x in by_row.items() if isinstance(x, Sequences)}

    def _lengths_of(self, name: str, by_row: Columns) -> np.ndarray:
        if (lengths := self.inputs[name].lengths) is None:
            if len(self.columns[name]) % self.rows:
                raise unequal_rows({**by_row, name: self.columns[name]})
            return np.broadcast_to(np.int64(len(self.columns[name]) // self.rows), self.rows)
        if (shape := self.columns[lengths].shape) != (self.rows,):
            raise DataError(f"{lengths!r} needs one length for each row, but its shape is {shape}.")
        return self.columns[lengths]

    @cached_property
    def starts(self) -> Columns:
        """Where each row's bag begins in each flat array."""
        return {name: np.cumsum(sizes, dtype=np.int64) - sizes.astype(np.int64) for name, sizes in self.bags.items()}

    def take(self, rows: slice | np.ndarray, among: np.ndarray | None = None) -> Columns:
        """The batch of these rows. If they are a part of the batch `among`, they are padded as that one is."""
        batch = {name: x[rows] if x.ndim and name not in self.bags else x for name, x in self.columns.items()}
        if among is not None:
            batch.update({name: x.padded(rows, among) for name, x in self.sequences.items()})
        for name, lengths in self.bags.items():
            sizes = lengths[rows].astype(np.int64)
            shifts = self.starts[name][rows] - (np.cumsum(sizes) - sizes)
            batch[name] = self.columns[name][np.repeat(shifts, sizes) + np.arange(sizes.sum())]
        return batch

    def gatherable(self, may_copy: bool = True) -> Columns | None:
        """The arrays in a form from which a plan can pick its own batch; None if there is none.

        Bags of one size are rows, and others stay flat. Of `Sequences` it has the values.
        """
        tables = self.columns | {name: x.values for name, x in self.sequences.items()}
        for name, lengths in self.bags.items():
            if name not in self.uneven:
                tables[name] = tables[name].reshape(self.rows, int(lengths[0]), *tables[name].shape[1:])
        for name, array in tables.items():
            is_plain = (
                array.dtype.isnative and array.flags.aligned and not any(s % array.itemsize for s in array.strides)
            )
            if not may_copy or (array.ndim and array.nbytes > _LARGEST_COPY):
                if not is_plain:
                    return None
            elif not (is_plain and (array.ndim == 0 or array[:1].flags.c_contiguous)):
                tables[name] = np.array(array, array.dtype.newbyteorder("="), order="C")
        return tables
