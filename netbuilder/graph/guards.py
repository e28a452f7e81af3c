"""Checks on values, made while a graph runs and before it changes any state."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder.errors import DataError, ShapeError
from netbuilder.graph.indexing import Rows
from netbuilder.graph.tensor import Primitive, Tensor


class CheckError(DataError):
    """A `check` failed. `origin` made it; `index` and `value` are those of the first bad element."""

    def __init__(self, message: str, origin: Any = None, index: tuple[int, ...] = (), value: Any = None) -> None:
        super().__init__(message)
        self.origin, self.index, self.value = origin, index, value
        self.is_static = False
        """Whether shapes and constants alone decided it."""


@dataclass(frozen=True)
class Check(Primitive):
    """Inputs: a value that passes through, booleans that must all hold, and what to show where one does not."""

    message: str

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        value, ok, shown = arrays
        if not ok.all():
            raise self.failure(node, ok, shown)
        return value

    def gradient(self, node: Tensor, dy: Tensor | Rows, /) -> list[Tensor | Rows | None]:
        return [dy, None, None]

    def failure(self, node: Tensor, ok: np.ndarray, shown: np.ndarray) -> CheckError:
        index = tuple(map(int, np.unravel_index(np.argmin(ok), ok.shape))) if ok.ndim else ()
        value = shown[index].item()
        place = str(index[0] if len(index) == 1 else index)
        message = self.message.replace("{value}", str(shown[index])).replace("{index}", place)
        error = CheckError(message, node.origin, index, value)
        error.is_static = node.inputs[-2].is_static
        return error


def check(value: Tensor, ok: Tensor, message: str, shown: Tensor | None = None) -> Tensor:
    """`value`, provided that all of `ok` holds; use the result, or the check is pruned.

    In `message`, {index} stands for the first place that fails and {value} for the element of `shown` there.
    `shown` has the shape of `ok`, and is `value` unless given.
    """
    if shown is None:
        shown = value if value.shape == ok.shape else ok
    if ok.dtype != bool or shown.shape != ok.shape:
        raise ShapeError(f"a check needs booleans of the shape {shown.shape}, not {ok.dtype} of {ok.shape}")
    return Tensor(Check(message), [value, ok, shown], value.shape, value.dtype)
