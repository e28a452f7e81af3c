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
from netbuilder.training import audit, divergence
from netbuilder.training.calls import Call, Task, fed_call, rows_step
from netbuilder.training.data import Columns, Dataset
from netbuilder.training.gradients import NEW_ROWS
from netbuilder.training.inputs import Input
from netbuilder.training.interrupts import uninterrupted
from netbuilder.training.snapshot import Snapshot, greatest_magnitude
from netbuilder.training.state import CLOCK, CURSOR, PENDING_STEPS, State, hidden
from netbuilder.training.tasks import StepBuilder, Variant

_ORDER, _PICKED = hidden("order"), hidden("picked rows")
_COPIED_BYTES = 1 << 20
"""A smaller array is copied to where the last one was, which is quicker than pointing a plan at it."""
_QUICKLY_SCANNED_BYTES = 1 << 28
"""Ctrl-C may have to wait for a scan that was put off."""
_SNAPSHOT_SHARE = 0.01
"""Of the time, the most that goes into verifying and copying the state within an epoch."""


class Stepper:
    """Takes steps on batches that Python hands over. Each is guarded, so it either succeeds or changes nothing."""

    def __init__(self, state: State, builder: StepBuilder, variant: Variant) -> None:
        self.state, self.builder, self.variant = state, builder, variant
        self.accumulate = builder.settings.accumulate
        self.first_task = self.task("whole" if self.accumulate == 1 else "first")
        self.compiles_epochs = self.accumulate == 1
        self.has_updated = False
        """Whether the latest step changed the parameters, which with accumulation most do not."""

    def task(self, part: str) -> Task:
        return self.builder.task(dataclasses.replace(self.variant, part=part))  # type: ignore[arg-type]

    def step_batch(self, batch: Columns) -> int:
        """Step on a batch of a stream, and return its number of rows."""
        return self.step(batch).rows

    def step_rows(self, data: Dataset, rows: np.ndarray) -> None:
        self.step(data.take(rows), rows)

    def step(self, batch: Columns, rows: audit.RowNumbers = 0) -> Call:
        self.state.revision += 1
        if self.accumulate == 1:
            self.flush()
            call = fed_call(self.state, self.first_task, batch)
            call.run(rows)
            self.has_updated = True
            return call
        self.flush(least=self.accumulate)
        first = not self.state.count(PENDING_STEPS)
        call = fed_call(self.state, self.first_task if first else self.task("more"), batch)
        with uninterrupted():
            call.run(rows)
            self._append_rows(call.task.keep, first)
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
        task = self.task("apply")
        try:
            self.state.cached(task, lambda: Call(self.state, task, {}, padded=True)).run()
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

    def __init__(self, stepper: Stepper, snapshot: Snapshot, data: Dataset, tables: Columns, size: int) -> None:
        self.state, self.builder, self.snapshot = stepper.state, stepper.builder, snapshot
        self.data, self.tables, self.batch_size = data, tables, size
        self.guarded = self.task = stepper.first_task
        if not (self.builder.is_sparse or any(step.host for step in self.task.steps)):
            self.task = self.builder.task(dataclasses.replace(stepper.variant, guarded=False))
        self._changing = [name for name in self.task.keep if not ex.is_hidden(name)]
        self._watched = self.builder.watched(self.task.steps)
        self._checked = [
            name
            for name, table in (tables.items() if self.task is not self.guarded else ())
            if _COPIED_BYTES < table.nbytes <= _QUICKLY_SCANNED_BYTES and _has_features(data.inputs[name], table)
        ]
        self.unscanned = [] if self.state.count(CURSOR) else self._checked
        self._plans: dict[tuple[Task, int], Plan | None] = {}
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
            self._plan(self.task, size)

    def advance(self, most: int) -> int:
        """Take up to `most` steps, and say how many."""
        state = self.state
        if self.task is not self.guarded and self._snapshot_revision != state.revision:
            self._take_snapshot()
        self._is_settled = self.task is self.guarded
        try:
            count = self._run(self.task, most)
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
        if (plan := self._plan(self.task, size)) is None:
            raise ArgumentError("Python takes part in each step of this net, so there is no one plan to profile.")
        with ex.explained():
            plan.run()
            return profiler.profile(plan, steps)

    def _scan(self) -> None:
        """Do the scan that was put off, unless steps have checked all rows. A fault undoes those steps."""
        names, self.unscanned = self.unscanned, []
        try:
            for name in names if self.state.count(CURSOR) < self.data.rows else ():
                audit.scan(self.data.inputs[name], self.data.columns[name])
        except DataError:
            with uninterrupted():
                self.snapshot.restore()
            self._is_settled = True
            raise

    def _take_snapshot(self) -> None:
        began = time.perf_counter()
        self.snapshot.take(self._changing)
        self._settle_at = began + max(1.0, 2 * (time.perf_counter() - began) / _SNAPSHOT_SHARE)

    def settle(self) -> None:
        """Make sure that the parameters are finite, or raise with the last ones that were."""
        if not self._is_settled:
            self._scan()
        if not self._is_settled and not self.snapshot.are_finite(self._watched):
            self._replay(self.state.count(CURSOR))
        self._is_settled = True

    def _replay(self, until: int) -> None:
        """Take guarded steps up to the row `until`. One of them is expected to raise."""
        if not self.snapshot.are_finite(self._watched):
            with uninterrupted():
                self.snapshot.restore()
        self._is_settled, self._snapshot_revision = True, -1
        while (cursor := self.state.count(CURSOR)) < until:
            self._run(self.guarded, min(64, -((cursor - until) // self.batch_size)))

    def _run(self, task: Task, most: int) -> int:
        left = self.data.rows - self.state.count(CURSOR)
        size = min(self.batch_size, left)
        count, plan = min(most, left // size), self._plan(task, size)
        self.state.revision += 1
        try:
            # Machine code cannot be interrupted in the middle of a step, and compiling it must stay interruptible.
            with uninterrupted() if type(plan) is Plan else contextlib.nullcontext(), ex.explained():
                (plan or self._runner(task, size)).run(count)
        except g.CheckError as error:
            if task is not self.guarded:
                raise
            raise self._explained(error, size) from None
        return count

    def _explained(self, error: g.CheckError, size: int) -> Exception:
        if divergence.is_guard(error.origin):
            return divergence.diagnose(self._steps(self.guarded, size), self.state.store)
        cursor = self.state.count(CURSOR)
        rows = np.array(self.state.memory[_ORDER][cursor : cursor + size])
        return audit.locate(error, self.data.take(rows), self.data.inputs, rows)

    def _plan(self, task: Task, size: int) -> Plan | None:
        if (task, size) not in self._plans:
            self._plans[task, size] = self._runner(task, size).plan()
        return self._plans[task, size]

    def _runner(self, task: Task, size: int) -> ex.Runner:
        state = self.state
        return state.cached(
            (task, "epoch", size, tuple(self.data.bags), tuple(self._checked)),
            lambda: ex.Runner(self._steps(task, size), state.store, task.keep, threads=state.threads, clock=CLOCK),
        )

    def _steps(self, task: Task, size: int) -> list[ex.Step]:
        def next_rows(order: g.Tensor, cursor: g.Tensor) -> g.Tensor:
            return g.gather(order, cursor + g.arange(size, np.int64))

        picks = [picking(task, name, _PICKED, name in self.data.bags, name in self._checked) for name in self.tables]
        return [rows_step(size), ex.inline(next_rows, [_ORDER, CURSOR], [_PICKED]), *picks, *task.steps]


def _has_features(blob: Input, table: np.ndarray) -> bool:
    return blob.finite and table.dtype.kind == blob.target(table.dtype).kind == "f"


def picking(task: Task, name: str, picked: str, is_bags: bool, is_checked: bool = False) -> ex.Step:
    """Makes an input from the rows that the blob `picked` lists."""
    blob = task.inputs[name]

    def pick(table: g.Tensor, rows: g.Tensor) -> g.Tensor:
        batch = g.gather(table, rows) if table.ndim else table
        batch = blob.cast(batch.reshape(batch.shape[0] * batch.shape[1], *batch.shape[2:]) if is_bags else batch)
        return g.check(batch, g.isfinite(greatest_magnitude(batch)), f"{name!r} is not finite") if is_checked else batch

    return ex.inline(pick, [hidden("data", name), picked], [name])
