"""The all-reduce of ranks on one machine, through an MPI shared-memory window.

The large parameters and their slots exist once. Each rank updates its part of their rows, and reads all ranks'
gradients for those rows where the backward passes wrote them. So nothing is copied, and no update is done twice.
"""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Mapping
from typing import Any

import numpy as np

from netbuilder import execution as ex
from netbuilder.compiler import Plan
from netbuilder.compiler.memory import ALIGNMENT, allocate
from netbuilder.distributed.buffers import adopt_gradients, agreed_orders, flat_bytes, views_of
from netbuilder.distributed.job import Job
from netbuilder.execution.instructions import total_of
from netbuilder.training.state import AVERAGE, State, hidden
from netbuilder.training.step.bound import bound_routine
from netbuilder.training.step.builder import RATE, StepBuilder, StepKind
from netbuilder.training.step.definition import NetDefinition
from netbuilder.training.step.measures import last


class Window:
    """While it is open, the state's arrays for the `divided` parameters are those of all ranks."""

    def __init__(self, job: Job, state: State, definition: NetDefinition, divided: Mapping[str, bool]) -> None:
        """`divided` says of each such parameter whether its rule is element-wise, and so can be cut along any axis."""
        self.job, self.is_open = job, False
        self._window: Any = None
        self._builder: StepBuilder | None = None
        self._parameters = [name for name, blobs in definition.gradients.items() if blobs.indices is None]
        memory = state.memory
        self._leaders = {
            name: parameter
            for parameter in self._parameters
            for name in (parameter, *definition.slots[parameter], AVERAGE + parameter)
            if name in memory and memory[name].shape[:1] == memory[parameter].shape[:1]
        }
        """The parameters and their slots that have rows, each with its parameter."""
        self._common = [name for name, parameter in self._leaders.items() if parameter in divided]
        self._divided = divided
        self._sizes = flat_bytes(memory, self._parameters), flat_bytes(memory, self._common)
        self._part, self._version = State({}, 0, state.threads), -1

    def has_room(self) -> bool:
        """Containers have little shared memory, and a process that oversteps it is killed."""
        with contextlib.suppress(OSError):
            return shutil.disk_usage("/dev/shm").free > 2 * (self.job.size * self._sizes[0] + self._sizes[1])
        return True

    def open(self, state: State) -> None:
        """Move the gradients, which have just been computed, and the common arrays into the window."""
        job, memory = self.job, state.memory
        if self._window is None:
            size = self._sizes[0] + self._sizes[1] * (job.rank == 0) + ALIGNMENT
            self._window = job.mpi.Win.Allocate_shared(size, comm=job.world)
            self._window.Lock_all(job.mpi.MODE_NOCHECK)
            job.keep_for(state, self._free, at_exit=False)
        segments = [np.frombuffer(self._window.Shared_query(rank)[0], np.uint8) for rank in range(job.size)]
        segments = [segment[-segment.ctypes.data % ALIGNMENT :] for segment in segments]
        agreed = agreed_orders(job, memory, self._parameters)
        self._orders = {
            name: agreed[leader] if memory[name].shape == memory[leader].shape else tuple(range(memory[name].ndim))
            for name, leader in self._leaders.items()
        }
        self._gradients = [views_of(segment, memory, agreed) for segment in segments]
        adopt_gradients(memory, self._gradients[job.rank], agreed)
        common = views_of(segments[0][self._sizes[0] :], memory, {name: self._orders[name] for name in self._common})
        for name, order in self._orders.items():
            if name in common:
                self._own(name, common[name])[...] = self._own(name, memory[name])
                memory.adopt(name, common[name], order)
            else:
                memory.settle(name, order)
        self.is_open = True

    def close(self, state: State) -> None:
        """Give this rank its own copies again, for work in which each rank changes all rows."""
        for name in self._common if self.is_open else ():
            common, order = state.memory[name], self._orders[name]
            state.memory.adopt(name, allocate(common.shape, common.dtype, order), order)
            state.memory.put(name, common)
        self.is_open = False

    def _free(self) -> None:
        self._window.Unlock_all()
        self._window.Free()

    def _own(self, name: str, array: np.ndarray) -> np.ndarray:
        """This rank's part of an array like `name`: one run of memory if the rule allows it, and else some rows."""
        rank, size, axis = self.job.rank, self.job.size, self._orders[name][0]
        if not self._divided[self._leaders[name]] or array.shape[axis] < size:
            axis = 0
        return array[(slice(None),) * axis + (slice(*(array.shape[axis] * x // size for x in (rank, rank + 1))),)]

    def barrier(self) -> None:
        """What any rank wrote before it, all see after it. MPI's blocking calls spin, so they need a core each."""
        self._window.Sync()
        if self.job.is_crowded:
            self.job.wait([self.job.world.Ibarrier()])
        else:
            self.job.world.Barrier()
        self._window.Sync()

    def add_up(self, array: np.ndarray) -> None:
        """Sum `array` over the ranks, in place. It is a barrier too."""
        self._window.Sync()
        self.job.wait([self.job.world.Iallreduce(self.job.mpi.IN_PLACE, array)])
        self._window.Sync()

    def update_plan(self, state: State, builder: StepBuilder) -> Plan | ex.Runner:
        """What updates this rank's rows, without guards. Run it between two barriers."""
        if self._version != state.memory.version or builder is not self._builder:
            self._look_at(state, builder)
        return self._call.runner.plan() or self._call.runner

    def _look_at(self, state: State, builder: StepBuilder) -> None:
        """Fill a second state with views of the first, in which a divided parameter has only this rank's rows."""
        sums = (
            ex.inline(total_of, [_gradient(name, rank) for rank in range(self.job.size)], [blobs.values])
            for name, blobs in builder.trained.items()
        )
        routine = builder.once(Window, lambda: builder.update_routine(StepKind(guarded=False), list(sums)))
        part, memory = self._part, state.memory
        if last(RATE) not in memory:
            memory.put(last(RATE), np.float32(0))
        used = {*ex.free_inputs(routine.instructions), *routine.keep, *vars(routine.clock).values()}
        for name in used & memory.keys():
            self._show(name, memory[name], name, memory.order(name))
        for rank, gradients in enumerate(self._gradients):
            for name, array in gradients.items():
                self._show(_gradient(name, rank), array, name, self._orders[name])
        self._call = bound_routine(part, routine)
        self._version, self._builder = memory.version, builder

    def _show(self, name: str, array: np.ndarray, like: str, order: tuple[int, ...] | None) -> None:
        view = self._own(like, array) if like in self._common else array
        self._part.memory.adopt(name, view, order or tuple(np.argsort(array.strides, kind="stable")[::-1].tolist()))


def _gradient(parameter: str, rank: int) -> str:
    return hidden(f"gradient of rank {rank}", parameter)
