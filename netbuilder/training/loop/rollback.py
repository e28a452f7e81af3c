"""A copy of the arrays that steps change, to go back to when a compiled epoch has gone wrong."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.training.state import State, hidden, is_finite
from netbuilder.training.step.divergence import greatest_magnitude

_LARGE_BYTES = 1 << 18
"""From this size on, an array is read by compiled code: all cores take part, and each finds its rows in its cache."""


class Rollback:
    """Its buffers last from one `fit` to the next."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._copies: dict[str, np.ndarray] = {}
        self._large: dict[str, str] = {}

    def take(self, names: Sequence[str]) -> None:
        self._large = self._compiled(g.identity, names)
        copies = {}
        for name in names:
            if name not in self._large:
                array, copy = self._state.memory[name], self._copies.get(name)
                if copy is None or copy.shape != array.shape or copy.strides != array.strides:
                    copy = np.empty_like(array)
                copy[...] = array
                copies[name] = copy
        self._copies = copies

    def restore(self) -> None:
        self._state.assign(self._copies | {name: self._state.memory[copy] for name, copy in self._large.items()})

    def are_finite(self, names: Sequence[str]) -> bool:
        """Whether these arrays are, as they stand now."""
        greatest = self._compiled(greatest_magnitude, names)
        return all(is_finite(self._state.memory[greatest.get(name, name)]) for name in names)

    def _compiled(self, function: Callable[[g.Tensor], g.Tensor], names: Sequence[str]) -> dict[str, str]:
        """Apply `function` to the large ones among `names`, and say where each result is."""
        state = self._state
        results = {name: hidden(function.__name__, name) for name in names if state.memory[name].nbytes >= _LARGE_BYTES}
        if results:
            steps = (ex.inline(function, [name], [result]) for name, result in results.items())
            state.running((function, *results), lambda: list(steps), results.values()).run()
        return results
