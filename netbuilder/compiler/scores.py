"""Finds the scores of attention in a graph, however it was written, and the work on them that can share a kernel.

Scores come from a stack of matrix products, pass through element-wise steps and reductions along their rows, and go
into other products. A gradient has the same form. No step has to be a softmax: a mask, a bias or dropout is just more.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from netbuilder.compiler.fusion import root
from netbuilder.compiler.rowwise import MOST_STEPS, reads_own_row, strides_of
from netbuilder.graph.elementwise import Map
from netbuilder.graph.reductions import MatMul, Reduce
from netbuilder.graph.tensor import Shape, Tensor

_DEEPEST_HEAD = 256  # Deeper products cost more to repeat in the backward pass than their results cost to store.
_MOST_SOURCES = 4


class Sink(NamedTuple):
    """A product, or with `is_flipped` its transpose, as scores @ other or, `by_key`, as scores.T @ other."""

    scores: Tensor
    other: Tensor
    by_key: bool
    is_flipped: bool


@dataclass(eq=False)
class Scores:
    """The nodes of one attention: `wide` ones are as large as the scores, and `narrow` ones have a value a query."""

    shape: Shape
    wide: set[Tensor] = field(default_factory=set)
    narrow: set[Tensor] = field(default_factory=set)
    sinks: dict[Tensor, Sink] = field(default_factory=dict)

    def owns(self, x: Tensor) -> bool:
        """Whether `x` is one of its nodes, under a view that leaves each query its row."""
        is_member = root(x) in self.wide or root(x) in self.narrow
        return is_member and reads_own_row(x, math.prod(self.shape[:-1]), self.shape[-1])

    def passes_within(self, x: Tensor, reader: Tensor) -> bool:
        """Whether `reader`, one of its own nodes or sinks, can take its input `x` without that being stored."""
        if reader in self.sinks:
            return root(x) is self.sinks[reader].scores
        return not isinstance(reader.primitive, MatMul) and self.owns(x)

    def sink(self, product: Tensor) -> Sink | None:
        """How a product reads the scores, if exactly one side does, as they lie or transposed."""
        sides = [side for side, x in enumerate(product.inputs) if root(x) in self.wide]
        if len(sides) != 1 or product.ndim < 3:
            return None
        x, other = product.inputs[sides[0]], product.inputs[1 - sides[0]]
        *_, queries, keys = self.shape
        place = strides_of(x)
        place = place and place.reshape((math.prod(x.shape[:-2]), *x.shape[-2:]))
        if place is None or x.size != root(x).size or (place.shape[0] > 1 and place.strides[0] != queries * keys):
            return None
        is_transposed, is_flipped = place.strides[2] != 1, sides[0] == 1
        wanted = ((keys, queries), (1, keys)) if is_transposed else ((queries, keys), (keys, 1))
        if (place.shape[1:], place.strides[1:]) != wanted:
            return None
        return Sink(root(x), other, is_transposed != is_flipped, is_flipped)


class Cluster(NamedTuple):
    """What one kernel gives: products, reductions of rows, and wide nodes that something else needs in memory."""

    scores: Scores
    results: list[Tensor]
    narrow: set[Tensor]  # Those that it computes itself.


def _is_source(node: Tensor) -> bool:
    return isinstance(node.primitive, MatMul) and node.ndim > 2 and node.shape[-2] != 1 and node.shape[-1] != 1


def _extent(shape: Shape) -> Shape:
    return math.prod(shape[:-2]), *shape[-2:]


def _grow(nodes: Sequence[Tensor]) -> list[Scores]:
    """Follow each stack of products through its maps and reductions. Those that meet in a map belong together."""
    owner: dict[Tensor, Scores] = {}
    shown: set[Tensor] = set()  # The keys of `owner`, and their views.
    for node in nodes:
        if _is_source(node):
            owner[node] = Scores(node.shape, {node})
        elif shown.isdisjoint(node.inputs):
            continue
        elif isinstance(node.primitive, Map | Reduce) and (
            near := [owner[root(x)] for x in node.inputs if x in shown and owner[root(x)].owns(x)]
        ):
            scores, keys = near[0], near[0].shape[-1]
            if isinstance(node.primitive, Reduce):
                x = node.inputs[0]
                if root(x) in scores.wide and node.primitive.axes == (x.ndim - 1,) and x.shape[-1] == keys:
                    owner[node] = scores
                    scores.narrow.add(node)
            elif all(_extent(other.shape) == _extent(scores.shape) for other in near):
                for other in set(near) - {scores}:
                    scores.wide |= other.wide
                    scores.narrow |= other.narrow
                    owner.update(dict.fromkeys(other.wide | other.narrow, scores))
                owner[node] = scores
                (scores.wide if node.size == math.prod(scores.shape) else scores.narrow).add(node)
        if root(node) in owner:
            shown.add(node)
    return list(dict.fromkeys(owner.values()))


def find_scores(nodes: Sequence[Tensor]) -> list[Scores]:
    """Those that are reduced along their rows and go into a product."""
    if not any(map(_is_source, nodes)):
        return []
    candidates = {node: scores for scores in _grow(nodes) if scores.narrow for node in scores.wide}
    shown = {x for x in nodes if x in candidates or x.base in candidates}
    for node in (node for node in nodes if not shown.isdisjoint(node.inputs)):
        for scores in {candidates[root(x)] for x in node.inputs if x in shown}:
            if isinstance(node.primitive, MatMul) and (sink := scores.sink(node)):
                scores.sinks[node] = sink
            for x in (node, *node.inputs) if node in scores.wide and isinstance(node.primitive, Map) else ():
                if x.ndim > len(scores.shape) and x.shape[-2:] == scores.shape[-2:]:
                    scores.shape = x.shape  # The more axes, the more broadcasts have strides.
    found: list[Scores] = []
    taken: set[Tensor] = set()
    for scores in dict.fromkeys(candidates[node] for node in nodes if node in candidates):
        sources = {node for node in scores.wide if isinstance(node.primitive, MatMul)}
        has_one_type = len({node.dtype for node in (*sources, *scores.sinks)}) == 1
        if not has_one_type or any(node.inputs[0].shape[-1] > _DEEPEST_HEAD for node in sources):
            continue
        is_apart = taken.isdisjoint([*sources, *scores.sinks]) and sources.isdisjoint(scores.sinks)
        if (
            scores.sinks
            and is_apart
            and len(sources) <= _MOST_SOURCES
            and len(scores.wide | scores.narrow) <= MOST_STEPS
        ):
            found.append(scores)
            taken.update(sources, scores.sinks)
    return found


def find_clusters(nodes: Sequence[Tensor], outputs: Collection[Tensor], found: Sequence[Scores]) -> list[Cluster]:
    """The results of one attention share a kernel if they have the same level.

    A node's level counts how often values leave any attention on the way to it. So no cluster waits for itself.
    """
    owner = {node: scores for scores in found for node in (*scores.wide, *scores.narrow, *scores.sinks)}
    levels: dict[Tensor, int] = {}
    stored = {root(x) for x in outputs}
    for node in nodes:
        if node.base is not None:
            continue
        scores, level = owner.get(node), 0
        for x in node.inputs:
            source = root(x)
            if leaves := source in owner and not (scores and scores.passes_within(x, node)):
                stored.add(source)
            level = max(level, levels[source] + leaves)
        levels[node] = level
    results: dict[tuple[Scores, int], list[Tensor]] = defaultdict(list)
    for node in nodes:
        if (scores := owner.get(node)) is not None:
            is_stored = node in stored and node in scores.wide
            if is_stored or node in scores.sinks or isinstance(node.primitive, Reduce):
                results[scores, levels[node]].append(node)
    return [
        Cluster(scores, members, {node for node in scores.narrow if levels[node] == level})
        for (scores, level), members in results.items()
    ]
