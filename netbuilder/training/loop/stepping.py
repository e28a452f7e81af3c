"""Takes training steps on batches that Python hands over."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np

from netbuilder.errors import DivergenceError
from netbuilder.training.feeding.checks import RowNumbers
from netbuilder.training.feeding.tables import Columns, Dataset
from netbuilder.training.loop.interrupts import uninterrupted
from netbuilder.training.loop.rollback import Rollback
from netbuilder.training.state import PENDING_STEPS, TOTAL, WEIGHT
from netbuilder.training.step.bound import BoundRoutine, Routine, bind, bound_routine
from netbuilder.training.step.builder import StepBuilder, StepKind
from netbuilder.training.step.gradients import NEW_ROWS

if TYPE_CHECKING:
    from netbuilder.training.loop.epochs import EpochRunner


class Stepper:
    """Each step is guarded, so it either succeeds or changes nothing."""

    slice_seconds = 0.05
    """How long one `advance` should take. Python's signal handlers run only between two compiled calls."""

    def __init__(self, builder: StepBuilder, kind: StepKind) -> None:
        self.state, self.builder, self.kind = builder.state, builder, kind
        self.rollback = builder.once(Rollback, lambda: Rollback(builder.state))
        self.inputs = builder.inputs_of(kind)
        self.accumulate = builder.settings.accumulate
        self.compiles_epochs = self.accumulate == 1
        self.has_updated = False
        """Whether the latest step changed the parameters, which with accumulation most do not."""
        self._provided: set[Routine] = set()

    def routine(self, batch: Columns | None, **changes: Any) -> Routine:
        """For batches like this one, with the epoch's sums that it adds to."""
        kind = self.kind if batch is None else self.builder.kind_for(self.kind, batch)
        routine = self.builder.routine(dataclasses.replace(kind, **changes) if changes else kind)
        if routine not in self._provided:
            self._provided.add(routine)
            for name in routine.keep:
                if name.startswith((TOTAL, WEIGHT)) and name not in self.state.memory:
                    self.state.memory.put(name, np.float64(0))
        return routine

    def advance(self, epochs: EpochRunner, most: int) -> int | None:
        """One slice of `fit`: see `EpochRunner.advance`."""
        return epochs.advance(most)

    def close(self) -> None:
        """Let go of the user's data."""

    def step_batch(self, batch: Columns) -> BoundRoutine | None:
        """Step on a whole batch. Returns what ran, if running that again is all that the next step takes."""
        bound = self._step(batch, 0)
        return bound if self.accumulate == 1 else None

    def step_rows(self, data: Dataset, rows: np.ndarray) -> None:
        self._step(data.take(rows), rows)

    def _step(self, batch: Columns, rows: RowNumbers) -> BoundRoutine:
        self.state.touch()
        if self.accumulate == 1:
            self.flush()
            self.bound = bind(self.state, self.routine(batch), batch)
            self.bound.run(rows)
            self.has_updated = True
            return self.bound
        self.flush(least=self.accumulate)
        first = not self.state.count(PENDING_STEPS)
        self.bound = bind(self.state, self.routine(batch, part="first" if first else "more"), batch)
        with uninterrupted():
            self.bound.run(rows)
            self._append_rows(self.bound.routine.keep, first)
        self.has_updated = self.flush(least=self.accumulate)
        return self.bound

    def _append_rows(self, kept: Collection[str], first: bool) -> None:
        """Sparse gradients pile up on the host, since a plan cannot grow an array that it reads."""
        memory = self.state.memory
        for name in kept:
            if name.startswith(NEW_ROWS):
                pile = name.removeprefix(NEW_ROWS)
                memory.put(pile, memory[name] if first else np.concatenate([memory[pile], memory[name]]))

    def flush(self, least: int = 1) -> bool:
        """Update from the pending gradients, if at least so many batches have added to them."""
        if self.state.count(PENDING_STEPS) < least:
            return False
        self.state.touch()
        try:
            bound_routine(self.state, self.routine(None, part="apply", weighted=False, outputs=())).run()
        except DivergenceError:
            self.state.memory.put(PENDING_STEPS, np.int64(0))
            raise
        return True
