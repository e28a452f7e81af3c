"""Lowers convolution and its gradients: chooses pieces, blocks and tiles, and writes their tables of offsets."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from netbuilder.compiler.emitter import Emitter, lowers
from netbuilder.compiler.lowering.channelwise import emit_depthwise_filter_gradient, emit_window_sums
from netbuilder.compiler.lowering.pieces import (
    Box,
    Pieces,
    ceil_div,
    emit_sum_of_parts,
    images_of,
    in_three_axes,
    offsets,
    pixels_of,
    round_up,
    table,
)
from netbuilder.compiler.program import Program
from netbuilder.compiler.simplify import Simplifier, rewrites
from netbuilder.compiler.strided import Strided, dense_strides
from netbuilder.graph.tensor import Shape, Tensor
from netbuilder.graph.windows import Conv, ConvFilterGradient, ConvInputGradient, Window
from netbuilder.kernels.gemm import tile_rows, tile_vectors
from netbuilder.kernels.patches import Convolve, Correlate
from netbuilder.kernels.products import PackFilters, Products
from netbuilder.runtime.tape import Call

_PIXELS = 192
_BLOCK_COLUMNS = 128

rewrites(Conv, ConvInputGradient, ConvFilterGradient)(Simplifier.product)


class Panel(NamedTuple):
    """Columns that one tile spans."""

    first: int
    count: int
    width: int


def _panels(program: Program, columns: int, dtype: np.dtype) -> list[Panel]:
    """Whole vectors, in panels of at most two widths."""
    lanes = program.target.lanes(dtype.itemsize)
    vectors = ceil_div(columns, lanes)
    count = ceil_div(vectors, max(3, tile_vectors(program.target)))
    panels, first = [], 0
    for position in range(count):
        width = lanes * (vectors // count + (position < vectors % count))
        panels.append(Panel(first, min(width, columns - first), width))
        first += width
    return panels


def _products(
    program: Program,
    dtype: np.dtype,
    panels: Sequence[tuple[Panel, int, int]],
    rows: tuple[np.ndarray, np.ndarray],
    runs: tuple[np.ndarray, np.ndarray],
    b_step: int | None,
    **steps: int,
) -> Call:
    """The products of panels, each with its offsets in b and c. Without `b_step`, b is packed: rows of the width."""
    lanes, call = program.target.lanes(dtype.itemsize), None
    for width in sorted({panel.width for panel, _, _ in panels}):
        height = tile_rows(program.target, width // lanes)
        a_rows, c_rows = (np.pad(part, (0, -len(part) % height), "edge") for part in rows)
        fields = [(b, c, 0, len(runs[0]), p.count - width + lanes) for p, b, c in panels if p.width == width]
        arguments: dict[str, Any] = {
            "panels": table(program, fields),
            "panel_count": len(fields),
            "a_rows": table(program, a_rows),
            "c_rows": table(program, c_rows),
            "row_count": len(rows[0]),
            "runs": table(program, np.stack([runs[0], runs[1] * (b_step or width)], axis=1)),
            "b_step": b_step or width,
            "next": call or 0,
        }
        call = Call(Products(dtype, height, width // lanes, call is not None), {**arguments, **steps})
    assert call is not None
    return call


def _pack(e: Emitter, w: Tensor, panels: Sequence[tuple[Panel, int]], depth: int, transposes: bool) -> Strided:
    """The panels, each from its offset in `w`, one after the other. Steady filters are packed once."""
    starts = np.cumsum([0, *(panel.width * depth for panel, _ in panels)]).tolist()
    packed = e.program.temporary((starts[-1],), w.dtype)
    fields = [(source, start, panel.count, panel.width) for (panel, source), start in zip(panels, starts, strict=False)]
    with e.program.in_setup() if e.is_steady(w) else contextlib.nullcontext():
        arguments = {"filters": e.dense(w).address, "packed": packed.address, "panels": table(e.program, fields)}
        e.program.emit(
            PackFilters(w.dtype, transposes),
            {**arguments, "depth": depth, "stride": w.shape[-1]},
            units=len(panels),
            cycles=packed.size / 2,
            traffic=(w.size + packed.size) * w.dtype.itemsize,
        )
    return packed


def _runs(places: np.ndarray) -> tuple[np.ndarray, int]:
    """Offsets as runs of neighbours, all of one length: their starts, and that length."""
    length = math.gcd(len(places), *(np.flatnonzero(np.diff(places) != 1) + 1).tolist())
    return places[::length], length


def _features(window: Window, pitches: Shape, channels: int) -> np.ndarray:
    """Where the elements of a window lie in a patch, in the order of the filters' rows."""
    steps = [step * pitch for step, pitch in zip(window.dilations, pitches[1:], strict=True)]
    return offsets((*window.kernel, channels), (*steps, 1))


def _window_steps(window: Window, pitches: Shape) -> Shape:
    return tuple(stride * pitch for stride, pitch in zip((1, *window.strides), pitches, strict=True))


def _column_blocks(groups: int, channels: int, columns: int, width: int) -> list[tuple[int, int, int]]:
    """For each block of at most `width` columns: its group's first channel, its first column, and its count."""
    firsts = [(group, first) for group in range(groups) for first in range(0, columns, width)]
    return [(group * channels, group * columns + first, min(width, columns - first)) for group, first in firsts]


def _block_width(columns: int, lanes: int) -> int:
    return round_up(ceil_div(columns, ceil_div(columns, _BLOCK_COLUMNS)), lanes)


def _is_depthwise(w: Tensor, groups: int) -> bool:
    return groups > 1 and w.shape[-2:] == (1, groups)


def _cycles(e: Emitter, outputs: Tensor, w: Tensor) -> float:
    return outputs.size * (w.size // w.shape[-1] + 8) / e.program.target.lanes(w.dtype.itemsize) / 2


def _emit_convolve(
    e: Emitter, node: Tensor, outputs: Tensor, pieces: Pieces, blocks: Sequence[Shape], sum_count: int, **arguments: Any
) -> None:
    source, w = node.inputs
    columns = node.shape[-1]
    e.program.emit(
        Convolve(node.dtype),
        {
            **arguments,
            "chunks": pieces.chunks,
            "bands": pieces.bands,
            "blocks": table(e.program, blocks),
            "epilogue": e.epilogue(node, (1, node.size // columns, columns)),
        },
        units=len(blocks) * pieces.count,
        cycles=_cycles(e, outputs, w),
        scratch_bytes=(arguments["sums"] + sum_count) * node.dtype.itemsize,
        flops=2 * outputs.size * (w.size // w.shape[-1]),
        traffic=(source.size + w.size + node.size) * node.dtype.itemsize,
    )


def _patch_size(box: Box, pitch: int, lanes: int) -> int:
    """With room for the excess of a last vector."""
    return round_up(math.prod(box.extents) * pitch, lanes) + lanes


@lowers(Conv, has_epilogue=True)
def _conv(e: Emitter, node: Tensor, conv: Conv) -> None:
    """A tile is some pixels by some filters, and the depth runs through the window."""
    x, w = node.inputs
    if _is_depthwise(w, conv.groups):
        emit_window_sums(e, node, conv.window, "weighted", is_reversed=False)
        return
    program, window, sizes = e.program, in_three_axes(conv.window), pixels_of(node.shape)
    lanes, channels, columns = program.target.lanes(node.dtype.itemsize), w.shape[-2], w.shape[-1] // conv.groups
    width, depth = _block_width(columns, lanes), w.size // w.shape[-1]
    blocks = _column_blocks(conv.groups, channels, columns, width)
    pieces = Pieces.of(sizes, _PIXELS, ceil_div(program.shares(_cycles(e, node, w)), len(blocks)))
    box, source = pieces.box, pieces.box.seen_through(window)
    panels = _panels(program, width, node.dtype)
    parts = [
        (panel._replace(count=min(panel.count, count - panel.first)), column + panel.first)
        for _, column, count in blocks
        for panel in panels
    ]
    packed = _pack(e, w, parts, depth, transposes=False)
    pitches = source.pitches(channels)
    runs, length = _runs(_features(window, pitches, channels))
    multiply = _products(
        program,
        node.dtype,
        [(panel, panel.first * depth, panel.first) for panel in panels],
        rows=(offsets(box.extents, _window_steps(window, pitches)), offsets(box.extents, box.pitches(width))),
        runs=(runs, np.arange(0, depth, length)),
        b_step=None,
        a_step=1,
        depth=length,
        overwrites=1,
    )
    _emit_convolve(
        e,
        node,
        node,
        pieces,
        [(channel, i * width * depth, column, count) for i, (channel, column, count) in enumerate(blocks)],
        math.prod(box.extents) * width,
        **box.arguments(sizes, dense_strides(sizes), box.pitches(width)),
        stage=source.stage(images_of(e, x), channels),
        channels=channels,
        multiply=multiply,
        filters=packed.address,
        sums=_patch_size(source, channels, lanes),
        first_sum=0,
        cleared=0,
    )


def _reaching(box: Box, window: Window, sizes: Shape) -> Box:
    """The outputs, of `sizes` in all, whose windows touch the inputs in `box`."""
    extents, steps, starts = [box.extents[0]], [box.steps[0]], [0]
    for axis, stride in enumerate(window.strides):
        pad, reach = window.pads[axis][0], (window.kernel[axis] - 1) * window.dilations[axis]
        first, end = ceil_div(pad - reach, stride), (box.extents[axis + 1] - 1 + pad) // stride + 1
        if not box.steps[axis + 1]:
            first, end = 0, sizes[axis + 1]
        extents.append(max(end - first, 1))
        steps.append(box.steps[axis + 1] // stride)
        starts.append(first)
    return Box(tuple(extents), tuple(steps), tuple(starts))


@lowers(ConvInputGradient, has_epilogue=True)
def _input_gradient(e: Emitter, node: Tensor, conv: ConvInputGradient) -> None:
    """A tile is some output pixels by a run of their windows, to which it is added: no zero is multiplied."""
    dy, w = node.inputs
    if _is_depthwise(w, conv.groups):
        emit_window_sums(e, node, conv.window, "weighted", is_reversed=True)
        return
    program, window, sizes = e.program, in_three_axes(conv.window), pixels_of(node.shape)
    lanes, channels, depth = program.target.lanes(node.dtype.itemsize), w.shape[-2], w.shape[-1] // conv.groups
    shares = program.shares(_cycles(e, dy, w))
    pieces = Pieces.of(
        sizes, max(_PIXELS, min(math.prod(sizes[1:]), 2048)), ceil_div(shares, conv.groups), window.strides
    )
    source = _reaching(pieces.box, window, pixels_of(dy.shape))
    reached = source.seen_through(window)
    before = [max(0, -start) for start in reached.starts]
    ends = zip(reached.starts, reached.extents, pieces.box.extents, before, strict=True)
    sums = Box(tuple(max(start + extent, owned) + margin for start, extent, owned, margin in ends), reached.steps)
    pitches = sums.pitches(channels)
    first_sum = int(np.dot(before, pitches))
    runs, length = _runs(_features(window, pitches, channels) + first_sum + int(np.dot(reached.starts, pitches)))
    panels = _panels(program, length, node.dtype)
    run_size = depth * round_up(length, lanes)
    parts = [
        (panel, (run * length + panel.first) * w.shape[-1] + group * depth)
        for group in range(conv.groups)
        for run in range(len(runs))
        for panel in panels
    ]
    packed = _pack(e, w, parts, depth, transposes=True)
    multiply = _products(
        program,
        node.dtype,
        [(p, i * run_size + p.first * depth, run + p.first) for i, run in enumerate(runs.tolist()) for p in panels],
        rows=(offsets(source.extents, source.pitches(depth)), offsets(source.extents, _window_steps(window, pitches))),
        runs=(np.zeros(1, int), np.zeros(1, int)),
        b_step=None,
        a_step=1,
        depth=depth,
        overwrites=0,
    )
    _emit_convolve(
        e,
        node,
        dy,
        pieces,
        [(group * depth, group * len(runs) * run_size, group * channels, channels) for group in range(conv.groups)],
        _patch_size(sums, channels, lanes),
        **pieces.box.arguments(sizes, dense_strides(sizes), pitches),
        stage=source.stage(images_of(e, dy), depth),
        channels=depth,
        multiply=multiply,
        filters=packed.address,
        sums=_patch_size(source, depth, lanes),
        first_sum=first_sum,
        cleared=_patch_size(sums, channels, lanes),
    )


@lowers(ConvFilterGradient, has_epilogue=True)
def _filter_gradient(e: Emitter, node: Tensor, conv: ConvFilterGradient) -> None:
    """A tile is some elements of the window by some filters, and the depth runs through the pixels of a piece."""
    x, dy = node.inputs
    if _is_depthwise(node, conv.groups):
        emit_depthwise_filter_gradient(e, node, conv.window)
        return
    program, window = e.program, in_three_axes(conv.window)
    lanes, channels, columns = program.target.lanes(node.dtype.itemsize), node.shape[-2], node.shape[-1] // conv.groups
    width, rows, cycles = _block_width(columns, lanes), node.size // node.shape[-1], _cycles(e, dy, node)
    blocks = _column_blocks(conv.groups, channels, columns, width)
    parts = program.shares(cycles) // math.gcd(program.shares(cycles), len(blocks))
    pieces = Pieces.of(pixels_of(dy.shape), _PIXELS, parts)
    parts = min(parts, pieces.count)
    box, source = pieces.box, pieces.box.seen_through(window)
    pitches = source.pitches(channels)
    steps = _window_steps(window, pitches)
    partials = program.temporary((len(blocks), parts, rows, width), node.dtype)
    gradients = _patch_size(source, channels, lanes)
    multiply = _products(
        program,
        node.dtype,
        [(panel, panel.first, panel.first) for panel in _panels(program, width, node.dtype)],
        rows=(_features(window, pitches, channels), np.arange(rows) * width),
        runs=(offsets(box.extents[:3], steps[:3]), np.arange(0, math.prod(box.extents), box.extents[3])),
        b_step=width,
        a_step=steps[3],
        depth=box.extents[3],
        overwrites=0,
    )
    fields = [(channel, 0, column, count) for channel, column, count in blocks]
    arguments = {
        "stage": source.stage(images_of(e, x), channels),
        "stage_gradients": box.stage(images_of(e, dy), width),
        "multiply": multiply,
        "channels": channels,
        "gradients": gradients,
        "blocks": table(program, fields),
        "partials": partials.address,
        "parts": parts,
        "part_size": rows * width,
        "pieces": pieces.count,
        "bands": pieces.bands,
    }
    program.emit(
        Correlate(node.dtype),
        arguments,
        units=len(blocks) * parts,
        cycles=cycles,
        scratch_bytes=(gradients + _patch_size(box, width, lanes)) * node.dtype.itemsize,
        flops=2 * dy.size * rows,
        traffic=(x.size + dy.size + partials.size) * node.dtype.itemsize,
    )
    emit_sum_of_parts(e, node, partials, fields)
