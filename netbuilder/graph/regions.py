"""What branches and loops share: the region of a graph that they record, and the closed body that they run.

A region is the graph as the caller wrote it, and gradients are taken there, since a custom gradient may refer to any
of its tensors. A body is a closed copy with only the arithmetic left. `differentiable` ties the two together.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from netbuilder.graph.autodiff import (
    CustomGradient,
    Gradient,
    Identity,
    body_start,
    gradients,
    identity,
    straight_through,
)
from netbuilder.graph.blocks import Block, Parameter, results, substitute
from netbuilder.graph.indexing import Rows
from netbuilder.graph.sources import Constant, Iota
from netbuilder.graph.tensor import Primitive, Shape, Tensor, toposort
from netbuilder.graph.views import View


def parameter(shape: Shape, dtype: np.dtype) -> Tensor:
    return Tensor(Parameter(), (), shape, dtype)


def types_of(tensors: Iterable[Tensor]) -> list[tuple[Shape, np.dtype]]:
    return [(x.shape, x.dtype) for x in tensors]


def describe(tensors: Iterable[Tensor]) -> str:
    return ", ".join(f"{x.dtype} {x.shape}" for x in tensors) or "nothing"


def operands(node: Tensor) -> Sequence[Tensor]:
    """The inputs that the value of `node` needs; the others only receive gradients."""
    return node.inputs[:1] if isinstance(node.primitive, Identity) else node.inputs


def _gradient_receivers(node: Tensor) -> Sequence[Tensor]:
    if node.dtype.kind not in "fO":
        return ()
    if isinstance(node.primitive, JointGradient):
        return node.inputs[node.primitive.count :]
    return node.inputs[1:] if isinstance(node.primitive, CustomGradient) else node.inputs


def is_free(node: Tensor) -> bool:
    """Whether `node` takes neither time nor memory of its own, so that it is better repeated than passed around."""
    return isinstance(node.primitive, View | Identity | Constant | Iota)


def postorder(roots: Sequence[Tensor], sources: Callable[[Tensor], Sequence[Tensor]]) -> Iterator[Tensor]:
    """Each node after its `sources`, in an order that depends on the structure of the graph alone."""
    seen = set()
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            yield node
        elif node not in seen:
            seen.add(node)
            pending += [(node, True), *((x, False) for x in reversed(sources(node)))]


@dataclass(frozen=True, eq=False, repr=False)
class Body(Block):
    """A block that equals any other of the same structure: a loop that its gradient expands again runs only once."""

    @cached_property
    def values(self) -> list[Tensor]:
        """The parameters, then all other nodes."""
        return list(dict.fromkeys([*self.parameters, *self.nodes]))

    @cached_property
    def _structure(self) -> tuple[Any, ...]:
        number = {node: position for position, node in enumerate(self.values)}
        steps = [(x.primitive, *map(number.get, x.inputs)) for x in self.values[len(self.parameters) :]]
        return tuple(types_of(self.values)), tuple(steps), tuple(map(number.get, self.outputs))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Body) and self._structure == other._structure

    def __hash__(self) -> int:
        return hash(self._structure)


def enclose(
    outputs: Sequence[Tensor], parameters: Sequence[Tensor], is_inside: Callable[[Tensor], bool], operator_start: int
) -> tuple[Body, list[Tensor], dict[Tensor, Tensor]]:
    """Copy `outputs` into a body. Returns it, the tensors that its last parameters stand for, and each node's copy.

    Views from outside are copied too, but for the operator's inputs, which are older than `operator_start`. Those, and
    identities from outside, stay inputs of the body: a gradient of the body's own gradient must reach them.
    """
    copies = {x: parameter(x.shape, x.dtype) for x in parameters}
    captured = []

    def is_copied(node: Tensor) -> bool:
        is_handle = not node.is_static and (node.serial < operator_start or isinstance(node.primitive, Identity))
        return not node.primitive.is_variable and ((is_free(node) and not is_handle) or is_inside(node))

    for node in postorder(outputs, lambda node: operands(node) if is_copied(node) else ()):
        if node in copies:
            continue
        if not is_copied(node):
            copies[node] = parameter(node.shape, node.dtype)
            captured.append(node)
        elif isinstance(node.primitive, Identity):
            copies[node] = copies[node.inputs[0]]
        else:
            copies[node] = node.with_inputs(copies[x] for x in node.inputs)
    body = Body(tuple(copies[x] for x in (*parameters, *captured)), tuple(copies[x] for x in outputs))
    return body, captured, copies


class Region:
    """The nodes that a function made when it was called on fresh parameters.

    With `hoist`, only those that depend on a parameter belong to it. It passes gradients on to `captured`.
    """

    def __init__(
        self, function: Callable[..., Sequence[Tensor]], types: Sequence[tuple[Shape, np.dtype]], hoist: bool = False
    ) -> None:
        self.since, self.operator_start = parameter((), np.dtype(bool)).serial, body_start.get()
        self.parameters = [parameter(shape, dtype) for shape, dtype in types]
        self.outputs = list(function(*self.parameters))
        self.members = set(self.parameters)
        self.nodes = []
        for node in toposort(self.outputs, self.since):
            if not node.primitive.is_variable and not (hoist and self.members.isdisjoint(node.inputs)):
                self.members.add(node)
                self.nodes.append(node)
        reached = postorder(self.outputs, lambda node: _gradient_receivers(node) if node in self.members else ())
        self.captured = [x for x in reached if x not in self.members and x.dtype.kind == "f"]

    def close(self) -> tuple[Body, list[Tensor]]:
        """The region as a body, and the tensors that its last parameters stand for."""
        return enclose(self.outputs, self.parameters, self.members.__contains__, self.operator_start)[:2]

    def pull_back(self, seeds: Sequence[Gradient]) -> list[Gradient]:
        """The gradients of the parameters and then of the captured tensors, for one run of the region."""
        since = parameter((), np.dtype(bool)).serial
        # One captured tensor may depend on another. Stand-ins keep that path from being counted here and outside too.
        copies = {x: parameter(x.shape, x.dtype) for x in self.captured}
        leaves = [*self.parameters, *copies.values()]
        found = gradients(substitute(self.nodes, copies, self.outputs), seeds, leaves)
        originals = {copy: x for x, copy in copies.items()}
        substitute(toposort(_tensors_of(found), since), originals, [])
        return [_replaced(gradient, originals) for gradient in found]

    def replay(self, tensors: Sequence[Tensor], given: Mapping[Tensor, Tensor]) -> list[Tensor]:
        """`tensors`, with all that they need of the region made anew from `given`, so that another region owns it.

        Custom gradients are left out, since their rules refer to the old tensors. A stopped gradient stays stopped.
        """

        def is_made_anew(node: Tensor) -> bool:
            return node not in given and node.serial >= self.since and not node.primitive.is_variable

        anew = dict(given)
        for node in filter(is_made_anew, postorder(tensors, lambda node: operands(node) if is_made_anew(node) else ())):
            inputs = [anew.get(x, x) for x in operands(node)]
            anew[node] = node.with_inputs(inputs) if len(inputs) == len(node.inputs) else inputs[0]
        return [anew.get(x, x) for x in tensors]


def _tensors_of(found: Sequence[Gradient]) -> list[Tensor]:
    return [x for each in found if each is not None for x in (each if isinstance(each, Rows) else [each])]


def _replaced(gradient: Gradient, by: Mapping[Tensor, Tensor]) -> Gradient:
    if isinstance(gradient, Rows):
        return Rows(*(by.get(x, x) for x in gradient))
    return None if gradient is None else by.get(gradient, gradient)


@dataclass(frozen=True)
class JointGradient(Primitive):
    """Collects the gradients of several values for one rule. Nothing reads its own value.

    Inputs: those values, which keep it inside any loop that changes them, and then the receivers of gradients.
    """

    backward: Callable[[list[Tensor | None]], Sequence[Gradient]]
    count: int

    def evaluate(self, node: Tensor, /, *arrays: Any) -> Mapping[int, int]:
        return defaultdict(int)

    def gradient(self, node: Tensor, dy: Mapping[int, Tensor], /) -> Sequence[Gradient]:
        return [*[None] * self.count, *self.backward([dy.get(position) for position in range(self.count)])]


def through_rewritten(
    node: Tensor, dy: Mapping[int, Tensor], rewrite: Callable[..., Sequence[Tensor] | Mapping[int, Tensor]]
) -> Sequence[Gradient]:
    """The gradient of a bare branch or loop, which only a gradient of a gradient meets.

    `rewrite(*inputs)` gives its results anew by `cond`, `while_loop` or `scan`, which know their gradients.
    """
    inputs = [identity(x) for x in node.inputs]
    values = rewrite(*inputs)
    return gradients([values[position] for position in dy], list(dy.values()), inputs)


def differentiable(
    values: Sequence[Tensor], inputs: Sequence[Tensor], backward: Callable[[list[Tensor | None]], Sequence[Gradient]]
) -> list[Tensor]:
    """`custom_gradient` for several values: `backward` gets all their gradients at once, None where there is none."""
    handles = results(JointGradient(backward, len(values)), [*values, *inputs], values)
    return [
        straight_through(x, handle) if x.dtype.kind == "f" else x for x, handle in zip(values, handles, strict=True)
    ]
