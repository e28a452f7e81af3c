"""Where the images of a convolution come from, and the patches in scratch memory that they are copied to."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from netbuilder.compiler.emitter import Emitter
from netbuilder.compiler.lowering.blocking import round_up
from netbuilder.compiler.lowering.convolution.pieces import Box, ceil_div, offsets, pixels_of
from netbuilder.compiler.nests import prologue_call
from netbuilder.compiler.strided import Strided, dense_strides
from netbuilder.graph.tensor import Shape, Tensor
from netbuilder.graph.windows import Window
from netbuilder.kernels.patches import Stage
from netbuilder.runtime.tape import Call

_FEW_CHANNELS = 8  # Planes of more are transposed beforehand, by vectors.
_WIDEST_VECTOR = 16


class Patch(NamedTuple):
    """A box of pixels in scratch memory: `channels` of each, `pitch` elements apart."""

    box: Box
    channels: int
    pitch: int

    @property
    def pitches(self) -> Shape:
        return dense_strides((*self.box.extents, self.pitch))[:-1]

    def window_steps(self, window: Window) -> Shape:
        """From one window to the next, along (image, z, y, x)."""
        return tuple(stride * pitch for stride, pitch in zip((1, *window.strides), self.pitches, strict=True))

    def taps(self, window: Window) -> np.ndarray:
        """Where the pixels of the first window lie."""
        return offsets(window.kernel, [a * b for a, b in zip(window.dilations, self.pitches[1:], strict=True)])

    @property
    def size(self) -> int:
        """With room for the excess of a last vector, and such that what follows is aligned."""
        return round_up(math.prod(self.box.extents) * self.pitch, _WIDEST_VECTOR) + _WIDEST_VECTOR


class Images(NamedTuple):
    """One array of (image, z, y, x, channel), or several that lie alike and the `prologue` that combines them."""

    arrays: Sequence[Strided]
    prologue: Call | None = None

    @classmethod
    def of(cls, places: Sequence[Strided], prologue: Call | None = None) -> Images:
        arrays = (place.reshape((*pixels_of(place.shape), place.shape[-1])) for place in places)
        return cls([array for array in arrays if array is not None], prologue)

    @classmethod
    def input(cls, e: Emitter, node: Tensor, position: int) -> Images:
        if loop := e.prologue(node, position):
            return cls.of(
                [place for place in loop.operands if place.is_dense and place.shape == loop.shape], prologue_call(loop)
            )
        x = node.inputs[position]
        place = e.place(x)
        is_unfit = place.buffer is None or (_is_planar(place) and x.shape[-1] > _FEW_CHANNELS)
        return cls.of([e.dense(x) if is_unfit else place])

    def in_one_line(self) -> Images:
        """All pixels along x. The arrays are dense."""
        lines = (array.reshape((1, 1, 1, array.size // array.shape[-1], array.shape[-1])) for array in self.arrays)
        return self._replace(arrays=[line for line in lines if line is not None])

    def every(self, steps: Shape) -> Images:
        """Only the pixels that are multiples of `steps`, along (z, y, x)."""
        steps = (1, *steps, 1)
        shape = tuple(map(ceil_div, self.arrays[0].shape, steps))
        return self._replace(arrays=[array.slice((0,) * 5, shape, steps) for array in self.arrays])

    def stage(self, patch: Patch, dtype: np.dtype) -> Call:
        """The call that fills the patch."""
        array = self.arrays[0]
        if self.prologue:
            rows = tuple(stride // array.shape[-1] for stride in array.strides)
            arguments = patch.box.arguments(array.shape, rows, patch.pitches)
            return Call(Stage(dtype, "prologue"), {**arguments, "prologue": self.prologue})
        arguments = patch.box.arguments(array.shape, array.strides, patch.pitches)
        arguments.update(images=array.address, channel_stride=array.strides[-1])
        return Call(Stage(dtype, "planes" if _is_planar(array) else "pixels"), arguments)

    def spans(self, box: Box, is_next: bool) -> list[dict[str, Any]]:
        """The arguments of `QueueSpan` for the pixels that a piece, or the one after it, is the first to touch."""
        return [_span(array, box, is_next) for array in self.arrays]


def _is_planar(place: Strided) -> bool:
    return place.shape[-1] > 1 and place.strides[-1] != 1


def _span(array: Strided, box: Box, is_next: bool) -> dict[str, Any]:
    strides = [stride * array.dtype.itemsize for stride in array.strides]
    axis = max(axis for axis, step in enumerate(box.steps) if step)
    chunk_step, band_step = box.steps[0] * strides[0], box.steps[axis] * strides[axis] if axis else 0
    start = (box.starts[axis] + box.extents[axis]) * strides[axis] if is_next else 0
    if _is_planar(array):  # Each band fetches its share of the next image.
        start, band_step = chunk_step, band_step * array.shape[-1]
    return {
        "start": array.address._replace(offset=array.address.offset + start),
        "chunk_step": chunk_step,
        "band_step": band_step,
        "bytes": max(0, band_step or chunk_step),
    }
