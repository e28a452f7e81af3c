"""Where the greatest elements are. Of equal ones, the first comes first."""

from __future__ import annotations

import math

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.checks import bounded_lengths, checked_lengths, known_integer, require_rank, require_size, sized
from netbuilder.ops.layout import BREW_ARGUMENTS
from netbuilder.ops.ragged import known_total, packed_positions, unpacked
from netbuilder.ops.registry import OpContext, operator
from netbuilder.ops.uses import Use


@operator("ArgMax", differentiable=False, ignored=BREW_ARGUMENTS)
def arg_max(x: Tensor, *, axis: int = -1, keepdims: bool = True) -> Tensor:
    """The position of the greatest element along an axis."""
    return g.argmax(x, axis, keepdims).astype(np.int64)


@operator("ArgMin", differentiable=False, ignored=BREW_ARGUMENTS)
def arg_min(x: Tensor, *, axis: int = -1, keepdims: bool = True) -> Tensor:
    """The position of the least element along an axis."""
    return g.argmin(x, axis, keepdims).astype(np.int64)


def _require_k(k: int, others: int) -> None:
    if k < 1:
        raise ShapeError(f"k must be 1 or more, not {k}.")
    require_size((others, k))


@operator("TopK", outputs=2, differentiable=(0,), uses=(Use.FLOATS, Use.EXACT))
def top_k(
    x: Tensor, count: Tensor | None = None, *, k: int = -1, axis: int = -1, op: OpContext
) -> tuple[Tensor, Tensor, Tensor]:
    """The k greatest elements along an axis, their positions, and those in the flattened x. k may be an input."""
    k = k if count is None else known_integer(op, count, "k")
    axis = g.normalize_axis(axis, x.ndim)
    _require_k(k, x.size // max(x.shape[axis], 1))
    best = g.slice_axis(g.argsort(x, axis, descending=True), axis, 0, k)
    flat = g.take_along_axis(g.arange(x.size, np.int64).reshape(x.shape), best, axis)
    missing = [(0, k - best.shape[axis] if each == axis else 0) for each in range(x.ndim)]
    flat = g.pad(flat, missing, -1)
    return (
        g.pad(g.take_along_axis(x, best, axis), missing),
        g.pad(best.astype(np.int64), missing, -1),
        flat.reshape(flat.size),
    )


@operator("FlexibleTopK", outputs=2, differentiable=(0,))
def flexible_top_k(x: Tensor, lengths: Tensor, *, op: OpContext) -> tuple[Tensor, Tensor]:
    """TopK along the last axis with a k for each row; the results of all rows in one vector."""
    require_rank(x, "The input", 1)
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    lengths = sized(lengths, "With one k for each row, the second input", rows.shape[0])
    total = known_total(op, lengths, op.inputs[1])
    lengths = bounded_lengths(lengths, rows.shape[1], op.inputs[1], shortest=1)
    order = g.argsort(rows, descending=True)
    return unpacked(g.take_along_axis(rows, order), lengths, total), unpacked(order, lengths, total).astype(np.int64)


@operator("LengthsTopK", outputs=2, differentiable=(0,), bags=(0,))
def lengths_top_k(x: Tensor, lengths: Tensor, *, k: int, op: OpContext) -> tuple[Tensor, Tensor]:
    """The k greatest elements of each segment and their positions in it, filled up with 0 and -1."""
    require_rank(x, "The input", 1, 1)
    _require_k(k, lengths.size)
    lengths = checked_lengths(lengths, x.size, op.inputs[1]).astype(np.int32)
    by_value = g.argsort(x, descending=True)
    by_segment = g.gather(by_value, g.argsort(g.gather(g.segment_ids(lengths, x.size), by_value)))
    places = packed_positions(lengths, k)
    chosen = g.where(places < 0, -1, g.gather(by_segment, places))
    return g.gather(x, chosen), g.where(places < 0, -1, chosen - places[:, :1])
