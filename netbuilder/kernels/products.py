"""The arithmetic of direct convolution: register tiles whose rows and sums lie where tables of offsets say."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import numpy as np

from netbuilder.kernels.builder import Builder, Kernel, Variable
from netbuilder.kernels.gemm import Tile
from netbuilder.kernels.lookahead import LINE_BYTES, advance
from netbuilder.kernels.patches import call_with, table_row
from netbuilder.kernels.values import I64, U8, Pointer, Value


@dataclass(frozen=True)
class Products(Kernel):
    """c[c_rows[i] + j] gets the sum of a[a_rows[i] + runs[r] + d * a_step] * b[(r * depth + d) * b_step + j].

    That is done for each of the `panels`, whose fields are its offsets in b and c, and how many lanes of its last
    vector count. The tables of rows repeat their last entry to fill the last tile.

    Each step prefetches `lines_ahead` lines of b. They start `lead` bytes into a panel, and move on by `pace` bytes.
    """

    dtype: np.dtype
    height: int
    vectors: int
    adds: bool
    has_next: bool  # Whether the argument "next" does the panels of another width.
    lines_ahead: int = 0

    def write(self, k: Builder) -> None:
        *matrices, queue = k.fields(4)
        a, b, c = (k.at(address, self.dtype) for address in matrices)
        with k.loop(0, k.integer("panel_count")) as panel:
            b_offset, c_offset, live = table_row(k.pointer("panels", I64), panel, 3)
            ahead = Variable((b + b_offset).of(U8) + (k.integer("lead") if self.lines_ahead else 0))
            with k.loop(0, k.integer("row_count"), self.height) as row:
                tile = Tile(k, self.height, self.vectors, self.dtype)
                starts = [(a + offset).pinned() for offset in table_row(k.pointer("a_rows", I64) + row, 0, self.height)]
                vectors = Variable(b + b_offset)
                with k.loop(0, k.integer("run_count")) as run:
                    advance(k, k.at(queue, I64))
                    first, step = (k.pointer("runs", I64) + run).load(), k.integer("a_step")
                    with k.loop(first, first + k.integer("depth") * step, step) as position:
                        tile.add([start + position for start in starts], vectors.get())
                        vectors.set(vectors.get() + k.integer("b_step"))
                        self._prefetch(k, ahead)
                self._store(k, tile, c + c_offset, row, k.mask(live, tile.lanes))
        if self.has_next:
            k.call_kernel("next", k.begin, k.end, k.scratch)

    def _prefetch(self, k: Builder, ahead: Variable[Pointer]) -> None:
        for line in range(self.lines_ahead):
            (ahead.get() + line * LINE_BYTES).prefetch(level=2)
        if self.lines_ahead:
            ahead.set(ahead.get() + k.integer("pace"))

    def _store(self, k: Builder, tile: Tile, c: Pointer, row: Value, is_live: Value) -> None:
        for i, totals in enumerate(tile.sums):
            with k.when(row + i < k.integer("row_count")) if self.adds and i else contextlib.nullcontext():
                start = c + (k.pointer("c_rows", I64) + row + i).load()
                values = [total.get() for total in totals]
                if self.adds:
                    values[-1] = is_live.select(values[-1], 0)
                    values = [(start + j * tile.lanes).load(tile.lanes) + value for j, value in enumerate(values)]
                for j, value in enumerate(values):
                    (start + j * tile.lanes).store(value)


@dataclass(frozen=True)
class PackFilters(Kernel):
    """Calls a `Pack` for each row of the table `panels`: its offsets in `packed` and `filters`, its count and width."""

    dtype: np.dtype

    def write(self, k: Builder) -> None:
        with k.loop(k.begin, k.end) as unit:
            offset, source_offset, count, width = table_row(k.pointer("panels", I64), unit, 4)
            source, panel = k.pointer("filters", self.dtype) + source_offset, k.pointer("packed", self.dtype) + offset
            call_with(k, "pack", k.constant(0), k.integer("depth"), [source, k.integer("stride"), panel, width, count])
