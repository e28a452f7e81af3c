"""The matrix product for an A that is half zeros, as after `Relu`: each row adds up only the rows of B that it needs.

Every FMA then reads memory, so a slice of B has to stay in the first-level cache while the rows of A pass over it.
The terms that are left are added in the order of the dense product.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from netbuilder.kernels.builder import Builder, Kernel, Variable, unravel
from netbuilder.kernels.gemm import pack
from netbuilder.kernels.lookahead import LINE_BYTES
from netbuilder.kernels.loops import finish
from netbuilder.kernels.stealing import claimed_units
from netbuilder.kernels.values import I64, Pointer, Value

SLICE_DEPTH = 64  # A word has a bit for each element of a row of A.
MOST_VECTORS = 12
_ROWS_AHEAD = 3


def _nonzeros(k: Builder, row: Pointer, count: Value) -> Value:
    """A word whose bits mark which of `count` elements are not zero."""
    lanes, word = k.target.lanes(row.dtype.itemsize), Variable(k.constant(0))
    with k.when(count.eq(SLICE_DEPTH)):
        for position in range(0, SLICE_DEPTH, lanes):
            word.set(word.get() | (row + position).load(lanes).ne(0).as_word() << position)
    with k.when(count.ne(SLICE_DEPTH)):
        for start, mask in k.vectors(count, lanes):
            word.set(word.get() | (row + start).load(lanes, mask).ne(0).as_word() << start)
    return word.get()


@dataclass(frozen=True)
class MultiplyNonzeros(Kernel):
    """`end` rows of A times one packed panel of B, `vectors` wide, into sums as wide. Called by `SkippingGemm`."""

    dtype: np.dtype

    def write(self, k: Builder) -> None:
        a, a_row, b, c, depth, vectors = k.fields(6)
        lanes, line = k.target.lanes(self.dtype.itemsize), LINE_BYTES // self.dtype.itemsize
        for width in range(1, MOST_VECTORS + 1):
            with k.when(vectors.eq(width)), k.loop(0, depth, SLICE_DEPTH) as start:
                columns, span = width * lanes, (depth - start).min(SLICE_DEPTH)
                panel, first_row = k.at(b, self.dtype) + start * columns, k.at(a, self.dtype) + start
                coming = Variable(_nonzeros(k, first_row, span))  # A row ahead: each row ends in a wrong prediction.
                with k.loop(0, k.end) as i:
                    row, sums, word = first_row + i * a_row, k.at(c, self.dtype) + i * columns, coming.get()
                    coming.set(_nonzeros(k, first_row + (i + 1).min(k.end - 1) * a_row, span))
                    for offset in range(0, SLICE_DEPTH, line):
                        (row + a_row * _ROWS_AHEAD + offset).prefetch()
                    totals = [Variable(k.constant(0, self.dtype, lanes)) for _ in range(width)]
                    with k.when(start.ne(0)):
                        for j, total in enumerate(totals):
                            total.set((sums + j * lanes).load(lanes))
                    self._add_up(k, totals, row, panel, word)
                    for j, total in enumerate(totals):
                        (sums + j * lanes).store(total.get())

    def _add_up(self, k: Builder, totals: list[Variable[Value]], row: Pointer, panel: Pointer, word: Value) -> None:
        lanes, left = k.target.lanes(self.dtype.itemsize), Variable(word)
        with k.repeat(lambda: left.get().ne(0)):
            position = k.call("llvm.cttz.i64", [left.get(), "i1 true"], I64)
            left.set(left.get() & (left.get() - 1))
            factor, terms = (row + position).load().splat(lanes), (panel + position * (len(totals) * lanes)).pinned()
            for j, total in enumerate(totals):
                total.set(factor.fma((terms + j * lanes).load(lanes), total.get()))


@dataclass(frozen=True)
class SkippingGemm(Kernel):
    """epilogue(A @ B), or if it `flips` the epilogue of the transpose. A's rows are contiguous.

    A unit of work is `block_rows` of one of the `panels`, rows fastest, and comes from `claimed_units`. Scratch memory
    holds the sums, and more at the offsets `packed_b` and `flipped`.
    """

    dtype: np.dtype
    flips: bool

    def write(self, k: Builder) -> None:
        lanes, sums = k.target.lanes(self.dtype.itemsize), k.scratch.of(self.dtype)
        m, n, depth, panels, block_rows = k.integers("m n depth panels block_rows")
        a_row, b_depth, b_column = k.integers("a_row b_depth b_column")
        packed, held, vectors = sums + k.integer("packed_b"), Variable(k.constant(-1)), (n + (lanes - 1)) / lanes
        with claimed_units(k) as unit:
            panel, block = unravel(unit, [k.end, k.integer("row_blocks")])
            row, (column, end) = block * block_rows, (vectors * (panel + j) / panels * lanes for j in range(2))
            rows, columns, width = block_rows.min(m - row), end.min(n) - column, end - column
            source = k.pointer("b", self.dtype) + column * b_column
            with k.when(panel.ne(held.get()) & b_column.eq(1)):
                pack(k, "copy", (source, b_depth), (packed, width), depth, columns)
            with k.when(panel.ne(held.get()) & b_column.ne(1)):
                pack(k, "transpose", (source, b_column), (packed, width), depth, columns)
            held.set(panel)
            a = k.pointer("a", self.dtype) + row * a_row
            fields = [a.address, a_row, packed.address, sums.address, depth, width / lanes]
            k.call_kernel("multiply", k.constant(0), rows, k.record(fields))
            if self.flips:
                flipped, stride = sums + k.integer("flipped"), k.integer("flipped_row")
                pack(k, "transpose", (sums, width), (flipped, stride), columns, rows)
                finish(k, flipped, stride, k.constant(0), (column, columns), (row, rows))
            else:
                finish(k, sums, width, k.constant(0), (row, rows), (column, columns))


@dataclass(frozen=True)
class Transposing(Kernel):
    """Fills the `rows` of a target with the columns of a source, up to whole vectors. A unit is a vector of rows."""

    dtype: np.dtype

    def write(self, k: Builder) -> None:
        lanes, (source_row, target_row) = k.target.lanes(self.dtype.itemsize), k.integers("source_row target_row")
        first, end = k.begin * lanes, (k.end * lanes).min(k.integer("rows"))
        source, target = k.pointer("source", self.dtype) + first, k.pointer("target", self.dtype) + first * target_row
        pack(k, "transpose", (source, source_row), (target, target_row), end - first, k.integer("columns"))
