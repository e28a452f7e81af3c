"""Runs of full batches in which Python only calls two plans and two barriers for each step."""

from __future__ import annotations

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.distributed import shares
from netbuilder.distributed.window import Window
from netbuilder.training.loop.picking import Picker
from netbuilder.training.state import STEPS, hidden
from netbuilder.training.step.builder import StepBuilder

_ORDER, _PLACE, _EXTENT, _SUMS = (hidden(name) for name in ("own order", "own place", "own extent", "own sums"))
_MOST_STEPS = 1024


class Sprint:
    """The backward plan picks this worker's rows and adds up its tallies, which the ranks merge only at the end."""

    def __init__(self, builder: StepBuilder, window: Window, picker: Picker) -> None:
        self.state, self.builder, self.window, self.picker = builder.state, builder, window, picker
        picker.open()

    def run(self, share: shares.Share, rows: np.ndarray) -> tuple[int, np.ndarray, np.ndarray] | None:
        """Step on the first of the `rows`, which has this worker's for each batch.

        Returns how many, the last one's merged tallies, and the sum of all; or None if a step failed on any rank.
        """
        memory, window, rows = self.state.memory, self.window, rows[:_MOST_STEPS]
        memory.writable(_ORDER, (_MOST_STEPS * rows.shape[1],), rows.dtype)[: rows.size] = rows.reshape(-1)
        memory.put(_PLACE, np.int64(0))
        memory.put(_SUMS, np.zeros(share.tallies))
        runner = self._runner(share, rows.shape[1])
        backward, is_sound, update = (runner.plan() or runner).run, True, None
        for _ in rows:
            try:
                if is_sound:
                    backward()
            except g.CheckError:
                is_sound = False  # The others go on in vain, but are not left waiting.
            window.barrier()
            update = update or window.update_plan(self.state, self.builder).run
            update()
            memory[STEPS][...] += 1
            window.barrier()
        merged = np.stack([memory[shares.TALLIES], memory[_SUMS]]) if is_sound else np.full((2, share.tallies), np.nan)
        window.add_up(merged)
        return None if np.isnan(merged[0, 0]) else (len(rows), merged[0], merged[1])

    def _runner(self, share: shares.Share, size: int) -> ex.Runner:
        def instructions() -> list[ex.Instruction]:
            return [
                *self.picker.instructions(_ORDER, _PLACE, _EXTENT),
                *routine.instructions,
                ex.inline(lambda place, extent: place + extent.shape[0], [_PLACE, _EXTENT], [_PLACE]),
                ex.inline(g.add, [_SUMS, shares.TALLIES], [_SUMS]),
            ]

        routine, key = share.routine, (share.routine, Sprint, self.picker.form)
        self.state.memory.put(_EXTENT, np.empty((size, 0)))
        return self.state.running(key, instructions, [*routine.keep, _PLACE, _SUMS], routine.clock)
