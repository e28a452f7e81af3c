"""Operators that join tensors, and cut them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.checks import host_lengths, known_integers
from netbuilder.ops.layout import Order
from netbuilder.ops.registry import OpContext, operator
from netbuilder.ops.uses import Use


def _axis(axis: int | None, order: Order, rank: int) -> int:
    """The given axis, or else that of the channels."""
    return g.normalize_axis((1 if order.upper() == "NCHW" else -1) if axis is None else axis, rank)


@operator("Concat", "DepthConcat", outputs=2, uses=Use.MOVED)
def concat(
    x: Tensor, *others: Tensor, axis: int | None = None, add_axis: bool = False, order: Order = "NCHW"
) -> tuple[Tensor, Tensor]:
    """Joins the inputs along an axis, or along a new one. Also gives their sizes along it."""
    if axis is None and add_axis and x.ndim == 4 and order.upper() == "NHWC":
        axis = 3  # The new axis goes in front of the channels.
    axis = _axis(axis, order, x.ndim + add_axis)
    parts = [g.expand_dims(each, axis) if add_axis else each for each in (x, *others)]
    return g.concatenate(parts, axis), g.constant([part.shape[axis] for part in parts], np.int32)


@operator(
    "Split",
    "DepthSplit",
    outputs=lambda inputs, arguments: len(arguments.get("split", ())) or 1,
    differentiable=(0,),
    uses=(Use.MOVED, Use.EXACT),
)
def split_(
    x: Tensor,
    sizes: Tensor | None = None,
    *,
    axis: int | None = None,
    split: Sequence[int] = (),
    add_axis: bool = False,
    order: Order = "NCHW",
    op: OpContext,
) -> list[Tensor]:
    """Cuts an axis into one piece for each output: of the given sizes, or equal. `add_axis` removes that axis."""
    axis, count = _axis(axis, order, x.ndim), len(op.outputs)
    if sizes is not None:
        if split:
            raise ArgumentError("Give the sizes either as a second input or as the argument split.")
        split = known_integers(op, sizes, "The sizes")
    elif not split:
        if not count or x.shape[axis] % count:
            raise ShapeError(f"Axis {axis} of the shape {x.shape} does not divide into {count} equal pieces.")
        split = [x.shape[axis] // count] * count
    if len(split) != count:
        raise ShapeError(f"There are {len(split)} size(s) for {count} output(s).")
    if add_axis and (not split or any(size != 1 for size in split)):
        raise ShapeError(f"add_axis needs one output for each index of axis {axis} of the shape {x.shape}.")
    pieces = g.split(x, split, axis)
    return [piece.reshape(x.shape[:axis] + x.shape[axis + 1 :]) for piece in pieces] if add_axis else pieces


@operator("SplitByLengths", differentiable=(0,))
def split_by_lengths(
    x: Tensor,
    lengths: Tensor,
    *,
    axis: int | None = None,
    order: Order = "NCHW",
    use_scaling_lengths: bool = False,
    op: OpContext,
) -> list[Tensor]:
    """Cuts an axis so that each output gets an equal number of the segments."""
    axis, count = _axis(axis, order, x.ndim), len(op.outputs)
    known = host_lengths(op.value(lengths), op.inputs[1])
    if not count or len(known) % count:
        raise ShapeError(f"{len(known)} segment(s) do not divide among {count} output(s).")
    sizes = known.reshape(count, len(known) // count).sum(1)
    if use_scaling_lengths and sizes.any():
        sizes *= x.shape[axis] // sizes.sum()
    return g.split(x, sizes.tolist(), axis)


def _bound(position: int, size: int) -> int:
    """Caffe2 counts from behind the last element: -1 is the end."""
    return min(position, size) if position >= 0 else size + 1 + position


@operator("Slice", differentiable=(0,), uses=(Use.MOVED, Use.EXACT))
def slice_(
    x: Tensor,
    first: Tensor | None = None,
    last: Tensor | None = None,
    *,
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    op: OpContext,
) -> Tensor:
    """The part between starts and ends, which are arguments or inputs. -1 stands for the end of an axis."""
    if first is not None:
        if last is None or starts or ends:
            raise ArgumentError("Give the starts and ends either as two more inputs or as two arguments.")
        starts, ends = known_integers(op, first, "The starts"), known_integers(op, last, "The ends")
    if len(starts) != len(ends) or len(starts) > x.ndim:
        raise ShapeError(f"The starts {list(starts)} and the ends {list(ends)} do not fit the shape {x.shape}.")
    ranges = [slice(_bound(a, size), _bound(b, size)) for a, b, size in zip(starts, ends, x.shape, strict=False)]
    if not all(0 <= each.start <= each.stop for each in ranges) and x.size:
        raise ShapeError(f"No part of the shape {x.shape} lies between {list(starts)} and {list(ends)}.")
    return x[tuple(ranges)]
