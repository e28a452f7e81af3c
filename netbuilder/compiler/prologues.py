"""Computes a cheap element-wise value again wherever it is read, when that moves less memory than storing it.

A convolution copies its images to scratch memory anyway, and can work them out on the way. So neither the result of a
batch norm and its Relu nor the gradient of a batch norm is ever stored.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from netbuilder.graph.elementwise import Map
from netbuilder.graph.tensor import Primitive, Tensor
from netbuilder.graph.views import Broadcast, View
from netbuilder.kernels.chain import Step

_CHEAP = frozenset({"add", "subtract", "multiply", "relu", "less", "where", "maximum", "minimum"})
_MOST_STEPS = 6

Readers = Mapping[Tensor, Sequence[tuple[Tensor, int]]]


class Recipe(NamedTuple):
    """Steps over some of a node's inputs. The last gives the value that its input at `position` only stands for."""

    position: int
    operands: tuple[int, ...]
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class WithPrologues(Primitive):
    """`primitive`, whose own inputs are followed by the operands of the `recipes`."""

    primitive: Primitive
    recipes: tuple[Recipe, ...]


class _Tree(NamedTuple):
    """The maps that only serve the last of them, in order, and what they read: whole images or a value a column."""

    maps: list[Tensor]
    images: list[Tensor]
    columns: list[Tensor]


def _is_cheap(x: Tensor) -> bool:
    return isinstance(x.primitive, Map) and x.primitive.function in _CHEAP


def _is_by_column(x: Tensor) -> bool:
    return isinstance(x.primitive, Broadcast) and all(size == 1 for size in x.inputs[0].shape[:-1])


def _tree(top: Tensor, readers: Readers, kept: Collection[Tensor]) -> _Tree:
    maps, leaves = [top], dict[Tensor, None]()
    for node in maps:
        for x in node.inputs:
            if _is_cheap(x) and len(readers[x]) == 1 and x not in kept and len(maps) < _MOST_STEPS:
                maps.append(x)
            else:
                leaves[x] = None
    return _Tree(maps[::-1], [x for x in leaves if not _is_by_column(x)], [x for x in leaves if _is_by_column(x)])


def _choose(
    nodes: Sequence[Tensor], kept: Collection[Tensor], takes_prologue: Callable[[Tensor, int], bool]
) -> dict[Tensor, _Tree]:
    readers: dict[Tensor, list[tuple[Tensor, int]]] = defaultdict(list)
    for node in nodes:
        for position, x in enumerate(node.inputs):
            readers[x].append((node, position))
    chosen: dict[Tensor, _Tree] = {}
    for node in nodes:
        if not _is_cheap(node) or node in kept:
            continue
        others = [reader for reader, position in readers[node] if not takes_prologue(reader, position)]
        if len(others) == len(readers[node]) or not all(isinstance(reader.primitive, Map) for reader in others):
            continue
        tree = _tree(node, readers, kept)
        are_stored = all(
            x.inputs
            and not isinstance(x.primitive, View)
            and x not in chosen
            and any(reader not in tree.maps for reader, _ in readers[x])
            for x in tree.images
        )
        # Each reader reads every image. That beats a pass to store the value with one image, or two and two readers.
        if are_stored and (len(tree.images) == 1 or (len(tree.images) == 2 and len(readers[node]) <= 2)):
            chosen[node] = tree
    return chosen


def _recipe(tree: _Tree, position: int, first_operand: int) -> Recipe:
    leaves = [*tree.images, *tree.columns]
    numbers = {x: number for number, x in enumerate([*leaves, *tree.maps])}
    steps = []
    for node in tree.maps:
        assert isinstance(node.primitive, Map)
        steps.append(Step(node.primitive.function, node.dtype, tuple(numbers[x] for x in node.inputs)))
    return Recipe(position, tuple(range(first_operand, first_operand + len(leaves))), tuple(steps))


def recompute(
    nodes: Sequence[Tensor], kept: Collection[Tensor], takes_prologue: Callable[[Tensor, int], bool]
) -> dict[Tensor, Tensor]:
    """The twin of each node in a graph that recomputes; empty if nothing is worth it. `kept` values stay stored."""
    takers = (x for x in nodes if x.base is None and type(x.primitive) is not Map)
    if not any(takes_prologue(x, position) for x in takers for position in range(len(x.inputs))):
        return {}
    chosen = _choose(nodes, kept, takes_prologue)
    twins: dict[Tensor, Tensor] = {}

    def again(tree: _Tree) -> Tensor:
        copies: dict[Tensor, Tensor] = {}
        for node in tree.maps:
            copies[node] = node.with_inputs(copies.get(x, twins[x]) for x in node.inputs)
        return copies[tree.maps[-1]]

    for node in nodes if chosen else ():  # All are made anew, since the order of their making steers the schedule.
        inputs, recipes = [twins[x] for x in node.inputs], []
        for position, x in enumerate(node.inputs):
            if x in chosen and isinstance(node.primitive, Map):
                inputs[position] = again(chosen[x])
            elif x in chosen:
                recipes.append(_recipe(chosen[x], position, len(inputs)))
                inputs[position] = twins[chosen[x].images[0]]
                inputs += [twins[leaf] for leaf in (*chosen[x].images, *chosen[x].columns)]
        primitive = WithPrologues(node.primitive, tuple(recipes)) if recipes else node.primitive
        twins[node] = Tensor(primitive, inputs, node.shape, node.dtype) if inputs else node
        twins[node].origin = node.origin
    return twins
