"""Predicts a sequence piece by piece, at the cost of the new steps alone."""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from netbuilder import execution as ex
from netbuilder.errors import DataError, ModelError, NetBuilderError, NetBuilderWarning, ShapeError
from netbuilder.limits import reserve
from netbuilder.training.feeding.inputs import declarations
from netbuilder.training.feeding.tables import Columns, Reader
from netbuilder.training.predicting.increments import Increments, Kept
from netbuilder.training.predicting.predictor import Predictor
from netbuilder.training.state import hidden
from netbuilder.training.step.bound import BoundRoutine, Routine

_PROOF_LENGTHS = (5, 7, 3)
"""A proof for one length covers the others, unless a fixed size happens to equal it, or a table is shorter."""
_LEAST_CAPACITY = 64
_serials = itertools.count()


class Stream:
    """Takes the next time steps of a batch of sequences, and gives what `predict` on the whole would give for them.

    `TrainedNet.stream` makes one. Axis 1 of its inputs is time. A call that fails changes nothing.

        stream = trainer.stream("logits")
        first = stream({"tokens": prompt})  # (batch, len(prompt[0]), words)
        second = stream({"tokens": first[:, -1:].argmax(-1)})  # (batch, 1, words)
    """

    def __init__(
        self,
        predictor: Predictor,
        names: Sequence[str],
        is_many: bool,
        read: Reader,
        draw: Callable[[], tuple[int, int]],
    ) -> None:
        # Planning costs more than a short text, so a new stream takes over from one that is no longer used.
        idle = predictor.idle_streams.setdefault(tuple(names), [])
        self._session: _Session = idle.pop() if idle else _Session(predictor, names)
        self._is_many, self._read, self._draw = is_many, read, draw
        weakref.finalize(self, idle.append, self._session)
        self.reset()

    def __call__(self, data: Any) -> Any:
        """The outputs for the steps in `data`, which holds the inputs as for `predict`."""
        with self._session.state.lock:
            results = self._session.advance(data, self._read)
        return results if self._is_many else results[0]

    def reset(self) -> None:
        """Forget all steps so far. The next call starts new sequences, and may have another number of them.

        Random numbers that hold for a whole sequence are drawn afresh.
        """
        with self._session.state.lock:
            self._session.restart(*self._draw())

    @property
    def length(self) -> int:
        """How many steps it has taken since it began or was reset."""
        return self._session.length

    def __reduce__(self) -> Any:
        raise TypeError("A stream cannot be copied or pickled. Make another with stream(), and feed it the same steps.")


class _Session:
    """The plans and the memory of one stream. The caller holds the lock of `state`."""

    _proof: Increments
    _example: Columns
    """Arrays of the inputs' shapes and types, which take no memory."""

    def __init__(self, predictor: Predictor, names: Sequence[str]) -> None:
        self.state, self.length = predictor.state, 0
        self._predictor, self._query = predictor, predictor.query(names)
        self._purpose = f"stream {next(_serials)}"
        self._position = hidden(self._purpose, "position")
        self._clock = ex.Clock(hidden(self._purpose, "seed"), hidden(self._purpose, "step"))
        self._bound: BoundRoutine | None = None
        self._kept: dict[str, Kept] = {}
        self._shapes: dict[str, tuple[Any, ...]] = {}
        self._capacity = self._revision = 0
        self._declared = {name: x.keywords.get("shape", ()) for name, x in declarations(self._query.forward).items()}
        if self._declared.keys() == self._query.inputs.keys():
            sizes = {name: [int(n) if n.isdecimal() else 2 for n in shape] for name, shape in self._declared.items()}
            with contextlib.suppress(ShapeError):  # Only the data can tell, then. A refusal is raised now.
                self._first_proof({name: np.broadcast_to(False, shape) for name, shape in sizes.items()})

    def restart(self, seed: int, step: int) -> None:
        self.length = 0
        self.state.memory.put(self._clock.seed, np.int64(seed))
        self.state.memory.put(self._clock.step, np.int64(step))

    def advance(self, data: Any, read: Reader) -> list[np.ndarray]:
        bound = self._bound
        if bound is None or not bound.refeed(data):
            keys, data = len(data) if type(data) is dict else -1, read(data, self._query.inputs)
            bound = self._fed(data)
            bound.keys = keys
        total = self.length + data[self._proof.series[0]].shape[1]
        if total > 1 and not self._proof.holds_for(total):
            self._proof = self._proved(self._example, self._proof.series, total)
        if not self.length or total > self._capacity:
            self._make_room(total)
        if self.length and self._revision != self.state.revision:
            message = "The net has changed during this stream, which remembers what the old weights gave. Call reset()."
            warnings.warn(message, NetBuilderWarning, stacklevel=3)
        self._revision, memory = self.state.revision, self.state.memory
        memory[self._position][...] = self.length
        self._predictor.run(bound)
        self.length = total
        return [memory[name].copy() for name in bound.results]

    def _fed(self, batch: Columns) -> BoundRoutine:
        if self._bound is None or self._sizes_beside_time(batch) != self._shapes:
            if self.length:
                raise DataError(
                    f"Apart from time, this stream's inputs have the shapes {self._shapes}, and not "
                    f"{self._sizes_beside_time(batch)}. Call reset() to start on other sequences."
                )
            self._bind(batch)
        assert self._bound is not None
        steps = {name: batch[name].shape[1] for name in self._proof.series}
        if len(set(steps.values())) > 1:
            raise DataError(f"The inputs must bring the same number of steps, but have {steps}.")
        self._bound.feed(batch)
        return self._bound

    def _sizes_beside_time(self, batch: Columns) -> dict[str, tuple[Any, ...]]:
        timed = {name for name in self._proof.series if batch[name].ndim > 1}
        return {name: (len(x), "time", *x.shape[2:]) if name in timed else x.shape for name, x in batch.items()}

    def _bind(self, batch: Columns) -> None:
        proof = self._first_proof(batch)
        query, store = self._query, self.state.store
        instructions, kept = proof.rewritten(
            query.instructions, self._position, lambda number: hidden(self._purpose, f"memory {number}")
        )
        if self._bound is not None:
            self._bound.close()
        for name in self._kept:
            store.pop(name, None)
        self.state.memory.put(self._position, np.int32(0))
        self._proof, self._kept, self._capacity = proof, kept, 0
        self._example = {name: np.broadcast_to(x.dtype.type(0), x.shape) for name, x in batch.items()}
        self._shapes = self._sizes_beside_time(batch)
        routine = Routine(instructions, query.inputs, kept, False, query.names, query.steady, self._clock)
        self._bound = BoundRoutine(self.state, routine)

    def _first_proof(self, batch: Columns) -> Increments:
        """The series are a group of inputs that agree in axis 1. Those that declare it free are asked first."""
        groups: dict[str, list[str]] = {}
        for name, x in batch.items():
            if x.ndim > 1:
                declared = self._declared.get(name, ())
                groups.setdefault(declared[1] if len(declared) > 1 else str(x.shape[1]), []).append(name)
        failures: list[NetBuilderError] = []
        for size, length in itertools.product(sorted(groups, key=str.isdecimal), _PROOF_LENGTHS):
            try:
                proof = self._proved(batch, groups[size], length)
            except NetBuilderError as error:
                failures.append(error)
            else:
                if proof.is_general:
                    return proof
        raise failures[0] if failures else ModelError("A stream needs an input (batch, time, ...) of any length.")

    def _proved(self, batch: Columns, series: Sequence[str], length: int) -> Increments:
        query = self._query
        return Increments(query.forward, query.names, query.inputs, self.state.memory, batch, series, length)

    def _make_room(self, total: int) -> None:
        """For new sequences, zeros. Else the caches double, so that a step copies none of them on average."""
        memory, capacity = self.state.memory, max(_LEAST_CAPACITY, 1 << (total - 1).bit_length())
        for name, (shape, dtype, grows) in self._kept.items():
            if grows or not self.length:
                shape = (capacity, *shape) if grows else shape
                reserve(math.prod(shape) * dtype.itemsize, f"The memory of a stream of {total:,} steps")
                array = np.zeros(shape, dtype)
                if self.length:
                    array[: self.length] = memory[name][: self.length]
                memory.put(name, array)
        self._capacity = capacity
