"""Scaled dot-product attention. It is written in plain primitives; the compiler keeps its scores out of memory."""

from __future__ import annotations

import math

import numpy as np

from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.graph.autodiff import custom_gradient
from netbuilder.graph.elementwise import exp, maximum, tanh, where
from netbuilder.graph.random import uniform
from netbuilder.graph.sources import arange, constant, full
from netbuilder.graph.tensor import Shape, Tensor
from netbuilder.graph.views import broadcast_to


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    key: Tensor | None = None,
    offset: Tensor | int = 0,
) -> Tensor:
    """softmax(scale * queries @ keys.T + bias) @ values, in the shape (..., heads, queries, value size).

    A query that sees no key gives zeros.

    Args:
        queries: (..., heads, queries, size).
        keys: (..., key heads, keys, size). With fewer heads, each serves a run of heads / key heads query heads.
        values: (..., key heads, keys, value size).
        causal: The last query sees all keys, and each query before it one key fewer. So cached keys come first.
        mask: True where a query may see a key. It broadcasts to (..., heads, queries, keys), and so does `bias`.
        scale: By default 1 / sqrt(size).
        softcap: Squashes the scaled scores to softcap * tanh(scores / softcap), before the bias.
        dropout: The share of the weights that is zeroed; the others are scaled up. It draws `uniform` numbers in the
            shape of the scores, from `key` and `offset`.

        q, k, v = (x.reshape(batch, time, heads, -1).transpose(0, 2, 1, 3) for x in (q, k, v))
        y = attention(q, k, v, causal=True).transpose(0, 2, 1, 3).reshape(batch, time, -1)
    """
    _require_heads(queries, keys, values)
    if not 0 <= dropout < 1:
        raise ArgumentError(f"dropout must be at least 0 and below 1, not {dropout}.")
    *outer, heads, count, size = queries.shape
    key_heads, key_count, _ = keys.shape[-3:]
    shape, result_shape = (*outer, heads, count, key_count), (*outer, heads, count, values.shape[-1])
    if not math.prod(shape):
        return full(result_shape, 0, queries.dtype)
    if heads != key_heads:
        queries = queries.reshape(*outer, key_heads, heads // key_heads, count, size)
        keys, values = keys[..., None, :, :], values[..., None, :, :]
    scores = queries @ keys.T * (max(int(size), 1) ** -0.5 if scale is None else scale)
    if softcap:
        scores = tanh(scores * (1 / softcap)) * softcap
    if bias is not None:
        scores = scores + _like_scores("bias", bias, shape, scores)
    if mask is not None:
        scores = where(_like_scores("mask", mask, shape, scores), scores, -math.inf)
    if causal:
        is_seen = arange(key_count) <= (arange(count) + (key_count - count))[:, None]
        scores = where(is_seen, scores, -math.inf)
    weights = _weights(scores)
    if dropout:
        if key is None:
            raise ArgumentError("dropout needs a key to draw from. Give it one of random_key().")
        kept = uniform(scores.shape, key, offset) >= dropout
        weights = weights * where(kept, constant(1 / (1 - dropout), weights.dtype), 0)
    return (weights @ values).reshape(result_shape)


def _require_heads(queries: Tensor, keys: Tensor, values: Tensor) -> None:
    fits = queries.ndim == keys.ndim == values.ndim >= 3 and queries.shape[:-3] == keys.shape[:-3]
    if not fits or queries.shape[-1] != keys.shape[-1] or keys.shape[:-1] != values.shape[:-1]:
        raise ShapeError(
            f"attention cannot take queries {queries.shape}, keys {keys.shape} and values {values.shape}. Each must be "
            "(..., heads, positions, size); keys need the size of the queries, and values one row for each key."
        )
    heads, key_heads = queries.shape[-3], keys.shape[-3]
    if heads != key_heads and (not key_heads or heads % key_heads):
        raise ShapeError(f"{heads} heads of queries cannot be shared out among {key_heads} heads of keys")


def _like_scores(name: str, x: Tensor, shape: Shape, scores: Tensor) -> Tensor:
    try:
        return broadcast_to(x, shape).reshape(scores.shape)
    except ShapeError as error:
        raise ShapeError(f"the {name} {x.shape} does not broadcast to (..., heads, queries, keys), {shape}") from error


def _weights(scores: Tensor) -> Tensor:
    """The softmax of each row, or zeros where all of it is -inf. Any other row's powers add up to 1 or more."""
    powers = exp(scores - maximum(scores.max(-1, keepdims=True), np.finfo(scores.dtype).min))

    def backward(dy: Tensor) -> list[Tensor]:
        return [weights * (dy - (dy * weights).sum(-1, keepdims=True))]

    weights = custom_gradient(powers * (1 / maximum(powers.sum(-1, keepdims=True), 1)), [scores], backward)
    return weights
