"""Runs a list of steps on one batch that Python hands over, at the least cost for each call."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.errors import DataError, ShapeError
from netbuilder.training.feeding import checks
from netbuilder.training.feeding.inputs import Kind
from netbuilder.training.feeding.tables import Columns, Inputs, count_rows, require_full_bags, row_columns, unequal_rows
from netbuilder.training.state import CLOCK, State, hidden
from netbuilder.training.step import divergence

ROWS = hidden("rows")
"""The blob that says how many rows the batch has, as a float64."""

_serials = itertools.count()


@dataclass(eq=False)
class Routine:
    """Steps that read the net's inputs and `ROWS`, whatever their shapes and wherever the batch comes from."""

    steps: Sequence[ex.Instruction]
    inputs: Inputs
    keep: Collection[str]
    training: bool
    results: Sequence[str] = ()
    """Blobs that the caller reads after each run."""
    steady: Collection[str] = ()
    clock: ex.Clock = CLOCK
    pace: tuple[object, int] = (None, 1)
    """The batches of the last compiled epoch, and how many of them fit in one slice of time."""
    capacities: dict[str, tuple[int, bool]] = field(default_factory=dict)
    """For each flat input of bags: the size that is planned for, and whether batches have been seen to differ."""


def rows_step(count: int) -> ex.Instruction:
    def rows() -> g.Tensor:
        return g.constant(count, np.float64)

    return ex.inline(rows, [], [ROWS])


class BoundRoutine:
    """A routine, planned for batches of one shape and type. It owns the arrays that the batch is copied into."""

    def __init__(self, state: State, routine: Routine, batch: Columns, padded: bool) -> None:
        self.routine, self.padded, self.memory, self._store = routine, padded, state.memory, state.store
        by_row = row_columns(batch, routine.inputs)
        self.rows = count_rows(by_row)
        counts = {len(array) for array in by_row.values()}
        self._uneven = len(counts) > 1
        # Time-major nets have uneven inputs by right. Elsewhere a single row would broadcast in silence.
        if self._uneven and 1 in counts and not any(step.nested for step in routine.steps):
            raise unequal_rows(by_row)

        self._purpose = f"call {next(_serials)}"
        self._feeds = {name: hidden(self._purpose, name) for name in batch}
        self.results = [hidden(f"{self._purpose} result {place}", name) for place, name in enumerate(routine.results)]
        casts = [ex.inline(routine.inputs[name].checked_cast, [feed], [name]) for name, feed in self._feeds.items()]
        copies = [
            ex.inline(g.identity, [name], [result]) for name, result in zip(routine.results, self.results, strict=True)
        ]
        self.steps = [rows_step(self.rows), *casts, *routine.steps, *copies]
        self.runner = ex.Runner(
            self.steps,
            state.store,
            keep=[*routine.keep, *self.results],
            training=routine.training,
            threads=state.threads,
            steady=routine.steady,
            padded=padded,
            clock=routine.clock,
        )
        self.revision = state.revision
        """That of the state when the work on steady inputs was done."""
        self.keys = -1
        """How many keys the dicts that `refeed` takes have; none has -1."""
        self._views: list[tuple[str, np.ndarray]] = []
        self._version = -1

    def feed(self, batch: Columns) -> None:
        for name, array in batch.items():
            self.memory.put(self._feeds[name], array)

    def refeed(self, data: Any) -> bool:
        """Copy in the user's data if it is like the last, which has been looked at closely. Say whether it was."""
        if type(data) is not dict or len(data) != self.keys:
            return False
        if self._version != self.memory.version:
            self._views = [(name, self.memory[feed]) for name, feed in self._feeds.items()]
            self._version = self.memory.version
        for name, view in self._views:
            array = data.get(name)
            if type(array) is not np.ndarray or array.shape != view.shape or array.dtype != view.dtype:
                return False
            view[...] = array
        return True

    def run(self, rows: checks.RowNumbers = 0) -> None:
        """Run on what was fed last; `rows` says which of the user's rows those are."""
        try:
            self.runner.run()
        except (g.CheckError, ShapeError) as error:
            raise self._explained(error, rows) from error.__cause__

    def _explained(self, error: Exception, rows: checks.RowNumbers) -> Exception:
        batch = {name: self.memory[feed] for name, feed in self._feeds.items()}
        if not isinstance(error, g.CheckError):
            return unequal_rows(row_columns(batch, self.routine.inputs), error) if self._uneven else error
        try:
            for name, array in batch.items():
                checks.scan(self.routine.inputs[name], array, rows)
        except DataError as found:
            return found
        if divergence.is_guard(error.origin):
            return divergence.diagnose(self.steps, self._store, self.padded)
        return checks.locate(error, batch, self.routine.inputs, rows)

    def close(self) -> None:
        self.keys = -1
        self.runner.close()
        for name in (*self._feeds.values(), *self.results):
            self._store.pop(name, None)


def bind(state: State, routine: Routine, batch: Columns) -> BoundRoutine:
    """The call of `routine` for this batch, with the batch fed."""
    padded = _padded(routine, batch)
    arrays = batch if padded is None else padded
    key = (routine, padded is None, *((array.shape, array.dtype) for array in arrays.values()))
    call = state.cached(key, lambda: BoundRoutine(state, routine, arrays, padded is not None), not routine.keep)
    call.feed(arrays)
    return call


def _padded(routine: Routine, batch: Columns) -> Columns | None:
    """Once the number of ids varies, plan for a capacity and pad to it, so that few batches need a new plan."""
    flat = [name for name, x in batch.items() if routine.inputs[name].paddable and x.ndim == 1]
    if not flat or any(routine.inputs[name].lengths not in batch for name in flat):
        return None
    varies = any(
        routine.capacities.setdefault(name, (len(batch[name]), False)) != (len(batch[name]), False) for name in flat
    )
    if not varies or any(batch[name].min(initial=0) < 0 for name in flat if routine.inputs[name].kind is Kind.INDEX):
        return None
    require_full_bags(batch, routine.inputs)
    padded = dict(batch)
    for name in flat:
        array, (capacity, settled) = batch[name], routine.capacities[name]
        if len(array) > capacity or not settled:
            capacity = max(capacity, len(array)) * 9 // 8 + 16
            routine.capacities[name] = capacity, True
        target = routine.inputs[name].target(array.dtype)
        padded[name] = np.full(
            capacity, 0 if target.kind == "f" else -1, array.dtype if array.dtype.kind == "f" else target
        )
        padded[name][: len(array)] = array
    return padded
