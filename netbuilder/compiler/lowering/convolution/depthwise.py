"""Depthwise convolution, and that in groups narrower than a vector: all channels of a piece go through at once."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from netbuilder.compiler.lowering.convolution.images import Patch
from netbuilder.compiler.lowering.convolution.layer import Layer, Work, cache_share
from netbuilder.compiler.lowering.convolution.pieces import (
    Block,
    Box,
    Pieces,
    ceil_div,
    in_whole_tiles,
    offsets,
    pixels_of,
    table,
)
from netbuilder.compiler.nests import emit_copy
from netbuilder.compiler.strided import Strided
from netbuilder.graph.windows import Window
from netbuilder.kernels.depthwise import PIXELS, Depthwise, DepthwiseFilters, taps_at_once
from netbuilder.runtime.tape import Call

_CROWDED_BYTES = 256  # Pixels a multiple of this apart share too few sets of the first-level cache.


def suits(layer: Layer) -> bool:
    """Whether each group has as many filters as channels, and a vector holds several whole groups."""
    size = layer.channels
    return layer.groups > 1 and size == layer.filters and size < layer.lanes and not layer.lanes % size


def _patch(layer: Layer, box: Box) -> Patch:
    pitch = layer.padded(channels := layer.y.shape[-1])
    return Patch(box, channels, pitch + layer.lanes * (pitch * layer.dtype.itemsize % _CROWDED_BYTES == 0))


def _input_pixels(layer: Layer) -> int:
    """Of a piece. Its patches stay in the cache, beside what is prefetched for the next."""
    return max(1, cache_share() // (4 * layer.y.shape[-1] * layer.dtype.itemsize))


def _output_pieces(layer: Layer, window: Window, sizes: tuple[int, ...], least: int) -> Pieces:
    """A band is at least as long as its overlap with the next."""
    axis = next((axis for axis, size in enumerate(sizes[1:]) if size > 1), 2)
    overlap = (window.kernel[axis] - 1) * window.dilations[axis] * math.prod(sizes[axis + 2 :])
    return Pieces.of(sizes, max(overlap, _input_pixels(layer) // math.prod(window.strides)), least)


def _tables(layer: Layer, a_rows: np.ndarray, c_rows: np.ndarray, taps: np.ndarray) -> dict[str, Any]:
    tables = {"a_rows": (a_rows, PIXELS), "c_rows": (c_rows, PIXELS), "taps": (taps, taps_at_once(layer.channels))}
    filled = {name: table(layer.program, in_whole_tiles(x, tile)) for name, (x, tile) in tables.items()}
    return {**filled, "row_count": len(a_rows), "tap_count": len(taps), "channels": layer.y.shape[-1]}


def _tiles(layer: Layer, pixels: int) -> int:
    return ceil_div(pixels, PIXELS) * ceil_div(layer.y.shape[-1], layer.lanes)


def _work(layer: Layer, a_rows: np.ndarray, c_rows: np.ndarray, taps: np.ndarray, spreads: bool = False) -> Work:
    call = Call(Depthwise(layer.dtype, layer.channels, spreads), _tables(layer, a_rows, c_rows, taps))
    return Work(call, _tiles(layer, len(a_rows)))


def _all_channels(layer: Layer) -> list[Block]:
    return [Block(0, 0, 0, layer.y.shape[-1])]


def _emit_gathering(layer: Layer, window: Window, filters: Strided, is_flipped: bool) -> None:
    pieces = _output_pieces(layer, window, pixels_of(layer.node.shape), layer.shares)
    source, sums = _patch(layer, pieces.box.seen_through(window)), _patch(layer, pieces.box)
    rows = offsets(sums.box.extents, source.window_steps(window)), offsets(sums.box.extents, sums.pitches)
    work = _work(layer, *rows, source.taps(window)[:: -1 if is_flipped else 1])
    layer.emit_convolve(layer.images(), pieces, _all_channels(layer), filters, (source, sums), work)


def emit_forward(layer: Layer) -> None:
    _emit_gathering(layer, layer.window, layer.e.dense(layer.w), is_flipped=False)


def _transposed_groups(layer: Layer) -> Strided:
    """The filters, with the two kinds of channel of each group swapped."""
    filters, size = layer.e.dense(layer.w), layer.channels
    if size == 1:
        return filters
    groups = filters.reshape((layer.features // size, size, layer.groups, size))
    assert groups is not None
    swapped = layer.program.temporary(groups.shape, layer.dtype)
    emit_copy(layer.program, groups.transpose((0, 3, 2, 1)), swapped)
    return swapped


def emit_input_gradient(layer: Layer) -> None:
    """A convolution with the flipped filters; with strides, each pixel is added to its window, to multiply no zeros."""
    window, filters = layer.window, _transposed_groups(layer)
    if max(window.strides) == 1:
        _emit_gathering(layer, layer.flipped_window, filters, is_flipped=True)
        return
    pieces = Pieces.of(pixels_of(layer.x.shape), 2 * _input_pixels(layer), layer.shares, window.strides)
    source = _patch(layer, pieces.box.reached_by(window, pixels_of(layer.y.shape)))
    reached = source.box.seen_through(window)
    sums = _patch(layer, reached.joined(pieces.box))
    rows = offsets(source.box.extents, source.pitches), offsets(source.box.extents, sums.window_steps(window))
    work = _work(layer, *rows, sums.taps(window) + sums.box.offset_of(reached, sums.pitches), spreads=True)
    first_sum = sums.box.offset_of(pieces.box, sums.pitches)
    layer.emit_convolve(layer.images(), pieces, _all_channels(layer), filters, (source, sums), work, first_sum)


def emit_filter_gradient(layer: Layer) -> None:
    window = layer.window
    pieces = _output_pieces(layer, window, pixels_of(layer.y.shape), layer.parts(1, layer.w.size))
    source, slopes = _patch(layer, pieces.box.seen_through(window)), _patch(layer, pieces.box)
    rows, taps = offsets(pieces.box.extents, source.window_steps(window)), source.taps(window)
    call = Call(
        DepthwiseFilters(layer.dtype, layer.channels), {**_tables(layer, rows, rows, taps), "pitch": slopes.pitch}
    )
    work = Work(call, _tiles(layer, len(rows)) * ceil_div(len(taps), taps_at_once(layer.channels)))
    layer.emit_correlate(layer.images(), pieces, _all_channels(layer), (source, slopes), work)
