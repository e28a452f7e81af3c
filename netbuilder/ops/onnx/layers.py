"""ONNX's matrix products and normalizations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from netbuilder import graph as g
from netbuilder.graph import Tensor
from netbuilder.ops import normalization
from netbuilder.ops.element_types import widened
from netbuilder.ops.onnx.table import defines, element_type


@defines("MatMul")
def matmul(a: Tensor, b: Tensor, /) -> Tensor:
    left, right = (widened(x) if x.dtype.kind == "f" else x.astype(np.float64) for x in (a, b))
    product = (left[None] if a.ndim == 1 else left) @ (right[:, None] if b.ndim == 1 else right)
    *stack, rows, columns = product.shape
    return product.reshape(stack + [rows] * (a.ndim > 1) + [columns] * (b.ndim > 1)).astype(a.dtype)


@defines("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    /,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = alpha * matmul(a.T if transA else a, b.T if transB else b)
    return product if c is None else product + beta * c


@defines("Einsum")
def einsum(first: Tensor, /, *rest: Tensor, equation: str) -> Tensor:
    operands = [widened(x) if x.dtype.kind == "f" else x.astype(np.float64) for x in (first, *rest)]
    return g.einsum(equation.replace(" ", ""), *operands).astype(first.dtype)


def _per_channel(x: Tensor, like: Tensor) -> Tensor:
    return x.astype(like.dtype).reshape(x.size, *[1] * (like.ndim - 2))


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    mean = x.mean(axes, keepdims=True)
    return mean, ((x - mean) ** 2).mean(axes, keepdims=True)


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    return x.astype(np.promote_types(x.dtype, element_type(stash_type)))


@defines("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    /,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: Literal[1] = 1,
) -> list[Tensor]:
    """The statistics have gradients too: for a layer that keeps none, PyTorch's exporter computes them from `x`."""
    wide, running = widened(x), [mean, variance]
    center, spread = (
        _moments(wide, [0, *range(2, x.ndim)]) if training_mode else [_per_channel(s, wide) for s in running]
    )
    y = (wide - center) * (_per_channel(scale, wide) / g.sqrt(spread + epsilon)) + _per_channel(bias, wide)
    seen = [s.reshape(-1).astype(mean.dtype) for s in (center, spread)]
    return [y.astype(x.dtype), *(old * momentum + new * (1 - momentum) for old, new in zip(running, seen, strict=True))]


@defines("GroupNormalization")
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, /, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    """`scale` and `bias` are for each channel, or in opset 18 for each group."""
    groups = _stashed(x, stash_type).reshape(x.shape[0], num_groups, -1)
    mean, variance = _moments(groups, [2])
    y = ((groups - mean) / g.sqrt(variance + epsilon)).reshape(x.shape[0], scale.size, -1)
    return (y * _per_channel(scale, y) + _per_channel(bias, y)).reshape(x.shape).astype(x.dtype)


@defines("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, /, epsilon: float = 1e-5) -> Tensor:
    return group_normalization(x, scale, bias, x.shape[1], epsilon)


@defines("LayerNormalization")
def layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, /, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    unit, mean, deviation = normalization.layer_norm(_stashed(x, stash_type), axis=axis, epsilon=epsilon)
    y, kept = unit.astype(x.dtype) * scale, mean.shape + (1,) * (x.ndim - mean.ndim)
    statistics = (s.reshape(kept).astype(element_type(stash_type)) for s in (mean, 1 / deviation))
    return [y if bias is None else y + bias, *statistics]


@defines("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, /, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    wide = _stashed(x, stash_type)
    ones = g.full(x.shape[g.normalize_axis(axis, x.ndim) :], 1, wide.dtype)
    return normalization.rms_norm(wide, ones, g.zeros_like(ones), axis=axis, eps=epsilon)[0].astype(scale.dtype) * scale


@defines("LpNormalization")
def lp_normalization(x: Tensor, /, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    total = (abs(widened(x)) ** p).sum(axis, keepdims=True)
    return (widened(x) * g.where(total > 0, total, 1) ** (-1 / p)).astype(x.dtype)


@defines("LRN")
def lrn(x: Tensor, /, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    lines = (widened(x) ** 2).reshape(*x.shape[:2], -1)
    sums = g.sum_pool(lines, [size], pads=[((size - 1) // 2, size // 2)]).reshape(x.shape)
    return x * ((bias + alpha / size * sums) ** -beta).astype(x.dtype)
