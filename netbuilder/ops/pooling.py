"""Pooling in one to three dimensions."""

from __future__ import annotations

import math

from netbuilder import graph as g
from netbuilder.errors import ArgumentError
from netbuilder.graph import Shape, Tensor
from netbuilder.ops.convolution import image_of, window_taps
from netbuilder.ops.layout import from_channels_last
from netbuilder.ops.registry import OpContext, operator
from netbuilder.ops.signatures import argument_group
from netbuilder.ops.window_arguments import DilatedWindow, Pads


def _slide(image: Tensor, window: DilatedWindow, global_pooling: bool) -> tuple[Shape, Shape, Pads, Shape]:
    """The kernel, strides, pads and dilations. Global pooling overrides a given kernel, as in Caffe2."""
    space = image.shape[1:-1]
    kernel = space if global_pooling else window.kernel_sizes(len(space))
    strides, pads, dilations = window.over(space, kernel)
    if global_pooling and (any(map(any, pads)) or max(strides + dilations) > 1):
        raise ArgumentError("global_pooling covers the whole image, so leave out the pad, stride and dilation.")
    if any(max(pad) > (size - 1) * step for pad, size, step in zip(pads, kernel, dilations, strict=True) if size):
        raise ArgumentError(f"Each pad must be smaller than the kernel {kernel}, but they are {pads}.")
    return kernel, strides, pads, dilations


@operator("MaxPool", "MaxPool1D", "MaxPool2D", "MaxPool3D")
@argument_group("window", DilatedWindow)
def max_pool(x: Tensor, *, global_pooling: bool = False, window: DilatedWindow, op: OpContext) -> Tensor:
    """The maximum of each window. Padding never wins, and of tied maxima the first gets the gradient."""
    image = image_of(x, window.order, op)
    return from_channels_last(g.max_pool(image, *_slide(image, window, global_pooling)), window.order)


@operator("AveragePool", "AveragePool1D", "AveragePool2D", "AveragePool3D")
@argument_group("window", DilatedWindow)
def average_pool(
    x: Tensor, *, global_pooling: bool = False, count_include_pad: bool = False, window: DilatedWindow, op: OpContext
) -> Tensor:
    """The mean of each window; padding counts only with `count_include_pad`."""
    image = image_of(x, window.order, op)
    slide = _slide(image, window, global_pooling)
    y = g.sum_pool(image, *slide) * (1 / math.prod(slide[0])) if count_include_pad else g.average_pool(image, *slide)
    return from_channels_last(y, window.order)


@operator("LpPool")
@argument_group("window", DilatedWindow)
def lp_pool(x: Tensor, *, p: float = 2.0, global_pooling: bool = False, window: DilatedWindow, op: OpContext) -> Tensor:
    """The p-norm of each window."""
    if not p > 0:
        raise ArgumentError(f"p must be positive, not {p}.")
    image = image_of(x, window.order, op)
    total = g.sum_pool(abs(image) ** p, *_slide(image, window, global_pooling))
    # The root has no finite slope at zero, where a window after a Relu often is.
    is_zero = g.equal(total, 0)
    return from_channels_last(g.where(is_zero, 0, g.where(is_zero, 1, total) ** (1 / p)), window.order)


@operator("MaxPoolWithIndex", outputs=2)
@argument_group("window", DilatedWindow)
def max_pool_with_index(x: Tensor, *, window: DilatedWindow, op: OpContext) -> tuple[Tensor, Tensor]:
    """MaxPool, and the position of each first maximum within its flattened channel."""
    image = image_of(x, window.order, op)
    pooled = g.max_pool(image, *_slide(image, window, global_pooling=False))
    space = image.shape[1:-1]
    pixels = math.prod(space)
    # Positions count down to 1, so that the first is the greatest and the zeros of the padding lose.
    countdown = g.stack(window_taps(pixels - g.arange(pixels).reshape(1, *space, 1), window))
    values = g.stack(window_taps(image, window))
    first = g.where(g.equal(values, pooled) | g.isnan(values), countdown, 0).max(0)
    return from_channels_last(pooled, window.order), from_channels_last(pixels - first, window.order)
