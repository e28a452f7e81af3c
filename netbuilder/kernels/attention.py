"""Attention, forward or backward, a block of queries at a time. The block's scores never leave scratch memory.

             keys                                  forward       backward
         +-----------+.....      sources:          q k'          q k', dy v'
queries  |   block   | masked    along each row:   softmax       softmax again, and its gradient
         +-----------+.....      sinks by query:   p v           ds k
                                 sinks by key:                   p' dy, ds' q, added up over the blocks
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from netbuilder.kernels.builder import Builder, Kernel, Variable, unravel
from netbuilder.kernels.gemm import pack, tile_vectors
from netbuilder.kernels.patches import call_with, clear
from netbuilder.kernels.prefetching import Wishes
from netbuilder.kernels.stealing import claimed_units
from netbuilder.kernels.values import I32, I64, Pointer, Value

_STEPS_PER_WISH = 8

Matrix = tuple[Pointer, Value | int]  # Its start, and the distance of its rows.


@dataclass(frozen=True)
class Attend(Kernel):
    """A unit of work is one of the `parts` of one head: every parts-th block of its queries.

    An array NAME has the strides NAME.0, NAME.1, ... along the `outer` axes, and NAME.row. The arguments that end in
    "block", "packed" and "sums" are offsets in the scratch memory. If it `skips`, the arrays "first" and "last" bound
    the keys that count for each query; where `last` is negative, all do.
    """

    dtype: np.dtype
    outer: int
    sources: int
    by_query: int
    by_key: int
    skips: bool

    def write(self, k: Builder) -> None:
        sizes = [k.integer(f"size.{axis}") for axis in range(self.outer)]
        queries, keys, block_rows, parts = k.integers("queries keys block_rows parts")
        with claimed_units(k) as unit:
            *index, part = unravel(unit, [*sizes, parts])
            head = _Head(k, self.dtype, index)
            with k.when(k.integer("looks_ahead").ne(0)):
                self._wish_for(k, _Head(k, self.dtype, unravel(unit + 1, sizes)), head.wishes)
            for i in range(self.sources):
                head.pack(f"source{i}", k.integer(f"source{i}.depth"), keys, k.integer("pitch"))
            for i in range(self.by_query):
                head.pack(f"by_query{i}", keys, *k.integers(f"by_query{i}.columns by_query{i}.width"))
            for i in range(self.by_key):
                clear(k, head.space(f"by_key{i}.sums"), keys * k.integer(f"by_key{i}.width"))
            with k.loop(part * block_rows, queries, parts * block_rows) as row:
                self._block(k, head, row, block_rows.min(queries - row))
            for i in range(self.by_key):
                head.hand_over(f"by_key{i}", part * k.integer(f"by_key{i}.part"), keys)

    def _wish_for(self, k: Builder, following: _Head, wishes: Wishes) -> None:
        """A head's rows lie too far apart for the hardware to prefetch them, so the tiles of the one before it do."""
        for name in (f"wish{i}" for i in range(2 * (self.sources + self.by_query + self.by_key))):
            rows, stride, columns = k.integers(f"{name}.rows {name}.row {name}.columns")
            size = self.dtype.itemsize
            wishes.add_rows(following.array(name).address, rows, stride * size, columns * size)

    def _block(self, k: Builder, head: _Head, row: Value, rows: Value) -> None:
        first, end = head.live_keys(row, rows) if self.skips else (k.constant(0), k.integer("keys"))
        pitch = k.integer("pitch")
        for name in (f"source{i}" for i in range(self.sources)):
            a_row, a_depth, depth = k.integers(f"{name}.a.row {name}.a.depth {name}.depth")
            b, c = (head.space(f"{name}.{part}") + first for part in ("packed", "block"))
            head.multiply(
                (head.array(f"{name}.a") + row * a_row, a_row),
                a_depth,
                (b, pitch),
                (c, pitch),
                (rows, end - first, depth),
                0,
            )
        call_with(k, "rows", row, row + rows, [k.scratch, first, end, *head.index])
        for name in (f"by_query{i}" for i in range(self.by_query)):
            width, step = k.integers(f"{name}.width {name}.slice")
            with k.loop(first, end, step) as start:
                a, b = head.space(f"{name}.block") + start, head.space(f"{name}.packed") + start * width
                shape = rows, width, step.min(end - start)
                head.multiply((a, pitch), 1, (b, width), (head.space(f"{name}.sums"), width), shape, start - first)
            head.hand_over(name, row * k.integer(f"{name}.out.row"), rows)
        for name in (f"by_key{i}" for i in range(self.by_key)):
            columns, width = k.integers(f"{name}.columns {name}.width")
            head.pack(name, rows, columns, width, row * k.integer(f"{name}.b.row"))
            a, c = head.space(f"{name}.block") + first, head.space(f"{name}.sums") + first * width
            head.multiply(
                (a, 1), pitch, (head.space(f"{name}.packed"), width), (c, width), (end - first, width, rows), 1
            )


class _Head:
    """Where one head lies in the arrays, and the copies between them and the scratch memory."""

    def __init__(self, k: Builder, dtype: np.dtype, index: Sequence[Value]) -> None:
        self.k, self.dtype, self.index = k, dtype, index
        self.wishes = Wishes(k, self.space("wishes").of(I64))

    def array(self, name: str, dtype: np.dtype | None = None) -> Pointer:
        k = self.k
        offset = sum((i * k.integer(f"{name}.{axis}") for axis, i in enumerate(self.index)), k.constant(0))
        return k.pointer(name, dtype or self.dtype) + offset

    def space(self, name: str) -> Pointer:
        return self.k.scratch.of(self.dtype) + self.k.integer(name)

    def pack(self, name: str, rows: Value, columns: Value, width: Value, offset: Value | int = 0) -> None:
        """Bring the right side of a product into rows of whole vectors."""
        source = self.array(f"{name}.b") + offset, self.k.integer(f"{name}.stride")
        pack(self.k, f"{name}.pack", source, (self.space(f"{name}.packed"), width), rows, columns)

    def hand_over(self, name: str, offset: Value, rows: Value) -> None:
        k, lanes = self.k, self.k.target.lanes(self.dtype.itemsize)
        sums, target = self.space(f"{name}.sums"), self.array(f"{name}.out") + offset
        columns, width, stride = k.integers(f"{name}.columns {name}.width {name}.out.row")
        with k.loop(0, rows) as row:
            for column, mask in k.vectors(columns, lanes):
                (target + row * stride + column).store((sums + row * width + column).load(lanes), mask)

    def live_keys(self, row: Value, rows: Value) -> tuple[Value, Value]:
        k, keys = self.k, self.k.integer("keys")
        first, end = Variable(keys), Variable(k.constant(0))
        with k.loop(row, row + rows) as i:
            low, high = ((self.array(n, I32) + i * k.integer(f"{n}.row")).load().to(I64) for n in ("first", "last"))
            first.set(first.get().min((high < 0).select(0, low)))
            end.set(end.get().max((high < 0).select(keys, high + 1)))
        return first.get() & -k.target.lanes(), end.get()

    def multiply(
        self, a: Matrix, a_depth: Value | int, b: Matrix, c: Matrix, shape: Sequence[Value], resume: Value | int
    ) -> None:
        """c = a @ b for (rows, columns, depth), in panels of even widths. Unless `resume` is 0, it adds to c."""
        k, (rows, columns, depth) = self.k, shape
        lanes, widest = k.target.lanes(self.dtype.itemsize), tile_vectors(k.target)
        vectors = (columns + (lanes - 1)) / lanes
        done = Variable(k.constant(0))
        with k.repeat(lambda: done.get() < vectors):
            left, column = vectors - done.get(), done.get() * lanes
            width = (left >= 2 * widest).select(widest, (left > widest).select((left + 1) >> 1, left))
            fields = [*a, a_depth, b[0] + column, b[1], 0, c[0] + column, c[1], depth, width, resume]
            fields += self.wishes.take_paced((rows + 7) >> 3, depth, _STEPS_PER_WISH)
            call_with(k, "multiply", k.constant(0), rows, [k.constant(x) if isinstance(x, int) else x for x in fields])
            done.set(done.get() + width)
