"""Prefetching for kernels that take turns at moving data and at computing, so that the two overlap.

A queue of int64 holds its head, its tail and its pace, and then the addresses of cache lines.
"""

from __future__ import annotations

from dataclasses import dataclass

from netbuilder.kernels.builder import Builder, Kernel
from netbuilder.kernels.values import I64, Pointer, Value

LINE_BYTES = 64
QUEUE_HEADER = 3


@dataclass(frozen=True)
class ListLines(Kernel):
    """Appends to the queue `bytes` bytes of one array, where they lie for the piece (begin, end)."""

    has_next: bool

    def write(self, k: Builder) -> None:
        queue = k.scratch.of(I64)
        start = k.integer("start") + k.begin * k.integer("chunk_step") + k.end * k.integer("band_step")
        tail, count = (queue + 1).load(), k.integer("lines")
        with k.loop(0, count, 4) as line:
            (queue + (tail + line)).store(
                k.vector(range(0, 4 * LINE_BYTES, LINE_BYTES), I64) + (start + line * LINE_BYTES)
            )
        (queue + 1).store(tail + count)
        if self.has_next:
            k.call_kernel("next", k.begin, k.end, queue)


def refill(k: Builder, queue: Pointer, chunk: Value, band: Value) -> None:
    """Start the queue afresh, with what the argument "lookahead" lists for a piece."""
    for position, value in enumerate((k.constant(QUEUE_HEADER), k.constant(QUEUE_HEADER), k.integer("pace"))):
        (queue + position).store(value)
    k.call_kernel("lookahead", chunk, band, queue)


def advance(k: Builder, queue: Pointer) -> None:
    """Ask for the next few lines. Call this at an even rate."""
    head = queue.load()
    end = (head + (queue + 2).load()).min((queue + 1).load())
    with k.loop(head, end) as position:
        k.at((queue + position).load(), I64).prefetch(level=2)
    queue.store(end)
