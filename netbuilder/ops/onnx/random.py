"""ONNX's random operators. They draw from the trainer's random numbers, so a `seed` only picks another stream."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from netbuilder import graph as g
from netbuilder.graph import Tensor
from netbuilder.ops.fills import first_position
from netbuilder.ops.onnx.table import defines, element_type
from netbuilder.ops.registry import OpContext


def _drawn(draw: Callable[..., Tensor], like: Tensor, dtype: int, seed: float, op: OpContext) -> Tensor:
    numbers = draw(like.shape, g.random_key(op.key, int(seed)), first_position(like.shape, op))
    return numbers.astype(element_type(dtype) if dtype else like.dtype)


@defines("RandomUniformLike", data=())
def uniform_like(
    x: Tensor, /, *, dtype: int = 0, high: float = 1.0, low: float = 0.0, seed: float = 0.0, op: OpContext
) -> Tensor:
    return _drawn(g.uniform, x, dtype, seed, op) * (high - low) + low


@defines("RandomNormalLike", data=())
def normal_like(
    x: Tensor, /, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float = 0.0, op: OpContext
) -> Tensor:
    return _drawn(g.normal, x, dtype, seed, op) * scale + mean


@defines("RandomUniform")
def uniform(
    *, shape: Sequence[int] = (), dtype: int = 1, high: float = 1.0, low: float = 0.0, seed: float = 0.0, op: OpContext
) -> Tensor:
    return uniform_like(g.full(shape, 0), dtype=dtype, high=high, low=low, seed=seed, op=op)


@defines("RandomNormal")
def normal(
    *,
    shape: Sequence[int] = (),
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float = 0.0,
    op: OpContext,
) -> Tensor:
    return normal_like(g.full(shape, 0), dtype=dtype, mean=mean, scale=scale, seed=seed, op=op)


@defines("Bernoulli", data=())
def bernoulli(x: Tensor, /, *, dtype: int = 0, seed: float = 0.0, op: OpContext) -> Tensor:
    return (_drawn(g.uniform, x, 1, seed, op).astype(x.dtype) < x).astype(element_type(dtype) if dtype else x.dtype)
