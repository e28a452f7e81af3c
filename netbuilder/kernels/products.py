"""The arithmetic of convolution: register tiles whose rows and sums lie where tables of offsets say."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import numpy as np

from netbuilder.kernels.builder import Builder, Kernel, transposed
from netbuilder.kernels.gemm import Tile
from netbuilder.kernels.patches import received, table_row
from netbuilder.kernels.values import I64, Pointer, Value


@dataclass(frozen=True)
class Products(Kernel):
    """c[c_rows[row] + j] = the sum over runs and d of a[a_rows[row] + a_run + d * a_step] * b[b_run + d * b_step + j].

    That is done for each of the `panels`, whose fields are: offsets for b and c, the first and the end of its runs,
    and how many lanes of its last vector count. It adds to c unless `overwrites` holds and its first run is run 0.
    """

    dtype: np.dtype
    height: int
    vectors: int
    has_next: bool  # Whether the argument "next" does the panels of another width.

    def write(self, k: Builder) -> None:
        a, b, c = (k.at(address, self.dtype) for address in received(k, 3))
        with k.loop(0, k.integer("panel_count")) as panel:
            b_offset, c_offset, first_run, end_run, live = table_row(k.pointer("panels", I64), panel, 5)
            with k.loop(0, k.integer("row_count"), self.height) as row:
                tile = Tile(k, self.height, self.vectors, self.dtype)
                starts = [a + offset for offset in table_row(k.pointer("a_rows", I64) + row, 0, self.height)]
                with k.loop(first_run, end_run) as run:
                    a_run, b_run = table_row(k.pointer("runs", I64), run, 2)
                    with k.loop(0, k.integer("depth")) as d:
                        position = a_run + d * k.integer("a_step")
                        vectors = b + (b_offset + b_run + d * k.integer("b_step"))
                        tile.add([start + position for start in starts], vectors)
                adds = k.integer("overwrites").eq(0) | first_run.ne(0)
                self._store(k, tile, c + c_offset, row, adds, k.mask(live, tile.lanes))
        if self.has_next:
            k.call_kernel("next", k.begin, k.end, k.scratch)

    def _store(self, k: Builder, tile: Tile, c: Pointer, row: Value, adds: Value, is_live: Value) -> None:
        with k.when(~adds):  # The tables repeat their last row to fill the last tile.
            for i, totals in enumerate(tile.sums):
                start = c + (k.pointer("c_rows", I64) + row + i).load()
                for j, total in enumerate(totals):
                    (start + j * tile.lanes).store(total.get())
        with k.when(adds):
            for i, totals in enumerate(tile.sums):
                with k.when(row + i < k.integer("row_count")):
                    start = c + (k.pointer("c_rows", I64) + row + i).load()
                    values = [total.get() for total in totals]
                    values[-1] = is_live.select(values[-1], 0)
                    for j, value in enumerate(values):
                        place = start + j * tile.lanes
                        place.store(place.load(tile.lanes) + value)


@dataclass(frozen=True)
class PackFilters(Kernel):
    """Copies filters to panels of [depth, width], padded with zeros. A unit of work is a row of the table `panels`:

    the offsets of the source and of the panel, the count of columns, and the width. In the source the columns lie
    side by side and `stride` steps through the depth, or the other way round if the kernel `transposes`.
    """

    dtype: np.dtype
    transposes: bool

    def write(self, k: Builder) -> None:
        lanes = k.target.lanes(self.dtype.itemsize)
        depth, stride = k.integers("depth stride")
        with k.loop(k.begin, k.end) as unit:
            source_offset, offset, count, width = table_row(k.pointer("panels", I64), unit, 4)
            source, panel = k.pointer("filters", self.dtype) + source_offset, k.pointer("packed", self.dtype) + offset
            if not self.transposes:
                with k.loop(0, depth) as d, k.loop(0, width, lanes) as column:
                    vector = (source + (d * stride + column)).load(lanes, k.mask(count - column, lanes))
                    (panel + (d * width + column)).store(vector)
            else:
                with k.loop(0, width, lanes) as column, k.loop(0, depth, lanes) as d:
                    mask, is_live = k.mask(depth - d, lanes), k.mask(count - column, lanes)
                    rows = [(column + lane).min(count - 1) for lane in range(lanes)]
                    square = transposed([(source + (row * stride + d)).load(lanes, mask) for row in rows])
                    for lane, vector in enumerate(square):
                        with k.when(d + lane < depth) if lane else contextlib.nullcontext():
                            (panel + ((d + lane) * width + column)).store(is_live.select(vector, 0))
