"""Rewrites a graph so that the scores of attention are never stored: each kernel that needs them computes them."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from netbuilder.compiler.long_rows import sums_from_results
from netbuilder.compiler.masking import LOW, Blank, blanks
from netbuilder.compiler.revision import Revision, revise
from netbuilder.compiler.scores import Cluster, Sink, find_clusters, find_scores
from netbuilder.compiler.simplify import COPY, Simplifier
from netbuilder.compiler.strided import Strided
from netbuilder.graph.blocks import Result
from netbuilder.graph.elementwise import BOOL, Map
from netbuilder.graph.reductions import MatMul, Reduce
from netbuilder.graph.sources import Iota
from netbuilder.graph.tensor import Primitive, Shape, Tensor
from netbuilder.graph.views import Reshape, Slice, Transpose, View, inverse
from netbuilder.kernels.chain import Step
from netbuilder.kernels.functions import LIBM
from netbuilder.kernels.values import I32

_MOST_MASK_STEPS = 24

Path = tuple[Tensor, ...]  # Views to apply in turn. What they give is then reshaped and broadcast to the scores' shape.


class Yield(NamedTuple):
    """One result: a value of the chain as it is, or its product with a matrix."""

    value: int
    kind: Literal["stored", "by_query", "by_key"]
    order: Shape = ()  # In which a product's axes are stored.


@dataclass(frozen=True)
class Attention(Primitive):
    """A chain of `kernels.rowwise` between products.

    Inputs: the two sides of each of the `sources`, whose products are the chain's first operands; its other
    `operands`; the right side of each product in `yields`; and if it `skips`, each query's first and last key.
    """

    sources: int
    operands: int
    steps: tuple[Step, ...]
    yields: tuple[Yield, ...]
    skips: bool


def fuse_attention(s: Simplifier, outputs: Sequence[Tensor]) -> list[Tensor]:
    """The same outputs of a simplified graph, with `Attention` nodes wherever they fit."""
    nodes = s.nodes(outputs)
    if not (found := find_scores(nodes)):
        return list(outputs)
    if sums := {x: revision for scores in found for x, revision in sums_from_results(s, scores).items()}:
        outputs = revise(s, outputs, sums)
        found = find_scores(nodes := s.nodes(outputs))
    transposes = {_unshaped(x.inputs[0]): x for x in nodes if isinstance(x.primitive, Transpose)}
    revisions: dict[Tensor, Revision] = {}
    for cluster in find_clusters(nodes, outputs, found):
        kernel = _Kernel(s, cluster, transposes)
        revisions |= {x: Revision(kernel.needs, functools.partial(kernel.result, x)) for x in cluster.results}
    return revise(s, outputs, revisions)


def _unshaped(x: Tensor) -> Tensor:
    return x.inputs[0] if isinstance(x.primitive, Reshape) else x


class _Chain:
    """The steps that give the `goals` of a cluster, from its products and from leaves outside it."""

    def __init__(self, cluster: Cluster, goals: Sequence[Tensor]) -> None:
        self.shape, self._inside = cluster.scores.shape, cluster.scores.wide | cluster.narrow
        self._known: dict[tuple[Tensor, Shape | Path], int] = {}
        self._values: list[tuple[Tensor, Path | None, list[int] | None]] = []
        self._mask_steps = 0
        found = [self._visit(x, ()) for x in goals]
        ranks = [2 if inputs is not None else int(path is not None) for _, path, inputs in self._values]
        order = sorted(range(len(ranks)), key=ranks.__getitem__)
        numbers, values = inverse(order), [self._values[i] for i in order]
        self.nodes, self.sources = [x for x, _, _ in values], ranks.count(0)
        self.leaves = [(x, path) for x, path, _ in values if path is not None]
        self.goals = [numbers[value] for value in found]
        self.steps = tuple(
            Step(_function(x), x.dtype, tuple(numbers[i] for i in inputs)) for x, _, inputs in values if inputs
        )

    def _strides(self, x: Tensor, path: Path) -> Shape | None:
        """The offset, and the strides along the axes of the scores."""
        place: Strided | None = Strided.dense(None, x.shape, x.dtype)
        for view in path:
            place = place and place.through(view)
        place = place and place.reshape(_wide_or_narrow(place.size, self.shape))
        return place and place.signature

    def _visit(self, x: Tensor, path: Path) -> int:
        while isinstance(x.primitive, View):
            is_repeated = isinstance(x.primitive, Reshape) and (not path or isinstance(path[0].primitive, Reshape))
            x, path = x.inputs[0], path if is_repeated else (x, *path)
        strides = self._strides(x, path)
        if (key := (x, strides or path)) in self._known:
            return self._known[key]
        if x in self._inside and strides == self._strides(x, ()):
            inputs = None if isinstance(x.primitive, MatMul) else [self._visit(source, ()) for source in x.inputs]
            self._values.append((x, None, inputs))
        elif x not in self._inside and self._is_mask(x, strides):
            self._mask_steps += 1
            if x.primitive == COPY and x.inputs[0].dtype == x.dtype:
                return self._visit(x.inputs[0], path)
            inputs = [self._visit(source, path) for source in x.inputs]
            self._values.append((x, None, inputs))
        else:
            self._values.append((x, path, None))
        self._known[key] = len(self._values) - 1
        return self._known[key]

    def _is_mask(self, x: Tensor, strides: Shape | None) -> bool:
        """Whether `x` is cheap to compute, but would take memory for each query and key."""
        is_cheap = isinstance(x.primitive, Map) and x.primitive.function not in LIBM
        return is_cheap and strides is not None and 0 not in strides[-2:] and self._mask_steps < _MOST_MASK_STEPS


def _function(x: Tensor) -> str:
    assert isinstance(x.primitive, Map | Reduce)
    return x.primitive.function if isinstance(x.primitive, Map) else x.primitive.kind


def _wide_or_narrow(size: int, shape: Shape) -> Shape:
    return shape if size == math.prod(shape) else (*shape[:-1], 1)


class _Kernel:
    """The `Attention` node of a cluster."""

    def __init__(self, s: Simplifier, cluster: Cluster, transposes: Mapping[Tensor, Tensor]) -> None:
        self.s, self.results, self.shape = s, cluster.results, cluster.scores.shape
        self.sinks = {x: cluster.scores.sinks[x] for x in self.results if x in cluster.scores.sinks}
        self.chain = _Chain(cluster, [self.sinks[x].scores if x in self.sinks else x for x in self.results])
        self.sides = [side for x in self.chain.nodes[: self.chain.sources] for side in x.inputs]
        self.needs = [*self.sides, *(x for x, _ in self.chain.leaves), *(sink.other for sink in self.sinks.values())]
        self.yields = tuple(
            Yield(value, "by_key" if self.sinks[x].by_key else "by_query", self._order(x, transposes.get(x)))
            if x in self.sinks
            else Yield(value, "stored")
            for x, value in zip(self.results, self.chain.goals, strict=True)
        )
        self._node: Tensor | None = None

    def _product_shape(self, product: Tensor) -> Shape:
        matrix = product.shape[-2:]
        return (*self.shape[:-2], *(matrix[::-1] if self.sinks[product].is_flipped else matrix))

    def _order(self, product: Tensor, reader: Tensor | None) -> Shape:
        """That in which `reader` transposes a product, or else that of the queries or keys; so no head is copied."""
        shape, sink, last = self._product_shape(product), self.sinks[product], len(self.shape) - 1
        place = None
        if reader is not None and isinstance(reader.primitive, Transpose):
            place = Strided.dense(None, reader.shape, reader.dtype).transpose(inverse(reader.primitive.axes))
            place = place.reshape((*shape[:-2], *product.shape[-2:]))
            place = place and (place.transpose(_swapped(last + 1)) if sink.is_flipped else place)
        if place is None or place.strides[:-1] == Strided.dense(None, shape, product.dtype).strides[:-1]:
            side = self.sides[sink.by_key]
            place = self.s.place(side).reshape((*shape[:-2], *side.shape[-2:]))
            place = place and (place.transpose(_swapped(last + 1)) if sink.by_key else place)
        return (*(axis for axis in (place.order if place else range(last)) if axis != last), last)

    def result(self, x: Tensor, needs: list[Tensor]) -> Tensor:
        s, position = self.s, self.results.index(x)
        if self._node is None:
            self._node = self._make(needs)
        if x not in self.sinks:
            return s.reshape(
                s.make(Result(position), [self._node], _wide_or_narrow(x.size, self.shape), x.dtype), x.shape
            )
        shape, order = self._product_shape(x), self.yields[position].order
        stored = s.make(Result(position), [self._node], tuple(shape[axis] for axis in order), x.dtype)
        product = s.transpose(stored, inverse(order))
        return s.reshape(s.transpose(product, _swapped(len(shape))) if self.sinks[x].is_flipped else product, x.shape)

    def _make(self, needs: list[Tensor]) -> Tensor:
        s, chain, rest = self.s, self.chain, iter(needs)
        sides = [self._stacked(next(rest)) for _ in self.sides]
        operands = [self._viewed(next(rest), path) for _, path in chain.leaves]
        others = [self._right_side(next(rest), sink) for sink in self.sinks.values()]
        goals = [(x, each.value) for x, each in zip(self.results, self.yields, strict=True)]
        signs = blanks(chain.nodes, chain.sources, chain.steps, [value for x, value in goals if x in self.sinks])
        stores_scores = any(x not in self.sinks and not isinstance(x.primitive, Reduce) for x, _ in goals)
        bounds = self._bounds(signs, operands) if signs and not stores_scores else []
        primitive = Attention(chain.sources, len(operands), chain.steps, self.yields, bool(bounds))
        return s.make(primitive, [*sides, *operands, *others, *bounds], (), np.dtype(object))

    def _stacked(self, x: Tensor) -> Tensor:
        return self.s.reshape(x, (*self.shape[:-2], *x.shape[-2:]))

    def _right_side(self, x: Tensor, sink: Sink) -> Tensor:
        return self._stacked(self.s.transpose(x, _swapped(x.ndim)) if sink.is_flipped else x)

    def _viewed(self, x: Tensor, path: Path) -> Tensor:
        for view in path:
            x = self.s.again(view, [x])
        return self.s.broadcast(self.s.reshape(x, _wide_or_narrow(x.size, self.shape)), self.shape)

    def _bounds(self, signs: Sequence[Blank], operands: Sequence[Tensor]) -> list[Tensor]:
        """The first and last key of each query that show none of the `signs`; -1 is the last if all do.

        They are found once for all heads that share the mask. The maps are left unsimplified, to fuse into one pass.
        """
        s, sources, steps = (
            self.s,
            self.chain.sources,
            dict(enumerate(self.chain.steps, self.chain.sources + len(operands))),
        )
        needed = {sign.value for sign in signs}
        for value in reversed(steps):
            needed.update(steps[value].inputs if value in needed else ())
        leaves = {value: operands[value - sources] for value in sorted(needed) if value not in steps}
        varies = [any(s.place(x).strides[axis] for x in leaves.values()) for axis in range(len(self.shape) - 1)]
        shape = (*(size if flag else 1 for size, flag in zip(self.shape, varies, strict=False)), self.shape[-1])

        def apply(function: str, dtype: np.dtype, *inputs: Tensor | float) -> Tensor:
            like = next(x for x in reversed(inputs) if isinstance(x, Tensor))
            tensors = [x if isinstance(x, Tensor) else s.full(shape, x, like.dtype) for x in inputs]
            return s.make(Map(function), tensors, shape, dtype)

        corner = Slice((0,) * len(shape), (1,) * len(shape))
        values = {value: s.make(corner, [x], shape, x.dtype) for value, x in leaves.items()}
        for value in sorted(needed - set(leaves)):
            values[value] = apply(steps[value].function, steps[value].dtype, *(values[i] for i in steps[value].inputs))
        tests = {
            "true": lambda x: x,
            "false": lambda x: apply("bitwise_not", BOOL, x),
            "buried": lambda x: apply("less_equal", BOOL, x, LOW),
        }
        is_masked = functools.reduce(
            functools.partial(apply, "bitwise_or", BOOL), [tests[state](values[value]) for value, state in signs]
        )
        keys = s.broadcast(s.reshape(s.make(Iota(), (), shape[-1:], I32), (*(1,) * (len(shape) - 1), shape[-1])), shape)
        bounds = (
            s.make(Reduce(kind, (len(shape) - 1,)), [apply("where", I32, is_masked, none, keys)], (*shape[:-1], 1), I32)
            for kind, none in (("min", np.iinfo(I32).max), ("max", -1))
        )
        return [s.broadcast(x, (*self.shape[:-1], 1)) for x in bounds]


def _swapped(ndim: int) -> Shape:
    return (*range(ndim - 2), ndim - 1, ndim - 2)
