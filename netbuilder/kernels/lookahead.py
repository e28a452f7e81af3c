"""Prefetching for kernels that take turns at moving data and at computing, so that the two overlap.

A queue is int64 in scratch memory: the address to fetch next, the end of its span, the bytes to fetch at a time, and
the number of spans that wait; then the start and the end of each of those, the last first.
"""

from __future__ import annotations

from dataclasses import dataclass

from netbuilder.kernels.builder import Builder, Kernel
from netbuilder.kernels.values import I64, Pointer, Value

LINE_BYTES = 64
_ADDRESS, _END, _PACE, _WAITING, _SPANS = range(5)


def queue_bytes(spans: int) -> int:
    return I64.itemsize * (_SPANS + 2 * spans)


@dataclass(frozen=True)
class QueueSpan(Kernel):
    """Puts in front of the queue `bytes` bytes of one array, where they lie for the piece (begin, end)."""

    has_next: bool

    def write(self, k: Builder) -> None:
        queue = k.scratch.of(I64)
        start = k.integer("start") + k.begin * k.integer("chunk_step") + k.end * k.integer("band_step")
        waiting = (queue + _WAITING).load()
        (queue + _SPANS + waiting * 2).store(start)
        (queue + _SPANS + waiting * 2 + 1).store(start + k.integer("bytes"))
        (queue + _WAITING).store(waiting + 1)
        if self.has_next:
            k.call_kernel("next", k.begin, k.end, queue)


def refill(k: Builder, queue: Pointer, chunk: Value, band: Value) -> None:
    """Start the queue afresh, with the spans that the argument "lookahead" gives for a piece."""
    for field in (_ADDRESS, _END, _WAITING):
        (queue + field).store(k.constant(0))
    (queue + _PACE).store(k.integer("pace"))
    k.call_kernel("lookahead", chunk, band, queue)


def advance(k: Builder, queue: Pointer) -> None:
    """Ask for the next few lines. Call this at an even rate: a burst stalls the core."""
    address, end, pace, waiting = ((queue + field).load() for field in range(_SPANS))
    stop = (address + pace).min(end)
    with k.loop(address, stop, LINE_BYTES) as line:
        k.at(line, I64).prefetch(level=2)
    (queue + _ADDRESS).store(stop)
    with k.when(stop.eq(end)), k.when(waiting > 0):
        (queue + _ADDRESS).store((queue + _SPANS + waiting * 2 + -2).load())
        (queue + _END).store((queue + _SPANS + waiting * 2 + -1).load())
        (queue + _WAITING).store(waiting - 1)
