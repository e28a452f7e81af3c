"""Asks `graph.rows` about a net's forward pass, and keeps the answers in terms of its instructions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.errors import NetBuilderError
from netbuilder.graph.elementwise import Map
from netbuilder.graph.reductions import intercepting_sums
from netbuilder.graph.rows import MEMBERS, ROWS, Place, RowFlow
from netbuilder.graph.sizes import value_at_hand
from netbuilder.graph.sources import Placeholder
from netbuilder.graph.tensor import toposort
from netbuilder.graph.views import Reshape
from netbuilder.training.feeding.tables import Columns, Dataset, Inputs, count_rows, row_columns, stand_ins
from netbuilder.training.state import hidden

_FIRST_ROW = hidden("first row")
_MOST_REMEMBERED = 64


class Sum(NamedTuple):
    """One call of `sum` in the body of an operator. It is the same call for a batch of any shape."""

    stream: int | None
    """That of the instruction, which its gradient and every other copy of it share."""
    number: int
    place: Place | None
    """Where the rows lie in what is added up."""


@contextlib.contextmanager
def noting_sums() -> Iterator[list[g.Tensor]]:
    """Gives a list to which each call of `sum` inside adds its result."""
    results: list[g.Tensor] = []

    def note(x: g.Tensor, add_up: Callable[[g.Tensor], g.Tensor]) -> g.Tensor:
        results.append(add_up(x))
        return results[-1]

    with intercepting_sums(note):
        yield results


class BlobFacts(NamedTuple):
    """What one blob has to do with the rows."""

    has_rows: bool = False
    is_apart: bool = False
    """Its first axis is that of the rows, and no row depends on the others."""
    is_mean: bool = False
    """Its mean over a whole batch follows exactly from those over the parts."""
    tie: ex.Instruction | None = None
    """Where the rows meet, or where their sums stop adding up."""
    last_sums: tuple[Sum, ...] = ()
    """Those that a weight for each row must reach."""
    unweighable: ex.Instruction | None = None
    totals: tuple[Sum, ...] = ()
    """The terms that are sums, and so grow with the batch."""
    counted: Mapping[Sum, tuple[Sum, ...]] = {}
    """For each count other than that of the rows, such as the sum of a mask, the sums that it divides."""
    is_counted_alone: bool = False
    """One count divides all of its sums."""
    divisors: tuple[Sum, ...] = ()
    """Those of the `last_sums` that go into a count."""
    bare_counts: tuple[Sum, ...] = ()
    """Those that give 0 / 0 for rows in which they count nothing."""
    leak: ex.Instruction | None = None
    """A sum that may add something where its count is zero, which a mean over that count then lacks."""

    @property
    def sums(self) -> set[Sum]:
        """All that its value, or its weight among batches, is made from."""
        return {*self.last_sums, *self.totals, *self.divisors}.union(self.counted, *self.counted.values())


@dataclass(frozen=True, eq=False)
class RowFacts:
    values: Mapping[str, BlobFacts]
    """A blob is missing if only a run could tell."""
    is_general: bool = False
    """Whether sums and means can be told apart: no code has taken the number of rows as an int, or run in Python."""
    scanned: ex.Instruction | None = None
    """A recurrence that takes the rows for its time steps."""
    holds_for: Callable[[int], bool] = lambda rows: False
    error: NetBuilderError | None = None
    """Why the net could not be traced."""

    def __getitem__(self, name: str) -> BlobFacts:
        return self.values.get(name, BlobFacts())

    @property
    def has_counts(self) -> bool:
        return any(value.counted for value in self.values.values())

    @property
    def bare_counts(self) -> set[Sum]:
        return {count for value in self.values.values() for count in value.bare_counts}


NOTHING_KNOWN = RowFacts({})


class RowAnalysis:
    """The facts about some blobs of one forward pass, for each kind of batch.

    Args:
        learned: The parameters that training changes. A sum that depends on one is no count.
        training: Besides the mode: batch norm and random numbers may tie rows, as users know that they do.
        for_cutting: The facts hold for the exact shape of a row, and nothing runs to find them. Otherwise they serve
            rows of any length, and an operator in Python runs once more, since only that shows its results' shapes.
    """

    def __init__(
        self,
        forward: Sequence[ex.Instruction],
        names: Sequence[str],
        inputs: Inputs,
        held: Mapping[str, Any],
        learned: Collection[str] = (),
        training: bool = False,
        for_cutting: bool = False,
    ) -> None:
        self.forward = ex.prune(forward, names, effects=False)
        self.names, self.inputs, self.held, self.learned = names, inputs, held, learned
        self.training, self.for_cutting = training, for_cutting
        self._known: dict[Hashable, RowFacts] = {}

    def of(self, batch: Columns) -> RowFacts:
        """Only the shapes and types of `batch` decide."""
        most = np.inf if self.for_cutting else 2
        key = tuple((x.dtype.kind, x.ndim, *(min(size, most) for size in x.shape[1:])) for x in batch.values())
        if key not in self._known:
            try:
                facts = self._analysed({name: x for name, x in batch.items() if name in self.inputs})
            except NetBuilderError as error:  # The run itself will say what is wrong, in the batch's own sizes.
                return RowFacts({}, error=error)
            if len(self._known) >= _MOST_REMEMBERED:
                del self._known[next(iter(self._known))]
            self._known[key] = facts
        return self._known[key]

    def _analysed(self, batch: Columns) -> RowFacts:
        by_row = row_columns(batch, self.inputs)
        if count_rows(by_row) == 1 and {len(x) for x in by_row.values()} == {1}:  # One row would pass for a broadcast.
            batch = Dataset(batch, self.inputs).take(np.zeros(2, np.int64))
        rows = count_rows(row_columns(batch, self.inputs))
        members = next((len(x) for name, x in batch.items() if self.inputs[name].lengths and name not in by_row), 0)
        sizes = g.FreeSizes({ROWS: max(rows, 2), MEMBERS: max(members, 2)})
        firsts = {name: n for name, x in batch.items() if (n := self._first_size(name, x, rows, sizes)) is not None}
        blobs = stand_ins(self.forward, self.held, self.inputs, batch, firsts)
        unplaced = [blobs[name] for name, x in batch.items() if x.ndim and name not in firsts]
        opaque = [x for x in toposort(unplaced) if isinstance(x.primitive, Placeholder)]
        first_row = g.placeholder(_FIRST_ROW, (), np.int64)
        sums = self._trace(blobs, batch, first_row, opaque)
        outputs = {name: blobs[name] for name in self.names if name in blobs}
        flow = RowFlow(outputs.values(), sizes, opaque, first_row, self._is_excused)
        values = {name: self._value(flow, x, sums) for name, x in outputs.items()}
        return RowFacts(values, flow.is_general, _origin(flow.scanned), flow.holds_for)

    def _first_size(self, name: str, array: np.ndarray, rows: int, sizes: g.FreeSizes) -> int | None:
        blob = self.inputs[name]
        if blob.is_flat(array) and blob.lengths:
            return sizes[MEMBERS] if self.for_cutting or len(array) == value_at_hand(sizes[MEMBERS]) else None
        if array.ndim and rows > 1 and (len(array) == rows or (blob.is_flat(array) and len(array) % rows == 0)):
            return sizes[ROWS] * (len(array) // rows)
        return None

    def _trace(
        self, blobs: dict[str, g.Tensor], batch: Columns, first_row: g.Tensor, opaque: list[g.Tensor]
    ) -> dict[g.Tensor, tuple[int | None, int]]:
        """Fill `blobs` and `opaque`, and say which call made each sum."""
        sums = {}
        values = {**self.held, **({} if self.for_cutting else batch), _FIRST_ROW: 0}
        traced = ex.tracing(self.forward, blobs, ex.Mode(self.training, first_row=first_row), values)
        with ex.naming_limits(self.forward, blobs, ex.Mode(self.training), list(batch)), noting_sums() as calls:
            for instruction, read, written in traced:
                for number, total in enumerate(calls):
                    total = total.inputs[0] if isinstance(total.primitive, Reshape) else total
                    if total.origin is instruction:
                        sums[total] = instruction.stream, number
                if written is None and not self.for_cutting and read and len(read) == len(set(instruction.inputs)):
                    given = dict(zip(read, g.evaluate(list(read.values()), values), strict=True))
                    for name, array in ex.evaluate(instruction, given, self.training).items():
                        if isinstance(array, np.ndarray) and array.dtype.kind in "fiub":
                            values[stand_in := hidden(f"result {len(opaque)}", name)] = array
                            with g.origin(instruction):
                                blobs[name] = g.placeholder(stand_in, array.shape, array.dtype)
                            opaque.append(blobs[name])
                calls.clear()
        return sums

    def _is_excused(self, node: g.Tensor) -> bool:
        is_stateful = isinstance(node.origin, ex.Instruction) and bool(node.origin.schema.state)
        return not self.for_cutting and (is_stateful or node.primitive == Map("draw"))

    def _value(self, flow: RowFlow, x: g.Tensor, sums: Mapping[g.Tensor, tuple[int | None, int]]) -> BlobFacts:
        def found(nodes: Iterable[g.Tensor | None]) -> tuple[Sum, ...]:
            known = dict.fromkeys(node for node in nodes if node is not None and node in sums)
            return tuple(sorted((Sum(*sums[node], flow.place(node.inputs[0])) for node in known), key=lambda s: s[:2]))

        if (own := flow[x]) is None:
            return BlobFacts(is_mean=True)
        last, other = flow.sums_behind(x)
        misplaced = (y for y in last if y not in sums or 1 not in (flow.place(y.inputs[0]) or (0,))[1:])
        other = next(misplaced, None) if other is None else other
        value = BlobFacts(own.unit is not None, flow.keeps_apart(x), flow.keeps_apart(x), _origin(own.tie))
        value = value._replace(last_sums=found(last), unweighable=_origin(other))
        terms = [term for term in own.terms or () if term != (None, None, 0)]
        counts = {term.divisor for term in terms if term.divisor is not None}
        divided = [term.sum for term in terms]
        if not terms or own.unit is not None:
            return value._replace(tie=value.tie or (x.origin if terms else None))
        if (
            not all((term.is_sum or term.is_mean) and term.sum in sums for term in terms)
            or len({*divided, *counts}) < len(divided) + len(counts)
            or any(count not in sums or self._is_learned(count) for count in counts)
        ):
            return value._replace(tie=value.tie or x.origin)
        guarded = flow.guarded_counts
        quotients = [(y.sum, y.divisor) for y in terms if y.sum is not None and y.divisor is not None]
        loose = {count: total for total, count in quotients if not flow.vanishes_with(total, count)}
        alike = {y: flow.first_alike(y) for y in (*counts, *last) if counts and y not in divided}
        alike = {y: count for y, count in alike.items() if count in counts}
        is_exact = flow.is_general and own.tie is None and not loose and all(map(guarded.get, counts))
        counted = {found([count])[0]: found(y.sum for y in terms if y.divisor is count) for count in counts}
        return value._replace(
            is_mean=is_exact and all(term.is_mean for term in terms),
            totals=found(term.sum for term in terms if term.is_sum and flow.is_general),
            counted=dict(sorted(counted.items(), key=lambda pair: pair[0][:2])),
            is_counted_alone=len(counts) == 1 and all(term.divisor is not None for term in terms),
            divisors=found(z for y in alike for z in flow.sums_behind(y)[0]),
            bare_counts=found(y for y, count in alike.items() if count not in loose and count not in guarded),
            leak=next((_origin(total) for count, total in loose.items() if count in guarded), None),
        )

    def _is_learned(self, count: g.Tensor) -> bool:
        return any(isinstance(x.primitive, Placeholder) and x.primitive.name in self.learned for x in toposort([count]))


def _origin(node: g.Tensor | None) -> Any:
    return None if node is None else node.origin
