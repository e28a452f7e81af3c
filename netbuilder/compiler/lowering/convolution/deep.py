"""Winograd's method for 3 by 3 filters with many channels and few tiles, whose spectra are never stored."""

from __future__ import annotations

import math

from netbuilder.compiler.lowering.blocking import round_up
from netbuilder.compiler.lowering.convolution import winograd
from netbuilder.compiler.lowering.convolution.images import Patch
from netbuilder.compiler.lowering.convolution.layer import Layer, Work
from netbuilder.compiler.lowering.convolution.pieces import Block, ceil_div, pixels_of
from netbuilder.compiler.strided import Strided
from netbuilder.graph.tensor import Tensor
from netbuilder.graph.windows import Window
from netbuilder.kernels.builder import Kernel
from netbuilder.kernels.deep_winograd import SIZE, ChunkSpectra, ThroughChunks
from netbuilder.kernels.values import F32
from netbuilder.kernels.winograd import POINTS, RestoreFilters, input_matrix, output_matrix
from netbuilder.runtime.tape import Call

_CHUNK = 32
_TILES = 32  # Of a piece.
_LEAST_FILTER_ELEMENTS = 192 * 192  # For one tap. Smaller spectra stay near the cache.
_FEW_TILES = 128  # More repay storing the spectra, where that can be.
# Cycles for one channel and one vector of filters.
_FILTER_CYCLES, _TILE_CYCLES, _DIRECT_PIXEL_CYCLES = 130, 26, 4.5


def suits(layer: Layer) -> bool:
    is_whole = not (layer.channels % _CHUNK or layer.filters % _CHUNK)
    is_deep = layer.window.kernel[-1] == SIZE and layer.channels * layer.filters >= _LEAST_FILTER_ELEMENTS
    if not (is_whole and is_deep and layer.groups == 1 and layer.dtype == F32 and winograd.applies(layer.window)):
        return False
    tiles = winograd.tile_count(layer)
    if (tiles > _FEW_TILES or layer.e.is_steady(layer.w)) and winograd.suits(layer):
        return False
    cycles = ceil_div(tiles, _TILES) * _FILTER_CYCLES + round_up(tiles, 4) * _TILE_CYCLES
    return cycles < math.prod(pixels_of(layer.y.shape)) * _DIRECT_PIXEL_CYCLES


class _Chunks:
    """The pieces of `outputs`, which have `columns` channels, and the calls that take one through its chunks."""

    def __init__(self, layer: Layer, window: Window, outputs: Tensor, channels: int) -> None:
        self.layer, self.channels, columns = layer, channels, outputs.shape[-1]
        self.width = math.gcd(columns, 4 * layer.lanes)
        self.firsts = range(0, columns, self.width)
        self.pieces = winograd.pieces_of(layer, outputs, _TILES, ceil_div(layer.shares, len(self.firsts)))
        box = self.pieces.box
        self.patches = Patch(box.seen_through(window), _CHUNK, _CHUNK), Patch(box, self.width, self.width)
        self.spectra = winograd.Spectra(layer, box, at_once=math.prod(box.extents))

    def work(self, for_filters: bool, filters: Kernel, channel_stride: int, **settings: int) -> Work:
        """`filters` is the kernel between the filters and their spectra, with the arguments `settings`."""
        layer, spectra, (source, block) = self.layer, self.spectra, self.patches
        multiply = spectra.multiply(_CHUNK, self.width, for_filters, adds=not for_filters)
        sizes = {"images": spectra.size(source), "block": spectra.size(block)}
        sizes["filters"] = POINTS * multiply.arguments["point_pitch"]
        start = source.size + block.size
        arguments = {
            "images": start,
            "block": start + sizes["images"],
            "filters": start + sizes["images"] + sizes["block"],
            "block_size": sizes["block"],
            "tile_count": spectra.count,
            "chunk": _CHUNK,
            "channels": self.channels,
            "channel_stride": channel_stride,
            "stage": layer.images().stage(source, layer.dtype),
            "transform": spectra.transform(source, input_matrix(), is_inward=True),
            "transform_block": spectra.transform(block, output_matrix(spectra.side), is_inward=for_filters),
            "transform_filters": Call(
                filters, {**multiply.arguments, "chunk": _CHUNK, "width": self.width, **settings}
            ),
            "multiply": multiply,
        }
        prefetches = spectra.prefetches * self.channels // _CHUNK
        return Work(Call(ThroughChunks(layer.dtype, for_filters), arguments), prefetches, sum(sizes.values()))


def _emit_correlation(layer: Layer, window: Window, filters: Strided) -> None:
    """`filters` are [tap, channel, column]."""
    chunks = _Chunks(layer, window, layer.node, filters.shape[1])
    tap_stride, row_stride, column_stride = filters.strides
    kernel = ChunkSpectra(layer.dtype, transposes=column_stride != 1)
    work = chunks.work(False, kernel, row_stride, tap_stride=tap_stride, stride=max(row_stride, column_stride))
    blocks = [Block(0, first * column_stride, first, chunks.width) for first in chunks.firsts]
    layer.emit_convolve(layer.images(), chunks.pieces, blocks, filters, chunks.patches, work)


def emit_forward(layer: Layer) -> None:
    _emit_correlation(layer, layer.window, winograd.taps_of(layer, transposes=False, flips=False))


def emit_input_gradient(layer: Layer) -> None:
    _emit_correlation(layer, layer.flipped_window, winograd.taps_of(layer, transposes=True, flips=True))


def emit_filter_gradient(layer: Layer) -> None:
    chunks = _Chunks(layer, layer.window, layer.y, layer.channels)
    restore = RestoreFilters(layer.dtype, SIZE, adds=True)
    work = chunks.work(True, restore, chunks.width, tap_rows=layer.channels)
    blocks = [Block(0, 0, first, chunks.width) for first in chunks.firsts]
    layer.emit_correlate(layer.images(), chunks.pieces, blocks, chunks.patches, work)
