"""Steps that all ranks take together, each worker on its own rows of the batch."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from netbuilder import execution as ex
from netbuilder.distributed import shares
from netbuilder.distributed.job import Job
from netbuilder.errors import DataError, DistributedError, DivergenceError, NetBuilderError, ShapeError
from netbuilder.training.feeding.tables import Columns, Dataset
from netbuilder.training.loop.epochs import ArrayEpochs, EpochRunner
from netbuilder.training.loop.stepping import Stepper
from netbuilder.training.state import CURSOR, RATE_SCALE, STEPS, TOTAL, WEIGHT, State
from netbuilder.training.step.bound import BoundRoutine, Routine, bind, bound_routine
from netbuilder.training.step.builder import RATE, StepBuilder, StepKind
from netbuilder.training.step.measures import LOSS, last, merged

SparseRows = tuple[np.ndarray, np.ndarray]
"""Ids, and a row of the gradient for each."""

_SAMPLED_ROWS, _SAMPLED_ELEMENTS = 16, 1024


class SharedStepper(Stepper):
    """Cuts a batch into one run of rows for each worker, and keeps the books. Subclasses exchange the gradients."""

    slice_seconds = 0.25

    def __init__(self, builder: StepBuilder, kind: StepKind, job: Job, workers: int, staleness: int = 0) -> None:
        super().__init__(builder, kind)
        self.job, self.workers, self.staleness = job, workers, staleness
        self.compiles_epochs, self.has_updated = False, True
        self.compares_batches = True
        self.share: shares.Share
        self._data: Dataset | None = None
        self._factors: dict[str, Any] = {}

    def step_batch(self, batch: Columns) -> None:
        if not self.kind.cursor:
            self.job.agree("step", fingerprint(batch) | {"rate_scale": float(self.state.memory[RATE_SCALE])})
        elif self.compares_batches:
            self.job.agree("a batch", fingerprint(batch))
        data = Dataset(batch, self.inputs)
        self.step_rows(data, np.arange(data.rows))
        if not self.kind.cursor:
            self.catch_up()

    def step_rows(self, data: Dataset, rows: np.ndarray) -> None:
        self._choose_share(data, rows)
        self.state.touch()
        start, stop = self._own_span(len(rows))
        fault = self._compute(data, rows, start, stop) if self.job.rank < self.workers else None
        self._exchange(fault, start < stop)
        memory = self.state.memory
        memory[STEPS][...] += 1
        if self.kind.cursor:
            memory[CURSOR][...] += len(rows) if self.kind.cursor == "rows" else 1

    def advance(self, epochs: EpochRunner, most: int) -> int | None:
        """Each rank measures time and listens to callbacks on its own, so they settle on the length of the slice."""
        if isinstance(epochs, ArrayEpochs) and self.state.count(CURSOR) >= epochs.data.rows:
            return None
        # A gradient callback may call stop, which holds from the very next step.
        wish = 1 if self.kind.hooked else most, float(self.state.memory[RATE_SCALE])
        wishes, scales = zip(*self.job.gather("a step of fit", wish), strict=True)
        if len(set(scales)) > 1:
            raise DistributedError(f"The ranks have different values of rate_scale, {scales}. Set it on all of them.")
        return self._run_slice(epochs, min(wishes)) or None

    def _run_slice(self, epochs: EpochRunner, most: int) -> int:
        """Take the steps between two meetings of all ranks, and say how many there were."""
        count = 0
        while count < most and (taken := self._next_steps(epochs, most - count)):
            count += taken
        self.catch_up()
        return count

    def _next_steps(self, epochs: EpochRunner, most: int) -> int | None:
        return epochs.advance(1)

    def _own_span(self, rows: int) -> tuple[int, int]:
        """Rounds up, so that rank 0 always has rows."""
        return -(-rows * self.job.rank // self.workers), -(-rows * (self.job.rank + 1) // self.workers)

    def _put_factors(self, data: Dataset, rows: np.ndarray, start: int, stop: int) -> None:
        factors = self.share.factors(self.state, data, rows, start, stop)
        if factors != self._factors or self.share.counting:
            self._factors = factors
            for name, factor in factors.items():
                self.state.memory.put(name, factor)

    def _choose_share(self, data: Dataset, rows: np.ndarray) -> None:
        """The facts are those of a worker's part, since a net may insist on its number of rows."""
        if data is not self._data:
            facts = self.builder.row_facts(self.kind, data.take(rows[: -(-len(rows) // self.workers)], rows))
            kind = StepKind(
                metrics=self.kind.metrics, weighted=self.kind.weighted, classes=self.kind.classes, facts=facts
            )
            self.share = self.builder.once((shares.Share, kind), lambda: shares.share_of(self.builder, kind))
            self._data = data

    def _compute(self, data: Dataset, rows: np.ndarray, start: int, stop: int) -> NetBuilderError | None:
        """This worker's gradients. A fault is returned, so that all ranks can learn of it and raise it."""
        # A worker that has no rows computes on another's and counts for nothing, which keeps it in step.
        own = rows[start:stop] if start < stop else rows[:1]
        try:
            self._put_factors(data, rows, start, stop)
            bind(self.state, self.share.routine, data.take(own, rows)).run(own)
        except (DataError, DivergenceError, ShapeError) as error:
            if self.staleness:
                self.job.abort(error)
            return error
        return None

    def _exchange(self, fault: NetBuilderError | None, has_rows: bool) -> None:
        raise NotImplementedError

    def catch_up(self) -> None:
        """Bring every rank up to date with all steps so far."""

    def _own_tallies(self, fault: NetBuilderError | None) -> np.ndarray:
        """A fault travels as a loss of NaN."""
        return self.state.memory[shares.TALLIES] if fault is None else np.full(self.share.tallies, np.nan)

    def _sparse_rows(self, name: str, has_rows: bool) -> list[SparseRows]:
        """This worker's part of a sparse gradient: one run for each lookup of the table."""
        memory = self.state.memory
        indices, values = memory[shares.indices_blob(name)], memory[shares.values_blob(name)]
        ends = np.cumsum(memory.get(shares.runs_blob(name), [0]))[:-1]
        runs = zip(np.split(indices, ends), np.split(values, ends), strict=True)
        return [(ids[: len(ids) * has_rows].copy(), rows[: len(ids) * has_rows].copy()) for ids, rows in runs]

    def _record(self, tallies: np.ndarray, norms: Mapping[str, Any], sums: np.ndarray | None = None) -> None:
        """Enter the merged results of one step. `sums` are those of several, of which it was the last."""
        memory, labels = self.state.memory, self.share.labels
        position = 2 * len(labels)
        own = dict(zip(labels, tallies[:position].reshape(-1, 2).tolist(), strict=True))
        for name in (LOSS, *self.kind.metrics):
            memory.put(last(name), merged(name, own) if own[name][1] else 0.0)
        for name, norm in norms.items():
            memory.put(last(name), norm)
        if self.kind.cursor:
            added = own if sums is None else dict(zip(labels, sums[:position].reshape(-1, 2).tolist(), strict=True))
            added |= {name: [norm, 1] for name, norm in norms.items() if self.kind.norms == "tags" and name != RATE}
            for label, pair in added.items():
                for name, amount in zip((TOTAL + label, WEIGHT + label), pair, strict=True):
                    memory.put(name, np.float64(memory.get(name, 0) + amount))
        for array in map(memory.__getitem__, self.share.statistics):
            array[...] = tallies[position : position + array.size].reshape(array.shape)
            position += array.size


def join_rows(state: State, name: str, by_worker: Sequence[Sequence[SparseRows]]) -> None:
    """Put the workers' rows in the order of the whole batch."""
    runs = [run for lookup in zip(*by_worker, strict=True) for run in lookup]
    ids, rows = zip(*runs, strict=True)
    for blob, parts in ((shares.indices_blob(name), ids), (shares.values_blob(name), rows)):
        shape = (sum(map(len, parts)), *parts[0].shape[1:])
        np.concatenate(parts, out=state.memory.writable(joined_blob(blob), shape, parts[0].dtype))


def joined_blob(blob: str) -> str:
    """Where the rows of all workers go."""
    return blob.replace("shared", "joined", 1)


def update_call(state: State, builder: StepBuilder, kind: StepKind) -> BoundRoutine:
    """The update from the summed dense gradients and the joined sparse ones."""
    kind = StepKind(norms=kind.norms, hooked=kind.hooked)
    routine = builder.once(("update", kind), lambda: _update_routine(builder, kind))
    return bound_routine(state, routine)


def _update_routine(builder: StepBuilder, kind: StepKind) -> Routine:
    sources: dict[str, str] = {}
    for name, (values, indices) in builder.trained.items():
        if indices is None:
            sources[shares.values_blob(name)] = values
        else:
            sources |= {joined_blob(shares.values_blob(name)): values, joined_blob(shares.indices_blob(name)): indices}
    return builder.update_routine(kind, [ex.inline(summed_gradient, [a], [b]) for a, b in sources.items()])


def summed_gradient(x: Any) -> Any:
    """Errors show this name."""
    return x


def fingerprint(arrays: Mapping[str, Any]) -> dict[str, str]:
    """Each array's type and shape, and a digest of a few of its rows."""
    return {f"the array {name!r}": _described(np.atleast_1d(array)) for name, array in arrays.items()}


def _described(array: np.ndarray) -> str:
    rows = array[:: max(1, len(array) // _SAMPLED_ROWS)]
    sample = rows.flat[:: max(1, rows.size // _SAMPLED_ELEMENTS) | 1]
    return f"{array.dtype} {array.shape} with the digest {hashlib.blake2b(sample.tobytes(), digest_size=4).hexdigest()}"
