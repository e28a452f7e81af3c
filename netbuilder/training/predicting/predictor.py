"""Runs a net in test mode. Many rows go in pieces, where the graph shows that this changes nothing."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from netbuilder import execution as ex
from netbuilder.errors import NetBuilderWarning
from netbuilder.proto.caffe2_pb2 import OperatorDef
from netbuilder.training.feeding.checks import RowNumbers
from netbuilder.training.feeding.inputs import find_inputs
from netbuilder.training.feeding.tables import Columns, Inputs, Reader, tables_of, whole
from netbuilder.training.predicting.cuts import Cut
from netbuilder.training.predicting.lengths import ResultLengths
from netbuilder.training.state import SEED, STEPS, State, hidden
from netbuilder.training.step import measures
from netbuilder.training.step.analysis import NOTHING_KNOWN, RowAnalysis, RowFacts
from netbuilder.training.step.averaging import evaluation_weights
from netbuilder.training.step.bound import ROWS, BoundRoutine, Routine, bind
from netbuilder.training.step.definition import NetDefinition
from netbuilder.training.step.rewriting import held_still

Rewrite = Callable[[list[OperatorDef], Sequence[str]], list[OperatorDef]]
"""From the operators that some outputs need, to those that really run."""
Totals = dict[str, np.ndarray]
"""For each part of a reported value, its total and its weight."""

_CLOCK = ex.Clock(hidden("test seed"), hidden("test step"), hidden("test first row"))
_MOST_QUERIES = 256


class Query:
    """Some blobs of a net, as computed from its inputs and from the blobs `given` in its middle."""

    def __init__(self, predictor: Predictor, names: Sequence[str], given: Sequence[str], training: bool) -> None:
        definition, state = predictor.definition, predictor.state
        operators, needed = definition.operators_for(names, given)
        self.names, self.training, self._held = names, training, state.memory

        def instructions_of(operators: list[OperatorDef]) -> list[ex.Instruction]:
            instructions = ex.instructions_of(operators)
            return held_still(instructions, definition.blobs) if training else instructions

        self.forward, running = instructions_of(operators), predictor.rewrite(operators, names)
        weights = ex.prune(evaluation_weights(definition, state.names), needed)
        self.instructions = [*weights, *(self.forward if running is operators else instructions_of(running))]
        self.steady = needed.union(ex.free_inputs(weights)) & state.names.keys()
        middle = find_inputs(self.forward, state.names, predictor.float_type) if given else {}
        self.inputs = {name: x for name, x in {**middle, **predictor.inputs}.items() if name in needed}
        self.routines: dict[RowFacts | None, tuple[Routine, list[str]]] = {}

    @functools.cached_property
    def cutting(self) -> RowAnalysis:
        return RowAnalysis(self.forward, self.names, self.inputs, self._held, (), self.training, for_cutting=True)

    @functools.cached_property
    def counting(self) -> RowAnalysis:
        return RowAnalysis(self.forward, self.names, self.inputs, self._held)

    def values(self) -> Routine:
        if None not in self.routines:
            self.routines[None] = self._routine(self.instructions, self.names), []
        return self.routines[None][0]

    def means(self, labels: Sequence[str], facts: RowFacts) -> tuple[Routine, list[str]]:
        """Its results are a mean and a weight for each of the parts that are named with it."""
        facts = facts if facts.has_counts else NOTHING_KNOWN
        if facts not in self.routines:
            instructions, parts = measures.with_counts(self.instructions, facts), []
            for label, name in zip(labels, self.names, strict=True):
                instructions, own = measures.measured(instructions, label, name, facts[name], ROWS)
                parts += own
            results = [blob for part in parts for blob in part[1:]]
            self.routines[facts] = self._routine(instructions, results), [part.label for part in parts]
        return self.routines[facts]

    def _routine(self, instructions: Sequence[ex.Instruction], results: Sequence[str]) -> Routine:
        return Routine(instructions, self.inputs, (), self.training, results, self.steady, _CLOCK)


class Predictor:
    """The caller holds the lock of `state`."""

    def __init__(
        self, definition: NetDefinition, state: State, inputs: Inputs, float_type: np.dtype, rewrite: Rewrite
    ) -> None:
        self.definition, self.state, self.inputs = definition, state, inputs
        self.float_type, self.rewrite = float_type, rewrite
        self.shortcuts: dict[Hashable, BoundRoutine] = {}
        """By the caller's own `outputs`, what the last call for them ran on."""
        self.idle_streams: dict[Hashable, list[Any]] = {}
        """By their outputs, what is left of streams that nobody holds any more."""
        self._queries: dict[Hashable, Query] = {}

    def query(self, names: Sequence[str], given: Sequence[str] = (), training: bool = False) -> Query:
        key = (tuple(names), tuple(given), training)
        if key not in self._queries:
            if len(self._queries) >= _MOST_QUERIES:
                self.shortcuts.clear()
                for routine, _ in self._queries.pop(next(iter(self._queries))).routines.values():
                    self.state.forget_runner(routine)
            self._queries[key] = Query(self, names, given, training)
        return self._queries[key]

    def set_clock(self, seed: int, step: int, first_row: int = 0) -> None:
        for name, value in ((_CLOCK.seed, seed), (_CLOCK.step, step), (_CLOCK.first_row, first_row)):
            self.state.memory.put(str(name), np.int64(value))

    def run(self, bound: BoundRoutine, rows: RowNumbers = 0) -> BoundRoutine:
        if bound.revision != self.state.revision:
            bound.runner.refresh()
            bound.revision = self.state.revision
        bound.run(rows)
        return bound

    def predict(
        self, query: Query, columns: Columns, batch_size: int | None, seed: int, step: int
    ) -> tuple[list[Any], BoundRoutine | None]:
        """The results for one table, and what they ran on if they ran whole."""
        if (cut := Cut.of(columns, query.inputs, batch_size)) is not None:
            facts = query.cutting.of(cut.sample)
            is_proved = all(facts[name].is_apart for name in query.names) and cut.fits(facts)
            may_have_rows = all(facts[name].has_rows or name not in facts.values for name in query.names)
            if facts.error is None and may_have_rows and (is_proved or batch_size or cut.data.sequences):
                cut = cut if is_proved or batch_size else Cut(cut.data, cut.data.rows)
                if (results := self._in_pieces(query, cut, is_proved, seed, step)) is not None:
                    if len(cut) > 1 and not is_proved:
                        _warn_of_tie(facts, cut.size)
                    return results, None
        self.set_clock(seed, step)
        batch = whole(columns, query.inputs)
        bound = self.run(bind(self.state, query.values(), batch))
        return [self.state.copy_of(name) for name in bound.results], bound if batch is columns else None

    def _in_pieces(self, query: Query, cut: Cut, is_proved: bool, seed: int, step: int) -> list[Any] | None:
        """None if the results cannot be joined by rows."""

        def run(batch: Columns, rows: RowNumbers = 0) -> list[np.ndarray]:
            results = self.run(bind(self.state, query.values(), batch), rows).results
            return [self.state.memory[name] for name in results]

        def pieces() -> Iterator[tuple[Any, Columns, list[np.ndarray]]]:
            for number, (rows, batch) in enumerate(cut):
                self.set_clock(seed, *_place_of(step, number, rows, is_proved))
                yield rows, batch, run(batch, rows)

        if cut.data.sequences:
            return ResultLengths(query.forward, cut, self.state.memory, run).joined(query.names, pieces())
        return cut.joined((start, results) for start, _, results in pieces())

    def totals(
        self, blobs: Mapping[str, str], data: Any, read: Reader, batch_size: int | None, turn: int, turns: int
    ) -> Totals:
        """Of the `blobs`, under their keys, from one batch in `turns`."""
        query, totals = self.query(list(blobs.values())), Totals()
        seed, step = self.state.count(SEED), self.state.count(STEPS)
        for number, (rows, batch, facts, is_proved) in enumerate(_batches(query, data, read, batch_size)):
            if number % turns == turn:
                self.set_clock(seed, *_place_of(step, number, rows, is_proved))
                routine, labels = query.means(list(blobs), facts)
                results = self.run(bind(self.state, routine, batch), rows).results
                values = [float(self.state.memory[name]) for name in results]
                for label, mean, weight in zip(labels, values[::2], values[1::2], strict=True):
                    if abs(weight) <= measures.NO_COUNT < abs(mean) and label in blobs:
                        measures.warn_of_leak(facts[blobs[label]], "a batch")
                    is_counted = not np.isnan(mean) or abs(weight) > measures.NO_COUNT  # 0 / 0 is a mean of nothing.
                    totals[label] = totals.get(label, 0) + np.array([mean * weight, weight] if is_counted else [0, 0])
        return totals


def _batches(
    query: Query, data: Any, read: Reader, batch_size: int | None
) -> Iterator[tuple[RowNumbers, Columns, RowFacts, bool]]:
    """Those to evaluate. Each comes with whether it is known to give its part of what one run on all rows would."""
    for table in tables_of(data):
        columns = read(table, query.inputs)
        cut = Cut.of(columns, query.inputs, batch_size)
        if cut is not None and batch_size is not None:
            yield from ((rows, batch, query.counting.of(batch), False) for rows, batch in cut)
            continue
        facts = query.cutting.of(cut.sample) if cut is not None and len(cut) > 1 else NOTHING_KNOWN
        if cut is not None and all(facts[name].is_mean for name in query.names) and cut.fits(facts):
            yield from ((rows, batch, facts, table is data) for rows, batch in cut)
        else:
            batch = whole(columns, query.inputs)
            yield 0, batch, NOTHING_KNOWN if table is data else query.counting.of(batch), False


def _place_of(step: int, number: int, rows: RowNumbers, is_proved: bool) -> tuple[int, int]:
    """The step and the first row for a piece's random numbers. Those that cannot go on from the last get a new step."""
    return (step, rows) if is_proved and isinstance(rows, int) else (step + (number << 32), 0)


def _warn_of_tie(facts: RowFacts, size: int) -> None:
    ties = [value.tie for value in facts.values.values() if value.tie is not None]
    if ties and facts.is_general:
        message = f"{ties[0]} ties the rows together, so the result depends on batch_size={size}. Leave that out."
        warnings.warn(message, NetBuilderWarning, stacklevel=5)
