"""The matrix product: register tiles of broadcast rows of A times vectors of B, inside cache blocks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from netbuilder.kernels.builder import Builder, Kernel, Variable, transposed, unravel
from netbuilder.kernels.loops import finish
from netbuilder.kernels.target import Target
from netbuilder.kernels.values import Pointer, Value

_ROWS_AHEAD = 8  # How far packing prefetches: the hardware does not follow a stride across pages.


def tile_vectors(target: Target) -> int:
    """The width of the widest tile."""
    return target.registers // 8


def tile_rows(target: Target, vectors: int) -> int:
    """As many rows as leave registers for one row of B and one element of A; more than 8 run out of pointers."""
    return min(8, (target.registers - vectors - 1) // vectors)


class Tile:
    """Sums that stay in registers while products are added to them."""

    def __init__(self, k: Builder, rows: int, vectors: int, dtype: np.dtype) -> None:
        self.lanes = k.target.lanes(dtype.itemsize)
        self.sums = [[Variable(k.constant(0, dtype, self.lanes)) for _ in range(vectors)] for _ in range(rows)]

    def add(self, elements: Sequence[Pointer], b: Pointer) -> None:
        """Add the outer product of one element for each row and the vectors at `b`."""
        vectors = [(b + j * self.lanes).load(self.lanes) for j in range(len(self.sums[0]))]
        for element, row in zip(elements, self.sums, strict=True):
            factor = element.load().splat(self.lanes)
            for vector, total in zip(vectors, row, strict=True):
                total.set(factor.fma(vector, total.get()))

    def places(self, c: Pointer, stride: Value) -> Iterator[tuple[Variable[Value], Pointer]]:
        for i, row in enumerate(self.sums):
            start = c + stride * i
            yield from ((total, start + j * self.lanes) for j, total in enumerate(row))


@dataclass(frozen=True)
class Multiply(Kernel):
    """Rows [begin, end) of A times one panel of B, `vectors` wide, into a block of sums. Called by `Gemm`."""

    dtype: np.dtype

    def write(self, k: Builder) -> None:
        a, a_row, a_depth, b, b_depth, c, c_row, depth, vectors, resume = k.fields(10)
        for width in range(1, tile_vectors(k.target) + 1):
            with k.when(vectors.eq(width)):
                row = Variable(k.begin)
                most = tile_rows(k.target, width)
                for height in (most, *(h for h in (4, 2, 1) if h < most)):
                    with self._while_rows_fit(k, row, height) as first:
                        tile = Tile(k, height, width, self.dtype)
                        sums = k.at(c, self.dtype) + first * c_row
                        with k.when(resume.ne(0)):
                            for total, place in tile.places(sums, c_row):
                                total.set(place.load(tile.lanes))
                        rows = [(k.at(a, self.dtype) + (first + i) * a_row).pinned() for i in range(height)]
                        with k.loop(0, depth) as d:
                            tile.add([start + d * a_depth for start in rows], k.at(b, self.dtype) + d * b_depth)
                        for total, place in tile.places(sums, c_row):
                            place.store(total.get())

    @staticmethod
    @contextlib.contextmanager
    def _while_rows_fit(k: Builder, row: Variable[Value], height: int) -> Iterator[Value]:
        def fits() -> Value:
            left = k.end - row.get()
            # Eight rows go faster as 4 + 4 than as 6 + 2, whose last tile cannot hide the latency.
            return (left >= height) & left.ne(8) if height == 6 else left >= height

        with k.repeat(fits):
            yield row.get()
            row.set(row.get() + height)


@dataclass(frozen=True)
class Gemm(Kernel):
    """epilogue(A @ B) for a stack of matrices. A may have any strides; one of B's two strides is 1.

    A unit of work is a block of `block_rows` by `block_columns`, rows fastest, so that a thread packs each block of B
    once. Scratch memory holds the block's sums, then packed B from `packed_b`, then packed A from `packed_a`.
    A block that `is_flat` holds whole rows with no gaps, and goes to the epilogue as one long row.
    """

    dtype: np.dtype

    def write(self, k: Builder) -> None:
        m, n, depth, block_rows, block_columns, block_depth = k.integers(
            "m n depth block_rows block_columns block_depth"
        )
        sums = k.scratch.of(self.dtype)
        with k.loop(k.begin, k.end) as unit:
            batch, j, i = unravel(unit, [k.end, *k.integers("column_blocks row_blocks")])
            row, column = i * block_rows, j * block_columns
            rows, columns = block_rows.min(m - row), block_columns.min(n - column)
            a = self._matrix(k, "a", batch) + row * k.integer("a_row")
            b = self._matrix(k, "b", batch) + column * k.integer("b_column")
            is_new_b = unit.eq(k.begin) | i.eq(0) | (block_depth < depth)
            with k.loop(0, depth, block_depth) as start:
                span = block_depth.min(depth - start)
                a_block, b_block = a + start * k.integer("a_depth"), b + start * k.integer("b_depth")
                self._block(k, a_block, b_block, rows, columns, span, is_new_b, resume=start)
            is_flat = k.integer("is_flat").ne(0)
            columns, rows = is_flat.select(rows * columns, columns), is_flat.select(1, rows)
            finish(k, sums, k.integer("sums_row"), batch, (row, rows), (column, columns))

    def _matrix(self, k: Builder, name: str, batch: Value) -> Pointer:
        """The stack has two strided axes, as attention's samples and heads do."""
        outer, inner = unravel(batch, [k.end, k.integer("inner_batch")])
        return k.pointer(name, self.dtype) + outer * k.integer(f"{name}_outer") + inner * k.integer(f"{name}_inner")

    def _block(
        self, k: Builder, a: Pointer, b: Pointer, rows: Value, columns: Value, span: Value, is_new: Value, resume: Value
    ) -> None:
        lanes = k.target.lanes(self.dtype.itemsize)
        panel = k.integer("panel")
        sums = k.scratch.of(self.dtype)
        packs_a, packed_a = k.integer("packed_a").ne(0), sums + k.integer("packed_a")
        a_row, a_depth, packed_row = k.integers("a_row a_depth packed_a_row")
        with k.when(packs_a):
            _pack(k, "transpose", (a, a_depth), (packed_a, packed_row), rows, span)
        a_fields = [
            packs_a.select(*pair) for pair in ((packed_a.address, a.address), (packed_row, a_row), (1, a_depth))
        ]
        with k.loop(0, columns, panel) as done:
            # Last panel first: in a flat block its spare lanes spill onto the start of the next row.
            column = (columns - 1) / panel * panel - done
            count = (columns - column).min(panel)
            width = _up(count, lanes)
            source, packed = b + column * k.integer("b_column"), sums + k.integer("packed_b") + column * span
            is_raw = k.integer("b_is_packed").eq(0)
            is_across = is_raw & k.integer("b_column").ne(1)
            packs = is_across | (
                is_raw & (k.integer("always_pack").ne(0) | count.ne(width))
            )  # Tiles read whole vectors.
            with k.when(is_new & is_across):
                _pack(k, "transpose", (source, k.integer("b_column")), (packed, width), span, count)
            with k.when(is_new & packs & ~is_across):
                _pack(k, "copy", (source, k.integer("b_depth")), (packed, width), span, count)
            b_fields = [packs.select(packed.address, source.address), packs.select(width, k.integer("b_depth"))]
            fields = [*a_fields, *b_fields, (sums + column).address, k.integer("sums_row"), span, width / lanes, resume]
            k.call_kernel("multiply", k.constant(0), rows, k.record(fields))


def _pack(
    k: Builder, how: str, source: tuple[Pointer, Value], target: tuple[Pointer, Value], rows: Value, columns: Value
) -> None:
    """Call a `Pack`. `source` and `target` are (start, stride); `rows` and `columns` are the target's."""
    k.call_kernel(
        how, k.constant(0), rows, k.record([source[0].address, source[1], target[0].address, target[1], columns])
    )


@dataclass(frozen=True)
class Pack(Kernel):
    """Copies or transposes a block so that tiles can stream it. The target's rows are filled up to whole vectors."""

    dtype: np.dtype
    transposes: bool

    def write(self, k: Builder) -> None:
        lanes = k.target.lanes(self.dtype.itemsize)
        start, stride, target_start, width, columns = k.fields(5)
        source, target, rows = k.at(start, self.dtype), k.at(target_start, self.dtype), k.end
        if not self.transposes:
            with k.loop(0, rows) as row:
                for column, mask in k.vectors(columns, lanes):
                    (source + (row + _ROWS_AHEAD) * stride + column).prefetch()
                    (target + row * width + column).store((source + row * stride + column).load(lanes, mask))
            return
        with k.loop(0, columns, lanes) as column:
            for row, mask in k.vectors(rows, lanes):
                place, square = source + column * stride + row, []
                for lane in range(lanes):
                    square.append(place.load(lanes, mask))
                    place += (column + (lane + 1) < columns).select(stride, 0)
                for lane, vector in enumerate(transposed(square)):
                    with contextlib.nullcontext() if mask is None else k.when(row + lane < rows):
                        (target + (row + lane) * width + column).store(vector)


def _up(count: Value, multiple: int) -> Value:
    return (count + (multiple - 1)) & -multiple
