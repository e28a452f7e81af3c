"""Operators that make a tensor from nothing: constants, ranges and random numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, DataError, ShapeError
from netbuilder.graph import Shape, Tensor
from netbuilder.limits import reserve
from netbuilder.ops.checks import (
    Value,
    integers,
    known_integer,
    known_integers,
    known_numbers,
    range_length,
    require_at_least,
    require_rank,
    require_size,
    sized,
)
from netbuilder.ops.element_types import element_type
from netbuilder.ops.registry import OpContext, operator
from netbuilder.ops.signatures import argument_group
from netbuilder.ops.uses import Use


@dataclass
class Extent:
    """The arguments that say what shape to fill."""

    shape: int | Sequence[int] = ()
    extra_shape: Sequence[int] = ()
    input_as_shape: bool = False

    def of(self, like: Value | None, op: OpContext) -> Shape:
        if isinstance(self.shape, int):
            raise ArgumentError(f"shape must be a list, such as [{self.shape}].")
        if like is None:
            if self.extra_shape or self.input_as_shape:
                raise ArgumentError("extra_shape and input_as_shape need an input. Without one, give shape.")
            return require_size(self.shape)
        if self.shape:
            raise ArgumentError("The shape comes from the input or from the argument shape, not from both.")
        if not self.input_as_shape:
            return require_size((*like.shape, *self.extra_shape))
        require_rank(like, "With input_as_shape, the input", 1, 1)
        sizes = known_integers(op, like, "Sizes") if isinstance(like, Tensor) else integers(like, "Sizes").tolist()
        return require_size((*sizes, *self.extra_shape))


def fill(*names: str, host: bool = False, values: Use = Use.FLOATS) -> Any:
    """Register a body that receives its shape as an `Extent`. `values` is the use of the inputs after the first."""
    register = operator(*names, differentiable=False, host=host, ignored=("run_once",), uses=(Use.SHAPE, values))
    return lambda body: register(argument_group("extent", Extent)(body))


def _scalar(value: float | None, dtype: int | None) -> Tensor:
    """As in Caffe2, a whole number without a dtype is int64."""
    if dtype is None:
        return g.constant(value or 0, np.int64 if isinstance(value, int) else np.float32)
    return g.constant(_exactly(value or 0, element_type(dtype)), element_type(dtype))


def _exactly(values: Any, dtype: np.dtype) -> np.ndarray:
    """`values` in `dtype`, unless that would change a whole number or drop a fraction."""
    given = np.asarray(values)
    if given.dtype.kind not in "fiub":
        raise ArgumentError(f"Expected numbers, not {values!r:.60}.")
    with np.errstate(all="ignore"):
        converted = given.astype(dtype)
    if dtype.kind in "iu" and (converted != given).any():
        raise ArgumentError(f"The value {given[converted != given].flat[0]} does not fit in {dtype}.")
    return converted


@fill("ConstantFill", values=Use.CONVERTED)
def constant_fill(
    like: Tensor | None = None,
    fill_value: Tensor | None = None,
    *,
    value: int | float | None = None,
    dtype: int | None = None,
    extent: Extent,
    op: OpContext,
) -> Tensor:
    """One value everywhere: the argument `value`, or the second input."""
    scalar = _scalar(int(value) if isinstance(value, bool) else value, dtype)
    if fill_value is not None:
        scalar = sized(fill_value, "The value").astype(fill_value.dtype if dtype is None else scalar.dtype)
    return g.broadcast_to(scalar, extent.of(like, op))


@fill("Float16ConstantFill")
def float16_constant_fill(*, value: float = 0.0, extent: Extent, op: OpContext) -> Tensor:
    """One float16 value everywhere."""
    return g.full(extent.of(None, op), value, np.float16)


@fill("DiagonalFill")
def diagonal_fill(
    like: Tensor | None = None,
    *,
    value: int | float | None = None,
    dtype: int | None = None,
    extent: Extent,
    op: OpContext,
) -> Tensor:
    """`value` on the diagonal and zero elsewhere. In a tall matrix the diagonal starts again."""
    shape = extent.of(like, op)
    if len(shape) < 2 or (len(shape) > 2 and len(set(shape)) > 1):
        raise ShapeError(f"A diagonal needs a matrix, or more dimensions of one size, not the shape {shape}.")
    step = sum(shape[-1] ** power for power in range(len(shape)))
    return g.where(g.equal(g.arange(math.prod(shape)) % step, 0), _scalar(value, dtype), 0).reshape(shape)


@fill("RangeFill")
def range_fill(like: Tensor | None = None, *, extent: Extent, op: OpContext) -> Tensor:
    """0, 1, 2, ... as floats."""
    shape = extent.of(like, op)
    return g.arange(math.prod(shape), np.float32).reshape(shape)


@operator("Range", differentiable=False, uses=Use.EXACT)
def range_(first: Tensor, second: Tensor | None = None, step: Tensor | None = None, *, op: OpContext) -> Tensor:
    """Like `numpy.arange`: the inputs are stop, or start, stop and perhaps step."""
    given = [known_numbers(op, sized(x, "Each input"))[0] for x in (first, second, step) if x is not None]
    start, stop, stride = (0, *given, 1) if second is None else (*given, 1)[:3]
    (count,) = require_size([range_length(start, stop, stride, DataError)])
    return g.arange(count, first.dtype) * stride + start


_GIVEN_TYPES = {
    "GivenTensorFill": np.float32,
    "GivenTensorDoubleFill": np.float64,
    "GivenTensorIntFill": np.int32,
    "GivenTensorInt16Fill": np.int16,
    "GivenTensorInt64Fill": np.int64,
    "GivenTensorBoolFill": np.bool_,
}


def _shaped(values: np.ndarray, shape: Shape) -> np.ndarray:
    if values.size != math.prod(shape):
        raise ShapeError(f"The shape {shape} needs {math.prod(shape)} value(s), but {values.size} were given.")
    return values.reshape(shape)


@fill(*_GIVEN_TYPES)
def given_tensor_fill(
    like: Tensor | None = None, *, values: Any = (), dtype: int | None = None, extent: Extent, op: OpContext
) -> Tensor:
    """The given values, in row-major order."""
    element = np.dtype(_GIVEN_TYPES[op.type]) if dtype is None else element_type(dtype)
    return g.constant(_shaped(_exactly(values, element), extent.of(like, op)))


@fill("GivenTensorStringFill", host=True)
def given_strings(
    like: np.ndarray | None = None, *, values: Sequence[bytes] = (), extent: Extent, op: OpContext
) -> np.ndarray:
    """The given strings, as an array of bytes objects."""
    return _shaped(np.array(values, object), extent.of(like, op))


@operator("GivenTensorByteStringToUInt8Fill", differentiable=False, ignored=("dtype",), uses=Use.SHAPE)
@argument_group("extent", Extent)
def given_bytes(like: Tensor | None = None, *, values: Sequence[bytes], extent: Extent, op: OpContext) -> Tensor:
    """The bytes of the given string."""
    return g.constant(_shaped(np.frombuffer(b"".join(values), np.uint8), extent.of(like, op)))


def _uniform(shape: Shape, low: Tensor | float, high: Tensor | float, op: OpContext) -> Tensor:
    return g.uniform(shape, op.key, first_position(shape, op)) * (high - low) + low


def first_position(shape: Shape, op: OpContext) -> Tensor | int:
    """Where this batch's draws start, so that they do not depend on how the global batch is shared out."""
    return op.first_row * math.prod(shape[1:])


def _require_ordered(low: float, high: float) -> None:
    if not low <= high:
        raise ArgumentError(f"min must not exceed max, but they are {low} and {high}.")


def _bounds(low: Tensor, high: Tensor | None) -> tuple[Tensor, Tensor]:
    if high is None:
        raise ArgumentError("Give both bounds as inputs, or neither.")
    return sized(low, "The lower bound"), sized(high, "The upper bound")


def _without_rows(shape: Shape) -> Shape:
    """Caffe2's result when the bounds are inputs, and no number lies between them."""
    return (0, *shape[1:])


@fill("UniformFill")
def uniform_fill(
    like: Tensor | None = None,
    low: Tensor | None = None,
    high: Tensor | None = None,
    *,
    min: float = 0.0,
    max: float = 1.0,
    extent: Extent,
    op: OpContext,
) -> Tensor:
    """Uniform floats between `min` and `max`, which may also be inputs."""
    shape = extent.of(like, op)
    if low is None:
        _require_ordered(min, max)
        return _uniform(shape, min, max, op)
    low, high = _bounds(low, high)
    return _uniform(shape if op.value(low <= high) else _without_rows(shape), low, high, op)


@fill("Float16UniformFill")
def float16_uniform_fill(*, min: float = 0.0, max: float = 1.0, extent: Extent, op: OpContext) -> Tensor:
    """Uniform float16 numbers between `min` and `max`."""
    _require_ordered(min, max)
    return _uniform(extent.of(None, op), min, max, op).astype(np.float16)


@fill("UniformIntFill")
def uniform_int_fill(
    like: Tensor | None = None,
    low: Tensor | None = None,
    high: Tensor | None = None,
    *,
    min: int = 0,
    max: int = 1,
    extent: Extent,
    op: OpContext,
) -> Tensor:
    """Uniform int32 numbers from `min` to `max`, both included; they may also be inputs."""
    shape = extent.of(like, op)
    if low is None:
        _require_ordered(min, max)
    else:
        min, max = (known_integer(op, bound, "A bound") for bound in _bounds(low, high))
    _exactly([min, max], np.dtype(np.int32))
    if min > max:
        return g.full(_without_rows(shape), 0, np.int32)
    # One draw has 24 bits, too few to reach every int32.
    coarse, fine = (g.uniform(shape, g.random_key(op.key, i), first_position(shape, op), np.float64) for i in (0, 1))
    return (g.floor((coarse + fine * 2.0**-24) * float(max - min + 1)) + min).astype(np.int32)


@fill("UniqueUniformFill", host=True, values=Use.EXACT)
def unique_uniform_fill(
    like: np.ndarray | None = None,
    avoid: np.ndarray | None = None,
    *,
    min: int,
    max: int,
    dtype: int = 2,
    extent: Extent,
    op: OpContext,
) -> np.ndarray:
    """Distinct uniform integers from `min` to `max`, none of them in the second input."""
    shape = extent.of(like, op)
    _require_ordered(min, max)
    _exactly([min, max], element_type(dtype))
    taken = np.unique(integers(avoid, "The values to avoid")) if avoid is not None else np.zeros(0, np.int64)
    taken = taken[(taken >= min) & (taken <= max)].astype(np.int64) - min
    free = max - min + 1 - len(taken)
    if not math.prod(shape) <= free < 2**63:
        raise DataError(f"Cannot draw {math.prod(shape)} distinct numbers from {free}.")
    reserve(16 * math.prod(shape), f"the blob {op.outputs[0]!r}")
    ranks = op.rng.choice(free, math.prod(shape), replace=False)
    skipped = np.searchsorted(taken - np.arange(len(taken)), ranks, side="right")
    return (ranks + skipped + min).astype(element_type(dtype)).reshape(shape)


@fill("GaussianFill")
def gaussian_fill(
    like: Tensor | None = None, *, mean: float = 0.0, std: float = 1.0, extent: Extent, op: OpContext
) -> Tensor:
    """Normal numbers."""
    require_at_least(0, std=std)
    shape = extent.of(like, op)
    return g.normal(shape, op.key, first_position(shape, op)) * std + mean


def _fan(shape: Shape, axis: int) -> int:
    """The number of elements for each index of `axis`."""
    if len(shape) <= axis:
        raise ShapeError(f"This fill needs at least {axis + 1} dimension(s), not the shape {shape}.")
    return math.prod(shape[:axis] + shape[axis + 1 :]) or 1


@fill("XavierFill")
def xavier_fill(like: Tensor | None = None, *, extent: Extent, op: OpContext) -> Tensor:
    """Uniform within sqrt(3 / fan_in)."""
    shape = extent.of(like, op)
    bound = math.sqrt(3 / _fan(shape, 0))
    return _uniform(shape, -bound, bound, op)


@fill("MSRAFill")
def msra_fill(like: Tensor | None = None, *, extent: Extent, op: OpContext) -> Tensor:
    """Normal with variance 2 / fan_out."""
    shape = extent.of(like, op)
    return g.normal(shape, op.key) * math.sqrt(2 / _fan(shape, 1))
