"""The arithmetic of depthwise convolution, and of groups narrower than a vector. They take the place of `Products`.

Each lane is a channel of the result. In a `group` of several channels, it meets each of them in turn, by a shuffle.
Filters lie as [tap, channel of the group, channel of the result]. The tables "a_rows" and "c_rows" say where the pixels
lie in the two patches, and "taps" where a window's pixels do. They repeat their last entry to fill the last tile.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import numpy as np

from netbuilder.kernels.builder import Builder, Kernel, Variable
from netbuilder.kernels.lookahead import advance
from netbuilder.kernels.patches import table_row
from netbuilder.kernels.values import I64, Pointer, Value

PIXELS = 8  # Of a tile.


def taps_at_once(group: int) -> int:
    """For a filter's gradient, whose sums must fit in sixteen registers."""
    return next((taps for taps in (9, 3) if taps * group <= 12), 1)


def _members(x: Value, group: int) -> list[Value]:
    """Each lane's first channel of its group, its second, and so on."""
    return [x] if group == 1 else [x.shuffle([i - i % group + j for i in range(x.lanes)]) for j in range(group)]


def _pointers(k: Builder, start: Pointer, table: str, first: Value, count: int) -> list[Pointer]:
    return [(start + offset).pinned() for offset in table_row(k.pointer(table, I64) + first, 0, count)]


@dataclass(frozen=True)
class Depthwise(Kernel):
    """Each pixel of c gets the sum over its window in a; or if it `spreads`, each of a is added to its window in c."""

    dtype: np.dtype
    group: int
    spreads: bool

    def write(self, k: Builder) -> None:
        *matrices, queue = k.fields(4)
        a, b, c = (k.at(address, self.dtype) for address in matrices)
        lanes, channels = k.target.lanes(self.dtype.itemsize), k.integer("channels")
        with k.loop(0, channels, lanes) as channel, k.loop(0, k.integer("row_count"), PIXELS) as row:
            advance(k, k.at(queue, I64))
            tile = self._spread if self.spreads else self._gather
            tile(k, a + channel, b + channel, c + channel, row, k.mask(channels - channel, lanes))

    def _weights(self, k: Builder, b: Pointer, tap: Value, mask: Value) -> list[Value]:
        return [(b + (tap * self.group + j) * k.integer("channels")).load(mask.lanes, mask) for j in range(self.group)]

    def _gather(self, k: Builder, a: Pointer, b: Pointer, c: Pointer, row: Value, mask: Value) -> None:
        sums = [Variable(k.constant(0, self.dtype, mask.lanes)) for _ in range(PIXELS)]
        starts = _pointers(k, a, "a_rows", row, PIXELS)
        with k.loop(0, k.integer("tap_count")) as tap:
            weights, offset = self._weights(k, b, tap, mask), (k.pointer("taps", I64) + tap).load()
            for start, total in zip(starts, sums, strict=True):
                for x, weight in zip(_members((start + offset).load(mask.lanes), self.group), weights, strict=True):
                    total.set(x.fma(weight, total.get()))
        for offset, total in zip(table_row(k.pointer("c_rows", I64) + row, 0, PIXELS), sums, strict=True):
            (c + offset).store(total.get())

    def _spread(self, k: Builder, a: Pointer, b: Pointer, c: Pointer, row: Value, mask: Value) -> None:
        with k.loop(0, k.integer("tap_count")) as tap:
            weights, target = self._weights(k, b, tap, mask), c + (k.pointer("taps", I64) + tap).load()
            with k.loop(row, k.integer("row_count").min(row + PIXELS)) as pixel:
                source, place = (
                    start + (k.pointer(rows, I64) + pixel).load() for start, rows in ((a, "a_rows"), (target, "c_rows"))
                )
                total = place.load(mask.lanes)
                for x, weight in zip(_members(source.load(mask.lanes), self.group), weights, strict=True):
                    total = x.fma(weight, total)
                place.store(total)


@dataclass(frozen=True)
class DepthwiseFilters(Kernel):
    """Adds the products of the windows in a and the pixels in b to the rows of c, which are `pitch` apart."""

    dtype: np.dtype
    group: int

    def write(self, k: Builder) -> None:
        *matrices, queue = k.fields(4)
        a, b, c = (k.at(address, self.dtype) for address in matrices)
        lanes, height = k.target.lanes(self.dtype.itemsize), taps_at_once(self.group)
        taps, rows, pitch = k.integers("tap_count row_count pitch")
        with k.loop(0, k.integer("channels"), lanes) as channel, k.loop(0, taps, height) as tap:
            sums = [[Variable(k.constant(0, self.dtype, lanes)) for _ in range(self.group)] for _ in range(height)]
            starts = _pointers(k, a + channel, "taps", tap, height)
            with k.loop(0, rows, PIXELS) as first:
                advance(k, k.at(queue, I64))
                with k.loop(first, rows.min(first + PIXELS)) as row:
                    slope, offset = (b + channel + row * pitch).load(lanes), (k.pointer("a_rows", I64) + row).load()
                    for start, totals in zip(starts, sums, strict=True):
                        for x, total in zip(_members((start + offset).load(lanes), self.group), totals, strict=True):
                            total.set(x.fma(slope, total.get()))
            for i, totals in enumerate(sums):
                with k.when(tap + i < taps) if i else contextlib.nullcontext():
                    for j, total in enumerate(totals):
                        place = c + channel + ((tap + i) * self.group + j) * pitch
                        place.store(place.load(lanes) + total.get())
