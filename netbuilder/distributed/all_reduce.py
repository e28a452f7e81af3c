"""Every rank holds the whole net, and applies the sum of all ranks' gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from netbuilder.distributed.buffers import gradient_buckets
from netbuilder.distributed.job import Job
from netbuilder.distributed.peers import SharedPeers
from netbuilder.distributed.placement import LEAST_SPLIT
from netbuilder.distributed.sprint import Sprint
from netbuilder.distributed.stepping import SharedStepper, join_rows, update_call
from netbuilder.distributed.strategies import AllReduce
from netbuilder.distributed.transpiler import Updates
from netbuilder.distributed.window import Window
from netbuilder.errors import DivergenceError, NetBuilderError
from netbuilder.optimizer.program import TrainingProgram
from netbuilder.training.loop.epochs import ArrayEpochs, EpochRunner
from netbuilder.training.state import CURSOR, OWN, State
from netbuilder.training.step.builder import StepBuilder, StepKind
from netbuilder.training.step.definition import NetDefinition
from netbuilder.training.step.measures import last
from netbuilder.training.step.recording import Recording


class AllReduceStepper(SharedStepper):
    def __init__(
        self, builder: StepBuilder, kind: StepKind, job: Job, bucket_bytes: int, window: Window | None
    ) -> None:
        super().__init__(builder, kind, job, job.size)
        self.bucket_bytes, self._plain = bucket_bytes, self.routine(None, weighted=False)
        has_effects = any(instruction.host for instruction in self._plain.instructions)
        self.window = window if kind.cursor == "rows" and not (kind.norms or has_effects or builder.is_sparse) else None
        """Given if these steps can do without guards, and without any rank having the whole of a summed gradient."""
        if window is not None and self.window is None:
            window.close(self.state)
        self._is_hasty = False
        self._sprint: Sprint | None = None

    def _run_slice(self, epochs: EpochRunner, most: int) -> int:
        """Through the window, steps check only the loss. If they diverge, guarded steps go over them again."""
        if self.window is None:
            return super()._run_slice(epochs, most)
        state = self.state
        changing = {*self._plain.keep, *state.starting_with(OWN)}
        self.rollback.take([name for name in (*state.names, *state.starting_with(OWN)) if name in changing])
        self._is_hasty = True
        try:
            with contextlib.suppress(DivergenceError):
                count = super()._run_slice(epochs, most)
                if self.rollback.are_finite(self.builder.watched(self._plain.instructions)):
                    return count
        finally:
            self._is_hasty = False
        self.window.close(state)
        self.window = None
        self.rollback.restore()
        return super()._run_slice(epochs, most)

    def _next_steps(self, epochs: EpochRunner, most: int) -> int | None:
        return self._sprinted(epochs, most) or epochs.advance(1)

    def _sprinted(self, epochs: EpochRunner, most: int) -> int:
        """Take up to `most` steps in a sprint, and say how many; 0 if these steps allow none."""
        if not (self._is_hasty and self.window and self.window.is_open and isinstance(epochs, ArrayEpochs)):
            return 0
        data, size, cursor = epochs.data, epochs.batch_size, self.state.count(CURSOR)
        count = min(most, (data.rows - cursor) // size)
        if not count or size < self.workers or self.kind.weighted or data.sequences or data.uneven:
            return 0
        rows, (start, stop) = epochs.order[cursor : cursor + count * size].reshape(count, size), self._own_span(size)
        self._choose_share(data, rows[0])
        if not self.share.may_merge_late:
            return 0
        if self._sprint is None or self._sprint.picker.data is not data:
            if (picker := epochs.picker()) is None:
                return 0
            self._sprint = Sprint(self.builder, self.window, picker)
        self._put_factors(data, rows[0], start, stop)
        self.state.touch()
        if (result := self._sprint.run(self.share, rows[:, start:stop])) is None:
            raise DivergenceError  # Whatever the fault was, guarded steps will meet it again.
        count, tallies, sums = result
        self._record(tallies, {}, sums)
        self.state.memory[CURSOR][...] += count * size
        return count

    def close(self) -> None:
        if self._sprint is not None:
            self._sprint.picker.close()

    def _exchange(self, fault: NetBuilderError | None, has_rows: bool) -> None:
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
        self._record(tallies, norms)

    def _buckets(self) -> list[np.ndarray]:
        dense = (name for name, blobs in self.builder.trained.items() if blobs.indices is None)
        return self.builder.once(
            gradient_buckets, lambda: gradient_buckets(self.job, self.state.memory, list(dense), self.bucket_bytes)
        )


class AllReducePeers(SharedPeers):
    strategy: AllReduce
    _window: Window | None = None

    def _new_state(self, recording: Recording, seed: int, threads: int | None) -> State:
        self._state = super()._new_state(recording, seed, threads)
        if self.strategy.shared_memory and self.job.is_one_machine and recording.settings.max_gradient_norm is None:
            self._window = self._new_window(recording.definition, recording.program)
        return self._state

    def _new_window(self, definition: NetDefinition, program: TrainingProgram) -> Window | None:
        """None if some update needs the whole gradient of another parameter, or if shared memory is short."""
        memory, divided = self._state.memory, {}
        try:
            updates = Updates(definition, {name: memory[name] for name in self._state.names if name in memory})
            for name, (_, indices) in definition.gradients.items():
                is_large = indices is None and memory[name].size >= LEAST_SPLIT and len(memory[name]) >= self.workers
                if is_large and updates.acts_on_rows(name, program.optimizers[name]):
                    divided[name] = updates.is_element_wise(name)
        except NetBuilderError:
            return None
        window = Window(self.job, self._state, definition, divided)
        return window if not updates.terms and all(self.job.gather("Trainer(...)", window.has_room())) else None

    def stepper(self, builder: StepBuilder, kind: StepKind) -> AllReduceStepper:
        return AllReduceStepper(builder, kind, self.job, self.strategy.bucket_bytes, self._window)

    @contextlib.contextmanager
    def changing(self, call: str, facts: object = None) -> Iterator[None]:
        with super().changing(call, facts):
            if self._window is not None:
                self._window.close(self._state)
            yield
