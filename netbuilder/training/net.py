"""A net with its parameters, in test mode."""

from __future__ import annotations

import copy
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from netbuilder import execution as ex
from netbuilder.errors import ArgumentError, ShapeError, whole_number
from netbuilder.limits import available_cores
from netbuilder.proto.caffe2_pb2 import OperatorDef
from netbuilder.training.feeding import tables
from netbuilder.training.feeding.inputs import find_inputs
from netbuilder.training.feeding.tables import Columns, Inputs, Reader, is_stream
from netbuilder.training.metrics import Metric
from netbuilder.training.predicting.predictor import Predictor, Rewrite
from netbuilder.training.predicting.stream import Stream
from netbuilder.training.state import AVERAGE, SharedState, State
from netbuilder.training.step.averaging import evaluation_weights
from netbuilder.training.step.bound import BoundRoutine, Routine
from netbuilder.training.step.definition import NetDefinition, is_many, names_of, plain_names
from netbuilder.training.step.measures import LOSS, merged

if TYPE_CHECKING:
    from netbuilder.training.strategy import Peers

_SPREAD = 0x9E3779B97F4A7C15
"""Odd, and takes neighbouring seeds to steps that lie far apart."""
_FRAME_COLUMNS = "frame_columns"
"""The key of `metadata` that lists the columns of each input that was trained on a frame."""


class TrainedNet:
    """Forward operators and the arrays that they read: all that predicting takes. `Trainer` is one too.

    Args:
        operators: The forward pass, as `net.Proto().op` lists it.
        arrays: Parameters, running statistics and constants by name. They are copied.
        outputs: What `predict` returns when it is not told.
        loss: The blob that `evaluate` reports as "loss".
    """

    outputs: Any
    """What `predict` returns when it is not told: a name, a list of names, or None."""

    def __init__(
        self,
        operators: Iterable[OperatorDef],
        arrays: Mapping[str, np.ndarray],
        *,
        outputs: Any = None,
        loss: Any = None,
        threads: int | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        values = {str(name): np.asarray(array) for name, array in arrays.items()}
        definition = NetDefinition(copy.deepcopy(list(operators)), loss and str(loss), dict.fromkeys(values, ()))
        self._open(definition, State(values, 0, None if threads is None else whole_number("threads", threads)))
        self.outputs = plain_names(outputs)
        self.metadata.update(metadata or {})

    def _open(self, definition: NetDefinition, state: State, rewrite: Rewrite = lambda operators, _: operators) -> None:
        self._definition, self._state = definition, state
        types = [state.memory[name].dtype for name in definition.parameters if name in state.memory]
        float_type = next((dtype for dtype in types if dtype.kind == "f"), np.dtype(np.float32))
        self._inputs = find_inputs(definition.forward_instructions, state.names, float_type)
        self._predictor = Predictor(definition, state, self._inputs, float_type, rewrite)
        self._spare_predictors: list[Predictor] = []
        self._draws, self._process = np.random.default_rng(), os.getpid()
        self._metrics: tuple[str | Metric, ...] = ()
        self.outputs = None
        self.metadata: dict[str, Any] = {}
        """Anything that JSON can hold, such as a vocabulary. It is saved with the net."""
        self.input_types: dict[str, tuple[tuple[int, ...], np.dtype]] = {}
        """The shape and the type in which each input was last given."""

    def __getstate__(self) -> Any:
        """Plans hold addresses, which mean nothing in a copy: it gets the arrays, and plans anew."""
        values = {name: self._state.store[name] for name in self._state.names}
        return self._definition.to_plain(), values, self._state.threads, (self.outputs, self.metadata, self.input_types)

    def __setstate__(self, pickled: Any) -> None:
        definition, values, threads, public = pickled
        self._open(NetDefinition.from_plain(definition), State(values, 0, threads))
        self.outputs, self.metadata, self.input_types = public

    @property
    def inputs(self) -> list[str]:
        """The blobs that the net expects in its data."""
        return list(self._inputs)

    @property
    def parameter_tags(self) -> dict[str, tuple[str, ...]]:
        """The tags of each parameter."""
        return {name: tuple(tags) for name, tags in self._definition.parameters.items()}

    def predict(
        self,
        data: Any,
        outputs: Any = None,
        seed: int | None = None,
        training: bool = False,
        *,
        batch_size: int | None = None,
        pad: Mapping[Any, float] | None = None,
    ) -> Any:
        """The blobs `outputs` in test mode: one array for one name, a list for a list. Threads may call it at once.

        Args:
            data: The inputs that `outputs` depend on, or blobs from the middle of the net in their place. The results
                of an iterable of batches are joined.
            seed: Random operators draw afresh for each row and each call, and the same for the same seed.
            training: Keep dropout on. Batch norm still uses its running statistics, and nothing is changed.
            batch_size: Run so many rows at a time. Without it, many rows go in pieces only if the result is the same.
            pad: As for `fit`. A result that has the padded axis is a list with each row cut to its own length.
        """
        predictor = self._predictor
        if not predictor.state.lock.acquire(False):
            predictor = self._free_predictor(data)
        try:
            key = None
            if seed is None and batch_size is None and pad is None and not training:
                key = self.outputs if outputs is None else outputs
                key = tuple(key) if type(key) is list else key
            try:
                bound = predictor.shortcuts.get(key)
            except TypeError:
                bound = key = None
            if bound is None or not bound.refeed(data):
                return self._predict(predictor, data, outputs, seed, bool(training), batch_size, pad, key)
            if bound.runner.is_random:
                predictor.set_clock(*self._clock())
            memory = predictor.run(bound).memory
            if type(key) is tuple:
                return [memory[name].copy() for name in bound.results]
            return memory[bound.results[0]].copy()
        finally:
            predictor.state.lock.release()

    def stream(self, outputs: Any = None) -> Stream:
        """A function that takes the next time steps only, and gives what `predict` on the whole would give for them.

        It keeps the keys and values of `brew.attention`, and the states of `brew.lstm` and `gru`, until its `reset()`.
        A net that looks ahead is refused.
        """
        if (outputs := self.outputs if outputs is None else outputs) is None:
            raise ArgumentError('Name the blob to stream, as in stream("logits").')
        names = self._definition.require_blobs(outputs)
        with self._state.lock:
            return Stream(self._predictor, names, is_many(outputs), self._reader(), self._clock)

    def _free_predictor(self, data: Any) -> Predictor:
        """One that no other thread is using, with its lock held. Those beside the first read the weights in place."""
        state, first, spares = self._state, self._predictor, self._spare_predictors
        # A generator runs the user's code, which may call anything.
        may_share = type(state) is State and tables.is_table(data)
        for predictor, view in zip(spares, state.views, strict=False) if may_share else ():
            if view.lock.acquire(False):
                if view.is_fresh:
                    return predictor
                view.lock.release()
        state.lock.acquire()
        if not may_share:
            return first
        if all(view.is_fresh for view in state.views):
            if len(spares) >= available_cores():
                return first
            state.views.append(view := SharedState(state.threads))
            spares.append(Predictor(first.definition, view, first.inputs, first.float_type, first.rewrite))
        try:
            predictor, view = next(pair for pair in zip(spares, state.views, strict=True) if not pair[1].is_fresh)
            view.lock.acquire()
            view.follow(state)
            return predictor
        finally:
            state.lock.release()

    def _clock(self, seed: int | None = None) -> tuple[int, int]:
        """The seed and the step for one call. An operator with a seed of its own goes by the step alone."""
        if self._process != os.getpid():  # Forked workers must not all draw alike.
            self._draws, self._process = np.random.default_rng(), os.getpid()
        seed = int(self._draws.integers(2**62)) if seed is None else whole_number("seed", seed, least=0)
        return seed, seed * _SPREAD % 2**62

    def _predict(
        self,
        predictor: Predictor,
        data: Any,
        outputs: Any,
        seed: int | None,
        training: bool,
        batch_size: int | None,
        pad: Any,
        key: Any = None,
        read: Reader | None = None,
    ) -> Any:
        if (outputs := self.outputs if outputs is None else outputs) is None:
            raise ArgumentError('Name the blob to predict, as in predict(data, "softmax").')
        names = self._definition.require_blobs(outputs)
        size = None if batch_size is None else whole_number("batch_size", batch_size)
        seed, step = self._clock(seed)
        pieces, middle = [], self._definition.blobs
        for number, table in enumerate(tables.tables_of(data)):
            keys = map(str, table) if isinstance(table, Mapping) and read is None else ()
            given = [x for x in keys if x in middle and not (x in self._inputs or x in self._state.names or x in names)]
            query = predictor.query(names, sorted(given), training)
            columns = (read or self._reader(pad, query.inputs))(table, query.inputs)
            results, bound = predictor.predict(query, columns, size, seed, step + number)
            if bound and key is not None and type(data) is dict and is_many(outputs) == (type(key) is tuple):
                bound.accept(data, self.input_types)
                predictor.shortcuts[key] = bound
            pieces.append(results)
        if is_stream(data):
            pieces = [[_joined(*pair) for pair in zip(names, zip(*pieces, strict=True), strict=True)]]
        return pieces[0] if is_many(outputs) else pieces[0][0]

    def _reader(self, pad: Any = None, extra: Collection[str] = (), is_training: bool = False) -> Reader:
        """For the tables of one call, which may hold the `extra` keys too. The net remembers what they were like."""
        known = dict.fromkeys([*self._inputs, *extra])
        fills = tables.checked_pad(pad, known)

        def read(table: Any, inputs: Inputs) -> Columns:
            needed = {name: blob for name, blob in inputs.items() if not ex.is_hidden(name)}
            columns = tables.columns_of(table, needed, known, fills, self.metadata.get(_FRAME_COLUMNS, {}))
            self.input_types.update({name: (x.shape, x.dtype) for name, x in columns.items() if name in self._inputs})
            for key, value in table.items() if is_training and isinstance(table, Mapping) else ():
                if key in needed and (names := tables.column_names(value)):
                    self.metadata.setdefault(_FRAME_COLUMNS, {}).setdefault(str(key), names)
            return columns

        return read

    def evaluate(
        self, data: Any, metrics: Any = None, *, batch_size: int | None = None, pad: Mapping[Any, float] | None = None
    ) -> dict[str, float]:
        """The "loss" and the `metrics` (by default the last fit's) over all rows, in test mode.

        `data`, `metrics` and `pad` are as for `fit`. The loss is the net's own: without label smoothing, and with equal
        weights. A masked mean is over all that its mask counts, whatever the batch size.
        """
        size = None if batch_size is None else whole_number("batch_size", batch_size)
        with self._state.lock:
            blobs, functions = self._checked_metrics(self._metrics if metrics is None else metrics)
            if not (self._reported(blobs) or functions):
                raise ArgumentError("This net has no loss to evaluate. Name blobs with metrics=, or call predict.")
            return self._evaluated(data, blobs, functions, self._reader(pad), size)

    def _evaluated(
        self,
        data: Any,
        blobs: Sequence[str],
        functions: Sequence[Metric],
        read: Reader,
        batch_size: int | None,
        peers: Peers | None = None,
    ) -> dict[str, float]:
        data, reported = list(data) if functions and isinstance(data, Iterator) else data, self._reported(blobs)
        turns = (peers.turn, peers.turns) if peers else (0, 1)
        totals = self._predictor.totals(reported, data, read, batch_size, *turns) if reported else {}
        totals = peers.add_up(totals) if peers else totals
        return {name: merged(name, totals) for name in reported} | self._measured(functions, data, read, batch_size)

    def _measured(self, metrics: Sequence[Metric], data: Any, read: Reader, batch_size: int | None) -> dict[str, float]:
        names = list(dict.fromkeys(name for metric in metrics for name in metric.blobs))
        results = self._predict(self._predictor, data, names, 0, False, batch_size, None, read=read) if names else []
        arrays = {name: np.concatenate(x) if isinstance(x, list) else x for name, x in zip(names, results, strict=True)}
        return {metric.name: metric(*map(arrays.__getitem__, metric.blobs)) for metric in metrics}

    def _reported(self, metrics: Sequence[str]) -> dict[str, str]:
        """The blob behind each mean in the logs."""
        return ({LOSS: self._definition.loss} if self._definition.loss else {}) | {name: name for name in metrics}

    def _checked_metrics(self, metrics: Any) -> tuple[tuple[str, ...], tuple[Metric, ...]]:
        """The blobs among them, and the functions."""
        given = list(metrics) if is_many(metrics) else [] if metrics is None else [metrics]
        functions = tuple(dict.fromkeys(x for x in given if isinstance(x, Metric)))
        self._definition.require_blobs([blob for metric in functions for blob in metric.blobs], "a metric's argument")
        names = self._definition.require_blobs([x for x in given if not isinstance(x, Metric)], "a metric")
        if LOSS in names and self._definition.loss != LOSS:
            raise ArgumentError(
                f"A metric cannot be named 'loss' while the loss is {self._definition.loss!r}. Rename it."
            )
        blobs = tuple(name for name in dict.fromkeys(names) if name != LOSS)
        labels = [LOSS, *blobs, *(metric.name for metric in functions)]
        if twice := [name for name in labels if labels.count(name) > 1]:
            raise ArgumentError(f"Two values in the logs would be named {twice[0]!r}. Rename the Metric.")
        return blobs, functions

    def get_params(self, names: Any = None, *, evaluation: bool = False) -> dict[str, np.ndarray]:
        """Copies of the parameters and running statistics, or of those that `names` picks by name, tag or glob.

        With `evaluation`, they are the weights that `predict` uses, which differ under `average=` and under a
        schedule-free optimizer.
        """
        chosen = list(self._definition.parameters) if names is None else self._definition.select(names)
        with self._state.lock:
            params = {name: self._state.copy_of(name) for name in chosen}
            weights = evaluation_weights(self._definition, self._state.names) if evaluation else []
            instructions = ex.prune(weights, chosen) if weights else []
            if changed := [name for name in chosen if any(name in instruction.outputs for instruction in instructions)]:
                params.update(self._run_once(instructions, changed, keep=()))
        return params

    def set_params(self, params: Mapping[Any, Any]) -> None:
        """Copy in any of the parameters and running statistics. If one does not fit, none is changed."""
        with self._state.lock:
            for name in params if isinstance(params, Mapping) else ():
                if str(name) not in self._definition.parameters:
                    raise self._definition.unknown_parameter(str(name))
            arrays = self._state.converted(params, finite=True)
            # `predict` must see a new value as it is: its average starts afresh, and its offset to one is zero.
            offsets, memory = {name for op in self._definition.evaluation for name in op.input}, self._state.memory
            for name, array in list(arrays.items()):
                slots = offsets.intersection(self._definition.slots.get(name, ()))
                if (slots or AVERAGE + name in memory) and not np.array_equal(array, memory[name]):
                    arrays.update({slot: np.zeros_like(memory[slot]) for slot in slots})
                    arrays.update({AVERAGE + name: array} if AVERAGE + name in memory else {})
            self._state.assign(arrays)

    def get_state(self) -> dict[str, np.ndarray]:
        """Copies of all that the init net made and training changes: parameters, slots, counters and constants."""
        with self._state.lock:
            return {name: self._state.copy_of(name) for name in self._state.names if name in self._state.memory}

    def set_state(self, arrays: Mapping[Any, Any]) -> None:
        """Copy in any of the arrays that `get_state` returns, and touch no other."""
        with self._state.lock:
            self._state.assign(self._state.converted(arrays, finite=False))

    def _run_once(
        self, instructions: list[ex.Instruction], results: list[str], keep: Collection[str]
    ) -> dict[str, np.ndarray]:
        bound = BoundRoutine(self._state, Routine(instructions, {}, keep, True, results))
        try:
            bound.run()
            return {name: self._state.copy_of(blob) for name, blob in zip(results, bound.results, strict=True)}
        finally:
            bound.close()

    def run_net(self, net: Any, outputs: Any = ()) -> dict[str, np.ndarray]:
        """Run another net once on this one's state, and return the blobs `outputs`. What it writes there, stays."""
        instructions = ex.instructions_of((net.Proto() if hasattr(net, "Proto") else net).op)
        with self._state.lock:
            self._state.touch()
            return self._run_once(instructions, names_of(outputs), self._state.names)

    def forward_net(self, outputs: Any = None) -> tuple[list[OperatorDef], dict[str, np.ndarray]]:
        """Copies of the forward operators that `outputs` need (or of all), and of the arrays that `predict` gives them.

        The operators are as recorded: expand them with training off.
        """
        operators, needed = self._definition.forward_operators, self._definition.blobs
        if outputs is not None:
            operators, needed = self._definition.operators_for(self._definition.require_blobs(outputs))
        with self._state.lock:
            held = [name for name in self._state.names if name in needed and name in self._state.memory]
            params = self.get_params([name for name in held if name in self._definition.parameters], evaluation=True)
            arrays = {name: params[name] if name in params else self._state.copy_of(name) for name in held}
        return copy.deepcopy(operators), arrays


def _joined(name: str, pieces: Collection[Any]) -> Any:
    if any(isinstance(piece, list) for piece in pieces):
        return [row for piece in pieces for row in piece]
    if len({piece.shape[1:] for piece in pieces}) > 1 or not all(piece.ndim for piece in pieces):
        raise ShapeError(f"The batches' {name!r} cannot be joined by rows. Predict each batch, or use evaluate.")
    return np.concatenate(list(pieces))
