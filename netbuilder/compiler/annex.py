"""The rows that are written anew for each set of sizes, because their lowerings need plain numbers.

They lie in a tape of their own. The plan's tape makes a detour through it for each such group.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from netbuilder.compiler import arena
from netbuilder.compiler.memory import allocate
from netbuilder.compiler.program import Late, Program
from netbuilder.graph.measuring import AtSizes
from netbuilder.graph.sizes import Size
from netbuilder.kernels.jumps import Jump
from netbuilder.runtime.collector import collector_paused
from netbuilder.runtime.tape import Buffer, Row, Tape

_BYTES_PER_ROW = 4096  # Of Python's objects, roughly.
_MOST_LOWERED_BYTES = 1 << 25


class _Lowered(NamedTuple):
    setup: list[Row]
    rows: list[Row]
    nbytes: int


class LateGroups:
    """The late groups of `plan`, with their rows at the sizes that each has met lately.

    Deep in a net the images are small, so that most layers meet no new size when the input has one.
    """

    def __init__(self, plan: Program) -> None:
        self.plan = plan
        self._sizes: dict[Row, list[Size]] = {}
        self._known: OrderedDict[Hashable, _Lowered] = OrderedDict()
        self._nbytes = 0

    def emit(self, late: Late, program: Program, at: AtSizes) -> list[Row]:
        """Add the group's rows to `program`, and return those of each step. The last is for the way back."""
        if (lowered := self._known.get(key := self._key(late, at))) is not None:
            self._known.move_to_end(key)
            program.setup += lowered.setup
            program.rows += lowered.rows
            return lowered.rows
        lowered = self._known[self._key(late, at)] = self._lower(late, program, at)
        self._nbytes += lowered.nbytes
        while self._nbytes > _MOST_LOWERED_BYTES:
            self._nbytes -= self._known.popitem(last=False)[1].nbytes
        return lowered.rows

    def _key(self, late: Late, at: AtSizes) -> Hashable:
        return late.row, *map(at.number, self._sizes.get(late.row, ()))

    def _lower(self, late: Late, program: Program, at: AtSizes) -> _Lowered:
        first_setup, first, constants = len(program.setup), len(program.rows), program.constant_bytes
        at.replaced.clear()
        late.lower(program, at)
        self._sizes[late.row] = list(at.replaced.values())
        program.emit(Jump(), {"taken": 0})
        setup, rows = program.setup[first_setup:], program.rows[first:]
        return _Lowered(setup, rows, _BYTES_PER_ROW * (len(setup) + len(rows)) + program.constant_bytes - constants)


class Annex:
    """All the late groups of a plan at some sizes. `outer` are the buffers that the plan has laid out itself."""

    @collector_paused()
    def __init__(self, groups: LateGroups, at: AtSizes, tape: Tape, outer: Collection[Buffer]) -> None:
        plan = groups.plan
        program = Program(plan.target, plan.threads, plan.steady)
        self._rows = {late.row: groups.emit(late, program, at) for late in plan.late or ()}
        scratch, share_bytes = arena.scratch_for([*program.setup, *program.rows])
        self.setup, self.tape = (
            Tape(rows, plan.target, scratch, share_bytes) for rows in (program.setup, program.rows)
        )
        self.entries = [self.tape.address_of(rows[0]) for rows in self._rows.values()]
        for detour, rows in self._rows.items():
            self.tape.lead_on(rows[-1], tape.address_after(detour))

        lasting, passing = arena.sort_out(program.setup, program.rows, scratch, outer)
        self._passing, self.passing_bytes = arena.pack(passing)
        self._prepared, self.prepared_bytes = arena.pack({x: span for x, span in lasting.items() if x.data is None})
        constants, nbytes = arena.pack({x: span for x, span in lasting.items() if x.data is not None})
        self._constants = allocate([nbytes], np.dtype(np.uint8))
        self._place(arena.fill(self._constants, constants))
        self.nbytes = nbytes + _BYTES_PER_ROW * (len(program.setup) + len(program.rows))
        self.moves = -1

    def _place(self, addresses: Mapping[Buffer, int], start: int = 0) -> None:
        for buffer, address in addresses.items():
            self.setup.place(buffer, start + address)
            self.tape.place(buffer, start + address)

    def attach(self, outer: Mapping[Buffer, int], passing: int, prepared: int) -> None:
        """Say where the plan's buffers lie, and the space for temporaries and for the results of the setup."""
        self._place(outer)
        self._place(self._passing, passing)
        self._place(self._prepared, prepared)

    def in_place_of_detours(self, timed: Sequence[tuple[Row, float]]) -> list[tuple[Row, float]]:
        seconds = dict(zip(self.tape.rows, self.tape.take_seconds(), strict=True)) | dict(timed)
        return [
            (row, seconds[row]) for own, _ in timed for row in (self._rows[own][:-1] if own in self._rows else [own])
        ]
