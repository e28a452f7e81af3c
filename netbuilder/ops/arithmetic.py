"""Arithmetic, comparisons and logic on several tensors."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, NetBuilderWarning, ShapeError
from netbuilder.graph import Shape, Tensor
from netbuilder.ops.checks import (
    per_row,
    require_alike,
    require_booleans,
    require_floats,
    require_rank,
    require_shape,
    sized,
    split_axis,
)
from netbuilder.ops.layout import BREW_ARGUMENTS, Order
from netbuilder.ops.registry import OpContext, operator
from netbuilder.ops.signatures import argument_group
from netbuilder.ops.uses import Use

_HINTS = ("allow_broadcast_fastpath", "use_grad_hack")


@dataclass
class Alignment:
    """How two inputs broadcast: as in NumPy, or with `broadcast=1` the second inside the first, from `axis` on."""

    broadcast: bool = False
    axis: int = -1
    axis_str: str = ""
    order: Order = "NCHW"

    def align(self, a: Tensor, b: Tensor) -> Tensor:
        """`b`, in a shape that broadcasts against `a` as it should."""
        if self.broadcast:
            return b.reshape(self.shape_inside(a.shape, b.shape))
        if self.axis != -1 or self.axis_str:
            warnings.warn("Without broadcast=1, axis and axis_str change nothing.", NetBuilderWarning, stacklevel=2)
        return b

    def shape_inside(self, outer: Shape, inner: Shape) -> Shape:
        if all(size == 1 for size in inner):
            return ()
        axis = self.axis
        if self.axis_str:
            if axis != -1 or self.axis_str not in tuple(self.order):
                raise ArgumentError(f"axis_str must be one letter of {self.order}, and excludes axis.")
            axis = self.order.index(self.axis_str)
        start = len(outer) - len(inner) if axis == -1 else axis
        shape = (1,) * start + inner + (1,) * (len(outer) - len(inner) - start)
        if start < 0 or len(shape) != len(outer) or any(s not in (1, o) for s, o in zip(shape, outer, strict=True)):
            raise ShapeError(
                f"The shape {inner} does not match {outer} {'at its end' if axis == -1 else f'at {axis=}'}."
            )
        return shape


def _register(name: str, function: Callable[[Tensor, Tensor], Tensor], doc: str, uses: Use = Use.EXACT) -> None:
    def body(a: Tensor, b: Tensor, *, alignment: Alignment) -> Tensor:
        return function(a, alignment.align(a, b))

    body.__doc__ = doc
    register = operator(name, differentiable=uses is Use.ARITHMETIC, ignored=_HINTS, uses=uses)
    register(argument_group("alignment", Alignment)(body))


def _logical(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    def on_booleans(a: Tensor, b: Tensor) -> Tensor:
        require_booleans(a, "The first input")
        return function(a, b)

    return on_booleans


def _subtract(a: Tensor, b: Tensor) -> Tensor:
    """A column of predictions minus a vector of targets would train on all pairs, with a loss that looks fine."""
    if a.size > 1 and sorted((a.shape, b.shape), key=len) == [(a.size,), (a.size, 1)]:
        message = (
            f"Sub of the shapes {a.shape} and {b.shape} takes each element from every other. To subtract row by row, "
            "give both one shape; if you mean all pairs, make the vector a row."
        )
        warnings.warn(message, NetBuilderWarning, stacklevel=2)
    return a - b


_register("Add", g.add, "a + b.", Use.ARITHMETIC)
_register("Sub", _subtract, "a - b.", Use.ARITHMETIC)
_register("Mul", g.multiply, "a * b.", Use.ARITHMETIC)
_register("EQ", g.equal, "a == b.", Use.EXACT | Use.COMPARED)
_register("NE", g.not_equal, "a != b.", Use.EXACT | Use.COMPARED)
_register("LT", g.less, "a < b.")
_register("LE", g.less_equal, "a <= b.")
_register("GT", lambda a, b: a > b, "a > b.")
_register("GE", lambda a, b: a >= b, "a >= b.")
_register("And", _logical(g.bitwise_and), "a and b.")
_register("Or", _logical(g.bitwise_or), "a or b.")
_register("Xor", _logical(g.bitwise_xor), "a or b, but not both.")
_register("BitwiseAnd", g.bitwise_and, "a & b.")
_register("BitwiseOr", g.bitwise_or, "The bits that are set in a or in b.")
_register("BitwiseXor", g.bitwise_xor, "a ^ b.")


@operator("Div", ignored=_HINTS)
@argument_group("alignment", Alignment)
def div(a: Tensor, b: Tensor, *, alignment: Alignment, op: OpContext) -> Tensor:
    """a / b. A quotient of integers is truncated."""
    if b.dtype.kind in "iu":
        b = g.check(b, g.not_equal(b, 0), f"The integer divisor {op.inputs[1]!r} is zero at position {{index}}.")
    return a / alignment.align(a, b)


@operator("Pow")
@argument_group("alignment", Alignment)
def pow_(a: Tensor, b: Tensor | None = None, *, exponent: float | None = None, alignment: Alignment) -> Tensor:
    """a to the power of the second input, or of `exponent`."""
    require_floats(a)
    if b is not None and exponent is None:
        return a ** alignment.align(a, b)
    if b is None and exponent is not None:
        return a**exponent
    raise ArgumentError("Give the exponent either as a second input or as the argument exponent.")


def _fold(function: Callable[[Tensor, Tensor], Tensor], *xs: Tensor) -> Tensor:
    require_alike(*xs)
    return functools.reduce(function, xs)


@operator("Sum", ignored=BREW_ARGUMENTS, uses=Use.ARITHMETIC)
@operator("SumInt", ignored=BREW_ARGUMENTS, uses=Use.EXACT)
def sum_(x: Tensor, *others: Tensor) -> Tensor:
    """The sum of inputs of one shape."""
    return _fold(g.bitwise_or if x.dtype == bool else g.add, x, *others)


@operator("SumRelu")
def sum_relu(x: Tensor, *others: Tensor) -> Tensor:
    """Sum, then Relu."""
    return g.relu(sum_(x, *others))


@operator("Mean")
def mean(x: Tensor, *others: Tensor) -> Tensor:
    """The mean of inputs of one shape."""
    return sum_(x, *others) / (1 + len(others))


@operator("Max", uses=Use.ARITHMETIC)
def max_(x: Tensor, *others: Tensor) -> Tensor:
    """The greatest of inputs of one shape, element by element."""
    return _fold(g.maximum, x, *others)


@operator("Min", uses=Use.ARITHMETIC)
def min_(x: Tensor, *others: Tensor) -> Tensor:
    """The least of inputs of one shape, element by element."""
    return _fold(g.minimum, x, *others)


@operator("Where", differentiable=(1, 2), uses=(Use.EXACT, Use.ARITHMETIC))
def where(condition: Tensor, a: Tensor, b: Tensor, *, broadcast_on_rows: bool = False) -> Tensor:
    """a where the condition holds, else b."""
    require_alike(a, b)
    require_shape(condition, "The condition", a.shape[:1] if broadcast_on_rows else a.shape)
    return g.where(per_row(condition, a), a, b)


@operator("Conditional", differentiable=(1, 2), uses=(Use.EXACT, Use.ARITHMETIC))
def conditional(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The row of a where the condition holds, else that of b."""
    return where(condition, a, b, broadcast_on_rows=True)


@operator("RowMul")
def row_mul(x: Tensor, factors: Tensor) -> Tensor:
    """Each row times a factor of its own."""
    require_rank(x, "The input", 1)
    return x * per_row(sized(factors, "The factors", x.shape[0]), x)


@operator("SquareRootDivide", differentiable=(0,))
def square_root_divide(x: Tensor, scales: Tensor, *, op: OpContext) -> Tensor:
    """Each row divided by the square root of its scale. A scale of zero leaves the row as it is."""
    scales = scales.astype(x.dtype)
    scales = g.check(scales, scales >= 0, f"{op.inputs[1]!r} has the negative scale {{value}} at position {{index}}.")
    return row_mul(x, g.where(scales > 0, 1 / g.sqrt(scales), 1))


@operator("ElementwiseLinear")
def elementwise_linear(x: Tensor, scale: Tensor, bias: Tensor, *, axis: int = 1) -> Tensor:
    """x * scale + bias, with one scale and bias for each element from `axis` on."""
    shape = x.shape[split_axis(x, axis) :]
    return x * sized(scale, "The scale", *shape) + sized(bias, "The bias", *shape)


@operator("SumReduceLike", differentiable=(0,), uses=(Use.FLOATS, Use.SHAPE))
@argument_group("alignment", Alignment)
def sum_reduce_like(x: Tensor, like: Tensor, *, alignment: Alignment) -> Tensor:
    """Sums x down to the shape of the second input: the reverse of `broadcast=1`."""
    return g.sum_to(x, alignment.shape_inside(x.shape, like.shape)).reshape(like.shape)
