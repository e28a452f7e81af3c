"""Winograd's minimal filtering on tiles of 6 by 6 pixels: 4 by 4 outputs of a 3 by 3 filter, or 2 by 2 of a 5 by 5.

A tile's spectrum is its values at 6 by 6 points, where convolution is one product a point. Spectra of images lie as
[vector of channels, tile, point, lane], and those of filters as [point, vector of columns, row, lane].
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from netbuilder.kernels.builder import Builder, Kernel, Variable
from netbuilder.kernels.lookahead import advance
from netbuilder.kernels.patches import call_with
from netbuilder.kernels.values import I64, Pointer, Value

SIDE = 6
POINTS = SIDE * SIDE
SLOTS = POINTS + 1  # With one to spare, each point's products can replace the point before it.

# With infinity. They lose about a third as much to rounding as the usual 0, 1, -1, 2 and -2.
_FINITE_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)
_UNROLLED = 4

Matrix = tuple[tuple[float, ...], ...]  # A row for each point.


def _matrix(rows: Sequence[Sequence[float]]) -> Matrix:
    return tuple(tuple(map(float, row)) for row in rows)


def _others(point: float | None) -> np.ndarray:
    """The coefficients, lowest first, of the polynomial whose roots are the other finite points."""
    return np.poly([other for other in _FINITE_POINTS if other != point])[::-1]


@functools.cache
def input_matrix() -> Matrix:
    return _matrix([*([*_others(point), 0] for point in _FINITE_POINTS), list(_others(None))])


def output_matrix(size: int) -> Matrix:
    return _matrix([*([point**power for power in range(size)] for point in _FINITE_POINTS), [0] * (size - 1) + [1]])


def filter_matrix(size: int) -> Matrix:
    scales = [*(1 / float(np.polyval(_others(point)[::-1], point)) for point in _FINITE_POINTS), 1.0]
    return _matrix([[scale * power for power in row] for scale, row in zip(scales, output_matrix(size), strict=True)])


def _factored(terms: Sequence[tuple[float, Value]]) -> tuple[float, Value]:
    """A sum of multiples, as a factor that is still to be applied and a value."""
    (factor, total), *rest = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
    for weight, value in rest:
        total = value.fma(weight / factor, total)
    return factor, total


def _combination(terms: Sequence[tuple[float, Value]]) -> Value:
    factor, total = _factored(terms)
    return total if factor == 1 else total * factor


def _to_points(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    """matrix @ values. The rows of a point and of its negative share their even and their odd terms."""
    first, *middle, last = (list(zip(row, values, strict=True)) for row in matrix)
    results = [_combination(first)]
    for terms in middle[::2]:
        even, (factor, odd) = _combination(terms[::2]), _factored(terms[1::2])
        results += [odd.fma(factor, even), odd.fma(-factor, even)]
    return [*results, _combination(last)]


def _from_points(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    """matrix.T @ values."""
    pairs = {row: (values[row] + values[row + 1], values[row] - values[row + 1]) for row in (1, 3)}
    return [
        _combination(
            [*((column[row], pair[i % 2]) for row, pair in pairs.items()), *zip(column[::5], values[::5], strict=True)]
        )
        for i, column in enumerate(zip(*matrix, strict=True))
    ]


def transform(
    matrix: Matrix, is_inward: bool, load: Callable[[int, int], Value], store: Callable[[int, int, Value], None]
) -> None:
    """Apply the matrix along both axes of a square: from pixels to points if `is_inward`, else back."""
    along, size = (_to_points, len(matrix[0])) if is_inward else (_from_points, SIDE)
    rows = [along(matrix, [load(i, j) for j in range(size)]) for i in range(size)]
    for j, column in enumerate(zip(*rows, strict=True)):
        for i, value in enumerate(along(matrix, column)):
            store(i, j, value)


@dataclass(frozen=True)
class TransformTiles(Kernel):
    """Between the tiles [begin, end) of a patch and their spectra. On the way out it `adds`, or overwrites."""

    dtype: np.dtype
    matrix: Matrix
    is_inward: bool
    adds: bool = False

    def write(self, k: Builder) -> None:
        patch, spectra, queue = k.fields(3)
        lanes = k.target.lanes(self.dtype.itemsize)
        with k.loop(k.begin, k.end) as tile, k.loop(0, k.integer("vectors")) as vector:
            advance(k, k.at(queue, I64))
            corner = k.at(patch, self.dtype) + ((k.pointer("tiles", I64) + tile).load() + vector * lanes)
            offset = vector * k.integer("vector_pitch") + (tile - k.begin) * (SLOTS * lanes)
            self._tile(k, corner, k.at(spectra, self.dtype) + offset, lanes)

    def _tile(self, k: Builder, corner: Pointer, spectrum: Pointer, lanes: int) -> None:
        rows = [(corner + k.integer("row_pitch") * i).pinned() for i in range(len(self.matrix[0]))]

        def pixel(i: int, j: int) -> Pointer:
            return rows[i] + k.integer("pixel_pitch") * j

        def point(i: int, j: int) -> Pointer:
            return spectrum + (i * SIDE + j) * lanes

        def store(i: int, j: int, value: Value) -> None:
            place = target(i, j)
            place.store(place.load(lanes) + value if self.adds else value)

        source, target = (pixel, point) if self.is_inward else (point, pixel)
        transform(self.matrix, self.is_inward, lambda i, j: source(i, j).load(lanes), store)


def filter_point(k: Builder, spectra: Pointer, row: Value, column: Value) -> Callable[[int, int], Pointer]:
    lanes = k.target.lanes(spectra.dtype.itemsize)
    start = spectra + (column * k.integer("rows") + row * lanes)
    return lambda i, j: start + k.integer("point_pitch") * (i * SIDE + j)


@dataclass(frozen=True)
class TransformFilters(Kernel):
    """The spectra of filters of [size, size, row, column], with any strides. A unit of work is a row."""

    dtype: np.dtype
    size: int
    is_strided: bool

    def write(self, k: Builder) -> None:
        lanes, columns = k.target.lanes(self.dtype.itemsize), k.integer("columns")
        with k.loop(0, columns, lanes) as column, k.loop(k.begin, k.end) as row:
            self._vector(k, row, column, k.mask(columns - column, lanes))

    def _vector(self, k: Builder, row: Value, column: Value, mask: Value) -> None:
        tap_stride, row_stride, column_stride = k.integers("tap_stride row_stride column_stride")
        first = k.pointer("filters", self.dtype) + (row * row_stride + column * column_stride)
        point = filter_point(k, k.pointer("spectra", self.dtype), row, column)

        def load(i: int, j: int) -> Value:
            tap = first + tap_stride * (i * self.size + j)
            return tap.load(mask.lanes, mask, column_stride if self.is_strided else None)

        transform(filter_matrix(self.size), True, load, lambda i, j, value: point(i, j).store(value))


@dataclass(frozen=True)
class RestoreFilters(Kernel):
    """From the gradient of filters' spectra to that of the filters, as [size, size, `tap_rows`, width]."""

    dtype: np.dtype
    size: int
    adds: bool = False

    def write(self, k: Builder) -> None:
        lanes = k.target.lanes(self.dtype.itemsize)
        with k.loop(0, k.integer("width"), lanes) as column, k.loop(0, k.integer("channels")) as row:
            self._vector(k, row, column, lanes)

    def _vector(self, k: Builder, row: Value, column: Value, lanes: int) -> None:
        spectra, filters = (k.at(address, self.dtype) for address in k.fields(2))
        point, (rows, width) = filter_point(k, spectra, row, column), k.integers("tap_rows width")

        def store(i: int, j: int, value: Value) -> None:
            place = filters + ((rows * (i * self.size + j) + row) * width + column)
            place.store(place.load(lanes) + value if self.adds else value)

        transform(filter_matrix(self.size), False, lambda i, j: point(i, j).load(lanes), store)


def tile_height(registers: int, vectors: int) -> int:
    """A power of two, so that tiles divide both a vector of channels and a batch of spectra."""
    return 1 << ((registers - vectors - 1) // vectors).bit_length() - 1


@dataclass(frozen=True)
class MultiplySpectra(Kernel):
    """At each point, c = a @ b for `end` tiles a and filters b; or, `for_filters`, c = a.T @ b for two sets of tiles.

    The columns are in panels of the `widths`, in vectors: those of each width end at the argument end.WIDTH.
    One that `adds` keeps what c holds.
    """

    dtype: np.dtype
    widths: tuple[int, ...]
    for_filters: bool
    adds: bool

    def write(self, k: Builder) -> None:
        lanes = k.target.lanes(self.dtype.itemsize)
        a, b, c = (k.at(address, self.dtype) for address in k.fields(3))
        with k.loop(0, POINTS) as point:
            in_tiles, in_filters = point * lanes, point * k.integer("point_pitch")
            first = k.constant(0)
            for width in self.widths:
                with k.loop(first, k.integer(f"end.{width}"), width) as panel:
                    tiles = [in_tiles + (panel + j) * k.integer("vector_pitch") for j in range(width)]
                    filters = [in_filters + (panel + j) * k.integer("rows") * lanes for j in range(width)]
                    if self.for_filters:
                        self._correlate(k, a + in_tiles, [b + i for i in tiles], [c + i for i in filters], lanes)
                    else:
                        self._convolve(k, a + in_tiles, [b + i for i in filters], [c + i for i in tiles], lanes)
                first = k.integer(f"end.{width}")

    def _convolve(self, k: Builder, a: Pointer, b: list[Pointer], c: list[Pointer], lanes: int) -> None:
        height, pitch, channels = tile_height(k.target.registers, len(b)), SLOTS * lanes, k.integer("channels")
        with k.loop(0, k.end, height) as row:
            places = [[column + row * pitch + i * pitch for column in c] for i in range(height)]
            with self._summing(k, places, lanes) as sums, k.loop(0, channels, lanes) as first:
                start = a + (row * pitch + first / lanes * k.integer("vector_pitch"))
                columns = [vector + first * lanes for vector in b]
                _add_products(k, sums, (start, pitch, 1), (columns, lanes), (channels - first).min(lanes))

    def _correlate(self, k: Builder, a: Pointer, b: list[Pointer], c: list[Pointer], lanes: int) -> None:
        height, pitch = min(lanes, tile_height(k.target.registers, len(b))), SLOTS * lanes
        with k.loop(0, k.integer("channels"), height) as row:
            places = [[column + row * lanes + i * lanes for column in c] for i in range(height)]
            start = a + (row / lanes * k.integer("vector_pitch") + row % lanes)
            with self._summing(k, places, lanes) as sums:
                _add_products(k, sums, (start, 1, pitch), (b, pitch), k.end)

    @contextlib.contextmanager
    def _summing(self, k: Builder, places: list[list[Pointer]], lanes: int) -> Iterator[list[list[Variable[Value]]]]:
        zero = k.constant(0, self.dtype, lanes)
        sums = [[Variable(place.load(lanes) if self.adds else zero) for place in line] for line in places]
        yield sums
        for line, totals in zip(places, sums, strict=True):
            for place, total in zip(line, totals, strict=True):
                place.store(total.get())


def _add_products(
    k: Builder,
    sums: list[list[Variable[Value]]],
    a: tuple[Pointer, int, int],
    b: tuple[list[Pointer], int],
    depth: Value,
) -> None:
    """`a` is (start, step between rows, step in depth), and `b` is (the start of each vector, step in depth)."""
    (start, a_row, a_depth), (columns, b_depth) = a, b
    lanes = k.target.lanes(start.dtype.itemsize)
    advance(k, k.at(k.fields(4)[3], I64))
    cursors = [Variable(pointer) for pointer in (start, *columns)]
    for count, first, end in ((_UNROLLED, 0, depth & -_UNROLLED), (1, depth & -_UNROLLED, depth)):
        with k.loop(first, end, count):
            elements, *vectors = (cursor.get().pinned() for cursor in cursors)  # Plain offsets decode fastest.
            for d in range(count):
                loaded = [(vector + d * b_depth).load(lanes) for vector in vectors]
                for i, totals in enumerate(sums):
                    factor = (elements + (i * a_row + d * a_depth)).load().splat(lanes)
                    for vector, total in zip(loaded, totals, strict=True):
                        total.set(factor.fma(vector, total.get()))
            cursors[0].set(elements + count * a_depth)
            for cursor, pointer in zip(cursors[1:], vectors, strict=True):
                cursor.set(pointer + count * b_depth)


@dataclass(frozen=True)
class ThroughSpectra(Kernel):
    """Takes the place of `Products`, a few tiles at a time. The spectra lie at given offsets from the patch."""

    dtype: np.dtype
    for_filters: bool

    def write(self, k: Builder) -> None:
        a, b, c, queue = k.fields(4)
        tiles, batch = k.integers("tile_count tiles_at_once")
        spectra = k.at(a, self.dtype) + k.integer("spectra")
        other = k.at(a, self.dtype) + k.integer("other_spectra")
        with k.loop(0, tiles, batch) as first:
            end = (first + batch).min(tiles)
            call_with(k, "transform", first, end, [a, spectra, queue])
            if self.for_filters:
                call_with(k, "transform_other", first, end, [b, other, queue])
                call_with(k, "multiply", k.constant(0), end - first, [spectra, other, c, queue])
            else:
                call_with(k, "multiply", k.constant(0), end - first, [spectra, b, other, queue])
                call_with(k, "transform_other", first, end, [c, other, queue])
