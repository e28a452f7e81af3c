"""Primitives that pick rows by index. A row outside the table reads as zeros and is never written: -1 is padding."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import netbuilder.graph as g
from netbuilder.errors import ShapeError
from netbuilder.graph.blocks import Block, results, trace
from netbuilder.graph.elementwise import equal, where
from netbuilder.graph.sources import arange, full, zeros_like
from netbuilder.graph.tensor import Primitive, Shape, Tensor, normalize_axis
from netbuilder.graph.views import broadcast_to, moveaxis

INT32 = np.dtype(np.int32)


class Rows(NamedTuple):
    """A sparse gradient: values[i] adds to row indices[i]. Indices may repeat."""

    indices: Tensor
    values: Tensor

    def dense(self, shape: Shape) -> Tensor:
        return scatter(full(shape, 0, self.values.dtype), self.indices, self.values)


def _inside(indices: np.ndarray, rows: int) -> np.ndarray:
    return (indices >= 0) & (indices < rows)


@dataclass(frozen=True)
class Gather(Primitive):
    """Inputs: a table and a vector of indices."""

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        table, indices = arrays
        rows, inside = np.zeros(node.shape, node.dtype), _inside(indices, len(table))
        rows[inside] = table[indices[inside]]
        return rows

    def gradient(self, node: Tensor, dy: Tensor, /) -> list[Rows | None]:
        return [Rows(node.inputs[1], dy), None]


@dataclass(frozen=True)
class Scatter(Primitive):
    """Inputs: a table, a vector of indices, and a row of values for each, applied in order."""

    mode: str

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        table, indices, values = arrays
        result, inside = table.copy(), _inside(indices, len(table))
        if self.mode == "set":
            result[indices[inside]] = values[inside]
        else:
            getattr(np, self.mode).at(result, indices[inside], values[inside])
        return result

    def gradient(self, node: Tensor, dy: Tensor, /) -> list[Tensor | None]:
        table, indices, values = node.inputs
        if self.mode == "add":
            return [dy, None, gather(dy, indices)]
        # The gradient of an element goes to one writer: the last of those whose value it kept.
        order = broadcast_to(arange(indices.size).reshape((-1,) + (1,) * (values.ndim - 1)), values.shape)
        claims = order if self.mode == "set" else where(equal(values, gather(node, indices)), order, -1)
        winner = scatter(full(table.shape, -1, order.dtype), indices, claims, "maximum")
        return [where(winner < 0, dy, 0), None, where(equal(gather(winner, indices), order), gather(dy, indices), 0)]


@dataclass(frozen=True)
class SegmentIds(Primitive):
    """From lengths to the segment of each position; -1 after the last segment."""

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        ends = np.cumsum(np.clip(arrays[0].astype(np.int64), 0, node.size))
        ids = np.searchsorted(ends, np.arange(node.size), side="right")
        return np.where(ids < len(ends), ids, -1)


@dataclass(frozen=True)
class SegmentSum(Primitive):
    """Inputs: rows, and the lengths of the consecutive runs of them to add up."""

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        values, lengths = arrays
        ids = SegmentIds().evaluate(segment_ids(node.inputs[1], len(values)), lengths)
        return Scatter("add").evaluate(node, np.zeros(node.shape, node.dtype), ids, values)

    def gradient(self, node: Tensor, dy: Tensor, /) -> list[Tensor | None]:
        values, lengths = node.inputs
        return [gather(dy, segment_ids(lengths, values.shape[0])), None]


@dataclass(frozen=True)
class FirstOccurrence(Primitive):
    """For each element of a vector of integers, the position of the first one equal to it."""

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        _, first, which = np.unique(arrays[0], return_index=True, return_inverse=True)
        return first[which]


@dataclass(frozen=True)
class UpdateRows(Primitive):
    """Runs `rule` on one row of each table for each index in turn.

    Inputs: the indices, the tables, the per-index values, and what the rule captured.
    """

    rule: Block
    per_index: int

    def evaluate(self, node: Tensor, /, *arrays: Any) -> list[np.ndarray]:
        indices, count = arrays[0], len(self.rule.outputs)
        tables = [table.copy() for table in arrays[1 : 1 + count]]
        values, captured = arrays[1 + count : 1 + count + self.per_index], arrays[1 + count + self.per_index :]
        for position in np.flatnonzero(_inside(indices, len(tables[0]))):
            row = indices[position]
            rows = [table[row].copy() for table in tables] + [value[position] for value in values]
            for table, updated in zip(tables, self.rule.evaluate([*rows, *captured]), strict=True):
                table[row] = updated
        return tables


def _index_vector(indices: Tensor, what: str = "indices") -> Tensor:
    if indices.dtype.kind not in "iu":
        raise ShapeError(f"{what} must be integers, not {indices.dtype}")
    return (indices if indices.dtype == INT32 else indices.astype(np.int64)).reshape(indices.size)


def _require_rows(table: Tensor) -> None:
    if not table.ndim:
        raise ShapeError("a scalar has no rows to index")


def gather(table: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """np.take: `axis` is replaced by the axes of `indices`. On axis 0 the table's gradient is sparse.

    An index outside the table reads zeros, so that -1 can pad. To refuse one, guard the indices with `check`.
    """
    axis = normalize_axis(axis, table.ndim)
    source = moveaxis(table, axis, 0)
    rows = Tensor(Gather(), [source, _index_vector(indices)], (indices.size, *source.shape[1:]), table.dtype)
    return moveaxis(rows, 0, axis).reshape(table.shape[:axis] + indices.shape + table.shape[axis + 1 :])


def take_along_axis(x: Tensor, indices: Tensor, axis: int = -1) -> Tensor:
    """np.take_along_axis, for `indices` whose other axes equal those of `x`. An index out of range is an error."""
    lines, picks = moveaxis(x, axis, -1), moveaxis(indices, axis, -1)
    if lines.shape[:-1] != picks.shape[:-1]:
        raise ShapeError(f"indices of {indices.shape} do not match {x.shape} outside axis {axis}")
    length, picks = lines.shape[-1], _index_vector(picks).reshape(picks.shape).astype(np.int64)
    message = f"The index {{value}} at position {{index}} is outside an axis of {length} elements."
    picks = g.check(picks, (picks >= -length) & (picks < length), message)
    starts = arange(math.prod(lines.shape[:-1]), np.int64).reshape(*lines.shape[:-1], 1) * length
    taken = gather(lines.reshape(lines.size), starts + where(picks < 0, picks + length, picks))
    return moveaxis(Tensor(g.autodiff.AlongLines(), [taken, lines, picks], taken.shape, taken.dtype), -1, axis)


def scatter(table: Tensor, indices: Tensor, values: Tensor, mode: str = "add") -> Tensor:
    """`table` with rows of `values` combined into it, by "add", "set", "maximum" or "minimum"."""
    _require_rows(table)
    if mode not in ("add", "set", "maximum", "minimum"):
        raise ShapeError(f"{mode!r} is not a way to scatter")
    if values.shape != indices.shape + table.shape[1:] or values.dtype != table.dtype:
        raise ShapeError(
            f"{values.dtype} values of {values.shape} do not match indices of {indices.shape} "
            f"into a {table.dtype} table of {table.shape}"
        )
    inputs = [table, _index_vector(indices), values.reshape(indices.size, *table.shape[1:])]
    return Tensor(Scatter(mode), inputs, table.shape, table.dtype)


def segment_ids(lengths: Tensor, total: int) -> Tensor:
    """The int32 segment of each of `total` positions; -1 beyond the sum of the lengths."""
    return Tensor(SegmentIds(), [_index_vector(lengths, "lengths")], (total,), INT32)


def segment_sum(values: Tensor, lengths: Tensor) -> Tensor:
    """Sums of consecutive runs of rows. Rows beyond the sum of the lengths are left out.

    `segment_sum(gather(table, ids), lengths)` runs as one kernel, also with a factor for each row.
    """
    _require_rows(values)
    inputs = [values, _index_vector(lengths, "lengths")]
    return Tensor(SegmentSum(), inputs, (lengths.size, *values.shape[1:]), values.dtype)


def first_occurrence(indices: Tensor) -> Tensor:
    """The int32 position, in the flattened `indices`, at which each one first appears."""
    return Tensor(FirstOccurrence(), [_index_vector(indices)], (indices.size,), INT32)


def merge_rows(rows: Rows, average: bool = False) -> Rows:
    """Add up, or average, the rows of each repeated index at its first place; its other places become padding."""
    indices, first = _index_vector(rows.indices), first_occurrence(rows.indices)
    values = rows.values.reshape(indices.size, *rows.values.shape[rows.indices.ndim :])
    merged = scatter(zeros_like(values), first, values)
    is_first = equal(first, arange(indices.size))
    if average:
        counts = scatter(full(first.shape, 0, values.dtype), first, full(first.shape, 1, values.dtype))
        merged = merged / where(is_first, counts, 1).reshape(first.shape + (1,) * (values.ndim - 1))
    return Rows(where(is_first, indices, -1), merged)


def update_rows(
    tables: Sequence[Tensor], indices: Tensor, values: Sequence[Tensor], rule: Callable[..., Sequence[Tensor]]
) -> list[Tensor]:
    """The tables after `rule(*table_rows, *value_rows)` has replaced their rows, for one index after another.

    The rule sees single rows, without the first axis. It may use any tensor from outside, such as a rate. Only the
    touched rows cost time; least if the rule keeps to element-wise functions and reductions over a whole row.
    """
    for table in tables:
        _require_rows(table)
    if not tables or any(table.shape[0] != tables[0].shape[0] for table in tables):
        raise ShapeError(f"the tables {[table.shape for table in tables]} differ in their number of rows")
    if any(value.shape[: indices.ndim] != indices.shape for value in values):
        raise ShapeError(f"values of {[value.shape for value in values]} do not match indices of {indices.shape}")
    values = [value.reshape(indices.size, *value.shape[indices.ndim :]) for value in values]

    def shaped_rule(*rows: Tensor) -> list[Tensor]:
        updated = rule(*rows)
        if [row.dtype for row in updated] != [table.dtype for table in tables]:
            raise ShapeError("a rule must return one row for each table, of that table's type")
        return [broadcast_to(row, table.shape[1:]) for row, table in zip(updated, tables, strict=True)]

    block, captured = trace(shaped_rule, [(x.shape[1:], x.dtype) for x in (*tables, *values)])
    return results(UpdateRows(block, len(values)), [_index_vector(indices), *tables, *values, *captured], tables)
