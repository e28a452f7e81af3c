"""Prefetching from inside the tiles of a product, so that what it will read next arrives while it multiplies."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from netbuilder.kernels.builder import Builder, Kernel, Variable
from netbuilder.kernels.lookahead import LINE_BYTES
from netbuilder.kernels.values import I64, U8, Pointer, Value

_RUN_BYTES = 4 * LINE_BYTES
_LEAST_GAP = 4  # Steps of a tile between two runs. Asking faster than memory answers would stall the tile.


def wish_bytes(rows: int, columns: int, itemsize: int) -> int:
    """The most room that a block takes among the `Wishes`."""
    return I64.itemsize * rows * -(-columns * itemsize // _RUN_BYTES)


class Wishes:
    """A stack of the addresses of runs of bytes that will soon be needed."""

    def __init__(self, k: Builder, start: Pointer) -> None:
        self._k, self._start, self.count = k, start, Variable(k.constant(0))

    def add_rows(self, address: Value, rows: Value, stride: Value, nbytes: Value) -> None:
        k, is_whole = self._k, stride.eq(nbytes)
        with k.loop(0, is_whole.select(1, rows)) as row:
            first = address + row * stride
            with k.loop(first, first + is_whole.select(rows * nbytes, nbytes), _RUN_BYTES) as run:
                (self._start + self.count.get()).store(run)
                self.count.set(self.count.get() + 1)

    def add_matrix(self, start: Pointer, shape: Sequence[Value], strides: Sequence[Value]) -> None:
        """A block, one of whose two strides is 1."""
        by_rows, size = strides[1].eq(1), start.dtype.itemsize
        rows, columns, stride = by_rows.select(*shape), by_rows.select(*shape[::-1]), by_rows.select(*strides)
        self.add_rows(start.address, rows, stride * size, columns * size)

    def add_streams(self, batch: Value, rows: tuple[Value, Value], columns: tuple[Value, Value]) -> None:
        """What an epilogue touches in a block, as listed by the `ListStream` in the argument "streams"."""
        record = self._k.record([self._start.address, self.count.get(), batch, *columns])
        self._k.call_kernel("streams", rows[0], rows[0] + rows[1], record)
        self.count.set((record + 1).load())

    def take(self, parts: Value, tiles: Value, depth: Value) -> list[Value]:
        """Hand over one of `parts` equal parts, as the fields of a `Prefetcher` that spreads it over `tiles`."""
        k, count = self._k, self.count.get()
        gap = Variable(depth)
        with k.when(count >= parts):
            taken = count / parts
            self.count.set(count - taken)
            gap.set((tiles * depth / taken).max(_LEAST_GAP))
        return [(self._start + self.count.get()).address, (self._start + count).address, gap.get()]

    def take_paced(self, tiles: Value, depth: Value, gap: int) -> list[Value]:
        """Like `take`, for as many as `tiles` ask for with one in every `gap` steps."""
        count = self.count.get()
        self.count.set((count - tiles * (depth / gap)).max(0))
        return [(self._start + self.count.get()).address, (self._start + count).address, (count > 0).select(gap, depth)]


@dataclass(frozen=True)
class ListStream(Kernel):
    """Adds rows [begin, end) of one array to the wishes. Its steps count bytes."""

    has_next: bool

    def write(self, k: Builder) -> None:
        start, count, batch, column, columns = k.fields(5)
        wishes = Wishes(k, k.at(start, I64) + count)
        batch_step, row_step, itemsize = k.integers("batch_step row_step itemsize")
        first = k.integer("start") + batch * batch_step + k.begin * row_step + column * itemsize
        wishes.add_rows(first, k.end - k.begin, row_step, columns * itemsize)
        (k.scratch.of(I64) + 1).store(count + wishes.count.get())
        if self.has_next:
            k.call_kernel("next", k.begin, k.end, k.scratch)


class Prefetcher:
    """Asks for the runs listed from `first` to `end`, one in every `gap` turns of its loops."""

    def __init__(self, k: Builder, first: Value, end: Value, gap: Value) -> None:
        self._k, self._next, self._end, self._gap = k, Variable(first), end, gap

    @contextlib.contextmanager
    def loop(self, count: Value) -> Iterator[Value]:
        k = self._k
        with k.loop(0, count, self._gap) as first:
            with k.when(self._next.get() < self._end):
                run = k.at(k.at(self._next.get(), I64).load(), U8)
                for offset in range(0, _RUN_BYTES, LINE_BYTES):
                    (run + offset).prefetch(level=2)
                self._next.set(self._next.get() + I64.itemsize)
            with k.loop(first, count.min(first + self._gap)) as position:
                yield position
