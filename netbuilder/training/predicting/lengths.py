"""Cuts the results for a padded batch back to the length of each row."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.errors import NetBuilderError, ShapeError
from netbuilder.graph.measuring import AtSizes
from netbuilder.graph.sizes import is_free
from netbuilder.training.feeding.sequences import by_length
from netbuilder.training.feeding.tables import Columns, stand_ins
from netbuilder.training.predicting.cuts import Cut


class ResultLengths:
    """Traces with the padded lengths free. A size such as `time - 1` then says how much of a row is real.

    Args:
        run: Gives the results for a batch. It is called only where the trace cannot follow the lengths.
    """

    def __init__(
        self, forward: Sequence[ex.Instruction], cut: Cut, held: Mapping[str, Any], run: Callable[[Columns], list[Any]]
    ) -> None:
        data, batch = cut.data, cut.sample
        self._data, self._run = data, run
        self._lengths = [each.lengths for each in data.sequences.values()]
        self._sizes = sizes = g.FreeSizes({name: max(batch[name].shape[1], 2) for name in data.sequences})
        blobs = stand_ins(forward, held, data.inputs, batch, sizes.named, axis=1)
        try:
            self._blobs = ex.trace(forward, blobs, ex.Mode(training=False), held)
        except NetBuilderError:
            self._blobs = {}

    def joined(
        self, names: Sequence[str], pieces: Iterable[tuple[np.ndarray, Columns, list[np.ndarray]]]
    ) -> list[Any] | None:
        """The results in the caller's order, from the rows, inputs and results of each piece, if all have rows."""
        done: list[list[Any]] = [[] for _ in names]
        for rows, batch, results in pieces:
            if any(result.shape[:1] != rows.shape for result in results):
                return None
            for own, result in zip(done, results, strict=True):
                own.append((rows, {name: batch[name].shape[1] for name in self._sizes.named}, np.array(result)))
        return [self._rows_of(name, place, done[place]) for place, name in enumerate(names)]

    @functools.cached_property
    def _of_shortest(self) -> list[tuple[dict[str, int], list[g.Shape]]]:
        """The lengths of the shortest row and the shapes of its results, unless the net takes only one length."""
        batch = self._data.take(by_length(np.arange(self._data.rows), self._data.sequences.values())[:1])
        try:
            return [({name: batch[name].shape[1] for name in self._sizes.named}, [x.shape for x in self._run(batch)])]
        except ShapeError:
            return []

    def _rows_of(self, name: str, place: int, pieces: Sequence[tuple[np.ndarray, dict[str, int], np.ndarray]]) -> Any:
        """One array, or a list if the rows differ in length."""
        shape = self._blobs[name].shape[1:] if name in self._blobs else ()
        if not is_free(*shape) and (name not in self._blobs or self._sizes.pinned_names()):
            # The trace could not follow the lengths, so only the results themselves can show the axis.
            seen = [(padded, y.shape) for _, padded, y in pieces]
            if all(padded == seen[0][0] for padded, _ in seen):  # An axis may have that one length by chance.
                seen += [(padded, shapes[place]) for padded, shapes in self._of_shortest]
            fitting = (x for x in self._sizes.named if all(found[1:2] == (padded[x],) for padded, found in seen))
            shape = tuple(self._sizes[x] for x in list(fitting)[:1])
        if not is_free(*shape) and len({result.shape[1:] for _, _, result in pieces}) == 1:
            order = np.concatenate([numbers for numbers, _, _ in pieces])
            return np.concatenate([result for _, _, result in pieces])[np.argsort(order)]
        rows, cuts = {}, {}
        for numbers, _, result in pieces:
            for number, row in zip(numbers.tolist(), result, strict=True):
                lengths = tuple(int(each[number]) for each in self._lengths)
                if lengths not in cuts:
                    at = AtSizes(self._sizes, lengths)
                    cuts[lengths] = tuple(slice(max(at(size), 0) if is_free(size) else None) for size in shape)
                rows[number] = np.array(row[cuts[lengths]], order="C")
        return [rows[number] for number in sorted(rows)]
