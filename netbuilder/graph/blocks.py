"""Subgraphs that a primitive runs, and primitives with several results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from netbuilder.graph.reference import run
from netbuilder.graph.tensor import Primitive, Shape, Tensor, toposort


@dataclass(frozen=True, eq=False)
class Parameter(Primitive):
    """An argument of a block. No two are equal."""

    is_variable = True
    __eq__ = object.__eq__
    __hash__ = object.__hash__


@dataclass(frozen=True)
class Result(Primitive):
    """One of the values of a primitive that has several. That primitive's `dy` maps positions to gradients."""

    position: int

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        return arrays[0][self.position]


def results(primitive: Primitive, inputs: Sequence[Tensor], likes: Sequence[Tensor]) -> list[Tensor]:
    """Apply a primitive whose values have the shapes and types of `likes`."""
    bundle = Tensor(primitive, inputs, (), np.dtype(object))
    return [Tensor(Result(position), [bundle], x.shape, x.dtype) for position, x in enumerate(likes)]


@dataclass(frozen=True, eq=False, repr=False)
class Block:
    """A closed graph: `outputs` depend on nothing variable but `parameters`."""

    parameters: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    @cached_property
    def nodes(self) -> list[Tensor]:
        return toposort(self.outputs)

    def evaluate(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return run(self.nodes, dict(zip(self.parameters, map(np.asarray, arrays), strict=True)), self.outputs)

    def inline(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, as functions of `arguments`."""
        return substitute(self.nodes, dict(zip(self.parameters, arguments, strict=True)), self.outputs)


def substitute(nodes: Sequence[Tensor], known: dict[Tensor, Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
    """`outputs` with the keys of `known` replaced; `nodes` is what lies between them, in order."""
    for node in nodes:
        if node not in known:
            known[node] = node.with_inputs(known.get(x, x) for x in node.inputs)
    return [known.get(x, x) for x in outputs]


def trace(
    function: Callable[..., Sequence[Tensor]], types: Sequence[tuple[Shape, np.dtype]], hoist: bool = True
) -> tuple[Block, list[Tensor]]:
    """Record `function` as a block, and return it with the outside tensors that it used: its last parameters.

    With `hoist`, whatever does not depend on the arguments is computed outside, once.
    """
    since = Tensor(Parameter(), (), (), np.dtype(bool)).serial
    parameters = [Tensor(Parameter(), (), shape, dtype) for shape, dtype in types]
    outputs = list(function(*parameters))
    inside = set(parameters)
    body = []
    for node in toposort(outputs, since):
        if any(x in inside for x in node.inputs) or not (hoist or node.primitive.is_variable):
            inside.add(node)
            body.append(node)
    used = [x for node in body for x in node.inputs] + outputs
    captured = list(dict.fromkeys(x for x in used if x not in inside))
    stand_ins = {x: Tensor(Parameter(), (), x.shape, x.dtype) for x in captured}
    parameters += stand_ins.values()
    return Block(tuple(parameters), tuple(substitute(body, stand_ins, outputs))), captured
