"""Operators that keep the elements, and change their shape, their order or the way of their gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.checks import as_matrix, known_integer, known_integers, require_rank, require_size
from netbuilder.ops.layout import BREW_ARGUMENTS
from netbuilder.ops.registry import OpContext, operator
from netbuilder.ops.uses import Use


@operator("Reshape", outputs=2, differentiable=(0,), uses=(Use.MOVED | Use.REGROUPED, Use.EXACT))
def reshape(
    x: Tensor, new_shape: Tensor | None = None, *, shape: Sequence[int] | None = None, op: OpContext
) -> tuple[Tensor, Tensor]:
    """The same elements in a new shape, and the old shape. A size of 0 is kept from x, and one of -1 is inferred."""
    if new_shape is not None and shape is None:
        shape = known_integers(op, new_shape, "The sizes")
    elif new_shape is not None or shape is None:
        raise ArgumentError("Give the new shape either as a second input or as the argument shape.")
    if x.size:
        sizes = [x.shape[axis] if size == 0 and axis < x.ndim else size for axis, size in enumerate(shape)]
    else:  # Without elements, 0 means 0.
        sizes = [0 if size == -1 else size for size in shape] if shape.count(-1) == 1 else list(shape)
    return x.reshape(sizes), g.constant(x.shape, np.int64 if new_shape is None else new_shape.dtype)


@operator("Flatten", uses=Use.MOVED)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    """A matrix, whose rows are the axes before `axis`."""
    return as_matrix(x, axis)


@operator("FlattenToVec", uses=Use.MOVED | Use.REGROUPED)
def flatten_to_vec(x: Tensor) -> Tensor:
    """A vector of all elements."""
    return x.reshape(x.size)


def _distinct_axes(dims: Sequence[int], rank: int) -> list[int]:
    if not dims:
        raise ArgumentError("dims must name at least one axis.")
    return sorted({g.normalize_axis(axis, rank) for axis in dims})


@operator("ExpandDims", uses=Use.MOVED)
def expand_dims(x: Tensor, *, dims: Sequence[int]) -> Tensor:
    """Inserts axes of size 1, at the given places of the result."""
    for axis in _distinct_axes(dims, x.ndim + len(set(dims))):
        x = g.expand_dims(x, axis)
    return x


@operator("Squeeze", uses=Use.MOVED)
def squeeze(x: Tensor, *, dims: Sequence[int]) -> Tensor:
    """Removes the given axes, of size 1."""
    axes = _distinct_axes(dims, x.ndim)
    if any(x.shape[axis] != 1 for axis in axes):
        raise ShapeError(f"The axes {axes} of the shape {x.shape} must all have the size 1.")
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in axes])


@operator("PrependDim", uses=Use.MOVED)
def prepend_dim(x: Tensor, *, dim_size: int) -> Tensor:
    """Splits the first axis in two, the first of which has `dim_size`."""
    require_rank(x, "The input", 1)
    if dim_size < 1 or x.shape[0] % dim_size:
        raise ShapeError(f"{x.shape[0]} rows do not divide into {dim_size} parts.")
    return x.reshape(dim_size, x.shape[0] // dim_size, *x.shape[1:])


@operator("MergeDim", uses=Use.MOVED | Use.REGROUPED)
def merge_dim(x: Tensor) -> Tensor:
    """Merges the first two axes."""
    require_rank(x, "The input", 2)
    return x.reshape(math.prod(x.shape[:2]), *x.shape[2:])


@operator("ResizeLike", differentiable=(0,), uses=(Use.MOVED, Use.SHAPE))
def resize_like(x: Tensor, like: Tensor) -> Tensor:
    """x in the shape of the second input."""
    return x.reshape(like.shape)


@operator("Transpose", ignored=BREW_ARGUMENTS, uses=Use.MOVED)
def transpose(x: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    """Permutes the axes; by default, reverses them."""
    return g.transpose(x, axes or None)


@operator("Shape", differentiable=False, uses=Use.SHAPE)
def shape_(x: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    """The sizes of all axes, or of the given ones."""
    return g.constant([x.shape[g.normalize_axis(axis, x.ndim)] for axis in axes or range(x.ndim)], np.int64)


@operator("Size", differentiable=False, uses=Use.SHAPE)
def size_(x: Tensor) -> Tensor:
    """The number of elements."""
    return g.constant(x.size, np.int64)


@operator("IsEmpty", differentiable=False, uses=Use.SHAPE)
def is_empty(x: Tensor) -> Tensor:
    """Whether x has no elements."""
    return g.constant(x.size == 0)


@operator("HasElements", differentiable=False, uses=Use.SHAPE)
def has_elements(x: Tensor, *others: Tensor) -> Tensor:
    """Whether any input has elements."""
    return g.constant(any(each.size for each in (x, *others)))


def _tiled(x: Tensor, counts: Sequence[int]) -> Tensor:
    pairs = list(zip(counts, x.shape, strict=True))
    spread = require_size([each for pair in pairs for each in pair])
    copies = g.broadcast_to(x.reshape([each for size in x.shape for each in (1, size)]), spread)
    return copies.reshape([count * size for count, size in pairs])


@operator("Tile", differentiable=(0,), uses=(Use.MOVED, Use.EXACT))
def tile(
    x: Tensor, count: Tensor | None = None, along: Tensor | None = None, *, tiles: int = 1, axis: int = 0, op: OpContext
) -> Tensor:
    """Repeats x `tiles` times along `axis`. Both may be inputs instead."""
    tiles = tiles if count is None else known_integer(op, count, "The number of tiles")
    axis = g.normalize_axis(axis if along is None else known_integer(op, along, "The axis"), x.ndim)
    return _tiled(x, [tiles if each == axis else 1 for each in range(x.ndim)])


@operator("NumpyTile", differentiable=(0,), uses=(Use.MOVED, Use.EXACT))
def numpy_tile(x: Tensor, repeats: Tensor, *, op: OpContext) -> Tensor:
    """Repeats x along each axis."""
    if repeats.shape != (x.ndim,):
        raise ShapeError(f"The repeats need one value for each axis of {x.shape}, but have the shape {repeats.shape}.")
    return _tiled(x, known_integers(op, repeats, "The repeats"))


@operator("Expand", differentiable=(0,), ignored=("allow_broadcast_fastpath",), uses=(Use.MOVED, Use.EXACT))
def expand(x: Tensor, shape: Tensor, *, op: OpContext) -> Tensor:
    """Broadcasts x against a shape, in which -1 keeps a size."""
    sizes = require_size([1 if size == -1 else size for size in known_integers(op, shape, "The sizes")])
    return g.broadcast_to(x, require_size(g.broadcast_shapes(x.shape, sizes)))


@operator("Copy", "Alias", "CopyFromCPUInput", "EnsureCPUOutput", "CopyCPUToGPU", "CopyGPUToCPU", uses=Use.MOVED)
def copy(x: Tensor) -> Tensor:
    """The same value under another name."""
    return x


@operator("CopyOnDeviceLike", differentiable=(0,), uses=(Use.MOVED, Use.SHAPE))
def copy_on_device_like(x: Tensor, like: Tensor) -> Tensor:
    """The first input: there is only one device."""
    return x


@operator("EnsureDense")
def ensure_dense(x: Tensor) -> Tensor:
    """The same value, whose gradient is dense even if it arrives sparse."""
    return g.straight_through(x, x)


@operator("StopGradient", differentiable=False, uses=Use.MOVED)
def stop_gradient(x: Tensor) -> Tensor:
    """The same value, through which no gradient flows."""
    return g.stop_gradient(x)


@operator("NegateGradient")
def negate_gradient(x: Tensor) -> Tensor:
    """The same value, whose gradient changes its sign."""
    return g.custom_gradient(x, [x], lambda dy: [-dy])


@operator("ZeroGradient", outputs=0)
def zero_gradient(x: Tensor) -> None:
    """Gives x a gradient of zeros, if nothing else gives it one."""
