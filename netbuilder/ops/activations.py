"""Activations, softmax and dropout. Each lets NaN through, so that divergence shows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.checks import require_floats
from netbuilder.ops.elementwise import clamp
from netbuilder.ops.fills import first_position
from netbuilder.ops.layout import BREW_ARGUMENTS, Order, per_channel
from netbuilder.ops.registry import OpContext, operator


@operator("Relu", ignored=BREW_ARGUMENTS)
def relu(x: Tensor) -> Tensor:
    """max(x, 0)."""
    return g.relu(x)


@operator("ReluN")
def relu_n(x: Tensor, *, n: float = 6.0) -> Tensor:
    """x limited to [0, n]."""
    return clamp(x, 0, n)


@operator("LeakyRelu", ignored=BREW_ARGUMENTS)
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    """x, or alpha * x where x is negative."""
    return g.where(x >= 0, x, alpha * x)


@operator("PRelu")
def prelu(x: Tensor, slope: Tensor, *, order: Order = "NCHW") -> Tensor:
    """x, or slope * x where x is negative; one slope, or one for each channel."""
    slope = slope.reshape(()) if slope.size == 1 else per_channel(slope, "The slope", x, order)
    return g.where(x > 0, x, slope * x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    """x above alpha, else 0."""
    return g.where(x <= alpha, 0, x)


@operator("Elu", ignored=BREW_ARGUMENTS)
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    """x, or alpha * (exp(x) - 1) where x is negative."""
    y = g.where(x > 0, x, alpha * g.expm1(x))
    return g.custom_gradient(y, [x], lambda dy: [g.where(x > 0, dy, dy * (y + alpha))])


@operator("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732632423543772, scale: float = 1.0507009873554805) -> Tensor:
    """scale * Elu(x, alpha)."""
    return scale * elu(x, alpha=alpha)


@operator("Sigmoid", ignored=BREW_ARGUMENTS)
def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + exp(-x))."""
    return g.sigmoid(x)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    """alpha * x + beta, limited to [0, 1]."""
    return clamp(alpha * x + beta, 0, 1)


@operator("Tanh", ignored=BREW_ARGUMENTS)
def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return g.tanh(x)


@operator("Softplus")
def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x)), without overflow."""
    return g.softplus(x)


@operator("Softsign")
def softsign(x: Tensor) -> Tensor:
    """x / (1 + abs(x))."""
    require_floats(x)
    return g.custom_gradient(x / (1 + abs(x)), [x], lambda dy: [dy / (1 + abs(x)) ** 2])


@operator("Swish")
def swish(x: Tensor) -> Tensor:
    """x * sigmoid(x)."""
    return g.silu(x)


@operator("Mish")
def mish(x: Tensor) -> Tensor:
    """x * tanh(softplus(x))."""
    return x * g.tanh(softplus(x))


@operator("Gelu")
def gelu(x: Tensor, *, fast_gelu: bool = False) -> Tensor:
    """x times the normal distribution function of x, or its approximation by tanh."""
    return g.gelu(x, bool(fast_gelu))


@operator("Glu")
def glu(x: Tensor, *, dim: int = -1) -> Tensor:
    """The first half of an axis, times the sigmoid of its second half."""
    size = x.shape[g.normalize_axis(dim, x.ndim)]
    if size % 2:
        raise ShapeError(f"Axis {dim} of the shape {x.shape} has an odd size, so it cannot be halved.")
    value, gate = g.split(x, [size // 2] * 2, dim)
    return value * g.sigmoid(gate)


def softmax_parts(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The probabilities, x less its maximum, and the sum of the exponentials of that. Only the first has a gradient."""
    require_floats(x)
    # The two floors make zeros, and not NaN, of a row that is minus infinity throughout.
    shifted = x - g.maximum(x.max(axes, keepdims=True), np.finfo(x.dtype).min) if x.size else x
    powers = g.exp(shifted)
    total = g.maximum(powers.sum(axes, keepdims=True), np.finfo(x.dtype).tiny)
    y = powers * (1 / total)
    return g.custom_gradient(y, [x], lambda dy: [y * (dy - (dy * y).sum(axes, keepdims=True))]), shifted, total


@operator("Softmax", ignored=BREW_ARGUMENTS)
def softmax(x: Tensor, *, axis: int = 1) -> Tensor:
    """exp(x), scaled to add up to 1 over all axes from `axis` on."""
    return softmax_parts(x, range(g.normalize_axis(axis, x.ndim), x.ndim))[0]


@operator("Dropout", outputs=lambda inputs, arguments: 1 if arguments.get("is_test") else 2, ignored=BREW_ARGUMENTS)
def dropout(x: Tensor, *, ratio: float = 0.5, is_test: bool = False, op: OpContext) -> tuple[Tensor, Tensor]:
    """Zeroes each element with probability `ratio`, and scales up the others. The second output is the mask."""
    require_floats(x)
    if not 0 <= ratio < 1:
        raise ArgumentError(f"ratio must be at least 0 and below 1, not {ratio}.")
    if is_test or not op.training or ratio == 0:
        return x, g.full(x.shape, True, bool)
    kept = g.uniform(x.shape, op.key, first_position(x.shape, op)) >= ratio
    return x * g.where(kept, g.constant(1 / (1 - ratio), x.dtype), 0), kept
