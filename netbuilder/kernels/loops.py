"""The kernels that run a chain: over a loop nest, or over a block that a matrix product has just finished."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from netbuilder.kernels.builder import Builder, Kernel, Variable, unravel
from netbuilder.kernels.chain import Chain, ChainWriter, write
from netbuilder.kernels.functions import Accumulator, combine, neutral, register_type
from netbuilder.kernels.values import Pointer, Value

_PROLOGUE_ROWS = 8  # At a time, so that memory is read nearly in order.


@dataclass(frozen=True)
class Single(Kernel):
    """A chain on one element, as for a rate or a counter."""

    chain: Chain

    def write(self, k: Builder) -> None:
        ChainWriter(k, self.chain, lanes=1).run([], k.constant(0), None)


@dataclass(frozen=True)
class Nest(Kernel):
    """A chain over `kept` outer axes, then `reduced` axes, then a vectorised inner axis; size.0, size.1, ... long.

    A unit of work is one index of the kept axes. Long axes arrive cut into blocks, of which the last may be short:
    the last kept axis advances by `column_step` through `all_columns`, and the first by `row_step` through `all_rows`.
    """

    chain: Chain
    kept: int
    reduced: int
    reduces_inner: bool

    def write(self, k: Builder) -> None:
        lanes = k.target.lanes()
        writer = ChainWriter(k, self.chain, lanes)
        with self._kept_loops(k) as kept:
            columns = k.integer("columns").min(k.integer("all_columns") - kept[-1] * k.integer("column_step"))
            if self.reduces_inner:
                self._reduce_along(k, writer, kept, columns)
            else:
                self._reduce_across(k, writer, kept, columns)

    @contextlib.contextmanager
    def _kept_loops(self, k: Builder) -> Iterator[list[Value]]:
        if self.kept == 1:
            with k.loop(k.begin, k.end) as unit:
                yield [unit]
            return
        with unravelling(k, k.begin, k.end, [k.integer(f"size.{axis}") for axis in range(self.kept)]) as index:
            yield index

    def _reduced_sizes(self, k: Builder, kept: list[Value]) -> list[Value]:
        sizes = [k.integer(f"size.{self.kept + axis}") for axis in range(self.reduced)]
        if sizes:
            sizes[0] = sizes[0].min(k.integer("all_rows") - kept[0] * k.integer("row_step"))
        return sizes

    def _reductions(self) -> list[tuple[int, str, np.dtype]]:
        return [(i, s.reduction, s.target.dtype) for i, s in enumerate(self.chain.stores) if s.reduction]

    def _reduce_along(self, k: Builder, writer: ChainWriter, kept: list[Value], columns: Value) -> None:
        lanes = k.target.lanes()
        totals = {i: Accumulator(k, kind, dtype, lanes) for i, kind, dtype in self._reductions()}
        with nested_loops(k, self._reduced_sizes(k, kept)) as index:
            for column, mask in k.vectors(columns, lanes):
                values = writer.run(kept + index, column, mask)
                for i, total in totals.items():
                    total.add(values[i], mask)
        for i, total in totals.items():
            write(writer.targets[i].row(kept), total.result())

    def _reduce_across(self, k: Builder, writer: ChainWriter, kept: list[Value], columns: Value) -> None:
        """Totals build up in the target's row, a `band` of rows at a time, so that the operands stream in order."""
        lanes = k.target.lanes()
        for i, kind, dtype in self._reductions():
            for column, mask in k.vectors(columns, lanes):
                writer.targets[i].store(kept, column, mask, k.constant(neutral(kind, dtype), register_type(dtype)))
        *outer, rows = self._reduced_sizes(k, kept) or [k.constant(1)]
        band = k.integer("band") if self.reduced else 1
        with nested_loops(k, outer) as index, k.loop(0, rows, band) as first:
            for column, mask in k.vectors(columns, lanes):
                totals = {i: Variable(writer.targets[i].load(kept, column, mask)) for i, *_ in self._reductions()}
                with k.loop(first, rows.min(first + band)) as row:
                    values = writer.run(kept + index + [row] * bool(self.reduced), column, mask)
                    for i, kind, _ in self._reductions():
                        totals[i].set(combine(kind, totals[i].get(), values[i]))
                for i, total in totals.items():
                    writer.targets[i].store(kept, column, mask, total.get())


@contextlib.contextmanager
def unravelling(k: Builder, begin: Value, end: Value, sizes: list[Value]) -> Iterator[list[Value]]:
    """A loop over the row-major indices of the positions [begin, end). It divides only once for each line."""
    done = Variable(begin)
    with k.repeat(lambda: done.get() < end):
        *outer, first = unravel(done.get(), sizes)
        run = (sizes[-1] - first).min(end - done.get())
        with k.loop(first, first + run) as last:
            yield [*outer, last]
        done.set(done.get() + run)


@contextlib.contextmanager
def nested_loops(k: Builder, sizes: list[Value]) -> Iterator[list[Value]]:
    with contextlib.ExitStack() as loops:
        yield [loops.enter_context(k.loop(0, size)) for size in sizes]


@dataclass(frozen=True)
class Epilogue(Kernel):
    """A chain over [batch, row, column], one of whose operands is a block of sums that is still in the cache.

    Being a kernel of its own, it is compiled once for all the products that it follows. Call it with `finish`.
    """

    chain: Chain
    dtype: np.dtype

    def write(self, k: Builder) -> None:
        lanes = k.target.lanes()
        writer = ChainWriter(k, self.chain, lanes)
        address, stride, batch, first_column, columns = k.fields(5)
        with k.loop(k.begin, k.end) as row:
            sums = k.at(address, self.dtype) + (row - k.begin) * stride
            for column, mask in k.vectors(columns, lanes):
                writer.run([batch, row], first_column + column, mask, given=(sums + column).load(lanes, mask))


def finish(
    k: Builder, sums: Pointer, stride: Value, batch: Value, rows: tuple[Value, Value], columns: tuple[Value, Value]
) -> None:
    """Pass a block of sums to the `Epilogue` in the argument "epilogue". `rows` and `columns` are (first, count)."""
    k.call_kernel("epilogue", rows[0], rows[0] + rows[1], k.record([sums.address, stride, batch, *columns]))


@dataclass(frozen=True)
class ColumnEpilogue(Kernel):
    """An `Epilogue` that runs down the rows, so that what belongs to a column stays in a register, totals included.

    The batch index only picks a slot for the totals. Call it with `finish_columns`.
    """

    chain: Chain
    dtype: np.dtype

    def write(self, k: Builder) -> None:
        lanes = k.target.lanes()
        writer = ChainWriter(k, self.chain, lanes)
        address, stride, slot, resumes, first_column, columns = k.fields(6)
        reductions = [(i, s.reduction, s.target.dtype) for i, s in enumerate(self.chain.stores) if s.reduction]
        for position, mask in k.vectors(columns, lanes):
            column, first_row = first_column + position, [slot, k.constant(0)]
            totals = [Accumulator(k, kind, dtype, lanes) for _, kind, dtype in reductions]
            with k.when(resumes.ne(0)):
                for total, (i, *_) in zip(totals, reductions, strict=True):
                    total.add(writer.targets[i].load(first_row, column, mask), None)
            with k.loop(k.begin, k.end) as row:
                sums = k.at(address, self.dtype) + position + (row - k.begin) * stride
                values = writer.run([slot, row], column, mask, given=sums.load(lanes, mask))
                for total, (i, *_) in zip(totals, reductions, strict=True):
                    total.add(values[i], None)
            for total, (i, *_) in zip(totals, reductions, strict=True):
                writer.targets[i].store(first_row, column, mask, total.by_lane())


def finish_columns(
    k: Builder,
    sums: Pointer,
    stride: Value,
    slot: Value,
    resumes: Value,
    rows: tuple[Value, Value],
    columns: tuple[Value, Value],
) -> None:
    """Like `finish`, for a `ColumnEpilogue`. The totals in `slot` start afresh if `resumes` is 0."""
    k.call_kernel("epilogue", rows[0], rows[0] + rows[1], k.record([sums.address, stride, slot, resumes, *columns]))


@dataclass(frozen=True)
class Prologue(Kernel):
    """A chain over [row, column] that fills `end` rows of a block, from row `begin` of its operands on.

    It writes whole vectors. Those that reach into the next row go first, so that their excess is covered.
    """

    chain: Chain

    def write(self, k: Builder) -> None:
        lanes = k.target.lanes(self.chain.stores[0].target.dtype.itemsize)
        writer = ChainWriter(k, self.chain, lanes)
        address, stride, row_step, first_column, columns = k.fields(5)

        def fill(first: Value, position: Value, mask: Value | None) -> None:
            with k.loop(first, k.end.min(first + _PROLOGUE_ROWS)) as row:
                (value,) = writer.run([k.begin + row * row_step], first_column + position, mask)
                (k.at(address, value.dtype) + position + row * stride).store(value.splat(lanes))

        whole = columns & -lanes
        with k.loop(0, k.end, _PROLOGUE_ROWS) as first:
            with k.when(whole < columns):
                fill(first, whole, k.mask(columns - whole, lanes))
            with k.loop(0, whole, lanes) as position:
                fill(first, position, None)
