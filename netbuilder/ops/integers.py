"""Weights and activations as small whole numbers times a scale. `compression.export` writes these operators.

They are plain arithmetic on floats. The compiler finds the whole numbers in it, and multiplies those.
"""

from __future__ import annotations

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.checks import require_floats
from netbuilder.ops.registry import operator

DEQUANTIZE = "DequantizeWeights"
QUANTIZE = "QuantizeActivations"


@operator(DEQUANTIZE, differentiable=(1,))
def dequantize_weights(codes: Tensor, scale: Tensor, *, axis: int = 0, limit: int = 128) -> Tensor:
    """int8 codes times one scale, or one for each index along `axis`. A `limit` on their size allows faster sums."""
    require_floats(scale)
    axis = g.normalize_axis(axis, codes.ndim)
    if codes.dtype != np.int8 or scale.shape not in ((), (codes.shape[axis],)) or not 0 < limit <= 128:
        raise ShapeError(f"It takes int8 codes up to a limit of 1 to 128, and a scale for each index of axis {axis}.")
    codes = g.clip(codes, -limit, limit) if limit < 128 else codes
    return codes.astype(scale.dtype) * scale.reshape(scale.size, *[1] * (codes.ndim - 1 - axis))


def grid(low: Tensor, high: Tensor, top: Tensor | int) -> tuple[Tensor, Tensor]:
    """The scale and the code of zero, for codes from 0 to `top` that span `low`, `high` and zero itself."""
    low, high = g.minimum(low, 0), g.maximum(high, 0)
    scale = g.where(high - low < 1e-30, 1, (high - low) / top)
    return scale, g.rint(-low / scale)


def own_grid(x: Tensor, axis: int, top: Tensor | int) -> tuple[Tensor, Tensor]:
    """The `grid` of each row of `x`, which is all its axes from `axis` on."""
    axes = range(g.normalize_axis(axis, x.ndim), x.ndim)
    return grid(x.min(axes, keepdims=True), x.max(axes, keepdims=True), top)


@operator(QUANTIZE, differentiable=False)
def quantize_activations(x: Tensor, *, top: int, scale: float | None = None, zero: int = 0, axis: int = -1) -> Tensor:
    """Rounds to (code - zero) * scale, for codes from 0 to `top`. Without a `scale`, each row gets its own grid."""
    require_floats(x)
    if not (0 <= zero <= top <= 255 and top and (scale is None or scale > 0)):
        raise ArgumentError(f"It needs 0 <= zero <= top <= 255 and a positive scale, not {zero}, {top} and {scale}.")
    if not x.size:
        return x
    step, middle = own_grid(x, axis, top) if scale is None else (g.constant(n, x.dtype) for n in (scale, zero))
    return (g.clip(g.rint(x * (1 / step)) + middle, 0, top) + -middle) * step
