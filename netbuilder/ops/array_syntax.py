"""What Python's operators and an array's methods mean on blobs: NumPy's meaning, where that of tensors is stricter.

One thing differs. A result is never wider than its float blobs, and is float32 where NumPy makes a float of integers.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ShapeError
from netbuilder.graph import Tensor
from netbuilder.graph.sizes import value_at_hand
from netbuilder.graph.tensor import Axes


def _common_type(*operands: Any) -> np.dtype:
    types = [x.dtype for x in operands if isinstance(x, Tensor)]
    if floats := [dtype for dtype in types if dtype.kind == "f"]:
        return np.result_type(*floats)
    plain = [np.asarray(value_at_hand(x)).dtype for x in operands if not isinstance(x, Tensor)]
    if any(dtype.kind == "f" for dtype in plain):
        return np.dtype(np.float32)
    types += [x.dtype for x in operands if isinstance(x, np.ndarray)]
    common = np.result_type(*types) if types else np.dtype(bool)
    return np.dtype(np.int32) if common.kind == "b" and any(dtype.kind != "b" for dtype in plain) else common


def _as(dtype: np.dtype, *operands: Any) -> list[Tensor]:
    return [x.astype(dtype) if isinstance(x, Tensor) else g.constant(x, dtype) for x in operands]


def _floating(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.kind == "f" else np.dtype(np.float32)


def _promoting(function: Callable[..., Tensor], on_booleans: Callable[..., Tensor] | None = None) -> Callable[..., Any]:
    def promoted(*operands: Any) -> Tensor:
        dtype = _common_type(*operands)
        return (on_booleans if on_booleans and dtype.kind == "b" else function)(*_as(dtype, *operands))

    return promoted


def _divide(a: Any, b: Any) -> Tensor:
    return g.divide(*_as(_floating(_common_type(a, b)), a, b))


def _power(base: Any, exponent: Any) -> Tensor:
    dtype = _common_type(base, exponent)
    if dtype.kind != "f":
        base, exponent = _as(np.dtype(np.float64), base, exponent)
        exponent = g.check(exponent, exponent >= 0, "an integer has no power of {value}. Cast it to a float first")
        return g.rint(g.power(base, exponent)).astype(np.int32 if dtype.kind == "b" else dtype)
    is_number = type(exponent) in (int, float)
    return g.power(_as(dtype, base)[0], exponent if is_number else _as(dtype, exponent)[0])


def _matmul(a: Any, b: Any) -> Tensor:
    dtype = _common_type(a, b)
    a, b = _as(dtype if dtype.kind == "f" else np.dtype(np.float64), a, b)
    y = (a[None] if a.ndim == 1 else a) @ (b[:, None] if b.ndim == 1 else b)
    y = y[..., 0, :] if a.ndim == 1 else y
    return (y[..., 0] if b.ndim == 1 else y).astype(dtype)


def _sum(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    is_narrow = x.dtype.kind != "f" and x.dtype.itemsize < 4
    return (x.astype(np.int32) if is_narrow else x).sum(axis, keepdims)


def _mean(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return x.astype(_floating(x.dtype)).mean(axis, keepdims)


def _index(x: Tensor, key: Any) -> Tensor:
    """Basic indexing, and indexing by arrays of integers."""
    items = list(key) if isinstance(key, tuple) else [key]
    if not any(isinstance(item, Tensor | np.ndarray) for item in items):
        return x[key]
    places = [place for place, item in enumerate(items) if isinstance(item, Tensor | np.ndarray | int)]
    sliced = x[tuple(slice(None) if place in places else item for place, item in enumerate(items))]
    gap = next((place for place, item in enumerate(items) if item is Ellipsis), len(items))
    axes = [place if place < gap else place + sliced.ndim - len(items) for place in places]
    flat = g.constant(0, np.int64)
    for place, axis in zip(places, axes, strict=True):
        flat = _inside(items[place], sliced.shape[axis]) + flat * sliced.shape[axis]
    others = [axis for axis in range(sliced.ndim) if axis not in axes]
    # The picked axes become one. It keeps their place if they stand together, and else comes first.
    first = axes[0] if places == list(range(places[0], places[-1] + 1)) else 0
    sizes = [sliced.shape[axis] for axis in others]
    sizes.insert(first, math.prod(sliced.shape[axis] for axis in axes))
    return g.gather(sliced.transpose(others[:first] + axes + others[first:]).reshape(sizes), flat, first)


def _inside(index: Any, size: int) -> Tensor:
    index = index if isinstance(index, Tensor) else g.constant(index)
    if index.dtype.kind not in "iu":
        hint = " A mask would give a shape that only the data knows: use graph.where." * (index.dtype.kind == "b")
        raise ShapeError(f"an index must hold integers, not {index.dtype}.{hint}")
    index = index.astype(np.int64)
    message = f"the index {{value}} at position {{index}} is outside an axis of the size {size}"
    index = g.check(index, (index >= -size) & (index < size), message)
    return g.where(index < 0, index + size, index)


SYNTAX: dict[str, Callable[..., Tensor]] = {
    "add": _promoting(g.add, g.bitwise_or),
    "multiply": _promoting(g.multiply, g.bitwise_and),
    **{
        name: _promoting(getattr(g, name))
        for name in (
            "subtract",
            "floor_divide",
            "mod",
            "less",
            "less_equal",
            "bitwise_and",
            "bitwise_or",
            "bitwise_xor",
        )
    },
    **{kind: functools.partial(g.reduce, kind) for kind in ("max", "min", "prod")},
    "divide": _divide,
    "power": _power,
    "matmul": _matmul,
    "sum": _sum,
    "mean": _mean,
    "index": _index,
    "swap_last_axes": lambda x: x.T if x.ndim > 1 else x,
}
