"""The geometry that the lowerings of windows share: images of three spatial axes, cut into pieces."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from netbuilder.compiler.emitter import Emitter
from netbuilder.compiler.lowering.blocking import round_up
from netbuilder.compiler.program import Program
from netbuilder.compiler.strided import Strided
from netbuilder.errors import CompileError
from netbuilder.graph.tensor import Shape, Tensor
from netbuilder.graph.windows import Window
from netbuilder.kernels.gemm import tile_vectors
from netbuilder.kernels.patches import SumParts
from netbuilder.kernels.target import Target
from netbuilder.runtime.tape import Address

_ELEMENTS_PER_SUM = 1024
_WINDOWS_PER_BAND = 16  # Neighbouring bands both compute the windows that straddle their border.


def ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)


def table(program: Program, rows: Any) -> Address:
    return program.constant(np.asarray(rows, np.int64)).address


def offsets(sizes: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """index . strides for every index of a box, in row-major order."""
    result = np.zeros(1, np.int64)
    for size, stride in zip(sizes, strides, strict=True):
        if size != 1:
            result = np.add.outer(result, np.arange(size) * stride).ravel()
    return result


def in_whole_tiles(places: np.ndarray, tile: int) -> np.ndarray:
    """With the last repeated until their number is a multiple of `tile`."""
    return places.take(np.arange(round_up(len(places), tile)), mode="clip")


def in_three_axes(window: Window) -> Window:
    missing = 3 - len(window.kernel)
    if missing < 0:
        raise CompileError("There are no kernels for more than three spatial axes. Use NETBUILDER_ENGINE=reference.")
    ones = (1,) * missing
    return Window(
        ones + window.kernel, ones + window.strides, ((0, 0),) * missing + window.pads, ones + window.dilations
    )


def pixels_of(shape: Shape) -> Shape:
    """The sizes along (image, z, y, x)."""
    return (shape[0], *(1,) * (5 - len(shape)), *shape[1:-1])


def panel_widths(target: Target, vectors: int) -> list[int]:
    """Cut a row of vectors into panels that fit a register tile. There are two widths at most, the wider first."""
    count = ceil_div(vectors, max(3, tile_vectors(target)))
    return [vectors // count + (position < vectors % count) for position in range(count)]


class Block(NamedTuple):
    """Columns of a result that one unit of work computes, with the first channel and filter element that it reads."""

    channel: int
    filters: int
    column: int
    columns: int


class Box(NamedTuple):
    """Where a piece lies along (image, z, y, x): `extents` long, from `starts` plus its number times `steps`."""

    extents: Shape
    steps: Shape
    starts: Shape = (0, 0, 0, 0)

    def arguments(self, sizes: Shape, strides: Shape, pitches: Shape) -> dict[str, Any]:
        fields = {"size": sizes, "stride": strides, "pitch": pitches}
        fields.update(extent=self.extents, step=self.steps, start=self.starts)
        return {f"{name}.{axis}": values[axis] for name, values in fields.items() for axis in range(4)}

    def joined(self, other: Box) -> Box:
        """The smallest box that holds both, which move in step."""
        starts = np.minimum(self.starts, other.starts)
        ends = np.maximum(np.add(self.starts, self.extents), np.add(other.starts, other.extents))
        return Box(tuple((ends - starts).tolist()), self.steps, tuple(starts.tolist()))

    def offset_of(self, inner: Box, pitches: Shape) -> int:
        return int(np.dot(np.subtract(inner.starts, self.starts), pitches))

    def reached_by(self, window: Window, sizes: Shape) -> Box:
        """The outputs, of `sizes` in all, whose windows touch these inputs."""
        extents, steps, starts = [self.extents[0]], [self.steps[0]], [0]
        for axis, stride in enumerate(window.strides):
            pad, reach = window.pads[axis][0], (window.kernel[axis] - 1) * window.dilations[axis]
            first, end = ceil_div(pad - reach, stride), (self.extents[axis + 1] - 1 + pad) // stride + 1
            if not self.steps[axis + 1]:
                first, end = 0, sizes[axis + 1]
            extents.append(max(end - first, 1))
            steps.append(self.steps[axis + 1] // stride)
            starts.append(first)
        return Box(tuple(extents), tuple(steps), tuple(starts))

    def seen_through(self, window: Window) -> Box:
        """The inputs that the windows of these outputs read."""
        strides, pads = (1, *window.strides), (0, *(before for before, _ in window.pads))
        spans = (1, *((size - 1) * step + 1 for size, step in zip(window.kernel, window.dilations, strict=True)))
        return Box(
            tuple((n - 1) * stride + span for n, stride, span in zip(self.extents, strides, spans, strict=True)),
            tuple(step * stride for step, stride in zip(self.steps, strides, strict=True)),
            tuple(start * stride - pad for start, stride, pad in zip(self.starts, strides, pads, strict=True)),
        )


class Pieces(NamedTuple):
    """The batch in `chunks` of whole images, or each image in `bands` along its first long axis."""

    box: Box
    chunks: int
    bands: int

    @property
    def total(self) -> int:
        return self.chunks * self.bands

    @classmethod
    def of(cls, sizes: Shape, pixels: int, least: int, multiples: Shape = (1, 1, 1)) -> Pieces:
        """Pieces of about `pixels` pixels, and `least` of them if that can be. A band is a multiple of its axis's."""
        batch, *space = sizes
        pixels = max(1, min(pixels, math.prod(sizes) // least))
        if pixels >= math.prod(space):
            images = ceil_div(batch, round_up(ceil_div(batch, pixels // math.prod(space)), least))
            return cls(Box((images, *space), (images, 0, 0, 0)), ceil_div(batch, images), 1)
        axis = next(axis for axis, size in enumerate(space) if size > 1)
        bands = ceil_div(space[axis], max(1, pixels // math.prod(space[axis + 1 :])))
        band = round_up(ceil_div(space[axis], bands), multiples[axis])
        bands, steps = ceil_div(space[axis], band), [0, 0, 0]
        if bands > 1:
            space[axis] = steps[axis] = band
        return cls(Box((1, *space), (1, *steps)), batch, bands)

    @classmethod
    def overlapping(cls, sizes: Shape, pixels: int, least: int, window: Window) -> Pieces:
        """Like `of`, for a result to which windows are added: a band is long enough to make its overlap cheap."""
        axis = next((axis for axis, size in enumerate(sizes[1:]) if size > 1), 2)
        reach = (window.kernel[axis] - 1) * window.dilations[axis]
        band = min(sizes[axis + 1], _WINDOWS_PER_BAND * reach)
        return cls.of(sizes, max(pixels, band * math.prod(sizes[axis + 2 :])), least, window.strides)


def emit_sum_of_parts(e: Emitter, node: Tensor, partials: Strided, blocks: Sequence[Block]) -> None:
    """Finish the filter gradient `node` from partial sums of [block, part, row, width]."""
    _, parts, rows, width = partials.shape
    unit_rows = ceil_div(_ELEMENTS_PER_SUM, width)
    arguments = {
        "partials": partials.address,
        "blocks": table(e.program, blocks),
        "block_count": len(blocks),
        "parts": parts,
        "part_size": rows * width,
        "rows": rows,
        "width": width,
        "unit_rows": unit_rows,
        "epilogue": e.epilogue(node, (1, rows, node.shape[-1]))[0],
    }
    e.program.emit(
        SumParts(node.dtype),
        arguments,
        units=len(blocks) * ceil_div(rows, unit_rows),
        cycles=(partials.size + 4 * node.size) / 4,
        scratch_bytes=unit_rows * width * node.dtype.itemsize,
        flops=partials.size,
        traffic=(partials.size + node.size) * node.dtype.itemsize,
    )
