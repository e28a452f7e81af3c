"""Stretches of an epoch in one compiled call."""

from __future__ import annotations

import contextlib
import functools
import time

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.compiler import Plan, profiler
from netbuilder.errors import ArgumentError, DataError
from netbuilder.training.feeding import checks
from netbuilder.training.feeding.inputs import Input
from netbuilder.training.loop import picking
from netbuilder.training.loop.interrupts import uninterrupted
from netbuilder.training.loop.stepping import Stepper
from netbuilder.training.state import CURSOR, hidden
from netbuilder.training.step import divergence
from netbuilder.training.step.bound import Routine

_ORDER = hidden("order")
_QUICKLY_SCANNED_BYTES = 1 << 28
"""Ctrl-C may have to wait for a scan that was put off."""
_SNAPSHOT_SHARE = 0.01
"""Of the time, the most that goes into verifying and copying the state within an epoch."""


class CompiledEpoch:
    """Steps that pick their own batches from borrowed arrays, so that no Python runs between them.

    Where it can, it lets updates fuse into the backward pass and checks only the loss. The parameters are then known
    to be finite only after `settle`, which otherwise goes back to a snapshot and finds the last finite ones.

    A scan of large inputs for NaN would cost a short fit a twentieth of its time, so such steps check each batch while
    it is in the cache. A fault can be undone as long as the first snapshot stands; the scan happens before it goes.
    """

    def __init__(self, stepper: Stepper, picker: picking.Picker, batch_size: int) -> None:
        self.state, self.rollback, self.picker = stepper.state, stepper.rollback, picker
        self.data, self.batch_size = picker.data, batch_size
        sample = self.data.take(slice(batch_size))
        self.guarded = self.routine = stepper.routine(sample)
        if not (stepper.builder.is_sparse or any(instruction.host for instruction in self.routine.instructions)):
            self.routine = stepper.routine(sample, guarded=False)
        self._changing = [name for name in self.routine.keep if not ex.is_hidden(name)]
        self._watched = stepper.builder.watched(self.routine.instructions)
        picker.checked = [
            name
            for name, table in (picker.tables.items() if self.routine is not self.guarded else ())
            if picking.COPIED_BYTES < table.nbytes <= _QUICKLY_SCANNED_BYTES
            and _has_features(self.data.inputs[name], table)
            and name not in picker.varying
        ]
        self.unscanned = [] if self.state.count(CURSOR) else list(picker.checked)
        self._is_settled, self._snapshot_revision, self._settle_at = True, -1, 0.0

    def close(self) -> None:
        self.picker.close()
        if _ORDER in self.state.memory and self.state.memory[_ORDER].nbytes > picking.COPIED_BYTES:
            del self.state.memory[_ORDER]

    def begin(self, order: np.ndarray) -> None:
        """Plan for the short last batch too: a shape fault must show before the first step."""
        self.picker.open()
        self.state.memory.put(_ORDER, order)
        self._snapshot_revision = -1
        left = self.data.rows - self.state.count(CURSOR)
        if self.picker.varying and left:
            self.picker.put_extents(self._extent(left), order[:1])
            self._runner(self.routine, self.batch_size).plan_for(self._extents(left))
        elif left:
            for size in {min(self.batch_size, left), left % self.batch_size} - {0}:
                self._runner(self.routine, size).plan()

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
        self.picker.open()
        rows = np.random.default_rng(0).permutation(self.data.rows)
        if self.picker.varying:  # One plan takes all steps at one size: that of a batch with the longest rows.
            longest = [each.lengths.argmax() for each in self.data.sequences.values()]
            rows = np.array([*longest, *rows[:size]])[:size]
        self.state.assign({_ORDER: np.resize(rows, (steps + 1) * size)})
        self.picker.put_extents(self._extent(size), rows[:size])
        if (plan := self._runner(self.routine, size).plan()) is None:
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
        cursor = self.state.count(CURSOR)
        size = min(self.batch_size, self.data.rows - cursor)
        count = min(most, (self.data.rows - cursor) // size)
        self.state.touch()
        try:
            if self.picker.varying:
                self._runner(routine, size).run_through(self._extents(count * size))
            else:
                plan = (runner := self._runner(routine, size)).plan()
                # Machine code cannot be interrupted in the middle of a step, and compiling it must stay interruptible.
                with uninterrupted() if type(plan) is Plan else contextlib.nullcontext(), ex.explained():
                    (plan or runner).run(count)
        except g.CheckError as error:
            if routine is not self.guarded:
                raise
            raise self._explained(error, size) from None
        return count

    def _extents(self, rows: int) -> list[dict[str, g.Shape]]:
        """Of the batches that the next so many rows make."""
        order = self.state.memory[_ORDER][self.state.count(CURSOR) :][:rows]
        full, rest = np.split(order, [rows - rows % self.batch_size])
        extents = functools.partial(self.picker.extents, self._extent(rows))
        return extents(full.reshape(-1, self.batch_size)) + (extents(rest[None]) if len(rest) else [])

    def _explained(self, error: g.CheckError, size: int) -> Exception:
        cursor = self.state.count(CURSOR)
        rows = np.array(self.state.memory[_ORDER][cursor : cursor + size])
        if not divergence.is_guard(error.origin):
            return checks.locate(error, self.data.take(rows), self.data.inputs, rows)
        self.picker.put_extents(self._extent(size), rows)
        return divergence.diagnose(self._instructions(self.guarded, size), self.state.store)

    def _runner(self, routine: Routine, size: int) -> ex.Runner:
        extent = self._extent(size)
        if not self.picker.varying:
            self.state.memory.writable(extent, (size, 0), np.dtype(float))
        key = routine, extent, self.picker.form
        return self.state.running(key, lambda: self._instructions(routine, size), routine.keep)

    def _extent(self, size: int) -> str:
        """The short last batch has its own, so that no array moves between epochs."""
        if self.picker.varying:
            return hidden("extent", " and ".join(self.picker.varying))  # Errors show this name.
        return hidden("last extent" if size < self.batch_size else "extent", "the batch")

    def _instructions(self, routine: Routine, size: int) -> list[ex.Instruction]:
        return [*self.picker.instructions(_ORDER, CURSOR, self._extent(size)), *routine.instructions]


def _has_features(blob: Input, table: np.ndarray) -> bool:
    return blob.finite and table.dtype.kind == blob.target(table.dtype).kind == "f"
