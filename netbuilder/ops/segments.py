"""Sums and other reductions over segments of rows, which may first be looked up in a table."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from netbuilder import graph as g
from netbuilder.graph import Tensor
from netbuilder.ops.checks import (
    bounded_lengths,
    checked_indices,
    checked_lengths,
    integers,
    per_row,
    require_at_least,
    require_floats,
    require_numbers,
    require_rank,
    require_shape,
    require_size,
)
from netbuilder.ops.element_types import widened
from netbuilder.ops.ragged import positions_in_segments
from netbuilder.ops.registry import OpContext, operator


def _data_and_perhaps_weights(inputs: int, arguments: Mapping[str, Any]) -> Sequence[int]:
    return (0, 1) if arguments.get("grad_on_weights") else (0,)


def _rows(x: Tensor) -> int:
    require_numbers(x, "The data")
    require_rank(x, "The data", 1)
    return x.shape[0]


def _weighted(rows: Tensor, weights: Tensor) -> Tensor:
    require_shape(weights, "With one for each row, the weights", [_rows(rows)])
    return rows * per_row(weights, rows)


def _averaged(sums: Tensor, counts: Tensor) -> Tensor:
    """The mean of an empty segment is zero."""
    require_floats(sums, "The data")
    return sums * per_row(1 / g.maximum(counts, 1).astype(sums.dtype), sums)


def _look_up(table: Tensor, indices: Tensor, blob: str) -> Tensor:
    require_rank(indices, f"The indices in {blob!r}", 1, 1)
    return widened(g.gather(table, checked_indices(indices, _rows(table), blob)))


def _bags(table: Tensor, indices: Tensor, lengths: Tensor, op: OpContext) -> tuple[Tensor, Tensor]:
    """The looked-up rows and the guarded lengths, for an operator whose last inputs are indices and lengths."""
    *_, indices_blob, lengths_blob = op.inputs
    return _look_up(table, indices, indices_blob), checked_lengths(lengths, indices.size, lengths_blob)


@operator("SparseLengthsSum", differentiable=(0,), sparse_gradient={0: 1}, ragged=(1,), bags=(1,))
def sparse_lengths_sum(table: Tensor, indices: Tensor, lengths: Tensor, *, op: OpContext) -> Tensor:
    """The sum of each bag of a table's rows."""
    return g.segment_sum(*_bags(table, indices, lengths, op))


@operator("SparseLengthsMean", differentiable=(0,), sparse_gradient={0: 1}, ragged=(1,), bags=(1,))
def sparse_lengths_mean(table: Tensor, indices: Tensor, lengths: Tensor, *, op: OpContext) -> Tensor:
    """The mean of each bag of a table's rows."""
    return _averaged(g.segment_sum(*_bags(table, indices, lengths, op)), lengths)


@operator(
    "SparseLengthsWeightedSum",
    differentiable=_data_and_perhaps_weights,
    sparse_gradient={0: 2},
    ragged=(1, 2),
    bags=(1, 2),
)
def sparse_lengths_weighted_sum(
    table: Tensor, weights: Tensor, indices: Tensor, lengths: Tensor, *, grad_on_weights: bool = False, op: OpContext
) -> Tensor:
    """The weighted sum of each bag of a table's rows."""
    rows, lengths = _bags(table, indices, lengths, op)
    return g.segment_sum(_weighted(rows, weights), lengths)


@operator("SparseLengthsPositionalWeightedSum", differentiable=(0, 1), sparse_gradient={0: 2}, bags=(2,))
def sparse_lengths_positional_sum(
    table: Tensor, weights: Tensor, indices: Tensor, lengths: Tensor, *, op: OpContext
) -> Tensor:
    """The sum of each bag of a table's rows, weighted by their places in the bag."""
    require_rank(weights, "The weights", 1, 1)
    rows, lengths = _bags(table, indices, bounded_lengths(lengths, weights.size, op.inputs[3]), op)
    return g.segment_sum(_weighted(rows, g.gather(weights, positions_in_segments(lengths, indices.size))), lengths)


@operator("LengthsSum", differentiable=(0,), bags=(0,))
def lengths_sum(x: Tensor, lengths: Tensor, *, op: OpContext) -> Tensor:
    """The sum of each run of rows."""
    return g.segment_sum(x, checked_lengths(lengths, _rows(x), op.inputs[-1]))


@operator("LengthsMean", differentiable=(0,), bags=(0,))
def lengths_mean(x: Tensor, lengths: Tensor, *, op: OpContext) -> Tensor:
    """The mean of each run of rows."""
    return _averaged(lengths_sum(x, lengths, op=op), lengths)


@operator("LengthsWeightedSum", differentiable=_data_and_perhaps_weights, bags=(0, 1))
def lengths_weighted_sum(
    x: Tensor, weights: Tensor, lengths: Tensor, *, grad_on_weights: bool = False, op: OpContext
) -> Tensor:
    """The weighted sum of each run of rows."""
    return lengths_sum(_weighted(x, weights), lengths, op=op)


def _scattered(x: Tensor, segment_ids: Tensor, count: int, mode: str = "add") -> Tensor:
    if mode == "maximum":
        require_floats(x, "The data")
    start = g.full(require_size((count, *x.shape[1:])), 0 if mode == "add" else -math.inf, x.dtype)
    return g.scatter(start, segment_ids, x, mode)


@operator("LengthsMax", differentiable=(0,), bags=(0,))
def lengths_max(x: Tensor, lengths: Tensor, *, op: OpContext) -> Tensor:
    """The maximum of each run of rows; that of an empty one is zero."""
    lengths = checked_lengths(lengths, _rows(x), op.inputs[1])
    maxima = _scattered(x, g.segment_ids(lengths, _rows(x)), lengths.size, "maximum")
    return g.where(per_row(lengths > 0, x), maxima, 0)


def _segments(x: Tensor, segment_ids: Tensor, num_segments: int, op: OpContext) -> tuple[Tensor, int]:
    """The guarded segment ids, which are the last input, and the number of segments."""
    blob = op.inputs[-1]
    ids = integers(segment_ids, f"The segment ids in {blob!r}")
    require_shape(ids, f"With one segment id for each row, {blob!r}", [_rows(x)])
    require_at_least(-1, num_segments=num_segments)
    if num_segments == -1:
        num_segments = max(int(op.value(ids.max())) + 1, 0) if ids.size else 0
    (num_segments,) = require_size([num_segments])
    ids = checked_indices(ids.astype(np.int64), num_segments, blob, "segment id", "segments")
    if "Unsorted" not in op.type and ids.size:
        steps = ids - g.concatenate([g.full([1], -1, ids.dtype), ids[:-1]])
        message = (
            f"{blob!r} has the segment id {{value}} at position {{index}}, but ids must count up from 0 with no gap."
        )
        ids = g.check(ids, (steps >= 0) & (steps <= 1), message)
    return ids, num_segments


def _counts(segment_ids: Tensor, count: int) -> Tensor:
    return _scattered(g.full(segment_ids.shape, 1, np.int32), segment_ids, count)


@operator("SortedSegmentSum", "SortedSegmentRangeSum", "UnsortedSegmentSum", differentiable=(0,))
def segment_sum(x: Tensor, segment_ids: Tensor, *, num_segments: int = -1, op: OpContext) -> Tensor:
    """The sum of the rows with each segment id."""
    return _scattered(x, *_segments(x, segment_ids, num_segments, op))


@operator("SortedSegmentMean", "SortedSegmentRangeMean", "UnsortedSegmentMean", differentiable=(0,))
def segment_mean(x: Tensor, segment_ids: Tensor, *, num_segments: int = -1, op: OpContext) -> Tensor:
    """The mean of the rows with each segment id."""
    segments = _segments(x, segment_ids, num_segments, op)
    return _averaged(_scattered(x, *segments), _counts(*segments))


@operator("SortedSegmentWeightedSum", "UnsortedSegmentWeightedSum", differentiable=_data_and_perhaps_weights)
def segment_weighted_sum(
    x: Tensor,
    weights: Tensor,
    segment_ids: Tensor,
    *,
    num_segments: int = -1,
    grad_on_weights: bool = False,
    op: OpContext,
) -> Tensor:
    """The weighted sum of the rows with each segment id."""
    return segment_sum(_weighted(x, weights), segment_ids, num_segments=num_segments, op=op)


def _register_sparse(kind: str, reduction: Callable[..., Tensor]) -> None:
    def body(table: Tensor, indices: Tensor, segment_ids: Tensor, *, num_segments: int = -1, op: OpContext) -> Tensor:
        return reduction(_look_up(table, indices, op.inputs[1]), segment_ids, num_segments=num_segments, op=op)

    body.__doc__ = f"The {kind.lower()} of the looked-up rows with each segment id."
    names = f"SparseSortedSegment{kind}", f"SparseUnsortedSegment{kind}"
    operator(*names, differentiable=(0,), sparse_gradient={0: 1})(body)


_register_sparse("Sum", segment_sum)
_register_sparse("Mean", segment_mean)


@operator(
    "SparseSortedSegmentWeightedSum",
    "SparseUnsortedSegmentWeightedSum",
    differentiable=_data_and_perhaps_weights,
    sparse_gradient={0: 2},
)
def sparse_segment_weighted_sum(
    table: Tensor,
    weights: Tensor,
    indices: Tensor,
    segment_ids: Tensor,
    *,
    num_segments: int = -1,
    grad_on_weights: bool = False,
    op: OpContext,
) -> Tensor:
    """The weighted sum of the looked-up rows with each segment id."""
    rows = _weighted(_look_up(table, indices, op.inputs[2]), weights)
    return segment_sum(rows, segment_ids, num_segments=num_segments, op=op)


@operator("SortedSegmentRangeMax", differentiable=(0,))
def segment_max(x: Tensor, segment_ids: Tensor, *, op: OpContext) -> Tensor:
    """The maximum of the rows with each segment id."""
    return _scattered(x, *_segments(x, segment_ids, -1, op), "maximum")


@operator("SortedSegmentRangeLogSumExp", "SortedSegmentRangeLogMeanExp", differentiable=(0,))
def segment_log_sum_exp(x: Tensor, segment_ids: Tensor, *, op: OpContext) -> Tensor:
    """The logarithm of the sum, or of the mean, of exp(x) over the rows with each segment id."""
    ids, count = _segments(x, segment_ids, -1, op)
    top = g.stop_gradient(_scattered(x, ids, count, "maximum"))
    total = _scattered(g.exp(x - g.gather(top, ids)), ids, count)
    return top + g.log(_averaged(total, _counts(ids, count)) if "Mean" in op.type else total)
