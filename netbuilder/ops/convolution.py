"""Convolution in one to three dimensions, and its relatives."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.graph import Shape, Tensor
from netbuilder.graph.windows import Window as Slide
from netbuilder.ops.checks import require_at_least, require_floats, require_rank, require_shape, require_size, sized
from netbuilder.ops.layout import Order, from_channels_last, to_channels_last
from netbuilder.ops.registry import OpContext, operator
from netbuilder.ops.signatures import argument_group
from netbuilder.ops.uses import Use
from netbuilder.ops.window_arguments import DilatedWindow, Window, per_axis

# Whether there is a bias shows in the number of inputs.
_IGNORED = ("no_bias",)


def image_of(x: Tensor, order: Order, op: OpContext) -> Tensor:
    """`x` with channels last, if it has the rank that a name such as Conv2D promises."""
    least, most = (int(op.type[-2]) + 2,) * 2 if op.type.endswith(("1D", "2D", "3D")) else (3, 5)
    require_rank(x, "The input", least, most)
    return to_channels_last(x, order)


def _trained_inputs(inputs: int, arguments: Mapping[str, Any]) -> Sequence[int]:
    return (1, 2) if arguments.get("no_gradient_to_input") else (0, 1, 2)


def _filters(w: Tensor, x: Tensor, window: Window) -> Tensor:
    """Caffe2's filters as [*kernel, channels, filters]."""
    require_rank(w, f"For an input of {x.ndim} dimensions, the filters", x.ndim, x.ndim)
    filters = g.moveaxis(to_channels_last(w, window.order), 0, -1)
    if window.has_kernel and window.kernel_sizes(x.ndim - 2) != filters.shape[:-2]:
        raise ShapeError(
            f"The kernel is {window.kernel_sizes(x.ndim - 2)}, but filters of the shape {w.shape} "
            f"in the order {window.order} span {filters.shape[:-2]}."
        )
    return filters


def _finish(y: Tensor, bias: Tensor | None, order: Order) -> Tensor:
    return from_channels_last(y if bias is None else y + sized(bias, "The bias", y.shape[-1]), order)


@operator("Conv", "Conv1D", "Conv2D", "Conv3D", "ConvRelu", differentiable=_trained_inputs, ignored=_IGNORED)
@argument_group("window", DilatedWindow)
def conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    group: int = 1,
    no_gradient_to_input: bool = False,
    window: DilatedWindow,
    op: OpContext,
) -> Tensor:
    """Convolution, with groups and dilation. ConvRelu ends with a Relu."""
    image = image_of(x, window.order, op)
    filters = _filters(w, x, window)
    y = g.conv(image, filters, *window.over(image.shape[1:-1], filters.shape[:-2]), group)
    y = _finish(y, b, window.order)
    return g.relu(y) if op.type == "ConvRelu" else y


@operator("ConvTranspose", differentiable=_trained_inputs, ignored=_IGNORED)
@argument_group("window", Window)
def conv_transpose(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    group: int = 1,
    adj: int | None = None,
    adjs: Sequence[int] = (),
    adj_h: int | None = None,
    adj_w: int | None = None,
    no_gradient_to_input: bool = False,
    window: Window,
    op: OpContext,
) -> Tensor:
    """The transposed convolution. `adj` enlarges the output at its far edges."""
    image = image_of(x, window.order, op)
    filters = _filters(w, x, window)
    rank = x.ndim - 2
    strides, pads = window.stride_sizes(rank), window.given_pads(rank)
    extras = per_axis("adj", rank, 0, adj, adjs, (adj_h, adj_w))
    if not all(0 <= extra <= stride for extra, stride in zip(extras, strides, strict=True)):
        raise ArgumentError(f"Each adj must lie between 0 and the stride, but they are {extras} and {strides}.")
    axes = zip(image.shape[1:-1], filters.shape[:-2], strides, pads, extras, strict=True)
    space = [(size - 1) * stride + kernel + extra - sum(pad) for size, kernel, stride, pad, extra in axes]
    # An adj of a whole stride makes room for one more window, which is given zeros.
    more = [(0, extra // stride) for extra, stride in zip(extras, strides, strict=True)]
    y = g.conv_transpose(g.pad(image, [(0, 0), *more, (0, 0)]), filters, space, strides, pads, groups=group)
    return _finish(y, b, window.order)


def window_taps(image: Tensor, window: DilatedWindow) -> list[Tensor]:
    """For each place in the kernel, the pixels that it meets in the image, which is padded with zeros."""
    kernel = window.kernel_sizes(image.ndim - 2)
    strides, pads, dilations = window.over(image.shape[1:-1], kernel)
    space = Slide.of(kernel, strides, pads, dilations).output_space(image.shape)
    require_size((*space, *kernel))
    padded = g.pad(image, [(0, 0), *pads, (0, 0)])
    taps = []
    for tap in itertools.product(*map(range, kernel)):
        axes = zip(tap, dilations, space, strides, strict=True)
        taps.append(padded[(slice(None), *(slice(t * d, t * d + n * s, s) for t, d, n, s in axes))])
    return taps


def _patches(image: Tensor, window: DilatedWindow) -> Tensor:
    """What each window sees, as [batch, *space, features], with the features in the order of a filter's elements."""
    patches = g.stack(window_taps(image, window), -1 if window.order.upper() == "NCHW" else -2)
    return patches.reshape(*patches.shape[:-2], math.prod(patches.shape[-2:]))


@operator("Im2Col")
@argument_group("window", DilatedWindow)
def im2col(x: Tensor, *, window: DilatedWindow, op: OpContext) -> Tensor:
    """Copies each window of an image into the channels of one pixel."""
    return from_channels_last(_patches(image_of(x, window.order, op), window), window.order)


@operator("Col2Im", differentiable=(0,), uses=(Use.FLOATS, Use.SHAPE))
@argument_group("window", DilatedWindow)
def col2im(columns: Tensor, like: Tensor, *, window: DilatedWindow, op: OpContext) -> Tensor:
    """The adjoint of Im2Col: adds the windows back into an image of the second input's shape."""
    require_floats(columns)
    image = g.identity(g.full(like.shape, 0, columns.dtype))
    windows = from_channels_last(_patches(image_of(image, window.order, op), window), window.order)
    require_shape(columns, "The columns", windows.shape)
    return g.dense(g.gradients([windows], [columns], [image])[0], image)


@operator("LC", "LC1D", "LC2D", "LC3D", differentiable=_trained_inputs, ignored=_IGNORED, refused={"group": 1})
@argument_group("window", DilatedWindow)
def locally_connected(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    no_gradient_to_input: bool = False,
    window: DilatedWindow,
    op: OpContext,
) -> Tensor:
    """Like Conv, with filters of its own for each output pixel."""
    image = image_of(x, window.order, op)
    patches = _patches(image, window)
    batch, space, features = patches.shape[0], patches.shape[1:-1], patches.shape[-1]
    require_rank(w, "The filters", 2 * x.ndim - 2, 2 * x.ndim - 2)
    count, pixels = w.shape[len(space)], math.prod(space)
    require_at_least(1, filters=count)
    require_shape(w, "The filters", (*space, count, *_filter_shape(image, window)))
    y = patches.reshape(batch, pixels, features).transpose(1, 0, 2) @ w.reshape(pixels, count, features).T
    y = y.transpose(1, 0, 2).reshape(batch, *space, count)
    return from_channels_last(y if b is None else y + sized(b, "The bias", *space, count), window.order)


def _filter_shape(image: Tensor, window: Window) -> Shape:
    kernel, channels = window.kernel_sizes(image.ndim - 2), image.shape[-1]
    return (channels, *kernel) if window.order.upper() == "NCHW" else (*kernel, channels)
