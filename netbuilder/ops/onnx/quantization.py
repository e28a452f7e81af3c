"""ONNX's operators on quantized numbers: x = (code - zero point) * scale."""

from __future__ import annotations

import numpy as np

from netbuilder import graph as g
from netbuilder.graph import Tensor
from netbuilder.ops.element_types import widened
from netbuilder.ops.onnx.table import defines, element_type


def _spread(x: Tensor, like: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, which holds for the tensor, for each index along `axis`, or for each block."""
    if x.size == 1:
        return x.reshape(())
    axis = g.normalize_axis(axis, like.ndim)
    if block_size:
        return g.gather(x, g.arange(like.shape[axis]) // block_size, axis)
    return x.reshape(x.size, *[1] * (like.ndim - 1 - axis))


@defines("QuantizeLinear", data=())
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    /,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = element_type(output_dtype or 2) if zero is None else zero.dtype
    step = widened(_spread(scale, x, axis, block_size))
    level = g.rint(x.astype(step.dtype) / step)
    level = level if zero is None else level + _spread(zero, x, axis, block_size).astype(step.dtype)
    return g.clip(level, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


@defines("DequantizeLinear", data=())
def dequantize_linear(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, /, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    step = widened(_spread(scale, x, axis, block_size))
    level = x.astype(step.dtype)
    if zero is not None and (not zero.is_static or g.evaluate([zero])[0].any()):
        level = level - _spread(zero, x, axis, block_size).astype(step.dtype)
    return (level * step).astype(element_type(output_dtype) if output_dtype else scale.dtype)


@defines("DynamicQuantizeLinear", data=())
def dynamic_quantize_linear(x: Tensor, /) -> list[Tensor]:
    low, high = g.minimum(x.min(), 0), g.maximum(x.max(), 0)
    scale = g.where(g.equal(low, high), 1, (high - low) / 255)
    zero = g.clip(g.rint(-low / scale), 0, 255).astype(np.uint8)
    return [quantize_linear(x, scale, zero), scale, zero]


@defines("MatMulInteger", data=())
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None, /) -> Tensor:
    """float64 holds every sum exactly."""
    left, right = a.astype(np.float64), b.astype(np.float64)
    if a_zero is not None:
        left = left - (a_zero[:, None] if a_zero.ndim == 1 else a_zero).astype(np.float64)
    return (left @ (right if b_zero is None else right - b_zero.astype(np.float64))).astype(np.int32)
