"""Convolution, a patch at a time: copy a piece of the images to scratch memory, multiply there, hand on the sums.

Images always have the four axes (image, z, y, x) here. A piece is a few whole images, or a band of one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from netbuilder.kernels.builder import Builder, Kernel, Variable, unravel
from netbuilder.kernels.lookahead import refill
from netbuilder.kernels.loops import finish, finish_columns
from netbuilder.kernels.stealing import claimed_units
from netbuilder.kernels.values import I64, Pointer, Value


def call_with(k: Builder, name: str, begin: Value, end: Value, fields: Sequence[Value | Pointer]) -> None:
    """Call the kernel in the argument `name`, which reads `fields` with `Builder.fields`."""
    k.call_kernel(name, begin, end, k.record([x.address if isinstance(x, Pointer) else x for x in fields]))


def table_row(table: Pointer, row: Value | int, width: int) -> list[Value]:
    start = table + row * width
    return [(start + field).load() for field in range(width)]


def clear(k: Builder, start: Pointer, count: Value) -> None:
    """Zero `count` elements, and the rest of the last vector."""
    lanes = k.target.lanes(start.dtype.itemsize)
    with k.loop(0, count, lanes) as position:
        (start + position).fill(k.constant(0, start.dtype, lanes))


class Line(NamedTuple):
    """The pixels of a box along x. Of these, `length` lie inside the images, after `skipped` that do not."""

    offset: Value  # Of the line in the patch.
    skipped: Value
    length: Value
    source: Value  # Of the first pixel inside, in the images.


@contextlib.contextmanager
def lines(k: Builder, chunk: Value, band: Value) -> Iterator[Line]:
    """Walk the box of one piece. The arguments are those of `compiler.lowering.convolution.pieces.Box`."""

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
    source: Literal["pixels", "planes", "prologue"]  # In planes, as of an NCHW input, a pixel's channels lie apart.

    def write(self, k: Builder) -> None:
        patch, first_channel, channels = k.fields(3)
        pitch, extent = k.integers("pitch.3 extent.3")
        with lines(k, k.begin, k.end) as line:  # Whole vectors are written, in order: each covers the last's excess.
            start = k.at(patch, self.dtype) + line.offset
            clear(k, start, line.skipped * pitch)
            target = start + line.skipped * pitch
            if self.source == "prologue":
                fields: list[Value | Pointer] = [target, pitch, k.integer("stride.3"), first_channel, channels]
                call_with(k, "prologue", line.source, line.length, fields)
            else:
                images = k.pointer("images", self.dtype) + first_channel * k.integer("channel_stride")
                copy = self._copy_planes if self.source == "planes" else self._copy_pixels
                copy(k, images + line.source, target, line.length, channels)
            filled = line.skipped + line.length
            clear(k, start + filled * pitch, (extent - filled) * pitch)

    def _copy_pixels(self, k: Builder, source: Pointer, target: Pointer, count: Value, channels: Value) -> None:
        lanes, (pitch, stride) = k.target.lanes(self.dtype.itemsize), k.integers("pitch.3 stride.3")
        is_one_run = channels.eq(pitch) & channels.eq(stride)
        with k.loop(0, is_one_run.select(1, count)) as pixel:
            for position, mask in k.vectors(is_one_run.select(count * channels, channels), lanes):
                (target + pixel * pitch + position).store((source + pixel * stride + position).load(lanes, mask))

    def _copy_planes(self, k: Builder, source: Pointer, target: Pointer, count: Value, channels: Value) -> None:
        pitch, stride, channel_stride = k.integers("pitch.3 stride.3 channel_stride")
        with k.loop(0, channels) as channel, k.loop(0, count) as pixel:
            (target + channel + pixel * pitch).store((source + channel * channel_stride + pixel * stride).load())


def _block_and_piece(k: Builder, unit: Value, pieces: Value) -> tuple[Value, Value]:
    """Units take `blocks_together` blocks through each piece in turn."""
    together = k.integer("blocks_together")
    outer, piece, inner = unravel(unit, [k.end, pieces, together])
    return outer * together + inner, piece


@dataclass(frozen=True)
class Convolve(Kernel):
    """A convolution or its transpose. A unit of work is one piece of one of the `blocks` of the result's channels.

    The first `bands_in_place` pieces are not staged: they lie in `images`, `band_elements` apart.
    """

    dtype: np.dtype

    def write(self, k: Builder) -> None:
        patch, queue = k.scratch.of(self.dtype), (k.scratch + k.integer("queue")).of(I64)
        sums = patch + k.integer("sums")
        last_piece = Variable(k.constant(-1))
        with claimed_units(k) as unit:
            block, piece = _block_and_piece(k, unit, k.integer("pieces"))
            chunk, band = unravel(piece, [k.end, k.integer("bands")])
            channel, filters, column, columns = table_row(k.pointer("blocks", I64), block, 4)
            source = Variable(k.pointer("images", self.dtype) + band * k.integer("band_elements"))
            with k.when(band >= k.integer("bands_in_place")):
                call_with(k, "stage", chunk, band, [patch, channel, k.integer("channels")])
                source.set(patch)
            clear(k, sums, k.integer("cleared"))
            with k.when(piece.ne(last_piece.get())):
                refill(k, queue, chunk, band)
                last_piece.set(piece)
            call_with(
                k, "multiply", chunk, band, [source.get(), k.pointer("filters", self.dtype) + filters, sums, queue]
            )
            with lines(k, chunk, band) as line:
                start, rows = sums + (k.integer("first_sum") + line.offset), (line.source, line.length)
                finish_columns(k, start, k.integer("pitch.3"), piece, line.offset, rows, (column, columns))


@dataclass(frozen=True)
class Correlate(Kernel):
    """Partial sums of a filter gradient. A unit of work is one part of the pieces, for one block of columns.

    If it `restores`, the sums build up in scratch memory in another form, and a last call converts them.
    """

    dtype: np.dtype
    restores: bool

    def write(self, k: Builder) -> None:
        patch, queue = k.scratch.of(self.dtype), (k.scratch + k.integer("queue")).of(I64)
        gradients = patch + k.integer("gradients")
        pieces, parts, size = k.integers("pieces parts part_size")
        with claimed_units(k) as unit:
            block, part = _block_and_piece(k, unit, parts)
            channel, _, column, columns = table_row(k.pointer("blocks", I64), block, 4)
            partial = k.pointer("partials", self.dtype) + (block * parts + part) * size
            sums = patch + k.integer("sums") if self.restores else partial
            clear(k, sums, k.integer("sum_count") if self.restores else size)
            with k.loop(pieces * part / parts, pieces * (part + 1) / parts) as piece:
                chunk, band = unravel(piece, [pieces, k.integer("bands")])
                call_with(k, "stage", chunk, band, [patch, channel, k.integer("channels")])
                call_with(k, "stage_gradients", chunk, band, [gradients, column, columns])
                refill(k, queue, chunk, band)
                call_with(k, "multiply", chunk, band, [patch, gradients, sums, queue])
            if self.restores:
                call_with(k, "restore", unit, unit + 1, [sums, partial])


@dataclass(frozen=True)
class SumParts(Kernel):
    """Adds up partial sums of [block, part, row, width] in order, for an epilogue. A unit is a few rows of a block."""

    dtype: np.dtype

    def write(self, k: Builder) -> None:
        lanes = k.target.lanes(self.dtype.itemsize)
        parts, size, rows, width, unit_rows = k.integers("parts part_size rows width unit_rows")
        sums = k.scratch.of(self.dtype)
        with k.loop(k.begin, k.end) as unit:
            row, block = unravel(unit, [k.end, k.integer("block_count")])  # So the epilogue goes along whole rows.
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
