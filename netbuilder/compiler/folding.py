"""Which work on constants is done while planning, and which once before the first step.

NumPy and the kernels round some functions differently, and a plan with free sizes must give the bits of a fixed one.
So nothing is folded that a free size could keep from being folded: no counter, no slice, and no sum of a broadcast.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from netbuilder.graph.elementwise import Map
from netbuilder.graph.guards import Check
from netbuilder.graph.measuring import depends_on_sizes
from netbuilder.graph.reference import evaluate, run
from netbuilder.graph.sizes import derive, is_free
from netbuilder.graph.sources import Constant, Measure, constant
from netbuilder.graph.tensor import Tensor, toposort
from netbuilder.graph.views import Broadcast, Reshape, Transpose
from netbuilder.kernels.functions import LIBM

_MOST_ELEMENTS = 4096


def _is_known(x: Tensor, may_repeat: bool) -> bool:
    while isinstance(x.primitive, Reshape | Transpose) or (may_repeat and isinstance(x.primitive, Broadcast)):
        x = x.inputs[0]
    return isinstance(x.primitive, Constant | Measure)


def is_foldable(node: Tensor) -> bool:
    """`node` is static."""
    if not node.inputs or node.dtype == object or isinstance(node.primitive, Check) or depends_on_sizes(node):
        return False
    is_map = isinstance(node.primitive, Map)
    is_small = all(not is_free(*x.shape) and x.size <= _MOST_ELEMENTS for x in (node, *node.inputs))
    return is_small and all(_is_known(x, is_map) for x in node.inputs)


def folded(node: Tensor) -> Tensor:
    """A leaf with the value of `node`."""
    nodes = toposort([node])
    measures = {x: x.primitive.numbers for x in nodes if isinstance(x.primitive, Measure)}
    if not measures:
        return constant(evaluate([node])[0])

    def compute(*given: tuple[Any, ...]) -> dict[int, Any]:
        known = {x: np.array(n, x.dtype).reshape(x.shape) for x, n in zip(measures, given, strict=True)}
        return dict(enumerate(run(nodes, known, [node])[0].ravel().tolist()))

    return Tensor(Measure(tuple(derive(compute, *measures.values()).values())), (), node.shape, node.dtype)


def worth_keeping(nodes: Sequence[Tensor]) -> list[Tensor]:
    """The static nodes that cost more than reading them back, such as a table of sines, and all that they need."""
    return toposort(x for x in nodes if x.is_static and getattr(x.primitive, "function", None) in LIBM)
