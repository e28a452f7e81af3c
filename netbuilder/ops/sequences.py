"""Operators that pack sequences of unlike lengths into one tensor, and pad them."""

from __future__ import annotations

import math

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.checks import (
    bounded_lengths,
    checked_lengths,
    integers,
    per_row,
    require_at_least,
    require_rank,
    require_shape,
    require_size,
    sized,
)
from netbuilder.ops.ragged import (
    known_longest,
    known_total,
    packed_positions,
    positions_in_segments,
    starts_of,
    unpacked,
)
from netbuilder.ops.registry import OpContext, operator


def _packed(x: Tensor, lengths: Tensor, blob: str, width: int, fill: float = 0) -> tuple[Tensor, Tensor]:
    """[segments, width, ...], and where it holds a row of x."""
    require_rank(x, "The data", 1)
    places = packed_positions(checked_lengths(lengths, x.shape[0], blob), width)
    rows = g.gather(x, places)
    return g.where(per_row(places >= 0, rows), rows, fill) if fill else rows, places >= 0


@operator("PackSegments", differentiable=(1,), bags=(1,))
def pack_segments(
    lengths: Tensor,
    x: Tensor,
    *,
    max_length: int = -1,
    pad_minf: bool = False,
    return_presence_mask: bool = False,
    op: OpContext,
) -> list[Tensor]:
    """From rows to [segments, longest or `max_length`, ...], padded with 0 or -inf; perhaps also a mask."""
    width = known_longest(op, lengths, op.inputs[0]) if max_length == -1 else max_length
    fill = -math.inf if pad_minf and x.dtype.kind == "f" else 0
    return list(_packed(x, lengths, op.inputs[0], width, fill))[: 1 + return_presence_mask]


def _unpack(padded: Tensor, lengths: Tensor, blob: str, op: OpContext) -> Tensor:
    require_shape(lengths, "With one for each sequence, the lengths", padded.shape[:1])
    return unpacked(padded, bounded_lengths(lengths, padded.shape[1], blob), known_total(op, lengths, blob))


@operator("UnpackSegments", differentiable=(1,))
def unpack_segments(lengths: Tensor, x: Tensor, *, max_length: int = -1, op: OpContext) -> Tensor:
    """The inverse of PackSegments."""
    require_rank(x, "The packed data", 2)
    if max_length != -1:
        if max_length != x.shape[1]:
            raise ShapeError(f"max_length is {max_length}, but the packed data has the shape {x.shape}.")
        lengths = g.minimum(integers(lengths, "The lengths"), max_length)
    return _unpack(x, lengths, op.inputs[0], op)


@operator("LengthsPad", differentiable=(0,), bags=(0,))
def lengths_pad(x: Tensor, lengths: Tensor, *, target_length: int, padding_value: float = 0.0, op: OpContext) -> Tensor:
    """Pads each segment at its end to `target_length` rows."""
    require_size([target_length])
    lengths = bounded_lengths(lengths, min(target_length, 2**31 - 1), op.inputs[1])
    packed, _ = _packed(x, lengths, op.inputs[1], target_length, padding_value)
    return packed.reshape(lengths.size * target_length, *x.shape[1:])


@operator("PackRNNSequence", differentiable=(0,))
def pack_rnn_sequence(x: Tensor, lengths: Tensor, *, op: OpContext) -> Tensor:
    """From rows to [time, sequences, ...], padded with zeros."""
    packed, _ = _packed(x, lengths, op.inputs[1], known_longest(op, lengths, op.inputs[1]))
    return g.moveaxis(packed, 0, 1)


@operator("UnpackRNNSequence", differentiable=(0,))
def unpack_rnn_sequence(x: Tensor, lengths: Tensor, *, op: OpContext) -> Tensor:
    """The inverse of PackRNNSequence."""
    require_rank(x, "The packed data", 2)
    return _unpack(g.moveaxis(x, 0, 1), lengths, op.inputs[1], op)


def _steps_and_lengths(x: Tensor, lengths: Tensor, op: OpContext) -> tuple[Tensor, Tensor]:
    """A column of the time steps of [time, sequences, features], and a row of the guarded lengths."""
    require_rank(x, "The data", 3, 3)
    require_shape(lengths, "With one for each sequence, the lengths", x.shape[1:2])
    return g.arange(x.shape[0])[:, None], bounded_lengths(lengths, x.shape[0], op.inputs[1]).astype(np.int32)


@operator("ReversePackedSegs", differentiable=(0,))
def reverse_packed_segments(x: Tensor, lengths: Tensor, *, op: OpContext) -> Tensor:
    """Reverses each sequence of [time, sequences, features] within its length."""
    steps, lengths = _steps_and_lengths(x, lengths, op)
    time, batch, features = x.shape
    places = g.where(steps < lengths, lengths - 1 - steps, steps) * batch + g.arange(batch)

    def reverse(values: Tensor) -> Tensor:
        return g.gather(values.reshape(time * batch, features), places)

    return g.custom_gradient(reverse(x), [x], lambda dy: [reverse(dy)])


@operator("VariableLengthSequencePadding", differentiable=(0,))
def variable_length_sequence_padding(x: Tensor, lengths: Tensor, *, op: OpContext) -> Tensor:
    """Zeroes each sequence of [time, sequences, features] beyond its length."""
    steps, lengths = _steps_and_lengths(x, lengths, op)
    return g.where((steps < lengths)[..., None], x, 0)


def _widths(start: int, end: int) -> tuple[int, int]:
    require_at_least(0, padding_width=start)
    before, after = require_size((start, start if end < 0 else end))
    return before, after


def _segments(x: Tensor, lengths: Tensor | None, shortest: int, op: OpContext) -> Tensor:
    """The guarded lengths; without any, all rows are one segment."""
    require_rank(x, "The data", 1)
    rows, segments = x.shape[0], 1 if lengths is None else lengths.size
    if rows < shortest * segments:
        raise ShapeError(f"{rows} row(s) cannot hold {segments} segment(s) with {shortest} row(s) of padding each.")
    if lengths is None:
        return g.constant([rows], np.int32)
    return checked_lengths(bounded_lengths(lengths, rows, op.inputs[1], shortest), rows, op.inputs[1])


@operator("AddPadding", differentiable=(0, 2, 3))
def add_padding(
    x: Tensor,
    lengths: Tensor | None = None,
    start_row: Tensor | None = None,
    end_row: Tensor | None = None,
    *,
    padding_width: int = 1,
    end_padding_width: int = -1,
    op: OpContext,
) -> tuple[Tensor, Tensor]:
    """Puts zeros, or the given rows, before and after each segment. Also gives the new lengths."""
    before, after = _widths(padding_width, end_padding_width)
    lengths = _segments(x, lengths, 0, op)
    padded, total = lengths + (before + after), x.shape[0] + lengths.size * (before + after)
    owners, places = g.segment_ids(padded, total), positions_in_segments(padded, total) - before
    is_end = places >= g.gather(lengths, owners)
    y = g.gather(x, g.where((places < 0) | is_end, -1, g.gather(starts_of(lengths), owners) + places))
    if start_row is not None:
        first, last = (
            sized(row, "A row of padding", *x.shape[1:])
            for row in (start_row, start_row if end_row is None else end_row)
        )
        y = g.where(per_row(places < 0, y), first, g.where(per_row(is_end, y), last, y))
    return y, padded


@operator("RemovePadding", differentiable=(0,))
def remove_padding(
    x: Tensor, lengths: Tensor | None = None, *, padding_width: int = 1, end_padding_width: int = -1, op: OpContext
) -> tuple[Tensor, Tensor]:
    """Drops rows at both ends of each segment. Also gives the new lengths."""
    before, after = _widths(padding_width, end_padding_width)
    lengths = _segments(x, lengths, before + after, op)
    inner, total = lengths - (before + after), x.shape[0] - lengths.size * (before + after)
    skipped = g.segment_ids(inner, total) * (before + after) + before
    return g.gather(x, g.arange(total) + skipped), inner


@operator("GatherPadding", differentiable=(0,))
def gather_padding(
    x: Tensor, lengths: Tensor | None = None, *, padding_width: int = 1, end_padding_width: int = -1, op: OpContext
) -> list[Tensor]:
    """The sum of the rows of padding; with two outputs, of those before and of those after the segments."""
    before, after = _widths(padding_width, end_padding_width)
    lengths = _segments(x, lengths, before + after, op)
    starts, ends = (
        g.gather(x, first[:, None] + g.arange(width, first.dtype)).sum([0, 1])
        for first, width in ((starts_of(lengths), before), (g.cumsum(lengths) - after, after))
    )
    return [starts, ends] if len(op.outputs) > 1 else [starts + ends]
