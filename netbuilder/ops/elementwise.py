"""Functions of one element at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.checks import as_matrix, integers, require_booleans, require_floats, require_rank, sized
from netbuilder.ops.element_types import element_type
from netbuilder.ops.registry import operator
from netbuilder.ops.uses import Use


def _register(name: str, function: Callable[[Tensor], Tensor], doc: str, **options: Any) -> None:
    def body(x: Tensor) -> Tensor:
        return function(x)

    body.__doc__ = doc
    operator(name, **options)(body)


_register("Abs", g.absolute, "The absolute value.")
_register("Acos", g.acos, "The arc cosine.")
_register("Asin", g.asin, "The arc sine.")
_register("Atan", g.atan, "The arc tangent.")
_register("Cbrt", g.cbrt, "The cube root.")
_register("Cos", g.cos, "The cosine.")
_register("Cosh", g.cosh, "The hyperbolic cosine.")
_register("Cube", lambda x: x**3, "The third power.")
_register("Erf", g.erf, "The error function.")
_register("Exp", g.exp, "The exponential.")
_register("Log", g.log, "The natural logarithm.")
_register("Log1p", g.log1p, "log(1 + x), exact for small x.")
_register("Negative", g.negative, "-x.")
_register("Rsqrt", lambda x: x**-0.5, "1 / sqrt(x).")
_register("Sin", g.sin, "The sine.")
_register("Sinh", g.sinh, "The hyperbolic sine.")
_register("Sqr", lambda x: x * x, "The square.")
_register("Sqrt", g.sqrt, "The square root.")
_register("Tan", g.tan, "The tangent.")
_register("Ceil", g.ceil, "Rounds up.", differentiable=False)
_register("Floor", g.floor, "Rounds down.", differentiable=False)
_register("Sign", g.sign, "-1, 0 or 1.", differentiable=False)
_register(
    "IsNaN",
    lambda x: g.isnan(x).astype(np.uint8),
    "1 for NaN and 0 otherwise, as uint8.",
    differentiable=False,
    uses=Use.NAN,
)


@operator("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    """1 / x."""
    require_floats(x)
    return 1 / x


@operator("Not", differentiable=False, uses=Use.EXACT)
def logical_not(x: Tensor) -> Tensor:
    """The logical negation."""
    require_booleans(x, "The input")
    return ~x


@operator("Logit")
def logit(x: Tensor, *, eps: float = 1e-6) -> Tensor:
    """log(x / (1 - x)), with x limited to [eps, 1 - eps]."""
    if not 0 <= eps < 0.5:
        raise ArgumentError(f"eps must be in [0, 0.5), not {eps}.")
    p = g.clip(x, eps, 1 - eps)
    return g.log(p / (1 - p))


def clamp(x: Tensor, low: float, high: float) -> Tensor:
    """`x` limited to [low, high]. An element on a bound gets no gradient, and NaN stays NaN."""
    require_floats(x)
    if not low <= high:
        raise ArgumentError(f"min must not exceed max, but they are {low} and {high}.")
    y = x if low == -math.inf else g.maximum(x, low)
    y = y if high == math.inf else g.minimum(y, high)
    return g.custom_gradient(y, [x], lambda dy: [g.where((y <= low) | (y >= high), 0, dy)])


@operator("Clip", uses=Use.ARITHMETIC)
def clip(x: Tensor, *, min: float = -math.inf, max: float = math.inf) -> Tensor:
    """Limits x to [min, max]."""
    return clamp(x, min, max)


@operator("Scale")
def scale_(x: Tensor, *, scale: float = 1.0) -> Tensor:
    """x times a constant."""
    require_floats(x)
    return x * scale


@operator("ScaleBlobs", outputs=lambda inputs, arguments: inputs)
def scale_blobs(x: Tensor, *others: Tensor, scale: float = 1.0) -> list[Tensor]:
    """Each input times a constant."""
    return [scale_(each, scale=scale) for each in (x, *others)]


@operator("ReplaceNaN", uses=Use.NAN)
def replace_nan(x: Tensor, *, value: float = 0.0) -> Tensor:
    """Replaces NaN by a constant."""
    return g.where(g.isnan(x), value, x)


@operator("Mod", differentiable=False, uses=Use.EXACT | Use.ARITHMETIC)
def mod(x: Tensor, *, divisor: int, sign_follow_divisor: bool = False) -> Tensor:
    """The remainder of integers, with the sign of x or of the divisor."""
    if divisor == 0:
        raise ArgumentError("The divisor must not be zero.")
    return (g.mod if sign_follow_divisor else g.fmod)(integers(x, "The inputs"), divisor)


@operator("Cast", ignored=("from_type",), uses=Use.CONVERTED)
def cast(x: Tensor, *, to: int | str = 1) -> Tensor:
    """Converts to another element type. Floats become integers by truncation."""
    return x.astype(element_type(to))


@operator("FloatToHalf")
def float_to_half(x: Tensor, *, clip: bool = False) -> Tensor:
    """Rounds to float16; with `clip`, large numbers stay finite."""
    require_floats(x)
    largest = float(np.finfo(np.float16).max)
    return (g.clip(x, -largest, largest) if clip else x).astype(np.float16)


@operator("HalfToFloat", uses=Use.CONVERTED)
def half_to_float(x: Tensor) -> Tensor:
    """Widens float16 to float32."""
    require_floats(x)
    return x.astype(np.float32)


@operator("StumpFunc", differentiable=False)
def stump(x: Tensor, *, threshold: float = 0.0, low_value: float = 0.0, high_value: float = 0.0) -> Tensor:
    """`low_value` up to the threshold, and `high_value` above it."""
    return g.where(x <= threshold, g.constant(low_value, x.dtype), high_value)


@operator("Bucketize", differentiable=False)
def bucketize(x: Tensor, *, boundaries: Sequence[float]) -> Tensor:
    """How many of the boundaries lie below each element."""
    if list(boundaries) != sorted(boundaries):
        raise ArgumentError(f"The boundaries must ascend, but they are {list(boundaries)}.")
    x = x if x.dtype.kind == "f" else x.astype(np.float64)
    return (x[..., None] > g.constant(boundaries, x.dtype)).astype(np.int32).sum(-1)


@operator("IsMemberOf", differentiable=False, ignored=("dtype",), uses=Use.EXACT)
def is_member_of(x: Tensor, *, value: Sequence[int] = ()) -> Tensor:
    """Whether each integer is one of `value`."""
    x = (x if x.dtype.kind == "b" else integers(x, "The inputs")).astype(np.int64)
    return g.equal(x[..., None], g.constant(value, np.int64)).astype(np.int32).sum(-1) > 0


@operator("BatchBoxCox", ignored=("min_block_size",))
def batch_box_cox(x: Tensor, exponents: Tensor, shifts: Tensor) -> Tensor:
    """The Box-Cox transform, with an exponent and a shift for each column."""
    require_rank(x, "The input", 1)
    rows = as_matrix(x)
    exponents = sized(exponents, "The exponents", rows.shape[1])
    logs = g.log(g.maximum(rows + sized(shifts, "The shifts", rows.shape[1]), 1e-6))
    is_log = g.equal(exponents, 0)
    near_zero = logs + 0.5 * exponents * logs * logs  # The second term is there for its gradient.
    return g.where(is_log, near_zero, g.expm1(exponents * logs) / g.where(is_log, 1, exponents)).reshape(x.shape)


@operator("PiecewiseLinearTransform", ignored=("pieces",))
def piecewise_linear(
    x: Tensor,
    *table: Tensor,
    bounds: Sequence[float] = (),
    slopes: Sequence[float] = (),
    intercepts: Sequence[float] = (),
    binary: bool = False,
) -> Tensor:
    """A piecewise linear function for each column. Bounds, slopes and intercepts are arguments or inputs."""
    if len(table) != (0 if bounds or slopes or intercepts else 3):
        raise ArgumentError("Give the bounds, slopes and intercepts as three inputs or as three arguments.")
    require_floats(x)
    require_rank(x, "The input", 1, 2)
    edges, gains, offsets = table or (g.constant(values, x.dtype) for values in (bounds, slopes, intercepts))
    rows = as_matrix(x)
    if binary and rows.shape[1] == 2:
        positive = _piecewise(rows[:, 1:], edges, gains, offsets)
        return g.concatenate([1 - positive, positive], 1)
    return _piecewise(rows, edges, gains, offsets).reshape(x.shape)


def _piecewise(x: Tensor, bounds: Tensor, slopes: Tensor, intercepts: Tensor) -> Tensor:
    columns = x.shape[1]
    pieces = slopes.size // max(columns, 1)
    if not pieces:
        raise ShapeError(f"{slopes.size} slope(s) are too few for {columns} column(s).")
    bounds = sized(bounds, "The bounds", columns, pieces + 1)
    bounds = g.check(bounds, bounds[:, :-1] <= bounds[:, 1:], "The bounds must ascend, but do not at {index}.")
    x = g.clip(x, bounds[:, 0], bounds[:, -1])
    piece = (x[..., None] > bounds[:, 1:-1]).astype(np.int32).sum(-1) + g.arange(columns) * pieces
    slopes, intercepts = (sized(each, "Slopes and intercepts", columns * pieces) for each in (slopes, intercepts))
    return g.gather(slopes, piece) * x + g.gather(intercepts, piece)
