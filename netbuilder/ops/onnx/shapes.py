"""ONNX's operators that make, rearrange or pick elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError
from netbuilder.graph import Tensor
from netbuilder.graph.sizes import value_at_hand
from netbuilder.graph.sources import tabulate
from netbuilder.graph.views import scalar_value
from netbuilder.limits import reserve
from netbuilder.ops.checks import range_length
from netbuilder.ops.onnx.table import defines, element_type, integers, numbers
from netbuilder.ops.registry import OpContext


@defines("Constant")
def constant(*, value: Any, dims: Sequence[int], to: int) -> Tensor:
    """The importer turns each way to give a value into its bytes, sizes and type."""
    return g.constant(np.asarray(value, np.uint8).view(element_type(to)).reshape(dims))


@defines("ConstantOfShape", data=())
def constant_of_shape(
    sizes: Tensor, /, *, value: Any = (0, 0, 0, 0), dims: Sequence[int] = (), to: int = 1, op: OpContext
) -> Tensor:
    return g.broadcast_to(constant(value=value, dims=dims, to=to).reshape(()), integers(op, sizes))


@defines("Shape", data=())
def shape(x: Tensor, /, start: int = 0, end: int | None = None) -> Tensor:
    return g.constant(x.shape[start:end], np.int64)


@defines("Size", data=())
def size(x: Tensor, /) -> Tensor:
    return g.constant(x.size, np.int64)


@defines("Range", data=())
def arange(start: Tensor, limit: Tensor, delta: Tensor, /, *, stash_type: int = 1, op: OpContext) -> Tensor:
    """It is computed in 64 bits, whatever `stash_type` says."""
    (first,), (last,), (step,) = (numbers(op, x) for x in (start, limit, delta))
    count = range_length(first, last, step, ArgumentError)
    counter = g.arange(count, np.float64 if start.dtype.kind == "f" else np.int64)
    return (counter * step + first).astype(start.dtype)


@defines("Reshape", data=(0,))
def reshape(x: Tensor, sizes: Tensor, /, *, allowzero: int = 0, op: OpContext) -> Tensor:
    wanted = integers(op, sizes)
    return x.reshape([x.shape[i] if n == 0 and not allowzero and i < x.ndim else n for i, n in enumerate(wanted)])


@defines("Flatten")
def flatten(x: Tensor, /, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@defines("Squeeze", data=(0,))
def squeeze(x: Tensor, /, axes: Any = None, *, op: OpContext) -> Tensor:
    dropped = [g.normalize_axis(axis, x.ndim) for axis in integers(op, axes)]
    return x.reshape([n for axis, n in enumerate(x.shape) if (n != 1 if axes is None else axis not in dropped)])


@defines("Unsqueeze", data=(0,))
def unsqueeze(x: Tensor, /, axes: Any, *, op: OpContext) -> Tensor:
    added = integers(op, axes)
    for axis in sorted([g.normalize_axis(axis, x.ndim + len(added)) for axis in added]):
        x = g.expand_dims(x, axis)
    return x


@defines("Transpose")
def transpose(x: Tensor, /, perm: Sequence[int] | None = None) -> Tensor:
    return g.transpose(x, perm)


@defines("Expand", data=(0,))
def expand(x: Tensor, sizes: Tensor, /, *, op: OpContext) -> Tensor:
    return g.broadcast_to(x, g.broadcast_shapes(x.shape, tuple(integers(op, sizes))))


@defines("Tile", data=(0,))
def tile(x: Tensor, repeats: Tensor, /, *, op: OpContext) -> Tensor:
    pairs = list(zip(integers(op, repeats), x.shape, strict=True))
    spread = g.broadcast_to(x.reshape([n for _, size in pairs for n in (1, size)]), [n for pair in pairs for n in pair])
    return spread.reshape([count * size for count, size in pairs])


@defines("Concat")
def concat(first: Tensor, /, *rest: Tensor, axis: int) -> Tensor:
    return g.concatenate([first, *rest], axis)


@defines("Split", data=(0,))
def split(x: Tensor, /, split: Any = None, *, axis: int = 0, num_outputs: int = 0, op: OpContext) -> list[Tensor]:
    total, count = x.shape[g.normalize_axis(axis, x.ndim)], len(op.outputs)
    if num_outputs not in (0, count):
        raise ArgumentError(f"num_outputs is {num_outputs}, but there are {count} outputs")
    each = -(-total // count)
    return g.split(x, integers(op, split) or [max(0, min(each, total - i * each)) for i in range(count)], axis)


@defines("Slice", data=(0,))
def slice_(x: Tensor, /, starts: Any, ends: Any, axes: Any = None, steps: Any = None, *, op: OpContext) -> Tensor:
    firsts = integers(op, starts)
    along, strides = integers(op, axes) or range(len(firsts)), integers(op, steps) or [1] * len(firsts)
    for axis, first, end, step in zip(along, firsts, integers(op, ends), strides, strict=True):
        x = g.slice_axis(x, axis, max(first, -x.shape[g.normalize_axis(axis, x.ndim)]), end, step)
    return x


def wrapped(indices: Tensor, count: int) -> Tensor:
    """Checked indices into an axis of `count` elements. Negative ones count from its end."""
    message = f"the index {{value}} at {{index}} is outside an axis of {count} elements"
    checked = g.check(indices, (indices >= -count) & (indices < count), message)
    return g.where(checked < 0, checked + count, checked)


@defines("Gather", data=(0,))
def gather(x: Tensor, indices: Tensor, /, axis: int = 0) -> Tensor:
    axis, place = g.normalize_axis(axis, x.ndim), None if indices.ndim else scalar_value(indices)
    if axis and place in (0, -1) and x.shape[axis]:  # As a slice, `hidden[:, 0]` lets the compiler leave out the rest.
        return x[(slice(None),) * axis + (place,)]
    return g.gather(x, wrapped(indices, x.shape[axis]), axis)


@defines("GatherElements", data=(0,))
def gather_elements(x: Tensor, indices: Tensor, /, axis: int = 0) -> Tensor:
    axis = g.normalize_axis(axis, x.ndim)
    x = x[tuple(slice(None if a == axis else n) for a, n in enumerate(indices.shape))]
    return g.take_along_axis(x, wrapped(indices, x.shape[axis]), axis)


@defines("Trilu", data=(0,))
def trilu(x: Tensor, k: Tensor | None = None, /, upper: int = 1) -> Tensor:
    rows, columns = (g.arange(n, np.int64) for n in x.shape[-2:])
    distance = columns - rows[:, None] - (0 if k is None else k.reshape(()))
    return g.where(distance >= 0 if upper else distance <= 0, x, 0)


@defines("Pad", data=(0, 2))
def pad(
    x: Tensor,
    /,
    pads: Any,
    value: Any = None,
    axes: Any = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
    op: OpContext,
) -> Tensor:
    widths, along = integers(op, pads), integers(op, axes) or range(x.ndim)
    fill = value.reshape(()) if isinstance(value, Tensor) else value
    for axis, before, after in zip(along, widths[: len(along)], widths[len(along) :], strict=True):
        axis = g.normalize_axis(axis, x.ndim)
        if mode == "constant":
            around = [(max(0, before), max(0, after)) if a == axis else (0, 0) for a in range(x.ndim)]
            is_old = g.pad(g.full(x.shape, True, bool), around)
            x = _cropped(
                g.pad(x, around) if fill is None else g.where(is_old, g.pad(x, around), fill), axis, before, after
            )
            continue
        x = _cropped(x, axis, before, after)
        if any(added := (max(0, before), max(0, after))):
            length = x.shape[axis] + sum(added)
            reserve(8 * value_at_hand(length), "A padded axis")
            x = g.gather(x, tabulate(_padded_places, (x.shape[axis], *added, mode), (length,), np.int64), axis)
    return x


def _padded_places(size: int, before: int, after: int, mode: Any) -> np.ndarray:
    return np.pad(np.arange(size), (before, after), mode)


def _cropped(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    """Negative pads cut."""
    return g.slice_axis(x, axis, max(0, -before), max(0, x.shape[axis] + min(0, after)))


@defines("DepthToSpace")
def depth_to_space(x: Tensor, /, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    (n, c, h, w), b = x.shape, blocksize
    if mode == "DCR":
        return x.reshape(n, b, b, -1, h, w).transpose(0, 3, 4, 1, 5, 2).reshape(n, c // b**2, h * b, w * b)
    return x.reshape(n, -1, b, b, h, w).transpose(0, 1, 4, 2, 5, 3).reshape(n, c // b**2, h * b, w * b)


@defines("SpaceToDepth")
def space_to_depth(x: Tensor, /, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    (n, c, h, w), b = x.shape, blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return x.reshape(n, c, h // b, b, w // b, b).transpose(order).reshape(n, c * b * b, h // b, w // b)
