"""A nested net that Python drives, because it holds a host instruction, and the gradient through each of its runs."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from netbuilder import graph as g
from netbuilder.execution.instructions import HIDDEN, Instruction, inline, is_hidden, redirected, total_of
from netbuilder.execution.store import Store
from netbuilder.ops.derived import Derivation
from netbuilder.proto.caffe2_pb2 import Role

if TYPE_CHECKING:
    from netbuilder.execution.runner import Runner

PullBack = Callable[[Mapping[str, Any]], dict[str, Any]]
"""From the gradients of blobs after a run, by name, to their gradients before it."""

_SEED, _STEP = HIDDEN + "seed", HIDDEN + "step"


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value


class NestedNet:
    """Runs instructions on a store of their own.

    If it `remembers`, each write gets a name of its own and each run's values are kept. Nothing runs twice for a
    gradient, so a Python operator may have effects and random numbers.
    """

    def __init__(self, instructions: Sequence[Instruction], parent: Runner, remembers: bool) -> None:
        self._parent, self._remembers = parent, remembers
        self._last: dict[str, str] = {}
        renamed = redirected(instructions, self._last, lambda at, name: f"{at}{HIDDEN}{name}" if remembers else name)
        self._instructions = [dataclasses.replace(x, remembers=True) if remembers and x.host else x for x in renamed]
        self._forward = self._runner(self._instructions)
        self._backward: dict[Any, tuple[Runner, dict[str, str]]] = {}

    def _runner(self, instructions: Sequence[Instruction]) -> Runner:
        store = Store(folder=self._parent.store.folder, owner=self._parent.store.owner)
        return self._parent.nested(instructions, store, _SEED, _STEP)

    def run(self, blobs: Mapping[str, Any], key: int, number: int) -> tuple[dict[str, Any], PullBack | None]:
        """`blobs` with all that the net writes, and the way back if it remembers. Two integers seed the run."""
        store = self._forward.store
        store.update({name: blobs.get(name) for name in self._forward.inputs})
        store[_SEED], store[_STEP] = np.int64(key), np.int64(number)
        self._forward.run()
        written = {name: last for name, last in self._last.items() if last in store and not is_hidden(name)}
        after = {**blobs, **{name: _copied(store[last]) for name, last in written.items()}}
        if not self._remembers:
            return after, None
        values = {name: _copied(store[name]) for name in (*store.memory, *store.objects)}
        return after, functools.partial(self._pull_back, values)

    def _pull_back(self, values: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
        floats = frozenset(name for name, x in values.items() if isinstance(x, np.ndarray) and x.dtype.kind == "f")
        seeds = {self._last[name]: seed for name, seed in after.items() if self._last.get(name) in floats}
        if (key := (tuple(seeds), floats)) not in self._backward:
            instructions, gradients = _backward_instructions(self._instructions, seeds, floats)
            self._backward[key] = self._runner(instructions), gradients
        runner, gradients = self._backward[key]
        runner.store.update({**values, **{_seed_of(name): seed for name, seed in seeds.items()}})
        runner.run()
        before = {name: seed for name, seed in after.items() if name not in self._last}
        for name, gradient in gradients.items():
            before[name] = np.asarray(before.get(name, 0) + runner.store[gradient])
        return before


def _seed_of(name: str) -> str:
    return f"seed{HIDDEN}{name}"


def _backward_instructions(
    instructions: Sequence[Instruction], seeded: Collection[str], floats: Collection[str]
) -> tuple[list[Instruction], dict[str, str]]:
    """The backward pass of instructions that write each name once, and the blob that holds each input's gradient."""
    parts = defaultdict(list, {name: [_seed_of(name)] for name in seeded})
    made: list[Instruction] = []
    numbers = itertools.count()

    def new_part(name: str) -> str:
        parts[name].append(f"gradient {next(numbers)}{HIDDEN}{name}")
        return parts[name][-1]

    def total(name: str) -> str:
        if len(terms := list(parts[name])) > 1:
            made.append(inline(total_of, terms, [new_part(name)], role=Role.BACKWARD))
        return parts.pop(name)[-1]

    for instruction in reversed(instructions):
        schema = instruction.schema
        seeds = {place: total(name) for place, name in enumerate(instruction.outputs) if name in parts}
        if not seeds or not any(name in floats for name in instruction.inputs):
            continue
        if instruction.derivation or (schema.host and schema.gradient is None and schema.differentiable is not False):
            raise g.NoGradientError(
                f"The loss depends on {instruction}, which has no gradient. Use StopGradient after it."
            )
        places = schema.differentiable_inputs(len(instruction.inputs), instruction.arguments)
        if wanted := tuple(place for place in places if instruction.inputs[place] in floats):
            inputs = (*instruction.inputs, *(instruction.outputs if instruction.host else ()), *seeds.values())
            backward = instruction.renamed(inputs, [new_part(instruction.inputs[place]) for place in wanted])
            derivation = Derivation(len(instruction.inputs), len(instruction.outputs), tuple(seeds), wanted)
            made.append(dataclasses.replace(backward, role=Role.BACKWARD, derivation=derivation))
    gradients = {name: total(name) for name in list(parts)}
    return made, gradients
