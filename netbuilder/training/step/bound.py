"""Runs instructions on one batch that Python hands over, at the least cost for each call."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.errors import DataError, ShapeError
from netbuilder.training.feeding import checks
from netbuilder.training.feeding.tables import Columns, Inputs, count_rows, row_columns, unequal_rows
from netbuilder.training.state import CLOCK, State, hidden
from netbuilder.training.step import divergence

ROWS = hidden("rows")
"""The blob that says how many rows the batch has, as a float64."""

InputTypes = dict[str, tuple[g.Shape, np.dtype]]

_MOST_ACCEPTED = 1024
_serials = itertools.count()


@dataclass(eq=False)
class Routine:
    """Instructions that read the net's inputs and `ROWS`, whatever their shapes and wherever the batch comes from."""

    instructions: Sequence[ex.Instruction]
    inputs: Inputs
    keep: Collection[str]
    training: bool
    results: Sequence[str] = ()
    """Blobs that the caller reads after each run."""
    steady: Collection[str] = ()
    clock: ex.Clock = CLOCK


def rows_of(*fed: g.Tensor, inputs: Inputs) -> g.Tensor:
    """The value of `ROWS` for a batch."""
    by_row = row_columns(dict(zip(inputs, fed, strict=True)), inputs)
    return g.constant(next(reversed(by_row.values())).shape[0] if by_row else 1, np.float64)


class BoundRoutine:
    """A routine with its plans, for batches of any shape. It owns the arrays that a batch is copied into."""

    def __init__(self, state: State, routine: Routine) -> None:
        self.routine, self.memory, self._store = routine, state.memory, state.store
        purpose = f"routine {next(_serials)}"
        self._feeds = {name: hidden(purpose, name) for name in routine.inputs}
        self.results = [hidden(f"{purpose} result {place}", name) for place, name in enumerate(routine.results)]
        self.instructions = [
            ex.inline(functools.partial(rows_of, inputs=routine.inputs), self._feeds.values(), [ROWS]),
            *(ex.inline(routine.inputs[name].checked_cast, [feed], [name]) for name, feed in self._feeds.items()),
            *routine.instructions,
            *(ex.inline(g.identity, [name], [x]) for name, x in zip(routine.results, self.results, strict=True)),
        ]
        self.runner = ex.Runner(
            self.instructions,
            state.store,
            keep=[*routine.keep, *self.results],
            training=routine.training,
            threads=state.threads,
            steady=routine.steady,
            clock=routine.clock,
        )
        self.rows = 1
        """Of the latest batch."""
        self.revision = state.revision
        """That of the state when the work on steady inputs was done."""
        self.keys = -1
        """How many keys the dicts that `refeed` takes have; none has -1."""
        self._unfed: set[Any] = set()
        """Those that go to no input. Another in their place might be a blob from the middle of the net."""
        self._is_recurrent = any(instruction.nested for instruction in routine.instructions)
        self._views: list[tuple[str, np.ndarray]] = []
        self._version = -1
        self._accepted: dict[tuple[Any, ...], tuple[int, InputTypes]] = {}
        self._input_types: InputTypes = {}

    def feed(self, batch: Columns) -> None:
        inputs, self.keys = self.routine.inputs, -1
        by_row = row_columns(batch, inputs)
        self.rows = count_rows(by_row)
        # Time-major nets have uneven inputs by right. Elsewhere a single row would broadcast in silence.
        if not self._is_recurrent and len(counts := set(map(len, by_row.values()))) > 1 and 1 in counts:
            raise unequal_rows(by_row)
        for name, feed in self._feeds.items():
            self.memory.put(feed, batch[name])

    def accept(self, keys: Collection[Any], input_types: InputTypes) -> None:
        """Say that the latest batch came in a dict with these keys and ran whole, so `refeed` may take its like.

        `refeed` keeps `input_types` up to date.
        """
        if len(self._accepted) >= _MOST_ACCEPTED:
            self._accepted.clear()
        types = {name: (self.memory[feed].shape, self.memory[feed].dtype) for name, feed in self._feeds.items()}
        self.keys, self._unfed, self._input_types = len(keys), set(keys) - self._feeds.keys(), input_types
        self._accepted[tuple(types.values())] = self.rows, types

    def refeed(self, data: Any) -> bool:
        """Copy in the user's data if it is like some that has been looked at closely. Say whether it was."""
        if type(data) is not dict or len(data) != self.keys or (self._unfed and not self._unfed <= data.keys()):
            return False
        if self._version != self.memory.version:
            if len(self._accepted) > 1:
                return self._refeed_in_other_sizes(data)
            self._views = [(name, self.memory[feed]) for name, feed in self._feeds.items()]
            self._version = self.memory.version
        for name, view in self._views:
            array = data.get(name)
            if type(array) is not np.ndarray or array.shape != view.shape or array.dtype != view.dtype:
                return self._refeed_in_other_sizes(data)
            view[...] = array
        return True

    def _refeed_in_other_sizes(self, data: dict[str, Any]) -> bool:
        types = []
        for name in self._feeds:
            if type(array := data.get(name)) is not np.ndarray:
                return False
            types.append((array.shape, array.dtype))
        if (known := self._accepted.get(tuple(types))) is None:
            return False
        self.rows, version = known[0], self.memory.version
        self._input_types.update(known[1])
        for name, feed in self._feeds.items():
            self.memory.put(feed, data[name])
        if version == self.memory.version:  # The sizes have settled.
            self._views, self._version = [(name, self.memory[feed]) for name, feed in self._feeds.items()], version
        return True

    def run(self, rows: checks.RowNumbers = 0) -> None:
        """Run on what was fed last; `rows` says which of the user's rows those are."""
        try:
            self.runner.run()
        except (g.CheckError, ShapeError) as error:
            raise self._explained(error, rows) from error.__cause__

    def _explained(self, error: Exception, rows: checks.RowNumbers) -> Exception:
        batch, inputs = {name: self.memory[feed] for name, feed in self._feeds.items()}, self.routine.inputs
        if not isinstance(error, g.CheckError):
            by_row = row_columns(batch, inputs)
            return unequal_rows(by_row, error) if len(set(map(len, by_row.values()))) > 1 else error
        try:
            for name, array in batch.items():
                checks.scan(inputs[name], array, rows)
        except DataError as found:
            return found
        if divergence.is_guard(error.origin):
            return divergence.diagnose(self.instructions, self._store)
        return checks.locate(error, batch, inputs, rows)

    def pins(self) -> list[str]:
        """Which operators would need a plan for each size of an input, if that changed from the batch that was fed."""
        return self.runner.pins(list(self._feeds.values()))

    def close(self) -> None:
        self.keys = -1
        self.runner.close()
        for name in (*self._feeds.values(), *self.results):
            self._store.pop(name, None)


def bound_routine(state: State, routine: Routine) -> BoundRoutine:
    return state.runner(routine, lambda: BoundRoutine(state, routine))


def bind(state: State, routine: Routine, batch: Columns) -> BoundRoutine:
    """The bound `routine`, with the batch fed."""
    bound = bound_routine(state, routine)
    bound.feed(batch)
    return bound
