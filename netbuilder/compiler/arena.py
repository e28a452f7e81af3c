"""Lays out all of a plan's temporaries in one allocation, where buffers that are never live together share space."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from netbuilder.compiler.memory import ALIGNMENT
from netbuilder.graph.sizes import derive
from netbuilder.runtime.tape import Buffer, Row

Spans = dict[Buffer, tuple[int, int]]

_PAGE = 4096
_STAGGER = 5 * ALIGNMENT


def lifetimes(setup: Sequence[Row], rows: Sequence[Row]) -> Spans:
    """The first and last row, counting through both lists, during which each unnamed buffer must keep its contents."""
    everything = [*setup, *rows]
    spans: Spans = {}
    for position, row in enumerate(everything):
        for buffer in row.call.buffers():
            if buffer.name is None:
                spans[buffer] = (spans.get(buffer, (position,))[0], position)
    positions = {row: position for position, row in enumerate(everything)}
    jumps = [(positions[row.on_signal], position) for row, position in positions.items() if row.on_signal]
    loops = sorted(((top, bottom) for top, bottom in jumps if top <= bottom), key=lambda loop: loop[1])
    for buffer, (first, last) in spans.items():
        for top, bottom in loops:  # What enters a loop is read again on each trip.
            if first < top <= last < bottom:
                last = bottom
        is_permanent = buffer.data is not None or first < len(setup) <= last
        spans[buffer] = (0, len(everything)) if is_permanent else (first, last)
    return spans


def sort_out(
    setup: Sequence[Row], rows: Sequence[Row], scratch: Buffer, without: Collection[Buffer] = ()
) -> tuple[Spans, Spans]:
    """The buffers that last from one run to the next, and those that do not, among them `scratch`."""
    always = (0, len(setup) + len(rows))
    lasting: Spans = {}
    passing = {scratch: always}
    for buffer, span in lifetimes(setup, rows).items():
        if buffer not in without:
            (lasting if span == always else passing)[buffer] = span
    return lasting, passing


def scratch_for(rows: Sequence[Row]) -> tuple[Buffer, int]:
    """The scratch memory of all threads, and the bytes of each. A thread has the same part in every row."""
    share_bytes = -(-derive(max, 0, 0, *{row.scratch_bytes for row in rows}) // ALIGNMENT) * ALIGNMENT
    return Buffer(share_bytes * derive(max, 1, 1, *{row.shares for row in rows})), share_bytes


def fill(space: np.ndarray, offsets: Mapping[Buffer, int]) -> dict[Buffer, int]:
    """Put the constants in their places in `space`. Returns the address of each buffer."""
    for buffer, offset in offsets.items():
        if buffer.data is not None:
            space[offset : offset + buffer.nbytes] = np.frombuffer(buffer.data, np.uint8)
    start = space.ctypes.data
    return {buffer: start + offset for buffer, offset in offsets.items()}


def _padded(nbytes: int) -> int:
    """Whole cache lines, and never whole pages: streams that are a page apart evict each other."""
    size = -(-nbytes // ALIGNMENT) * ALIGNMENT
    return size + _STAGGER * (size % _PAGE == 0)


def pack(spans: Spans, room: Mapping[Buffer, int] | None = None) -> tuple[dict[Buffer, int], int]:
    """An offset for each buffer, and the total size. Each takes the smallest gap that fits.

    `room` gives the bytes of those whose size is free.
    """
    sizes = {buffer: _padded(room.get(buffer, buffer.nbytes) if room else buffer.nbytes) for buffer in spans}
    born, dying = defaultdict(list), defaultdict(list)
    for buffer, (first, last) in spans.items():
        born[first].append(buffer)
        dying[last].append(buffer)
    offsets: dict[Buffer, int] = {}
    space = _Space()
    for moment in sorted({*born, *dying}):
        for buffer in born[moment]:
            offsets[buffer] = space.take(sizes[buffer])
        for buffer in dying[moment]:
            space.release(offsets[buffer], offsets[buffer] + sizes[buffer])
    return offsets, space.total


class _Space:
    """`total` bytes, which grow on demand, and the gaps in them."""

    def __init__(self) -> None:
        self.total = 0
        self._gaps: list[tuple[int, int]] = []  # (size, start), in order.
        self._ends: dict[int, int] = {}  # Of the gaps, by their starts.
        self._starts: dict[int, int] = {}

    def take(self, size: int) -> int:
        position = bisect.bisect(self._gaps, (size, -1))
        start = self._gaps[position][1] if position < len(self._gaps) else self._starts.get(self.total, self.total)
        if (end := self._close(start)) > start + size:
            self._open(start + size, end)
        self.total = max(self.total, start + size)
        return start

    def release(self, start: int, end: int) -> None:
        if start in self._starts:
            self._close(start := self._starts[start])
        self._open(start, self._close(end))

    def _open(self, start: int, end: int) -> None:
        self._ends[start], self._starts[end] = end, start
        bisect.insort(self._gaps, (end - start, start))

    def _close(self, start: int) -> int:
        """Remove the gap at `start`, if there is one, and return its end."""
        end = self._ends.pop(start, start)
        if end > start:
            del self._starts[end], self._gaps[bisect.bisect_left(self._gaps, (end - start, start))]
        return end
