"""A run of instructions that compiles into one plan."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from netbuilder import graph as g
from netbuilder.compiler import Plan, compile_plan
from netbuilder.errors import ShapeError
from netbuilder.execution import reporting
from netbuilder.execution.deferral import Deferred, defer, unread_gradients
from netbuilder.execution.expansion import expand
from netbuilder.execution.instructions import Instruction, free_inputs, visible
from netbuilder.execution.plans import Key, ShapedGraph
from netbuilder.execution.strings import run_on_objects
from netbuilder.graph import Tensor
from netbuilder.graph.pieces import PIECE_ELEMENTS, Pieces
from netbuilder.graph.sources import Placeholder
from netbuilder.graph.tensor import toposort
from netbuilder.limits import reserve
from netbuilder.runtime.collector import collector_paused

if TYPE_CHECKING:
    from netbuilder.execution.runner import Runner


class Segment:
    def __init__(
        self, instructions: Sequence[Instruction], wanted: Collection[str], runner: Runner, defers: bool = False
    ) -> None:
        self.instructions, self.runner, self.memory = instructions, runner, runner.store.memory
        self.inputs = free_inputs(instructions)
        self.outputs = [
            name
            for name in dict.fromkeys(x for instruction in instructions for x in instruction.outputs)
            if name in wanted
        ]
        self.name = runner.hidden(f"segment {id(self)}")
        self.latest: ShapedGraph | None = None
        self.pieces: list[Segment] = []
        self.deferrable = set(unread_gradients(instructions)) if defers else set()
        self.deferred: dict[str, Deferred] = {}
        self.has_run = False
        self.ready: Plan | None = None
        """The plan that fits as long as the memory's version is `version`."""
        self.version = -1

    def execute(self) -> None:
        if self.ready is not None and self.version == self.memory.version:
            if self.deferred:
                self.runner.store.objects.update(self.deferred)
            self.ready.run()
            return
        self.ready = None
        if self.reads_objects():
            self._execute_stepwise()
            return
        shaped = self.select()
        self.deferred = shaped.deferred
        self.runner.store.objects.update(self.deferred)
        if shaped.is_fill and not self.has_run:
            self._fill(shaped)
        else:
            self.plan(shaped).run()
        self.has_run = True
        if shaped.lasts:
            self.ready, self.version = shaped.plan, self.memory.version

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
            shaped.plan = compile_plan(shaped.results, self.memory, self.runner.threads, self.runner.steady)
        return shaped.plan

    def select(self) -> ShapedGraph:
        """The graph for what the memory holds now."""
        # A blob that was asked for once is likely to be asked for again.
        if asked := {name for name in self.deferrable if name in self.memory}:
            self.deferrable -= asked
            self.runner.store.plans.forget(self.name)
        shaped = self._cached((self.name, *((x.shape, x.dtype) for x in map(self._read, self.inputs))))
        if shaped is not self.latest:
            self.latest = shaped
            self.refresh()
        return shaped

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
        if self.latest is not None and self.latest.plan is not None:
            self.latest.plan.refresh()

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
    def _expand(self) -> ShapedGraph:
        guards: list[tuple[Tensor, np.ndarray]] = []

        def value_of(tensor: Tensor) -> np.ndarray:
            if any(
                node.primitive.is_variable and type(node.primitive) is not Placeholder for node in toposort([tensor])
            ):
                raise ShapeError("a shape depends on a value that changes inside a loop or a branch")
            guards.append((tensor, self._evaluate(tensor).copy()))
            return guards[-1][1]

        inputs = {name: g.placeholder(name, self.memory[name].shape, self.memory[name].dtype) for name in self.inputs}
        blobs = expand(self.instructions, inputs, dataclasses.replace(self.runner.mode(), value_of=value_of))
        results = {name: blobs[name] for name in self.outputs if blobs.get(name) is not inputs.get(name)}
        updated = [(inputs[name], x) for name, x in results.items() if name in inputs]
        same_types = all((old.shape, old.dtype) == (new.shape, new.dtype) for old, new in updated)
        nodes = toposort([*results.values(), *(tensor for tensor, _ in guards)])
        read = {node.primitive.name for node in nodes if isinstance(node.primitive, Placeholder)}
        self.runner.is_random |= not read.isdisjoint((self.runner.clock.seed, self.runner.clock.step))
        results.update(self.runner.ticks(read))
        is_fill = read.isdisjoint(self.inputs)
        deferred = defer(results, () if is_fill else sorted(self.deferrable), self.runner.hidden)
        return ShapedGraph(results, len(nodes), guards, same_types and not guards, is_fill, deferred)
