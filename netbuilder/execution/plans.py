"""The one cache of a store's plans, bounded by the bytes that they hold."""

from __future__ import annotations

import functools
import warnings
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from netbuilder.compiler import Plan
from netbuilder.errors import NetBuilderWarning
from netbuilder.execution.deferral import Deferred
from netbuilder.execution.size_limits import static_checks
from netbuilder.graph import FreeSizes, Tensor
from netbuilder.limits import available_memory, describe_size

MOST_BYTES = 1 << 30
_SHARE_OF_MEMORY = 1 / 8
_BYTES_PER_NODE = 2000
"""About what a node's Python objects and its part of the tape take."""
_MOST_REMEMBERED = 1 << 14

Key = tuple[Hashable, ...]
"""Its first item names the owner."""


@dataclass(eq=False)
class ShapedGraph:
    """A graph for one set of shapes, or with free `sizes` for many, and its plan once that is needed."""

    results: dict[str, Tensor]
    nodes: int
    guards: list[tuple[Tensor, np.ndarray]] = field(default_factory=list)
    """The tensors whose values decided shapes, with those values."""
    lasts: bool = True
    """It still fits after it has run: no value decided a shape, and no input changes its shape or type."""
    is_fill: bool = False
    """It reads no blob, as a net that fills parameters does not."""
    deferred: dict[str, Deferred] = field(default_factory=dict)
    plan: Plan | None = None
    sizes: FreeSizes | None = None
    revision: int = 0
    """That of the steady inputs when the plan last heard of them."""

    @functools.cached_property
    def static_checks(self) -> list[Tensor]:
        return static_checks(list(self.results.values()))

    @property
    def nbytes(self) -> int:
        return self.nodes * _BYTES_PER_NODE + (self.plan.nbytes if self.plan else 0)


class PlanCache:
    """The least recently used graph makes room. Dropping one never disturbs a run, since its user holds it too.

    The latest graph of each owner is not counted: a net that is run again and again needs its plan, whatever its size.
    """

    def __init__(self) -> None:
        self._graphs: OrderedDict[Key, ShapedGraph] = OrderedDict()
        self._dropped: set[int] | None = set()
        """The hashes of keys that had to go; None once the user has been warned."""

    def __len__(self) -> int:
        return len(self._graphs)

    def get(self, key: Key) -> ShapedGraph | None:
        if key in self._graphs:
            self._graphs.move_to_end(key)
        return self._graphs.get(key)

    def add(self, key: Key, graph: ShapedGraph) -> ShapedGraph:
        self._graphs[key] = graph
        latest = {each[0]: each for each in self._graphs}
        spare = {each: x.nbytes for each, x in self._graphs.items() if latest[each[0]] is not each}
        room = min(MOST_BYTES, _SHARE_OF_MEMORY * available_memory()) if spare else MOST_BYTES
        if self._dropped and hash(key) in self._dropped:
            self._dropped = None
            message = (
                f"The plans for all shapes of the inputs need more than the {describe_size(room)} that they may take, "
                "so some are made again and again, which is slow. Pad the inputs to fewer shapes."
            )
            warnings.warn(message, NetBuilderWarning, stacklevel=2)
        excess = sum(spare.values()) - room
        for each, nbytes in spare.items():
            if excess <= 0:
                break
            del self._graphs[each]
            excess -= nbytes
            if self._dropped is not None and len(self._dropped) < _MOST_REMEMBERED:
                self._dropped.add(hash(each))
        return graph

    def forget(self, owner: Hashable) -> None:
        for key in [key for key in self._graphs if key[0] == owner]:
            del self._graphs[key]
