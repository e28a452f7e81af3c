"""Operators that keep, drop or blank elements by a mask, and that search among ids."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.checks import (
    checked_lengths,
    host_check,
    host_indices,
    integers,
    per_row,
    require_booleans,
    require_floats,
    require_rank,
    require_shape,
    sized,
    split_axis,
)
from netbuilder.ops.registry import OpContext, operator
from netbuilder.ops.uses import Use


@operator("BooleanMask", differentiable=(0,), uses=(Use.MOVED, Use.EXACT))
def boolean_mask(x: Tensor, mask: Tensor, *, op: OpContext) -> tuple[Tensor, Tensor]:
    """The rows where the mask holds, and their positions."""
    require_rank(x, "The data", 1)
    require_booleans(mask, "The mask")
    require_shape(mask, "With one value for each row, the mask", x.shape[:1])
    kept = mask.astype(np.int32)
    positions = g.segment_ids(kept, int(op.value(kept.sum())))
    return g.gather(x, positions), positions.astype(np.int64)


@operator("BooleanMaskLengths", differentiable=False, uses=Use.EXACT)
def boolean_mask_lengths(lengths: Tensor, mask: Tensor, *, op: OpContext) -> Tensor:
    """The lengths of the segments after BooleanMask."""
    require_booleans(mask, "The mask")
    require_rank(mask, "The mask", 1, 1)
    return g.segment_sum(mask.astype(lengths.dtype), checked_lengths(lengths, mask.size, op.inputs[0]))


@operator("BooleanUnmask", host=True)
def boolean_unmask(mask: np.ndarray, values: np.ndarray, *more: np.ndarray, op: OpContext) -> np.ndarray:
    """Puts values back where their masks hold. The inputs are pairs of a mask and its values."""
    if len(more) % 2:
        raise ArgumentError("The inputs must be pairs of a mask and its values.")
    result, covered = np.zeros(mask.size, values.dtype), np.zeros(mask.size, bool)
    for where, what in zip((mask, *more[::2]), (values, *more[1::2]), strict=True):
        require_booleans(where, "Each mask")
        require_shape(where, "Each mask", [mask.size])
        host_check(~(where & covered), where, "Position {index} is in more than one mask.")
        require_shape(what, "With one for each true element of their mask, the values", [int(where.sum())])
        if what.dtype != values.dtype:
            raise ShapeError(f"The values must have one type, not {values.dtype} and {what.dtype}.")
        result[where] = what
        covered |= where
    host_check(covered, covered, "Position {index} is in none of the masks.")
    return result


@operator("SequenceMask", differentiable=(0,), refused={"grad": 0})
def sequence_mask(
    x: Tensor,
    lengths: Tensor | None = None,
    *,
    mode: Literal["sequence", "window", "upper", "lower", "upperdiag", "lowerdiag"],
    axis: int = 1,
    fill_val: float = -math.inf,
    radius: int = 10,
    batch: int | None = None,
    repeat_from_axis: int | None = None,
    op: OpContext,
) -> Tensor:
    """Overwrites what lies beyond each row's length, outside a window around its centre, or in a triangle."""
    require_floats(x)
    first = 0 if batch is None else g.normalize_axis(batch, x.ndim) + 1
    middle = split_axis(x, axis)
    end = x.ndim if repeat_from_axis is None else split_axis(x, repeat_from_axis)
    if not first <= middle <= end:
        raise ArgumentError("batch must come before axis, and repeat_from_axis must not.")
    rows, columns = math.prod(x.shape[first:middle]), math.prod(x.shape[middle:end])
    row, column = g.arange(rows)[:, None], g.arange(columns)
    if (lengths is None) == (mode in ("sequence", "window")):
        raise ArgumentError("The modes 'sequence' and 'window' need a second input, and the others take none.")
    if lengths is None:
        triangles = {
            "upper": column > row,
            "lower": column < row,
            "upperdiag": column >= row,
            "lowerdiag": column <= row,
        }
        blank = triangles[mode]
    else:
        lengths = integers(lengths, f"The values of {op.inputs[1]!r}").astype(np.int64)
        lengths = g.check(lengths, lengths >= 0, f"{op.inputs[1]!r} has the negative value {{value}} at {{index}}.")
        beyond = column.astype(np.int64) - sized(lengths, "With one value for each row, the second input", rows, 1)
        blank = beyond >= 0 if mode == "sequence" else abs(beyond) > radius
    return g.where(per_row(blank.reshape((1,) * first + x.shape[first:end]), x), fill_val, x)


@operator("Unique", host=True, differentiable=False)
def unique(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids in ascending order, and the place of each id among them."""
    integers(ids, "The ids")
    require_rank(ids, "The ids", 1, 1)
    distinct, places = np.unique(ids, return_inverse=True)
    return distinct, places.astype(np.int32)


@operator("Find", host=True, differentiable=False)
def find(index: np.ndarray, queries: np.ndarray, *, missing_value: int = -1) -> np.ndarray:
    """The last position of each query in the first input, or `missing_value`."""
    index, queries = integers(index, "The index").ravel(), integers(queries, "The queries")
    positions = dict(zip(index.tolist(), range(index.size), strict=True))
    found = [positions.get(query, missing_value) for query in queries.ravel().tolist()]
    return np.array(found, np.int64).astype(queries.dtype).reshape(queries.shape)


@operator("FindDuplicateElements", host=True, differentiable=False)
def find_duplicates(x: np.ndarray) -> np.ndarray:
    """The positions of the elements that repeat an earlier one."""
    require_rank(x, "The input", 1, 1)
    return np.setdiff1d(np.arange(x.size, dtype=np.int64), np.unique(x, return_index=True)[1])


@operator("RemoveDataBlocks", host=True)
def remove_data_blocks(x: np.ndarray, indices: np.ndarray, *, op: OpContext) -> np.ndarray:
    """x without the given rows."""
    require_rank(x, "The data", 1)
    require_rank(indices, "The indices", 1, 1)
    return np.delete(x, host_indices(indices, len(x), op.inputs[1]), axis=0)
