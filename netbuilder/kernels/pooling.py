"""Pooling and its gradient.

The walk takes one line of pixels along x at a time. Along z and y, tables list the links of each coordinate: where it
reads, and with which tap. Along x, a table holds the sweep of each tap over the line. Padding is in neither, and a
gradient is the same walk with both reversed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from netbuilder.kernels.builder import Builder, Kernel, unravel
from netbuilder.kernels.loops import finish_columns
from netbuilder.kernels.patches import clear, table_row
from netbuilder.kernels.stealing import claimed_units
from netbuilder.kernels.values import I32, I64, Value


class _Sweep(NamedTuple):
    """One tap's way along a line: `length` pixels from `x`, which read the source from the element `source`."""

    tap: Value
    x: Value
    source: Value
    length: Value

    @contextlib.contextmanager
    def pixels(self, k: Builder) -> Iterator[tuple[Value, Value]]:
        with k.loop(0, self.length) as i:
            yield self.x + i * k.integer("x_step"), self.source + i * k.integer("source_step")


@contextlib.contextmanager
def _claimed_lines(k: Builder) -> Iterator[Value]:
    lines, units = k.integers("lines units")
    with claimed_units(k) as unit, k.loop(lines * unit / units, lines * (unit + 1) / units) as line:
        yield line


@contextlib.contextmanager
def _links(k: Builder, axis: int, coordinate: Value) -> Iterator[list[Value]]:
    bounds = k.pointer(f"bounds.{axis}", I64) + coordinate
    with k.loop(bounds.load(), (bounds + 1).load()) as link:
        yield table_row(k.pointer(f"links.{axis}", I64), link, 2)


@contextlib.contextmanager
def _sweeps(k: Builder, line: Value) -> Iterator[_Sweep]:
    """Those of a line, in the order of the taps unless the links are reversed."""
    image, z, y = unravel(line, [k.end, *k.integers("size.0 size.1")])
    with _links(k, 0, z) as (z_source, z_tap), _links(k, 1, y) as (y_source, y_tap):
        start = image * k.integer("image_stride") + z_source + y_source
        with k.loop(0, k.integer("sweep_count")) as x_tap:
            x, source, count = table_row(k.pointer("sweeps", I64), x_tap, 3)
            yield _Sweep(z_tap + y_tap + x_tap, x, start + source, count)


@dataclass(frozen=True)
class WindowSums(Kernel):
    """The sum of each window, for an epilogue. Its terms are "plain", or only the "winners"."""

    dtype: np.dtype
    terms: str

    def write(self, k: Builder) -> None:
        lanes = k.target.lanes(self.dtype.itemsize)
        width, channels, pitch = k.integers("size.2 channels pitch")
        sums = k.scratch.of(self.dtype)
        with _claimed_lines(k) as line:
            clear(k, sums, width * pitch)
            with _sweeps(k, line) as sweep:
                for channel, mask in k.vectors(channels, lanes):
                    with sweep.pixels(k) as (x, source):
                        value = (k.pointer("source", self.dtype) + channel + source).load(lanes, mask)
                        if self.terms == "winners":
                            winner = (k.pointer("other", I32) + channel + source).load(lanes, mask)
                            value = winner.eq(sweep.tap.to(I32)).select(value, 0)
                        place = sums + channel + x * pitch
                        place.store(value + place.load(lanes))
            finish_columns(k, sums, pitch, line, k.constant(0), (line * width, width), (k.constant(0), channels))


@dataclass(frozen=True)
class WindowMaxima(Kernel):
    """The maximum of each window, and the number of the first tap that has it. A NaN beats every number."""

    dtype: np.dtype
    keeps_winners: bool

    def write(self, k: Builder) -> None:
        lanes = k.target.lanes(self.dtype.itemsize)
        width, channels, pitch = k.integers("size.2 channels pitch")
        maxima = k.scratch.of(self.dtype)
        winners = (maxima + width * pitch).of(I32)
        with _claimed_lines(k) as line:
            with k.loop(0, width * pitch, lanes) as position:
                (maxima + position).fill(k.constant(-np.inf, self.dtype, lanes))
                (winners + position).fill(k.constant(-1, I32, lanes))
            with _sweeps(k, line) as sweep:
                for channel, mask in k.vectors(channels, lanes):
                    with sweep.pixels(k) as (x, source):
                        value = (k.pointer("source", self.dtype) + channel + source).load(lanes, mask)
                        best, winner = (start + channel + x * pitch for start in (maxima, winners))
                        old, old_winner = best.load(lanes), winner.load(lanes)
                        wins = (~(value <= old) & old.eq(old)) | (old_winner < 0)
                        best.store(wins.select(value, old))
                        winner.store(wins.select(sweep.tap.to(I32), old_winner))
            results = {"maxima": maxima, "winners": winners} if self.keeps_winners else {"maxima": maxima}
            for channel, mask in k.vectors(channels, lanes):
                with k.loop(0, width) as x:
                    for name, start in results.items():
                        target = k.pointer(name, start.dtype) + ((line * width + x) * channels + channel)
                        target.store((start + channel + x * pitch).load(lanes), mask)
