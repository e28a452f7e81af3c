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

    A batch's sizes are the shape of an empty blob, its extent: the rows, the length of each padded input, and the
    number of ids in each input with uneven bags.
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
        self.axes = {name: axis for axis, name in enumerate([*data.sequences, *data.uneven], 1)}
        """Those of the extent that may change from batch to batch, by input."""

    @property
    def form(self) -> tuple[tuple[str, ...], ...]:
        """Equal for pickers whose instructions are."""
        return tuple(self.data.bags), tuple(self.axes), tuple(self.checked)

    def open(self) -> None:
        for name, array in self._lent.items():
            (self.memory.put if self._may_copy and array.nbytes <= COPIED_BYTES else self.memory.borrow)(name, array)

    def close(self) -> None:
        for name, array in self._lent.items():
            if name in self.memory and not (self._may_copy and array.nbytes <= COPIED_BYTES):
                del self.memory[name]

    def extents(self, batches: np.ndarray) -> list[tuple[int, ...]]:
        """For a matrix with the rows of each batch."""
        longest = (np.maximum(each.lengths[batches].max(1), 1).tolist() for each in self.data.sequences.values())
        ids = (self.data.bags[name][batches].sum(1, np.int64).tolist() for name in self.data.uneven)
        return [(batches.shape[1], *sizes, 0) for sizes in zip(*longest, *ids, strict=True)]

    def instructions(self, order: str, place: str, extent: str) -> list[ex.Instruction]:
        """They make the inputs and `ROWS` from the rows that the blob `order` lists from `place` on."""
        made = [ex.inline(_next_rows, [order, place, extent], [_PICKED, ROWS])]
        for name in self.tables:
            blob, read = self.data.inputs[name], [hidden("data", name), _PICKED]
            if name in self.data.sequences:
                read += [hidden("spans", name), hidden("fill", name), extent]
                body = functools.partial(_padded, blob=blob, axis=self.axes[name])
            elif name in self.data.uneven:
                read += [hidden("spans", name), extent]
                body = functools.partial(_uneven_bags, blob=blob, axis=self.axes[name])
            else:
                body = functools.partial(
                    _pick, blob=blob, is_bags=name in self.data.bags, is_checked=name in self.checked
                )
            made.append(ex.inline(body, read, [name]))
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


def _uneven_bags(
    values: g.Tensor, rows: g.Tensor, spans: g.Tensor, extent: g.Tensor, *, blob: Input, axis: int
) -> g.Tensor:
    own, count = g.gather(spans, rows), extent.shape[axis]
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
