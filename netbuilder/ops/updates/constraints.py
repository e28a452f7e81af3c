"""Operators that pull a parameter or a gradient back within bounds."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.registry import operator
from netbuilder.ops.updates.apply import checked_ids, iteration_of, scalar


def _on_rows(param: Tensor, indices: Tensor | None, change: Callable[[Tensor], Tensor]) -> Tensor:
    if param.dtype.kind != "f":
        raise ShapeError(f"the parameter must hold floats, not {param.dtype}")
    if indices is None:
        return change(param)
    return g.update_rows([param], checked_ids(param, indices), [], lambda row: [change(row)])[0]


@operator("EnsureClipped", differentiable=False, ragged=(1, 2))
def ensure_clipped(
    param: Tensor,
    indices: Tensor | None = None,
    grad: Tensor | None = None,
    *,
    min: float = -math.inf,
    max: float = math.inf,
) -> Tensor:
    """Clip a parameter, or only its rows `indices`, to [min, max]."""
    return _on_rows(param, indices, lambda x: g.clip(x, min, max))


@operator("SparseNormalize", "Float16SparseNormalize", differentiable=False, ragged=(1, 2))
def sparse_normalize(
    param: Tensor,
    indices: Tensor | None = None,
    grad: Tensor | None = None,
    *,
    use_max_norm: bool = True,
    norm: float = 1.0,
) -> Tensor:
    """Scale the rows `indices`, or all rows, to the length `norm`; with `use_max_norm`, only those that are longer."""
    if norm < 0:
        raise ArgumentError(f"norm must not be negative, but is {norm}")

    def normalize(rows: Tensor) -> Tensor:
        x = rows.astype(np.promote_types(rows.dtype, np.float32))
        axes = tuple(range(1 if indices is None else 0, x.ndim))
        length = g.sqrt((x * x).sum(axes, keepdims=True))
        factor = norm / (length + 1e-12)
        return (x * (g.where(length > norm, factor, 1) if use_max_norm else factor)).astype(rows.dtype)

    return _on_rows(param, indices, normalize)


@operator("SparseLpRegularizer", differentiable=False, ragged=(1, 2))
def sparse_lp_regularizer(
    param: Tensor,
    indices: Tensor | None = None,
    grad: Tensor | None = None,
    *,
    p: float = 2.0,
    reg_lambda: float = 1e-5,
) -> Tensor:
    """Shrink the rows `indices`, or all rows: by the share `reg_lambda` for p = 2, and by that amount for p = 1."""
    if p not in (1, 2) or not 0 < reg_lambda < 1:
        raise ArgumentError(f"p must be 1 or 2 and reg_lambda between 0 and 1, but they are {p} and {reg_lambda}")
    if p == 2:
        return _on_rows(param, indices, lambda x: x * (1 - reg_lambda))
    return _on_rows(param, indices, lambda x: x - g.clip(x, -reg_lambda, reg_lambda))


@operator("ClipTensorByScaling", differentiable=False)
def clip_tensor_by_scaling(x: Tensor, value: Tensor, factor: Tensor | None = None, *, threshold: float) -> Tensor:
    """`x * limit / value` if `value`, usually a norm, exceeds `limit = threshold * factor`; else `x`."""
    if threshold <= 0:
        raise ArgumentError(f"threshold must be positive, not {threshold}")
    size = scalar(value, "the value").astype(x.dtype)
    limit = threshold if factor is None else threshold * scalar(factor, "the factor").astype(x.dtype)
    return x * g.where(size > limit, limit / size, 1)


@operator("WeightScale", differentiable=False)
def weight_scale(
    param: Tensor, iteration: Tensor, *, stepsize: int = 2**62, upper_bound_iter: int = 2**62, scale: float = 1.0
) -> Tensor:
    """Multiply a parameter by `scale` once in `stepsize` iterations, until `upper_bound_iter`."""
    if stepsize < 1:
        raise ArgumentError(f"stepsize must be positive, not {stepsize}")
    step = iteration_of(iteration) + 1
    is_due = g.equal(step % stepsize, 0) & (step < upper_bound_iter)
    return param * g.where(is_due, g.constant(scale, param.dtype), 1)
