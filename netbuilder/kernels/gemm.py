"""The matrix product: register tiles of broadcast rows of A times vectors of B, inside cache blocks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from netbuilder.kernels.builder import Builder, Kernel, Variable, transposed, unravel
from netbuilder.kernels.lookahead import LINE_BYTES
from netbuilder.kernels.loops import finish
from netbuilder.kernels.prefetching import Prefetcher, Wishes
from netbuilder.kernels.stealing import claimed_units
from netbuilder.kernels.target import Target
from netbuilder.kernels.values import I64, Pointer, Value

_ROWS_AHEAD = 8  # How far packing prefetches: the hardware does not follow a stride across pages.
_TALLEST_TILE = 8  # More rows run out of pointers.


def tile_vectors(target: Target) -> int:
    """The width of the widest tile."""
    return target.registers // 8


def tile_rows(target: Target, vectors: int) -> int:
    """As many rows as leave registers for one row of B and one element of A."""
    return min(_TALLEST_TILE, (target.registers - vectors - 1) // vectors)


class Tile:
    """Sums that stay in registers while products are added to them."""

    def __init__(self, k: Builder, rows: int, vectors: int, dtype: np.dtype) -> None:
        self.lanes = k.target.lanes(dtype.itemsize)
        self.sums = [[Variable(k.constant(0, dtype, self.lanes)) for _ in range(vectors)] for _ in range(rows)]

    def add(self, elements: Sequence[Pointer], b: Pointer, copy: Pointer | None = None) -> None:
        """Add the outer product of one element for each row and the vectors at `b`, which also go to `copy`."""
        vectors = [(b + j * self.lanes).load(self.lanes) for j in range(len(self.sums[0]))]
        if copy is not None:
            for j, vector in enumerate(vectors):
                (copy + j * self.lanes).store(vector)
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
    """Rows [begin, end) of A times one panel of B, `vectors` wide, into a block of sums. Called by `Gemm`.

    Unless `copy` is 0, the first tile packs the panel there as it reads it, behind its arithmetic, for the other tiles.
    """

    dtype: np.dtype

    def write(self, k: Builder) -> None:
        a, a_row, a_depth, b, b_depth, copy, c, c_row, depth, vectors, resume, *wishes = k.fields(14)
        prefetcher, lanes = Prefetcher(k, *wishes), k.target.lanes(self.dtype.itemsize)
        source, packed, copies = k.at(b, self.dtype), k.at(copy, self.dtype), copy.ne(0)

        @contextlib.contextmanager
        def summing(first: Value, height: int, width: int) -> Iterator[tuple[Tile, list[Pointer]]]:
            tile, sums = Tile(k, height, width, self.dtype), k.at(c, self.dtype) + first * c_row
            with k.when(resume.ne(0)):
                for total, place in tile.places(sums, c_row):
                    total.set(place.load(lanes))
            yield tile, [(k.at(a, self.dtype) + (first + i) * a_row).pinned() for i in range(height)]
            for total, place in tile.places(sums, c_row):
                place.store(total.get())

        for width in range(1, tile_vectors(k.target) + 1):
            with k.when(vectors.eq(width)):
                most, columns = tile_rows(k.target, width), width * lanes
                with k.when(copies), summing(k.begin, most, width) as (tile, rows), k.loop(0, depth) as d:
                    for column in range(0, columns, LINE_BYTES // self.dtype.itemsize):
                        (source + (d + _ROWS_AHEAD) * b_depth + column).prefetch()
                    tile.add([start + d * a_depth for start in rows], source + d * b_depth, packed + d * columns)
                row = Variable(k.begin + copies.select(most, 0))
                panel, stride = k.at(copies.select(copy, b), self.dtype), copies.select(columns, b_depth)
                for height in (most, *(h for h in (4, 2, 1) if h < most)):
                    with (
                        self._while_rows_fit(k, row, height) as first,
                        summing(first, height, width) as (tile, rows),
                        prefetcher.loop(depth) as d,
                    ):
                        tile.add([start + d * a_depth for start in rows], panel + d * stride)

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


class _Block:
    """Where one unit of a `Gemm` lies."""

    def __init__(self, k: Builder, dtype: np.dtype, unit: Value) -> None:
        self._k, self._dtype = k, dtype
        self.of_b, i = unravel(unit, [k.end, k.integer("row_blocks")])
        self.batch, band, j = unravel(self.of_b, [k.end, *k.integers("bands column_blocks")])
        m, n, rows, columns, band_rows = k.integers("m n block_rows block_columns band_rows")
        self.row, self.column = band * band_rows + i * rows, j * columns
        self.rows = rows.min(band_rows - i * rows).min(m - self.row).max(0)
        self.columns = columns.min(n - self.column)

    def a(self, start: Value) -> Pointer:
        return self._matrix("a") + self.row * self._k.integer("a_row") + start * self._k.integer("a_depth")

    def b(self, start: Value) -> Pointer:
        return self._matrix("b") + self.column * self._k.integer("b_column") + start * self._k.integer("b_depth")

    def _matrix(self, name: str) -> Pointer:
        """The stack has two strided axes, as attention's samples and heads do."""
        k = self._k
        outer, inner = unravel(self.batch, [k.end, k.integer("inner_batch")])
        return k.pointer(name, self._dtype) + outer * k.integer(f"{name}_outer") + inner * k.integer(f"{name}_inner")


@dataclass(frozen=True)
class Gemm(Kernel):
    """epilogue(A @ B) for a stack of matrices. A may have any strides; one of B's two strides is 1.

    A unit of work is a block of `block_rows` by `block_columns`, rows fastest, so that a thread that `keeps_b` packs
    each block of B once. Slowest come the `bands` of `band_rows`, of which the last may end in empty blocks.
    Scratch memory holds the sums, and more at the offsets `packed_b`, `packed_a` and `wishes`.
    A block that `is_flat` holds whole rows with no gaps, and goes to the epilogue as one long row. One that
    `steals` takes its units from `claimed_units`.
    """

    dtype: np.dtype
    steals: bool

    def write(self, k: Builder) -> None:
        wishes = Wishes(k, (k.scratch.of(self.dtype) + k.integer("wishes")).of(I64))
        packed = Variable(k.constant(-1))
        with claimed_units(k) if self.steals else k.loop(k.begin, k.end) as unit:
            block = _Block(k, self.dtype, unit)
            with k.when(block.rows > 0):
                self._block(k, unit, block, block.of_b.ne(packed.get()) | k.integer("keeps_b").eq(0), wishes)
                packed.set(block.of_b)

    def _block(self, k: Builder, unit: Value, block: _Block, is_new_b: Value, wishes: Wishes) -> None:
        depth, block_depth = k.integers("depth block_depth")
        with k.loop(0, depth, block_depth) as start:
            is_last = start + block_depth >= depth
            following, next_start = is_last.select(unit + 1, unit), is_last.select(0, start + block_depth)
            with k.when(k.integer("wishes_a").ne(0) & (following < (k.integer("units") if self.steals else k.end))):
                after, span = _Block(k, self.dtype, following), block_depth.min(depth - next_start)
                wishes.add_matrix(after.a(next_start), (after.rows, span), k.integers("a_row a_depth"))
            with k.when(is_last & k.integer("wishes_streams").ne(0)):
                wishes.add_streams(block.batch, (block.row, block.rows), (block.column, block.columns))
            with k.when(is_new_b & k.integer("wishes_b").ne(0)):
                after = _Block(k, self.dtype, is_last.select((block.of_b + 1) * k.integer("row_blocks"), unit))
                self._wish_for_panels(k, block, start, after, next_start, wishes)
            self._slice(k, block, start, block_depth.min(depth - start), is_new_b, wishes)
        is_flat, sums = k.integer("is_flat").ne(0), k.scratch.of(self.dtype)
        rows, columns = is_flat.select(1, block.rows), is_flat.select(block.rows * block.columns, block.columns)
        finish(k, sums, k.integer("sums_row"), block.batch, (block.row, rows), (block.column, columns))

    def _wish_for_panels(
        self, k: Builder, block: _Block, start: Value, after: _Block, next_start: Value, wishes: Wishes
    ) -> None:
        """Of a packed B, each panel fetches the one that is multiplied after it. The last panel comes first."""
        panel, depth, block_depth = k.integers("panel depth block_depth")
        size, last = self.dtype.itemsize, (after.columns - 1) / panel * panel
        nbytes = block_depth.min(depth - next_start) * panel * size
        wishes.add_rows((after.b(next_start) + last * depth).address, k.constant(1), nbytes, nbytes)
        nbytes = block_depth.min(depth - start) * panel * size
        wishes.add_rows(block.b(start).address, (block.columns - 1) / panel, depth * panel * size, nbytes)

    def _slice(self, k: Builder, block: _Block, start: Value, span: Value, is_new_b: Value, wishes: Wishes) -> None:
        lanes = k.target.lanes(self.dtype.itemsize)
        panel, sums, a, b = k.integer("panel"), k.scratch.of(self.dtype), block.a(start), block.b(start)
        packs_a, packed_a = k.integer("packed_a").ne(0), sums + k.integer("packed_a")
        a_row, a_depth, packed_row = k.integers("a_row a_depth packed_a_row")
        with k.when(packs_a):
            pack(k, "transpose", (a, a_depth), (packed_a, packed_row), block.rows, span)
        a_fields = [
            packs_a.select(*pair) for pair in ((packed_a.address, a.address), (packed_row, a_row), (1, a_depth))
        ]
        panels, copied = (block.columns + panel - 1) / panel, Variable(k.constant(0))
        with k.when(is_new_b & k.integer("packs_by_rows").ne(0)):
            copied.set(block.columns / panel * panel)
            pack(k, "copy", (b, k.integer("b_depth")), (sums + k.integer("packed_b"), panel), span, copied.get())
        with k.loop(0, panels) as done:
            # Last panel first: in a flat block its spare lanes spill onto the start of the next row.
            column = (panels - 1 - done) * panel
            count = (block.columns - column).min(panel)
            width = _up(count, lanes)
            source = b + column * k.integer("b_column")
            packed = sums + k.integer("packed_b") + column * span * k.integer("keeps_b")
            is_raw = k.integer("b_is_packed").eq(0)
            is_across = is_raw & k.integer("b_column").ne(1)
            is_ragged = count.ne(width)  # Tiles read whole vectors.
            packs = is_across | (is_raw & (k.integer("always_pack").ne(0) | is_ragged))
            with k.when(is_new_b & is_across):
                pack(k, "transpose", (source, k.integer("b_column")), (packed, width), span, count)
            copies = is_new_b & packs & ~is_across & (column >= copied.get())
            tile_copies = copies & ~is_ragged & (block.rows >= _TALLEST_TILE)
            with k.when(copies & ~tile_copies):
                pack(k, "copy", (source, k.integer("b_depth")), (packed, width), span, count)
            is_ready = packs & ~tile_copies
            b_fields = [is_ready.select(packed.address, source.address), is_ready.select(width, k.integer("b_depth"))]
            b_fields.append(tile_copies.select(packed.address, 0))
            fields = [*a_fields, *b_fields, (sums + column).address, k.integer("sums_row"), span, width / lanes, start]
            tiles = (block.rows - 1) / tile_rows(k.target, tile_vectors(k.target)) + (~tile_copies).to(I64)
            fields += wishes.take(panels - done, tiles, span)
            k.call_kernel("multiply", k.constant(0), block.rows, k.record(fields))


def pack(
    k: Builder, how: str, source: tuple[Pointer, Value], target: tuple[Pointer, Value], rows: Value, columns: Value
) -> None:
    """Call a `Pack`. `source` and `target` are (start, stride); `rows` and `columns` are the target's."""
    k.call_kernel(
        how, k.constant(0), rows, k.record([source[0].address, source[1], target[0].address, target[1], columns])
    )


@dataclass(frozen=True)
class Pack(Kernel):
    """Copies or transposes a block so that tiles can stream it. The target's rows are filled up to whole vectors.

    A copy of more columns than the target's rows hold fills one such panel after another.
    """

    dtype: np.dtype
    transposes: bool

    def write(self, k: Builder) -> None:
        lanes = k.target.lanes(self.dtype.itemsize)
        start, stride, target_start, width, columns = k.fields(5)
        source, target, rows = k.at(start, self.dtype), k.at(target_start, self.dtype), k.end
        if not self.transposes:
            with k.loop(0, rows) as row, k.loop(0, columns, width) as first:
                for column, mask in k.vectors(width.min(columns - first), lanes):
                    place = source + row * stride + first + column
                    (place + _ROWS_AHEAD * stride).prefetch()
                    (target + first * rows + row * width + column).store(place.load(lanes, mask))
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
