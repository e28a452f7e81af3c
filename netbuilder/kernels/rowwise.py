"""Chains that reduce along a row and go on with the result, as a normalization or a softmax does.

A value is *wide*, with an element for each column, or *narrow*, with one for each row. Each reduction ends a pass over
the row, and the next pass finds the row in the first-level cache:

    pass 0: top = max(x)    pass 1: e = exp(x - top), kept; total = sum(e)    pass 2: store e * (1 / total)

A `band` of short rows goes through each pass together, so that the slow ends of their reductions overlap.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from netbuilder.kernels.builder import Builder, Kernel, unravel
from netbuilder.kernels.chain import Access, Chain, Stream, read, write
from netbuilder.kernels.functions import Accumulator, apply, combine, neutral, register_type
from netbuilder.kernels.values import BOOL, U8, Pointer, Value

REDUCTIONS = ("sum", "prod", "max", "min")  # As the function of a step, these reduce along the row.
MOST_BAND = 8
_NARROW = (Access.REPEATED, Access.SCALAR)
_SIDE_BY_SIDE = 4  # Running maxima, which hide each other's latency. Sums keep the order of a `Nest`.


class Passes:
    """In which pass each value of a chain is computed, and which are kept for a later one."""

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self.steps = dict(enumerate(chain.steps, len(chain.operands)))
        self.is_wide = [operand.access not in _NARROW for operand in chain.operands]
        self.ready = [0] * len(chain.operands)  # The first pass that can use it.
        for step in chain.steps:
            reduces = step.function in REDUCTIONS
            self.is_wide.append(not reduces and any(self.is_wide[i] for i in step.inputs))
            self.ready.append(max(self.ready[i] for i in step.inputs) + reduces)
        goals = [step.inputs[0] for step in chain.steps if step.function in REDUCTIONS]
        goals += [store.value for store in chain.stores if store.target.access is not Access.REPEATED]
        self.count = 1 + max((self.ready[value] for value in goals), default=-1)
        self.computed_in: dict[int, int] = {}
        self.last_read_in: dict[int, int] = {}
        for value in sorted(goals, key=self.ready.__getitem__):
            self._need(value, self.ready[value])
        # A stored value is read back from where it went.
        self.homes = {store.value: i for i, store in enumerate(chain.stores) if self._can_read_back(i)}
        again = (value for value, number in self.computed_in.items() if self.last_read_in[value] > number)
        self.kept = [value for value in again if value not in self.homes and not self.is_free_to_repeat(value)]
        work = list(self.computed_in.values())
        self.busiest = max(range(self.count), key=work.count, default=0)

    def is_free_to_repeat(self, value: int) -> bool:
        """Whether a step only compares positions, as a causal mask or a label's does."""
        operands, step = self.chain.operands, self.steps[value]
        wide = [i for i in step.inputs if self.is_wide[i]]
        return step.dtype == BOOL and all(i < len(operands) and operands[i].access is Access.POSITION for i in wide)

    def _need(self, value: int, number: int) -> None:
        self.last_read_in[value] = number
        if self.is_wide[value] and value in self.steps and value not in self.computed_in:
            self.computed_in[value] = number
            for source in self.steps[value].inputs:
                self._need(source, number)

    def _can_read_back(self, position: int) -> bool:
        value, target, reduction = self.chain.stores[position]
        return not reduction and target.access in (Access.VECTOR, Access.GIVEN) and value in self.computed_in

    @property
    def spare_bytes(self) -> int:
        """What the kept values need for one element."""
        return sum(register_type(self.steps[value].dtype).itemsize for value in self.kept)


passes_of = functools.lru_cache(256)(Passes)


class _RowWriter:
    """Writes the passes. A GIVEN stream is a block whose first row is `begin`, at the argument NAME from `scratch`.

    Rows of blocks and of kept values are `pitch` elements apart, a whole number of vectors. The latter come first.
    Both start at the column `origin`.
    """

    def __init__(self, k: Builder, chain: Chain, scratch: Pointer, outer: Sequence[Value], begin: Value) -> None:
        self.k, self.passes, self.lanes = k, passes_of(chain), k.target.lanes()
        self.scratch, self.outer, self.begin = scratch, outer, begin
        self.sources = [Stream(k, f"in{i}", operand, self.lanes) for i, operand in enumerate(chain.operands)]
        self.stores = [(store, Stream(k, f"out{i}", store.target, self.lanes)) for i, store in enumerate(chain.stores)]
        self.kept: dict[int, Pointer] = {}
        start = scratch.of(U8)
        for value in self.passes.kept:
            self.kept[value] = start.of(register_type(self.passes.steps[value].dtype))
            start += k.integer("band") * k.integer("pitch") * self.kept[value].dtype.itemsize
        narrow = {value: step for value, step in self.passes.steps.items() if not self.passes.is_wide[value]}
        self.narrow = {value: k.array(MOST_BAND, register_type(step.dtype)) for value, step in narrow.items()}

    def write(self, end: Value, first_column: Value, end_column: Value, origin: Value | int = 0) -> None:
        k, band = self.k, self.k.integer("band")
        self.columns, self.origin = (first_column, end_column), origin
        for store, target in self.stores:
            if store.reduction:
                start = k.constant(neutral(store.reduction, target.dtype), register_type(target.dtype))
                for column, mask in k.vectors(end_column, self.lanes):
                    target.store([*self.outer, self.begin], column, mask, start)
        with k.loop(self.begin, end, band) as first:
            for number in range(-1, self.passes.count):
                with k.loop(0, band.min(end - first)) as self.in_band:
                    self.index = [*self.outer, first + self.in_band]
                    self._finish_row(number + 1, self._pass(number) if number >= 0 else {})

    def _narrow_value(self, value: int) -> Value:
        if value in self.narrow:
            return (self.narrow[value] + self.in_band).load()
        return self.sources[value].load(self.index, self.begin, None)

    def _finish_row(self, number: int, totals: dict[int, Value]) -> None:
        """Compute and store the narrow values that pass `number` is the first to know."""
        for value, place in self.narrow.items():
            if self.passes.ready[value] == number:
                function, dtype, inputs = self.passes.steps[value]
                if value not in totals:
                    totals[value] = apply(function, [self._narrow_value(i) for i in inputs], dtype)
                (place + self.in_band).store(totals[value])
        for store, target in self.stores:
            if target.access is Access.REPEATED and self.passes.ready[store.value] == number:
                write(target.row(self.index), self._narrow_value(store.value))

    def _pass(self, number: int) -> dict[int, Value]:
        """One pass over one row; returns its reductions."""
        k, passes = self.k, self.passes
        steps = {v: s for v, s in passes.steps.items() if s.function in REDUCTIONS and passes.ready[v] == number + 1}
        ways = _SIDE_BY_SIDE if steps and all(step.function in ("max", "min") for step in steps.values()) else 1
        totals = {v: [Accumulator(k, s.function, s.dtype, self.lanes) for _ in range(ways)] for v, s in steps.items()}
        usable = (value for value, ready in enumerate(passes.ready) if ready <= number and not passes.is_wide[value])
        narrow = {value: self._narrow_value(value) for value in usable}
        for way, column, mask in self._vectors(ways):
            values = dict(narrow)
            if number == passes.busiest:
                self._prefetch(column)
            for value, step in steps.items():
                totals[value][way].add(self._wide_value(step.inputs[0], number, values, column, mask), mask)
            self._store(number, values, column, mask)
        for first, *others in totals.values():
            for other in others:
                first.add(other.by_lane(), None)
        return {value: first.result() for value, (first, *_) in totals.items()}

    def _prefetch(self, column: Value) -> None:
        """Only the first pass reads from memory and the last writes there. This keeps it busy in between."""
        index = [*self.outer, self.index[-1] + self.k.integer("band")]
        for stream in (*self.sources, *(target for store, target in self.stores if not store.reduction)):
            if stream.access is Access.VECTOR:
                (stream.row(index) + column).prefetch(level=2)

    def _vectors(self, ways: int) -> Iterator[tuple[int, Value, Value | None]]:
        k, (first, end) = self.k, self.columns
        if ways > 1:
            start, first = first, first + ((end - first) & -(ways * self.lanes))
            with k.loop(start, first, ways * self.lanes) as column:
                yield from ((way, column + way * self.lanes, None) for way in range(ways))
        for position, mask in k.vectors(end - first, self.lanes):
            yield 0, first + position, mask

    def _in_block(self, stream: Stream, column: Value) -> Pointer:
        offset = self.k.integer(stream.name) + (self.index[-1] - self.begin) * self.k.integer("pitch")
        return self.scratch.of(stream.dtype) + (offset - self.origin) + column

    def _in_spare(self, value: int, column: Value) -> Pointer:
        return self.kept[value] + (self.in_band * self.k.integer("pitch") - self.origin) + column

    def _load(self, stream: Stream, column: Value, mask: Value | None) -> Value:
        if stream.access is Access.GIVEN:
            return read(self._in_block(stream, column), self.lanes)
        return stream.load(self.index, column, mask)

    def _wide_value(
        self, value: int, number: int, values: dict[int, Value], column: Value, mask: Value | None
    ) -> Value:
        passes = self.passes
        if value in values:
            return values[value]
        if value not in passes.steps:
            values[value] = self._load(self.sources[value], column, mask)
        elif passes.computed_in[value] == number or passes.is_free_to_repeat(value):
            function, dtype, inputs = passes.steps[value]
            values[value] = apply(function, [self._wide_value(i, number, values, column, mask) for i in inputs], dtype)
        elif value in self.kept:
            values[value] = self._in_spare(value, column).load(self.lanes)
        else:
            values[value] = self._load(self.stores[passes.homes[value]][1], column, mask)
        return values[value]

    def _store(self, number: int, values: dict[int, Value], column: Value, mask: Value | None) -> None:
        """All loads come before all stores, so a block may replace one that no later pass reads."""
        stores = [pair for pair in self.stores if self.passes.ready[pair[0].value] == number]
        stores = [(store, target) for store, target in stores if target.access is not Access.REPEATED]
        for store, _ in stores:
            self._wide_value(store.value, number, values, column, mask)
        for value in self.kept:
            if self.passes.computed_in[value] == number:
                self._in_spare(value, column).store(values[value])
        for store, target in stores:
            result = values[store.value].splat(self.lanes)
            if store.reduction:
                result = combine(store.reduction, target.load(self.index, column, mask), result)
            if target.access is Access.GIVEN:
                self._in_block(target, column).store(result)
            else:
                target.store(self.index, column, mask, result)


@dataclass(frozen=True)
class RowNest(Kernel):
    """A chain over [*outer, block, row, column], with `outer` axes of size.0, size.1, ... A unit is one block of rows.

    The rows count from the start of the first block. A store with a reduction gives the totals of its block's columns.
    """

    chain: Chain
    outer: int

    def write(self, k: Builder) -> None:
        sizes = [k.integer(f"size.{axis}") for axis in range(self.outer + 1)]
        rows, block_rows, columns = k.integers("rows block_rows columns")
        with k.loop(k.begin, k.end) as unit:
            index = unravel(unit, sizes)
            begin = index[-1] * block_rows
            _RowWriter(k, self.chain, k.scratch, index, begin).write(
                rows.min(begin + block_rows), k.constant(0), columns
            )


@dataclass(frozen=True)
class RowsOfBlock(Kernel):
    """A chain over rows [begin, end) of [*outer, row, column], some of whose streams are blocks in scratch memory.

    Its fields are that memory, the column at which the blocks start, the first column (both whole numbers of vectors),
    the end of the columns, and the index.
    """

    chain: Chain
    outer: int

    def write(self, k: Builder) -> None:
        scratch, origin, first_column, end_column, *index = k.fields(4 + self.outer)
        _RowWriter(k, self.chain, k.at(scratch, U8), index, k.begin).write(k.end, first_column, end_column, origin)
