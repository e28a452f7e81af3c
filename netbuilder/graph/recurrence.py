"""Loops over the first axis of sequences, and their gradients through time.

Only what feeds back stays in a loop. States that do not depend on each other in a cycle, such as those of stacked
layers, get a loop each, and products outside the cycles are taken for all steps at once. The gradient is another
recurrence that is split up in the same way, so the gradient of a weight becomes one product as well.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder.errors import ShapeError
from netbuilder.graph.autodiff import Gradient, dense
from netbuilder.graph.batching import can_stack, repeated, stack_steps, sum_of_products
from netbuilder.graph.blocks import Result, substitute
from netbuilder.graph.elementwise import Map
from netbuilder.graph.indexing import Rows
from netbuilder.graph.reductions import MatMul
from netbuilder.graph.reference import run
from netbuilder.graph.regions import (
    Body,
    Region,
    describe,
    differentiable,
    enclose,
    is_free,
    operands,
    parameter,
    postorder,
    through_rewritten,
    types_of,
)
from netbuilder.graph.sources import arange, full
from netbuilder.graph.tensor import Primitive, Tensor


@dataclass(frozen=True)
class Scan(Primitive):
    """Runs `body` `length` times. Its first `states` outputs are its first parameters in the next step.

    There is an input for each parameter; of a `stepped` one, each step sees one row. The results are the final
    states, and then the history of each of `body.values`: a gradient picks what it needs, and only that is stored.
    """

    body: Body
    states: int
    stepped: tuple[bool, ...]
    length: int
    reverse: bool

    def evaluate(self, node: Tensor, /, *arrays: Any) -> _Record:
        body, current = self.body, list(arrays)
        steps: list[Sequence[np.ndarray]] = [()] * self.length
        for t in range(self.length)[:: -1 if self.reverse else 1]:
            rows = [np.asarray(x[t]) if stepped else x for x, stepped in zip(current, self.stepped, strict=True)]
            values = run(body.nodes, dict(zip(body.parameters, rows, strict=True)), [*body.outputs, *body.values])
            current[: self.states], steps[t] = values[: self.states], values[len(body.outputs) :]
        return _Record(current[: self.states], steps)

    def gradient(self, node: Tensor, dy: Mapping[int, Tensor], /) -> Sequence[Gradient]:
        kept = [position for position in dy if position >= self.states]
        wanted = [*self.body.outputs[: self.states], *(self.body.values[position - self.states] for position in kept)]

        def rewrite(*inputs: Tensor) -> dict[int, Tensor]:
            state, sequences = inputs[: self.states], list(itertools.compress(inputs, self.stepped))

            def step(*tensors: Tensor) -> list[Tensor]:
                current = dict(zip([*state, *sequences], tensors, strict=False))
                known = {name: current.get(x, x) for name, x in zip(self.body.parameters, inputs, strict=True)}
                return substitute(self.body.nodes, known, wanted)

            final, histories = scan(step, state, [*sequences, arange(self.length)], self.reverse)
            return dict(zip([*range(self.states), *kept], [*final, *histories], strict=True))

        return through_rewritten(node, dy, rewrite)


@dataclass
class _Record:
    """The results of a `Scan` in NumPy. A history is stacked when it is asked for."""

    final: Sequence[np.ndarray]
    steps: Sequence[Sequence[np.ndarray]]

    def __getitem__(self, position: int) -> np.ndarray:
        if position < len(self.final):
            return self.final[position]
        return np.stack([values[position - len(self.final)] for values in self.steps])


class _Recurrence:
    """The graph of one step, and what that gives over all steps: `final` states, a `history`, or a `total`.

    Args:
        states: For each parameter that is fed back, its first value and its value in the next step.
        sequences: For each parameter that is read from a sequence, that sequence.
        region: That of the forward step. No node of this step is older.
        forward: The recurrence whose gradient this is. What that one computed is read, not computed again.
    """

    def __init__(
        self,
        states: Mapping[Tensor, tuple[Tensor, Tensor]],
        sequences: Mapping[Tensor, Tensor],
        length: int,
        reverse: bool,
        region: Region,
        forward: _Recurrence | None = None,
    ) -> None:
        self.states, self.length, self.reverse, self.forward = states, length, reverse, forward
        self.region, self.since = region, region.since
        self.final: dict[Tensor, Tensor] = {}
        self._histories = dict(sequences)
        self._parameters = [*states, *sequences]
        given = self._parameters + (forward._parameters if forward else [])
        self._sources = {x: frozenset([x]) for x in given}
        for cycle in self._cycles():
            self._add_loop(cycle, [])

    def _parameters_behind(self, node: Tensor) -> frozenset[Tensor]:
        """The parameters that `node` depends on; none if it is the same at each step."""
        known = self._sources
        for x in postorder([node], lambda x: () if x in known or x.serial < self.since else x.inputs):
            if x not in known:
                known[x] = frozenset().union(*(known[y] for y in x.inputs if x.serial >= self.since))
        return known[node]

    def _varies(self, node: Tensor) -> bool:
        return bool(self._parameters_behind(node))

    def _cycles(self) -> list[list[Tensor]]:
        """The groups of states that depend on each other, each after those that it reads."""
        reach = {x: {x} | (self._parameters_behind(after) & set(self.states)) for x, (_, after) in self.states.items()}
        for middle in reach:
            for x in reach:
                if middle in reach[x]:
                    reach[x] |= reach[middle]
        cycles: dict[frozenset[Tensor], list[Tensor]] = {}
        for x in sorted(reach, key=lambda x: len(reach[x])):
            cycles.setdefault(frozenset(reach[x]), []).append(x)
        return list(cycles.values())

    def _is_known(self, node: Tensor) -> bool:
        return node in self._histories or (self.forward is not None and self.forward._is_known(node))

    def _add_loop(self, cycle: Sequence[Tensor], extra: Sequence[Tensor]) -> None:
        """Run the states of one cycle, and `extra`, in a loop, and note the history of all that it computes."""

        def is_inside(node: Tensor) -> bool:
            behind = self._parameters_behind(node)
            if not behind.isdisjoint(cycle):
                return True
            return bool(behind) and not self._is_known(node) and not isinstance(node.primitive, MatMul)

        first, following = ([self.states[x][side] for x in cycle] for side in range(2))
        body, captured, copies = enclose([*following, *extra], cycle, is_inside, self.region.operator_start)
        stepped = (False,) * len(cycle) + tuple(map(self._varies, captured))
        inputs = [*first, *(self.history(x) if self._varies(x) else x for x in captured)]
        loop = Tensor(Scan(body, len(cycle), stepped, self.length, self.reverse), inputs, (), np.dtype(object))
        for position, x in enumerate(cycle):
            self.final[x] = Tensor(Result(position), [loop], x.shape, x.dtype)
        positions = {x: position for position, x in enumerate(body.values, len(cycle))}
        for node, copy in copies.items():
            if node.dtype != object and not is_free(node) and self._varies(node) and not self._is_known(node):
                self._histories[node] = Tensor(Result(positions[copy]), [loop], (self.length, *node.shape), node.dtype)

    def history(self, node: Tensor) -> Tensor:
        """The values of `node` at all steps, stacked."""

        def can_be_stacked(x: Tensor) -> bool:
            return self._varies(x) and not self._is_known(x) and can_stack(x, list(map(self._varies, operands(x))))

        stacks: dict[Tensor, Tensor] = {}
        for x in postorder([node], lambda x: operands(x) if can_be_stacked(x) else ()):
            if can_be_stacked(x):
                stacks[x] = stack_steps(x, [stacks.get(y) for y in operands(x)], self.length)
                if not is_free(x):
                    self._histories[x] = stacks[x]
            elif self._varies(x):
                if not self._is_known(x):
                    self._add_loop([], [x])
                stacks[x] = (self if x in self._histories or not self.forward else self.forward)._histories[x]
        return stacks[node] if node in stacks else repeated(node, self.length)

    def total(self, node: Tensor) -> Tensor:
        """The sum of the values of `node` over all steps."""
        if not self._is_known(node):
            if isinstance(node.primitive, MatMul) and node.ndim == 2:
                return sum_of_products(*map(self.history, node.inputs))
            if node.primitive == Map("add"):
                return self.total(node.inputs[0]) + self.total(node.inputs[1])
        return self.history(node).sum(0)


def scan(
    step: Callable[..., Sequence[Tensor]],
    state: Sequence[Tensor],
    sequences: Sequence[Tensor],
    reverse: bool = False,
) -> tuple[list[Tensor], list[Tensor]]:
    """Call `step(*state, *rows)` for each row of the sequences, and return the final state and the stacked outputs.

    The step returns the next state, in the same shapes, and then any number of outputs. It may use tensors from
    outside. With `reverse` it goes from the last row to the first, and each output stays in the place of its row.
    """
    if not sequences or any(not x.ndim or x.shape[:1] != sequences[0].shape[:1] for x in sequences):
        raise ShapeError(f"a scan needs sequences with first axes of one length, not {describe(sequences)}")
    length, count = sequences[0].shape[0], len(state)
    region = Region(step, types_of(state) + [(x.shape[1:], x.dtype) for x in sequences], hoist=True)
    before, rows = region.parameters[:count], region.parameters[count:]
    after, outputs = region.outputs[:count], region.outputs[count:]
    if types_of(after) != types_of(state):
        raise ShapeError(f"a scan starts from {describe(state)}, but its step gives {describe(after)}")
    if not length:
        return list(state), [full((0, *x.shape), 0, x.dtype) for x in outputs]

    states = dict(zip(before, zip(state, after, strict=True), strict=True))
    forward = _Recurrence(states, dict(zip(rows, sequences, strict=True)), length, reverse, region)
    values = [*(forward.final[x] for x in before), *map(forward.history, outputs)]
    values = differentiable(
        values, [*state, *sequences, *region.captured], lambda dy: _through_time(region, forward, dy)
    )
    return values[:count], values[count:]


def _through_time(region: Region, forward: _Recurrence, seeds: Sequence[Tensor | None]) -> list[Gradient]:
    """The gradients of a scan's first state, of its sequences, and of what it captured."""
    count, rows = len(forward.states), len(region.parameters)
    wanted = [x.dtype.kind == "f" for x in forward.states] + [seed is not None for seed in seeds[count:]]
    per_step = [parameter(x.shape, x.dtype) if has else None for x, has in zip(region.outputs, wanted, strict=True)]
    found = region.pull_back(per_step)
    states = {
        dx: (dense(seed, dx), dense(gradient, dx))
        for dx, seed, gradient in zip(per_step[:count], seeds, found, strict=False)
        if dx is not None
    }
    pairs = zip(per_step[count:], seeds[count:], strict=True)
    sequences = {dy: seed for dy, seed in pairs if dy is not None and seed is not None}
    backward = _Recurrence(states, sequences, forward.length, not forward.reverse, region, forward)

    def summed(gradient: Gradient) -> Gradient:
        if isinstance(gradient, Rows):
            indices, values = map(backward.history, gradient)
            return Rows(indices.reshape(indices.size), values.reshape(indices.size, *values.shape[indices.ndim :]))
        return None if gradient is None else backward.total(gradient)

    return [
        *(None if dx is None else backward.final[dx] for dx in per_step[:count]),
        *(
            None if gradient is None else backward.history(dense(gradient, x))
            for gradient, x in zip(found[count:rows], region.parameters[count:], strict=True)
        ),
        *map(summed, found[rows:]),
    ]
