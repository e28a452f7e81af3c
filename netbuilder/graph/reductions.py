"""Reductions along axes, and the matrix product."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder.errors import ShapeError
from netbuilder.graph.elementwise import equal, isnan, where
from netbuilder.graph.sources import arange
from netbuilder.graph.tensor import Axes, Primitive, Tensor, normalize_axis
from netbuilder.graph.views import Transpose, broadcast_shapes, broadcast_to


@dataclass(frozen=True)
class Reduce(Primitive):
    """Sum, prod, max or min; the reduced axes stay, with size 1."""

    kind: str
    axes: tuple[int, ...]

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        x = arrays[0].astype(np.float64) if node.dtype.kind == "f" else arrays[0]
        return getattr(np, self.kind)(x, axis=self.axes, keepdims=True)

    def gradient(self, node: Tensor, dy: Tensor, /) -> list[Tensor]:
        (x,) = node.inputs
        if self.kind == "sum":
            return [broadcast_to(dy, x.shape)]
        if self.kind == "prod":
            return [dy * _product_of_others(x, self.axes)]
        winners = (equal(x, node) | isnan(x)).astype(x.dtype)
        return [winners * (dy / winners.sum(self.axes, keepdims=True))]


def _product_of_others(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    is_zero = equal(x, 0).astype(x.dtype)
    nonzero = x + is_zero
    other_zeros = is_zero.sum(axes, keepdims=True) - is_zero
    return where(other_zeros > 0, 0, nonzero.prod(axes, keepdims=True) / nonzero)


@dataclass(frozen=True)
class MatMul(Primitive):
    """[..., m, k] times [..., k, n], with equal leading axes."""

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        return arrays[0] @ arrays[1]

    def gradient(self, node: Tensor, dy: Tensor, /) -> list[Tensor]:
        a, b = node.inputs
        if b.ndim > 2 and isinstance(b.primitive, Transpose) and b.primitive.axes[-1] != b.ndim - 1:
            return [dy @ b.T, (dy.T @ a).T]  # Attention's keys get their gradient in the order in which they lie.
        return [dy @ b.T, a.T @ dy]


SumHook = Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]
_sum_hooks: ContextVar[tuple[SumHook, ...]] = ContextVar("sum_hooks", default=())


@contextlib.contextmanager
def _with_hooks(hooks: tuple[SumHook, ...]) -> Iterator[None]:
    token = _sum_hooks.set(hooks)
    try:
        yield
    finally:
        _sum_hooks.reset(token)


def intercepting_sums(hook: SumHook) -> contextlib.AbstractContextManager[None]:
    """Inside, each sum of an `x` is `hook(x, add_up)`. So is a sum of one element, which makes no node."""
    return _with_hooks((*_sum_hooks.get(), hook))


def _axes(x: Tensor, axis: Axes) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(x.ndim))
    given = [axis] if isinstance(axis, int | np.integer) else axis
    return tuple(sorted({normalize_axis(a, x.ndim) for a in given}))


def reduce(kind: str, x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum, prod, max or min. On booleans, max is "any" and min is "all". Tied maxima share the gradient."""
    axes = _axes(x, axis)
    if kind == "sum" and (hooks := _sum_hooks.get()):
        with _with_hooks(hooks[:-1]):
            return hooks[-1](x, lambda y: reduce(kind, y, axes, keepdims))
    if kind in ("max", "min"):
        if any(x.shape[a] == 0 for a in axes):
            raise ShapeError(f"an empty axis of the shape {x.shape} has no {kind}")
    elif x.dtype.kind == "b":
        raise ShapeError(f"booleans have no {kind}. Cast them first.")
    result = x
    if long_axes := tuple(a for a in axes if x.shape[a] != 1):
        shape = tuple(1 if a in axes else size for a, size in enumerate(x.shape))
        result = Tensor(Reduce(kind, long_axes), [x], shape, x.dtype)
    return result if keepdims else result.reshape([size for a, size in enumerate(x.shape) if a not in axes])


def mean(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean; that of nothing is zero."""
    return x.sum(axis, keepdims) / max(1, math.prod(x.shape[a] for a in _axes(x, axis)))


def _first_position(x: Tensor, best: Tensor, axis: int, keepdims: bool) -> Tensor:
    size = x.shape[axis]
    positions = arange(size).reshape((size,) + (1,) * (x.ndim - 1 - normalize_axis(axis, x.ndim)))
    return where(equal(x, best) | isnan(x), positions, size).min(axis, keepdims)


def argmax(x: Tensor, axis: int = -1, keepdims: bool = False) -> Tensor:
    """The int32 position of the first greatest element, or of the first NaN."""
    return _first_position(x, x.max(axis, keepdims=True), axis, keepdims)


def argmin(x: Tensor, axis: int = -1, keepdims: bool = False) -> Tensor:
    """The int32 position of the first least element, or of the first NaN."""
    return _first_position(x, x.min(axis, keepdims=True), axis, keepdims)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The product of matrices, or of stacks of them whose leading axes broadcast."""
    if a.ndim < 2 or b.ndim < 2:
        raise ShapeError(f"cannot multiply {a.shape} by {b.shape}: both need two dimensions or more")
    if a.shape[-1] != b.shape[-2]:
        raise ShapeError(f"cannot multiply {a.shape} by {b.shape}: inner sizes {a.shape[-1]} and {b.shape[-2]} differ")
    if a.dtype != b.dtype or a.dtype not in (np.float32, np.float64):
        raise ShapeError(f"cannot multiply {a.dtype} by {b.dtype}: both must be float32, or both float64")
    if a.ndim > 2 and b.ndim == 2:  # One tall product beats many short ones, and so does its gradient.
        return (a.reshape(math.prod(a.shape[:-1]), a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    inputs = [broadcast_to(x, batch + x.shape[-2:]) for x in (a, b)]
    return Tensor(MatMul(), inputs, (*batch, a.shape[-2], b.shape[-1]), a.dtype)
