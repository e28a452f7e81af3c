"""Replaces nodes of a simplified graph, and simplifies again what follows from them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from netbuilder.compiler.simplify import Simplifier
from netbuilder.graph.regions import postorder
from netbuilder.graph.tensor import Tensor


class Revision(NamedTuple):
    """`build` gives a node's value from those of `needs`, which may be younger than that node."""

    needs: Sequence[Tensor]
    build: Callable[[list[Tensor]], Tensor]


def revise(s: Simplifier, outputs: Sequence[Tensor], revisions: Mapping[Tensor, Revision]) -> list[Tensor]:
    """The outputs in the revised graph; the simplifier's checks move there too. Nodes keep their order if they can."""
    if not revisions:
        return list(outputs)

    def needs(node: Tensor) -> Sequence[Tensor]:
        return revisions[node].needs if node in revisions else node.inputs

    reached = dict.fromkeys(pending := [*outputs, *s.checks])
    for node in pending:
        for x in needs(node):
            if x not in reached:
                reached[x] = None
                pending.append(x)
    new: dict[Tensor, Tensor] = {}

    def missing(node: Tensor) -> list[Tensor]:
        return [x for x in needs(node) if x not in new]

    for goal in sorted(reached, key=lambda node: node.serial):
        for node in () if goal in new else postorder([goal], missing) if missing(goal) else (goal,):
            inputs = [new[x] for x in needs(node)]
            s.origin = node.origin
            new[node] = revisions[node].build(inputs) if node in revisions else s.again(node, inputs)
    s.checks = dict.fromkeys(new[check] for check in s.checks)
    return [new[x] for x in outputs]
