"""Proves which keys a mask takes out of attention, so that its kernel can leave them out.

A score of LOW or less is *buried*: beside a score that is not, its exponential is zero. Zeros then stay zeros through
products. A query whose keys are all buried is computed in full, so it gets just what the graph says.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from netbuilder.compiler.fusion import root
from netbuilder.graph.elementwise import Map
from netbuilder.graph.reductions import Reduce
from netbuilder.graph.tensor import Tensor
from netbuilder.graph.views import scalar_value
from netbuilder.kernels.chain import Step
from netbuilder.kernels.rowwise import REDUCTIONS

LOW = -1e9
_LEAST_SCALE = 1e-3  # A buried score times this is still far below any other.


class Blank(NamedTuple):
    """A sign that a key is masked: the chain's `value`, which needs no scores, is true, false or buried."""

    value: int
    state: Literal["true", "false", "buried"]


Signs = frozenset[Blank] | None  # Any one of them is enough. None needs no sign: it always holds.
_NEVER: Signs = frozenset()


def _both(a: Signs, b: Signs) -> Signs:
    return b if a is None else a if b is None else a & b


def _either(a: Signs, b: Signs) -> Signs:
    return None if a is None or b is None else a | b


def _is_top_of(top: Tensor, x: Tensor) -> bool:
    """Whether `top` is at least the maximum of each row of `x`."""
    if top.primitive == Map("maximum"):
        return any(_is_top_of(root(source), x) for source in top.inputs)
    return top.primitive == Reduce("max", (top.ndim - 1,)) and root(top.inputs[0]) is x


def blanks(nodes: Sequence[Tensor], sources: int, steps: Sequence[Step], multiplied: Sequence[int]) -> list[Blank]:
    """The signs of a key that changes no reduction of a chain, and is zero in each value that is `multiplied`.

    `nodes` are the values of the chain: the products that are its `sources`, its other operands, and its steps.
    """
    numbers = [scalar_value(x) for x in nodes]
    operands = len(nodes) - len(steps)
    is_given = [value >= sources for value in range(operands)]
    buried: list[Signs] = [None if n is not None and n <= LOW else _NEVER for n in numbers[:operands]]
    zero: list[Signs] = [None if n == 0 else _NEVER for n in numbers[:operands]]
    common: Signs = None
    for function, dtype, inputs in steps:
        a, b = inputs[0], inputs[-1]
        is_given.append(function not in REDUCTIONS and all(is_given[i] for i in inputs))
        low, nothing = _NEVER, _NEVER
        if function in REDUCTIONS:
            common = _both(common, {"max": buried[a], "sum": zero[a]}.get(function, _NEVER))
        elif function == "where":
            low, nothing = (_choice(a if is_given[a] else None, facts[inputs[1]], facts[b]) for facts in (buried, zero))
        elif function == "add":
            terms = (
                buried[i] or (frozenset([Blank(i, "buried")]) if is_given[i] and numbers[i] is None else _NEVER)
                for i in inputs
            )
            low, nothing = _either(*terms), _both(zero[a], zero[b])
        elif function == "subtract":
            low, nothing = buried[a] if _is_top_of(nodes[b], nodes[a]) else _NEVER, _both(zero[a], zero[b])
        elif function == "multiply":
            scaled = [buried[i] for i, other in ((a, b), (b, a)) if (numbers[other] or 0) >= _LEAST_SCALE]
            low, nothing = scaled[0] if scaled else _NEVER, _either(zero[a], zero[b])
        elif function == "divide":
            low, nothing = buried[a] if 0 < (numbers[b] or 0) <= 1 / _LEAST_SCALE else _NEVER, zero[a]
        elif function in ("exp", "negative"):
            nothing = buried[a] if function == "exp" else zero[a]
        buried.append(low if dtype.kind == "f" else _NEVER)
        zero.append(nothing)
    for value in multiplied:
        common = _both(common, zero[value])
    return sorted(common or ())


def _choice(test: int | None, then: Signs, otherwise: Signs) -> Signs:
    """The signs of a `where`, from those of its branches."""
    signs = _both(then, otherwise)
    if test is not None and signs is not None and None in (then, otherwise):
        return signs | {Blank(test, "true" if then is None else "false")}
    return signs
