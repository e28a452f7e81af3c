"""Operators that read or write the rows and elements that indices name."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.checks import (
    checked_indices,
    checked_lengths,
    integers,
    per_row,
    require_numbers,
    require_rank,
    require_shape,
    require_size,
    sized,
)
from netbuilder.ops.registry import OpContext, operator
from netbuilder.ops.uses import Use


@operator("Gather", differentiable=(0,), sparse_gradient={0: 1}, uses=(Use.MOVED, Use.EXACT))
def gather(
    table: Tensor,
    indices: Tensor,
    *,
    axis: int = 0,
    match_outer: bool = False,
    wrap_indices: bool = False,
    dense_gradient: bool = False,
    op: OpContext,
) -> Tensor:
    """The slices along `axis` that the indices name. With `match_outer`, each leading index has indices of its own."""
    axis = g.normalize_axis(axis, table.ndim)
    size, outer = table.shape[axis], table.shape[:axis]
    if wrap_indices:
        indices = integers(indices, f"The values of {op.inputs[1]!r}")
        indices = g.where((indices < 0) & (indices >= -size), indices + size, indices)
    indices = checked_indices(indices, size, op.inputs[1], among="slices" if axis else "rows")
    if not match_outer:
        return g.gather(table, indices, axis)
    if indices.shape[:axis] != outer:
        raise ShapeError(f"With match_outer, the indices must start with the shape {outer}, not {indices.shape}.")
    starts = g.arange(math.prod(outer), np.int64).reshape(outer) * size
    rows = table.reshape(math.prod(outer) * size, *table.shape[axis + 1 :])
    return g.gather(rows, per_row(starts, indices) + indices.astype(np.int64))


@operator("BatchGather", differentiable=(0,), uses=(Use.MOVED, Use.EXACT))
def batch_gather(table: Tensor, indices: Tensor, *, match_outer: bool = False, op: OpContext) -> Tensor:
    """Gather along the second axis."""
    return gather(table, indices, axis=1, match_outer=match_outer, op=op)


@operator("BatchPermutation", differentiable=(0,))
def batch_permutation(x: Tensor, indices: Tensor, *, op: OpContext) -> Tensor:
    """The rows in the order of the indices."""
    require_shape(indices, "With one for each row, the indices", x.shape[:1])
    return gather(x, indices, op=op)


def _row_indices(table: Tensor, indices: Tensor, op: OpContext) -> Tensor:
    require_rank(table, "The table", 1)
    return checked_indices(indices, table.shape[0], op.inputs[1])


@operator("ScatterAssign", differentiable=(0, 2))
def scatter_assign(table: Tensor, indices: Tensor, rows: Tensor, *, op: OpContext) -> Tensor:
    """The table with the given rows replaced. Of repeated indices, the last wins."""
    indices = _row_indices(table, indices, op)
    return g.scatter(table, indices, sized(rows, "The new rows", *indices.shape, *table.shape[1:]), "set")


@operator("CopyRowsToTensor", differentiable=(0, 2))
def copy_rows_to_tensor(table: Tensor, indices: Tensor, row: Tensor, *, op: OpContext) -> Tensor:
    """The table with one row copied to each of the indices."""
    indices = _row_indices(table, indices, op)
    require_shape(row, "The row", table.shape[1:])
    return g.scatter(table, indices, g.broadcast_to(row, indices.shape + row.shape), "set")


@operator("Scatter", differentiable=(0, 2))
def scatter(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 1, op: OpContext) -> Tensor:
    """x with each update put where it stands itself, except that along `axis` its index says where."""
    axis = g.normalize_axis(axis, x.ndim)
    require_rank(indices, "The indices", x.ndim, x.ndim)
    require_shape(updates, "The updates", indices.shape)
    if any(indices.shape[each] > x.shape[each] for each in range(x.ndim) if each != axis):
        raise ShapeError(f"Indices of the shape {indices.shape} reach beyond the shape {x.shape}.")
    indices = checked_indices(indices, x.shape[axis], op.inputs[1], among="slices").astype(np.int64)
    places = g.full((), 0, np.int64)
    for each, size in enumerate(indices.shape):
        own = g.arange(size, np.int64).reshape(size, *(1,) * (x.ndim - 1 - each))
        places = places * x.shape[each] + (indices if each == axis else own)
    return g.scatter(x.reshape(x.size), places, updates, "set").reshape(x.shape)


@operator("SparseToDense", differentiable=(1,), uses=(Use.EXACT, Use.FLOATS, Use.SHAPE))
def sparse_to_dense(
    indices: Tensor, rows: Tensor, like: Tensor | None = None, *, output_first_dim: int = 0, op: OpContext
) -> Tensor:
    """Adds each row at its index, in zeros as long as the third input, `output_first_dim`, or the indices need."""
    require_numbers(rows, "The second input")
    indices = integers(indices, f"The values of {op.inputs[0]!r}")
    if like is not None:
        require_rank(like, "The third input", 1)
        if output_first_dim not in (0, like.shape[0]):
            raise ShapeError(f"output_first_dim is {output_first_dim}, but the third input has the shape {like.shape}.")
        output_first_dim = like.shape[0]
    elif not output_first_dim and indices.size:
        output_first_dim = max(int(op.value(indices.max())) + 1, 0)
    shape = require_size((output_first_dim, *rows.shape[indices.ndim :]))
    return g.Rows(checked_indices(indices.astype(np.int64), shape[0], op.inputs[0]), rows).dense(shape)


@operator("SparseToDenseMask", differentiable=(1,), refused=("max_skipped_indices",))
def sparse_to_dense_mask(
    indices: Tensor,
    values: Tensor,
    default: Tensor,
    lengths: Tensor | None = None,
    *,
    mask: Sequence[int],
    return_presence_mask: bool = False,
    op: OpContext,
) -> list[Tensor]:
    """For each id in `mask`, the value that comes with it, or the default. Lengths cut the ids into a batch."""
    if len(set(mask)) != len(mask):
        raise ArgumentError(f"The ids in mask must be distinct, but they are {list(mask)}.")
    require_rank(indices, "The indices", 1, 1)
    indices = integers(indices, f"The values of {op.inputs[0]!r}").astype(np.int64)
    indices = g.check(indices, indices >= 0, f"{op.inputs[0]!r} has the negative id {{value}} at position {{index}}.")
    batch = () if lengths is None else lengths.shape
    lengths = g.constant([indices.size]) if lengths is None else checked_lengths(lengths, indices.size, op.inputs[3])
    matches = g.equal(indices[:, None], g.constant(mask, np.int64))
    columns = g.where(matches, g.arange(len(mask)) + 1, 0).sum(1) - 1
    places = g.where(columns < 0, -1, g.segment_ids(lengths, indices.size) * len(mask) + columns)
    cells = lengths.size * len(mask)
    dense = g.scatter(g.broadcast_to(default, (cells, *default.shape)), places, values, "set")
    present = g.Rows(places, g.ones_like(places)).dense((cells,)) > 0
    results = [dense.reshape(*batch, len(mask), *default.shape), present.reshape(*batch, len(mask))]
    return results[: 1 + return_presence_mask]
