"""Runs a list of instructions against a store, as compiled segments with host instructions between them."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder import graph as g
from netbuilder.compiler import Plan
from netbuilder.execution.deferral import unread_gradients
from netbuilder.execution.expansion import Mode
from netbuilder.execution.host import HostInstruction
from netbuilder.execution.instructions import (
    HIDDEN,
    Instruction,
    aliases,
    free_inputs,
    is_hidden,
    prune,
    redirected,
    visible,
    with_writers,
)
from netbuilder.execution.linking import instructions_of
from netbuilder.execution.reporting import explain, explained
from netbuilder.execution.segment import Extents, Segment
from netbuilder.execution.store import Store
from netbuilder.proto.caffe2_pb2 import OperatorDef

_serials = itertools.count()


@dataclass(frozen=True)
class Clock:
    """The names of the integer blobs, of one element each, that random numbers are keyed by."""

    seed: str
    step: str
    first_row: str | None = None


class Runner:
    """Instructions, ready to run again and again. An axis becomes free in their plans when its size first changes.

    Args:
        keep: The blobs to store; all others are pruned or stay private. They are written at the very end of a run,
            so a run that fails changes none. Without `keep`, every blob is stored as soon as its segment ends.
        seed: Of the runner's own clock, which counts its runs; fresh entropy if None.
        clock: Blobs that the caller advances, in place of the runner's own clock.
        steady: Inputs that change only between calls of `refresh`.
        defers: Costly gradients that nothing reads may wait until the store is asked for them. Use `run` at least
            once for the present shapes before `plan`.
    """

    def __init__(
        self,
        instructions: Sequence[Instruction],
        store: Store,
        keep: Iterable[str] | None = None,
        training: bool = True,
        seed: int | None = None,
        threads: int | None = None,
        steady: Collection[str] = (),
        clock: Clock | None = None,
        defers: bool = False,
    ) -> None:
        self.store, self.training, self.threads, self.steady = store, training, threads, steady
        self._prefix = f"{HIDDEN}runner {next(_serials)} "
        self._own_clock = clock is None
        self.clock = clock or Clock(self.hidden("seed"), self.hidden("step"))
        if self._own_clock:
            self.restart(seed)

        kept = None if keep is None else {str(name) for name in keep}
        instructions = with_writers(instructions if kept is None else prune(instructions, kept))
        self.inputs = free_inputs(instructions)
        written = dict.fromkeys(name for instruction in instructions for name in instruction.outputs)
        stored = {name for name in written if not is_hidden(name)} if kept is None else kept
        self.outputs = [name for name in written if name in stored]
        self._is_one_segment = bool(instructions) and not any(instruction.host for instruction in instructions)
        self.is_random = not self._is_one_segment
        """Whether a run so far may have read the clock."""
        self._parts = self._cut(
            instructions if self._is_one_segment else self._made_private(instructions, kept is not None), defers
        )
        self._segments = [part for part in self._parts if isinstance(part, Segment)]

    def hidden(self, name: str, purpose: str = "") -> str:
        """A name for a blob of this runner alone."""
        return f"{self._prefix}{purpose}{name if is_hidden(name) else HIDDEN + name}"

    def _made_private(self, instructions: Sequence[Instruction], staged: bool) -> list[Instruction]:
        """Let values cross the host under names of our own: hidden ones always, and all if `staged`."""
        last_host = max((place for place, instruction in enumerate(instructions) if instruction.host), default=-1)

        def name_of(place: int, name: str) -> str:
            return self.hidden(name) if place <= last_host and (staged or is_hidden(name)) else name

        latest: dict[str, str] = {}
        renamed = redirected(instructions, latest, name_of)
        commits = {latest[name]: name for name in self.outputs if latest[name] != name}
        return [*renamed, aliases(commits)] if commits else renamed

    def _cut(self, instructions: Sequence[Instruction], defers: bool) -> list[Segment | HostInstruction]:
        parts: list[Segment | HostInstruction] = []
        wanted, unread = set(self.outputs), set(unread_gradients(instructions) if defers else ())
        for is_host, group in itertools.groupby(reversed(instructions), key=lambda instruction: instruction.host):
            run = list(group)[::-1]
            if is_host:
                parts += [HostInstruction(instruction, self) for instruction in reversed(run)]
            else:
                parts.append(Segment(run, wanted, self, unread))
            unread = unread.difference(*(instruction.outputs for instruction in run))  # Only a last write may wait.
            wanted.update(free_inputs(run))
        return parts[::-1]

    def restart(self, seed: int | None = None) -> None:
        """Set the runner's own clock to zero, with a new seed."""
        self.seed = int.from_bytes(os.urandom(7), "little") if seed is None else seed
        self.store[self.clock.seed] = np.int64((self.seed + 2**63) % 2**64 - 2**63)
        self.store[self.clock.step] = np.int64(0)

    def _scalar(self, name: str) -> g.Tensor:
        held = self.store.memory[name]
        return g.placeholder(name, held.shape, held.dtype).reshape(())

    def mode(self) -> Mode:
        step = self._scalar(self.clock.step)
        first_row = 0 if self.clock.first_row is None else self._scalar(self.clock.first_row)
        return Mode(self.training, g.random_key(self._scalar(self.clock.seed), step), first_row, count=step)

    def ticks(self, read: Collection[str]) -> dict[str, g.Tensor]:
        """The result that advances our clock inside a plan, if that plan is the whole run and reads the clock."""
        in_plan = self._own_clock and self._is_one_segment and self.clock.step in read
        return {self.clock.step: self._scalar(self.clock.step) + 1} if in_plan else {}

    def nested(self, instructions: Sequence[Instruction], store: Store, seed: str, step: str) -> Runner:
        """A runner for a net that one of our host instructions runs, whose clock is the blobs `seed` and `step`."""
        return type(self)(instructions, store, training=self.training, threads=self.threads, clock=Clock(seed, step))

    def run(self, steps: int = 1) -> None:
        """Run the whole list `steps` times."""
        try:
            for _ in range(steps):
                for part in self._parts:
                    part.execute()
                if self._own_clock and not self._is_one_segment:
                    self.store.memory[self.clock.step][...] += 1
        except g.CheckError as error:
            raise explain(error) from None

    def _whole_segment(self) -> Segment | None:
        """The one that does a whole run, unless Python has to take part."""
        return self._segments[0] if self._is_one_segment and not self._segments[0].reads_objects() else None

    def plan(self) -> Plan | None:
        """The one plan that does a whole run for the present shapes; None if Python has to take part in each."""
        if not self._is_one_segment:
            return None
        segment = self._segments[0]
        if segment.ready is not None and segment.version == segment.memory.version:
            return segment.ready
        with explained():
            shaped = segment.present()
        return segment.plan(shaped) if shaped and shaped.lasts else None

    def plan_for(self, schedule: Sequence[Extents]) -> None:
        """Get ready for `run_through`, and raise now if the net cannot take the greatest or least of these shapes."""
        if segment := self._whole_segment():
            sizes = np.array([sum(extents.values(), ()) for extents in schedule])
            with explained():
                segment.foresee(schedule)
                for step in dict.fromkeys([*sizes.argmax(0), *sizes.argmin(0)]):
                    segment.require_size(segment.schedule([schedule[step]])[0])

    def run_through(self, schedule: Sequence[Extents]) -> None:
        """Run once for each of these shapes of some inputs, which have no elements and only tell sizes.

        Steps that one plan serves are taken in one compiled call.
        """
        memory = self.store.memory
        while schedule:
            count = 0
            if segment := self._whole_segment():
                with explained():
                    shaped, values = segment.schedule(schedule)
                    count = segment.plan(shaped).run_through(values) if shaped.lasts else 0
            if not count:
                for name, shape in schedule[0].items():
                    memory.writable(name, shape, memory[name].dtype)
                self.run()
            schedule = schedule[count or 1 :]

    def pins(self, inputs: Collection[str] = ()) -> list[str]:
        """For each axis that gets a plan for each of its sizes, a sentence that says why.

        They are those that have changed so far, and any of `inputs`, whose shapes the store holds.
        """
        pinned = self._segments[0].pins_among(inputs) if inputs and self._is_one_segment else {}
        for segment in self._segments:
            pinned |= segment.axes.pinned
        return [
            f"Axis {axis} of {visible(name)!r} is pinned by {why}, so each size of it needs a plan of its own."
            for (name, axis), why in pinned.items()
        ]

    def refresh(self) -> None:
        """Say that the steady inputs have changed."""
        for segment in self._segments:
            segment.refresh()

    def close(self) -> None:
        """Free the runner's own blobs and plans. It cannot run after this."""
        while self._segments:
            self._segments.pop().close()
        self.store.discard_all(self._prefix)
        self._parts.clear()


def initial_values(
    operators: Iterable[OperatorDef], seed: int | None = None, given: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """All blobs after one run of an init net that may read `given`. Fills compile nothing."""
    store = Store()
    store.update(given or {})
    runner = Runner(instructions_of(operators), store, seed=seed)
    runner.run()
    runner.close()
    return {visible(name): store[name] for name in store}
