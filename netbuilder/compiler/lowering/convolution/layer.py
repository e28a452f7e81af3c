"""What the methods of convolution share: the sizes of a layer, and the rows that walk over its pieces."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from netbuilder.compiler.emitter import Emitter
from netbuilder.compiler.lowering.convolution.pieces import (
    Block,
    Box,
    Pieces,
    ceil_div,
    emit_sum_of_parts,
    images_of,
    in_three_axes,
    pixels_of,
    round_up,
    table,
)
from netbuilder.compiler.strided import Strided, dense_strides
from netbuilder.graph.tensor import Shape, Tensor
from netbuilder.graph.windows import Window
from netbuilder.kernels.lookahead import LINE_BYTES, QUEUE_HEADER, ListLines
from netbuilder.kernels.patches import Convolve, Correlate, Stage
from netbuilder.runtime.tape import Call

_MOST_LINES_AHEAD = 4096  # More would push each other out of the second-level cache.


class Patch(NamedTuple):
    """A box of pixels in scratch memory: `channels` of each, `pitch` elements apart."""

    box: Box
    channels: int
    pitch: int

    @property
    def pitches(self) -> Shape:
        return dense_strides((*self.box.extents, self.pitch))[:-1]

    @property
    def size(self) -> int:
        """With room for the excess of a last vector, and such that what follows is aligned."""
        return round_up(math.prod(self.box.extents) * self.pitch, 16) + 16

    def stage(self, images: Strided) -> Call:
        arguments = self.box.arguments(images.shape, images.strides, self.pitches)
        arguments.update(images=images.address, channel_stride=images.strides[-1])
        return Call(Stage(images.dtype, images.shape[-1] > 1 and images.strides[-1] != 1), arguments)


class Work(NamedTuple):
    """The arithmetic of one piece. It finds `space` elements of its own after the patches."""

    call: Call
    prefetches: int  # How often it advances the queue.
    space: int = 0


class Layer:
    """y = conv(x, w), or the gradients of the same shapes. The `node` to compute is one of the three."""

    def __init__(self, e: Emitter, node: Tensor, window: Window, groups: int, x: Tensor, w: Tensor, y: Tensor) -> None:
        self.e, self.program, self.node, self.dtype = e, e.program, node, node.dtype
        self.window, self.groups, self.x, self.w, self.y = in_three_axes(window), groups, x, w, y
        self.lanes = e.program.target.lanes(node.dtype.itemsize)
        self.channels, self.filters = w.shape[-2], w.shape[-1] // groups  # Of one group.
        self.features = w.size // w.shape[-1]
        self.is_depthwise = groups > 1 and self.channels == self.filters == 1
        self.cycles = y.size * (self.features + 8) / self.lanes / 2
        self.shares = e.program.shares(self.cycles)

    def padded(self, count: int) -> int:
        return round_up(count, self.lanes)

    def preparing_filters(self) -> contextlib.AbstractContextManager[None]:
        """Rows emitted in this context run only once if the filters do not change."""
        return self.program.in_setup() if self.e.is_steady(self.w) else contextlib.nullcontext()

    def emit_convolve(
        self,
        images: Strided,
        pieces: Pieces,
        blocks: Sequence[Block],
        filters: Strided,
        patches: tuple[Patch, Patch],
        work: Work,
        first_sum: int | None = None,
    ) -> None:
        """`patches` are those of the source and the sums. Work that adds to the sums says where the piece starts."""
        (source, sums), sizes = patches, pixels_of(self.node.shape)
        epilogue, streams = self.e.column_epilogue(self.node, pieces.total)
        ahead = [
            _span(place, pieces.box)
            for place in (place.reshape((*sizes, place.shape[-1])) for place in streams)
            if place
        ]
        arguments = {
            **pieces.box.arguments(sizes, dense_strides(sizes), sums.pitches),
            "stage": source.stage(images),
            "filters": filters.address,
            "sums": source.size,
            "first_sum": first_sum or 0,
            "cleared": 0 if first_sum is None else sums.size,
            "chunks": pieces.chunks,
            "epilogue": epilogue,
        }
        spans = [*ahead, _span(images, source.box, is_next=True)]
        self._emit(Convolve(self.dtype), arguments, pieces, blocks, pieces.total, patches, work, spans)

    def parts(self, blocks: int) -> int:
        """Into how many partial sums to split a filter gradient, so that each thread gets as many units."""
        return self.shares // math.gcd(self.shares, blocks)

    def emit_correlate(
        self,
        images: Strided,
        pieces: Pieces,
        blocks: Sequence[Block],
        patches: tuple[Patch, Patch],
        work: Work,
        restore: tuple[Call, int] | None = None,
    ) -> None:
        """`patches` are those of x and y. Sums in another form come first in `space`, with a call to `restore`."""
        (source, gradients), dy = patches, images_of(self.e, self.y)
        parts = min(self.parts(len(blocks)), pieces.total)
        partials = self.program.temporary((len(blocks), parts, self.features, gradients.pitch), self.dtype)
        arguments = {
            "stage": source.stage(images),
            "stage_gradients": gradients.stage(dy),
            "gradients": source.size,
            "partials": partials.address,
            "parts": parts,
            "part_size": self.features * gradients.pitch,
            "pieces": pieces.total,
        }
        if restore:
            arguments.update(restore=restore[0], sum_count=restore[1], sums=source.size + gradients.size)
        spans = [_span(images, source.box, is_next=True), _span(dy, gradients.box, is_next=True)]
        self._emit(Correlate(self.dtype, restore is not None), arguments, pieces, blocks, parts, patches, work, spans)
        emit_sum_of_parts(self.e, self.node, partials, blocks)

    def _emit(
        self,
        kernel: Convolve | Correlate,
        arguments: dict[str, Any],
        pieces: Pieces,
        blocks: Sequence[Block],
        units_per_block: int,
        patches: tuple[Patch, Patch],
        work: Work,
        spans: list[dict[str, Any]],
    ) -> None:
        lines = sum(span["lines"] for span in spans)
        if len(blocks) > 1 or lines > _MOST_LINES_AHEAD:
            spans, lines = [{**spans[0], "lines": 0}], 0
        lookahead = None
        for span in reversed(spans):
            lookahead = Call(ListLines(lookahead is not None), {**span, "next": lookahead})
        queue = round_up((sum(patch.size for patch in patches) + work.space) * self.dtype.itemsize, LINE_BYTES)
        arguments.update(lookahead=lookahead, queue=queue, pace=ceil_div(lines, work.prefetches), multiply=work.call)
        self.program.emit(
            kernel,
            {
                **arguments,
                "bands": pieces.bands,
                "blocks": table(self.program, blocks),
                "channels": patches[0].channels,
            },
            units=len(blocks) * units_per_block,
            cycles=self.cycles,
            scratch_bytes=queue + 8 * (QUEUE_HEADER + lines) + LINE_BYTES,
            flops=2 * self.y.size * self.features,
            traffic=(self.x.size + self.w.size + self.y.size) * self.dtype.itemsize,
        )


def _span(images: Strided, box: Box, is_next: bool = False) -> dict[str, Any]:
    """The arguments of `ListLines` for the pixels that a piece, or the one after it, is the first to touch."""
    strides = np.array(images.strides[:4]) * images.dtype.itemsize
    chunk_step, band_step = int(box.steps[0] * strides[0]), int(np.dot(box.steps[1:], strides[1:]))
    length, start = band_step or chunk_step, 0
    if is_next:
        axis = max(axis for axis, step in enumerate(box.steps) if step)
        start = int((box.starts[axis] + box.extents[axis]) * strides[axis])
    is_planar = images.strides[-1] > 1 and images.shape[-1] > 1
    if is_planar:  # A band's share of the next image.
        band_step *= images.shape[-1]
        length, start = band_step or chunk_step, chunk_step
    address = images.address._replace(offset=images.address.offset + start)
    return {"start": address, "chunk_step": chunk_step, "band_step": band_step, "lines": max(0, length // LINE_BYTES)}
