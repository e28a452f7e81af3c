"""A net with its parameters, in test mode."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from netbuilder import execution as ex
from netbuilder.errors import ArgumentError, DataError, ShapeError, whole_number
from netbuilder.graph import identity
from netbuilder.limits import reserve
from netbuilder.proto.caffe2_pb2 import OperatorDef
from netbuilder.training.feeding.checks import RowNumbers
from netbuilder.training.feeding.inputs import find_inputs
from netbuilder.training.feeding.tables import Columns, Dataset, columns_of, is_table, row_columns
from netbuilder.training.splitting import Run, gives_means, keeps_rows_apart
from netbuilder.training.state import AVERAGE, State, hidden
from netbuilder.training.step.bound import BoundRoutine, Routine, bind
from netbuilder.training.step.builder import LOSS, mean_of
from netbuilder.training.step.definition import NetDefinition, names_of

_CHUNK_ELEMENTS, _LEAST_CHUNK, _GREATEST_CHUNK = 1 << 18, 64, 512
_MOST_TASKS = 256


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
        self._open(definition, values, 0, threads)
        self.outputs = (
            [str(name) for name in outputs] if isinstance(outputs, list | tuple) else outputs and str(outputs)
        )
        self.metadata.update(metadata or {})

    def _open(self, definition: NetDefinition, values: dict[str, Any], seed: int, threads: int | None) -> None:
        self._definition = definition
        self._state = self._new_state(values, seed, None if threads is None else whole_number("threads", threads))
        memory = self._state.memory
        types = [memory[name].dtype for name in definition.parameters if name in memory]
        float_type = next((dtype for dtype in types if dtype.kind == "f"), np.dtype(np.float32))
        self._inputs = find_inputs(definition.test_steps, self._state.names, float_type)
        self._test_routines: dict[tuple[Any, ...], Routine] = {}
        self._splits: dict[Routine, bool | None] = {}
        self._last_predictions: dict[Any, BoundRoutine] = {}
        self._metrics: tuple[str, ...] = ()
        self.outputs = None
        self.metadata: dict[str, Any] = {}
        """Anything that JSON can hold, such as a vocabulary. It is saved with the net."""
        self.input_types: dict[str, tuple[tuple[int, ...], np.dtype]] = {}
        """The shape and the type in which each input was last given."""

    def _new_state(self, values: dict[str, Any], seed: int, threads: int | None) -> State:
        return State(values, seed, threads)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Plans hold addresses, which mean nothing in a copy: it gets the arrays, and plans anew.
        return object.__new__, (type(self),), self.__getstate__()

    def __getstate__(self) -> Any:
        values = {name: self._state.store[name] for name in self._state.names}
        return self._definition.to_plain(), values, self._state.threads, (self.outputs, self.metadata, self.input_types)

    def __setstate__(self, pickled: Any) -> None:
        definition, values, threads, public = pickled
        self._open(NetDefinition.from_plain(definition), values, 0, threads)
        self.outputs, self.metadata, self.input_types = public

    @property
    def inputs(self) -> list[str]:
        """The blobs that the net expects in its data."""
        return list(self._inputs)

    @property
    def parameter_tags(self) -> dict[str, tuple[str, ...]]:
        """The tags of each parameter."""
        return {name: tuple(tags) for name, tags in self._definition.parameters.items()}

    def predict(self, data: Any, outputs: Any = None, *, batch_size: int | None = None) -> Any:
        """The blobs `outputs` in test mode: one array for one name, a list for a list.

        `data` needs only the inputs that they depend on. Many rows are run in pieces, of `batch_size` if given, unless
        the net turns out to mix its rows. The results of an iterable of batches are joined.
        """
        state = self._state
        key = tuple(outputs) if type(outputs) is list else outputs
        with state.lock:
            try:
                call = self._last_predictions.get(key)
            except TypeError:
                call = key = None
            if call is None or batch_size is not None or outputs is None or not call.refeed(data):
                return self._predict(data, outputs, batch_size, key)
            if call.revision != state.revision:
                self._refresh(call)
            call.run()
            if type(key) is tuple:
                return [state.memory[name].copy() for name in call.results]
            return state.memory[call.results[0]].copy()

    def _predict(self, data: Any, outputs: Any, batch_size: int | None, key: Any) -> Any:
        if outputs is None:
            if self.outputs is None:
                raise ArgumentError('Name the blob to predict, as in predict(data, "softmax").')
            return self.predict(data, self.outputs, batch_size=batch_size)
        is_many = isinstance(outputs, Iterable) and not isinstance(outputs, str)
        names = [self._definition.require_blob(name, "an output") for name in names_of(outputs)]
        routine = self._test_routine(names, means=False)
        pieces = []
        for table in self._tables(data):
            columns = self._columns(table, routine)
            if (results := self._in_chunks(routine, columns, batch_size)) is None:
                call = self._run(routine, columns)
                results = [self._state.copy_of(name) for name in call.results]
                if table is data and not call.padded and is_many == (type(key) is tuple):
                    call.keys, self._last_predictions[key] = len(table), call
            pieces.append(results)
        joined = (
            pieces[0]
            if is_table(data)
            else [_joined(*pair) for pair in zip(names, zip(*pieces, strict=True), strict=True)]
        )
        return joined if is_many else joined[0]

    def _in_chunks(self, routine: Routine, columns: Columns, batch_size: int | None) -> list[np.ndarray] | None:
        """The results, computed a few rows at a time; None if the rows are few, or cannot be taken apart."""
        size = self._chunk_size(routine, columns, batch_size)
        if size is None or not _all_depend_on_inputs(routine):
            return None
        data = Dataset(columns, routine.inputs)

        def chunk(start: int) -> list[np.ndarray]:
            call = self._run(routine, data.take(slice(start, start + size)), start)
            return [self._state.memory[name] for name in call.results]

        try:
            first = [np.array(array) for array in chunk(0)]
            if any(array.shape[:1] != (size,) for array in first):
                return None
            splits = True if batch_size else self._splits.get(routine)
            if splits is None:
                splits = self._splits[routine] = keeps_rows_apart(self._trial(routine, data), data.rows, size)
        except ShapeError:
            return None
        if splits is False:
            return None
        reserve(sum(array.nbytes // size * data.rows for array in first), f"The predictions for {data.rows:,} rows")
        results = [np.empty((data.rows, *array.shape[1:]), array.dtype) for array in first]
        for start in range(0, data.rows, size):
            for result, array in zip(results, chunk(start) if start else first, strict=True):
                if array.shape != result[start : start + size].shape:
                    return None
                result[start : start + size] = array
        return results

    def _trial(self, routine: Routine, data: Dataset) -> Run:
        return lambda rows: [self._state.copy_of(name) for name in self._run(routine, data.take(rows), rows).results]

    def _chunk_size(self, routine: Routine, columns: Columns, batch_size: int | None) -> int | None:
        by_row = row_columns(columns, routine.inputs)
        size = None if batch_size is None else whole_number("batch_size", batch_size)
        counts = {len(array) for array in by_row.values()}
        if len(counts) != 1 or not (rows := counts.pop()):
            return None
        if size is not None:
            return size if rows > size else None
        fitting = _CHUNK_ELEMENTS * rows // max(1, sum(array.size for array in columns.values()))
        size = 1 << (min(max(fitting, _LEAST_CHUNK), _GREATEST_CHUNK).bit_length() - 1)
        return size if rows > 2 * size else None

    def evaluate(self, data: Any, metrics: Any = None, *, batch_size: int | None = None) -> dict[str, float]:
        """The means over all rows, in test mode, of "loss" and of the blobs `metrics` (by default the last fit's).

        `data` is as for `fit`. The loss is the net's own: without label smoothing, and with equal weights.
        """
        with self._state.lock:
            metrics = self._metrics if metrics is None else self._checked_metrics(metrics)
            return self._means(metrics, self._totals(data, metrics, batch_size))

    def _totals(self, data: Any, metrics: Any, batch_size: int | None, turn: int = 0, turns: int = 1) -> np.ndarray:
        """The sums over rows of the loss and the metrics, and then the count of rows, from one batch in `turns`."""
        routine = self._evaluation_routine(metrics)
        totals = np.zeros(len(routine.results) + 1)
        tables = (self._columns(table, routine) for table in self._tables(data))
        for number, (start, batch) in enumerate(
            x for table in tables for x in self._batches(routine, table, batch_size)
        ):
            if number % turns == turn:
                call = self._run(routine, batch, start)
                totals += [*(float(self._state.memory[name]) * call.rows for name in call.results), call.rows]
        return totals

    def _means(self, metrics: Collection[str], totals: np.ndarray) -> dict[str, float]:
        names = [*([LOSS] if self._definition.loss else []), *metrics]
        return dict(zip(names, (totals[:-1] / totals[-1]).tolist(), strict=True))

    def _batches(self, routine: Routine, columns: Columns, batch_size: int | None) -> Iterator[tuple[int, Columns]]:
        size = self._chunk_size(routine, columns, batch_size)
        if size is not None and batch_size is None and routine not in self._splits:
            data = Dataset(columns, routine.inputs)
            self._splits[routine] = gives_means(self._trial(routine, data), data.rows, size)
        if size is None or (batch_size is None and not self._splits[routine]):
            yield 0, columns
        else:
            data = Dataset(columns, routine.inputs)
            yield from ((start, data.take(slice(start, start + size))) for start in range(0, data.rows, size))

    def _checked_metrics(self, metrics: Any) -> tuple[str, ...]:
        names = [self._definition.require_blob(name, "a metric") for name in names_of(metrics)]
        if LOSS in names and self._definition.loss != LOSS:
            raise ArgumentError(
                f"A metric cannot be named 'loss' while the loss is {self._definition.loss!r}. Rename it."
            )
        return tuple(name for name in dict.fromkeys(names) if name != LOSS)

    def _evaluation_routine(self, metrics: Collection[str]) -> Routine:
        if not (names := [*filter(None, [self._definition.loss]), *metrics]):
            raise ArgumentError("This net has no loss to evaluate. Name blobs with metrics=, or call predict.")
        return self._test_routine(names, means=True)

    def _tables(self, data: Any) -> Iterator[Any]:
        """The one table that `data` is, or the batches that it yields."""
        batches = data() if callable(data) else data
        if is_table(batches) or not is_stream(batches):
            yield batches
            return
        count = 0
        for count, batch in enumerate(batches, 1):  # noqa: B007
            yield batch
        if not count:
            raise DataError("The data is empty: it gave no batch. A generator can be run through only once.")

    def _columns(self, table: Any, routine: Routine, extra: Collection[str] = ()) -> Columns:
        needed = {name: blob for name, blob in routine.inputs.items() if not ex.is_hidden(name)}
        columns = columns_of(table, needed, [*self._inputs, *extra] if extra else self._inputs)
        self.input_types.update({name: (array.shape, array.dtype) for name, array in columns.items()})
        return columns

    def _run(self, routine: Routine, batch: Columns, rows: RowNumbers = 0) -> BoundRoutine:
        call = bind(self._state, routine, batch)
        if call.revision != self._state.revision:
            self._refresh(call)
        call.run(rows)
        return call

    def _refresh(self, call: BoundRoutine) -> None:
        call.runner.refresh()
        call.revision = self._state.revision

    def _test_routine(self, names: list[str], means: bool) -> Routine:
        key = (means, *names)
        if key not in self._test_routines:
            if len(self._test_routines) >= _MOST_TASKS:
                for routine, padded in itertools.product(self._test_routines.values(), (False, True)):
                    self._state.forget_runner((routine, padded))
                self._test_routines, self._splits, self._last_predictions = {}, {}, {}
            results = [hidden("mean", name) for name in names] if means else names
            measures = [ex.inline(mean_of, [name], [out]) for name, out in zip(names, results, strict=True) if means]
            operators, needed = self._definition.operators_for(names)
            steps = [*ex.prune(self._evaluation_steps(), needed), *self._forward_steps(operators), *measures]
            read = needed.union(ex.free_inputs(steps))
            inputs = {name: blob for name, blob in self._inputs.items() if name in read}
            self._test_routines[key] = Routine(
                steps, inputs, (), False, results, steady=read & self._state.names.keys()
            )
        return self._test_routines[key]

    def _forward_steps(self, operators: list[OperatorDef]) -> list[ex.Instruction]:
        return ex.instructions_of(operators)

    def _evaluation_steps(self) -> list[ex.Instruction]:
        """They replace parameters by the weights to predict with, and are never stored."""
        averaged = [name for name in self._definition.gradients if AVERAGE + name in self._state.names]
        return ex.instructions_of(self._definition.evaluation) + [
            ex.inline(identity, [AVERAGE + name], [name]) for name in averaged
        ]

    def get_params(self, names: Any = None, *, evaluation: bool = False) -> dict[str, np.ndarray]:
        """Copies of the parameters and running statistics, or of those that `names` picks by name, tag or glob.

        With `evaluation`, they are the weights that `predict` uses, which differ under `average=` and under a
        schedule-free optimizer.
        """
        chosen = list(self._definition.parameters) if names is None else self._definition.select(names)
        with self._state.lock:
            params = {name: self._state.copy_of(name) for name in chosen}
            steps = ex.prune(self._evaluation_steps(), chosen) if evaluation else []
            if changed := [name for name in chosen if any(name in step.outputs for step in steps)]:
                params.update(self._run_steps(steps, changed, keep=()))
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

    def _run_steps(
        self, steps: list[ex.Instruction], results: list[str], keep: Collection[str]
    ) -> dict[str, np.ndarray]:
        call = BoundRoutine(self._state, Routine(steps, {}, keep, True, results))
        try:
            call.run()
            return {name: self._state.copy_of(blob) for name, blob in zip(results, call.results, strict=True)}
        finally:
            call.close()

    def run_net(self, net: Any, outputs: Any = ()) -> dict[str, np.ndarray]:
        """Run another net once on this one's state, and return the blobs `outputs`. What it writes there, stays."""
        steps = ex.instructions_of((net.Proto() if hasattr(net, "Proto") else net).op)
        with self._state.lock:
            self._state.revision += 1
            return self._run_steps(steps, names_of(outputs), self._state.names)

    def forward_net(self, outputs: Any = None) -> tuple[list[OperatorDef], dict[str, np.ndarray]]:
        """Copies of the forward operators that `outputs` need (or of all), and of the arrays that `predict` gives them.

        The operators are as recorded: expand them with training off.
        """
        operators, needed = self._definition.forward_operators, self._definition.blobs
        if outputs is not None:
            names = [self._definition.require_blob(name, "an output") for name in names_of(outputs)]
            operators, needed = self._definition.operators_for(names)
        with self._state.lock:
            held = [name for name in self._state.names if name in needed and name in self._state.memory]
            params = self.get_params([name for name in held if name in self._definition.parameters], evaluation=True)
            arrays = {name: params[name] if name in params else self._state.copy_of(name) for name in held}
        return copy.deepcopy(operators), arrays


def is_stream(data: object) -> bool:
    """Whether `data` may yield batches. An array, or a pair of them, is a common slip and no such thing."""
    if isinstance(data, list | tuple) and data:
        return is_table(data[0])
    return isinstance(data, Iterable) and not is_table(data) and not isinstance(data, np.ndarray | str | bytes)


def _all_depend_on_inputs(routine: Routine) -> bool:
    """A result that does not, such as a parameter, has no rows, even if it is as long as a piece."""
    fed = set(routine.inputs)
    for step in routine.steps:
        (fed.difference_update if fed.isdisjoint(step.inputs) else fed.update)(step.outputs)
    return fed.issuperset(routine.results)


def _joined(name: str, pieces: Collection[np.ndarray]) -> np.ndarray:
    if len({piece.shape[1:] for piece in pieces}) > 1 or not all(piece.ndim for piece in pieces):
        raise ShapeError(f"The batches' {name!r} cannot be joined by rows. Predict each batch, or use evaluate.")
    return np.concatenate(list(pieces))
