"""Arrays that may be too large for one process, and are made or read a few rows at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder.limits import reserve

_PIECE_BYTES = 1 << 21


@dataclass(frozen=True)
class LazyArray:
    """Has at least one axis. `rows(start, stop)` gives those rows, and `np.asarray` all of them."""

    shape: tuple[int, ...]
    dtype: np.dtype
    rows: Callable[[int, int], np.ndarray]

    def pieces(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, np.ndarray]]:
        """These rows in small runs, each with the number of its first row."""
        stop = self.shape[0] if stop is None else stop
        count = max(1, _PIECE_BYTES // max(1, math.prod(self.shape[1:]) * self.dtype.itemsize))
        for first in range(start, stop, count):
            yield first, self.rows(first, min(first + count, stop))

    def read_into(self, target: np.ndarray, start: int = 0) -> np.ndarray:
        """Fill `target` with the rows from `start` on."""
        for first, piece in self.pieces(start, start + len(target)):
            target[first - start : first - start + len(piece)] = piece
        return target

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        reserve(math.prod(self.shape) * self.dtype.itemsize, f"An array of the shape {self.shape}")
        return self.read_into(np.empty(self.shape, dtype or self.dtype))
