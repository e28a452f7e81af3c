"""Attention, forward or backward, a block of queries at a time. The block's scores never leave scratch memory.

             keys                                  forward       backward
         +-----------+.....      sources:          q k'          q k', dy v'
queries  |   block   | masked    along each row:   softmax       softmax again, and its gradient
         +-----------+.....      sinks by query:   p v           ds k
                                 sinks by key:                   p' dy, ds' q, added up over the blocks

Many keys go in tiles, if the work along a row allows it: see `compiler/long_rows.py`.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from netbuilder.kernels.builder import Builder, Kernel, Variable, unravel
from netbuilder.kernels.functions import apply
from netbuilder.kernels.gemm import pack, tile_vectors
from netbuilder.kernels.patches import call_with, clear
from netbuilder.kernels.prefetching import Wishes
from netbuilder.kernels.stealing import claimed_units
from netbuilder.kernels.values import I32, I64, Pointer, Value

_STEPS_PER_WISH = 8

Matrix = tuple[Pointer, Value | int]  # Its start, and the distance of its rows.


class Running(enum.IntEnum):
    """What a running softmax has for each query. A tile of keys reads the first `CARRIED`, and writes them all."""

    TOP = 0
    SHIFT = 1  # By which the scores are lowered. It is never minus infinity.
    TOTAL = 2
    FADE = 3  # The factor for the sums of earlier tiles.
    SCALE = 4


CARRIED = 3


@dataclass(frozen=True)
class Attend(Kernel):
    """A unit of work is one of the `parts` of one head: every parts-th block of queries, by `tile`s of keys.

    An array NAME has the strides NAME.0, NAME.1, ... along the `outer` axes, and NAME.row. The arguments that end in
    "block", "packed" and "sums" are offsets in the scratch memory. If it `skips`, the arrays "first" and "last" bound
    the keys that count for each query; where `last` is negative, all do. With a `scaling`, the array "running" holds
    `Running`, and the finished sums by query are multiplied or divided by its scale.
    """

    dtype: np.dtype
    outer: int
    sources: int
    by_query: int
    by_key: int
    skips: bool
    scaling: str | None = None

    def write(self, k: Builder) -> None:
        sizes = [k.integer(f"size.{axis}") for axis in range(self.outer)]
        queries, keys, tile, block_rows, parts = k.integers("queries keys tile block_rows parts")
        with claimed_units(k) as unit, k.loop(0, keys, tile) as origin:
            *index, part = unravel(unit, [*sizes, parts])
            head, count = _Head(k, self.dtype, index), tile.min(keys - origin)
            with k.when(k.integer("looks_ahead").ne(0)):
                self._wish_for(k, _Head(k, self.dtype, unravel(unit + 1, sizes)), head.wishes)
            for name in (f"source{i}" for i in range(self.sources)):
                offset = origin * k.integer(f"{name}.b.column")
                head.pack(name, k.integer(f"{name}.depth"), count, k.integer("pitch"), offset)
            for name in (f"by_query{i}" for i in range(self.by_query)):
                columns, width, row_step = k.integers(f"{name}.columns {name}.width {name}.b.row")
                head.pack(name, count, columns, width, origin * row_step)
            for i in range(self.by_key):
                clear(k, head.space(f"by_key{i}.sums"), count * k.integer(f"by_key{i}.width"))
            with k.loop(part * block_rows, queries, parts * block_rows) as row:
                rows = block_rows.min(queries - row)
                first, end = head.live_keys(row, rows) if self.skips else (k.constant(0), keys)
                span = _Span(
                    origin, (first - origin).max(0), (end - origin).min(count), first < origin, end <= origin + count
                )
                with k.when(span.first < span.end):
                    self._block(k, head, row, rows, span)
            for name in (f"by_key{i}" for i in range(self.by_key)):
                offset = part * k.integer(f"{name}.part") + origin * k.integer(f"{name}.out.row")
                head.hand_over(name, offset, count)

    def _wish_for(self, k: Builder, following: _Head, wishes: Wishes) -> None:
        """A head's rows lie too far apart for the hardware to prefetch them, so the tiles of the one before it do."""
        for name in (f"wish{i}" for i in range(2 * (self.sources + self.by_query + self.by_key))):
            rows, stride, columns = k.integers(f"{name}.rows {name}.row {name}.columns")
            size = self.dtype.itemsize
            wishes.add_rows(following.array(name).address, rows, stride * size, columns * size)

    def _block(self, k: Builder, head: _Head, row: Value, rows: Value, span: _Span) -> None:
        (origin, first, end), pitch = span[:3], k.integer("pitch")
        for name in (f"source{i}" for i in range(self.sources)):
            a_row, a_depth, depth = k.integers(f"{name}.a.row {name}.a.depth {name}.depth")
            b, c = (head.space(f"{name}.{part}") + first for part in ("packed", "block"))
            a = head.array(f"{name}.a") + row * a_row
            head.multiply((a, a_row), a_depth, (b, pitch), (c, pitch), (rows, end - first, depth), 0)
        if self.scaling:
            with k.when(~span.resumes), k.loop(row, row + rows) as i:
                for field, start in enumerate((-np.inf, np.finfo(self.dtype).min, 0)):
                    head.running(i, field).store(k.constant(start, self.dtype))
        call_with(k, "rows", row, row + rows, [k.scratch, origin, origin + first, origin + end, *head.index])
        for name in (f"by_query{i}" for i in range(self.by_query)):
            width, step = k.integers(f"{name}.width {name}.slice")
            with k.loop(first, end, step) as start:
                a, b = head.space(f"{name}.block") + start, head.space(f"{name}.packed") + start * width
                shape = rows, width, step.min(end - start)
                head.multiply((a, pitch), 1, (b, width), (head.space(f"{name}.sums"), width), shape, start - first)
            head.hand_over(
                name, row * k.integer(f"{name}.out.row"), rows, functools.partial(self._joined, head, row, span)
            )
        for name in (f"by_key{i}" for i in range(self.by_key)):
            columns, width = k.integers(f"{name}.columns {name}.width")
            head.pack(name, rows, columns, width, row * k.integer(f"{name}.b.row"))
            a, c = head.space(f"{name}.block") + first, head.space(f"{name}.sums") + first * width
            head.multiply(
                (a, 1), pitch, (head.space(f"{name}.packed"), width), (c, width), (end - first, width, rows), 1
            )

    def _joined(
        self, head: _Head, row: Value, span: _Span, i: Value, sums: Value, target: Pointer, mask: Value | None
    ) -> Value:
        """A tile's sums for query `row + i`, with those of the earlier tiles, which are at `target`."""
        total = Variable(sums)
        with head.k.when(span.resumes):
            earlier = target.load(sums.lanes, mask)
            total.set(sums + (earlier * head.running(row + i, Running.FADE).load() if self.scaling else earlier))
        if self.scaling:
            with head.k.when(span.is_last):
                total.set(apply(self.scaling, [total.get(), head.running(row + i, Running.SCALE).load()], self.dtype))
        return total.get()


class _Span(NamedTuple):
    """The keys that a block of queries sees in the tile at `origin`, and whether it sees any before and none after."""

    origin: Value
    first: Value
    end: Value
    resumes: Value
    is_last: Value


class _Head:
    """Where one head lies in the arrays, and the copies between them and the scratch memory."""

    def __init__(self, k: Builder, dtype: np.dtype, index: Sequence[Value]) -> None:
        self.k, self.dtype, self.index = k, dtype, index
        self.wishes = Wishes(k, self.space("wishes").of(I64))

    def array(self, name: str, dtype: np.dtype | None = None) -> Pointer:
        return self.k.pointer(name, dtype or self.dtype) + self.k.offset(name, self.index)

    def space(self, name: str) -> Pointer:
        return self.k.scratch.of(self.dtype) + self.k.integer(name)

    def pack(self, name: str, rows: Value, columns: Value, width: Value, offset: Value | int = 0) -> None:
        """Bring the right side of a product into rows of whole vectors."""
        source = self.array(f"{name}.b") + offset, self.k.integer(f"{name}.stride")
        pack(self.k, f"{name}.pack", source, (self.space(f"{name}.packed"), width), rows, columns)

    def hand_over(self, name: str, offset: Value, rows: Value, join: Callable[..., Value] | None = None) -> None:
        k, lanes = self.k, self.k.target.lanes(self.dtype.itemsize)
        sums, target = self.space(f"{name}.sums"), self.array(f"{name}.out") + offset
        columns, width, stride = k.integers(f"{name}.columns {name}.width {name}.out.row")
        with k.loop(0, rows) as row:
            for column, mask in k.vectors(columns, lanes):
                value, place = (sums + row * width + column).load(lanes), target + row * stride + column
                place.store(join(row, value, place, mask) if join else value, mask)

    def running(self, row: Value, field: int) -> Pointer:
        return self.array("running") + row * len(Running) + int(field)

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
