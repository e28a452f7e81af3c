"""Reverse-mode differentiation: gradients are more graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder.errors import ShapeError
from netbuilder.graph.blocks import Result
from netbuilder.graph.elementwise import add
from netbuilder.graph.guards import Check
from netbuilder.graph.indexing import Rows, scatter
from netbuilder.graph.sources import ones_like, zeros_like
from netbuilder.graph.tensor import NoGradientError, Primitive, Shape, Tensor, origin, toposort
from netbuilder.graph.views import Embed, concatenate, scalar_value, slice_axis

Gradient = Tensor | Rows | None

body_start: ContextVar[int] = ContextVar("first serial of the operator's body", default=0)


@dataclass(frozen=True)
class Identity(Primitive):
    """Its first input, unchanged. The compiler erases it and its subclasses."""

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        return arrays[0]

    def gradient(self, node: Tensor, dy: Any, /) -> Sequence[Gradient]:
        return [dy]


@dataclass(frozen=True)
class CustomGradient(Identity):
    """Inputs: the value, then the tensors that `backward` gives gradients for."""

    backward: Callable[[Tensor], Sequence[Gradient]]

    def gradient(self, node: Tensor, dy: Tensor, /) -> Sequence[Gradient]:
        return [None, *self.backward(dy)]


@dataclass(frozen=True)
class AlongLines(Identity):
    """Says that each line of the value, along its last axis, is made from the same line of the other inputs alone."""

    def gradient(self, node: Tensor, dy: Any, /) -> Sequence[Gradient]:
        return [dy, *(None for _ in node.inputs[1:])]


def identity(x: Tensor) -> Tensor:
    """A new node with the value of `x`: differentiate by it to get the gradient of one use of `x`."""
    return Tensor(Identity(), [x], x.shape, x.dtype)


def custom_gradient(
    value: Tensor, inputs: Sequence[Tensor], backward: Callable[[Tensor], Sequence[Gradient]]
) -> Tensor:
    """`value`, whose gradient goes only to `inputs`, as `backward(dy)` says."""
    return Tensor(CustomGradient(backward), [value, *inputs], value.shape, value.dtype)


def stop_gradient(x: Tensor) -> Tensor:
    """`x`, as a constant for the backward pass. PyTorch calls this `detach`."""
    return custom_gradient(x, [], lambda dy: [])


def straight_through(value: Tensor, x: Tensor) -> Tensor:
    """`value` in the forward pass, and `x` in the backward pass."""
    return custom_gradient(value, [x], lambda dy: [dy])


def dense(gradient: Gradient, like: Tensor) -> Tensor:
    """Any gradient of `like`, as a tensor."""
    if gradient is None:
        return zeros_like(like)
    return gradient.dense(like.shape) if isinstance(gradient, Rows) else gradient


def _joined(terms: Sequence[Tensor]) -> Sequence[Tensor]:
    """The same sum, in which the gradients of the pieces of a `split` are one concatenation."""
    pieces = {x: x.primitive for x in terms if isinstance(x.primitive, Embed) and scalar_value(x.inputs[1]) == 0}
    if len(pieces) < 2 or len(set(terms)) < len(terms) or any(set(each.steps) != {1} for each in pieces.values()):
        return terms
    cut = {axis for x in pieces for axis in range(x.ndim) if x.inputs[0].shape[axis] != x.shape[axis]}
    if len(cut) != 1:
        return terms
    (axis,), end, parts = cut, 0, []
    for x in sorted(pieces, key=lambda x: pieces[x].starts[axis]):
        if pieces[x].starts[axis] < end:
            return terms
        parts += [zeros_like(slice_axis(x, axis, end, pieces[x].starts[axis])), x.inputs[0]]
        end = pieces[x].starts[axis] + x.inputs[0].shape[axis]
    parts.append(zeros_like(slice_axis(x, axis, end, None)))
    return [concatenate([part for part in parts if part.shape[axis]], axis), *(x for x in terms if x not in pieces)]


def accumulate(parts: Sequence[Tensor | Rows]) -> Gradient:
    """The sum of gradients of one tensor; it is sparse if all of them are."""
    tensors = [part for part in parts if isinstance(part, Tensor)]
    sparse = [part for part in parts if isinstance(part, Rows)]
    if tensors:
        return functools.reduce(
            lambda total, rows: scatter(total, *rows), sparse, functools.reduce(add, _joined(tensors))
        )
    return Rows(*(concatenate(column) for column in zip(*sparse, strict=True))) if sparse else None


def _require_shape(gradient: Tensor | Rows, shape: Shape, dtype: np.dtype) -> None:
    if isinstance(gradient, Rows):
        shape, gradient = gradient.indices.shape + shape[1:], gradient.values
    if (gradient.shape, gradient.dtype) != (shape, dtype):
        raise ShapeError(f"a gradient is {gradient.dtype} {gradient.shape}, but its tensor is {dtype} {shape}")


@contextlib.contextmanager
def operator_body() -> Iterator[None]:
    """Inside, `gradients` refuses to look behind older tensors: an operator cannot rely on how its inputs were made."""
    token = body_start.set(Tensor(Identity(), (), (), np.dtype(bool)).serial)
    try:
        yield
    finally:
        body_start.reset(token)


def gradients(outputs: Sequence[Tensor], seeds: Sequence[Gradient] | None, wrt: Sequence[Tensor]) -> list[Gradient]:
    """The gradient of sum(seed * output) by each of `wrt`; None where there is no path.

    Without `seeds`, each output is seeded with ones. An output whose seed is None is left out.
    """
    nodes = toposort(outputs, since=min((x.serial for x in wrt), default=0))
    live = {x for x in wrt if x.dtype.kind == "f"}
    for node in nodes:
        if node.dtype.kind in "fO" and not live.isdisjoint(node.inputs):
            live.add(node)

    if (start := body_start.get()) and any(x.serial < start and not live.isdisjoint(x.inputs) for x in nodes):
        raise NoGradientError(
            "its body asks for a gradient through operators outside it, which no parameter could learn from. Use "
            "brew.gradient(model, y, x); or, if the body computes y itself, differentiate by graph.identity(x)"
        )

    parts: dict[Tensor, list[Any]] = {}

    def send(x: Tensor, gradient: Gradient) -> None:
        if gradient is not None and x in live:
            _require_shape(gradient, x.shape, x.dtype)
            parts.setdefault(x, []).append(gradient)

    for output, seed in zip(outputs, [ones_like(y) for y in outputs] if seeds is None else seeds, strict=True):
        send(output, seed)
    totals: dict[Tensor, Any] = {}
    for node in reversed(nodes):
        if node not in parts:
            continue
        with origin(node.origin):
            dy = totals[node] = dict(parts.pop(node)) if node.dtype == object else accumulate(parts.pop(node))
            if live.isdisjoint(node.inputs):
                continue
            if isinstance(dy, Rows) and type(node.primitive) not in (Identity, Check):
                dy = dy.dense(node.shape)
            if isinstance(node.primitive, Result):
                parts.setdefault(node.inputs[0], []).append((node.primitive.position, dy))
                continue
            for x, dx in zip(node.inputs, node.primitive.gradient(node, dy), strict=True):
                send(x, dx)
    return [totals.get(x) for x in wrt]
