"""Winograd's method for layers whose filters outweigh their images, such as 512 channels on maps of 4 by 4.

The spectra of such filters would be four times their size and far from the cache. So they are made in scratch memory
for a `chunk` of channels by a block of columns, used on all tiles of a piece, and dropped.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from netbuilder.kernels.builder import Builder, Kernel, transposed
from netbuilder.kernels.patches import call_with, clear
from netbuilder.kernels.values import Pointer, Value
from netbuilder.kernels.winograd import filter_matrix, filter_point, transform

SIZE = 3
_TAPS = SIZE * SIZE


@dataclass(frozen=True)
class ChunkSpectra(Kernel):
    """The spectra of `chunk` rows by `width` columns of filters, both whole vectors. It prefetches the next chunk.

    Its fields are the first filter and the spectra. The columns lie side by side, or if it `transposes` the rows do.
    """

    dtype: np.dtype
    transposes: bool

    def write(self, k: Builder) -> None:
        filters, spectra = (k.at(address, self.dtype) for address in k.fields(2))
        lanes, (chunk, width, stride) = k.target.lanes(self.dtype.itemsize), k.integers("chunk width stride")
        if not self.transposes:
            with k.loop(0, chunk) as row, k.loop(0, width, lanes) as column:
                first = filters + row * stride + column
                self._vector(k, (first, k.integer("tap_stride")), first + chunk * stride, spectra, row, column)
            return
        squares = k.array(_TAPS * lanes * lanes, self.dtype)
        with k.loop(0, width, lanes) as column, k.loop(0, chunk, lanes) as row:
            corner = filters + column * stride + row
            with k.loop(0, _TAPS) as tap:
                start = corner + tap * k.integer("tap_stride")
                for i, vector in enumerate(transposed([(start + stride * j).load(lanes) for j in range(lanes)])):
                    (squares + (tap * lanes + i) * lanes).store(vector)
            with k.loop(0, lanes) as lane:
                taps = squares + lane * lanes, k.constant(lanes * lanes)
                self._vector(k, taps, corner + lane * stride + chunk, spectra, row + lane, column)

    def _vector(
        self, k: Builder, taps: tuple[Pointer, Value], ahead: Pointer, spectra: Pointer, row: Value, column: Value
    ) -> None:
        (first, step), lanes = taps, k.target.lanes(self.dtype.itemsize)
        for tap in range(_TAPS):
            (ahead + k.integer("tap_stride") * tap).prefetch(level=2)
        point = filter_point(k, spectra, row, column)
        transform(
            filter_matrix(SIZE),
            True,
            lambda i, j: (first + step * (i * SIZE + j)).load(lanes),
            lambda i, j, value: point(i, j).store(value),
        )


@dataclass(frozen=True)
class ThroughChunks(Kernel):
    """Takes the place of `Products`. The patch holds one chunk of the `channels`: the first, until it stages the next.

    Three spectra lie at given offsets from the patch: those of the chunk's "images", of its "filters", and of the
    "block" of the result or, `for_filters`, of the result's gradient.
    """

    dtype: np.dtype
    for_filters: bool

    def write(self, k: Builder) -> None:
        *matrices, queue = k.fields(4)
        a, b, c = (k.at(address, self.dtype) for address in matrices)
        images, filters, block = (a + offset for offset in k.integers("images filters block"))
        zero, (tiles, chunk) = k.constant(0), k.integers("tile_count chunk")
        if self.for_filters:
            call_with(k, "transform_block", zero, tiles, [b, block, queue])
        else:
            clear(k, block, k.integer("block_size"))
        with k.loop(0, k.integer("channels"), chunk) as channel:
            with k.when(channel > 0):
                call_with(k, "stage", k.begin, k.end, [a, channel, chunk])
            call_with(k, "transform", zero, tiles, [a, images, queue])
            first = (c if self.for_filters else b) + channel * k.integer("channel_stride")
            if self.for_filters:
                call_with(k, "multiply", zero, tiles, [images, block, filters, queue])
                call_with(k, "transform_filters", zero, zero, [filters, first])
            else:
                call_with(k, "transform_filters", zero, zero, [first, filters])
                call_with(k, "multiply", zero, tiles, [images, filters, block, queue])
        if not self.for_filters:
            call_with(k, "transform_block", zero, tiles, [c, block, queue])
