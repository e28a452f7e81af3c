"""Runs steps one at a time in NumPy, for passes that look at every value and run too seldom to be worth compiling."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from netbuilder import execution as ex
from netbuilder import graph as g


def run_step(step: ex.Instruction, values: Mapping[str, Any], training: bool = False) -> dict[str, Any]:
    """What `step` writes."""
    inputs = {name: values[name] for name in step.inputs if name in values}
    if step.host:
        store = ex.Store()
        store.update(inputs)
        ex.Runner([step], store, training=training, seed=0).run()
        return {name: store[name] for name in step.outputs if name in store}
    tensors = ex.expand([step], {name: g.constant(value) for name, value in inputs.items()}, ex.Mode(training))
    written = [name for name in step.outputs if name in tensors]
    with ex.explained():
        return dict(zip(written, g.evaluate([tensors[name] for name in written]), strict=True))


def leading_to(steps: Sequence[ex.Instruction], goals: Collection[ex.Instruction]) -> list[ex.Instruction]:
    """The `goals`, and the steps that they need."""
    needed: set[str] = set()
    kept = []
    for step in reversed(steps):
        if step in goals or not needed.isdisjoint(step.outputs):
            kept.append(step)
            needed.difference_update(step.outputs)
            needed.update(step.inputs)
    return kept[::-1]
