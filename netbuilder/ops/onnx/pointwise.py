"""ONNX's element-wise operators."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError
from netbuilder.graph import Tensor
from netbuilder.ops.element_types import widened
from netbuilder.ops.onnx.table import defines, element_type, known
from netbuilder.ops.registry import OpContext


def _softplus(x: Tensor) -> Tensor:
    return g.custom_gradient(g.relu(x) + g.log1p(g.exp(-abs(x))), [x], lambda dy: [dy * g.sigmoid(x)])


def _asinh(x: Tensor) -> Tensor:
    value = g.sign(x) * g.log1p(abs(x) + x * x / (1 + g.sqrt(1 + x * x)))
    return g.custom_gradient(value, [x], lambda dy: [dy / g.sqrt(1 + x * x)])


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x, /: function(x)


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda a, b, /: function(a, b)


def _variadic(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda first, /, *rest: functools.reduce(function, rest, first)


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(g, name.lower()) for name in ("Acos", "Asin", "Atan", "Cos", "Cosh", "Sin", "Sinh", "Tan")},
    **{name: getattr(g, name.lower()) for name in ("Ceil", "Floor", "Erf", "Exp", "Log", "Sqrt", "Sign")},
    **{name: getattr(g, name.lower()) for name in ("Relu", "Sigmoid", "Tanh", "Identity", "Expm1", "Log1p")},
    "Abs": g.absolute,
    "Acosh": lambda x: g.log(x + g.sqrt((x - 1) * (x + 1))),
    "Asinh": _asinh,
    "Atanh": lambda x: (g.log1p(x) - g.log1p(-x)) / 2,
    "BitwiseNot": g.bitwise_not,
    "HardSwish": lambda x: x * g.clip(x / 6 + 0.5, 0, 1),
    "IsNaN": g.isnan,
    "Mish": lambda x: x * g.tanh(_softplus(x)),
    "Neg": g.negative,
    "Not": g.bitwise_not,
    "Reciprocal": lambda x: 1 / x,
    "Round": g.rint,
    "Softplus": _softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": g.add,
    "Sub": g.subtract,
    "Mul": g.multiply,
    "Div": g.divide,
    "Equal": g.equal,
    "Less": g.less,
    "LessOrEqual": g.less_equal,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    **dict.fromkeys(("And", "BitwiseAnd"), g.bitwise_and),
    **dict.fromkeys(("Or", "BitwiseOr"), g.bitwise_or),
    **dict.fromkeys(("Xor", "BitwiseXor"), g.bitwise_xor),
    "PRelu": lambda x, slope: g.where(x < 0, x * slope, x),
    "CastLike": lambda x, like: x.astype(like.dtype),
}
for _name, _function in _UNARY.items():
    defines(_name)(_unary(_function))
for _name, _operation in _BINARY.items():
    defines(_name)(_binary(_operation))
for _name, _operation in (("Sum", g.add), ("Max", g.maximum), ("Min", g.minimum)):
    defines(_name)(_variadic(_operation))


@defines("Mean")
def mean(first: Tensor, /, *rest: Tensor) -> Tensor:
    return functools.reduce(g.add, rest, first) / (1 + len(rest))


@defines("Where", data=(1, 2))
def where(test: Tensor, then: Tensor, otherwise: Tensor, /) -> Tensor:
    return g.where(test, then, otherwise)


@defines("Cast")
def cast(x: Tensor, /, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The last two attributes concern only 8-bit floats."""
    return x.astype(element_type(to))


@defines("Pow")
def power(base: Tensor, exponent: Tensor, /) -> Tensor:
    if base.dtype.kind != "f":
        exact = g.power(base.astype(np.float64), exponent.astype(np.float64))
        return (exact if exponent.dtype.kind == "f" else g.rint(exact)).astype(base.dtype)
    if exponent.ndim == 0 and (number := g.static_value(exponent)) is not None:
        return g.power(base, float(number))
    return g.power(base, exponent.astype(base.dtype))


@defines("Mod")
def mod(a: Tensor, b: Tensor, /, fmod: int = 0) -> Tensor:
    return g.fmod(a, b) if fmod else g.mod(a, b)


@defines("Clip")
def clip(x: Tensor, /, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else g.maximum(x, min)
    return x if max is None else g.minimum(x, max)


@defines("IsInf")
def is_inf(x: Tensor, /, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (g.equal(x, math.inf) & bool(detect_positive)) | (g.equal(x, -math.inf) & bool(detect_negative))


@defines("LeakyRelu")
def leaky_relu(x: Tensor, /, alpha: float = 0.01) -> Tensor:
    return g.where(x < 0, x * alpha, x)


@defines("ThresholdedRelu")
def thresholded_relu(x: Tensor, /, alpha: float = 1.0) -> Tensor:
    return g.where(x <= alpha, 0, x)


@defines("Elu")
def elu(x: Tensor, /, alpha: float = 1.0) -> Tensor:
    return g.where(x < 0, alpha * g.expm1(g.minimum(x, 0)), x)


@defines("Selu")
def selu(x: Tensor, /, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return gamma * elu(x, alpha)


@defines("Celu")
def celu(x: Tensor, /, alpha: float = 1.0) -> Tensor:
    return g.where(x < 0, alpha * g.expm1(g.minimum(x, 0) / alpha), x)


@defines("HardSigmoid")
def hard_sigmoid(x: Tensor, /, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return g.clip(alpha * x + beta, 0, 1)


@defines("Swish")
def swish(x: Tensor, /, alpha: float = 1.0) -> Tensor:
    return x * g.sigmoid(alpha * x)


@defines("Gelu")
def gelu(x: Tensor, /, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    wide = widened(x)
    if approximate == "tanh":
        return (wide * g.sigmoid(math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3))).astype(x.dtype)
    return (wide * 0.5 * (1 + g.erf(wide * math.sqrt(0.5)))).astype(x.dtype)


@defines("Dropout", data=(0,))
def dropout(
    x: Tensor, /, ratio: Any = 0.5, training_mode: Tensor | None = None, *, seed: int | None = None, op: OpContext
) -> list[Tensor]:
    """In training mode it drops while a trainer trains, with that trainer's random numbers."""
    rate = 0.5 if ratio is None else float(known(op, ratio).item())
    if not 0 <= rate < 1:
        raise ArgumentError(f"the ratio must be at least 0 and below 1, not {rate}")
    if training_mode is None or not (op.training and known(op, training_mode).item()):
        return [g.identity(x), g.full(x.shape, True, bool)]
    keep = g.uniform(x.shape, g.random_key(op.key, seed or 0), op.first_row * math.prod(x.shape[1:])) >= rate
    return [g.where(keep, x / (1 - rate), 0), keep]
