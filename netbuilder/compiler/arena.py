"""Lays out all of a plan's temporaries in one allocation, where buffers that are never live together share space."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Sequence

from netbuilder.compiler.memory import ALIGNMENT
from netbuilder.runtime.tape import Buffer, Row

_PAGE = 4096
_STAGGER = 5 * ALIGNMENT


def lifetimes(setup: Sequence[Row], rows: Sequence[Row]) -> dict[Buffer, tuple[int, int]]:
    """The first and last row, counting through both lists, during which each unnamed buffer must keep its contents."""
    everything = [*setup, *rows]
    spans: dict[Buffer, tuple[int, int]] = {}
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


def _padded(nbytes: int) -> int:
    """Whole cache lines, and never whole pages: streams that are a page apart evict each other."""
    size = -(-nbytes // ALIGNMENT) * ALIGNMENT
    return size + _STAGGER * (size % _PAGE == 0)


def pack(spans: dict[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, int], int]:
    """An offset for each buffer, and the total size. Each takes the smallest gap that fits."""
    born, dying = defaultdict(list), defaultdict(list)
    for buffer, (first, last) in spans.items():
        born[first].append(buffer)
        dying[last].append(buffer)
    offsets: dict[Buffer, int] = {}
    gaps: list[tuple[int, int]] = []  # (start, end), in order.
    total = 0
    for moment in sorted({*born, *dying}):
        for buffer in born[moment]:
            size = _padded(buffer.nbytes)
            gap = min((gap for gap in gaps if gap[1] - gap[0] >= size), key=lambda gap: gap[1] - gap[0], default=None)
            if gap is None:
                start = gaps.pop()[0] if gaps and gaps[-1][1] == total else total
                total = start + size
            else:
                start, position = gap[0], gaps.index(gap)
                gaps[position : position + 1] = [(start + size, gap[1])] * (start + size < gap[1])
            offsets[buffer] = start
        for buffer in dying[moment]:
            _release(gaps, offsets[buffer], offsets[buffer] + _padded(buffer.nbytes))
    return offsets, total


def _release(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    position = bisect.bisect(gaps, (start, end))
    if position < len(gaps) and gaps[position][0] == end:
        end = gaps.pop(position)[1]
    if position and gaps[position - 1][1] == start:
        position -= 1
        start = gaps.pop(position)[0]
    gaps.insert(position, (start, end))
