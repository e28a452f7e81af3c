"""A table in pieces of a few rows."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from netbuilder.limits import reserve
from netbuilder.training.feeding.checks import RowNumbers
from netbuilder.training.feeding.sequences import Sequences, by_length
from netbuilder.training.feeding.tables import Columns, Dataset, Inputs, row_columns
from netbuilder.training.step.analysis import RowFacts

_PIECE_ELEMENTS, _LEAST_PIECE, _GREATEST_PIECE = 1 << 18, 64, 512
_PADDED_PIECE = 32


@dataclass(frozen=True)
class Cut:
    """Runs of `size` rows or, where inputs are padded, so many rows of like length."""

    data: Dataset
    size: int

    @classmethod
    def of(cls, columns: Columns, inputs: Inputs, batch_size: int | None) -> Cut | None:
        """None if the rows are few, or the inputs do not agree on their number."""
        by_row = row_columns(columns, inputs)
        if any(isinstance(x, Sequences) for x in by_row.values()):
            return cls(Dataset(columns, inputs), batch_size or _PADDED_PIECE)
        counts = {len(array) for array in by_row.values()}
        if len(counts) != 1 or (rows := counts.pop()) <= (batch_size or 2 * _LEAST_PIECE):
            return None
        fitting = _PIECE_ELEMENTS * rows // max(1, sum(array.size for array in columns.values()))
        size = batch_size or 1 << (min(max(fitting, _LEAST_PIECE), _GREATEST_PIECE).bit_length() - 1)
        return cls(Dataset(columns, inputs), size) if batch_size or rows > 2 * size else None

    def __len__(self) -> int:
        return -(-self.data.rows // self.size)

    def __iter__(self) -> Iterator[tuple[RowNumbers, Columns]]:
        """Each piece, with the number of its first row or those of all its rows."""
        for start in range(0, self.data.rows, self.size):
            rows = slice(start, start + self.size)
            if self.data.sequences:
                yield self._order[rows], self.data.take(self._order[rows])
            else:
                yield start, self.data.take(rows)

    @functools.cached_property
    def _order(self) -> np.ndarray:
        return by_length(np.arange(self.data.rows), self.data.sequences.values())

    @functools.cached_property
    def sample(self) -> Columns:
        """A full piece; where inputs are padded, that of the longest rows."""
        return self.data.take(self._order[-self.size :] if self.data.sequences else slice(self.size))

    def fits(self, facts: RowFacts) -> bool:
        """Whether the net is one and the same graph for all the rows, and for each piece."""
        rows = self.data.rows
        return all(facts.holds_for(max(count, 2)) for count in (rows, min(self.size, rows), rows % self.size or rows))

    def joined(self, pieces: Iterable[tuple[int, list[np.ndarray]]]) -> list[np.ndarray] | None:
        """The results for runs of rows, put together. None if they have no row for each row."""
        results, rows = list[np.ndarray](), self.data.rows
        for start, arrays in pieces:
            if not start:
                reserve(sum(array.nbytes // self.size * rows for array in arrays), f"The predictions for {rows:,} rows")
                results = [np.empty((rows, *array.shape[1:]), array.dtype) for array in arrays]
            for result, array in zip(results, arrays, strict=True):
                if array.shape != result[start : start + self.size].shape:
                    return None
                result[start : start + self.size] = array
        return results
