"""Primitives that only rearrange: views, which cost nothing, and the two that assemble a tensor from pieces."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder.errors import ShapeError
from netbuilder.graph.sizes import derive, is_free, is_identical, whole_sizes
from netbuilder.graph.sources import Constant, constant, valid_shape
from netbuilder.graph.tensor import Primitive, Shape, Tensor, normalize_axis

_ENDLESS = 2**62  # Imported models say "to the end" with the greatest integer.


@dataclass(frozen=True)
class View(Primitive):
    """The elements of the one input, under other indices."""

    is_view = True


@dataclass(frozen=True)
class Reshape(View):
    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        return arrays[0].reshape(node.shape)

    def gradient(self, node: Tensor, dy: Tensor, /) -> list[Tensor]:
        return [reshape(dy, node.inputs[0].shape)]


@dataclass(frozen=True)
class Transpose(View):
    axes: tuple[int, ...]

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        return arrays[0].transpose(self.axes)

    def gradient(self, node: Tensor, dy: Tensor, /) -> list[Tensor]:
        return [transpose(dy, inverse(self.axes))]


@dataclass(frozen=True)
class Broadcast(View):
    """Repeats axes of size 1. The input has the same rank, or is a scalar."""

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        return np.broadcast_to(arrays[0], node.shape)

    def gradient(self, node: Tensor, dy: Tensor, /) -> list[Tensor]:
        return [sum_to(dy, node.inputs[0].shape)]


@dataclass(frozen=True)
class Slice(View):
    starts: tuple[int, ...]
    steps: tuple[int, ...]

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        return arrays[0][_slices(self.starts, self.steps, node.shape)]

    def gradient(self, node: Tensor, dy: Tensor, /) -> list[Tensor]:
        return [embed(dy, node.inputs[0].shape, self.starts, self.steps)]


@dataclass(frozen=True)
class Embed(Primitive):
    """The inverse of `Slice`: puts the first input into a tensor that the second, a scalar, fills."""

    starts: tuple[int, ...]
    steps: tuple[int, ...]

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        x, fill = arrays
        result = np.full(node.shape, fill)
        result[_slices(self.starts, self.steps, x.shape)] = x
        return result

    def gradient(self, node: Tensor, dy: Tensor, /) -> list[Tensor | None]:
        return [Tensor(Slice(self.starts, self.steps), [dy], node.inputs[0].shape, dy.dtype), None]


@dataclass(frozen=True)
class Concatenate(Primitive):
    axis: int

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        return np.concatenate(arrays, self.axis)

    def gradient(self, node: Tensor, dy: Tensor, /) -> list[Tensor]:
        return split(dy, [x.shape[self.axis] for x in node.inputs], self.axis)


def _slices(starts: Sequence[int], steps: Sequence[int], shape: Shape) -> tuple[slice, ...]:
    stops = (start + step * size for start, step, size in zip(starts, steps, shape, strict=True))
    return tuple(slice(a, b if b >= 0 else None, c) for a, b, c in zip(starts, stops, steps, strict=True))


def inverse(axes: Sequence[int]) -> tuple[int, ...]:
    """The permutation that undoes `axes`."""
    return tuple(axes) if len(axes) < 3 else tuple(sorted(range(len(axes)), key=axes.__getitem__))


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """The same elements in row-major order; one size may be -1."""
    sizes = whole_sizes(shape)
    if len(sizes) == x.ndim and sizes == x.shape:
        return x
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known > 0:
        sizes = tuple(x.size // known if size == -1 else size for size in sizes)
    if math.prod(sizes) != x.size or any(size < 0 for size in sizes):
        raise ShapeError(f"cannot reshape {x.shape}, which has {x.size} elements, to {tuple(shape)}")
    return x if len(sizes) == x.ndim and sizes == x.shape else Tensor(Reshape(), [x], sizes, x.dtype)


def expand_dims(x: Tensor, axis: int) -> Tensor:
    """`x` with a new axis of size 1."""
    axis = normalize_axis(axis, x.ndim + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """`x` with its axes in the given order, or else reversed."""
    order = tuple(reversed(range(x.ndim))) if axes is None else tuple(normalize_axis(a, x.ndim) for a in axes)
    if sorted(order) != list(range(x.ndim)):
        raise ShapeError(f"the axes {order} are not a permutation of those of the shape {x.shape}")
    if order == tuple(range(x.ndim)):
        return x
    return Tensor(Transpose(order), [x], tuple(x.shape[axis] for axis in order), x.dtype)


def moveaxis(x: Tensor, source: int, destination: int) -> Tensor:
    """`x` with one axis in another place."""
    order = list(range(x.ndim))
    order.insert(normalize_axis(destination, x.ndim), order.pop(normalize_axis(source, x.ndim)))
    return transpose(x, order)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape to which all these broadcast."""
    rank = max(map(len, shapes))
    if min(map(len, shapes)) == rank and shapes.count(shapes[0]) == len(shapes):
        return shapes[0]
    result = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise ShapeError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast together")
    return tuple(result)


def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x` repeated along new leading axes and along those of size 1. It takes no memory."""
    if x.ndim == len(shape) and x.shape == shape:
        return x
    sizes = valid_shape(shape)
    if x.ndim:
        if broadcast_shapes(x.shape, sizes) != sizes:
            raise ShapeError(f"cannot broadcast {x.shape} to {sizes}")
        x = reshape(x, (1,) * (len(sizes) - x.ndim) + x.shape)
    return x if x.shape == sizes else Tensor(Broadcast(), [x], sizes, x.dtype)


def sum_to(x: Tensor, shape: Shape) -> Tensor:
    """Undo a broadcast from `shape`, by summing."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    return x.sum([axis for axis, size in enumerate(padded) if size != x.shape[axis]], keepdims=True).reshape(shape)


def index(x: Tensor, key: Any) -> Tensor:
    """NumPy's basic indexing: integers, slices, None and one Ellipsis."""
    items = list(key) if isinstance(key, tuple) else [key]
    named = sum(item is not None and item is not Ellipsis for item in items)
    if named > x.ndim:
        raise ShapeError(f"{named} indices are too many for the shape {x.shape}")
    gap = next((i for i, item in enumerate(items) if item is Ellipsis), len(items))
    items[gap : gap + 1] = [slice(None)] * (x.ndim - named)
    spans: list[tuple[int, int, int]] = []
    shape = []
    for item in items:
        if item is None:
            shape.append(1)
            continue
        size = x.shape[len(spans)]
        if isinstance(item, slice):
            spans.append(_span(item, size))
            shape.append(spans[-1][2])
        elif isinstance(item, int | np.integer) and -size <= item < size:
            spans.append((whole_sizes([item + size if item < 0 else item])[0], 1, 1))
        else:
            raise ShapeError(f"{item!r} is not an index into an axis of size {size}")
    starts, steps, counts = zip(*spans, strict=True) if spans else ((), (), ())
    if not is_identical(counts, x.shape) or any(step != 1 and count > 1 for _, step, count in spans):
        x = Tensor(Slice(starts, steps), [x], counts, x.dtype)
    return reshape(x, shape)


def _span(item: slice, size: int) -> tuple[int, int, int]:
    """The first index, the step and the number of the elements that `item` picks."""
    if not is_free(item.start, item.stop, size):
        picked = range(size)[item] or range(0)
        return picked.start, picked.step, len(picked)
    step = range(0)[:: item.step].step
    least, most = (0, size) if step > 0 else (-1, size - 1)

    free: Any = next(x for x in (size, item.start, item.stop) if is_free(x))
    pick: Any = derive if free.sizes.clips_in_expressions else lambda choose, a, b: choose(a, b)

    def clipped(bound: int | None, default: int) -> int:
        if bound is None:
            return default
        bound = bound if is_free(bound) and isinstance(bound, int) else operator.index(bound)
        return pick(max, bound + size, least) if bound < 0 else most if bound >= _ENDLESS else pick(min, bound, most)

    start, stop = clipped(item.start, least if step > 0 else most), clipped(item.stop, most if step > 0 else least)
    count = (stop - start + step - 1) // step if step > 0 else (start - stop - step - 1) // -step
    return (start, step, pick(max, count, 0)) if pick is derive or count > 0 else (0, 1, 0)


def slice_axis(x: Tensor, axis: int, start: int | None, stop: int | None, step: int | None = None) -> Tensor:
    """`x[start:stop:step]` along one axis."""
    return x[(slice(None),) * normalize_axis(axis, x.ndim) + (slice(start, stop, step),)]


def flip(x: Tensor, axis: int) -> Tensor:
    """`x` in reverse order along an axis."""
    return slice_axis(x, axis, None, None, -1)


def split(x: Tensor, sizes: Sequence[int], axis: int = 0) -> list[Tensor]:
    """Consecutive pieces of the given sizes along `axis`."""
    if sum(sizes) != x.shape[normalize_axis(axis, x.ndim)] or any(size < 0 for size in sizes):
        raise ShapeError(f"cannot split axis {axis} of {x.shape} into the sizes {list(sizes)}")
    ends = itertools.accumulate(whole_sizes(sizes))
    return [slice_axis(x, axis, end - size, end) for size, end in zip(sizes, ends, strict=True)]


def embed(x: Tensor, shape: Shape, starts: Sequence[int], steps: Sequence[int], fill: float = 0) -> Tensor:
    """A tensor of `shape` that holds `fill`, and x[i] at starts + i * steps."""
    for size, limit, start, step in zip(x.shape, shape, starts, steps, strict=True):
        if size and not (step and 0 <= start < limit and 0 <= start + (size - 1) * step < limit):
            raise ShapeError(f"{x.shape} does not fit into {shape} at {tuple(starts)} with steps {tuple(steps)}")
    return Tensor(Embed(tuple(starts), tuple(steps)), [x, constant(fill, x.dtype)], valid_shape(shape), x.dtype)


def pad(x: Tensor, widths: Sequence[tuple[int, int]], fill: float = 0) -> Tensor:
    """Add (before, after) elements of `fill` to each axis."""
    if len(widths) != x.ndim or any(width < 0 for pair in widths for width in pair):
        raise ShapeError(f"cannot pad {x.shape} by {list(widths)}: each axis needs two widths of zero or more")
    shape = tuple(size + before + after for size, (before, after) in zip(x.shape, widths, strict=True))
    return x if shape == x.shape else embed(x, shape, [before for before, _ in widths], [1] * x.ndim, fill)


def concatenate(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """The parts joined along an axis that they have."""
    if not parts:
        raise ShapeError("there is nothing to concatenate")
    first = parts[0]
    axis = normalize_axis(axis, first.ndim)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for x in parts:
        if (x.ndim, x.shape[:axis], x.shape[axis + 1 :], x.dtype) != (first.ndim, before, after, first.dtype):
            raise ShapeError(f"cannot concatenate {first.dtype} {first.shape} and {x.dtype} {x.shape} on axis {axis}")
    shape = (*before, sum(x.shape[axis] for x in parts), *after)
    return first if len(parts) == 1 else Tensor(Concatenate(axis), parts, shape, first.dtype)


def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """The parts, which have one shape, joined along a new axis."""
    return concatenate([expand_dims(x, axis) for x in parts], axis)


def scalar_value(x: Tensor) -> Any:
    """The number that `x` holds everywhere if it is a broadcast constant, else None."""
    while isinstance(x.primitive, View):
        x = x.inputs[0]
    return _number(x.primitive.data, x.dtype) if isinstance(x.primitive, Constant) and x.size == 1 else None


@functools.lru_cache(256)
def _number(data: bytes, dtype: np.dtype) -> Any:
    return np.frombuffer(data, dtype).item()
