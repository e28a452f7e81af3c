"""ONNX's operators that read or write elements by their coordinates."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.onnx.shapes import wrapped
from netbuilder.ops.onnx.table import defines, element_type, integers
from netbuilder.ops.registry import OpContext

Reduction = Literal["none", "add", "max", "min"]
_MODES = {"none": "set", "add": "add", "max": "maximum", "min": "minimum"}


def _counter(shape: Sequence[int], axis: int) -> Tensor:
    """Each element's place along `axis`, in a shape that broadcasts to `shape`."""
    return g.arange(shape[axis], np.int64).reshape(shape[axis], *[1] * (len(shape) - 1 - axis))


def _as_rows(x: Tensor, coordinates: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """`x` with the axes that the coordinates run along merged, and the row that they name."""
    if len(coordinates) > x.ndim:
        raise ShapeError(f"{len(coordinates)} coordinates are too many for the shape {x.shape}")
    rows = g.constant(0, np.int64)
    for size, coordinate in zip(x.shape, coordinates, strict=False):
        rows = rows * size + coordinate
    return x.reshape(math.prod(x.shape[: len(coordinates)]), *x.shape[len(coordinates) :]), rows


def _coordinates(indices: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    if not indices.ndim or indices.shape[-1] > len(sizes):
        raise ShapeError(f"indices of the shape {indices.shape} do not fit axes of the sizes {tuple(sizes)}")
    return [wrapped(indices[..., place], sizes[place]).astype(np.int64) for place in range(indices.shape[-1])]


@defines("GatherND", data=(0,))
def gather_nd(x: Tensor, indices: Tensor, /, batch_dims: int = 0) -> Tensor:
    batches = [_counter(indices.shape[:-1], axis) for axis in range(batch_dims)]
    table, rows = _as_rows(x, [*batches, *_coordinates(indices, x.shape[batch_dims:])])
    return g.gather(table, g.broadcast_to(rows, indices.shape[:-1]))


@defines("ScatterND", data=(0, 2))
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, /, reduction: Reduction = "none") -> Tensor:
    table, rows = _as_rows(x, _coordinates(indices, x.shape))
    return g.scatter(table, g.broadcast_to(rows, indices.shape[:-1]), updates, _MODES[reduction]).reshape(x.shape)


@defines("ScatterElements", data=(0, 2))
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, /, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    axis = g.normalize_axis(axis, x.ndim)
    if indices.ndim != x.ndim or any(indices.shape[a] > x.shape[a] for a in range(x.ndim) if a != axis):
        raise ShapeError(f"indices of the shape {indices.shape} do not lie within {x.shape}")
    coordinates = [_counter(indices.shape, a) for a in range(x.ndim)]
    coordinates[axis] = wrapped(indices, x.shape[axis]).astype(np.int64)
    table, rows = _as_rows(x, coordinates)
    updates = updates[tuple(slice(size) for size in indices.shape)]
    return g.scatter(table, rows, updates, _MODES[reduction]).reshape(x.shape)


@defines("OneHot", data=())
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, /, *, axis: int = -1, op: OpContext) -> Tensor:
    (count,), chosen = integers(op, depth), indices.astype(np.int64)
    is_hot = g.equal(g.where(chosen < 0, chosen + count, chosen)[..., None], g.arange(count, np.int64))
    return g.moveaxis(g.where(is_hot, values[1], values[0]), -1, axis)


@defines("EyeLike", data=())
def eye_like(x: Tensor, /, dtype: int = 0, k: int = 0) -> Tensor:
    is_on_diagonal = g.equal(_counter(x.shape, 1) - _counter(x.shape, 0), k)
    return is_on_diagonal.astype(element_type(dtype) if dtype else x.dtype)


@defines("SplitToSequence", data=(0,))
def split_to_sequence(
    x: Tensor, /, split: Any = None, *, axis: int = 0, keepdims: int = 1, position: int, op: OpContext
) -> Tensor:
    """One piece of the sequence: the importer writes this for each `position` that the net takes from it."""
    axis = g.normalize_axis(axis, x.ndim)
    sizes, total = integers(op, split) or [1], x.shape[axis]
    is_even = split is None or not split.ndim
    count = -(-total // sizes[0]) if is_even else len(sizes)
    if not -count <= position < count:
        raise ShapeError(f"there is no piece {position} among {count}")
    place = position if position >= 0 else position + count
    start = place * sizes[0] if is_even else sum(sizes[:place])
    piece = g.slice_axis(x, axis, start, start + sizes[0 if is_even else place])
    return piece if keepdims or split is not None else piece.reshape(x.shape[:axis] + x.shape[axis + 1 :])
