"""ONNX's convolutions and pools. Their images have the channels first."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ShapeError
from netbuilder.graph import Tensor
from netbuilder.graph.windows import Window
from netbuilder.ops.element_types import widened
from netbuilder.ops.onnx.table import defines
from netbuilder.ops.registry import OpContext

Sizes = Sequence[int]
AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def _last(x: Tensor) -> Tensor:
    return g.moveaxis(x if x.dtype in (np.float32, np.float64) else x.astype(np.float32), 1, -1)


def _first(y: Tensor, like: Tensor) -> Tensor:
    return g.moveaxis(y, -1, 1).astype(like.dtype)


def _spans(window: Window) -> list[int]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(window.kernel, window.dilations, strict=True)]


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    return (total // 2, total - total // 2) if auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)


def _window(x: Tensor, kernel: Sizes, strides: Sizes, pads: Sizes, dilations: Sizes, auto_pad: str) -> Window:
    pairs = list(zip(pads[: len(kernel)], pads[len(kernel) :], strict=True)) if pads else 0
    window = Window.of(kernel, strides or 1, pairs, dilations or 1)
    if auto_pad.startswith("SAME"):
        axes = zip(x.shape[2:], window.strides, _spans(window), strict=True)
        pairs = [_halves(max(0, (n - 1) // stride * stride + span - n), auto_pad) for n, stride, span in axes]
    return Window.of(kernel, window.strides, pairs, window.dilations)


def _filters(w: Tensor, kernel_shape: Sizes) -> Tensor:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ShapeError(f"kernel_shape is {list(kernel_shape)}, but the filters are {w.shape}")
    return widened(w).transpose(*range(2, w.ndim), 1, 0)


@defines("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    /,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    window = _window(x, w.shape[2:], strides, pads, dilations, auto_pad)
    y = g.conv(_last(x), _filters(w, kernel_shape), window.strides, window.pads, window.dilations, group)
    return _first(y if bias is None else y + widened(bias), x)


@defines("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    /,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    """The whole spread is computed, and then cut or padded to size."""
    window = _window(x, w.shape[2:], strides, pads, dilations, "NOTSET")
    spread = [(n - 1) * s + span for n, s, span in zip(x.shape[2:], window.strides, _spans(window), strict=True)]
    y = g.conv_transpose(_last(x), _filters(w, kernel_shape), spread, window.strides, 0, window.dilations, group)
    for axis, size in enumerate(spread):
        full, (before, after) = size + (output_padding[axis] if output_padding else 0), window.pads[axis]
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - len(spread)] if output_shape else x.shape[2 + axis] * window.strides[axis]
            before, after = _halves(full - wanted, auto_pad) if full >= wanted else (0, full - wanted)
        y = g.pad(y, [(0, max(0, full - after - size) * (a == axis + 1)) for a in range(y.ndim)])
        y = g.slice_axis(y, axis + 1, before, full - after)
    return _first(y if bias is None else y + widened(bias), x)


def _rounded_up(x: Tensor, window: Window) -> tuple[tuple[int, int], ...]:
    """Pads that let a last, partial window count, unless it would start beyond the image."""
    pads = []
    for n, stride, span, (before, after) in zip(x.shape[2:], window.strides, _spans(window), window.pads, strict=True):
        start = -(-(n + before + after - span) // stride) * stride
        pads.append((before, after if start >= n + before else start + span - n - before))
    return tuple(pads)


@defines("MaxPool")
def max_pool(
    x: Tensor,
    /,
    kernel_shape: Sizes,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    storage_order: int = 0,
    strides: Sizes = (),
    *,
    op: OpContext,
) -> list[Tensor]:
    window = _window(x, kernel_shape, strides, pads, dilations, auto_pad)
    window = Window.of(
        window.kernel, window.strides, _rounded_up(x, window) if ceil_mode else window.pads, window.dilations
    )
    y = g.moveaxis(g.max_pool(_last(x), window.kernel, window.strides, window.pads, window.dilations), -1, 1)
    return [y.astype(x.dtype), *([_winners(x.astype(y.dtype), y, window, storage_order)] if op.outputs[1:] else [])]


def _winners(x: Tensor, y: Tensor, window: Window, is_column_major: int) -> Tensor:
    """The flat position in `x` of the first maximum of each window."""
    order = (0, 1, *reversed(range(2, x.ndim))) if is_column_major else tuple(range(x.ndim))
    positions = g.arange(x.size, np.int64).reshape([x.shape[axis] for axis in order]).transpose(order)
    widths = [(0, 0), (0, 0), *window.pads]
    values, positions = g.pad(x, widths, math.nan), g.pad(positions, widths)
    winners = g.full(y.shape, 0, np.int64)
    for tap in reversed(list(itertools.product(*map(range, window.kernel)))):
        axes = zip(tap, window.dilations, window.strides, y.shape[2:], strict=True)
        place = (..., *(slice(i * d, i * d + (n - 1) * s + 1, s) for i, d, s, n in axes))
        winners = g.where(g.equal(values[place], y), positions[place], winners)
    return winners


@defines("AveragePool")
def average_pool(
    x: Tensor,
    /,
    kernel_shape: Sizes,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    window, image = _window(x, kernel_shape, strides, pads, dilations, auto_pad), _last(x)
    outer = _rounded_up(x, window) if ceil_mode else window.pads
    if count_include_pad:
        image = g.pad(image, [(0, 0), *window.pads, (0, 0)])
        outer = tuple((0, whole - given) for (_, whole), (_, given) in zip(outer, window.pads, strict=True))
    return _first(g.average_pool(image, window.kernel, window.strides, outer, window.dilations), x)


@defines("GlobalAveragePool")
def global_average_pool(x: Tensor, /) -> Tensor:
    return widened(x).mean(range(2, x.ndim), keepdims=True).astype(x.dtype)


@defines("GlobalMaxPool")
def global_max_pool(x: Tensor, /) -> Tensor:
    return x.max(range(2, x.ndim), keepdims=True)
