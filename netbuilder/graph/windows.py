"""Convolution and pooling over any number of spatial axes. Images are [batch, *space, channels]."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder.errors import ShapeError
from netbuilder.graph.elementwise import equal, maximum, where
from netbuilder.graph.reference import evaluate
from netbuilder.graph.sizes import is_free, whole_sizes
from netbuilder.graph.sources import arange, constant, zeros_like
from netbuilder.graph.tensor import Primitive, Shape, Tensor
from netbuilder.graph.views import embed

Sizes = int | Sequence[int]
Pads = int | Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Window:
    """How a kernel slides over the spatial axes."""

    kernel: Shape
    strides: Shape
    pads: tuple[tuple[int, int], ...]
    dilations: Shape

    @classmethod
    def of(cls, kernel: Sequence[int], strides: Sizes = 1, pads: Pads = 0, dilations: Sizes = 1) -> Window:
        def each(sizes: Sizes) -> Shape:
            return (sizes,) * len(kernel) if isinstance(sizes, int) else whole_sizes(sizes)

        pairs = [(pads, pads)] * len(kernel) if isinstance(pads, int) else pads
        window = cls(each(kernel), each(strides), tuple((a, b) for a, b in map(whole_sizes, pairs)), each(dilations))
        if not kernel or any(len(v) != len(kernel) for v in (window.strides, window.pads, window.dilations)):
            raise ShapeError(f"{window} needs a size, a stride, two pads and a dilation for each spatial axis")
        if any(n < 1 for n in window.kernel + window.strides + window.dilations) or any(
            a < 0 or b < 0 for a, b in window.pads
        ):
            raise ShapeError(f"{window} needs sizes, strides and dilations of 1 or more, and no negative pad")
        return window

    def output_space(self, image: Shape) -> Shape:
        """The spatial sizes of the result for an image of the shape `image`; they round down."""
        if len(image) != len(self.kernel) + 2:
            raise ShapeError(f"a kernel of {self.kernel} needs an input of {len(self.kernel) + 2} dimensions")
        axes = zip(image[1:-1], self.kernel, self.strides, self.pads, self.dilations, strict=True)
        space = tuple((n + sum(pads) - (k - 1) * d - 1) // s + 1 for n, k, s, pads, d in axes)
        if any(size < 1 for size in space):
            raise ShapeError(f"a kernel of {self.kernel} does not fit in an image of {image[1:-1]} with its padding")
        return space

    def taps(self, image: Shape) -> Iterator[tuple[Shape, tuple[slice, ...], tuple[slice, ...]]]:
        """For each place in the kernel: that place, the inputs that it meets, and the outputs that they go to."""
        space = self.output_space(image)
        for tap in itertools.product(*map(range, self.kernel)):
            inputs, outputs = [slice(None)], [slice(None)]
            for axis, stride in enumerate(self.strides):
                shift = tap[axis] * self.dilations[axis] - self.pads[axis][0]
                first = max(0, -(shift // stride))
                end = max(first, min(space[axis], -((shift - image[axis + 1]) // stride)))
                inputs.append(slice(first * stride + shift, end * stride + shift, stride))
                outputs.append(slice(first, end))
            yield tap, tuple(inputs), tuple(outputs)


@dataclass(frozen=True)
class _Convolution(Primitive):
    window: Window
    groups: int

    def _grouped(self, array: np.ndarray) -> np.ndarray:
        """[..., groups * c] as [groups, rows, c]."""
        rows = math.prod(array.shape[:-1])
        return array.reshape(rows, self.groups, array.shape[-1] // self.groups).transpose(1, 0, 2)

    def _forward(self, x: Tensor, w: Tensor, like: Tensor) -> Tensor:
        return Tensor(Conv(self.window, self.groups), [x, w], like.shape, like.dtype)

    def _to_input(self, dy: Tensor, w: Tensor, like: Tensor) -> Tensor:
        return Tensor(ConvInputGradient(self.window, self.groups), [dy, w], like.shape, like.dtype)

    def _to_filter(self, x: Tensor, dy: Tensor, like: Tensor) -> Tensor:
        return Tensor(ConvFilterGradient(self.window, self.groups), [x, dy], like.shape, like.dtype)


@dataclass(frozen=True)
class Conv(_Convolution):
    """An image and filters of [*kernel, input channels / groups, output channels]."""

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        x, w = arrays
        y = np.zeros(node.shape, node.dtype)
        for tap, source, target in self.window.taps(x.shape):
            product = self._grouped(x[source]) @ self._grouped(w[tap])
            y[target] += product.transpose(1, 0, 2).reshape(y[target].shape)
        return y

    def gradient(self, node: Tensor, dy: Tensor, /) -> list[Tensor]:
        x, w = node.inputs
        return [self._to_input(dy, w, x), self._to_filter(x, dy, w)]


@dataclass(frozen=True)
class ConvInputGradient(_Convolution):
    """From the output's gradient and the filters; this is also the transposed convolution."""

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        dy, w = arrays
        dx = np.zeros(node.shape, node.dtype)
        for tap, source, target in self.window.taps(dx.shape):
            product = self._grouped(dy[target]) @ self._grouped(w[tap]).transpose(0, 2, 1)
            dx[source] += product.transpose(1, 0, 2).reshape(dx[source].shape)
        return dx

    def gradient(self, node: Tensor, dy: Tensor, /) -> list[Tensor]:
        x, w = node.inputs
        return [self._forward(dy, w, x), self._to_filter(dy, x, w)]


@dataclass(frozen=True)
class ConvFilterGradient(_Convolution):
    """From the image and the output's gradient."""

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        x, dy = arrays
        dw = np.zeros(node.shape, node.dtype)
        for tap, source, target in self.window.taps(x.shape):
            product = self._grouped(x[source]).transpose(0, 2, 1) @ self._grouped(dy[target])
            dw[tap] = product.transpose(1, 0, 2).reshape(dw[tap].shape)
        return dw

    def gradient(self, node: Tensor, dw: Tensor, /) -> list[Tensor]:
        x, dy = node.inputs
        return [self._to_input(dy, dw, x), self._forward(x, dw, dy)]


@dataclass(frozen=True)
class Pool(Primitive):
    """The max or sum of each window. Padding takes no part."""

    window: Window
    kind: str

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        (x,) = arrays
        start, combine = (-np.inf, np.maximum) if self.kind == "max" else (0.0, np.add)
        y = np.full(node.shape, start, node.dtype)
        for _, source, target in self.window.taps(x.shape):
            y[target] = combine(y[target], x[source])
        return y

    def gradient(self, node: Tensor, dy: Tensor, /) -> list[Tensor]:
        (x,) = node.inputs
        inputs = [dy, x, node] if self.kind == "max" else [dy]
        return [Tensor(PoolGradient(self.window, self.kind), inputs, x.shape, x.dtype)]


@dataclass(frozen=True)
class PoolGradient(Primitive):
    """Inputs: dy, and for max also x and y. Of tied maxima only the first gets the gradient."""

    window: Window
    kind: str

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        dy = arrays[0]
        dx = np.zeros(node.shape, node.dtype)
        unclaimed = np.ones(dy.shape, bool)
        for _, source, target in self.window.taps(dx.shape):
            wins: Any = True
            if self.kind == "max":
                x, y = arrays[1][source], arrays[2][target]
                wins = unclaimed[target] & ((x == y) | np.isnan(x))
                unclaimed[target] &= ~wins
            dx[source] += np.where(wins, dy[target], 0)
        return dx

    def gradient(self, node: Tensor, seed: Tensor, /) -> list[Tensor | None]:
        dy = node.inputs[0]
        if self.kind != "max":
            return [Tensor(Pool(self.window, self.kind), [seed], dy.shape, dy.dtype)]
        _, x, y = node.inputs
        picked = zeros_like(dy)
        for _, source, target in reversed(list(self.window.taps(x.shape))):
            place = dy.shape, [each.start or 0 for each in target] + [0], [1] * dy.ndim
            picked = where(equal(embed(x[source], *place, fill=math.nan), y), embed(seed[source], *place), picked)
        return [picked, None, None]


def _require_floats(*tensors: Tensor) -> None:
    types = [x.dtype for x in tensors]
    if len(set(types)) > 1 or types[0] not in (np.float32, np.float64):
        raise ShapeError(f"the inputs must all be float32 or all float64, not {' and '.join(map(str, types))}")


def _filter_window(w: Tensor, strides: Sizes, pads: Pads, dilations: Sizes, groups: int) -> Window:
    if w.ndim < 3:
        raise ShapeError(f"filters need three dimensions or more, not {w.ndim}")
    if groups < 1 or w.shape[-1] % groups:
        raise ShapeError(f"{w.shape[-1]} filters do not divide into {groups} groups")
    return Window.of(w.shape[:-2], strides, pads, dilations)


def conv(x: Tensor, w: Tensor, strides: Sizes = 1, pads: Pads = 0, dilations: Sizes = 1, groups: int = 1) -> Tensor:
    """Correlate [batch, *space, c] with filters of [*kernel, c / groups, m]. `pads` holds (before, after) pairs."""
    _require_floats(x, w)
    window = _filter_window(w, strides, pads, dilations, groups)
    space = window.output_space(x.shape)
    if x.shape[-1] != w.shape[-2] * groups:
        raise ShapeError(f"the input has {x.shape[-1]} channels, but the filters are for {w.shape[-2] * groups}")
    return Tensor(Conv(window, groups), [x, w], (x.shape[0], *space, w.shape[-1]), x.dtype)


def conv_transpose(
    x: Tensor,
    w: Tensor,
    space: Sequence[int],
    strides: Sizes = 1,
    pads: Pads = 0,
    dilations: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """The adjoint of `conv` on images of the spatial sizes `space`: from [batch, ..., m] to [batch, *space, c]."""
    _require_floats(x, w)
    window = _filter_window(w, strides, pads, dilations, groups)
    shape = (*x.shape[:1], *whole_sizes(space), w.shape[-2] * groups)
    if len(shape) < 3 or any(size < 1 for size in space) or x.shape[1:] != (*window.output_space(shape), w.shape[-1]):
        raise ShapeError(f"filters of {w.shape} cannot spread an input of {x.shape} over {tuple(space)}")
    return Tensor(ConvInputGradient(window, groups), [x, w], shape, x.dtype)


def _pool(kind: str, x: Tensor, window: Window) -> Tensor:
    _require_floats(x)
    space = window.output_space(x.shape)
    if space == (1,) * len(space) and kind == "sum" and window == Window.of(x.shape[1:-1], window.strides):
        return x.sum(range(1, x.ndim - 1), keepdims=True)
    return Tensor(Pool(window, kind), [x], (x.shape[0], *space, x.shape[-1]), x.dtype)


def max_pool(x: Tensor, kernel: Sequence[int], strides: Sizes = 1, pads: Pads = 0, dilations: Sizes = 1) -> Tensor:
    """The maximum of each window of an image [batch, *space, channels]. Padding takes no part."""
    return _pool("max", x, Window.of(kernel, strides, pads, dilations))


def sum_pool(x: Tensor, kernel: Sequence[int], strides: Sizes = 1, pads: Pads = 0, dilations: Sizes = 1) -> Tensor:
    """The sum of each window of an image [batch, *space, channels]."""
    return _pool("sum", x, Window.of(kernel, strides, pads, dilations))


def average_pool(x: Tensor, kernel: Sequence[int], strides: Sizes = 1, pads: Pads = 0, dilations: Sizes = 1) -> Tensor:
    """The mean of each window, leaving the padding out."""
    window = Window.of(kernel, strides, pads, dilations)
    total = _pool("sum", x, window)
    if not any(map(any, window.pads)):
        return total * (1 / math.prod(window.kernel))
    counts = constant(1, np.int64)
    for axis, size in enumerate(x.shape[1:-1]):
        firsts = arange(total.shape[axis + 1], np.int64) * window.strides[axis] - window.pads[axis][0]
        places = firsts[:, None] + arange(window.kernel[axis], np.int64) * window.dilations[axis]
        counts = counts[..., None] * ((places >= 0) & (places < size)).astype(np.int64).sum(1)
    shares = (1 / maximum(counts, 1).astype(np.float64)).astype(x.dtype)[None, ..., None]
    return total * (shares if is_free(*x.shape[1:-1]) else constant(evaluate([shares])[0]))
