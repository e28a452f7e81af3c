"""Windows in which each channel keeps to itself: pooling and depthwise convolution, with their gradients.

A unit of work is one line of pixels along x. For each spatial axis a table lists the links of each coordinate: where
it reads, and with which tap. Padding has no link, and a gradient is the same walk over the reversed links.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from netbuilder.kernels.builder import Builder, Kernel, Variable, unravel
from netbuilder.kernels.loops import finish_columns
from netbuilder.kernels.patches import clear, table_row
from netbuilder.kernels.values import I32, I64, Pointer, Value


class _Walk:
    """The windows of one line. Offsets count elements, from the start of the source and of the filters."""

    def __init__(self, k: Builder, line: Value) -> None:
        self.k = k
        image, z, y = unravel(line, [k.end, *k.integers("size.0 size.1")])
        self._outer = k.scratch.of(I64)  # The links along z and y, multiplied out once for the whole line.
        count = Variable(k.constant(0))
        with self._links(0, z) as (z_source, z_tap), self._links(1, y) as (y_source, y_tap):
            (self._outer + count.get() * 2).store(image * k.integer("image_stride") + z_source + y_source)
            (self._outer + count.get() * 2 + 1).store(z_tap + y_tap)
            count.set(count.get() + 1)
        self._count = count.get()

    @contextlib.contextmanager
    def _links(self, axis: int, coordinate: Value) -> Iterator[list[Value]]:
        bounds = self.k.pointer(f"bounds.{axis}", I64) + coordinate
        with self.k.loop(bounds.load(), (bounds + 1).load()) as link:
            yield table_row(self.k.pointer(f"links.{axis}", I64), link, 2)

    @contextlib.contextmanager
    def window(self, x: Value) -> Iterator[tuple[Value, Value, Value]]:
        """For each link of pixel `x`, in the order of the taps: offsets of the source and the tap, and its number."""
        with self.k.loop(0, self._count) as outer, self._links(2, x) as (source, tap):
            outer_source, outer_tap = table_row(self._outer, outer, 2)
            yield outer_source + source, (outer_tap + tap) * self.k.integer("channels"), outer_tap + tap


@dataclass(frozen=True)
class WindowSums(Kernel):
    """The sum of each window, for an epilogue. Its terms are "plain", "weighted" by filters, or only the "winners"."""

    dtype: np.dtype
    terms: str

    def write(self, k: Builder) -> None:
        lanes = k.target.lanes(self.dtype.itemsize)
        width, channels, pitch = k.integers("size.2 channels pitch")
        sums = k.scratch.of(self.dtype) + k.integer("sums")
        with k.loop(k.begin, k.end) as line:
            walk = _Walk(k, line)
            for channel, mask in k.vectors(channels, lanes):
                with k.loop(0, width) as x:
                    total = Variable(k.constant(0, self.dtype, lanes))
                    with walk.window(x) as (source, tap, number):
                        value = (k.pointer("source", self.dtype) + channel + source).load(lanes, mask)
                        if self.terms == "weighted":
                            weight = (k.pointer("other", self.dtype) + channel + tap).load(lanes, mask)
                            total.set(value.fma(weight, total.get()))
                        elif self.terms == "winners":
                            winner = (k.pointer("other", I32) + channel + source).load(lanes, mask)
                            total.set(total.get() + winner.eq(number.to(I32)).select(value, 0))
                        else:
                            total.set(total.get() + value)
                    (sums + (x * pitch + channel)).store(total.get())
            finish_columns(k, sums, pitch, line, k.constant(0), (line * width, width), (k.constant(0), channels))


@dataclass(frozen=True)
class WindowMaxima(Kernel):
    """The maximum of each window, and the number of the first tap that has it. A NaN beats every number."""

    dtype: np.dtype
    keeps_winners: bool

    def write(self, k: Builder) -> None:
        lanes = k.target.lanes(self.dtype.itemsize)
        width, channels = k.integers("size.2 channels")
        with k.loop(k.begin, k.end) as line:
            walk = _Walk(k, line)
            for channel, mask in k.vectors(channels, lanes):
                with k.loop(0, width) as x:
                    best, winner = (
                        Variable(k.constant(-np.inf, self.dtype, lanes)),
                        Variable(k.constant(-1, I32, lanes)),
                    )
                    with walk.window(x) as (source, _, number):
                        value = (k.pointer("source", self.dtype) + channel + source).load(lanes, mask)
                        wins = (~(value <= best.get()) & best.get().eq(best.get())) | (winner.get() < 0)
                        best.set(wins.select(value, best.get()))
                        winner.set(wins.select(number.to(I32), winner.get()))
                    offset = (line * width + x) * channels + channel
                    (k.pointer("maxima", self.dtype) + offset).store(best.get(), mask)
                    if self.keeps_winners:
                        (k.pointer("winners", I32) + offset).store(winner.get(), mask)


@dataclass(frozen=True)
class DepthwiseCorrelate(Kernel):
    """Partial sums of a depthwise filter gradient, as [part, tap, pitch]. A unit of work is one part of the lines."""

    dtype: np.dtype

    def write(self, k: Builder) -> None:
        lanes = k.target.lanes(self.dtype.itemsize)
        width, channels, pitch, line_count, parts, size = k.integers("size.2 channels pitch lines parts part_size")
        with k.loop(k.begin, k.end) as part:
            sums: Pointer = k.pointer("partials", self.dtype) + part * size
            clear(k, sums, size)
            with k.loop(line_count * part / parts, line_count * (part + 1) / parts) as line:
                walk = _Walk(k, line)
                with k.loop(0, width) as x, walk.window(x) as (source, _, number):
                    gradients = k.pointer("other", self.dtype) + (line * width + x) * channels
                    for channel, mask in k.vectors(channels, lanes):
                        value = (k.pointer("source", self.dtype) + source + channel).load(lanes, mask)
                        total = sums + number * pitch + channel
                        total.store(value.fma((gradients + channel).load(lanes, mask), total.load(lanes)))
