"""Conversions between the ways to describe segments: lengths, offsets, ranges and segment ids."""

from __future__ import annotations

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.checks import (
    bounded_lengths,
    checked_indices,
    checked_lengths,
    integers,
    known_integer,
    require_at_least,
    require_rank,
    require_shape,
    require_size,
)
from netbuilder.ops.ragged import known_total, positions_in_segments, starts_of
from netbuilder.ops.registry import OpContext, operator
from netbuilder.ops.uses import Use


def _any_lengths(lengths: Tensor, blob: str) -> Tensor:
    """Guarded lengths of rows that are not at hand. Their sum must fit in their type."""
    lengths = bounded_lengths(lengths, 2**31 - 1, blob)
    total = lengths.astype(np.int64).sum()
    return g.check(lengths, total < 2**31, f"The lengths in {blob!r} add up to {{value}}, beyond int32.", total)


@operator("LengthsToOffsets", differentiable=False, bags=())
def lengths_to_offsets(lengths: Tensor, *, include_last_offset: bool = False, op: OpContext) -> Tensor:
    """The first row of each segment, and perhaps the end of the last."""
    return starts_of(g.pad(_any_lengths(lengths, op.inputs[0]), [(0, int(include_last_offset))]))


@operator("LengthsToRanges", differentiable=False, bags=())
def lengths_to_ranges(lengths: Tensor, *, op: OpContext) -> Tensor:
    """The first row and the length of each segment."""
    lengths = _any_lengths(lengths, op.inputs[0])
    return g.stack([starts_of(lengths), lengths], 1)


@operator("LengthsToSegmentIds", differentiable=False, bags=())
def lengths_to_segment_ids(lengths: Tensor, *, op: OpContext) -> Tensor:
    """The segment of each row."""
    return g.segment_ids(lengths, known_total(op, lengths, op.inputs[0]))


@operator("LengthsRangeFill", differentiable=False, bags=())
def lengths_range_fill(lengths: Tensor, *, op: OpContext) -> Tensor:
    """The place of each row within its segment."""
    total = known_total(op, lengths, op.inputs[0])
    return positions_in_segments(lengths.astype(np.int32), total)


@operator("LengthsToWeights", differentiable=False, bags=())
def lengths_to_weights(lengths: Tensor, *, power: float = 0.5, op: OpContext) -> Tensor:
    """For each row, the length of its segment to the power of minus `power`."""
    return g.gather(lengths.astype(np.float32), lengths_to_segment_ids(lengths, op=op)) ** -power


@operator("LengthsToShape", differentiable=False, bags=())
def lengths_to_shape(lengths: Tensor, *, op: OpContext) -> Tensor:
    """The number of segments, and the length that they all have."""
    lengths = _any_lengths(lengths, op.inputs[0]).astype(np.int32)
    if not lengths.size:
        raise ShapeError("There must be at least one length.")
    message = f"The lengths in {op.inputs[0]!r} must be equal, but that at position {{index}} is {{value}}."
    return g.concatenate(
        [g.constant([lengths.size], np.int32), g.check(lengths, g.equal(lengths, lengths[0]), message)[:1]]
    )


@operator("LengthsSplit", differentiable=False, bags=())
def lengths_split(lengths: Tensor, parts: Tensor | None = None, *, n_split: int = 0, op: OpContext) -> Tensor:
    """Cuts each segment into `n_split` nearly equal ones. That number may be an input."""
    n_split = n_split if parts is None else known_integer(op, parts, "The number of parts")
    require_at_least(1, n_split=n_split)
    require_size((lengths.size, n_split))
    lengths = _any_lengths(lengths, op.inputs[0])[:, None]
    has_one_more = g.arange(n_split, lengths.dtype) < g.fmod(lengths, n_split)
    return (lengths / n_split + has_one_more.astype(lengths.dtype)).reshape(has_one_more.size)


@operator("SegmentIdsToLengths", differentiable=False, uses=Use.SHAPE)
def segment_ids_to_lengths(segment_ids: Tensor, like: Tensor | None = None, *, op: OpContext) -> Tensor:
    """The length of each segment, from ascending segment ids. A second input has a row for each segment."""
    blob = op.inputs[0]
    ids = integers(segment_ids, f"The segment ids in {blob!r}").astype(np.int64)
    require_rank(ids, f"The segment ids in {blob!r}", 1, 1)
    if like is None:
        (count,) = require_size([max(int(op.value(ids.max())) + 1, 0) if ids.size else 0])
    else:
        require_rank(like, "The second input", 1)
        count = like.shape[0]
    ids = checked_indices(ids, count, blob, "segment id", "segments")
    ascending = ids >= g.concatenate([ids[:1], ids[:-1]])
    ids = g.check(
        ids, ascending, f"The segment ids in {blob!r} must ascend, but fall to {{value}} at position {{index}}."
    )
    return g.Rows(ids, g.full(ids.shape, 1, np.int32)).dense((count,))


@operator("SegmentIdsToRanges", differentiable=False, uses=Use.SHAPE)
def segment_ids_to_ranges(segment_ids: Tensor, like: Tensor | None = None, *, op: OpContext) -> Tensor:
    """The first row and the length of each segment, from ascending segment ids. Those after the last are (0, 0)."""
    lengths = segment_ids_to_lengths(segment_ids, like, op=op)
    starts = starts_of(lengths)
    return g.stack([g.where(starts < segment_ids.size, starts, 0), lengths], 1)


@operator("LengthsTile", differentiable=(0,), bags=())
def lengths_tile(x: Tensor, lengths: Tensor, *, op: OpContext) -> Tensor:
    """Repeats each row as often as its length says."""
    require_rank(x, "The data", 1)
    require_shape(lengths, "With one for each row, the lengths", x.shape[:1])
    return g.gather(x, g.segment_ids(lengths, known_total(op, lengths, op.inputs[1])))


def _runs(x: Tensor, starts: Tensor, lengths: Tensor, total: int) -> Tensor:
    """The runs of rows that have the given starts and lengths, one after another."""
    return g.gather(x, g.gather(starts, g.segment_ids(lengths, total)) + positions_in_segments(lengths, total))


@operator("LengthsGather", differentiable=(0,), bags=(0,))
def lengths_gather(x: Tensor, lengths: Tensor, indices: Tensor, *, op: OpContext) -> Tensor:
    """The rows of the segments that the indices name."""
    require_rank(x, "The data", 1)
    require_rank(indices, "The indices", 1, 1)
    lengths = checked_lengths(lengths, x.shape[0], op.inputs[1])
    indices = checked_indices(indices, lengths.size, op.inputs[2], among="segments")
    chosen = g.gather(lengths, indices)
    return _runs(x, g.gather(starts_of(lengths), indices), chosen, known_total(op, chosen, op.inputs[1]))


@operator("GatherRanges", outputs=2, differentiable=(0,))
def gather_ranges(x: Tensor, ranges: Tensor, *, op: OpContext) -> tuple[Tensor, Tensor]:
    """The elements in each example's ranges of (start, length), and how many each example has."""
    require_rank(x, "The data", 1, 1)
    require_rank(ranges, "The ranges", 3, 3)
    require_shape(ranges, "The ranges", (*ranges.shape[:2], 2))
    ranges = integers(ranges, f"The ranges in {op.inputs[1]!r}").astype(np.int64)
    starts, lengths = ranges[..., 0], ranges[..., 1]
    inside = (starts >= 0) & (lengths >= 0) & (starts <= x.size - lengths)
    message = f"The range of {op.inputs[1]!r} at position {{index}} reaches outside the {x.size} elements."
    flat = g.check(lengths, inside, message).reshape(lengths.size)
    rows = _runs(x, starts.reshape(flat.shape), flat, known_total(op, flat, op.inputs[1]))
    return rows, flat.reshape(lengths.shape).sum(1).astype(np.int32)
