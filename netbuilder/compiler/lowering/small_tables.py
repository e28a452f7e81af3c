"""When a batch looks up each row of a table many times, as with characters, products are taken on the table instead."""

from __future__ import annotations

from typing import NamedTuple

from netbuilder import graph as g
from netbuilder.compiler.simplify import COPY, shortens
from netbuilder.graph.indexing import Gather, Scatter
from netbuilder.graph.reductions import MatMul
from netbuilder.graph.tensor import Shape, Tensor
from netbuilder.graph.views import Reshape, Transpose, inverse

_LEAST_REPEATS = 4
_LEAST_WIDTH = 32  # Moving a narrower row costs as much as multiplying it.


def _unshaped(x: Tensor) -> Tensor:
    return x.inputs[0] if isinstance(x.primitive, Reshape) else x


class _Reordered(NamedTuple):
    """The rows of `source`, laid out in `shape` and transposed by `axes`, as from batch-major to time-major."""

    source: Tensor
    shape: Shape
    axes: Shape

    @classmethod
    def of(cls, x: Tensor) -> _Reordered:
        moved = _unshaped(x)
        moved = moved.inputs[0] if moved.primitive == COPY else moved
        if isinstance(moved.primitive, Transpose) and moved.primitive.axes[-1] == moved.ndim - 1:
            (laid,) = moved.inputs
            source = _unshaped(laid)
            if (source.shape, source.dtype) == (x.shape, x.dtype) and laid.shape[-1:] == x.shape[1:]:
                return cls(source, laid.shape[:-1], moved.primitive.axes[:-1])
        return cls(x, x.shape[:1], (0,))

    def do(self, indices: Tensor) -> Tensor:
        return g.transpose(indices.reshape(self.shape), self.axes).reshape(indices.shape)

    def undo(self, indices: Tensor) -> Tensor:
        moved = indices.reshape([self.shape[axis] for axis in self.axes])
        return g.transpose(moved, inverse(self.axes)).reshape(indices.shape)


def _pays(table: Tensor, indices: Tensor, other_width: int) -> bool:
    is_small = 0 < _LEAST_REPEATS * table.shape[0] <= indices.size
    return table.ndim == 2 and is_small and min(table.shape[1], other_width) >= _LEAST_WIDTH


def _lookup(x: Tensor, other_width: int) -> tuple[Tensor, Tensor] | None:
    """The table and the indices that give `x`, if the table is worth multiplying."""
    rows = _Reordered.of(x)
    if not isinstance(rows.source.primitive, Gather):
        return None
    table, indices = rows.source.inputs
    return (table, rows.do(indices)) if _pays(table, indices, other_width) else None


def _sums(table: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    """For each row of the table, the sum of the `rows` that have its index."""
    return g.scatter(g.full((table.shape[0], rows.shape[1]), 0, rows.dtype), indices, rows)


def _used(table: Tensor, indices: Tensor) -> Tensor:
    """A NaN in a row that is not looked up must reach no result, not even times zero."""
    marks = g.scatter(g.full(table.shape[:1], 0, table.dtype), indices, g.full(indices.shape, 1, table.dtype), "set")
    return g.where(marks.reshape(-1, 1) > 0, table, 0)


@shortens(MatMul)
def _product(_: MatMul, a: Tensor, b: Tensor) -> Tensor | None:
    """A layer on looked-up rows, or its weight's gradient in either layout."""
    if a.ndim != 2:
        return None
    if found := _lookup(a, b.shape[1]):
        return g.gather(found[0] @ b, found[1])
    if isinstance(a.primitive, Transpose):
        if found := _lookup(a.inputs[0], b.shape[1]):
            return _used(*found).T @ _sums(*found, b)
        if found := _lookup(b, a.shape[0]):
            return _sums(*found, a.inputs[0]).T @ _used(*found)
    return None


@shortens(Scatter)
def _table_gradient(scatter: Scatter, table: Tensor, indices: Tensor, values: Tensor) -> Tensor | None:
    rows = _Reordered.of(values)
    if scatter.mode == "add" and isinstance(rows.source.primitive, MatMul):
        gradient, weights = rows.source.inputs
        if _pays(table, indices, gradient.shape[-1]):
            return table + _sums(table, rows.undo(indices), gradient) @ weights
    return None
