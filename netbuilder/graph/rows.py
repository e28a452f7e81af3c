"""Where the rows of a batch go. One sweep answers every question about cutting a batch up, weighing it or sharing it.

The graph is traced with a free number of rows. Each tensor then reads no rows, has them along one axis, or is made of
sums over them. Wherever a row meets another, its own position or their number, the sweep notes a tie. A primitive
without a rule is a tie too, so a missing rule costs memory or brings a refusal, and never a wrong number.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from netbuilder.graph.autodiff import AlongLines, CustomGradient, Identity
from netbuilder.graph.blocks import Block, Parameter, Result
from netbuilder.graph.control import Cond, While
from netbuilder.graph.elementwise import Map
from netbuilder.graph.guards import Check
from netbuilder.graph.indexing import Gather, Scatter, SegmentIds, SegmentSum
from netbuilder.graph.measuring import AtSizes
from netbuilder.graph.ordering import ArgSort, CumSum
from netbuilder.graph.recurrence import Scan
from netbuilder.graph.reductions import MatMul, Reduce
from netbuilder.graph.regions import operands, postorder
from netbuilder.graph.sizes import Formulas, FreeSizes, Size, value_at_hand
from netbuilder.graph.sources import Iota, Measure, Placeholder
from netbuilder.graph.tensor import Tensor, toposort
from netbuilder.graph.terms import PLAIN, Term, Terms, added, inverted, multiplied
from netbuilder.graph.views import Broadcast, Concatenate, Embed, Reshape, Slice, Transpose, View, scalar_value
from netbuilder.graph.windows import Conv, ConvInputGradient, Pool, PoolGradient

ROWS, MEMBERS = "rows", "members"
"""The names of the free sizes: the rows of the batch, and the members of all its bags."""

_NEGLIGIBLE = 1e-4
"""What is added to a count only to keep it from zero."""


class Flow(NamedTuple):
    """What a tensor has to do with the rows."""

    unit: str | None
    """`ROWS` or `MEMBERS` while it has them; None once they are added up."""
    stride: int | None = None
    """Element i of the flattened tensor belongs to row `i // stride % rows`. None where that is not known."""
    tie: Tensor | None = None
    """The first node from which on the parts of a batch no longer give what the whole does."""
    terms: Terms = PLAIN


class Place(NamedTuple):
    """An axis that has `outer * rows * inner` elements."""

    axis: int
    outer: int
    inner: int


class RowFlow:
    """Follows the rows to `outputs`, from the placeholders whose shapes have one of the free `sizes`.

    Args:
        opaque: Placeholders that depend on the rows in a way that the graph does not show. One that is as long as
            the batch is taken to have its rows, tied.
        first_row: The placeholder that says where a part starts. Random numbers that read it are a row's own.
        excused: Whether a tie at this node is what the user expects, as in a batch norm.
    """

    def __init__(
        self,
        outputs: Iterable[Tensor],
        sizes: FreeSizes,
        opaque: Collection[Tensor] = (),
        first_row: Tensor | None = None,
        excused: Callable[[Tensor], bool] = lambda node: False,
    ) -> None:
        self.sizes, self._first_row, self._excused = sizes, first_row, excused
        self._values = {name: size.value for name, size in sizes.named.items()}
        formulas, values = Formulas(sizes), self._values
        self.holds_for = lambda rows: formulas(list((values | {ROWS: rows}).values())) is not None
        """Whether tracing for so many rows would give this same graph."""
        self.is_general = not opaque and any(self.holds_for(self._values[ROWS] + more) for more in (-1, 1))
        """Whether the graph shows all that depends on the number of rows. Not so if some code took it as an int."""
        self.scanned: Tensor | None = None
        """A loop that takes the rows for its steps, as it does when it is fed time-major."""
        self.guarded_counts: dict[Tensor, bool] = {}
        """Those that a floor or a test keeps from dividing by zero. True if that changes no other division."""
        self._flows: dict[Tensor, Flow | None] = {
            x: Flow(ROWS, _elements_after(x, 0) if x.shape[:1] == (values[ROWS],) else None, x) for x in opaque
        }
        self._bundles: dict[Tensor, list[Flow | None]] = {}
        self._counts: dict[Any, Tensor] = {}
        self._numbers: dict[Any, int] = {}
        if first_row is not None:
            self._flows[first_row] = Flow(None, None, first_row, None)
        self._sweep([node for node in toposort(outputs) if node not in self._flows])

    def __getitem__(self, x: Tensor) -> Flow | None:
        """None if `x` is the same for any rows."""
        return self._flows[x]

    def place(self, x: Tensor) -> Place | None:
        """The axis along which `x` has its rows."""
        flow = self._flows[x]
        if flow is None or flow.unit is None or not flow.stride:
            return None
        span, after = flow.stride * self._values[flow.unit], 1
        for axis in reversed(range(x.ndim)):
            size = value_at_hand(x.shape[axis])
            if size and flow.stride % after == 0 and size * after % span == 0:
                is_meant = flow.unit in self._units(x.shape[axis]) or not self.is_general
                return Place(axis, size * after // span, flow.stride // after) if is_meant else None
            after *= size or 1
        return None

    def keeps_apart(self, x: Tensor, axis: int = 0) -> bool:
        """Whether each slice of `x` along `axis` is made from one row alone, in the same way for any batch."""
        flow = self._flows[x]
        is_own = flow is not None and (flow.unit, flow.tie, flow.terms) == (ROWS, None, PLAIN)
        return self.is_general and is_own and self.place(x) == (axis, 1, 1)

    def is_total(self, x: Tensor) -> bool:
        """Whether `x` for all rows is the sum of its values for any parts of them."""
        flow = self._flows[x]
        is_added_up = self.is_general and flow is not None and flow.unit is None and flow.tie is None
        return is_added_up and all(term.is_sum for term in (flow and flow.terms) or ())

    def sums_behind(self, x: Tensor) -> tuple[list[Tensor], Tensor | None]:
        """The last sums over rows on the way to `x`, and a node that gets there from the rows in any other way."""
        sums, other = [], None

        def sources(node: Tensor) -> list[Tensor]:
            nonlocal other
            flow = self._flows[node]
            if flow is None or flow.unit is not None:
                return [term.divisor for term in (flow and flow.terms) or () if term.divisor is not None]
            inputs = node.inputs[:1] if isinstance(node.primitive, Check) else operands(node)
            if isinstance(node.primitive, CustomGradient) and any(map(self._has_rows, node.inputs[1:])):
                other = node
            elif isinstance(node.primitive, Reduce) and node.primitive.kind == "sum" and self._has_rows(inputs[0]):
                sums.append(node)
            elif any(map(self._has_rows, inputs)):
                other = node
            return list(inputs)

        for _ in postorder([x], sources):
            pass
        return sums, other

    def vanishes_with(self, total: Tensor, count: Tensor) -> bool:
        """Whether `total` is zero wherever `count` is, since the mask that is counted is a factor of all it adds up."""
        numbers, mask = self._numbered(total, count), count
        while _only_moves_or_adds(mask):
            mask = mask.inputs[0]
        zeros = {numbers[mask]}
        for node, number in numbers.items():
            is_zero = [numbers[x] in zeros for x in node.inputs]
            match node.primitive:
                case Map("multiply" | "bitwise_and") | MatMul():
                    vanishes = any(is_zero)
                case Map("add" | "subtract" | "less" | "not_equal") | Concatenate():
                    vanishes = all(is_zero)
                case Map("where"):
                    vanishes = is_zero[2] and (is_zero[0] or is_zero[1])
                case Map("divide" | "negative" | "absolute" | "cast"):
                    vanishes = is_zero[0]
                case _:
                    vanishes = is_zero[0] if _only_moves_or_adds(node) else scalar_value(node) == 0
            if vanishes:
                zeros.add(number)
        return numbers[total] in zeros

    def _has_rows(self, x: Tensor) -> bool:
        return (flow := self._flows[x]) is not None and flow.unit is not None

    def _units(self, number: Any) -> list[str]:
        """The free sizes that a number depends on."""
        parts = self.sizes.needed([number.serial]) if type(number) is Size else []
        return [part.arguments[0] for part in parts if part.function is None]

    def _sweep(self, nodes: Sequence[Tensor]) -> None:
        for node in nodes:
            if not isinstance(node.primitive, Parameter):
                self._flows[node] = self._settled(node, self._rule(node))

    def _settled(self, node: Tensor, flow: Flow | None) -> Flow | None:
        """Rows may carry one factor, such as 1 / count. Any other use of a total ties them."""
        if flow is None:
            return None
        if flow.unit is not None and (flow.terms is None or [term.sum for term in flow.terms] != [None]):
            return self._tied(flow._replace(terms=PLAIN), node)
        return self._tied(flow, node) if flow.terms is None else flow

    def _tied(self, flow: Flow, node: Tensor) -> Flow:
        return flow if flow.tie is not None or self._excused(node) else flow._replace(tie=node)

    def _rule(self, node: Tensor) -> Flow | None:
        match node.primitive:
            case Placeholder() | Iota():
                flow = self._grown(node, range(node.ndim), None)
                return self._tied(flow, node) if flow and isinstance(node.primitive, Iota) else flow
            case Measure(numbers):
                return self._measured(node, numbers)
            case AlongLines():
                is_free = all(self._flows[x] is None for x in node.inputs[1:])
                return None if is_free else self._joined(node, {1: _all_but(node.ndim - 1, node), 2: range(node.ndim)})
            case Identity() | Check() | Reshape():
                return self._flows[node.inputs[0]]
            case Result(position):
                bundle = node.inputs[0]
                return self._bundles[bundle][position] if bundle in self._bundles else self._flows[bundle]
            case Broadcast():
                return self._broadcast(node)
        if all(self._flows[x] is None for x in node.inputs):
            return None
        match node.primitive:
            case Map(function):
                return self._mapped(node, function)
            case Reduce("sum", axes):
                return self._summed(node, axes)
            case Scan() | Cond() | While():
                return self._block(node)
            case SegmentIds() | SegmentSum() | Gather() | Scatter() if (flow := self._bags(node)) is not None:
                return flow
        flow = self._joined(node, _passing_axes(node))
        is_total = isinstance(node.primitive, Reduce) and self._is_gone(node, node.primitive.axes)
        return Flow(None, None, flow.tie, None) if is_total else flow

    def _grown(self, node: Tensor, axes: Iterable[int], flow: Flow | None) -> Flow | None:
        """`flow`, for a tensor that is the same along `axes`. If one is as long as the batch, it now has rows."""
        for axis in axes:
            for unit in self._units(node.shape[axis]):
                if flow is not None and flow.unit is not None:
                    return self._tied(flow, node)
                inner, rest = divmod(value_at_hand(node.shape[axis]), self._values[unit])
                stride = None if rest else inner * _elements_after(node, axis)
                flow = (flow or Flow(None))._replace(unit=unit, stride=stride)
                flow = self._tied(flow, node) if rest else flow
        return flow

    def _broadcast(self, node: Tensor) -> Flow | None:
        (x,) = node.inputs
        grown = [axis for axis in range(node.ndim) if not x.ndim or value_at_hand(x.shape[axis]) == 1]
        return self._grown(node, grown, self._moved(node, x, range(x.ndim)))

    def _measured(self, node: Tensor, numbers: Sequence[Any]) -> Flow | None:
        if not (units := {unit for number in numbers for unit in self._units(number)}):
            return None
        if units == {ROWS} and len(numbers) == 1:
            rows = self._values[ROWS]
            scaled = [AtSizes(self.sizes, list((self._values | {ROWS: n * rows}).values()))(numbers[0]) for n in (2, 3)]
            for power in (1, -1):
                if all(math.isclose(x, numbers[0].value * n**power) for n, x in enumerate(scaled, 2)):
                    return Flow(None, terms=frozenset([Term(power=power)]))
        return Flow(None, terms=None)

    def _moved(self, node: Tensor, x: Tensor, to: Sequence[int | None]) -> Flow | None:
        """The flow of `x` as it arrives in `node`. `to` says where each of its axes goes, if it passes untouched."""
        flow = self._flows[x]
        if flow is None or flow.unit is None:
            return flow
        place = self.place(x)
        if place is None or (axis := to[place.axis] if to else None) is None:
            return self._tied(flow._replace(stride=None), node)
        return flow._replace(stride=place.inner * _elements_after(node, axis))

    def _joined(self, node: Tensor, passing: dict[int, Sequence[int | None]]) -> Flow:
        """For a primitive that is not element-wise. `passing` has the axes of each input that it reads."""
        inputs = [(node.inputs[at], self._moved(node, node.inputs[at], to)) for at, to in passing.items()]
        terms = [PLAIN if flow is None else flow.terms for _, flow in inputs]
        is_linear = isinstance(node.primitive, View | Embed | Concatenate) or all(each == PLAIN for each in terms)
        return self._merged(node, inputs)._replace(terms=added(*terms) if is_linear else None)

    def _merged(self, node: Tensor, inputs: Sequence[tuple[Tensor, Flow | None]]) -> Flow:
        """The place that all inputs agree on. One that only repeats a value along the rows fits any place."""
        flows = [flow for _, flow in inputs if flow is not None]
        tie = next((flow.tie for flow in flows if flow.tie is not None), None)
        with_rows = [(x, flow) for x, flow in inputs if flow is not None and flow.unit is not None]
        own = [
            (x, flow) for x, flow in with_rows if not isinstance(x.primitive, Broadcast) or self._has_rows(x.inputs[0])
        ]
        places = list(dict.fromkeys((flow.unit, flow.stride) for _, flow in own or with_rows[:1]))
        merged = Flow(*next((place for place in places if place[1]), places[0] if places else (None, None)), tie)
        return self._tied(merged, node) if len(places) > 1 else merged

    def _mapped(self, node: Tensor, function: str) -> Flow | None:
        flows = [self._flows[x] for x in node.inputs]
        if function == "draw":
            return self._drawn(node)
        if function == "where" and (guarded := self._unguarded(node)) is not None:
            return guarded
        if function == "divide" and node.dtype.kind == "f":
            flows[1] = self._divisor(node.inputs[1])
        terms = [PLAIN if flow is None else flow.terms for flow in flows]
        merged = self._merged(node, list(zip(node.inputs, flows, strict=True)))
        if all(each == PLAIN for each in terms):
            return merged
        if function in ("add", "subtract", "negative"):
            return merged._replace(terms=added(*terms))
        if function == "cast" and (node.dtype.kind == "f" or node.inputs[0].dtype.kind == node.dtype.kind):
            return merged._replace(terms=terms[0])
        if function == "multiply" or (function == "divide" and node.dtype.kind == "f"):
            return merged._replace(terms=multiplied(terms[0], terms[1]))
        return merged._replace(terms=None)

    def _divisor(self, x: Tensor) -> Flow | None:
        """The flow of 1 / x. A count may be kept from zero by a floor or by a tiny addend."""
        flow, bare, is_floored = self._flows[x], _bare(x), False
        if flow is None or (flow.terms == PLAIN and self._has_rows(bare)):
            return flow
        if bare.primitive in (Map("maximum"), Map("add")) and not self._has_rows(bare):
            for count, guard in (bare.inputs, bare.inputs[::-1]):
                bound = 1 if bare.primitive == Map("maximum") else _NEGLIGIBLE
                if (least := scalar_value(_bare(guard))) is not None and 0 <= least <= bound:
                    bare, is_floored = _bare(count), bound == 1
        if self._has_rows(bare) or (total := self._flows[bare]) is None:
            return flow._replace(terms=inverted(flow.terms))
        terms = inverted(total.terms)
        terms = terms and frozenset(term._replace(divisor=self.first_alike(term.divisor)) for term in terms)
        for term in terms or ():
            if is_floored and term.divisor is not None:
                self.guarded_counts[term.divisor] = _bare(term.divisor.inputs[0]).dtype.kind != "f"
        return flow._replace(tie=total.tie, terms=terms)

    def _unguarded(self, node: Tensor) -> Flow | None:
        """In `where(count == 0, 0, x / count)`, the flow of the quotient."""
        test, *branches = node.inputs
        quotient = next((b for a, b in (branches, branches[::-1]) if scalar_value(a) == 0), None)
        if quotient is None or self._has_rows(test := _bare(test)) or not isinstance(test.primitive, Map):
            return None
        flow = self._flows[quotient]
        for zero, tested in (test.inputs, test.inputs[::-1]) if len(test.inputs) == 2 else ():
            counts = self._flows[tested] and self._flows[tested].terms  # type: ignore[union-attr]
            if scalar_value(zero) == 0 and flow is not None and flow.terms and (counts := inverted(counts)):
                count = self.first_alike(next(iter(counts)).divisor)
                if count is not None and all(term.divisor is count for term in flow.terms):
                    self.guarded_counts[count] = True
                    return flow
        return None

    def first_alike(self, count: Tensor | None) -> Tensor | None:
        """Two operators that each add up the same mask have one count."""
        return None if count is None else self._counts.setdefault(self._numbered(count)[_bare(count.inputs[0])], count)

    def _numbered(self, *outputs: Tensor) -> dict[Tensor, int]:
        """All nodes up to `outputs`, with one number for those that compute the same."""
        numbers: dict[Tensor, int] = {}
        for node in toposort(outputs):
            key = (node.primitive, tuple(map(value_at_hand, node.shape)), node.dtype, *map(numbers.get, node.inputs))
            numbers[node] = self._numbers.setdefault(key, len(self._numbers))
        return numbers

    def _drawn(self, node: Tensor) -> Flow | None:
        """A row's random numbers are its own if their positions go on from one part of the batch to the next."""
        key, positions = node.inputs
        flow = self._grown(node, range(node.ndim), None)
        if flow is None:
            return Flow(None, terms=None) if not self._excused(node) else None
        is_placed = self._first_row in toposort([positions]) and self._units(node.shape[0]) == [ROWS]
        return flow if is_placed and self._flows[_bare(key)] is None else self._tied(flow, node)

    def _is_gone(self, node: Tensor, axes: Sequence[int]) -> bool:
        """Whether a reduction leaves no rows."""
        if not self._has_rows(x := node.inputs[0]):
            return True
        place = self.place(x)
        return place.axis in axes if place else value_at_hand(node.size) == 1

    def _summed(self, node: Tensor, axes: Sequence[int]) -> Flow | None:
        flow = self._flows[x := node.inputs[0]]
        assert flow is not None
        if not self._is_gone(node, axes):
            return self._moved(node, x, range(x.ndim))
        terms = flow.terms
        if flow.unit is not None or (terms and len(terms) == 1 and all(term.is_sum for term in terms)):
            terms = terms and frozenset(term._replace(sum=node) for term in terms)
        total = Flow(None, None, flow.tie, terms)
        return self._tied(total, node) if flow.unit is not None and self.place(x) is None else total

    def _bags(self, node: Tensor) -> Flow | None:
        """From rows to the members of their bags, and back."""

        def leads(x: Tensor, unit: str) -> bool:
            flow, place = self._flows[x], self.place(x)
            return bool(flow and place and (flow.unit, flow.terms) == (unit, PLAIN) and place[:2] == (0, 1))

        if isinstance(node.primitive, SegmentIds):
            fits = leads(node.inputs[0], ROWS) and self._units(node.shape[0]) == [MEMBERS]
        elif isinstance(node.primitive, SegmentSum):
            values, lengths = node.inputs
            is_even = scalar_value(_bare(lengths)) is not None
            fits = leads(lengths, ROWS) and leads(values, ROWS if is_even else MEMBERS)
        else:
            table, indices, *others = node.inputs
            fits = isinstance(indices.primitive, SegmentIds) and leads(table, ROWS)
            fits = fits and all(leads(x, MEMBERS) for x in (indices, *others))
        flow = self._grown(node, [0], None) if fits else None
        ties = (each.tie for x in node.inputs if (each := self._flows[x]) and each.tie is not None)
        if flow is not None and isinstance(node.primitive, SegmentIds):  # Its values count the rows.
            return flow._replace(tie=next(ties, node))
        if flow is not None and not isinstance(node.primitive, SegmentSum):
            sources = [table, *indices.inputs, *others]
            ties = (each.tie for x in sources if (each := self._flows[x]) and each.tie is not None)
        return flow and flow._replace(tie=next(ties, None))

    def _block(self, node: Tensor) -> Flow:
        """Sweeps the body until the flows of its states no longer change. Its own flow is that of anything unknown."""
        primitive, given = node.primitive, [self._flows[x] for x in node.inputs]
        unknown = self._joined(node, dict.fromkeys(range(len(given)), ()))
        if isinstance(primitive, Cond):
            split = 1 + len(primitive.then.parameters)
            first, second = (
                self._through(primitive.then, given[1:split]),
                self._through(primitive.otherwise, given[split:]),
            )
            found = [self._either(node, a, b) for a, b in zip(first, second, strict=True)]
            is_known = given[0] is None
        else:
            assert isinstance(primitive, Scan | While)
            body, is_known = primitive.body, True
            for x in (
                x for x, is_stepped in zip(node.inputs, getattr(primitive, "stepped", ()), strict=False) if is_stepped
            ):
                if self._has_rows(x) and not ((place := self.place(x)) and place.axis):
                    is_known = False
                    self.scanned = node if place and self.scanned is None else self.scanned
            count, found = primitive.states if isinstance(primitive, Scan) else len(body.outputs), []
            self._through(body, given)  # A loop may have no states.
            while found != given[:count]:
                found = given[:count]
                given[:count] = [
                    self._either(node, *pair) for pair in zip(found, self._through(body, given), strict=False)
                ]
            if isinstance(primitive, Scan):
                found += [self._flows[x] for x in body.values]
            else:
                is_known = found[0] is None
        if is_known:
            self._bundles[node] = [x if x is None or x.unit else unknown._replace(terms=None) for x in found]
        return unknown._replace(terms=None)

    def _through(self, body: Block, given: Sequence[Flow | None]) -> list[Flow | None]:
        self._flows.update(zip(body.parameters, given, strict=True))
        self._sweep(body.nodes)
        return [self._flows[x] for x in body.outputs]

    def _either(self, node: Tensor, first: Flow | None, second: Flow | None) -> Flow | None:
        """What holds whichever of two values a block gives. It only ever grows less certain, so loops end."""
        if first is None or second is None or first == second:
            return first or second
        agree = first[:2] == second[:2] and first.terms == second.terms
        tie = next((tie for tie in (first.tie, second.tie) if tie is not None), node)
        return first._replace(tie=tie) if agree else Flow(first.unit or second.unit, None, tie)


def _passing_axes(node: Tensor) -> dict[int, Sequence[int | None]]:
    """For each input, the axis of the result that each of its axes becomes; None where elements along it meet."""
    every, last = range(node.ndim), node.ndim - 1
    passing: dict[int, Sequence[int | None]] = dict.fromkeys(range(len(node.inputs)), ())
    match node.primitive:
        case Transpose(axes):
            return {0: [axes.index(axis) for axis in every]}
        case Slice(starts, steps) | Embed(starts, steps):
            sizes = zip(starts, steps, node.shape, node.inputs[0].shape, strict=True)
            is_whole = [(value_at_hand(start), step) == (0, 1) and _is_same(a, b) for start, step, a, b in sizes]
            return passing | {0: [axis if is_whole[axis] else None for axis in every]}
        case Concatenate(axis):
            return dict.fromkeys(passing, _all_but(axis, node))
        case Reduce(_, axes):
            return {0: [None if axis in axes else axis for axis in every]}
        case MatMul():
            return {0: _all_but(last, node), 1: _all_but(last - 1, node)}
        case ArgSort() | CumSum():
            return {0: _all_but(last, node)}
        case Conv() | ConvInputGradient() | Pool():
            return passing | {0: [0, *[None] * last]}
        case PoolGradient():
            return dict.fromkeys(passing, (0, *[None] * last))
        case Gather():
            return {0: _all_but(0, node), 1: [0]}
        case Scatter() | SegmentSum():
            return passing | {place: _all_but(0, node) for place in passing if place != 1}
    return passing


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (Size not in (type(a), type(b)) and a == b)


def _all_but(axis: int, node: Tensor) -> list[int | None]:
    return [None if each == axis else each for each in range(node.ndim)]


def _elements_after(x: Tensor, axis: int) -> int:
    return math.prod(map(value_at_hand, x.shape[axis + 1 :]))


def _bare(x: Tensor) -> Tensor:
    """What `x` is, but for its shape, its checks, and casts that lose nothing of a count."""
    while isinstance(x.primitive, Identity | Check | Reshape | Transpose) or _only_widens(x):
        x = x.inputs[0]
    return x


def _only_moves_or_adds(x: Tensor) -> bool:
    is_sum = isinstance(x.primitive, Reduce) and x.primitive.kind == "sum"
    return is_sum or isinstance(x.primitive, Identity | Check | Reshape | Transpose | Broadcast) or _only_widens(x)


def _only_widens(x: Tensor) -> bool:
    if isinstance(x.primitive, Broadcast):
        return value_at_hand(x.inputs[0].size) == 1
    return x.primitive == Map("cast") and (x.dtype.kind == "f" or x.inputs[0].dtype.kind != "f") and x.dtype != bool
