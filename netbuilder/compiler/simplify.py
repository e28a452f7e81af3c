"""One sweep that merges equal subgraphs, folds constants and chooses layouts.

Every computed tensor is stored in row-major order, so choosing a layout means moving transposes. They sink through
element-wise work until they cancel: NCHW operators in a row become one channels-last pipeline.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from netbuilder.compiler.folding import folded, is_foldable
from netbuilder.compiler.strided import Bound, Strided, dense_strides
from netbuilder.graph import broadcast_shapes
from netbuilder.graph.autodiff import Identity
from netbuilder.graph.elementwise import Map
from netbuilder.graph.guards import Check
from netbuilder.graph.reductions import MatMul, Reduce
from netbuilder.graph.sizes import is_free
from netbuilder.graph.sources import Constant
from netbuilder.graph.tensor import Primitive, Shape, Tensor, toposort
from netbuilder.graph.views import (
    Broadcast,
    Concatenate,
    Embed,
    Reshape,
    Slice,
    Transpose,
    View,
    inverse,
    scalar_value,
)

Rule = Callable[["Simplifier", Tensor, list[Tensor]], Tensor]
Shortcut = Callable[..., Tensor | None]
_RULES: dict[type[Primitive], Rule] = {}
_SHORTCUTS: dict[type[Primitive], list[Shortcut]] = {}
_WIDEST_VECTOR = 16
_NEUTRAL = {"multiply": 1, "add": 0}
_REGIONS = {Slice, Embed}
COPY = Map("cast")
_BROADCAST, _RESHAPE = Broadcast(), Reshape()


def rewrites(*kinds: type[Primitive]) -> Callable[[Rule], Rule]:
    """Register how to rebuild a node from its simplified inputs."""

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def shortens(kind: type[Primitive]) -> Callable[[Shortcut], Shortcut]:
    """Register `shortcut(primitive, *simplified_inputs)`, which may return a cheaper expression for such a node."""

    def register(shortcut: Shortcut) -> Shortcut:
        _SHORTCUTS.setdefault(kind, []).append(shortcut)
        return shortcut

    return register


@functools.lru_cache(1024)
def _long_axes(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


@functools.lru_cache(1024)
def _combined(before: Shape | None, axes: Shape) -> Transpose | None:
    """One transpose for two in a row, or None if they cancel."""
    axes = axes if before is None else tuple(before[axis] for axis in axes)
    return None if axes == tuple(range(len(axes))) else Transpose(axes)


class Simplifier:
    """Builds the new graph. Its methods take and return tensors of that graph, in their simplest form."""

    def __init__(self) -> None:
        self.checks: dict[Tensor, None] = {}
        self.regions: list[Tensor] = []  # Every `Slice` and `Embed`.
        self._made: dict[tuple[Any, ...], Tensor] = {}
        self._places: dict[Tensor, Strided] = {}
        self._follows_product: set[Tensor] = set()
        self._sorted: tuple[list[Tensor], list[Tensor]] = [], []
        self.origin: Any = None

    def run(self, outputs: Sequence[Tensor], bindings: Mapping[Tensor, Strided]) -> list[Tensor]:
        """`outputs`, rebuilt on leaves that lie at `bindings`."""
        new: dict[Tensor, Tensor] = {}
        twin = new.__getitem__
        for node in toposort(outputs):
            self.origin = node.origin
            if node in bindings:
                new[node] = self._bind(bindings[node])
            elif isinstance(node.primitive, Identity):
                new[node] = new[node.inputs[0]]
            elif node.size == 0 and not isinstance(node.primitive, Check):
                new[node] = self._empty(node.shape, node.dtype)
            else:
                new[node] = self._rebuild(node, list(map(twin, node.inputs)))
        return [new[x] for x in outputs]

    def nodes(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """All that `outputs` and the checks need, in order. Most passes change nothing, and the next asks again."""
        if (goals := [*outputs, *self.checks]) != self._sorted[0]:
            self._sorted = goals, toposort(goals)
        return self._sorted[1]

    def _rebuild(self, node: Tensor, inputs: list[Tensor]) -> Tensor:
        kind = type(node.primitive)
        for shortcut in _SHORTCUTS.get(kind, ()):
            if (cheaper := shortcut(node.primitive, *inputs)) is not None:
                return self.adopt(cheaper, inputs)
        return _RULES.get(kind, Simplifier.keep)(self, node, inputs)

    def adopt(self, expression: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """Simplify an `expression` that was written with the graph's functions, on `inputs` of the new graph."""
        new: dict[Tensor, Tensor] = {}
        for x in toposort([expression], since=1 + max(x.serial for x in inputs)):
            new[x] = self._rebuild(x, [new.get(source, source) for source in x.inputs])
        return new[expression]

    def again(self, node: Tensor, inputs: list[Tensor]) -> Tensor:
        """A node of the new graph on other inputs, which may lie otherwise."""
        kind = type(node.primitive)
        if kind is Map and len(inputs) == 1 and node.primitive == COPY and node.dtype == inputs[0].dtype:
            return inputs[0]  # The reshape that it served makes another, if that still needs one.
        if node.inputs == tuple(inputs):
            return node
        if issubclass(kind, (View, Map, Reduce, Concatenate, Embed)):
            return _RULES[kind](self, node, inputs)
        return self.product(node, inputs) if node in self._follows_product else self.keep(node, inputs)

    def _bind(self, place: Strided) -> Tensor:
        stored = place.transpose(place.order)
        leaf = self.make(Bound(stored), (), stored.shape, stored.dtype)
        self._places[leaf] = stored
        return self.transpose(leaf, inverse(place.order))

    def keep(self, node: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        return self.make(node.primitive, inputs, node.shape, node.dtype)

    def make(self, primitive: Primitive, inputs: Sequence[Tensor], shape: Shape, dtype: np.dtype) -> Tensor:
        """The one node for this computation."""
        key = (primitive, tuple(inputs), shape, dtype)
        node = self._made.get(key)
        if node is None:
            node = Tensor(primitive, inputs, shape, dtype)
            node.origin = self.origin
            if node.base is not None:
                place = self.place(inputs[0]).through(node)
                if place is None:
                    return self.make(primitive, [self._in_row_major_order(inputs[0])], shape, dtype)
                self._places[node] = place
            elif node.is_static and is_foldable(node):
                node = self.keep(folded(node), ())
            if type(node.primitive) in _REGIONS:
                self.regions.append(node)
            self._made[key] = node
        return node

    def _in_row_major_order(self, x: Tensor) -> Tensor:
        """A copy of `x`. A concatenation is one anyway, so it is made in that order in the first place."""
        if isinstance(x.primitive, Transpose) and isinstance(joined := x.inputs[0].primitive, Concatenate):
            parts = [self.transpose(part, x.primitive.axes) for part in x.inputs[0].inputs]
            return self.make(Concatenate(x.primitive.axes.index(joined.axis)), parts, x.shape, x.dtype)
        return self.make(COPY, [x], x.shape, x.dtype)

    def place(self, x: Tensor) -> Strided:
        """The strides that `x` will have."""
        return self._places.get(x) or Strided.dense(None, x.shape, x.dtype)

    def constant(self, array: np.ndarray) -> Tensor:
        return self.make(Constant(array.tobytes()), (), array.shape, array.dtype)

    def _empty(self, shape: Shape, dtype: np.dtype) -> Tensor:
        return self.full(shape, 0, dtype) if is_free(*shape) else self.constant(np.empty(shape, dtype))

    def full(self, shape: Shape, value: float, dtype: np.dtype) -> Tensor:
        return self.broadcast(self.constant(np.array(value, dtype)), shape)

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        while (kind := type(x.primitive)) is Reshape or (kind is Transpose and _moves_only_ones(x)):
            x = x.inputs[0]
        if kind is Broadcast and not x.inputs[0].ndim:
            return self.broadcast(x.inputs[0], shape)
        return x if x.shape == shape else self.make(_RESHAPE, [x], shape, x.dtype)

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        before = x.primitive.axes if type(x.primitive) is Transpose else None
        x, combined = x if before is None else x.inputs[0], _combined(before, tuple(axes))
        if combined is None:
            return x
        axes, shape = combined.axes, tuple(map(x.shape.__getitem__, combined.axes))
        if isinstance(x.primitive, Broadcast):
            (source,) = x.inputs
            return self.broadcast(self.transpose(source, axes) if source.ndim else source, shape)
        return self.make(combined, [x], shape, x.dtype)

    def broadcast(self, x: Tensor, shape: Shape) -> Tensor:
        if isinstance(x.primitive, Broadcast):
            x = x.inputs[0]
        if x.size == math.prod(shape):
            return x if x.shape == shape else self.reshape(x, shape)
        return self.make(_BROADCAST, [self.reshape(x, ()) if x.ndim and x.size == 1 else x], shape, x.dtype)

    def map(self, primitive: Map, inputs: Sequence[Tensor], dtype: np.dtype) -> Tensor:
        first, last, shape = inputs[0], inputs[-1], inputs[0].shape
        if (first.is_static or last.is_static) and primitive.function in _NEUTRAL:
            for x, other in ((first, last), (last, first)):
                if other.is_static and scalar_value(other) == _NEUTRAL[primitive.function]:
                    return x
        kinds = [type(x.primitive) for x in inputs]
        if kinds.count(Broadcast) == len(kinds):
            small = broadcast_shapes(*(x.inputs[0].shape for x in inputs))
            if small != shape:
                return self.broadcast(self.map(primitive, [self.broadcast(x, small) for x in inputs], dtype), shape)
        if not self._follows_product.isdisjoint(inputs) or (len(shape) < 2 and 1 not in shape):
            return self._map_here(primitive, inputs, dtype)
        if len(_long_axes(shape)) <= 1:  # [c], [1, c] and [1, c, 1, 1] fuse once they have one shape.
            return self._map_as(_long_axes(shape), primitive, inputs, dtype)
        if Transpose in kinds and (axes := commonest_transpose(inputs)):
            back = inverse(axes)
            stored = [self.transpose(x, back) for x in inputs]
            return self.transpose(self._map_here(primitive, stored, dtype), axes)
        for x in inputs if Reshape in kinds else ():  # Meet a product in its own shape, to run in its epilogue.
            is_product = isinstance(x.primitive, Reshape) and x.inputs[0] in self._follows_product
            if is_product and all(self.place(other).reshape(x.inputs[0].shape) for other in inputs):
                return self._map_as(x.inputs[0].shape, primitive, inputs, dtype)
        return self._map_here(primitive, inputs, dtype)

    def _map_here(self, primitive: Map, inputs: Sequence[Tensor], dtype: np.dtype) -> Tensor:
        node = self.make(primitive, inputs, inputs[0].shape, dtype)
        if node.inputs and not self._follows_product.isdisjoint(inputs):
            self._follows_product.add(node)
        return node

    def _map_as(self, shape: Shape, primitive: Map, inputs: Sequence[Tensor], dtype: np.dtype) -> Tensor:
        reshaped = [self.reshape(x, shape) for x in inputs]
        return self.reshape(self._map_here(primitive, reshaped, dtype), inputs[0].shape)

    def reduce(self, primitive: Reduce, x: Tensor, shape: Shape) -> Tensor:
        """Like element-wise work, a reduction meets a product in its own shape if it can."""
        is_product = isinstance(x.primitive, Reshape) and x.inputs[0] in self._follows_product
        if is_product and (axes := _same_axes(x.shape, primitive.axes, x.inputs[0].shape)):
            kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.inputs[0].shape))
            return self.reshape(self.make(Reduce(primitive.kind, axes), x.inputs, kept, x.dtype), shape)
        return self.make(primitive, [x], shape, x.dtype)

    def product(self, node: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        if any(x.size == 0 for x in inputs):
            return self.full(node.shape, 0, node.dtype)
        result = self.keep(node, inputs)
        if result.shape[-1] > 1:  # A single column vectorises better down the rows, in a kernel of its own.
            self._follows_product.add(result)
        return result


def _same_axes(shape: Shape, axes: Shape, other: Shape) -> Shape | None:
    """The axes of `other`, a reshape of `shape`, that run over the same elements as `axes`."""
    marks = tuple(int(axis in axes) * stride for axis, stride in enumerate(dense_strides(shape)))
    moved = Strided(None, shape, marks, np.dtype(bool)).reshape(other)
    return moved and tuple(axis for axis, size in enumerate(other) if size > 1 and moved.strides[axis])


def _moves_only_ones(x: Tensor) -> bool:
    assert isinstance(x.primitive, Transpose)
    moved = [axis for axis, size in zip(x.primitive.axes, x.shape, strict=True) if size != 1]
    return moved == sorted(moved)


def commonest_transpose(tensors: Sequence[Tensor]) -> Shape | None:
    votes = [x.primitive.axes for x in tensors if isinstance(x.primitive, Transpose)]
    return max(votes, key=votes.count) if votes else None


rewrites(Reshape)(lambda s, node, inputs: s.reshape(inputs[0], node.shape))
rewrites(Broadcast)(lambda s, node, inputs: s.broadcast(inputs[0], node.shape))


def has_few_columns(product: Tensor) -> bool:
    """Whether a matrix product has too few columns to fill a vector, as a classifier's last layer has."""
    return product.shape[-1] < _WIDEST_VECTOR


def is_narrow(product: Tensor) -> bool:
    """Whether it also has rows enough to be better off transposed."""
    rows, columns = product.shape[-2:]
    return rows is not columns and rows != 1 and has_few_columns(product) and rows >= 2 * columns


@rewrites(MatMul)
def _matmul(s: Simplifier, node: Tensor, inputs: list[Tensor]) -> Tensor:
    """A narrow product is computed transposed. Its vectors then run down the batch, and so do those of the loss."""
    if not is_narrow(node):
        return s.product(node, inputs)
    swap = (*range(node.ndim - 2), node.ndim - 1, node.ndim - 2)
    flipped = node.inputs[1].T @ node.inputs[0].T
    return s.transpose(s.product(flipped, [s.transpose(x, swap) for x in inputs[::-1]]), swap)


@rewrites(Transpose)
def _transpose(s: Simplifier, node: Tensor, inputs: list[Tensor]) -> Tensor:
    assert isinstance(node.primitive, Transpose)
    return s.transpose(inputs[0], node.primitive.axes)


@rewrites(Map)
def _map(s: Simplifier, node: Tensor, inputs: list[Tensor]) -> Tensor:
    assert isinstance(node.primitive, Map)
    return s.map(node.primitive, inputs, node.dtype)


@rewrites(Reduce)
def _reduce(s: Simplifier, node: Tensor, inputs: list[Tensor]) -> Tensor:
    assert isinstance(node.primitive, Reduce)
    (x,), kind = inputs, node.primitive.kind
    if x.size == 0:
        return s.full(node.shape, kind == "prod", node.dtype)
    if len(_long_axes(x.shape)) == 1:
        return s.reshape(s.make(Reduce(kind, (0,)), [s.reshape(x, (x.size,))], (1,), x.dtype), node.shape)
    if not isinstance(x.primitive, Transpose):
        return s.reduce(node.primitive, x, node.shape)
    order = x.primitive.axes
    stored = Reduce(kind, tuple(sorted(order[axis] for axis in node.primitive.axes)))
    return s.transpose(s.make(stored, x.inputs, _stored(node.shape, order), node.dtype), order)


def _stored(values: Sequence[int], order: Sequence[int]) -> Shape:
    return tuple(values[axis] for axis in inverse(order))


@rewrites(Slice, Embed)
def _region(s: Simplifier, node: Tensor, inputs: list[Tensor]) -> Tensor:
    assert isinstance(node.primitive, Slice | Embed)
    x, *fill = inputs
    if x.size == 0:
        return s.broadcast(fill[0], node.shape)
    if not isinstance(x.primitive, Transpose):
        return s.keep(node, inputs)
    order = x.primitive.axes
    stored = type(node.primitive)(_stored(node.primitive.starts, order), _stored(node.primitive.steps, order))
    return s.transpose(s.make(stored, [*x.inputs, *fill], _stored(node.shape, order), node.dtype), order)


@rewrites(Concatenate)
def _concatenate(s: Simplifier, node: Tensor, inputs: list[Tensor]) -> Tensor:
    assert isinstance(node.primitive, Concatenate)
    order = commonest_transpose(inputs) or tuple(range(node.ndim))
    parts = [s.transpose(x, inverse(order)) for x in inputs if x.size]
    stored = Concatenate(order[node.primitive.axis])
    return s.transpose(s.make(stored, parts, _stored(node.shape, order), node.dtype), order)


@rewrites(Check)
def _check(s: Simplifier, node: Tensor, inputs: list[Tensor]) -> Tensor:
    """A check leaves the data path, where it would block fusion: kernels are safe on any value, and state waits."""
    value, ok, shown = inputs
    if ok.size and not (isinstance(ok.primitive, Constant) and ok.primitive.evaluate(ok).all()):
        s.checks[s.make(node.primitive, [ok, shown], (), ok.dtype)] = None
    return value
