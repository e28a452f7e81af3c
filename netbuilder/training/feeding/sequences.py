"""Inputs whose rows differ in length, and the order that puts rows of like length in one batch."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from netbuilder.errors import ArgumentError, DataError

_BATCHES_IN_A_POOL = 64
"""Rows are sorted by length only within pools, so that they meet other rows in each epoch."""


@dataclass(frozen=True, eq=False)
class Sequences:
    """Acts as an array of (rows, longest, ...). Picking rows pads them with `fill`, to the longest of those."""

    values: np.ndarray
    """The steps of all rows, one row after the other."""
    starts: np.ndarray
    lengths: np.ndarray
    fill: np.ndarray

    @classmethod
    def of(cls, name: str, rows: Sequence[np.ndarray], fill: Any) -> Sequences:
        if not isinstance(fill, Real | np.bool_) or math.isnan(fill):
            raise ArgumentError(f"pad[{name!r}] must be a number, not {fill!r}.")
        if not len(rows):
            raise DataError(f"The data is empty: {name!r} has no rows.")
        filled = [row for row in rows if row.ndim and len(row)] or rows[:1]  # An empty list has no type or width.
        for number, row in enumerate(rows):
            if not row.ndim or (len(row) and row.shape[1:] != filled[0].shape[1:]):
                raise DataError(
                    f"Row {number} of {name!r} has the shape {row.shape}, and another {filled[0].shape}. "
                    "pad= needs a list of arrays that differ in their first axis alone."
                )
        values = np.concatenate(filled)
        with np.errstate(all="ignore"):
            if values.dtype.kind != "f" and np.asarray(fill).astype(values.dtype) != fill:
                values = values.astype(np.result_type(values, np.asarray(fill)))
        lengths = np.array([len(row) for row in rows], np.int64)
        return cls(values, np.cumsum(lengths) - lengths, lengths, np.asarray(fill).astype(values.dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), max(int(self.lengths.max()), 1), *self.values.shape[1:])

    @property
    def ndim(self) -> int:
        return self.values.ndim + 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return self.padded(rows, rows)

    def padded(self, rows: slice | np.ndarray, among: slice | np.ndarray) -> np.ndarray:
        """These rows, as long as the longest `among` those. A batch of empty rows has one step of padding."""
        steps = np.arange(self.lengths[among].max(initial=1))
        is_real = steps < self.lengths[rows, None]
        batch = np.full((*is_real.shape, *self.values.shape[1:]), self.fill)
        batch[is_real] = self.values[(self.starts[rows, None] + steps)[is_real]]
        return batch


def by_length(rows: np.ndarray, sequences: Iterable[Sequences]) -> np.ndarray:
    return rows[np.argsort(sum(each.lengths[rows] for each in sequences), kind="stable")]


def like_batches(shuffled: np.ndarray, sequences: Sequence[Sequences], batch_size: int) -> np.ndarray:
    """Reorders shuffled rows into batches of like length, which come in random order. A short batch stays last."""
    count, pool = len(shuffled) // batch_size, batch_size * _BATCHES_IN_A_POOL
    full, rest = np.split(shuffled, [count * batch_size])
    pools = [by_length(full[start : start + pool], sequences) for start in range(0, len(full), pool)]
    batches = np.concatenate([full[:0], *pools]).reshape(count, batch_size)
    return np.concatenate([batches[np.argsort(shuffled[:count])].reshape(-1), rest])
