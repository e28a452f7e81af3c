"""A nested net that Python drives, because it holds a host step, and the gradient through each of its runs."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from netbuilder import graph as g
from netbuilder.execution.steps import HIDDEN, Step, inline, is_hidden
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
    """Runs steps on a store of their own.

    If it `remembers`, each write gets a name of its own and each run's values are kept. Nothing runs twice for a
    gradient, so a Python operator may have effects and random numbers.
    """

    def __init__(self, steps: Sequence[Step], parent: Runner, remembers: bool) -> None:
        self._parent, self._remembers = parent, remembers
        self._steps: list[Step] = []
        self._last: dict[str, str] = {}
        for number, step in enumerate(steps):
            inputs = [self._last.get(name, name) for name in step.inputs]
            self._last.update({name: f"{number}{HIDDEN}{name}" if remembers else name for name in step.outputs})
            renamed = step.renamed(inputs, map(self._last.__getitem__, step.outputs))
            self._steps.append(dataclasses.replace(renamed, remembers=step.remembers or (remembers and step.host)))
        self._forward = self._runner(self._steps)
        self._backward: dict[Any, tuple[Runner, dict[str, str]]] = {}

    def _runner(self, steps: Sequence[Step]) -> Runner:
        store = Store(folder=self._parent.store.folder, owner=self._parent.store.owner)
        return self._parent.nested(steps, store, _SEED, _STEP)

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
            steps, gradients = _backward_steps(self._steps, seeds, floats)
            self._backward[key] = self._runner(steps), gradients
        runner, gradients = self._backward[key]
        runner.store.update({**values, **{_seed_of(name): seed for name, seed in seeds.items()}})
        runner.run()
        before = {name: seed for name, seed in after.items() if name not in self._last}
        for name, gradient in gradients.items():
            before[name] = np.asarray(before.get(name, 0) + runner.store[gradient])
        return before


def _seed_of(name: str) -> str:
    return f"seed{HIDDEN}{name}"


def add_gradients(*parts: g.Tensor) -> g.Tensor:
    return functools.reduce(g.add, parts)


def _backward_steps(
    steps: Sequence[Step], seeded: Collection[str], floats: Collection[str]
) -> tuple[list[Step], dict[str, str]]:
    """The gradient steps of steps that write each name once, and the blob that holds each input's gradient."""
    parts = defaultdict(list, {name: [_seed_of(name)] for name in seeded})
    made: list[Step] = []
    numbers = itertools.count()

    def new_part(name: str) -> str:
        parts[name].append(f"gradient {next(numbers)}{HIDDEN}{name}")
        return parts[name][-1]

    def total(name: str) -> str:
        if len(terms := list(parts[name])) > 1:
            made.append(inline(add_gradients, terms, [new_part(name)], role=Role.BACKWARD))
        return parts.pop(name)[-1]

    for step in reversed(steps):
        schema = step.schema
        seeds = {place: total(name) for place, name in enumerate(step.outputs) if name in parts}
        if not seeds or not any(name in floats for name in step.inputs):
            continue
        if step.derivation or (schema.host and schema.gradient is None and schema.differentiable is not False):
            raise g.NoGradientError(f"The loss depends on {step}, which has no gradient. Use StopGradient after it.")
        places = schema.differentiable_inputs(len(step.inputs), step.arguments)
        if wanted := tuple(place for place in places if step.inputs[place] in floats):
            inputs = (*step.inputs, *(step.outputs if step.host else ()), *seeds.values())
            backward = step.renamed(inputs, [new_part(step.inputs[place]) for place in wanted])
            derivation = Derivation(len(step.inputs), len(step.outputs), tuple(seeds), wanted)
            made.append(dataclasses.replace(backward, role=Role.BACKWARD, derivation=derivation))
    gradients = {name: total(name) for name in list(parts)}
    return made, gradients
