"""Reads from a simplified graph whether a tensor is small whole numbers times a scale, and how small."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netbuilder import graph as g
from netbuilder.compiler.fusion import root
from netbuilder.compiler.simplify import COPY
from netbuilder.compiler.strided import Strided
from netbuilder.graph.elementwise import Map
from netbuilder.graph.tensor import Tensor
from netbuilder.graph.views import View, scalar_value

_MOST_STEPS_BACK = 10


class Bounds(NamedTuple):
    low: float = -math.inf
    high: float = math.inf
    is_whole: bool = False


class Coded(NamedTuple):
    """(codes + offset) * scale, in one shape. The codes are whole numbers from `low` to `high`, of any type."""

    codes: Tensor
    offset: Tensor | None
    scale: Tensor
    low: int
    high: int


def _beneath(x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """What `x` only rearranges, and the views that lead from there to it."""
    views = []
    while isinstance(x.primitive, View) or (x.primitive == COPY and x.inputs[0].dtype == x.dtype):
        views += [x] if isinstance(x.primitive, View) else []
        x = x.inputs[0]
    return x, views[::-1]


def _viewed(x: Tensor, views: Sequence[Tensor]) -> Tensor:
    for view in views:
        x = Tensor(view.primitive, [x], view.shape, x.dtype)
    return x


def operands(x: Tensor, *functions: str) -> list[Tensor]:
    """If `x` is one of these element-wise functions under some views: its operands under the same views."""
    source, views = _beneath(x)
    is_wanted = isinstance(source.primitive, Map) and source.primitive.function in functions
    return [_viewed(each, views) for each in source.inputs] if is_wanted else []


def converted(x: Tensor, shift: int, dtype: type) -> Tensor:
    """`x + shift` in another type. That is done before its views, in the kernel that computes it."""
    source, views = _beneath(x)
    return _viewed((source + shift if shift else source).astype(dtype), views)


def varies_along(x: Tensor, axes: Sequence[int]) -> bool:
    source, views = _beneath(x)
    place: Strided | None = Strided.dense(None, source.shape, source.dtype)
    for view in views:
        place = place and place.through(view)
    return place is None or any(place.strides[axis] and x.shape[axis] != 1 for axis in axes)


def _rounded(number: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(number))


def bounds(x: Tensor, steps_back: int = _MOST_STEPS_BACK) -> Bounds:
    """What holds for every element of `x` that is a number."""
    x, _ = _beneath(x)
    if x.is_static and (value := scalar_value(x)) is not None:
        return Bounds(value, value, value % 1 == 0) if math.isfinite(value) else Bounds()
    widest = Bounds(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max, True) if x.dtype.kind in "iu" else Bounds()
    function = x.primitive.function if isinstance(x.primitive, Map) and steps_back else None
    if function not in ("cast", "rint", "negative", "maximum", "minimum", "add", "divide"):
        return widest
    a, b = bounds(x.inputs[0], steps_back - 1), bounds(x.inputs[1], steps_back - 1) if x.inputs[1:] else Bounds()
    if function in ("maximum", "minimum"):
        pick = max if function == "maximum" else min
        return Bounds(pick(a.low, b.low), pick(a.high, b.high), a.is_whole and b.is_whole)
    if function == "cast":
        return a if a.is_whole and widest.low <= a.low and a.high <= widest.high and x.dtype != np.float16 else widest
    if x.dtype != np.float32:
        return widest
    if function == "rint":
        return Bounds(np.rint(a.low), np.rint(a.high), True)
    if function == "negative":
        return Bounds(-a.high, -a.low, a.is_whole)
    if function == "add":
        return Bounds(_rounded(a.low + b.low), _rounded(a.high + b.high), a.is_whole and b.is_whole)
    return Bounds(_rounded(a.low / b.low), _rounded(a.high / b.low)) if 0 < b.low == b.high else widest


def coded(x: Tensor, axes: Sequence[int]) -> Coded | None:
    """`x` as codes that fit in a byte, if its scale and its offset are the same along `axes`."""
    if x.dtype.kind == "f" and not x.is_static and not root(x).inputs:
        return None  # Plain weights, as nearly all are.
    factors = operands(x, "multiply")
    for level, scale in (factors, factors[::-1]) if factors else [(x, g.ones_like(x))]:
        if varies_along(scale, axes):
            continue
        choices: list[tuple[Tensor, Tensor | None]] = [(level, None)]
        if (terms := operands(level, "add", "subtract")) and not varies_along(terms[1], axes):
            choices.append((terms[0], terms[1] if operands(level, "add") else g.negative(terms[1])))
        for codes, offset in choices:
            low, high, is_whole = bounds(codes)
            if is_whole and high - low <= 255 and max(-low, high) <= 255:
                return Coded(codes, offset, scale, int(low), int(high))
    return None
