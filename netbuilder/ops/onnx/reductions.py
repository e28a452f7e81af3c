"""ONNX's operators that work along axes: reductions, softmax, running sums and top-k."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.activations import softmax_parts
from netbuilder.ops.element_types import widened
from netbuilder.ops.onnx.table import defines, integers
from netbuilder.ops.registry import OpContext

Reduction = Callable[[Tensor, Sequence[int]], Tensor]


def _extreme(kind: str) -> Reduction:
    def extreme(x: Tensor, axes: Sequence[int]) -> Tensor:
        if x.size:
            return g.reduce(kind, x, axes, keepdims=True)
        low: float
        high: float
        if x.dtype.kind in "iu":
            low, high = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
        else:
            low, high = (False, True) if x.dtype == bool else (-math.inf, math.inf)
        return g.full(
            [1 if axis in axes else size for axis, size in enumerate(x.shape)], low if kind == "max" else high, x.dtype
        )

    return extreme


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    top = g.stop_gradient(_extreme("max")(x, axes))
    top = g.where(g.isfinite(top), top, 0)
    return g.log(g.exp(x - top).sum(axes, keepdims=True)) + top


def _real(x: Tensor) -> Tensor:
    return x if x.dtype.kind == "f" else x.astype(np.float64)


def _root(x: Tensor) -> Tensor:
    """At zero its gradient is zero, so that normalizing a row of padding gives no NaN."""
    return g.where(g.equal(x, 0), 0, g.sqrt(g.where(g.equal(x, 0), 1, x)))


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": lambda x, axes: x.sum(axes, keepdims=True),
    "ReduceMean": lambda x, axes: x.mean(axes, keepdims=True),
    "ReduceProd": lambda x, axes: x.prod(axes, keepdims=True),
    "ReduceMax": _extreme("max"),
    "ReduceMin": _extreme("min"),
    "ReduceL1": lambda x, axes: abs(x).sum(axes, keepdims=True),
    "ReduceL2": lambda x, axes: _root(_real(x * x).sum(axes, keepdims=True)),
    "ReduceSumSquare": lambda x, axes: (x * x).sum(axes, keepdims=True),
    "ReduceLogSum": lambda x, axes: g.log(_real(x).sum(axes, keepdims=True)),
    "ReduceLogSumExp": lambda x, axes: _log_sum_exp(_real(x), axes),
}


def _reduce(reduction: Reduction) -> Callable[..., Tensor]:
    def body(
        x: Tensor, /, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0, op: OpContext
    ) -> Tensor:
        chosen = [g.normalize_axis(axis, x.ndim) for axis in integers(op, axes)]
        chosen = chosen or ([] if noop_with_empty_axes else list(range(x.ndim)))
        result = reduction(widened(x), chosen).astype(x.dtype)
        return result if keepdims else result.reshape([size for axis, size in enumerate(x.shape) if axis not in chosen])

    return body


def _position(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def body(x: Tensor, /, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return (x.shape[axis] - 1 - find(g.flip(x, axis), axis, bool(keepdims))).astype(np.int64)
        return find(x, axis, bool(keepdims)).astype(np.int64)

    return body


for _name, _reduction in _REDUCTIONS.items():
    defines(_name, data=(0,))(_reduce(_reduction))
defines("ArgMax", data=())(_position(g.argmax))
defines("ArgMin", data=())(_position(g.argmin))


def _softmax_axes(x: Tensor, axis: int | None, opset: int) -> Sequence[int]:
    """Before opset 13 they run from `axis` to the end."""
    first = g.normalize_axis((-1 if opset >= 13 else 1) if axis is None else axis, x.ndim)
    return [first] if opset >= 13 else range(first, x.ndim)


@defines("Softmax")
def softmax(x: Tensor, /, axis: int | None = None, *, opset: int) -> Tensor:
    return softmax_parts(widened(x), _softmax_axes(x, axis, opset))[0].astype(x.dtype)


@defines("LogSoftmax")
def log_softmax(x: Tensor, /, axis: int | None = None, *, opset: int) -> Tensor:
    axes = _softmax_axes(x, axis, opset)
    shifted = widened(x) - g.stop_gradient(_extreme("max")(widened(x), axes))
    return (shifted - g.log(g.exp(shifted).sum(axes, keepdims=True))).astype(x.dtype)


@defines("CumSum", data=(0,))
def cumsum(x: Tensor, along: Tensor, /, *, exclusive: int = 0, reverse: int = 0, op: OpContext) -> Tensor:
    axis = g.normalize_axis(integers(op, along)[0], x.ndim)
    x = g.flip(x, axis) if reverse else x
    if exclusive:
        x = g.slice_axis(g.pad(x, [(int(a == axis), 0) for a in range(x.ndim)]), axis, None, -1)
    return g.flip(g.cumsum(x, axis), axis) if reverse else g.cumsum(x, axis)


@defines("TopK", data=(0,))
def top_k(x: Tensor, /, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1, op: OpContext) -> list[Tensor]:
    """The results are always sorted, which `sorted=0` allows too."""
    (count,) = integers(op, k)
    if not 0 <= count <= x.shape[g.normalize_axis(axis, x.ndim)]:
        raise ShapeError(f"k is {count}, but axis {axis} has {x.shape[axis]} elements")
    order = g.slice_axis(g.argsort(x, axis, descending=bool(largest)), axis, 0, count)
    return [g.take_along_axis(x, order, axis), order.astype(np.int64)]
