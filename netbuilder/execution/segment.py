"""A run of instructions that compiles into one plan."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from netbuilder import graph as g
from netbuilder.compiler import Plan, compile_plan
from netbuilder.errors import ShapeError
from netbuilder.execution import reporting
from netbuilder.execution.axes import Axis, FreeAxes, Pattern, declared_sizes
from netbuilder.execution.bags import expand_counting, id_inputs
from netbuilder.execution.deferral import Deferred, defer
from netbuilder.execution.expansion import expand
from netbuilder.execution.instructions import Instruction, free_inputs, is_hidden, visible
from netbuilder.execution.plans import Key, ShapedGraph
from netbuilder.execution.size_limits import size_error
from netbuilder.execution.strings import run_on_objects
from netbuilder.execution.templates import Templates
from netbuilder.graph import Tensor
from netbuilder.graph.measuring import AtSizes
from netbuilder.graph.pieces import PIECE_ELEMENTS, Pieces
from netbuilder.graph.sizes import Values
from netbuilder.graph.sources import Placeholder
from netbuilder.graph.tensor import toposort
from netbuilder.limits import reserve
from netbuilder.runtime.collector import collector_paused

if TYPE_CHECKING:
    from netbuilder.execution.runner import Runner

_MOST_VARIANTS = 96
_MOST_KNOWN = 1024

Extents = Mapping[str, g.Shape]
"""The shapes of some inputs that have no elements."""


class Segment:
    def __init__(
        self, instructions: Sequence[Instruction], wanted: Collection[str], runner: Runner, unread: Collection[str] = ()
    ) -> None:
        self.instructions, self.runner, self.memory = instructions, runner, runner.store.memory
        self.inputs = free_inputs(instructions)
        self.outputs = [
            name
            for name in dict.fromkeys(x for instruction in instructions for x in instruction.outputs)
            if name in wanted
        ]
        self.name = runner.hidden(f"segment {id(self)}")
        counts = [(name, 0) for name in id_inputs(instructions, self.inputs)]
        self.axes = FreeAxes(declared_sizes(instructions, self.inputs), counts)
        self.pieces: list[Segment] = []
        self.deferrable = {name for name in self.outputs if name in unread}
        self.deferred: dict[str, Deferred] = {}
        self.has_run = False
        self.ready: Plan | None = None
        """The plan that fits as long as the memory's version is `version`."""
        self.version = self._revision = 0
        self._latest: ShapedGraph | None = None
        self._selected: tuple[weakref.ref[ShapedGraph], Pattern] | None = None
        # As long as no array moves, the shapes of the few that can change where they lie tell the graph.
        self._moves, self._varying = -1, list[str]()
        self._known: dict[tuple[g.Shape, ...], tuple[weakref.ref[ShapedGraph], Values]] = {}

    def execute(self) -> None:
        if self.ready is None or self.version != self.memory.version:
            self._execute_after_change()
            return
        if self.deferred:
            self.runner.store.objects.update(self.deferred)
        self.ready.run()

    def _execute_after_change(self) -> None:
        self.ready = None
        try:
            if (shaped := self.present()) is None:
                self._execute_stepwise()
                return
            if shaped.deferred or self.deferred:
                at = {"sizes": shaped.sizes, "values": self.plan(shaped).values}
                self.deferred = {name: dataclasses.replace(x, **at) for name, x in shaped.deferred.items()}  # type: ignore[arg-type]
                self.runner.store.objects.update(self.deferred)
            if shaped.is_fill and not self.has_run and not shaped.sizes:
                self._fill(shaped)
            else:
                (shaped.plan or self.plan(shaped)).run()
        except g.CheckError as error:
            if error.is_static:
                self._raise_if_beyond_limit(reporting.explain(error))
            raise
        self.has_run = True
        if shaped.lasts:
            self.ready, self.version = shaped.plan, self.memory.version

    def present(self) -> ShapedGraph | None:
        """As `select`, but quick for shapes that it has seen. None if an input is an object."""
        return self._recall() or (None if self.reads_objects() else self.select())

    def _recall(self) -> ShapedGraph | None:
        memory = self.memory
        if self._moves != memory.moves:
            return None
        shapes = tuple([memory[name].shape for name in self._varying])
        if (known := self._known.get(shapes) or self._like_selected(shapes)) is None:
            return None
        if (shaped := known[0]()) is None or not self._take(shaped, known[1]):
            self._known.pop(shapes, None)
            return None
        return shaped

    def _like_selected(self, shapes: tuple[g.Shape, ...]) -> tuple[weakref.ref[ShapedGraph], Values] | None:
        """Most new shapes differ from those of the last `select` only along its free axes."""
        if self._selected is None:
            return None
        shaped, pattern = self._selected
        if (values := pattern.values_for(dict(zip(self._varying, shapes, strict=True)))) is None:
            return None
        if len(self._known) >= _MOST_KNOWN:
            self._known.clear()
        self._known[shapes] = shaped, values
        return shaped, values

    def _take(self, shaped: ShapedGraph, values: Values) -> bool:
        """Make `shaped` ready for these values of its sizes, if it holds for them."""
        if shaped.revision != self._revision and shaped.plan is not None:
            shaped.plan.refresh()
        self._latest, shaped.revision = shaped, self._revision
        return not values or self.plan(shaped).resize(values)

    def _fill(self, shaped: ShapedGraph) -> None:
        """Most fills run once, and NumPy is done with them before a kernel could be compiled."""
        for name, x in shaped.results.items():
            reserve(x.size * x.dtype.itemsize, f"The blob {visible(name)!r} of {x.origin}")
        reserve(
            sum(x.size * x.dtype.itemsize for name, x in shaped.results.items() if name not in self.memory),
            "Filling all of these parameters and slots",
        )
        large = {name: Pieces(x) for name, x in shaped.results.items() if x.size > 4 * PIECE_ELEMENTS}
        large = {name: pieces for name, pieces in large.items() if pieces.reads_only_scalars}
        others = {name: x for name, x in shaped.results.items() if name not in large}
        values = g.evaluate(list(others.values()), self.memory)
        for name, pieces in large.items():
            held = self.memory.writable(name, pieces.x.shape, pieces.x.dtype)
            dense = held if held.flags.c_contiguous else np.empty(held.shape, held.dtype)
            pieces.write(dense.reshape(-1), feeds=self.memory)
            if dense is not held:
                held[...] = dense
        for name in others:
            self.memory.put(name, values.pop(0))

    def plan(self, shaped: ShapedGraph) -> Plan:
        if shaped.plan is None:
            runner = self.runner
            shaped.plan = compile_plan(shaped.results, self.memory, runner.threads, runner.steady, None, shaped.sizes)
        return shaped.plan

    def select(self) -> ShapedGraph:
        """The graph for what the memory holds now."""
        # A blob that was asked for once is likely to be asked for again.
        if asked := {name for name in self.deferrable if name in self.memory}:
            self.deferrable -= asked
            self.runner.store.plans.forget(self.name)
            self._moves = -1
        memory, arrays = self.memory, {name: self._read(name) for name in self.inputs}
        self.axes.observe({name: x.shape for name, x in arrays.items()})
        dtypes = tuple(x.dtype for x in arrays.values())
        while (pattern := self.axes.pattern(memory.strided(arrays))).values:
            if shaped := self._select_free((self.name, dtypes, *pattern.shapes.values()), pattern):
                break
        else:
            shaped = self._cached((self.name, dtypes, *pattern.shapes.values()))
            self._take(shaped, ())
        if self._moves != memory.moves or len(self._known) >= _MOST_KNOWN:
            self._moves, self._varying, self._known = memory.moves, list(filter(memory.varies, self.inputs)), {}
        self._selected = (weakref.ref(shaped), pattern) if shaped.lasts and pattern.values else None
        if shaped.lasts:
            self._known[tuple([memory[name].shape for name in self._varying])] = weakref.ref(shaped), pattern.values
        return shaped

    def _select_free(self, key: Key, pattern: Pattern) -> ShapedGraph | None:
        """One of the graphs for this pattern, whose guards divide its sizes among them. None if it pinned an axis."""
        plans, all_axes = self.runner.store.plans, [axis for axes in pattern.axes for axis in axes]
        for variant in range(_MOST_VARIANTS):
            if (shaped := plans.get((*key, variant))) is None:
                break
            fits = all(np.array_equal(self._evaluate(tensor), value) for tensor, value in shaped.guards)
            if fits and self._take(shaped, pattern.values):
                return shaped
        else:
            self.axes.pinned |= dict.fromkeys(all_axes, "a graph that differs from size to size")
            return None
        sizes, shapes = pattern.symbolic()
        sizes.counts = {number for number, axes in enumerate(pattern.axes) if self.axes.counts.issuperset(axes)}
        why = "the compiler"
        try:
            shaped = self._expand(shapes, sizes)
            is_free = not sizes.pins and self._take(shaped, pattern.values) and not sizes.pins
        except (g.CheckError, MemoryError):
            raise
        except Exception as error:
            self._expand()  # If plain numbers fail too, that is the error to show.
            is_free, why = False, str(error)
        if is_free and shaped:
            for name, _ in all_axes:  # The plan has seen to those whose elements it reads.
                self.memory.let_vary(name, tuple(range(self.memory[name].ndim)))
            return plans.add((*key, variant), shaped)
        if pinned := pattern.pinned(sizes):
            self.axes.pinned |= pinned
        elif small := pattern.small_axes:
            refused = {axis for number, axes in enumerate(pattern.axes) if number not in sizes.counts for axis in axes}
            self.axes.counts -= small & refused or small
        else:
            self.axes.pinned |= dict.fromkeys(all_axes, why)
        return None

    def pins_among(self, inputs: Collection[str]) -> dict[Axis, Any]:
        """The axes of `inputs` that an operator would pin if they were free, each with that operator."""
        shapes, axes = {name: self._read(name).shape for name in self.inputs}, FreeAxes()
        axes.observe({name: tuple(-n for n in shape) if name in inputs else shape for name, shape in shapes.items()})
        axes.observe(shapes)
        sizes, symbolic = (pattern := axes.pattern()).symbolic()
        try:
            self._expand(symbolic, sizes)
        except Exception as error:
            return {axis: str(error) for axes in pattern.axes for axis in axes}
        return pattern.pinned(sizes)

    def _cached(self, key: Key) -> ShapedGraph:
        """A graph that other values fit lies under the shapes and the values up to the first that differs."""
        plans, agreed = self.runner.store.plans, 0
        while (shaped := plans.get(key)) is not None:
            for tensor, expected in shaped.guards[agreed:]:
                value, agreed = self._evaluate(tensor), agreed + 1
                key += (value.tobytes(),)
                if not np.array_equal(value, expected):
                    break
            else:
                return shaped
        return plans.add(key, self._expand())

    def refresh(self) -> None:
        self._revision += 1
        if self._latest is not None:
            self._take(self._latest, ())

    def foresee(self, schedule: Sequence[Extents]) -> None:
        """Free the axes along which these shapes differ, so that one plan serves them all."""
        inputs, pattern, self._moves = {x: self._read(x).shape for x in self.inputs}, None, -1
        for extents in schedule:
            if pattern is None or pattern.values_for(extents) is None:
                self.axes.observe({**inputs, **extents})
                pattern = self.axes.pattern()

    def schedule(self, schedule: Sequence[Extents]) -> tuple[ShapedGraph, list[Values]]:
        """The graph for the first of these shapes, and its sizes at the leading ones that have the same pattern."""
        self.ready = None
        for name, shape in schedule[0].items():
            self.memory.writable(name, shape, self.memory[name].dtype)
        shaped = self._recall()
        if self._selected is None or shaped is None or shaped is not self._selected[0]():
            shaped = self.select()
        pattern = self._selected[1] if self._selected else self.axes.pattern(self.memory.strided(self.inputs))
        values = map(pattern._replace(values=self.plan(shaped).values).values_for, schedule)
        return shaped, list(itertools.takewhile(lambda x: x is not None, values))  # type: ignore[arg-type]

    def require_size(self, shaped: ShapedGraph) -> None:
        """Raise what a run would at the present sizes whatever the data, but do not run."""
        if not (checks := shaped.static_checks):
            return
        at = AtSizes(shaped.sizes, self.plan(shaped).values) if shaped.sizes else None
        try:
            g.evaluate(at.graph(checks) if at else checks)
        except g.CheckError as error:
            error.args = (at.text(str(error)) if at else str(error),)
            self._raise_if_beyond_limit(reporting.explain(error))
            raise

    def _raise_if_beyond_limit(self, error: Exception) -> None:
        arrays = {name: self.memory[name] for name in self.inputs}
        data = [name for name in arrays if is_hidden(name) or not self.runner.store.memory.takes_turns]
        mode = dataclasses.replace(self.runner.mode(), value_of=self._value_for_probing)
        if (better := size_error(error, self.instructions, arrays, mode, data)) is not error:
            raise better from None

    def _value_for_probing(self, tensor: Tensor) -> np.ndarray:
        _require_placeholders(tensor)
        return self._evaluate(tensor)

    def close(self) -> None:
        store = self.runner.store
        for name, deferred in self.deferred.items():
            if store.objects.get(name) is deferred:
                store.get(name)
        store.plans.forget(self.name)
        for piece in self.pieces:
            piece.close()

    def _evaluate(self, tensor: Tensor) -> np.ndarray:
        if isinstance(tensor.primitive, Placeholder):
            return self.memory[tensor.primitive.name]
        return g.evaluate([tensor], self.memory)[0]

    def _read(self, name: str) -> np.ndarray:
        if name not in self.memory:
            raise reporting.missing_input(
                next(s for s in self.instructions if name in s.inputs), name, self.runner.store
            )
        return self.memory[name]

    def reads_objects(self) -> bool:
        return any(name not in self.memory and self._is_object(name) for name in self.inputs)

    def _is_object(self, name: str) -> bool:
        """Reading the store computes a deferred blob, which is then in the memory."""
        return self.runner.store.get(name) is not None and name not in self.memory

    def _execute_stepwise(self) -> None:
        """Strings cannot enter a plan, so each instruction runs alone."""
        self.pieces = self.pieces or [
            Segment([instruction], instruction.outputs, self.runner) for instruction in self.instructions
        ]
        for piece in self.pieces:
            if piece.reads_objects():
                run_on_objects(piece.instructions[0], self.runner.store)
            else:
                piece.execute()

    @collector_paused()
    def _expand(self, shapes: Mapping[str, g.Shape] | None = None, sizes: g.FreeSizes | None = None) -> ShapedGraph:
        guards: list[tuple[Tensor, np.ndarray]] = []

        def value_of(tensor: Tensor) -> np.ndarray:
            _require_placeholders(tensor)
            if sizes:
                tensor = _pinned(tensor, sizes)
            guards.append((tensor, self._evaluate(tensor).copy()))
            return guards[-1][1]

        shapes = shapes or {name: self.memory[name].shape for name in self.inputs}
        inputs = {name: g.placeholder(name, shape, self.memory[name].dtype) for name, shape in shapes.items()}
        mode = dataclasses.replace(self.runner.mode(), value_of=value_of, declared={})
        try:
            if sizes and sizes.counts:
                blobs = expand_counting(self.instructions, inputs, mode, sizes)
            else:
                blobs = expand(self.instructions, inputs, mode, Templates())
        except ShapeError as error:
            if not sizes:
                self._raise_if_beyond_limit(error)
            raise
        results = {name: blobs[name] for name in self.outputs if blobs.get(name) is not inputs.get(name)}
        updated = [(inputs[name], x) for name, x in results.items() if name in inputs]
        same_types = all((old.shape, old.dtype) == (new.shape, new.dtype) for old, new in updated)
        nodes = toposort([*results.values(), *(tensor for tensor, _ in guards)])
        read = {node.primitive.name for node in nodes if isinstance(node.primitive, Placeholder)}
        self.runner.is_random |= not read.isdisjoint((self.runner.clock.seed, self.runner.clock.step))
        results.update(self.runner.ticks(read))
        is_fill = read.isdisjoint(self.inputs)
        deferred = defer(results, () if is_fill else sorted(self.deferrable), self.runner.hidden)
        return ShapedGraph(results, len(nodes), guards, same_types and not guards, is_fill, deferred, sizes=sizes)


def _require_placeholders(tensor: Tensor) -> None:
    if any(node.primitive.is_variable and type(node.primitive) is not Placeholder for node in toposort([tensor])):
        raise ShapeError("a shape depends on a value that changes inside a loop or a branch")


def _pinned(tensor: Tensor, sizes: g.FreeSizes) -> Tensor:
    """`tensor` with plain sizes, to which the whole graph is then bound."""
    at = AtSizes(sizes, [size.value for size in sizes.named.values()])
    plain = at(tensor)
    for size in at.used():
        size.pinned()
    return plain
