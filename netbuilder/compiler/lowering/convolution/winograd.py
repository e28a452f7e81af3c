"""Convolution by Winograd's method, for filters of 3 by 3 and 5 by 5 at stride 1."""

from __future__ import annotations

import math

import numpy as np

from netbuilder.compiler.lowering.blocking import round_up
from netbuilder.compiler.lowering.convolution.images import Patch
from netbuilder.compiler.lowering.convolution.layer import Layer, Work
from netbuilder.compiler.lowering.convolution.pieces import (
    Block,
    Box,
    Pieces,
    ceil_div,
    offsets,
    panel_widths,
    pixels_of,
    table,
)
from netbuilder.compiler.strided import Strided
from netbuilder.graph.tensor import Tensor
from netbuilder.graph.windows import Window
from netbuilder.kernels import winograd as kernels
from netbuilder.kernels.values import F32
from netbuilder.kernels.winograd import POINTS, SIDE, SLOTS, Matrix
from netbuilder.runtime.tape import Call

_TILES = 16
_LEAST_TILES_IN_PIECE = 32
_MOST_FILTER_ELEMENTS = 256 * 256  # For one tap. Each thread keeps sums for 36 times as many.
_LEAST_PRODUCTS = 8_000_000  # Below this the time saved is not worth the extra rounding.
_TRANSFORM_COST = 400  # Of a vector of a tile, in multiply-adds.


def _outputs(layer: Layer) -> int:
    """Along one side of a tile."""
    return SIDE + 1 - layer.window.kernel[-1]


def applies(window: Window, filter_elements: int = 0) -> bool:
    """To a float32 layer without groups, whose filters have so many elements for each tap."""
    is_square = window.kernel[-2:] in ((3, 3), (5, 5)) and math.prod(window.kernel[:-2]) == 1
    return is_square and max(*window.strides, *window.dilations) == 1 and filter_elements <= _MOST_FILTER_ELEMENTS


def tile_count(layer: Layer) -> int:
    *planes, height, width = pixels_of(layer.y.shape)
    return math.prod(planes) * ceil_div(height, _outputs(layer)) * ceil_div(width, _outputs(layer))


def suits(layer: Layer) -> bool:
    """Whether the method applies, and saves enough multiplications to pay for its transforms."""
    is_plain = layer.groups == 1 and layer.dtype == F32
    is_large = layer.y.size * layer.features >= _LEAST_PRODUCTS
    if not (is_plain and is_large and applies(layer.window, layer.channels * layer.filters)):
        return False
    tiles = tile_count(layer)
    inputs, outputs = (ceil_div(count, layer.lanes) for count in (layer.channels, layer.filters))
    products = (tiles + 2 * _TILES) * POINTS * layer.channels * outputs  # The filters' transform counts as tiles.
    direct = layer.y.size // layer.filters * layer.features * outputs
    return products + tiles * (inputs + outputs) * _TRANSFORM_COST < direct


def _tiles_at_once(layer: Layer) -> int:
    """Few enough to stay in the cache, but enough to repay reading the filters' spectra."""
    return _TILES * min(4, ceil_div(min(layer.channels, layer.filters), 48))


def pieces_of(layer: Layer, x: Tensor, tiles: int, least: int) -> Pieces:
    side = _outputs(layer)
    *planes, height, width = pixels_of(x.shape)
    box, chunks, bands = Pieces.of(
        (*planes, ceil_div(height, side), ceil_div(width, side)), max(tiles, _LEAST_TILES_IN_PIECE), least
    )
    extents, steps = (tuple(np.multiply(values, (1, 1, side, side)).tolist()) for values in box[:2])
    return Pieces(Box(extents, steps), chunks, bands)


class Spectra:
    """Writes the calls that take the tiles which cover `outputs` through their spectra, `at_once` at a time."""

    def __init__(self, layer: Layer, outputs: Box, at_once: int) -> None:
        self.layer, self.side = layer, _outputs(layer)
        self.grid = (*outputs.extents[:2], *(extent // self.side for extent in outputs.extents[2:]))
        self.count = math.prod(self.grid)
        self.at_once = min(at_once, round_up(self.count, 16))
        self.vector_pitch = round_up(self.at_once, 16) * SLOTS * layer.lanes
        self.prefetches = 0

    def size(self, patch: Patch) -> int:
        return patch.pitch // self.layer.lanes * self.vector_pitch

    def transform(self, patch: Patch, matrix: Matrix, is_inward: bool, first: int | None = None) -> Call:
        """Tiles that overlap are added to the patch, from the offset `first`."""
        layer, (*planes, row, pixel) = self.layer, patch.pitches
        corners = offsets(self.grid, (*planes, row * self.side, pixel * self.side)) + (first or 0)
        arguments = {"tiles": table(layer.program, corners), "row_pitch": row, "pixel_pitch": pixel}
        vectors = patch.pitch // layer.lanes
        self.prefetches += self.count * vectors
        kernel = kernels.TransformTiles(layer.dtype, matrix, is_inward, adds=first is not None)
        return Call(kernel, {**arguments, "vectors": vectors, "vector_pitch": self.vector_pitch})

    def multiply(self, channels: int, columns: int, for_filters: bool, adds: bool) -> Call:
        layer = self.layer
        widths = panel_widths(layer.program.target, ceil_div(columns, layer.lanes))
        ends = {f"end.{width}": int(end) for width, end in zip(widths, np.cumsum(widths), strict=True)}
        rows = layer.padded(channels) if for_filters else channels
        for width in widths:
            height = kernels.tile_height(layer.program.target.registers, width)
            if for_filters:
                self.prefetches += (
                    POINTS * ceil_div(channels, min(height, layer.lanes)) * ceil_div(self.count, self.at_once)
                )
            else:
                self.prefetches += POINTS * ceil_div(self.count, height) * ceil_div(channels, layer.lanes)
        arguments = {**_filter_layout(layer, rows, columns), "vector_pitch": self.vector_pitch}
        kernel = kernels.MultiplySpectra(layer.dtype, tuple(dict.fromkeys(widths)), for_filters, adds)
        return Call(kernel, {**arguments, **ends, "channels": channels})

    def work(self, for_filters: bool, space: int, **arguments: object) -> Work:
        arguments.update(tile_count=self.count, tiles_at_once=self.at_once)
        return Work(Call(kernels.ThroughSpectra(self.layer.dtype, for_filters), arguments), self.prefetches, space)


def _filter_layout(layer: Layer, rows: int, columns: int) -> dict[str, int]:
    """Both pitches are odd numbers of vectors: powers of two would crowd into a few sets of the cache."""
    rows |= 1
    return {"rows": rows, "point_pitch": (rows * ceil_div(columns, layer.lanes) | 1) * layer.lanes}


def taps_of(layer: Layer, transposes: bool, flips: bool) -> Strided:
    """The filters as [tap, row, column]."""
    count = math.prod(layer.window.kernel)
    taps = layer.e.dense(layer.w).reshape((count, layer.channels, layer.filters))
    assert taps is not None
    taps = taps.slice((count - 1, 0, 0), taps.shape, (-1, 1, 1)) if flips else taps
    return taps.transpose((0, 2, 1)) if transposes else taps


def _filter_spectra(layer: Layer, transposes: bool, flips: bool = False) -> Strided:
    size, channels, filters = layer.window.kernel[-1], layer.channels, layer.filters
    rows, columns = (filters, channels) if transposes else (channels, filters)
    layout = _filter_layout(layer, rows, columns)
    spectra = layer.program.temporary((POINTS, layout["point_pitch"]), layer.dtype)
    with layer.preparing_filters():
        taps = taps_of(layer, transposes, flips)
        arguments = dict(zip(("tap_stride", "row_stride", "column_stride"), taps.strides, strict=True))
        layer.program.emit(
            kernels.TransformFilters(layer.dtype, size, transposes),
            {
                **arguments,
                "filters": taps.address,
                "spectra": spectra.address,
                **layout,
                "columns": columns,
            },
            units=rows,
            cycles=spectra.size / 2,
            traffic=(layer.w.size + spectra.size) * layer.dtype.itemsize,
        )
    return spectra


def _patch(layer: Layer, box: Box, x: Tensor) -> Patch:
    return Patch(box, x.shape[-1], layer.padded(x.shape[-1]))


def _emit(
    layer: Layer,
    spectra: Spectra,
    pieces: Pieces,
    filters: Strided,
    patches: tuple[Patch, Patch],
    transforms: tuple[Call, Call],
    first_sum: int | None = None,
) -> None:
    source, sums = patches
    start = source.size + sums.size
    work = spectra.work(
        for_filters=False,
        space=max(map(spectra.size, patches)),
        transform=transforms[0],
        multiply=spectra.multiply(source.channels, sums.channels, for_filters=False, adds=False),
        transform_other=transforms[1],
        spectra=start + layer.lanes,
        other_spectra=start,
    )
    images = layer.images()
    layer.emit_convolve(images, pieces, [Block(0, 0, 0, sums.channels)], filters, patches, work, first_sum)


def _emit_correlation(layer: Layer, window: Window, filters: Strided) -> None:
    tiles = _tiles_at_once(layer)
    pieces = pieces_of(layer, layer.node, tiles, layer.shares)
    spectra = Spectra(layer, pieces.box, tiles)
    source, sums = (
        _patch(layer, pieces.box.seen_through(window), layer.node.inputs[0]),
        _patch(layer, pieces.box, layer.node),
    )
    inward = spectra.transform(source, kernels.input_matrix(), is_inward=True)
    outward = spectra.transform(sums, kernels.output_matrix(spectra.side), is_inward=False)
    _emit(layer, spectra, pieces, filters, (source, sums), (inward, outward))


def emit_forward(layer: Layer) -> None:
    _emit_correlation(layer, layer.window, _filter_spectra(layer, transposes=False))


def emit_input_gradient(layer: Layer) -> None:
    """A convolution with the flipped filters; or, where that would mostly see padding, the forward steps in reverse."""
    window, sizes, side = layer.window, pixels_of(layer.x.shape), _outputs(layer)
    if 2 * math.prod(sizes) < 3 * math.prod(pixels_of(layer.y.shape)):
        _emit_correlation(layer, layer.flipped_window, _filter_spectra(layer, transposes=True, flips=True))
        return
    tiles = _tiles_at_once(layer)
    pieces = Pieces.overlapping(sizes, tiles * side * side, layer.shares, window)
    box = pieces.box.reached_by(window, pixels_of(layer.y.shape))
    box = box._replace(extents=tuple(map(round_up, box.extents, (1, 1, side, side))))
    spectra, reached = Spectra(layer, box, tiles), box.seen_through(window)
    source, sums = _patch(layer, box, layer.y), _patch(layer, reached.joined(pieces.box), layer.x)
    inward = spectra.transform(source, kernels.output_matrix(side), is_inward=True)
    outward = spectra.transform(sums, kernels.input_matrix(), False, sums.box.offset_of(reached, sums.pitches))
    first_sum = sums.box.offset_of(pieces.box, sums.pitches)
    _emit(layer, spectra, pieces, _filter_spectra(layer, transposes=True), (source, sums), (inward, outward), first_sum)


def emit_filter_gradient(layer: Layer) -> None:
    tiles = _tiles_at_once(layer)
    pieces = pieces_of(layer, layer.y, tiles, layer.shares)
    spectra = Spectra(layer, pieces.box, tiles)
    source, gradients = (
        _patch(layer, pieces.box.seen_through(layer.window), layer.x),
        _patch(layer, pieces.box, layer.y),
    )
    multiply = spectra.multiply(layer.channels, layer.filters, for_filters=True, adds=True)
    sum_count = POINTS * multiply.arguments["point_pitch"]
    start = source.size + gradients.size + sum_count
    work = spectra.work(
        for_filters=True,
        space=sum_count + spectra.size(source) + spectra.size(gradients),
        transform=spectra.transform(source, kernels.input_matrix(), is_inward=True),
        transform_other=spectra.transform(gradients, kernels.output_matrix(spectra.side), is_inward=True),
        multiply=multiply,
        spectra=start,
        other_spectra=start + spectra.size(source),
    )
    restore = Call(
        kernels.RestoreFilters(layer.dtype, layer.window.kernel[-1]),
        {**multiply.arguments, "width": gradients.pitch, "tap_rows": layer.channels},
    )
    blocks = [Block(0, 0, 0, layer.filters)]
    layer.emit_correlate(layer.images(), pieces, blocks, (source, gradients), work, (restore, sum_count))
