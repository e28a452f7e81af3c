"""Primitives that walk along an axis: sorting and running sums."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder.errors import ShapeError
from netbuilder.graph.indexing import take_along_axis
from netbuilder.graph.tensor import Primitive, Tensor
from netbuilder.graph.views import flip, moveaxis


@dataclass(frozen=True)
class ArgSort(Primitive):
    """The stable ascending order of the last axis, NaN last."""

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        return np.argsort(arrays[0], axis=-1, kind="stable")


@dataclass(frozen=True)
class CumSum(Primitive):
    """Running sums along the last axis."""

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        return np.cumsum(arrays[0], axis=-1, dtype=node.dtype)

    def gradient(self, node: Tensor, dy: Tensor, /) -> list[Tensor]:
        return [flip(cumsum(flip(dy, -1)), -1)]


def argsort(x: Tensor, axis: int = -1, descending: bool = False) -> Tensor:
    """The int32 positions in sorted order. Ties keep the lower position first, and NaN comes last."""
    keys = moveaxis(x.astype(np.float32) if x.dtype in (np.float16, bool) else x, axis, -1)
    if descending:
        keys = -keys if keys.dtype.kind == "f" else ~keys
    return moveaxis(Tensor(ArgSort(), [keys], keys.shape, np.dtype(np.int32)), -1, axis)


def sort(x: Tensor, axis: int = -1, descending: bool = False) -> Tensor:
    """The values in order along an axis, with NaN last."""
    return take_along_axis(x, argsort(x, axis, descending), axis)


def cumsum(x: Tensor, axis: int = -1) -> Tensor:
    """The running sums along an axis."""
    if x.dtype.kind == "b":
        raise ShapeError("booleans have no running sum. Cast them first.")
    lines = moveaxis(x, axis, -1)
    return moveaxis(Tensor(CumSum(), [lines], lines.shape, x.dtype), -1, axis)
