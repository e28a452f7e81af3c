"""Operators that turn ids and numbers into features, and that draw ids."""

from __future__ import annotations

import math

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.checks import (
    checked_indices,
    checked_lengths,
    integers,
    known_integer,
    require_alike,
    require_at_least,
    require_floats,
    require_rank,
    require_shape,
    require_size,
)
from netbuilder.ops.ragged import positions_in_segments
from netbuilder.ops.registry import OpContext, operator
from netbuilder.ops.uses import Use


def _columns(indices: Tensor, width: int, blob: str) -> Tensor:
    require_rank(indices, f"The indices in {blob!r}", 1, 1)
    require_size((indices.size, width))
    return checked_indices(integers(indices, f"The values of {blob!r}").astype(np.int64), width, blob, among="columns")


def _cells(lengths: Tensor, indices: Tensor, width: int, op: OpContext) -> Tensor:
    """The places, in a flattened matrix, of the columns that each row lists. They are the first two inputs."""
    columns = _columns(indices, width, op.inputs[1])
    require_size((lengths.size, width))
    rows = g.segment_ids(checked_lengths(lengths, indices.size, op.inputs[0]), indices.size)
    return rows.astype(np.int64) * width + columns


@operator("OneHot", differentiable=False)
def one_hot(indices: Tensor, size: Tensor, *, op: OpContext) -> Tensor:
    """A row for each index, with a one in that column. The second input is the number of columns."""
    width = known_integer(op, size, "The number of columns")
    return g.equal(_columns(indices, width, op.inputs[0])[:, None], g.arange(width, np.int64)).astype(np.float32)


@operator("SegmentOneHot", differentiable=False)
def segment_one_hot(lengths: Tensor, indices: Tensor, size: Tensor, *, op: OpContext) -> Tensor:
    """A row for each segment, with a one in the column of each of its indices."""
    width = known_integer(op, size, "The number of columns")
    cells = _cells(lengths, indices, width, op)
    return g.scatter(g.full([lengths.size * width], 0), cells, g.full(cells.shape, 1), "set").reshape(
        lengths.size, width
    )


def _features(x: Tensor, lengths: Tensor, values: Tensor, op: OpContext) -> Tensor:
    """The guarded lengths, which say how many of `values` belong to each column of x."""
    require_rank(x, "The data", 2, 2)
    require_rank(values, "The values", 1, 1)
    require_shape(lengths, "With one for each column, the lengths", x.shape[1:])
    return checked_lengths(lengths, values.size, op.inputs[1])


@operator("BatchOneHot", differentiable=False)
def batch_one_hot(x: Tensor, lengths: Tensor, values: Tensor, *, op: OpContext) -> Tensor:
    """Compares each column with each of its own values."""
    owners = g.segment_ids(_features(x, lengths, values, op), values.size)
    return g.equal(g.gather(x, owners, 1), values).astype(x.dtype)


@operator("BatchBucketOneHot", differentiable=False)
def batch_bucket_one_hot(x: Tensor, lengths: Tensor, boundaries: Tensor, *, op: OpContext) -> Tensor:
    """For each column, a one in the bucket between its own boundaries. A value on a boundary goes below it."""
    lengths = _features(x, lengths, boundaries, op)
    columns = g.gather(x.T, g.segment_ids(lengths, boundaries.size))
    # Among repeated boundaries Caffe2 takes the middle bucket.
    passed = (columns > boundaries[:, None]).astype(lengths.dtype) + (columns >= boundaries[:, None]).astype(
        lengths.dtype
    )
    width = boundaries.size + lengths.size
    buckets = g.gather(g.segment_sum(passed, lengths) / 2, g.segment_ids(lengths + 1, width))
    return g.equal(buckets.T, positions_in_segments(lengths + 1, width)).astype(np.float32)


@operator("Percentile", differentiable=False)
def percentile(x: Tensor, table: Tensor, lengths: Tensor, *, op: OpContext) -> Tensor:
    """Interpolates each column in its own ascending rows of (value, percentile). Below them is 0, and above them 1."""
    require_floats(x)
    if table.shape[1:] != (2,):
        raise ShapeError(f"The table needs two columns, a value and its percentile, but has the shape {table.shape}.")
    values, shares = table[:, 0].astype(x.dtype), table[:, 1].astype(x.dtype)
    lengths = _features(x, lengths, values, op)
    lengths = g.check(lengths, lengths > 0, f"{op.inputs[2]!r} gives the column {{index}} no rows of the table.")
    owners = g.segment_ids(lengths, values.size)
    ascends = (values[1:] >= values[:-1]) | (owners[1:] > owners[:-1])
    values = g.check(values, ascends, f"The values in {op.inputs[1]!r} fall after row {{index}}. Sort each column's.")
    below = g.segment_sum((g.gather(x.T, owners) > values[:, None]).astype(lengths.dtype), lengths).T
    above = g.cumsum(lengths) - lengths + g.minimum(below, lengths - 1)
    under = g.maximum(above - 1, 0)
    x0, x1, y0, y1 = (g.gather(column, row) for column in (values, shares) for row in (under, above))
    between = g.where(below > 0, y0 + (x - x0) * (y1 - y0) / (x1 - x0), 0)
    return g.where(g.isnan(x), x, g.where(x > x1, 1, g.where(g.equal(x, x1), y1, between)))


@operator("BatchSparseToDense", differentiable=(2,), uses=(Use.EXACT, Use.EXACT, Use.FLOATS, Use.SHAPE))
def batch_sparse_to_dense(
    lengths: Tensor,
    indices: Tensor,
    values: Tensor,
    like: Tensor | None = None,
    *,
    dense_last_dim: int = -1,
    default_value: float = 0.0,
    op: OpContext,
) -> Tensor:
    """A matrix from each row's columns and values. It is as wide as `dense_last_dim` or the fourth input."""
    if like is not None:
        require_rank(like, "The fourth input", 2, 2)
        if dense_last_dim not in (-1, like.shape[1]):
            raise ShapeError(f"dense_last_dim is {dense_last_dim}, but the fourth input has the shape {like.shape}.")
        dense_last_dim = like.shape[1]
    require_at_least(1, dense_last_dim=dense_last_dim)
    cells = _cells(lengths, indices, dense_last_dim, op)
    blank = g.full([lengths.size * dense_last_dim], default_value, values.dtype)
    return g.scatter(blank, cells, values, "set").reshape(lengths.size, dense_last_dim)


@operator("BatchDenseToSparse", differentiable=(2,))
def batch_dense_to_sparse(lengths: Tensor, indices: Tensor, dense: Tensor, *, op: OpContext) -> Tensor:
    """The elements of a matrix in the columns that each row lists."""
    require_rank(dense, "The matrix", 2, 2)
    require_shape(lengths, "With one for each row, the lengths", dense.shape[:1])
    return g.gather(dense.reshape(dense.size), _cells(lengths, indices, dense.shape[1], op))


@operator("SinusoidPositionEncoding", differentiable=False)
def sinusoid_position_encoding(
    positions: Tensor, *, embedding_size: int = 100, alpha: float = 10000.0, amplitude: float = 1.0
) -> Tensor:
    """Element i is the sine (i even) or cosine (i odd) of position / alpha ** (i / embedding_size)."""
    if not alpha > 0:
        raise ArgumentError(f"alpha must be positive, not {alpha}.")
    require_at_least(1, embedding_size=embedding_size)
    require_size((*positions.shape, embedding_size))
    elements = g.arange(embedding_size)
    rates = g.exp(elements.astype(np.float32) * (-math.log(alpha) / embedding_size))
    angles = integers(positions, "The positions").astype(np.float32)[..., None] * rates
    return amplitude * g.where(g.equal(elements & 1, 0), g.sin(angles), g.cos(angles))


def _draw(totals: Tensor, shares: Tensor) -> Tensor:
    """How many of the running totals, along the last axis, lie at or below a share of the last one."""
    whole = totals[..., -1:]
    return ((totals <= shares * whole) & (totals < whole)).astype(np.int32).sum(-1)


@operator("WeightedSample", differentiable=(1,))
def weighted_sample(weights: Tensor, values: Tensor | None = None, *, op: OpContext) -> list[Tensor]:
    """Draws a column for each row, in proportion to the weights. Also gives the value there, if there are values."""
    require_floats(weights, "The weights")
    require_rank(weights, "The weights", 2, 2)
    if not weights.size:
        return [g.full([0], 0, np.int32), g.full([0], 0, weights.dtype)]
    weights = g.check(weights, weights >= 0, f"{op.inputs[0]!r} has the weight {{value}} at position {{index}}.")
    shares = g.uniform((weights.shape[0], 1), op.key, op.first_row, weights.dtype)
    columns = _draw(g.cumsum(weights), shares)[:, None]
    if values is None:
        return [columns]
    require_alike(weights, values)
    return [columns, g.take_along_axis(values, columns)]


@operator("WeightedMultiSampling", differentiable=False, uses=(Use.FLOATS, Use.SHAPE))
def weighted_multi_sampling(
    totals: Tensor, like: Tensor | None = None, *, num_samples: int = 0, op: OpContext
) -> Tensor:
    """Draws indices by the running totals of their weights: `num_samples`, or one for each element of `like`."""
    require_floats(totals, "The running totals")
    require_rank(totals, "The running totals", 1, 1)
    if like is not None and num_samples:
        raise ArgumentError("Give num_samples or a second input, not both.")
    shape = require_size([num_samples] if like is None else like.shape)
    if not totals.size:
        return g.full([0], 0, np.int32)
    return _draw(totals, g.uniform((*shape, 1), op.key, dtype=totals.dtype))
