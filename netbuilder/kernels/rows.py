"""Kernels that pick rows by index. An index outside the table reads zeros and writes nothing."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import numpy as np

from netbuilder.kernels.builder import Builder, Kernel, Variable
from netbuilder.kernels.chain import Access, Chain, read, write
from netbuilder.kernels.functions import Accumulator, apply
from netbuilder.kernels.lookahead import LINE_BYTES
from netbuilder.kernels.values import I32, I64, U8, U32, U64, Pointer, Value

_AHEAD = 24  # Rows prefetched: about as many misses as the second-level cache keeps in flight.
_PREFETCHED_BYTES = 512  # The hardware follows on along a longer row.
_SORTED_AT_ONCE = 2048
_SUMMED_AT_ONCE = 32  # Columns, in one pass over a bag.


def _index(indices: Pointer, position: Value) -> Value:
    return (indices + position).load().to(I64)


def _inside(index: Value, count: Value) -> Value:
    return index.to(U64) < count.to(U64)


def _prefetch_row(k: Builder, row: Pointer, columns: Value) -> None:
    with k.loop(0, (columns * row.dtype.itemsize).min(_PREFETCHED_BYTES), LINE_BYTES) as offset:
        (row.of(U8) + offset).prefetch(level=2)


@dataclass(frozen=True)
class GatherRows(Kernel):
    """Copies rows of a table. A row has `outer` strided axes, then one of `columns`. A unit of work is one index."""

    dtype: np.dtype
    index_type: np.dtype
    outer: int
    access: Access

    def write(self, k: Builder) -> None:
        lanes = 1 if self.access is Access.REPEATED else k.target.lanes(max(self.dtype.itemsize, 4))
        table, indices = k.pointer("table", self.dtype), k.pointer("indices", self.index_type)
        is_single = self.access is Access.REPEATED  # Loads of single elements overlap with no help.
        columns, row_stride = k.constant(1) if is_single else k.integer("columns"), k.integer("row_stride")
        stride = k.integer("column_stride") if self.access is Access.STRIDED else None
        target = Variable(k.pointer("out", self.dtype) + k.begin * k.integer("row_size"))
        fetched = Variable(k.begin)
        with k.loop(k.begin, k.end) as position:
            if self.access is Access.VECTOR:
                with k.repeat(lambda: fetched.get() < (position + _AHEAD).min(k.end)):
                    _prefetch_row(k, table + _index(indices, fetched.get()) * row_stride, columns)
                    fetched.set(fetched.get() + 1)
            index = _index(indices, position)
            inside, row = _inside(index, k.integer("rows")), table + index * row_stride
            with contextlib.ExitStack() as loops:
                for axis in range(self.outer):
                    row += loops.enter_context(k.loop(0, k.integer(f"size.{axis}"))) * k.integer(f"stride.{axis}")
                with k.when(inside):
                    for column, mask in k.vectors(columns, lanes):
                        source = row + (column if stride is None else column * stride)
                        (target.get() + column).store(source.load(lanes, mask, stride), mask)
                with k.when(~inside), k.loop(0, columns) as column:
                    (target.get() + column).store(k.constant(0, self.dtype))
                target.set(target.get() + columns)


@dataclass(frozen=True)
class SumBags(Kernel):
    """Adds up consecutive runs of rows, picked by indices and scaled by weights if given. A unit is one bag."""

    dtype: np.dtype
    length_type: np.dtype
    index_type: np.dtype | None
    weighted: bool

    def write(self, k: Builder) -> None:
        lanes = k.target.lanes()
        table, lengths = k.pointer("table", self.dtype), k.pointer("lengths", self.length_type)
        columns, stride, total = k.integers("columns row_stride total")

        def row_at(position: Value) -> Value:
            return position if self.index_type is None else _index(k.pointer("indices", self.index_type), position)

        def add_up(first: Value, last: Value, out: Pointer, column: Value, vectors: int, mask: Value | None) -> None:
            sums = [Accumulator(k, "sum", self.dtype, lanes) for _ in range(vectors)]
            with k.loop(first, last) as position:
                coming = table + row_at((position + _AHEAD).min(total - 1)) * stride + column
                for offset in range(0, vectors * lanes, LINE_BYTES // self.dtype.itemsize):
                    (coming + offset).prefetch(level=2)
                (coming + (columns - column).min(vectors * lanes) + -1).prefetch(level=2)
                index = row_at(position)
                with k.when(_inside(index, k.integer("rows"))):
                    weight = read(k.pointer("weights", self.dtype) + position) if self.weighted else None
                    for j, accumulator in enumerate(sums):
                        values = read(table + index * stride + column + j * lanes, lanes, mask)
                        accumulator.add(values if weight is None else values * weight, None)
            for j, accumulator in enumerate(sums):
                write(out + column + j * lanes, accumulator.by_lane(), mask)

        cursor, vectors = Variable(k.constant(0)), _SUMMED_AT_ONCE // lanes
        with k.loop(0, k.end) as bag:
            first = cursor.get()
            last = first + _index(lengths, bag).max(0).min(total - first)
            cursor.set(last)
            with k.when(bag >= k.begin):
                out, whole = k.pointer("out", self.dtype) + bag * k.integer("out_stride"), columns & -_SUMMED_AT_ONCE
                with k.loop(0, whole, _SUMMED_AT_ONCE) as column:
                    add_up(first, last, out, column, vectors, None)
                for column, mask in k.vectors(columns - whole, lanes):
                    add_up(first, last, out, whole + column, 1, mask)


@dataclass(frozen=True)
class UpdateRowsInPlace(Kernel):
    """Runs a chain on the rows that `indices` name, in order. Store i goes back into operand i, a table.

    An operand is a row of `columns` (VECTOR) or one number (REPEATED). Its row is the index for a table, and else the
    position, or with a type in `lookups` an index of its own. A step may reduce a row. Units split the table's rows.
    """

    chain: Chain
    index_type: np.dtype
    lookups: tuple[np.dtype | None, ...]

    def write(self, k: Builder) -> None:
        indices, count = k.pointer("indices", self.index_type), k.integer("count")
        mine = k.array(_SORTED_AT_ONCE, I64)
        with k.loop(0, count, _SORTED_AT_ONCE) as start:
            # Collecting this thread's positions first keeps an unpredictable branch out of the main loop.
            found = Variable(k.constant(0))
            with k.loop(start, (start + _SORTED_AT_ONCE).min(count)) as position:
                index = _index(indices, position)
                owner = (((index >> 4).to(U32) * 0x9E3779B1).to(I64) * k.integer("units")) >> 32
                (mine + found.get()).store(position)
                is_mine = _inside(index, k.integer("rows")) & (owner >= k.begin) & (owner < k.end)
                found.set(found.get() + is_mine.to(I64))
            ahead = max(4, _AHEAD // len(self.chain.stores))
            with k.loop(0, found.get().min(ahead)) as turn:
                self._prefetch(k, _index(indices, (mine + turn).load()))
            with k.loop(0, found.get()) as turn:
                position, later = (mine + turn).load(), (mine + (turn + ahead).min(found.get() - 1)).load()
                self._update(k, _index(indices, position), position, _index(indices, later))

    def _row(self, k: Builder, operand: int, row: Value) -> Pointer:
        return k.pointer(f"in{operand}", self.chain.operands[operand].dtype) + row * k.integer(f"in{operand}.0")

    def _prefetch(self, k: Builder, index: Value) -> None:
        for table in range(len(self.chain.stores)):
            _prefetch_row(k, self._row(k, table, index), k.integer(f"in{table}.0"))

    def _update(self, k: Builder, index: Value, position: Value, coming: Value) -> None:
        """Update one row, and prefetch the row `coming` at the same pace."""
        operands, steps, stores = self.chain
        lanes, columns = k.target.lanes(), k.integer("columns")
        rows = [self._source(k, i, index if i < len(stores) else position) for i in range(len(operands))]
        numbers = {i: read(rows[i]) for i, operand in enumerate(operands) if operand.access is not Access.VECTOR}

        def value(i: int, known: dict[int, Value], column: Value, mask: Value | None) -> Value:
            if i not in known and i < len(operands):
                known[i] = read(rows[i] + column, lanes, mask)
            elif i not in known:
                step = steps[i - len(operands)]
                known[i] = apply(step.function, [value(j, known, column, mask) for j in step.inputs], step.dtype)
            return known[i]

        for i, step in enumerate(steps, len(operands)):
            if step.function in ("sum", "prod", "max", "min"):
                total = Accumulator(k, step.function, step.dtype, lanes)
                for column, mask in k.vectors(columns, lanes):
                    total.add(value(step.inputs[0], dict(numbers), column, mask), mask)
                numbers[i] = total.result()
            elif all(j in numbers for j in step.inputs):
                value(i, numbers, columns, None)
        wide = [table for table in range(len(stores)) if operands[table].access is Access.VECTOR]
        for column, mask in k.vectors(columns, lanes):
            known = dict(numbers)
            for table in wide:
                (self._row(k, table, coming) + column).prefetch(level=2)
            for table, updated in [(t, value(stores[t].value, known, column, mask)) for t in wide]:
                write(rows[table] + column, updated.splat(lanes), mask)
        for table, store in enumerate(stores):
            (self._row(k, table, coming + 1) + -1).prefetch(level=2)  # The row may end in one more line.
            if table not in wide:
                write(rows[table], numbers[store.value])

    def _source(self, k: Builder, operand: int, row: Value) -> Pointer:
        lookup = self.lookups[operand]
        if lookup is None:
            return self._row(k, operand, row)
        row = _index(k.pointer(f"in{operand}.indices", lookup), row)
        inside, place = _inside(row, k.integer(f"in{operand}.rows")), self._row(k, operand, row)
        return k.at(inside.select(place.address, k.integer("zeros")), place.dtype)


@dataclass(frozen=True)
class NumberSegments(Kernel):
    """Writes the segment of each of `total` positions, and -1 after the last segment."""

    length_type: np.dtype

    def write(self, k: Builder) -> None:
        out, total, lanes = k.pointer("out", I32), k.integer("total"), k.target.lanes()
        cursor = Variable(k.constant(0))

        def fill(length: Value, segment: Value) -> None:
            for position, mask in k.vectors(length, lanes):
                (out + cursor.get() + position).store(segment.to(I32).splat(lanes), mask)
            cursor.set(cursor.get() + length)

        with k.loop(0, k.integer("segments")) as segment:
            fill(_index(k.pointer("lengths", self.length_type), segment).max(0).min(total - cursor.get()), segment)
        fill(total - cursor.get(), k.constant(-1))
