"""The rows that are written anew for each set of sizes, because their lowerings need plain numbers.

They lie in a tape of their own. The plan's tape makes a detour through it for each such group.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from netbuilder.compiler import arena
from netbuilder.compiler.memory import allocate
from netbuilder.compiler.program import Program
from netbuilder.graph.measuring import AtSizes
from netbuilder.kernels.jumps import Jump
from netbuilder.runtime.tape import Buffer, Row, Tape

_BYTES_PER_ROW = 4096  # Of Python's objects, roughly.


class Annex:
    """The late groups of `plan` at some sizes. `outer` are the buffers that the plan has laid out itself."""

    def __init__(self, plan: Program, at: AtSizes, tape: Tape, outer: Collection[Buffer]) -> None:
        program = Program(plan.target, plan.threads, plan.steady)
        self._rows: dict[Row, list[Row]] = {}
        for late in plan.late or ():
            first = len(program.rows)
            late.lower(program, at)
            program.emit(Jump(), {"taken": 0})
            self._rows[late.row] = program.rows[first:]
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
