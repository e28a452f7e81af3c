"""Convolution, a patch at a time: copy a piece of the images to scratch memory, multiply there, hand on the sums.

Images always have the four axes (image, z, y, x) here. A piece is a few whole images, or a band of one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from netbuilder.kernels.builder import Builder, Kernel, Variable, unravel
from netbuilder.kernels.loops import finish
from netbuilder.kernels.values import I64, Pointer, Value


def call_with(k: Builder, name: str, begin: Value, end: Value, fields: Sequence[Value | Pointer]) -> None:
    """Call the kernel in the argument `name`, which reads `fields` with `received`."""
    record = k.array(len(fields), I64)
    for position, field in enumerate(fields):
        (record + position).store(field.address if isinstance(field, Pointer) else field)
    k.call_kernel(name, begin, end, record)


def received(k: Builder, count: int) -> list[Value]:
    return table_row(k.scratch.of(I64), 0, count)


def table_row(table: Pointer, row: Value | int, width: int) -> list[Value]:
    start = table + row * width
    return [(start + field).load() for field in range(width)]


def clear(k: Builder, start: Pointer, count: Value) -> None:
    """Zero `count` elements, and the rest of the last vector."""
    lanes = k.target.lanes(start.dtype.itemsize)
    with k.loop(0, count, lanes) as position:
        k.do(f"store volatile {k.constant(0, start.dtype, lanes)}, {start + position}, align 1")  # Not a memset call.


class Line(NamedTuple):
    """The pixels of a box along x. Of these, `count` lie inside the images, after `skipped` that do not."""

    offset: Value  # Of the line in the patch.
    skipped: Value
    count: Value
    source: Value  # Of the first pixel inside, in the images.


@contextlib.contextmanager
def lines(k: Builder, chunk: Value, band: Value) -> Iterator[Line]:
    """Walk the box of one piece. The arguments are those of `compiler.lowering.pieces.Box`."""

    def axis(name: str) -> list[Value]:
        return [k.integer(f"{name}.{position}") for position in range(4)]

    sizes, extents, pitches, strides = axis("size"), axis("extent"), axis("pitch"), axis("stride")
    origins = [
        i * step + start for i, step, start in zip([chunk, *[band] * 3], axis("step"), axis("start"), strict=True)
    ]
    skipped = (-origins[3]).max(0).min(extents[3])
    count = ((sizes[3] - origins[3]).min(extents[3]) - skipped).max(0)
    offset, source = k.constant(0), (origins[3] + skipped) * strides[3]
    with contextlib.ExitStack() as loops:
        for position in range(3):
            index = loops.enter_context(k.loop(0, extents[position]))
            at = origins[position] + index
            offset, source = offset + index * pitches[position], source + at * strides[position]
            count = ((at >= 0) & (at < sizes[position])).select(count, 0)
        yield Line(offset, skipped, count, source)


@dataclass(frozen=True)
class Stage(Kernel):
    """Copies some channels of the piece (begin, end) to a patch, with zeros where it lies outside the images."""

    dtype: np.dtype

    def write(self, k: Builder) -> None:
        lanes = k.target.lanes(self.dtype.itemsize)
        patch, first_channel, channels = received(k, 3)
        pitch, stride, extent = k.integers("pitch.3 stride.3 extent.3")
        is_one_run = channels.eq(pitch) & channels.eq(stride)
        with lines(k, k.begin, k.end) as line:  # Whole vectors are written, in order: each covers the last's excess.
            start = k.at(patch, self.dtype) + line.offset
            clear(k, start, line.skipped * pitch)
            with k.loop(0, is_one_run.select(1, line.count)) as pixel:
                source = k.pointer("images", self.dtype) + (line.source + pixel * stride + first_channel)
                target = start + (line.skipped + pixel) * pitch
                for position, mask in k.vectors(is_one_run.select(line.count * channels, channels), lanes):
                    (target + position).store((source + position).load(lanes, mask))
            filled = line.skipped + line.count
            clear(k, start + filled * pitch, (extent - filled) * pitch)


@dataclass(frozen=True)
class Convolve(Kernel):
    """A convolution or its transpose. A unit of work is one piece of one block of the result's channels.

    Each row of the table `blocks` holds the first source channel, the offset of the block's filters, and the first
    and the count of its columns.
    """

    dtype: np.dtype

    def write(self, k: Builder) -> None:
        patch = k.scratch.of(self.dtype)
        sums = patch + k.integer("sums")
        with k.loop(k.begin, k.end) as unit:
            block, chunk, band = unravel(unit, [k.end, *k.integers("chunks bands")])
            channel, filters, column, columns = table_row(k.pointer("blocks", I64), block, 4)
            call_with(k, "stage", chunk, band, [patch, channel, k.integer("channels")])
            clear(k, sums, k.integer("cleared"))
            call_with(k, "multiply", chunk, band, [patch, k.pointer("filters", self.dtype) + filters, sums])
            with lines(k, chunk, band) as line:
                start = sums + (k.integer("first_sum") + line.offset)
                finish(k, start, k.integer("pitch.3"), k.constant(0), (line.source, line.count), (column, columns))


@dataclass(frozen=True)
class Correlate(Kernel):
    """Partial sums of a filter gradient. A unit of work is one part of the pieces, for one block of columns."""

    dtype: np.dtype

    def write(self, k: Builder) -> None:
        patch = k.scratch.of(self.dtype)
        gradients = patch + k.integer("gradients")
        pieces, parts, size = k.integers("pieces parts part_size")
        with k.loop(k.begin, k.end) as unit:
            block, part = unravel(unit, [k.end, parts])
            channel, _, column, columns = table_row(k.pointer("blocks", I64), block, 4)
            sums = k.pointer("partials", self.dtype) + unit * size
            clear(k, sums, size)
            with k.loop(pieces * part / parts, pieces * (part + 1) / parts) as piece:
                chunk, band = unravel(piece, [pieces, k.integer("bands")])
                call_with(k, "stage", chunk, band, [patch, channel, k.integer("channels")])
                call_with(k, "stage_gradients", chunk, band, [gradients, column, columns])
                call_with(k, "multiply", chunk, band, [patch, gradients, sums])


@dataclass(frozen=True)
class SumParts(Kernel):
    """Adds up partial sums of [block, part, row, width] in order, for an epilogue. A unit is a few rows of a block."""

    dtype: np.dtype

    def write(self, k: Builder) -> None:
        lanes = k.target.lanes(self.dtype.itemsize)
        parts, size, rows, width, unit_rows = k.integers("parts part_size rows width unit_rows")
        sums = k.scratch.of(self.dtype)
        with k.loop(k.begin, k.end) as unit:
            block, row = unravel(unit, [k.end, (rows + unit_rows - 1) / unit_rows])
            _, _, column, columns = table_row(k.pointer("blocks", I64), block, 4)
            row = row * unit_rows
            count = unit_rows.min(rows - row)
            first = k.pointer("partials", self.dtype) + (block * parts * size + row * width)
            with k.loop(0, count * width, lanes) as position:
                total = Variable((first + position).load(lanes))
                with k.loop(1, parts) as part:
                    total.set(total.get() + (first + (part * size + position)).load(lanes))
                (sums + position).store(total.get())
            finish(k, sums, width, k.constant(0), (row, count), (column, columns))
