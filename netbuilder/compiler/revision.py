"""Replaces nodes of a simplified graph, and simplifies again what follows from them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from netbuilder.compiler.simplify import Simplifier
from netbuilder.graph.regions import postorder
from netbuilder.graph.tensor import Tensor, by_age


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

    def missing(node: Tensor) -> list[Tensor]:
        return [x for x in needs(node) if x not in new]

    new: dict[Tensor, Tensor] = {}
    for goal in sorted(postorder([*outputs, *s.checks], needs), key=by_age):
        if goal not in new:
            for node in postorder([goal], missing) if goal in revisions else (goal,):
                inputs, s.origin = [new[x] for x in needs(node)], node.origin
                new[node] = revisions[node].build(inputs) if node in revisions else s.again(node, inputs)
    s.checks = dict.fromkeys(new[check] for check in s.checks)
    return [new[x] for x in outputs]
