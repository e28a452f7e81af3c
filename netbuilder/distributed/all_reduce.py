"""Every rank holds the whole net, and applies the sum of all ranks' gradients."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from netbuilder.distributed.buffers import gradient_buckets
from netbuilder.distributed.placement import LEAST_SPLIT
from netbuilder.distributed.sprint import Sprint
from netbuilder.distributed.stepping import SharedStepper, join_rows, update_call
from netbuilder.distributed.trainer import SharedTrainer
from netbuilder.distributed.transpiler import Updates
from netbuilder.distributed.window import Window, is_element_wise
from netbuilder.errors import DivergenceError, NetBuilderError
from netbuilder.optimizer.program import TrainingProgram
from netbuilder.training.archive import PathLike
from netbuilder.training.files.checkpoint import Contents
from netbuilder.training.files.container import read_archive
from netbuilder.training.loop.epochs import ArrayEpochs, EpochRunner
from netbuilder.training.loop.rollback import Rollback
from netbuilder.training.state import CURSOR, OWN
from netbuilder.training.step.builder import Settings, StepKind, last
from netbuilder.training.step.definition import NetDefinition


class AllReduceStepper(SharedStepper):
    bucket_bytes: int
    rollback: Rollback
    window: Window | None = None
    """Given if these steps can do without guards, and without any rank having the whole of a summed gradient."""
    _is_hasty = False
    _sprint: Sprint | None = None

    def run_slice(self, take_steps: Callable[[], int]) -> int:
        """Through the window, steps check only the loss. If they diverge, guarded steps go over them again."""
        if self.window is None:
            return take_steps()
        state = self.state
        changing = {*self.first_routine.keep, *state.starting_with(OWN)}
        self.rollback.take([name for name in (*state.names, *state.starting_with(OWN)) if name in changing])
        self._is_hasty = True
        try:
            with contextlib.suppress(DivergenceError):
                count = take_steps()
                if self.rollback.are_finite(self.builder.watched(self.first_routine.steps)):
                    return count
        finally:
            self._is_hasty = False
        self.window.close(state)
        self.window = None
        self.rollback.restore()
        return take_steps()

    def step_many(self, source: EpochRunner, most: int) -> int:
        if not (self._is_hasty and self.window and self.window.is_open and isinstance(source, ArrayEpochs)):
            return 0
        data, size, cursor = source.data, source.batch_size, self.state.count(CURSOR)
        count = min(most, (data.rows - cursor) // size)
        self._choose_share(data)
        if not count or size < self.workers or self.kind.weighted or not Sprint.suits(self.share):
            return 0
        if self._sprint is None:
            if (tables := data.gatherable()) is None:
                return 0
            self._sprint = Sprint(self.state, self.builder, self.window, data, tables)
        rows, (start, stop) = source.order[cursor : cursor + count * size].reshape(count, size), self._own_span(size)
        self._put_factors(data, rows[0], start, stop)
        self.state.revision += 1
        if (result := self._sprint.run(self.share, rows[:, start:stop])) is None:
            raise DivergenceError  # Whatever the fault was, guarded steps will meet it again.
        count, tallies, sums = result
        self._record(sums / count, {}, count * size, count * size)
        self._record(tallies, {}, 0, 0)
        self.state.memory[CURSOR][...] += count * size
        return count

    def close(self) -> None:
        if self._sprint is not None:
            self._sprint.close()

    def _exchange(self, fault: NetBuilderError | None, has_rows: bool, weight: float, rows: int) -> None:
        job, state, builder, tallies = self.job, self.state, self.builder, self._own_tallies(fault)
        window = self.window if self._is_hasty else None
        if window is None:
            job.wait([job.world.Iallreduce(job.mpi.IN_PLACE, x) for x in (tallies, *self._buckets())])
        else:
            if not window.is_open:
                builder.derived.pop(gradient_buckets, None)
                window.open(state)
            window.add_up(tallies)
        if np.isnan(tallies[0]):
            job.raise_first("a failed step", fault)
        if builder.is_sparse:
            own = {name: self._sparse_rows(name, has_rows) for name, blobs in builder.trained.items() if blobs.indices}
            by_worker = job.collect(job.world, own)
            for name in own:
                join_rows(state, name, [each[name] for each in by_worker])
        if window is None:
            update_call(state, builder, self.kind).run()
        else:
            window.update_plan(state, builder).run()
            window.barrier()
        norms = {name: float(state.memory[last(name)]) for name in builder.norm_groups(self.kind)}
        self._record(tallies, norms, weight, rows)

    def _buckets(self) -> list[np.ndarray]:
        known = self.builder.derived
        if gradient_buckets not in known:
            dense = [name for name, blobs in self.builder.trained.items() if blobs.indices is None]
            known[gradient_buckets] = gradient_buckets(self.job, self.state.memory, dense, self.bucket_bytes)
        return known[gradient_buckets]


class AllReduceTrainer(SharedTrainer):
    _strategy: Any

    def _start_rank(
        self, definition: NetDefinition, program: TrainingProgram, settings: Settings, seed: int, threads: int
    ) -> None:
        super()._start_rank(definition, program, settings, seed, threads)
        self._workers, self._window = self._job.size, None
        if self._strategy.shared_memory and self._job.is_one_machine and settings.max_gradient_norm is None:
            self._window = self._new_window(definition, program)

    def _new_window(self, definition: NetDefinition, program: TrainingProgram) -> Window | None:
        """None if some update needs the whole gradient of another parameter, or if shared memory is short."""
        memory, divided = self._state.memory, {}
        try:
            updates = Updates(definition, self._state.names)
            for name, (values, indices) in definition.gradients.items():
                is_large = indices is None and memory[name].size >= LEAST_SPLIT and len(memory[name]) >= self._workers
                if is_large and updates.acts_on_rows(name, program.optimizers[name], memory[name].shape):
                    divided[name] = is_element_wise(updates.of([name], is_first=False), name, values, memory)
        except NetBuilderError:
            return None
        window = Window(self._job, self._state, definition, divided)
        return window if not updates.terms and all(self._job.gather("Trainer(...)", window.has_room())) else None

    def _stepper(self, kind: StepKind) -> AllReduceStepper:
        builder = self._steps_builder()
        stepper = AllReduceStepper(self._state, builder, kind, self._job, self._workers)
        stepper.bucket_bytes, stepper.rollback = self._strategy.bucket_bytes, self._rollback
        has_effects = any(step.host for step in stepper.first_routine.steps)
        if kind.cursor == "rows" and not (kind.norms or has_effects or builder.is_sparse):
            stepper.window = self._window
        elif self._window is not None:
            self._window.close(self._state)
        return stepper

    @contextlib.contextmanager
    def _changing(self, place: str, facts: Mapping[str, object]) -> Iterator[None]:
        with super()._changing(place, facts):
            if self._window is not None:
                self._window.close(self._state)
            yield

    def _read_on_rank(self, path: PathLike) -> tuple[Contents, str]:
        archive = read_archive(path)
        return Contents.from_archive(archive, os.fspath(path)), archive.digest
