"""Evaluate an element-wise graph a piece at a time. A random fill then needs no more memory than its result."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from netbuilder.graph.autodiff import Identity
from netbuilder.graph.elementwise import Map
from netbuilder.graph.reference import evaluate
from netbuilder.graph.sources import Iota
from netbuilder.graph.tensor import Tensor, toposort
from netbuilder.graph.views import Broadcast, Reshape

PIECE_ELEMENTS = 1 << 15  # Small enough for the temporaries to stay in the cache.


class Pieces:
    """`x`, split into the nodes whose elements follow from those at the same position, and the `wholes` they read."""

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.nodes: list[Tensor] = []
        self.wholes: list[Tensor] = []
        needed = {x}
        for node in reversed(toposort([x])):
            if node not in needed:
                continue
            if node.size > 1 and isinstance(node.primitive, Iota | Reshape | Identity | Map):
                self.nodes.append(node)
                needed.update(node.inputs)
            else:
                self.wholes.append(node)
        self.nodes.reverse()

    @property
    def reads_only_scalars(self) -> bool:
        return all(map(_is_uniform, self.wholes))

    def write(self, flat: np.ndarray, start: int = 0, feeds: Mapping[str, Any] | None = None) -> None:
        """Fill a vector with `x.flat[start:]`, to the bit as `evaluate` gives it."""
        wholes = dict(zip(self.wholes, evaluate(self.wholes, feeds), strict=True))
        for first in range(0, flat.size, PIECE_ELEMENTS):
            piece = flat[first : first + PIECE_ELEMENTS]
            piece[...] = self._span(wholes, start + first, start + first + piece.size)

    def _span(self, wholes: Mapping[Tensor, np.ndarray], start: int, stop: int) -> np.ndarray:
        values = {
            node: np.broadcast_to(whole.flat[0], stop - start) if _is_uniform(node) else whole.flat[start:stop]
            for node, whole in wholes.items()
        }
        with np.errstate(all="ignore"):
            for node in self.nodes:
                inputs = [values[x] for x in node.inputs]
                if isinstance(node.primitive, Map):
                    value = node.primitive.evaluate(node, *inputs)
                else:
                    value = np.arange(start, stop) if isinstance(node.primitive, Iota) else inputs[0]
                values[node] = np.asarray(value, node.dtype)
        return values[self.x]


def _is_uniform(x: Tensor) -> bool:
    return (x.inputs[0] if isinstance(x.primitive, Broadcast) else x).size == 1
