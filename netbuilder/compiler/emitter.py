"""Turns a graph into rows: simplify, fuse, order, decide what is written in place, and lower each group."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from netbuilder.compiler.attention import fuse_attention
from netbuilder.compiler.folding import worth_keeping
from netbuilder.compiler.fusion import Group, fuse, producer, root, schedule
from netbuilder.compiler.late import at_sizes
from netbuilder.compiler.low_rank import reorder_products
from netbuilder.compiler.nests import Loop, Output, column_epilogue_call, dense, emit_copy, emit_loop, epilogue_call
from netbuilder.compiler.picks import narrow_to_picks
from netbuilder.compiler.program import Late, Program
from netbuilder.compiler.prologues import WithPrologues, recompute
from netbuilder.compiler.row_nests import emit_rows
from netbuilder.compiler.rowwise import RowGroup, join_rows
from netbuilder.compiler.simplify import COPY, Simplifier
from netbuilder.compiler.strided import Bound, Strided
from netbuilder.errors import CompileError
from netbuilder.graph.blocks import Result
from netbuilder.graph.elementwise import Map
from netbuilder.graph.measuring import AtSizes, depends_on_sizes
from netbuilder.graph.reductions import Reduce
from netbuilder.graph.sizes import is_free
from netbuilder.graph.sources import Constant, Iota, Measure
from netbuilder.graph.tensor import Primitive, Shape, Tensor, toposort
from netbuilder.graph.views import Concatenate, Embed, Reshape, Transpose, View, inverse
from netbuilder.kernels.chain import Step
from netbuilder.kernels.jumps import Jump
from netbuilder.kernels.target import second_level_cache_bytes
from netbuilder.runtime.tape import Buffer, Call

Lower = Callable[["Emitter", Tensor, Any], None]
Destination = Strided | Callable[[Shape], Strided]  # A function is told which order of the axes would cost nothing.


class Lowering(NamedTuple):
    lower: Lower
    has_epilogue: bool
    totals_columns: bool
    may_fail: bool
    fills_rows: bool
    fills_results: bool
    overwrites: Callable[[Tensor, int], int | None]
    takes_prologue: Callable[[Tensor, int], bool]
    free_sizes: bool


_LOWERINGS: dict[type[Primitive], Lowering] = {}


def lowers(
    *kinds: type[Primitive],
    has_epilogue: bool = False,
    totals_columns: bool = False,
    may_fail: bool = False,
    fills_rows: bool = False,
    fills_results: bool = False,
    overwrites: Callable[[Tensor, int], int | None] = lambda node, position: None,
    takes_prologue: Callable[[Tensor, int], bool] = lambda node, position: False,
    free_sizes: bool = False,
) -> Callable[[Lower], Lower]:
    """Register `lower(emitter, node, primitive)`, which emits the rows of one node.

    With `has_epilogue` it hands its sums to `emitter.epilogue`; otherwise it fills `emitter.output`. State is not
    written before the last node that `may_fail`. `overwrites` says which input a result may replace in memory.
    One that `totals_columns` uses `emitter.column_epilogue`, which also runs reductions over all axes but the last.
    One that `fills_rows` can write a matrix whose rows lie any distance apart; one that `fills_results` can do so
    with each of its results, of any rank.
    An input for which it `takes_prologue` may be left to compute: see `emitter.prologue`.
    One that takes `free_sizes` writes its rows once, with expressions for arguments. Any other sees plain numbers, and
    is called again for each set of sizes.
    """

    def register(lower: Lower) -> Lower:
        traits = has_epilogue, totals_columns, may_fail, fills_rows, fills_results, overwrites, takes_prologue
        _LOWERINGS.update(dict.fromkeys(kinds, Lowering(lower, *traits, free_sizes)))
        return lower

    return register


def _primitive(node: Tensor) -> Primitive:
    return node.primitive.primitive if isinstance(node.primitive, WithPrologues) else node.primitive


def _lowering(node: Tensor) -> Lowering:
    if (kind := type(_primitive(node))) not in _LOWERINGS:
        raise CompileError(f"There is no kernel for {kind.__name__}. Use NETBUILDER_ENGINE=reference.")
    return _LOWERINGS[kind]


def _takes_prologue(node: Tensor, position: int) -> bool:
    return type(node.primitive) in _LOWERINGS and _lowering(node).takes_prologue(node, position)


def has_fixed_margins(node: Tensor) -> bool:
    """Whether an `Embed` only pads its input, by widths that no free size changes."""
    assert isinstance(node.primitive, Embed)
    margins = (whole - part for whole, part in zip(node.shape, node.inputs[0].shape, strict=True))
    return set(node.primitive.steps) == {1} and not is_free(*node.primitive.starts, *margins)


def _can_be_a_part(x: Tensor) -> bool:
    if isinstance(x.primitive, Result):
        return _lowering(x.inputs[0]).fills_results
    fills_rows = type(x.primitive) in _LOWERINGS and _lowering(x).fills_rows
    return isinstance(x.primitive, Map) or (fills_rows and x.ndim == 2)


def emit_graph(
    program: Program,
    bindings: Mapping[Tensor, Strided],
    assignments: Sequence[tuple[Tensor, Destination]],
    hoist: bool = False,
) -> None:
    """Append rows that store each tensor at its destination, as if all at once; leaves are read from `bindings`.

    A destination may be one of the bindings. With `hoist`, what depends only on steady buffers goes to the setup.
    """
    Emitter(program).run(bindings, assignments, hoist)


class Emitter:
    """Lowers one graph, and knows where each of its tensors lies."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._places: dict[Tensor, Strided] = {}
        self._homes: dict[Tensor, Strided] = {}
        self._results: dict[tuple[Tensor, int], Tensor] = {}
        self._parts: dict[Tensor, tuple[Tensor, Shape]] = {}
        self._steady: set[Tensor] = set()
        self._resized: set[Tensor] = set()  # Those of them that change with free sizes, and so run in every step.
        self._escaping: set[Tensor] = set()
        self._unfused: Loop | None = None

    def place(self, x: Tensor) -> Strided:
        """Where `x` lies, with any strides."""
        if x.inputs and x in self._places:
            return self._places[x]
        views = []
        while x not in self._places and x.base is not None:
            views.append(x)
            x = x.inputs[0]
        if isinstance(x.primitive, Bound):
            place = x.primitive.place
        elif isinstance(x.primitive, Constant):
            place = self.program.constant(x.primitive.evaluate(x))
        elif isinstance(x.primitive, Measure):
            place = self._places[x] = self._places.get(x) or self.program.numbers(x.primitive.numbers, x.shape, x.dtype)
        elif isinstance(x.primitive, Iota):
            place = Strided.dense(None, x.shape, x.dtype)
        else:
            place = self._places[x]
        for view in reversed(views):
            moved = place.through(view)
            assert moved is not None  # The simplifier put a copy in front of any reshape that needs one.
            place = self._places[view] = moved
        return place

    def dense(self, x: Tensor) -> Strided:
        """`x` in row-major order; this emits a copy if it lies otherwise."""
        return dense(self.program, self.place(x))

    def is_steady(self, x: Tensor) -> bool:
        """Whether `x` keeps its value between runs, so that work on it may go to `program.in_setup()`."""
        return x in self._steady and x not in self._resized

    def is_far(self, x: Tensor) -> bool:
        """Whether `x` is a steady weight of a net whose weights outgrow the caches, so that each run fetches it."""
        return self.is_steady(x) and self._steady_bytes > self.program.threads * second_level_cache_bytes()

    @functools.cached_property
    def _steady_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.program.steady)

    def output(self, node: Tensor) -> Strided:
        """Where to write `node`: a dense place, or for element-wise work and `fills_rows` part of a concatenation."""
        if node in self._parts and node not in self._places:
            whole, starts = self._parts[node]
            self._places[node] = self.output(whole).slice(starts, node.shape)
        if node not in self._places:
            self._places[node] = self._homes.get(node) or self.program.temporary(node.shape, node.dtype)
        return self._places[node]

    def result(self, node: Tensor, position: int) -> Strided | None:
        """Like `output`, for one value of a node that has several; None if nothing reads it."""
        result = self._results.get((node, position))
        return None if result is None else self.output(result)

    def prologue(self, node: Tensor, position: int) -> Loop | None:
        """The steps whose last gives the input of `node` at `position`, unless that input is stored."""
        for recipe in node.primitive.recipes if isinstance(node.primitive, WithPrologues) else ():
            if recipe.position == position:
                places = [self.place(node.inputs[operand]) for operand in recipe.operands]
                return Loop(node.inputs[position].shape, places, recipe.steps, [])
        return None

    def epilogue(self, node: Tensor, shape: tuple[int, int, int]) -> tuple[Call, list[Strided]]:
        """The kernel that does what was fused to `node` on blocks of (batch, rows, columns), and the places it uses."""
        loop = self._loop(self._group, Strided.dense(None, node.shape, node.dtype))
        call = epilogue_call(loop, 0, shape)
        if call is None:
            sums = self.program.temporary(node.shape, node.dtype)
            self._unfused = self._loop(self._group, sums)
            call = epilogue_call(loop := Loop(node.shape, [sums], (), [Output(0, sums)]), 0, shape)
            assert call is not None
        return call, loop.places

    def column_epilogue(self, node: Tensor, slots: int) -> tuple[Call, list[Strided]]:
        """Like `epilogue`, for rows of the last axis whose totals go to `slots`; also the dense arrays that it uses."""
        loop = self._loop(self._group, Strided.dense(None, node.shape, node.dtype))
        if fused := column_epilogue_call(self.program, loop, slots):
            call, self._unfused = fused
            return call, [place for place in loop.places if place.is_dense]
        sums = self.program.temporary(node.shape, node.dtype)
        self._unfused = self._loop(self._group, sums)
        stored = column_epilogue_call(self.program, Loop(node.shape, [sums], (), [Output(0, sums)]), slots)
        assert stored is not None
        return stored[0], [sums]

    def run(
        self, bindings: Mapping[Tensor, Strided], assignments: Sequence[tuple[Tensor, Destination]], hoist: bool
    ) -> None:
        simplifier = Simplifier()
        values = simplifier.run([x for x, _ in assignments], bindings)
        values = fuse_attention(simplifier, reorder_products(simplifier, narrow_to_picks(simplifier, values)))
        for value, (_, destination) in zip(values, assignments, strict=True):
            self._assign(simplifier, value, destination)
        nodes = toposort([*self._homes, *simplifier.checks])
        if twins := recompute(nodes, self._homes, _takes_prologue):
            self._homes = {twins[x]: home for x, home in self._homes.items()}
            nodes = toposort([*self._homes, *(twins[check] for check in simplifier.checks)])
        self._results = {(x.inputs[0], x.primitive.position): x for x in nodes if isinstance(x.primitive, Result)}
        self._find_steady(nodes if hoist else worth_keeping(nodes))
        groups = fuse(
            nodes,
            lambda node: type(_primitive(node)) in _LOWERINGS and _lowering(node).has_epilogue,
            lambda node: _lowering(node).totals_columns,
            self._steady,
        )
        state = {place.buffer for place in bindings.values()}
        groups = join_rows(
            groups, self._steady, self._homes, {x for x, home in self._homes.items() if home.buffer in state}
        )
        self._escaping = {root(x) for group in groups for x in group.operands} | set(self._homes)
        groups, postponed = self._order(groups, state)
        self._find_parts(nodes, groups, state)
        if self.program.late is not None:
            self._find_resized(nodes, groups)
        for group in groups:
            if self._is_late(group):
                self._lower_late(group)
                continue
            with self.program.in_setup() if self.is_steady(group.members[0]) else contextlib.nullcontext():
                self._lower(group)
        for node, home in postponed.items():
            self.program.origins = (node.origin,)
            emit_copy(self.program, self.place(node), home)

    def _assign(self, simplifier: Simplifier, x: Tensor, destination: Destination) -> None:
        """Have the kernel that computes `x` write it at `destination`, or failing that a copy."""
        if callable(destination):
            axes = x.primitive.axes if isinstance(x.primitive, Transpose) else range(x.ndim)
            destination = destination(inverse(axes))
        x, home = simplifier.transpose(x, order := destination.order), destination.transpose(order)
        if isinstance(x.primitive, Reshape) and home.is_dense:
            x = x.inputs[0]
            home = Strided.dense(home.buffer, x.shape, x.dtype)._replace(offset=home.offset)
        if x.size == 0 or (isinstance(x.primitive, Bound) and x.primitive.place == home):
            return
        if x in self._homes or not x.inputs or isinstance(x.primitive, View) or not home.is_dense:
            copy = Tensor(COPY, [x], x.shape, x.dtype)
            copy.origin, x = x.origin, copy
        self._homes[x] = home

    def _find_steady(self, nodes: Sequence[Tensor]) -> None:
        written = {producer(x) for x in self._homes}
        for node in nodes:
            is_input = isinstance(node.primitive, Bound) and node.primitive.place.buffer not in self.program.steady
            if not is_input and node not in written and self._steady.issuperset(node.inputs):
                self._steady.add(node)

    def _find_resized(self, nodes: Sequence[Tensor], groups: Sequence[Group]) -> None:
        """They stay fused as in a plan of fixed sizes, so a whole group changes with the sizes if one member does."""
        members = {x: group.members for group in groups for x in group.members}
        steady, resized, count = [x for x in nodes if x in self._steady], self._resized, -1
        resized.update(filter(depends_on_sizes, steady))
        while count < (count := len(resized)):
            for x in steady:
                if x in resized or not resized.isdisjoint(x.inputs):
                    resized.update(members.get(x, [x]))

    def _is_late(self, group: Group) -> bool:
        if self.program.late is None or group.head is None:
            return False
        if _lowering(group.head).free_sizes or _lowering(group.head).may_fail:
            return False
        return any(depends_on_sizes(x) or depends_on_sizes(root(x)) for x in (*group.members, *group.operands))

    def _lower_late(self, group: Group) -> None:
        """Settle where the group reads and writes, and leave its rows for when the sizes are known."""
        roots = [x for x in map(root, group.operands) if x.inputs or isinstance(x.primitive, Bound)]
        sources = {x: self.place(x) for x in roots}
        results = {key[1]: x for key, x in self._results.items() if key[0] is group.head}
        stored = [x for x in group.members if x in self._escaping or isinstance(x.primitive, Reduce)]
        outputs = {x: self.output(x) for x in (*stored, *results.values())}
        steady = [x for x in group.operands if self.is_steady(x)]

        def lower(program: Program, at: AtSizes) -> None:
            twin, plain = Emitter(program), at_sizes(group, sources, at)
            twin._results = {(at(x.inputs[0]), position): at.node(x) for position, x in results.items()}
            twin._places = {at(x): at(place) for x, place in outputs.items()}
            twin._escaping, twin._steady = {at(x) for x in stored if x in escaping}, set(map(at, steady))
            twin._lower(plain)

        escaping, places = self._escaping.intersection(stored), [*sources.values(), *outputs.values()]
        row = self.program.emit(Jump(), {"taken": 0, **{str(i): place.address for i, place in enumerate(places)}})
        assert self.program.late is not None
        self.program.late.append(Late(row, lower))

    def _find_parts(self, nodes: Sequence[Tensor], groups: Sequence[Group], state: set[Buffer | None]) -> None:
        """Note the results that only a concatenation or a padding reads: they are written in their places in it."""
        if not (wholes := [node for node in nodes if isinstance(node.primitive, (Concatenate, Embed))]):
            return
        reads = Counter([x for node in nodes for x in node.inputs])
        in_epilogues = {x for group in groups if group.head is not None for x in group.body}

        def offer(x: Tensor, whole: Tensor, starts: Shape) -> None:
            if reads[x] == 1 and x not in self._homes and x not in self._steady and _can_be_a_part(x):
                self._parts[x] = whole, starts

        for node in wholes:
            is_state = node in self._homes and self._homes[node].buffer in state
            if isinstance(node.primitive, Concatenate) and not is_state:
                starts = [0] * node.ndim
                for x in node.inputs:
                    offer(x, node, tuple(starts))
                    starts[node.primitive.axis] += x.shape[node.primitive.axis]
            elif isinstance(node.primitive, Embed) and not is_state and has_fixed_margins(node):
                x = node.inputs[0]
                if x not in in_epilogues or x.ndim <= 2:  # An epilogue cannot step over the margins of an image.
                    offer(x, node, node.primitive.starts)

    def _order(self, groups: list[Group], state: set[Buffer | None]) -> tuple[list[Group], dict[Tensor, Strided]]:
        """Schedule the groups. A write that would come before a check or a reader of the old value is postponed."""
        made_by = {node: group for group in groups for node in group.members}
        readers: dict[Buffer | None, list[Group]] = defaultdict(list)
        for group in groups:
            for buffer in {_buffer(x) for x in group.operands}:
                readers[buffer].append(group)
        writes = {x: made_by[producer(x)] for x, home in self._homes.items() if home.buffer in state}
        waits: dict[Group, list[Group]] = defaultdict(list)
        for x, writer in writes.items():
            waits[writer] += [group for group in readers[self._homes[x].buffer] if group.position < writer.position]
        fallible = [group for group in groups if group.head is not None and _lowering(group.head).may_fail]
        ordered = schedule(groups, fallible, waits)
        turn = {group: position for position, group in enumerate(ordered)}
        safe_after = max((turn[group] for group in fallible), default=-1)
        postponed = {}
        for x, writer in writes.items():
            is_last = all(turn[group] <= turn[writer] for group in readers[self._homes[x].buffer])
            if not (is_last and turn[writer] > safe_after and self._can_overwrite(writer, x)):
                postponed[x] = self._homes.pop(x)
        return ordered, postponed

    def _can_overwrite(self, group: Group, x: Tensor) -> bool:
        """Whether the group reads each element of x's home only to compute that same element."""
        home = self._homes[x]
        if (head := group.head) is not None:
            position = x.primitive.position if isinstance(x.primitive, Result) else 0
            allowed = _lowering(head).overwrites(head, position)
            for i, source in enumerate(head.inputs):
                if _buffer(source) is home.buffer and (i != allowed or not _is_same(self.place(source), home)):
                    return False
        sources = (source for node in group.body for source in node.inputs if _buffer(source) is home.buffer)
        return all(_is_same(self.place(source), home) for source in sources)

    def _lower(self, group: Group) -> None:
        self._group = group
        origins = {id(node.origin): node.origin for node in group.members if node.origin is not None}
        self.program.origins = tuple(origins.values())
        if isinstance(group, RowGroup):
            emit_rows(self.program, group, self.place, {x: self.output(x) for x in group.body if x in self._escaping})
            return
        if group.head is None:
            emit_loop(self.program, self._loop(group))
            return
        _lowering(group.head).lower(self, group.head, _primitive(group.head))
        if self._unfused is not None:
            emit_loop(self.program, self._unfused)
            self._unfused = None

    def _loop(self, group: Group, sums: Strided | None = None) -> Loop:
        """The group's body. Its first operand is the head, if there is one, which lies at `sums`."""
        inside = set(members := group.members)
        outside = list({x: None for node in group.body for x in node.inputs if x not in inside})
        places = list(map(self.place, outside))
        if group.head is not None and sums is not None:
            outside, places = [group.head, *outside], [sums, *places]
        numbers = {x: i for i, x in enumerate(outside)}
        steps, outputs, number_of = [], [], numbers.__getitem__
        for node in group.body:
            if isinstance(node.primitive, Map):
                steps.append(Step(node.primitive.function, node.dtype, tuple(map(number_of, node.inputs))))
                numbers[node] = len(numbers)
            elif isinstance(node.primitive, Reduce):
                outputs.append(Output(numbers[node.inputs[0]], self.output(node), node.primitive.kind))
        outputs += [Output(numbers[x], self.output(x)) for x in members if x in self._escaping and x in numbers]
        return Loop(group.shape, places, tuple(steps), outputs, group.axes or ())


def _buffer(x: Tensor) -> Buffer | None:
    leaf = root(x).primitive
    return leaf.place.buffer if isinstance(leaf, Bound) else None


def _is_same(a: Strided, b: Strided) -> bool:
    return a == b or (a.is_dense and b.is_dense and (a.shape, a.offset) == (b.shape, b.offset))
