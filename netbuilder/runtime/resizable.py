"""A tape whose arguments are expressions of free sizes. Its first row fills them in from a vector of their values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder.graph.sizes import Size
from netbuilder.kernels.resizing import Resize
from netbuilder.kernels.target import Target
from netbuilder.runtime import layout
from netbuilder.runtime.tape import Address, Buffer, Call, Row, Tape, Window


@dataclass(eq=False, kw_only=True)
class Numbers(Buffer):
    """Words that change with the sizes, for kernels to read as a tensor. They lie in the tape itself."""

    name: str | None = "numbers"
    words: Sequence[int]


class ResizableTape(Tape):
    """A vector for it holds its own address, the values of `expressions`, and where each of the `detours` leads."""

    def __init__(
        self, rows: Sequence[Row], target: Target, scratch: Buffer, share_bytes: int, detours: Sequence[Row] = ()
    ) -> None:
        self._detours = detours
        self._queue = np.zeros(2, np.int64)
        self._table = Buffer(0)
        first = Row(Call(Resize(), {"queue": self._queue.ctypes.data, "table": Address(self._table)}))
        super().__init__([first, *rows], target, scratch, share_bytes)
        self.own_addresses = {buffer: self._first_row + 8 * start for buffer, start in self._inside.items()}
        for buffer, address in self.own_addresses.items():
            self.place(buffer, address)

    def _finish(self) -> None:
        words, self._inside = self._words, dict[Buffer, int]()
        for buffer in [buffer for buffer in self._uses if isinstance(buffer, Numbers)]:
            self._inside[buffer] = len(words)
            words += buffer.words
        moving = {word for buffer, uses in self._uses.items() if isinstance(buffer, Window) for word in uses}
        free: dict[int, Any] = {position: word for position, word in enumerate(words) if type(word) is Size}
        self.expressions = list({x.serial: x for position, x in free.items() if position not in moving}.values())
        slots = {x.serial: slot for slot, x in enumerate(self.expressions, 1)}
        entries = [(position, slots[x.serial]) for position, x in free.items() if position not in moving]
        entries += [(self._starts[row] + layout.NEXT, slot) for slot, row in enumerate(self._detours, len(slots) + 1)]
        for position in free:
            words[position] = 0

        start = self._inside[self._table] = len(words)
        words += [len(entries), *(field for position, slot in entries for field in (8 * position, slot, 0))]
        bases = {position: start + 3 + 3 * number for number, (position, _) in enumerate(entries)}
        for uses in self._uses.values():  # An address with a free offset is put together by the first row.
            uses[:] = [bases.get(word, word) if word in free else word for word in uses]
        self._uses.setdefault(self._itself, []).extend(base - 2 for base in bases.values())

    def take_next(self, addresses: int, count: int = 1) -> None:
        """The next `count` steps take the vectors whose addresses lie at `addresses`. Later ones keep the last."""
        self._queue[0], self._queue[1] = count, addresses

    @property
    def waiting(self) -> int:
        """How many of those steps have not begun."""
        return int(self._queue[0])
