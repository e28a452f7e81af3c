"""Attention and recurrent layers on sequences of the shape (batch, time, width), after their inputs' projections."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.checks import bounded_lengths, require_floats, require_rank, require_shape
from netbuilder.ops.fills import first_position
from netbuilder.ops.registry import OpContext, operator
from netbuilder.ops.uses import Use

ROPE_BASE = 10000.0


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From (batch, time, width) to (batch, heads, time, width / heads)."""
    require_rank(x, "A sequence, as (batch, time, width),", 3, 3)
    if heads < 1 or x.shape[2] % heads:
        raise ShapeError(f"a width of {x.shape[2]} does not divide into {heads} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(0, 2, 1, 3)


def joined_heads(x: Tensor) -> Tensor:
    batch, heads, time, size = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, time, heads * size)


def rotated(x: Tensor, heads: int, start: Tensor | int = 0) -> Tensor:
    """Rotary positions for (batch, time, width), whose first step has the position `start`."""
    batch, _, time, size = split_heads(x, heads).shape
    if size % 2:
        raise ShapeError(f"rope turns pairs of elements, so it needs heads of an even size, not {size}")
    speeds = g.constant(ROPE_BASE ** -(np.arange(size // 2) / (size // 2)), x.dtype)
    angles = (g.arange(time) + start).astype(x.dtype).reshape(time, 1, 1, 1) * speeds
    halves = x.reshape(batch, time, heads, 2, size // 2)
    signs = g.constant([[-1], [1]], x.dtype)
    return (halves * g.cos(angles) + g.flip(halves, 3) * (g.sin(angles) * signs)).reshape(x.shape)


def key_mask(mask: Tensor, keys: Tensor) -> Tensor:
    """Booleans of the shape (batch, keys)."""
    require_shape(mask, "The mask, as (batch, keys),", keys.shape[:2])
    if mask.dtype == bool:
        return mask
    message = "the mask has {value} at position {index}, but must be 1 for a real token and 0 for padding"
    return g.check(g.not_equal(mask, 0), g.equal(mask, 0) | g.equal(mask, 1), message, mask)


@operator("BrewAttention", differentiable=(0, 1, 2), uses=Use.EXACT)
def multi_head_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    *,
    heads: int,
    kv_heads: int | None = None,
    causal: bool = False,
    rope: bool = False,
    dropout: float = 0.0,
    op: OpContext,
) -> Tensor:
    """What `brew.attention` does between its projections. With `causal`, query i sees the keys up to i."""
    kv_heads = heads if kv_heads is None else kv_heads
    if not 0 <= dropout < 1:
        raise ArgumentError(f"dropout must be at least 0 and below 1, not {dropout}.")
    if rope:
        queries, keys = rotated(queries, heads), rotated(keys, kv_heads)
    q, k, v = split_heads(queries, heads), split_heads(keys, kv_heads), split_heads(values, kv_heads)
    seen = None if mask is None else key_mask(mask, keys)[:, None, None]
    if causal and q.shape[2] != k.shape[2]:
        earlier = g.arange(k.shape[2]) <= g.arange(q.shape[2])[:, None]
        seen, causal = earlier if seen is None else seen & earlier, False
    draws: dict[str, Any] = {}
    if dropout and op.training:
        draws = {"dropout": dropout, "key": op.key, "offset": first_position((*q.shape[:3], k.shape[2]), op)}
    return joined_heads(g.attention(q, k, v, causal=causal, mask=seen, **draws))


def _lstm_step(given: Tensor, fed_back: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
    admit, keep, candidate, emit = g.split(given + fed_back, [hidden.shape[1]] * 4, 1)
    cell = g.sigmoid(keep) * cell + g.sigmoid(admit) * g.tanh(candidate)
    return [g.sigmoid(emit) * g.tanh(cell), cell]


def _gru_step(given: Tensor, fed_back: Tensor, hidden: Tensor) -> list[Tensor]:
    x, h = (g.split(each, [hidden.shape[1]] * 3, 1) for each in (given, fed_back))
    reset, keep = g.sigmoid(x[0] + h[0]), g.sigmoid(x[1] + h[1])
    candidate = g.tanh(x[2] + reset * h[2])
    return [candidate + keep * (hidden - candidate)]


@dataclass(frozen=True)
class Cell:
    """One step of a recurrent layer. The first of its states is its output."""

    step: Callable[..., list[Tensor]]
    gates: int
    states: int

    def run(
        self,
        given: Tensor,
        weight: Tensor,
        bias: Tensor,
        start: Sequence[Tensor],
        is_real: Tensor | None = None,
        reverse: bool = False,
    ) -> tuple[list[Tensor], Tensor]:
        """The last states and all outputs. Steps that are not real, by (time, batch, 1), are passed over."""

        def step(*tensors: Tensor) -> list[Tensor]:
            before, (row, *real) = tensors[: self.states], tensors[self.states :]
            after = self.step(row, before[0] @ weight.T + bias, *before)
            if not real:
                return [*after, after[0]]
            kept = [g.where(real[0], new, old) for new, old in zip(after, before, strict=True)]
            return [*kept, g.where(real[0], after[0], 0)]

        sequences = [given.transpose(1, 0, 2), *([] if is_real is None else [is_real])]
        last, (outputs,) = g.scan(step, start, sequences, reverse)
        return last, outputs.transpose(1, 0, 2)


CELLS = {"lstm": Cell(_lstm_step, gates=4, states=2), "gru": Cell(_gru_step, gates=3, states=1)}


@operator("BrewRecurrence", differentiable=(0, 1, 2))
def recurrent_layer(
    given: Tensor,
    weight: Tensor,
    bias: Tensor,
    lengths: Tensor | None = None,
    *,
    cell: Literal["lstm", "gru"],
    reverse: bool = False,
    op: OpContext,
) -> Tensor:
    """One direction of a layer of `brew.lstm` or `brew.gru`, from the input's share of the gates at each step."""
    require_floats(given)
    require_rank(given, "A sequence, as (batch, time, width),", 3, 3)
    batch, time, width = given.shape
    units = width // CELLS[cell].gates
    require_shape(weight, "The recurrent weight", (CELLS[cell].gates * units, units))
    is_real = None
    if lengths is not None:
        require_shape(lengths, f"With one length for each row, {op.inputs[3]!r}", (batch,))
        lengths = bounded_lengths(lengths, time, op.inputs[3]).astype(np.int32)
        is_real = (g.arange(time)[:, None] < lengths)[..., None]
    start = [g.full((batch, units), 0, given.dtype)] * CELLS[cell].states
    return CELLS[cell].run(given, weight, bias, start, is_real, reverse)[1]
