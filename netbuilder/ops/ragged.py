"""Index arithmetic for rows that lengths divide into segments. A position of -1 reads as zeros."""

from __future__ import annotations

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import DataError
from netbuilder.graph import Tensor
from netbuilder.ops.checks import integers, require_rank, require_size
from netbuilder.ops.registry import OpContext


def starts_of(lengths: Tensor) -> Tensor:
    """The first row of each segment."""
    return g.cumsum(lengths) - lengths


def positions_in_segments(lengths: Tensor, rows: int) -> Tensor:
    """The place of each of `rows` rows within its segment."""
    return g.arange(rows, lengths.dtype) - g.gather(starts_of(lengths), g.segment_ids(lengths, rows))


def packed_positions(lengths: Tensor, width: int) -> Tensor:
    """The first `width` rows of each segment, as a matrix that is filled up with -1."""
    require_size((lengths.size, width))
    columns = g.arange(width, lengths.dtype)
    return g.where(columns < lengths[:, None], starts_of(lengths)[:, None] + columns, -1)


def unpacked(padded: Tensor, lengths: Tensor, total: int) -> Tensor:
    """From [segments, width, ...] to the `total` rows that the lengths cover, one segment after another."""
    segments, width = padded.shape[:2]
    lengths = lengths.astype(np.int64)
    places = g.segment_ids(lengths, total).astype(np.int64) * width + positions_in_segments(lengths, total)
    return g.gather(padded.reshape(segments * width, *padded.shape[2:]), places)


def _known(op: OpContext, lengths: Tensor, blob: str, kind: str) -> int:
    """A reduction of the lengths that decides a shape. Plans are cached by it, and not by all the lengths."""
    lengths = integers(lengths, f"The lengths in {blob!r}").astype(np.int64)
    require_rank(lengths, f"The lengths in {blob!r}", 1, 1)
    if not lengths.size:
        return 0
    value = int(op.value(g.reduce(kind, g.where((lengths < 0) | (lengths >= 2**31), 2**31, lengths))))
    if value >= 2**31:
        raise DataError(f"{blob!r} has a negative length, or lengths that need 2**31 rows or more.")
    return value


def known_total(op: OpContext, lengths: Tensor, blob: str) -> int:
    return _known(op, lengths, blob, "sum")


def known_longest(op: OpContext, lengths: Tensor, blob: str) -> int:
    return _known(op, lengths, blob, "max")
