"""A group of a graph with free sizes, copied with plain ones for a lowering that needs them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from netbuilder.compiler.fusion import Group
from netbuilder.compiler.strided import Bound, Strided
from netbuilder.graph.measuring import AtSizes
from netbuilder.graph.tensor import Tensor
from netbuilder.graph.views import View


def at_sizes(group: Group, sources: Mapping[Tensor, Strided], at: AtSizes) -> Group:
    """The copy reads the computed values of the rest of the graph from their places, `sources`."""
    at.tensors = {x: Tensor(Bound(at(place)), (), at(x.shape), x.dtype) for x, place in sources.items()}

    def copy(x: Tensor) -> Tensor:
        if x not in at.tensors and isinstance(x.primitive, View):
            copy(x.inputs[0])
        return at.tensors[x] if x in at.tensors else at.node(x)

    for x in group.operands:
        copy(x)
    head = None if group.head is None else copy(group.head)
    return dataclasses.replace(group, shape=at(group.shape), head=head, body=[copy(x) for x in group.body])
