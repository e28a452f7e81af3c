"""ONNX's attention, and the rotation of its queries and keys."""

from __future__ import annotations

import math

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.element_types import widened
from netbuilder.ops.fills import first_position
from netbuilder.ops.onnx.shapes import gather
from netbuilder.ops.onnx.table import defines
from netbuilder.ops.registry import OpContext


def _by_heads(x: Tensor, heads: int) -> Tensor:
    """As (batch, heads, positions, size), also if the heads lie side by side on the last axis."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise ShapeError(f"{x.shape} is neither (batch, heads, positions, size), nor a width of {heads} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(0, 2, 1, 3)


def _like(y: Tensor, x: Tensor) -> Tensor:
    """The inverse of `_by_heads`, in the type of `x`."""
    batch, heads, positions, size = y.shape
    return (y if x.ndim == 4 else y.transpose(0, 2, 1, 3).reshape(batch, positions, heads * size)).astype(x.dtype)


@defines("Attention", data=range(6))
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    /,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    dropout: float = 0.0,
    op: OpContext,
) -> list[Tensor]:
    """The softmax is never narrower than float32. `dropout` is ours, for `from_torch`: ONNX's attention has none."""
    queries, keys, values = _by_heads(q, q_num_heads), _by_heads(k, kv_num_heads), _by_heads(v, kv_num_heads)
    count, earlier = queries.shape[2], 0
    if past_key is not None and past_value is not None:
        earlier = past_key.shape[2]
        keys, values = g.concatenate([past_key, keys], 2), g.concatenate([past_value, values], 2)
    total, present = keys.shape[2], [keys, values]
    queries, keys, values = map(widened, (queries, keys, values))

    conditions, bias = [], None
    if mask is not None:
        if mask.shape[-1] != total:
            widths = [(0, 0)] * (mask.ndim - 1) + [(0, total - mask.shape[-1])]
            mask = g.pad(mask, widths, False if mask.dtype == bool else -math.inf)
        conditions, bias = ([mask], None) if mask.dtype == bool else ([], mask.astype(queries.dtype))
    places = g.arange(total, np.int64)
    ahead = places - g.arange(count, np.int64)[:, None]
    if lengths is None:
        ahead = ahead - earlier
    else:
        ends = lengths.reshape(lengths.size, 1, 1, 1)
        ahead, conditions = ahead - (ends - count), [*conditions, places < ends]
    has_scores = len(op.outputs) > 3
    # `g.attention` lines the last query up with the last key, and then skips the scores that nobody sees.
    causal = bool(is_causal) and lengths is None and not has_scores and earlier + count == total
    conditions += [ahead <= 0] if is_causal and not causal else []
    conditions += [ahead >= -left_window_size] if left_window_size >= 0 else []
    conditions += [ahead <= right_window_size] if right_window_size >= 0 else []
    seen = None
    for condition in conditions:
        seen = condition if seen is None else seen & condition

    def attend(values: Tensor, rate: float) -> Tensor:
        key, offset = (op.key, first_position((*queries.shape[:3], total), op)) if rate else (None, 0)
        return g.attention(
            queries,
            keys,
            values,
            causal=causal,
            mask=seen,
            bias=bias,
            scale=scale,
            softcap=softcap,
            dropout=rate,
            key=key,
            offset=offset,
        )

    results = [_like(attend(values, dropout if op.training else 0.0), q), *present]
    if not has_scores:
        return results
    if qk_matmul_output_mode == 3:  # The weights are what attending to an identity matrix gives.
        identity = g.equal(places, places[:, None]).astype(keys.dtype)
        return [*results, attend(g.broadcast_to(identity, (*keys.shape[:3], total)), 0.0).astype(q.dtype)]
    shared = g.gather(keys, g.arange(queries.shape[1]) // (queries.shape[1] // keys.shape[1]), 1)
    scores = queries @ shared.T * (queries.shape[3] ** -0.5 if scale is None else scale)
    if qk_matmul_output_mode > 0 and softcap:
        scores = softcap * g.tanh(scores / softcap)
    if qk_matmul_output_mode > 1:
        scores = scores if bias is None else scores + bias
        scores = scores if seen is None else g.where(seen, scores, -math.inf)
    return [*results, scores.astype(q.dtype)]


@defines("RotaryEmbedding", data=(0, 1, 2))
def rotary_embedding(
    x: Tensor,
    cosines: Tensor,
    sines: Tensor,
    positions: Tensor | None = None,
    /,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _by_heads(x, num_heads)
    size = rotary_embedding_dim or heads.shape[3]
    cos, sin = ((table if positions is None else gather(table, positions))[:, None] for table in (cosines, sines))
    if interleaved:
        a, b = heads[..., 0:size:2], heads[..., 1:size:2]
    else:
        a, b = heads[..., : size // 2], heads[..., size // 2 : size]
    turned = g.stack([a * cos - b * sin, a * sin + b * cos], 4 if interleaved else 3).reshape(*heads.shape[:3], size)
    return _like(turned if size == heads.shape[3] else g.concatenate([turned, heads[..., size:]], 3), x)
