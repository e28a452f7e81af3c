"""Frees attention over many keys from needing a query's whole row of scores, so that it can take them in tiles.

Forward, the softmax runs: each tile raises the maximum so far, and fades what the earlier tiles have added up.
Backward, the one sum along the row comes from the result instead: sum(p * (dy @ v')) is sum(dy * (p @ v)).
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from netbuilder.compiler.fusion import root
from netbuilder.compiler.revision import Revision
from netbuilder.compiler.rowwise import strides_of
from netbuilder.compiler.scores import Scores, Sink
from netbuilder.compiler.simplify import Simplifier
from netbuilder.graph.elementwise import Map
from netbuilder.graph.reductions import MatMul, Reduce
from netbuilder.graph.tensor import Shape, Tensor
from netbuilder.kernels.attention import CARRIED
from netbuilder.kernels.chain import Step
from netbuilder.kernels.rowwise import REDUCTIONS

_MOST_WHOLE_ROW = 512


def is_long(keys: int) -> bool:
    """Whether whole rows of scores, with their keys and values, would crowd the second-level cache."""
    return keys > _MOST_WHOLE_ROW


def sums_from_results(s: Simplifier, scores: Scores) -> dict[Tensor, Revision]:
    """Revisions for the sums along rows that a product of the scores has nearly done already."""
    *outer, queries, keys = scores.shape
    sums = [x for x in scores.narrow if isinstance(x.primitive, Reduce) and x.primitive.kind == "sum"]
    revisions = {}
    for total in sums if is_long(keys) else ():
        factors = _factors(scores, total.inputs[0])
        for source in (x for x in scores.wide if isinstance(x.primitive, MatMul)):
            (left, right), size = source.inputs, source.inputs[0].shape[-1]
            for product, sink in scores.sinks.items():
                values = sink.other.T if sink.is_flipped else sink.other
                is_same = _identity(right.T, (*outer, keys, size)) == _identity(values, (*outer, keys, size))
                if is_same and not sink.by_key and factors == _factors(scores, sink.scores) + _factors(scores, source):
                    revisions[total] = _sum_of_product(s, total, left, product, sink, (*outer, queries, size))
    return revisions


def _sum_of_product(s: Simplifier, total: Tensor, left: Tensor, product: Tensor, sink: Sink, shape: Shape) -> Revision:
    def build(needs: list[Tensor]) -> Tensor:
        a, b = needs[0], needs[1].T if sink.is_flipped else needs[1]
        return s.adopt((a.reshape(shape) * b.reshape(shape)).sum(-1, keepdims=True).reshape(total.shape), needs)

    return Revision([left, product], build)


def _identity(x: Tensor, shape: Shape) -> Hashable:
    """Equal for views that give the same elements under `shape`."""
    place = strides_of(x) if x.size == math.prod(shape) else None
    place = place and place.reshape(shape)
    return x if place is None else (root(x), place.signature)


def _factors(scores: Scores, x: Tensor) -> Counter[Hashable]:
    if root(x) in scores.wide and root(x).primitive == Map("multiply") and scores.owns(x):
        return sum((_factors(scores, each) for each in root(x).inputs), Counter())
    return Counter([_identity(x, scores.shape)])


class RunningChain(NamedTuple):
    """A chain for one tile. After its own operands it has those that are `CARRIED` from the tile before."""

    steps: tuple[Step, ...]
    numbers: dict[int, int]  # Of the whole row's values.
    state: list[int]  # The values for each field of `Running`.
    scaling: str  # The function of the sums and `Running.SCALE` that ends the row.


def running_chain(
    is_wide: Sequence[bool], steps: Sequence[Step], weights: int, stored: Sequence[int]
) -> RunningChain | None:
    """For a softmax whose `weights` go into a product. `is_wide` tells of each operand whether it varies by key."""
    numbered = dict(enumerate(steps, len(is_wide)))
    if (parts := _softmax(numbered)) is None:
        return None
    top, difference, powers, total = parts
    wide, late = {value for value, flag in enumerate(is_wide) if flag}, {top}
    for value, step in numbered.items():
        if step.function not in REDUCTIONS and wide.intersection(step.inputs):
            wide.add(value)
        if late.intersection(step.inputs):  # It is not final before the last tile.
            late.add(value)
    scaled = _scaled(numbered, weights, powers, wide, late)
    if scaled is None or not {top, total}.issuperset(stored) or numbered[difference].inputs[1] in wide:
        return None

    old_top, old_shift, old_total = range(len(is_wide), first := len(is_wide) + CARRIED)
    numbers, new = {value: value for value in range(len(is_wide))}, list[Step]()

    def add(function: str, *inputs: int) -> int:
        new.append(Step(function, dtype, inputs))
        return first + len(new) - 1

    for value, step in numbered.items():
        function, dtype, inputs = step.function, step.dtype, [numbers[i] for i in step.inputs]
        if value == top:
            numbers[value] = add("maximum", old_top, add(function, *inputs))
        elif value == difference:
            shift = add("maximum", old_shift, inputs[1])
            fade, numbers[value] = add("exp", add("subtract", old_shift, shift)), add(function, inputs[0], shift)
        elif value == total:
            numbers[value] = add("add", add("multiply", old_total, fade), add(function, *inputs))
        else:
            numbers[value] = numbers[powers] if value == scaled else add(function, *inputs)
    (scale,) = (numbers[i] for i in numbered[scaled].inputs if i != powers)
    return RunningChain(
        tuple(new), numbers, [numbers[top], shift, numbers[total], fade, scale], numbered[scaled].function
    )


def _softmax(steps: dict[int, Step]) -> tuple[int, int, int, int] | None:
    """The maximum of some x, x less that or less a greater number, the powers of this difference, and their sum."""
    reductions = {value: step.function for value, step in steps.items() if step.function in REDUCTIONS}
    if list(reductions.values()) != ["max", "sum"]:
        return None

    def inputs(value: int, function: str) -> tuple[int, ...]:
        return steps[value].inputs if value in steps and steps[value].function == function else (-1, -1)

    top, total = reductions
    powers = steps[total].inputs[0]
    difference = inputs(powers, "exp")[0]
    x, shift = inputs(difference, "subtract")
    is_shift = shift == top or (top in (bounds := inputs(shift, "maximum")) and min(bounds) not in steps)
    return (top, difference, powers, total) if is_shift and (x,) == steps[top].inputs else None


def _scaled(steps: dict[int, Step], value: int, powers: int, wide: set[int], late: set[int]) -> int | None:
    """The step that scales the powers by a number for each row, if only factors that are not `late` follow it."""
    while value in steps and steps[value].function in ("multiply", "divide"):
        a, b = steps[value].inputs
        if steps[value].function == "multiply" and not (a in late and a in wide):
            a, b = b, a
        if a == powers and b in late and b not in wide:
            return value
        if b in late:
            return None
        value = a
    return None
