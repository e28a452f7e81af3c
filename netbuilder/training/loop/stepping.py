"""Takes training steps: one batch at a time from Python, or whole stretches of an epoch in one compiled call."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Collection

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.compiler import Plan, profiler
from netbuilder.errors import ArgumentError, DataError, DivergenceError
from netbuilder.training.feeding import checks
from netbuilder.training.feeding.inputs import Input
from netbuilder.training.feeding.tables import Columns, Dataset
from netbuilder.training.loop.interrupts import uninterrupted
from netbuilder.training.loop.rollback import Rollback
from netbuilder.training.state import CLOCK, CURSOR, PENDING_STEPS, State, hidden
from netbuilder.training.step import divergence
from netbuilder.training.step.bound import ROWS, BoundRoutine, Routine, bind, bound_routine
from netbuilder.training.step.builder import StepBuilder, StepKind
from netbuilder.training.step.divergence import greatest_magnitude
from netbuilder.training.step.gradients import NEW_ROWS

_ORDER, _PICKED = hidden("order"), hidden("picked rows")
_COPIED_BYTES = 1 << 20
"""A smaller array is copied to where the last one was, which is quicker than pointing a plan at it."""
_QUICKLY_SCANNED_BYTES = 1 << 28
"""Ctrl-C may have to wait for a scan that was put off."""
_SNAPSHOT_SHARE = 0.01
"""Of the time, the most that goes into verifying and copying the state within an epoch."""


class Stepper:
    """Takes steps on batches that Python hands over. Each is guarded, so it either succeeds or changes nothing."""

    def __init__(self, state: State, builder: StepBuilder, kind: StepKind) -> None:
        self.state, self.builder, self.kind = state, builder, kind
        self.accumulate = builder.settings.accumulate
        self.first_routine = self.routine("whole" if self.accumulate == 1 else "first")
        self.compiles_epochs = self.accumulate == 1
        self.has_updated = False
        """Whether the latest step changed the parameters, which with accumulation most do not."""

    def routine(self, part: str) -> Routine:
        return self.builder.routine(dataclasses.replace(self.kind, part=part))  # type: ignore[arg-type]

    def step_batch(self, batch: Columns) -> int:
        """Step on a batch of a stream, and return its number of rows."""
        return self.step(batch).rows

    def step_rows(self, data: Dataset, rows: np.ndarray) -> None:
        self.step(data.take(rows), rows)

    def step(self, batch: Columns, rows: checks.RowNumbers = 0) -> BoundRoutine:
        self.state.revision += 1
        if self.accumulate == 1:
            self.flush()
            call = bind(self.state, self.first_routine, batch)
            call.run(rows)
            self.has_updated = True
            return call
        self.flush(least=self.accumulate)
        first = not self.state.count(PENDING_STEPS)
        call = bind(self.state, self.first_routine if first else self.routine("more"), batch)
        with uninterrupted():
            call.run(rows)
            self._append_rows(call.routine.keep, first)
        self.has_updated = self.flush(least=self.accumulate)
        return call

    def _append_rows(self, kept: Collection[str], first: bool) -> None:
        """Sparse gradients pile up on the host: in a plan, each new height of the pile would need another plan."""
        memory = self.state.memory
        for name in kept:
            if name.startswith(NEW_ROWS):
                pile = name.removeprefix(NEW_ROWS)
                memory.put(pile, memory[name] if first else np.concatenate([memory[pile], memory[name]]))

    def flush(self, least: int = 1) -> bool:
        """Update from the pending gradients, if at least so many batches have added to them."""
        if self.state.count(PENDING_STEPS) < least:
            return False
        self.state.revision += 1
        routine = self.routine("apply")
        try:
            bound_routine(self.state, routine, padded=True).run()
        except DivergenceError:
            self.state.memory.put(PENDING_STEPS, np.int64(0))
            raise
        return True


class CompiledEpoch:
    """Steps that pick their own batches from borrowed arrays, so that no Python runs between them.

    Where it can, it lets updates fuse into the backward pass and checks only the loss. The parameters are then known
    to be finite only after `settle`, which otherwise goes back to a snapshot and finds the last finite ones.

    A scan of large inputs for NaN would cost a short fit a twentieth of its time, so such steps check each batch while
    it is in the cache. A fault can be undone as long as the first snapshot stands; the scan happens before it goes.
    """

    def __init__(self, stepper: Stepper, rollback: Rollback, data: Dataset, tables: Columns, size: int) -> None:
        self.state, self.builder, self.rollback = stepper.state, stepper.builder, rollback
        self.data, self.tables, self.batch_size = data, tables, size
        self.guarded = self.routine = stepper.first_routine
        if not (self.builder.is_sparse or any(step.host for step in self.routine.steps)):
            self.routine = self.builder.routine(dataclasses.replace(stepper.kind, guarded=False))
        self._changing = [name for name in self.routine.keep if not ex.is_hidden(name)]
        self._watched = self.builder.watched(self.routine.steps)
        self._checked = [
            name
            for name, table in (tables.items() if self.routine is not self.guarded else ())
            if _COPIED_BYTES < table.nbytes <= _QUICKLY_SCANNED_BYTES and _has_features(data.inputs[name], table)
        ]
        self.unscanned = [] if self.state.count(CURSOR) else self._checked
        self._plans: dict[tuple[Routine, int], Plan | None] = {}
        self._is_settled, self._snapshot_revision, self._settle_at = True, -1, 0.0

    def open(self) -> None:
        for name, table in self.tables.items():
            self._lend(hidden("data", name), table)

    def _lend(self, name: str, array: np.ndarray) -> None:
        memory = self.state.memory
        (memory.put if array.nbytes <= _COPIED_BYTES else memory.borrow)(name, array)

    def close(self) -> None:
        for name in (_ORDER, *(hidden("data", name) for name in self.tables)):
            if name in self.state.memory and self.state.memory[name].nbytes > _COPIED_BYTES:
                del self.state.memory[name]

    def begin(self, order: np.ndarray) -> None:
        """Plan for the short last batch too: a shape fault must show before the first step."""
        self.state.memory.put(_ORDER, order)
        self._snapshot_revision = -1
        left = self.data.rows - self.state.count(CURSOR)
        for size in {min(self.batch_size, left), left % self.batch_size} - {0}:
            self._plan(self.routine, size)

    def advance(self, most: int) -> int:
        """Take up to `most` steps, and say how many."""
        state = self.state
        if self.routine is not self.guarded and self._snapshot_revision != state.revision:
            self._take_snapshot()
        self._is_settled = self.routine is self.guarded
        try:
            count = self._run(self.routine, most)
        except g.CheckError:
            self._scan()
            self._replay(state.count(CURSOR) + 1)
            return 0
        self._snapshot_revision = state.revision
        if time.perf_counter() > self._settle_at:
            self.settle()
            self._snapshot_revision = -1
        return count

    def profile(self, steps: int) -> profiler.Profile:
        """Time `steps` full batches from the start of the data, after one that warms the caches."""
        size = min(self.batch_size, self.data.rows)
        self.open()
        self.state.assign({_ORDER: np.resize(np.random.default_rng(0).permutation(self.data.rows), (steps + 1) * size)})
        if (plan := self._plan(self.routine, size)) is None:
            raise ArgumentError("Python takes part in each step of this net, so there is no one plan to profile.")
        with ex.explained():
            plan.run()
            return profiler.profile(plan, steps)

    def _scan(self) -> None:
        """Do the scan that was put off, unless steps have checked all rows. A fault undoes those steps."""
        names, self.unscanned = self.unscanned, []
        try:
            for name in names if self.state.count(CURSOR) < self.data.rows else ():
                checks.scan(self.data.inputs[name], self.data.columns[name])
        except DataError:
            with uninterrupted():
                self.rollback.restore()
            self._is_settled = True
            raise

    def _take_snapshot(self) -> None:
        began = time.perf_counter()
        self.rollback.take(self._changing)
        self._settle_at = began + max(1.0, 2 * (time.perf_counter() - began) / _SNAPSHOT_SHARE)

    def settle(self) -> None:
        """Make sure that the parameters are finite, or raise with the last ones that were."""
        if not self._is_settled:
            self._scan()
        if not self._is_settled and not self.rollback.are_finite(self._watched):
            self._replay(self.state.count(CURSOR))
        self._is_settled = True

    def _replay(self, until: int) -> None:
        """Take guarded steps up to the row `until`. One of them is expected to raise."""
        if not self.rollback.are_finite(self._watched):
            with uninterrupted():
                self.rollback.restore()
        self._is_settled, self._snapshot_revision = True, -1
        while (cursor := self.state.count(CURSOR)) < until:
            self._run(self.guarded, min(64, -((cursor - until) // self.batch_size)))

    def _run(self, routine: Routine, most: int) -> int:
        left = self.data.rows - self.state.count(CURSOR)
        size = min(self.batch_size, left)
        count, plan = min(most, left // size), self._plan(routine, size)
        self.state.revision += 1
        try:
            # Machine code cannot be interrupted in the middle of a step, and compiling it must stay interruptible.
            with uninterrupted() if type(plan) is Plan else contextlib.nullcontext(), ex.explained():
                (plan or self._runner(routine, size)).run(count)
        except g.CheckError as error:
            if routine is not self.guarded:
                raise
            raise self._explained(error, size) from None
        return count

    def _explained(self, error: g.CheckError, size: int) -> Exception:
        if divergence.is_guard(error.origin):
            return divergence.diagnose(self._steps(self.guarded, size), self.state.store)
        cursor = self.state.count(CURSOR)
        rows = np.array(self.state.memory[_ORDER][cursor : cursor + size])
        return checks.locate(error, self.data.take(rows), self.data.inputs, rows)

    def _plan(self, routine: Routine, size: int) -> Plan | None:
        if (routine, size) not in self._plans:
            self._plans[routine, size] = self._runner(routine, size).plan()
        return self._plans[routine, size]

    def _runner(self, routine: Routine, size: int) -> ex.Runner:
        state, extent = self.state, self._extent(size)
        state.memory.put(extent, np.empty((size, 0)))
        return state.runner(
            (routine, extent, tuple(self.data.bags), tuple(self._checked)),
            lambda: ex.Runner(
                self._steps(routine, size), state.store, routine.keep, threads=state.threads, clock=CLOCK
            ),
        )

    def _extent(self, size: int) -> str:
        """The blob whose first axis is as long as the batch. The short last one has its own, so that none moves."""
        return hidden("extent", "full" if size == self.batch_size else "last")

    def _steps(self, routine: Routine, size: int) -> list[ex.Instruction]:
        picks = [picking(routine, name, _PICKED, name in self.data.bags, name in self._checked) for name in self.tables]
        return [ex.inline(next_rows, [_ORDER, CURSOR, self._extent(size)], [_PICKED, ROWS]), *picks, *routine.steps]


def next_rows(order: g.Tensor, place: g.Tensor, extent: g.Tensor) -> tuple[g.Tensor, g.Tensor]:
    """The numbers of a batch's rows, and how many they are."""
    size = extent.shape[0]
    return g.gather(order, place + g.arange(size, np.int64)), g.constant(size, np.float64)


def _has_features(blob: Input, table: np.ndarray) -> bool:
    return blob.finite and table.dtype.kind == blob.target(table.dtype).kind == "f"


def picking(routine: Routine, name: str, picked: str, is_bags: bool, is_checked: bool = False) -> ex.Instruction:
    """Makes an input from the rows that the blob `picked` lists."""
    blob = routine.inputs[name]

    def pick(table: g.Tensor, rows: g.Tensor) -> g.Tensor:
        batch = g.gather(table, rows) if table.ndim else table
        batch = blob.cast(batch.reshape(batch.shape[0] * batch.shape[1], *batch.shape[2:]) if is_bags else batch)
        return g.check(batch, g.isfinite(greatest_magnitude(batch)), f"{name!r} is not finite") if is_checked else batch

    return ex.inline(pick, [hidden("data", name), picked], [name])
