"""What a gradient callback is shown."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np

from netbuilder.errors import ArgumentError, ShapeError, did_you_mean


class Gradients(MutableMapping[str, np.ndarray]):
    """What a gradient callback gets: an array for each trained parameter, to change in place or to replace.

    The array of a table with a sparse gradient has one row for each id in `indices[name]`.
    """

    def __init__(self, values: dict[str, np.ndarray], indices: dict[str, np.ndarray]) -> None:
        self._values = values
        self.indices = indices

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._values:
            raise KeyError(f"{name!r} is no parameter that is being trained.{did_you_mean(str(name), self._values)}")
        return self._values[name]

    def __setitem__(self, name: str, value: Any) -> None:
        held = self[name]
        if np.shape(value) not in (held.shape, ()):
            raise ShapeError(f"The gradient of {name!r} has the shape {held.shape}, but was given {np.shape(value)}.")
        if value is not held:
            self._values[name] = np.full(held.shape, value, held.dtype)

    def __delitem__(self, name: str) -> None:
        raise ArgumentError(f"A gradient cannot be removed. Set it to 0, or call trainer.freeze({name!r}).")

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
