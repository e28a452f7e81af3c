"""Operators that pad, resize and rearrange images."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.graph.sizes import is_free
from netbuilder.ops.checks import require_at_least, require_floats, require_rank, require_size, sized
from netbuilder.ops.layout import Order, from_channels_last, per_channel, to_channels_last
from netbuilder.ops.registry import OpContext, operator
from netbuilder.ops.signatures import argument_group
from netbuilder.ops.window_arguments import Padding


@operator("NCHW2NHWC")
def nchw_to_nhwc(x: Tensor) -> Tensor:
    """Moves the channels from the second axis to the last."""
    require_rank(x, "The image", 3)
    return to_channels_last(x, "NCHW")


@operator("NHWC2NCHW")
def nhwc_to_nchw(x: Tensor) -> Tensor:
    """Moves the channels from the last axis to the second."""
    require_rank(x, "The image", 3)
    return from_channels_last(x, "NCHW")


@operator("ChannelShuffle", ignored=("kernel",))
def channel_shuffle(x: Tensor, *, group: int = 1, order: Order = "NCHW") -> Tensor:
    """Interleaves the channels of the groups."""
    image = to_channels_last(x, order)
    channels = image.shape[-1]
    if group < 1 or channels % group:
        raise ShapeError(f"{channels} channel(s) do not divide into {group} groups.")
    return from_channels_last(image.reshape(*image.shape[:-1], group, channels // group).T.reshape(image.shape), order)


def _extended(image: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    size = image.shape[axis]
    if size < 1 or (mode == "reflect" and max(before, after) >= size):
        raise ShapeError(f"An axis of size {size} is too short to pad by {max(before, after)} in the mode {mode!r}.")
    if mode == "reflect":
        head, tail = g.slice_axis(image, axis, 1, before + 1), g.slice_axis(image, axis, size - 1 - after, size - 1)
        return g.concatenate([g.flip(head, axis), image, g.flip(tail, axis)], axis)
    head, tail = (
        g.broadcast_to(
            g.slice_axis(image, axis, edge, edge + 1), (*image.shape[:axis], width, *image.shape[axis + 1 :])
        )
        for edge, width in ((0, before), (size - 1, after))
    )
    return g.concatenate([head, image, tail], axis)


@operator("PadImage", ignored=("kernel",))
@argument_group("padding", Padding)
def pad_image(
    x: Tensor, *, mode: Literal["constant", "reflect", "edge"] = "constant", value: float = 0.0, padding: Padding
) -> Tensor:
    """Pads height and width with a constant, a mirror image or the edge. A negative pad crops."""
    require_rank(x, "The image", 4, 4)
    image = to_channels_last(x, padding.order)
    for axis, (before, after) in enumerate(padding.given_pads(2), start=1):
        (size,) = require_size([image.shape[axis] + before + after])
        widths = max(before, 0), max(after, 0)
        if mode == "constant":
            image = g.pad(image, [widths if each == axis else (0, 0) for each in range(4)], value)
        elif any(widths):
            image = _extended(image, axis, *widths, mode)
        image = g.slice_axis(image, axis, max(-before, 0), max(-before, 0) + size)
    return from_channels_last(image, padding.order)


def _resized(x: Tensor, order: Order, scales: Sequence[float], along: Callable[[Tensor, int, float], Tensor]) -> Tensor:
    require_rank(x, "The image", len(scales) + 2, len(scales) + 2)
    if not all(0 < scale < 2**20 for scale in scales):
        raise ArgumentError(f"Each scale must be positive and finite, but they are {list(scales)}.")
    image = to_channels_last(x, order)
    for axis, scale in enumerate(scales, start=1):
        image = along(image, axis, scale)
    return from_channels_last(image, order)


def _scaled(size: int, scale: float) -> int:
    """Caffe2 multiplies in float32, which decides where a product such as 10 * 0.7 is cut off."""
    if is_free(size) and float(scale).is_integer():
        return size * int(scale)
    return g.derive(lambda size: int(np.float32(size) * np.float32(scale)), size)


def _nearest(image: Tensor, axis: int, scale: float) -> Tensor:
    size, head, tail = image.shape[axis], image.shape[:axis], image.shape[axis + 1 :]
    if scale.is_integer():
        repeated = g.broadcast_to(g.expand_dims(image, axis + 1), require_size((*head, size, int(scale), *tail)))
        return repeated.reshape(*head, size * int(scale), *tail)
    sources = (g.arange(_scaled(size, scale), np.float32) / scale).astype(np.int32)
    return g.gather(image, g.minimum(sources, size - 1), axis)


def _linear(image: Tensor, axis: int, scale: float) -> Tensor:
    size, count = image.shape[axis], _scaled(image.shape[axis], scale)
    places = g.arange(count, image.dtype) * ((size - 1) / max(count - 1, 1))
    low = g.minimum(places.astype(np.int32), size - 1)
    share = (places - low.astype(image.dtype)).reshape(count, *(1,) * (image.ndim - 1 - axis))
    return g.gather(image, low, axis) * (1 - share) + g.gather(image, g.minimum(low + 1, size - 1), axis) * share


def _two_scales(given: Tensor | None, height: float, width: float, op: OpContext) -> list[float]:
    if given is None:
        return [height, width]
    return [float(scale) for scale in op.value(sized(given, "The scales of height and width", 2))]


@operator("ResizeNearest", differentiable=(0,))
def resize_nearest(
    x: Tensor,
    scales: Tensor | None = None,
    *,
    height_scale: float = 1.0,
    width_scale: float = 1.0,
    order: Order = "NCHW",
    op: OpContext,
) -> Tensor:
    """Resizes by repeating or dropping pixels. The scales may be an input."""
    return _resized(x, order, _two_scales(scales, height_scale, width_scale, op), _nearest)


@operator("ResizeNearest3D")
def resize_nearest_3d(
    x: Tensor,
    *,
    temporal_scale: float = 1.0,
    height_scale: float = 1.0,
    width_scale: float = 1.0,
    order: Order = "NCHW",
) -> Tensor:
    """ResizeNearest for volumes and videos."""
    return _resized(x, order, (temporal_scale, height_scale, width_scale), _nearest)


@operator("UpsampleBilinear", differentiable=(0,))
def upsample_bilinear(
    x: Tensor, scales: Tensor | None = None, *, height_scale: float = 1.0, width_scale: float = 1.0, op: OpContext
) -> Tensor:
    """Resizes by linear interpolation, with the corners aligned. The scales may be an input."""
    require_floats(x)
    return _resized(x, "NCHW", _two_scales(scales, height_scale, width_scale, op), _linear)


@operator("SpaceToBatch")
@argument_group("padding", Padding)
def space_to_batch(x: Tensor, *, block_size: int = 2, padding: Padding) -> Tensor:
    """Pads, then makes an image of the pixels at each place in a block."""
    require_rank(x, "The image", 4, 4)
    require_at_least(1, block_size=block_size)
    image = g.pad(to_channels_last(x, padding.order), [(0, 0), *padding.given_pads(2), (0, 0)])
    batch, height, width, channels = image.shape
    if height % block_size or width % block_size:
        raise ShapeError(f"The padded size {(height, width)} does not divide into blocks of {block_size}.")
    height, width = height // block_size, width // block_size
    blocks = image.reshape(batch, height, block_size, width, block_size, channels).transpose(2, 4, 0, 1, 3, 5)
    return from_channels_last(blocks.reshape(batch * block_size**2, height, width, channels), padding.order)


@operator("BatchToSpace")
@argument_group("padding", Padding)
def batch_to_space(x: Tensor, *, block_size: int = 2, padding: Padding) -> Tensor:
    """The inverse of SpaceToBatch."""
    require_rank(x, "The image", 4, 4)
    require_at_least(1, block_size=block_size)
    image = to_channels_last(x, padding.order)
    batch, height, width, channels = image.shape
    if batch % block_size**2:
        raise ShapeError(f"{batch} image(s) do not fill blocks of {block_size} by {block_size}.")
    batch //= block_size**2
    blocks = image.reshape(block_size, block_size, batch, height, width, channels).transpose(2, 3, 0, 4, 1, 5)
    image = blocks.reshape(batch, height * block_size, width * block_size, channels)
    for axis, (before, after) in enumerate(padding.given_pads(2), start=1):
        image = g.split(image, [before, image.shape[axis] - before - after, after], axis)[1]
    return from_channels_last(image, padding.order)


@operator("IntegralImage")
def integral_image(x: Tensor) -> Tensor:
    """The sum of all pixels above and left of each corner between pixels."""
    require_rank(x, "The image", 4, 4)
    return g.pad(g.cumsum(g.cumsum(x, 3), 2), [(0, 0), (0, 0), (1, 0), (1, 0)])


@operator("NormalizePlanarYUV")
def normalize_planar_yuv(x: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    """(x - mean) / deviation for each channel."""
    require_floats(x)
    return (x - per_channel(mean, "The mean", x, "NCHW")) / per_channel(deviation, "The deviation", x, "NCHW")
