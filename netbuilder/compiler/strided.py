"""Where a tensor's elements lie in a buffer. Views only change this description."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from netbuilder.graph.sizes import is_free
from netbuilder.graph.tensor import Primitive, Shape, Tensor
from netbuilder.graph.views import Reshape, Slice, Transpose, inverse
from netbuilder.runtime.tape import Address, Buffer


@functools.lru_cache(1024)  # The layers of a deep net repeat a few shapes.
def dense_strides(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


@functools.lru_cache(1024)
def _is_packed(shape: Shape, strides: Shape) -> bool:
    return all(a == b or size == 1 for size, a, b in zip(shape, strides, dense_strides(shape), strict=True))


@functools.lru_cache(1024)
def _reshaped_strides(old_shape: Shape, old_strides: Shape, shape: Shape) -> Shape | None:
    if math.prod(old_shape) <= 1:
        return dense_strides(shape)
    axes = [(size, stride) for size, stride in zip(old_shape, old_strides, strict=True) if size != 1]
    strides, left, stride = [], 1, 1
    for size in reversed(shape):
        if size > 1 and left == 1:
            left, stride = axes.pop()
        # That a fixed width divides by a free length is a coincidence, and not worth a plan for each such length.
        while (axes and is_free(size) and not is_free(left)) or left % size:
            outer, outer_stride = axes.pop()
            if outer_stride != left * stride:
                return None
            left *= outer
        strides.append(stride)
        left, stride = left // size, stride * size
    return tuple(reversed(strides))


@functools.lru_cache(1024)
def _order(shape: Shape, strides: Shape, is_counted: bool) -> Shape:
    axes = range(len(shape))
    if 0 in strides or (not is_counted and _is_packed(shape, strides)):
        return tuple(axes)
    return tuple(sorted(axes, key=lambda axis: (-abs(strides[axis]), shape[axis] == 1)))


class Strided(NamedTuple):
    """Element i lies at offset + i . strides, counted in elements. Without a buffer, that number is its value."""

    buffer: Buffer | None
    shape: Shape
    strides: Shape
    dtype: np.dtype
    offset: int = 0

    @classmethod
    def dense(cls, buffer: Buffer | None, shape: Shape, dtype: np.dtype, order: Sequence[int] | None = None) -> Strided:
        """Packed tightly, with the axes in `order`, outermost first."""
        if order is None:
            return cls(buffer, shape, dense_strides(shape), dtype)
        return cls.dense(buffer, tuple(shape[axis] for axis in order), dtype).transpose(inverse(order))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def address(self) -> Address:
        assert self.buffer is not None
        return Address(self.buffer, self.offset * self.dtype.itemsize)

    @property
    def is_dense(self) -> bool:
        """Whether it is in memory, in row-major order, with no gaps."""
        return self.buffer is not None and _is_packed(self.shape, self.strides)

    @property
    def order(self) -> Shape:
        """The axes from outermost to innermost."""
        return _order(self.shape, self.strides, self.buffer is None)

    @property
    def signature(self) -> Shape:
        """The offset and the strides that count. It is equal for places of one shape that show the same elements."""
        return self.offset, *(0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True))

    def transpose(self, axes: Sequence[int]) -> Strided:
        if len(axes) < 2 or axes == (0, 1):
            return self
        pick = operator.itemgetter(*axes)
        return Strided(self.buffer, pick(self.shape), pick(self.strides), self.dtype, self.offset)

    def broadcast(self, shape: Shape) -> Strided:
        """From a scalar, or from the same rank."""
        if shape is self.shape or (len(shape) == len(self.shape) and all(map(operator.is_, shape, self.shape))):
            return self
        axes = zip(self.shape or (1,) * len(shape), self.strides or shape, shape, strict=True)
        strides = tuple([stride if old != 1 or new is old else 0 for old, stride, new in axes])
        return Strided(self.buffer, shape, strides, self.dtype, self.offset)

    def slice(self, starts: Sequence[int], shape: Shape, steps: Sequence[int] | None = None) -> Strided:
        offset = self.offset + sum(start * stride for start, stride in zip(starts, self.strides, strict=True))
        strides = tuple(s * step for s, step in zip(self.strides, steps or (1,) * len(shape), strict=True))
        return self._replace(shape=shape, strides=strides, offset=offset)

    def reshape(self, shape: Shape) -> Strided | None:
        """The same elements under `shape`, if strides can express that."""
        strides = _reshaped_strides(tuple(self.shape), tuple(self.strides), tuple(shape))
        return None if strides is None else Strided(self.buffer, shape, strides, self.dtype, self.offset)

    def through(self, view: Tensor) -> Strided | None:
        """The place of `view`, whose input lies here."""
        primitive = view.primitive
        if type(primitive) is Reshape:
            return self.reshape(view.shape)
        if isinstance(primitive, Transpose):
            return self.transpose(primitive.axes)
        if isinstance(primitive, Slice):
            return self.slice(primitive.starts, view.shape, primitive.steps)
        return self.broadcast(view.shape)


@dataclass(frozen=True)
class Bound(Primitive):
    """A leaf whose value is already in memory."""

    place: Strided
    is_variable = True
