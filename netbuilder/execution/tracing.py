"""Looks at a net without planning it: the tensors that it would make, or its values one instruction at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from netbuilder import graph as g
from netbuilder.execution.expansion import Mode, expand
from netbuilder.execution.instructions import HIDDEN, Instruction
from netbuilder.execution.reporting import explained
from netbuilder.execution.runner import Clock, Runner
from netbuilder.execution.store import Store
from netbuilder.graph import Tensor
from netbuilder.graph.sources import Placeholder
from netbuilder.graph.tensor import toposort

Tensors = dict[str, Tensor]


class _NotAtHand(Exception):
    """A shape depends on values that the tracer was not given."""


def placeholders(arrays: Mapping[str, Any]) -> Tensors:
    """For each array, a placeholder of its name, shape and type."""
    return {name: g.placeholder(name, x.shape, x.dtype) for name, x in arrays.items()}


def tracing(
    instructions: Iterable[Instruction],
    blobs: MutableMapping[str, Tensor],
    mode: Mode | None = None,
    values: Mapping[str, Any] = {},
) -> Iterator[tuple[Instruction, Tensors, Tensors | None]]:
    """Expand the instructions into `blobs`, and yield each with what it read and wrote.

    It wrote None, and its outputs leave `blobs`, if only a run could tell them: it runs in Python, reads a blob that
    is unknown, or takes a shape from a placeholder that has no array among `values`. The caller may fill them in.
    """

    def value_of(tensor: Tensor) -> np.ndarray:
        variables = [node.primitive for node in toposort([tensor]) if node.primitive.is_variable]
        if not all(isinstance(each, Placeholder) and each.name in values for each in variables):
            raise _NotAtHand
        return g.evaluate([tensor], values)[0]

    mode = mode or Mode()
    mode = dataclasses.replace(mode, value_of=mode.value_of or value_of)
    for instruction in instructions:
        read = {name: blobs[name] for name in instruction.inputs if name in blobs}
        try:
            if instruction.host or len(read) < len(set(instruction.inputs)):
                raise _NotAtHand
            after = expand([instruction], read, mode)
        except _NotAtHand:
            written = None
            for name in instruction.outputs:
                blobs.pop(name, None)
        else:
            written = {name: after[name] for name in instruction.outputs if name in after}
            blobs.update(written)
        yield instruction, read, written


def trace(
    instructions: Iterable[Instruction],
    known: Mapping[str, Tensor],
    mode: Mode | None = None,
    values: Mapping[str, Any] = {},
) -> Tensors:
    """`known`, with all that the instructions write and that can be told without a run. See `tracing`."""
    blobs = dict(known)
    for _ in tracing(instructions, blobs, mode, values):
        pass
    return blobs


def evaluate(
    instruction: Instruction,
    values: Mapping[str, Any],
    training: bool = False,
    seed: int = 0,
    step: int = 0,
) -> dict[str, Any]:
    """What one instruction writes, computed in NumPy: for passes that see every value, and are too rare to compile."""
    inputs = {name: values[name] for name in instruction.inputs if name in values}
    if instruction.host:
        store, clock = Store(), Clock(HIDDEN + "seed", HIDDEN + "step")
        store.update({**inputs, clock.seed: np.int64(seed), clock.step: np.int64(step)})
        Runner([instruction], store, instruction.outputs, training, clock=clock).run()
        return {name: store[name] for name in instruction.outputs if name in store}
    inputs = {name: np.asarray(value) for name, value in inputs.items()}
    mode = Mode(training, g.random_key(seed, step), 0, lambda x: g.evaluate([x], inputs)[0], step)
    with explained():
        tensors = expand([instruction], placeholders(inputs), mode)
        written = [name for name in instruction.outputs if name in tensors]
        return dict(zip(written, g.evaluate([tensors[name] for name in written], inputs), strict=True))
