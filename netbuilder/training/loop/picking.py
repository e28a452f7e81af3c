"""The instructions by which a plan picks its own batch from a data set."""

from __future__ import annotations

import functools
from collections.abc import Collection

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.compiler import Memory
from netbuilder.training.feeding.inputs import Input
from netbuilder.training.feeding.tables import Columns, Dataset
from netbuilder.training.state import hidden
from netbuilder.training.step.bound import ROWS
from netbuilder.training.step.divergence import greatest_magnitude

COPIED_BYTES = 1 << 20
"""A smaller array is copied to where the last one was, which is quicker than pointing a plan at it."""

_PICKED = hidden("picked rows")


class Picker:
    """Lends `tables`, the gatherable form of `data`, to a memory.

    A batch's sizes are the shapes of empty blobs, its extents. The first has the rows, and then the length of each
    padded input. Each input with uneven bags has one more, for its number of ids.
    """

    def __init__(self, memory: Memory, data: Dataset, tables: Columns, may_copy: bool = True) -> None:
        self.memory, self.data, self.tables, self._may_copy = memory, data, tables, may_copy
        self.checked: Collection[str] = ()
        """The inputs that each step checks for NaN."""
        self._lent = {hidden("data", name): table for name, table in tables.items()}
        for name, each in data.sequences.items():
            self._lent[hidden("spans", name)] = np.stack([each.starts, each.lengths], 1)
            self._lent[hidden("fill", name)] = each.fill
        for name in data.uneven:
            self._lent[hidden("spans", name)] = np.stack([data.starts[name], data.bags[name]], 1).astype(np.int64)
        self.varying = (*data.sequences, *data.uneven)
        """The inputs whose sizes change from batch to batch."""

    @property
    def form(self) -> tuple[tuple[str, ...], ...]:
        """Equal for pickers whose instructions are."""
        return tuple(self.data.bags), self.varying, tuple(self.checked)

    def open(self) -> None:
        for name, array in self._lent.items():
            (self.memory.put if self._may_copy and array.nbytes <= COPIED_BYTES else self.memory.borrow)(name, array)

    def close(self) -> None:
        for name, array in self._lent.items():
            if name in self.memory and not (self._may_copy and array.nbytes <= COPIED_BYTES):
                del self.memory[name]

    def extents(self, extent: str, batches: np.ndarray) -> list[dict[str, g.Shape]]:
        """For a matrix with the rows of each batch. `extent` names the first."""
        longest = [np.maximum(each.lengths[batches].max(1), 1).tolist() for each in self.data.sequences.values()]
        shapes = {extent: [(batches.shape[1], *(x[step] for x in longest), 0) for step in range(len(batches))]}
        for name in self.data.uneven:
            shapes[_id_extent(name)] = [(n, 0) for n in self.data.bags[name][batches].sum(1, np.int64).tolist()]
        return [dict(zip(shapes, step, strict=True)) for step in zip(*shapes.values(), strict=True)]

    def put_extents(self, extent: str, rows: np.ndarray) -> None:
        """Those of the batch of these rows."""
        for name, shape in self.extents(extent, rows[None])[0].items():
            self.memory.writable(name, shape, np.dtype(float))

    def instructions(self, order: str, place: str, extent: str) -> list[ex.Instruction]:
        """They make the inputs and `ROWS` from the rows that the blob `order` lists from `place` on."""
        made = [ex.inline(_next_rows, [order, place, extent], [_PICKED, ROWS])]
        axes = {name: axis for axis, name in enumerate(self.data.sequences, 1)}
        for name in self.tables:
            blob, read = self.data.inputs[name], [hidden("data", name), _PICKED]
            if name in axes:
                read += [hidden("spans", name), hidden("fill", name), extent]
                body = functools.partial(_padded, blob=blob, axis=axes[name])
            elif name in self.data.uneven:
                read = [_id_extent(name), *read, hidden("spans", name)]
                body = functools.partial(_uneven_bags, blob=blob)
            else:
                body = functools.partial(
                    _pick, blob=blob, is_bags=name in self.data.bags, is_checked=name in self.checked
                )
            made.append(ex.inline(body, read, [name], ragged=[0] * (name in self.data.uneven)))
        return made


def _next_rows(order: g.Tensor, place: g.Tensor, extent: g.Tensor) -> tuple[g.Tensor, g.Tensor]:
    size = extent.shape[0]
    return g.gather(order, place + g.arange(size, np.int64)), g.constant(size, np.float64)


def _pick(table: g.Tensor, rows: g.Tensor, *, blob: Input, is_bags: bool, is_checked: bool) -> g.Tensor:
    batch = g.gather(table, rows) if table.ndim else table
    batch = blob.cast(batch.reshape(batch.shape[0] * batch.shape[1], *batch.shape[2:]) if is_bags else batch)
    return (
        g.check(batch, g.isfinite(greatest_magnitude(batch)), f"{blob.name!r} is not finite") if is_checked else batch
    )


def _id_extent(name: str) -> str:
    return hidden("extent of ids", name)


def _uneven_bags(extent: g.Tensor, values: g.Tensor, rows: g.Tensor, spans: g.Tensor, *, blob: Input) -> g.Tensor:
    own, count = g.gather(spans, rows), extent.shape[0]
    starts, lengths = own[:, 0], own[:, 1]
    shifts = g.gather(starts + lengths - g.cumsum(lengths, 0), g.segment_ids(lengths, count))
    return blob.cast(g.gather(values, shifts + g.arange(count, np.int64)))


def _padded(
    values: g.Tensor, rows: g.Tensor, spans: g.Tensor, fill: g.Tensor, extent: g.Tensor, *, blob: Input, axis: int
) -> g.Tensor:
    own, steps = g.gather(spans, rows), g.arange(extent.shape[axis], np.int64)
    is_real = steps < own[:, 1:]
    batch = g.gather(values, g.where(is_real, own[:, :1] + steps, -1))
    return blob.cast(g.where(is_real.reshape(*is_real.shape, *(1,) * (values.ndim - 1)), batch, fill))
