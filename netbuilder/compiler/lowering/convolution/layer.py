"""What the methods of convolution share: the sizes of a layer, and the rows that walk over its pieces."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from netbuilder.compiler.emitter import Emitter
from netbuilder.compiler.lowering.blocking import round_up
from netbuilder.compiler.lowering.convolution.images import Images, Patch
from netbuilder.compiler.lowering.convolution.pieces import (
    Block,
    Box,
    Pieces,
    ceil_div,
    emit_sum_of_parts,
    in_three_axes,
    pixels_of,
    table,
)
from netbuilder.compiler.program import claims
from netbuilder.compiler.strided import Strided, dense_strides
from netbuilder.graph.tensor import Shape, Tensor
from netbuilder.graph.windows import Window
from netbuilder.kernels.lookahead import LINE_BYTES, QueueSpan, queue_bytes
from netbuilder.kernels.patches import Convolve, Correlate
from netbuilder.kernels.target import second_level_cache_bytes
from netbuilder.runtime.tape import Call

_MOST_PARTS_PER_SHARE = 8
_CYCLES_PER_SPARE_SUM = 64  # Clearing a sum and adding it to the others takes about one.


def cache_share() -> int:
    """The bytes that may count on staying in the second-level cache while other data streams through it."""
    return second_level_cache_bytes() // 2


class Work(NamedTuple):
    """The arithmetic of one piece. It finds `space` elements of its own after the patches."""

    call: Call
    prefetches: int  # How often it advances the queue.
    space: int = 0


def _in_long_lines(box: Box, sizes: Shape, pitches: Shape) -> dict[str, Any]:
    """The arguments of a box of results. Lines that follow each other with no gap become one."""
    if box.extents[3] == sizes[3] and pitches[2] == sizes[3] * pitches[3]:
        extents, steps = ((*values[:2], 0, values[2] * sizes[3]) for values in (box.extents, box.steps))
        box, sizes = Box((*extents[:2], 1, extents[3]), steps), (*sizes[:2], 1, sizes[2] * sizes[3])
    return box.arguments(sizes, dense_strides(sizes), pitches)


class Layer:
    """y = conv(x, w), or the gradients of the same shapes. The `node` to compute is one of the three."""

    def __init__(self, e: Emitter, node: Tensor, window: Window, groups: int, x: Tensor, w: Tensor, y: Tensor) -> None:
        self.e, self.program, self.node, self.dtype = e, e.program, node, node.dtype
        self.window, self.groups, self.x, self.w, self.y = in_three_axes(window), groups, x, w, y
        self.lanes = e.program.target.lanes(node.dtype.itemsize)
        self.channels, self.filters = w.shape[-2], w.shape[-1] // groups  # Of one group.
        self.features = w.size // w.shape[-1]
        self.filter_bytes = self.features * groups * self.padded(self.filters) * self.dtype.itemsize
        self.cycles = y.size * (self.features + 8) / self.lanes / 2
        self.shares = e.program.shares(self.cycles)
        is_pointwise = groups == 1 and window == Window.of([1] * len(window.kernel))
        staged = node.inputs[: 1 + (node is w)]
        self.is_flat = is_pointwise and all(e.prologue(node, i) or e.place(x).is_dense for i, x in enumerate(staged))
        """Whether all pixels count as one line, as they can for filters of one tap."""

    def pixels(self, images: Tensor) -> Shape:
        """The sizes along (image, z, y, x)."""
        return (1, 1, 1, math.prod(images.shape[:-1])) if self.is_flat else pixels_of(images.shape)

    @property
    def flipped_window(self) -> Window:
        """At stride 1, that under which the flipped filters give the input's gradient."""
        kernel, dilations = self.window.kernel, self.window.dilations
        pads = (
            ((n - 1) * d - before, 0) for n, d, (before, _) in zip(kernel, dilations, self.window.pads, strict=True)
        )
        return Window(kernel, self.window.strides, tuple(pads), dilations)

    def images(self, position: int = 0) -> Images:
        """One of the node's inputs."""
        return self._shaped(Images.input(self.e, self.node, position))

    def _shaped(self, images: Images) -> Images:
        return images.in_one_line() if self.is_flat else images

    def padded(self, count: int) -> int:
        return round_up(count, self.lanes)

    def preparing_filters(self) -> contextlib.AbstractContextManager[None]:
        """Rows emitted in this context run only once if the filters do not change."""
        return self.program.in_setup() if self.e.is_steady(self.w) else contextlib.nullcontext()

    def emit_convolve(
        self,
        images: Images,
        pieces: Pieces,
        blocks: Sequence[Block],
        filters: Strided,
        patches: tuple[Patch, Patch],
        work: Work,
        first_sum: int | None = None,
    ) -> None:
        """`patches` are those of the source and the sums. Work that adds to the sums says where the piece starts."""
        (source, sums), sizes = patches, self.pixels(self.node)
        epilogue, streams = self.e.column_epilogue(self.node, pieces.total)
        arguments = {
            **_in_long_lines(pieces.box, sizes, sums.pitches),
            "stage": images.stage(source, self.dtype),
            **self._in_place(images, source),
            "filters": filters.address,
            "sums": source.size,
            "first_sum": first_sum or 0,
            "cleared": 0 if first_sum is None else sums.size,
            "epilogue": epilogue,
        }
        spans = self._shaped(Images.of(streams)).spans(pieces.box, is_next=False) + images.spans(
            source.box, is_next=True
        )
        self._emit(Convolve(self.dtype), arguments, pieces, blocks, pieces.total, patches, work, spans)

    def _in_place(self, images: Images, patch: Patch) -> dict[str, Any]:
        """A whole band of a flat layer's pixels already lies as its patch would, and is not copied."""
        array, pixels = images.arrays[0], patch.box.extents[3]
        bands = array.shape[3] // pixels if self.is_flat and not images.prologue else 0
        return {"images": array.address, "band_elements": pixels * patch.pitch, "bands_in_place": bands}

    def parts(self, blocks: int, sum_count: int) -> int:
        """Into how many partial sums to split a filter gradient, so that each thread gets as many units.

        Small blocks all visit a part in turn, so it should fit the cache, as long as the sums stay far smaller.
        Where the `sum_count` sums of a part cost little, there are spare parts for a faster thread to take.
        """
        least = self.shares // math.gcd(self.shares, blocks)
        if self.shares > 1:
            affordable = int(self.cycles / (_CYCLES_PER_SPARE_SUM * sum_count * blocks * least))
            least *= max(1, min(affordable, _MOST_PARTS_PER_SHARE // blocks))
        if blocks == 1 or self.filter_bytes > cache_share():
            return least
        image_bytes = (self.x.size + self.y.size) * self.dtype.itemsize
        return round_up(ceil_div(image_bytes, max(cache_share(), 8 * self.filter_bytes)), least)

    def emit_correlate(
        self,
        images: Images,
        pieces: Pieces,
        blocks: Sequence[Block],
        patches: tuple[Patch, Patch],
        work: Work,
        restore: tuple[Call, int] | None = None,
    ) -> None:
        """`patches` are those of x and y. Sums in another form come first in `space`, with a call to `restore`."""
        (source, gradients), dy = patches, self.images(1)
        part_size = self.features * gradients.pitch
        sum_count = restore[1] if restore else part_size
        parts = min(self.parts(len(blocks), sum_count), pieces.total)
        partials = self.program.temporary((len(blocks), parts, self.features, gradients.pitch), self.dtype)
        arguments = {
            "stage": images.stage(source, self.dtype),
            "stage_gradients": dy.stage(gradients, self.dtype),
            "gradients": source.size,
            "partials": partials.address,
            "parts": parts,
            "part_size": part_size,
        }
        if restore:
            arguments.update(restore=restore[0], sum_count=sum_count, sums=source.size + gradients.size)
        spans = images.spans(source.box, is_next=True) + dy.spans(gradients.box, is_next=True)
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
        together = len(blocks) if self.filter_bytes <= cache_share() else 1  # Keep in the cache what is reused most.
        is_one_pass = len(blocks) == 1 or (together > 1 and isinstance(kernel, Convolve))
        ahead = sum(span["bytes"] for span in spans)
        has_next = pieces.total > self.shares  # Else the next piece is another core's, and its lines would be stolen.
        ahead *= has_next and is_one_pass and ahead <= cache_share()
        lookahead = None
        for span in spans:
            lookahead = Call(QueueSpan(lookahead is not None), {**span, "next": lookahead})
        pace = round_up(ceil_div(ahead, max(1, work.prefetches * together - len(spans))), LINE_BYTES)
        queue = round_up((sum(patch.size for patch in patches) + work.space) * self.dtype.itemsize, LINE_BYTES)
        units = len(blocks) * units_per_block
        shares = min(units, self.shares)
        arguments.update(lookahead=lookahead, queue=queue, pace=pace, multiply=work.call)
        arguments.update(claims(units, shares))
        self.program.emit(
            kernel,
            {
                **arguments,
                "bands": pieces.bands,
                "pieces": pieces.total,
                "blocks_together": together,
                "blocks": table(self.program, blocks),
                "channels": patches[0].channels,
            },
            units=shares,
            cycles=self.cycles,
            scratch_bytes=queue + queue_bytes(len(spans)),
            flops=2 * self.y.size * self.features,
            traffic=(self.x.size + self.w.size + self.y.size) * self.dtype.itemsize,
        )
