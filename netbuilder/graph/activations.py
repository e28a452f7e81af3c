"""Activations and the softmax family, made of the primitives."""

from __future__ import annotations

import math

import numpy as np

from netbuilder.errors import ShapeError
from netbuilder.graph.autodiff import custom_gradient, stop_gradient
from netbuilder.graph.elementwise import erf, exp, log, log1p, maximum, sigmoid, where
from netbuilder.graph.tensor import Axes, Tensor


def leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    """x, or `slope * x` where x is not positive."""
    return where(x > 0, x, slope * x)


def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`, which is also called Swish."""
    return x * sigmoid(x)


def gelu(x: Tensor, approximate: bool | str = False) -> Tensor:
    """x times the normal distribution function of x; with `approximate` (True or "tanh"), its form with tanh."""
    if approximate not in (False, True, "none", "tanh"):
        raise ShapeError(f"approximate is True, False, 'tanh' or 'none', and not {approximate!r}")
    if approximate in (True, "tanh"):  # (1 + tanh(u)) / 2 is sigmoid(2 u).
        return x * sigmoid(x * (1 + 0.044715 * x * x) * (2 * math.sqrt(2 / math.pi)))
    below = 0.5 + 0.5 * erf(x * math.sqrt(0.5))
    return custom_gradient(
        x * below, [x], lambda dy: [dy * (below + x * exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi)))]
    )


def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    return custom_gradient(maximum(x, 0) + log1p(exp(-abs(x))), [x], lambda dy: [dy * sigmoid(x)])


def _less_its_maximum(x: Tensor, axis: Axes) -> tuple[Tensor, Tensor]:
    """The shifted values and the shift, which is finite even where all values are -inf."""
    if x.dtype.kind != "f":
        raise ShapeError(f"a softmax is not defined for {x.dtype}. Cast the input first.")
    top = x.max(axis, keepdims=True) if x.size else x.sum(axis, keepdims=True)
    shift = stop_gradient(maximum(top, np.finfo(x.dtype).min))
    return x - shift, shift


def softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    """`exp(x)`, scaled to add up to 1 along `axis`. Where all of x is -inf, as under a full mask, it is zeros."""
    powers = exp(_less_its_maximum(x, axis)[0])
    total = powers.sum(axis, keepdims=True)

    def backward(dy: Tensor) -> list[Tensor]:
        return [y * (dy - (dy * y).sum(axis, keepdims=True))]

    y = custom_gradient(powers * (1 / maximum(total, 1)), [x], backward)
    return y


def log_softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    """The logarithm of `softmax`, which stays finite where that rounds to zero."""
    shifted, _ = _less_its_maximum(x, axis)
    return shifted - log(maximum(exp(shifted).sum(axis, keepdims=True), 1))


def logsumexp(x: Tensor, axis: Axes = -1, keepdims: bool = False) -> Tensor:
    """`log(exp(x).sum(axis))`, without overflow. `axis=None` takes all axes."""
    shifted, shift = _less_its_maximum(x, axis)
    total = where(shift < math.inf, log(exp(shifted).sum(axis, keepdims=True)), 0) + shift
    y = custom_gradient(total, [x], lambda dy: [dy * softmax(x, axis)])
    return y if keepdims else y.sum(axis)
