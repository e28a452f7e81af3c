"""Direct convolution of any shape: chooses pieces, blocks and tiles, and writes their tables of offsets."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from netbuilder.compiler.lowering.convolution.images import Images, Patch
from netbuilder.compiler.lowering.convolution.layer import Layer, Work, cache_share
from netbuilder.compiler.lowering.convolution.pieces import (
    Block,
    Pieces,
    ceil_div,
    in_whole_tiles,
    offsets,
    panel_widths,
    table,
)
from netbuilder.compiler.strided import Strided
from netbuilder.graph.windows import Window
from netbuilder.kernels.gemm import Pack, tile_rows
from netbuilder.kernels.lookahead import LINE_BYTES
from netbuilder.kernels.products import PackFilters, Products
from netbuilder.runtime.tape import Call

_PIXELS, _LEAST_PIXELS = 128, 48
_BLOCK_COLUMNS = 128
_PIXELS_PER_FEATURE = 8
_LEAST_COLUMNS = 32
_FEW_TILES = 4  # With no more, the spare rows of the last are a large part of the work.
_LEAD_BYTES = 2048
_STRETCH = 8  # Of depth between two prefetches, where a tile has no runs of its own.
_CONFLICTING_BYTES = 512  # Pixels a multiple of this apart crowd into a few sets of the first-level cache.


class Panel(NamedTuple):
    """Columns that one tile spans, and their offsets in the two matrices that have them."""

    columns: int
    width: int
    b: int
    c: int


def _panels(layer: Layer, columns: int, depth: int = 1) -> list[Panel]:
    """In b they lie one after the other, each `depth` deep."""
    panels, first = [], 0
    for vectors in panel_widths(layer.program.target, ceil_div(columns, layer.lanes)):
        width = vectors * layer.lanes
        panels.append(Panel(min(width, columns - first), width, first * depth, first))
        first += width
    return panels


def _products(
    layer: Layer,
    panels: Sequence[Panel],
    rows: tuple[np.ndarray, np.ndarray],
    runs: np.ndarray,
    depth: int,
    a_step: int = 1,
    b_step: int | None = None,
    adds: bool = False,
    streams: bool = False,
) -> Work:
    """`rows` are offsets in a and c, and `runs` in a. Without `b_step`, b is packed: its rows are a panel wide.

    A b that `streams` comes from far memory. All tiles then share the work of fetching it, at an even rate.
    """
    program, call, prefetches = layer.program, None, 0
    for width in sorted({panel.width for panel in panels}):
        height = tile_rows(program.target, width // layer.lanes)
        tiles, row_bytes = ceil_div(len(rows[0]), height), width * layer.dtype.itemsize
        if tiles <= _FEW_TILES:
            height = ceil_div(len(rows[0]), tiles)
        a_rows, c_rows = (in_whole_tiles(part, height) for part in rows)
        fields = [(p.b, p.c, p.columns - width + layer.lanes) for p in panels if p.width == width]
        arguments: dict[str, Any] = {
            "panels": table(program, fields),
            "panel_count": len(fields),
            "a_rows": table(program, a_rows),
            "c_rows": table(program, c_rows),
            "row_count": len(rows[0]),
            "runs": table(program, runs),
            "run_count": len(runs),
            "depth": depth,
            "a_step": a_step,
            "b_step": b_step or width,
            "next": call,
            "pace": ceil_div(row_bytes, tiles),
            # The first tile reads the whole panel, so most of it must be there when it starts.
            "lead": len(runs) * depth * (row_bytes - row_bytes // tiles) + _LEAD_BYTES,
        }
        lines = streams * ceil_div(arguments["pace"], LINE_BYTES)
        call = Call(Products(layer.dtype, height, width // layer.lanes, adds, call is not None, lines), arguments)
        prefetches += len(fields) * len(a_rows) // height * len(runs)
    assert call is not None
    return Work(call, prefetches)


def _pack(layer: Layer, panels: Sequence[tuple[int, int, int]], depth: int, transposes: bool) -> Strided:
    """Panels of the filters, given as (offset, count, width), one after the other."""
    program, w = layer.program, layer.w
    starts = list(itertools.accumulate((width * depth for *_, width in panels), initial=0))
    packed = program.temporary((starts.pop(),), w.dtype)
    with layer.preparing_filters():
        arguments = {
            "filters": layer.e.dense(w).address,
            "packed": packed.address,
            "panels": table(program, [(start, *panel) for start, panel in zip(starts, panels, strict=True)]),
            "depth": depth,
            "stride": w.shape[-1],
            "pack": Call(Pack(w.dtype, transposes), {}),
        }
        traffic = (w.size + packed.size) * w.dtype.itemsize
        program.emit(PackFilters(w.dtype), arguments, len(panels), cycles=packed.size / 2, traffic=traffic)
    return packed


def _run_length(places: np.ndarray) -> int:
    """The greatest length that cuts the offsets into runs of neighbours."""
    return math.gcd(len(places), *(np.flatnonzero(np.diff(places) != 1) + 1).tolist())


def _features(window: Window, patch: Patch) -> np.ndarray:
    """Where the elements of a window lie in a patch, in the order of the filters' rows."""
    return (patch.taps(window)[:, None] + np.arange(patch.channels)).ravel()


def _columns_in_cache(layer: Layer, depth: int) -> int:
    """How many columns of filters, `depth` elements each, a block should have at most."""
    return max(1, cache_share() // (depth * layer.dtype.itemsize * _LEAST_COLUMNS)) * _LEAST_COLUMNS


def _column_blocks(layer: Layer) -> tuple[list[Block], int]:
    """The filters of each group in blocks, and the width that holds any of them."""
    most = _columns_in_cache(layer, layer.features)
    if not (layer.is_flat and layer.y.size >= _PIXELS_PER_FEATURE * layer.w.size):  # Else the images stream in order.
        most = min(most, _BLOCK_COLUMNS)
    width = layer.padded(ceil_div(layer.filters, ceil_div(layer.filters, most)))
    firsts = [(group, first) for group in range(layer.groups) for first in range(0, layer.filters, width)]
    size = width * layer.features
    return [
        Block(group * layer.channels, i * size, group * layer.filters + first, min(width, layer.filters - first))
        for i, (group, first) in enumerate(firsts)
    ], width


def _piece_pixels(layer: Layer) -> int:
    """Fewer where they are wide, so that the next piece can be prefetched into the cache too."""
    nbytes = (layer.x.shape[-1] + layer.y.shape[-1]) * layer.dtype.itemsize
    return _PIXELS if not layer.is_flat else max(_LEAST_PIXELS, min(cache_share() // (4 * nbytes), _PIXELS) // 24 * 24)


def _pixels_that_count(layer: Layer) -> tuple[Images, Window]:
    """The input and the window, without the pixels that a strided kernel of size 1 skips."""
    window = layer.window
    axes = zip(window.kernel, window.strides, window.pads, strict=True)
    steps = tuple(stride if size == 1 and pads == (0, 0) else 1 for size, stride, pads in axes)
    strides = tuple(stride // step for stride, step in zip(window.strides, steps, strict=True))
    return layer.images().every(steps), Window(window.kernel, strides, window.pads, window.dilations)


def emit_forward(layer: Layer) -> None:
    """A tile is some pixels by some filters, and the depth runs through the window."""
    (images, window), (blocks, width) = _pixels_that_count(layer), _column_blocks(layer)
    pieces = Pieces.of(layer.pixels(layer.y), _piece_pixels(layer), ceil_div(layer.shares, len(blocks)))
    source, sums = (
        Patch(pieces.box.seen_through(window), layer.channels, layer.channels),
        Patch(pieces.box, width, width),
    )
    panels = _panels(layer, width, layer.features)
    parts = [
        (block.column + p.c, min(max(block.columns - p.c, 0), p.width), p.width) for block in blocks for p in panels
    ]
    packed = _pack(layer, parts, layer.features, transposes=False)
    rows = offsets(sums.box.extents, source.window_steps(window)), offsets(sums.box.extents, sums.pitches)
    features = _features(window, source)
    length = _run_length(features)
    streams = pieces.total == 1 and layer.e.is_far(layer.w)
    work = _products(layer, panels, rows, features[::length], length, streams=streams)
    layer.emit_convolve(images, pieces, blocks, packed, (source, sums), work)


def _block_channels(layer: Layer) -> int:
    """How many channels of the input's gradient a block has. All blocks have as many."""
    most = min(layer.channels, _columns_in_cache(layer, layer.features // layer.channels * layer.filters))
    return next((count for count in range(most, _LEAST_COLUMNS - 1, -1) if not layer.channels % count), layer.channels)


def emit_input_gradient(layer: Layer) -> None:
    """A tile is some output pixels by a run of their windows, to which it is added: no zero is multiplied."""
    window, channels, depth = layer.window, _block_channels(layer), layer.filters
    firsts = [(group, first) for group in range(layer.groups) for first in range(0, layer.channels, channels)]
    pieces = Pieces.overlapping(
        layer.pixels(layer.x), _piece_pixels(layer), ceil_div(layer.shares, len(firsts)), window
    )
    source = Patch(pieces.box.reached_by(window, layer.pixels(layer.y)), depth, depth)
    reached = source.box.seen_through(window)
    sums = Patch(reached.joined(pieces.box), channels, channels)
    features = _features(window, sums) + sums.box.offset_of(reached, sums.pitches)
    filter_rows = offsets((math.prod(window.kernel), channels), (layer.channels, 1))
    length = math.gcd(_run_length(features), _run_length(filter_rows))
    panels, run_size = _panels(layer, length, depth), depth * layer.padded(length)
    parts = [
        ((first + row + panel.c) * layer.w.shape[-1] + group * depth, panel.columns, panel.width)
        for group, first in firsts
        for row in filter_rows[::length].tolist()
        for panel in panels
    ]
    packed = _pack(layer, parts, depth, transposes=True)
    runs = features[::length].tolist()
    panels = [p._replace(b=i * run_size + p.b, c=run + p.c) for i, run in enumerate(runs) for p in panels]
    rows = offsets(source.box.extents, source.pitches), offsets(source.box.extents, sums.window_steps(window))
    if channels % layer.lanes:
        # A load that overlaps part of a recent store waits for it, so neighbouring pixels take their turns far apart.
        apart = ceil_div(layer.padded(length), channels * window.strides[-1])
        order = np.argsort(np.arange(len(rows[0])) % apart, kind="stable")
        rows = rows[0][order], rows[1][order]
    stretch = depth if depth % _STRETCH else _STRETCH
    work = _products(layer, panels, rows, np.arange(0, depth, stretch), stretch, adds=True)
    blocks = [
        Block(group * depth, i * len(runs) * run_size, group * layer.channels + first, channels)
        for i, (group, first) in enumerate(firsts)
    ]
    first_sum = sums.box.offset_of(pieces.box, sums.pitches)
    layer.emit_convolve(layer.images(), pieces, blocks, packed, (source, sums), work, first_sum)


def emit_filter_gradient(layer: Layer) -> None:
    """A tile is some elements of the window by some filters, and the depth runs through the pixels of a piece."""
    (images, window), (blocks, width) = _pixels_that_count(layer), _column_blocks(layer)
    pieces = Pieces.of(layer.pixels(layer.y), _piece_pixels(layer), layer.parts(len(blocks), layer.features * width))
    is_crowded = layer.channels * layer.dtype.itemsize % _CONFLICTING_BYTES == 0
    source = Patch(pieces.box.seen_through(window), layer.channels, layer.channels + is_crowded * layer.lanes)
    *steps, a_step = source.window_steps(window)
    *lines, depth = pieces.box.extents
    rows = _features(window, source), np.arange(layer.features) * width
    work = _products(layer, _panels(layer, width), rows, offsets(lines, steps), depth, a_step, width, adds=True)
    layer.emit_correlate(images, pieces, blocks, (source, Patch(pieces.box, width, width)), work)
