"""Gradient descent with and without momentum, RMSProp, and layer-wise rates."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from netbuilder import graph as g
from netbuilder.errors import ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.registry import operator
from netbuilder.ops.updates.apply import Dedup, apply_rule, scalar, touched_rows
from netbuilder.ops.updates.state import Param


def sgd(param: Param, grad: Tensor, *, lr: Tensor, momentum: float, nesterov: bool) -> Tensor:
    """Caffe2 keeps the rate inside the momentum, so a change of rate takes effect gradually."""
    old, scaled = param.slot("momentum"), lr * grad
    new = old.assign(momentum * old + scaled)
    return param - param.report("step", momentum * new + scaled if nesterov else new)


def rms_prop(param: Param, grad: Tensor, *, lr: Tensor, decay: float, momentum: float, epsilon: float) -> Tensor:
    squares, velocity = param.slot("mean_squares"), param.slot("momentum")
    mean_squares = squares.assign(squares + (1 - decay) * (grad * grad - squares))
    step = velocity.assign(momentum * velocity + lr * grad / g.sqrt(epsilon + mean_squares))
    return param - param.report("step", step)


def _weighted_inputs(count: int, arguments: Mapping[str, Any]) -> range:
    return range(0, count, 1 if arguments.get("grad_on_w") else 2)


def _weighted_terms(pairs: Sequence[Tensor]) -> list[Tensor]:
    if not pairs or len(pairs) % 2:
        raise ShapeError("each tensor must be followed by its weight")
    return [x * scalar(w, "a weight").astype(x.dtype) for x, w in zip(pairs[::2], pairs[1::2], strict=True)]


@operator("WeightedSum", differentiable=_weighted_inputs)
def weighted_sum(*pairs: Tensor, grad_on_w: bool = False) -> Tensor:
    """`x0 * w0 + x1 * w1 + ...` from the inputs `x0, w0, x1, w1, ...`. The weights get gradients with `grad_on_w`."""
    first, *rest = _weighted_terms(pairs)
    for term in rest:
        if term.size != first.size:
            raise ShapeError(f"cannot add a tensor of shape {term.shape} to one of {first.shape}")
    return functools.reduce(g.add, (term.reshape(first.shape) for term in rest), first)


@operator("ScatterWeightedSum", differentiable=False, ragged=(2, 3))
def scatter_weighted_sum(table: Tensor, weight: Tensor, indices: Tensor, *pairs: Tensor, dedup: Dedup = "") -> Tensor:
    """Scale the rows `indices` of a table by `weight`, and then add `x1 * w1 + ...` to them."""
    terms = [touched_rows(table, indices, term, dedup) for term in _weighted_terms(pairs)]
    factor = scalar(weight, "a weight").astype(table.dtype)
    [result] = g.update_rows([table], terms[0].indices, [], lambda row: [row * factor])
    for term in terms:
        result = g.scatter(result, term.indices, term.values)
    return result


@operator("MomentumSGD", outputs=2, differentiable=False)
def momentum_sgd(
    grad: Tensor, moment: Tensor, lr: Tensor, *, momentum: float = 0.0, nesterov: bool = False
) -> tuple[Tensor, Tensor]:
    """The step of `MomentumSGDUpdate` and the new momentum, without a parameter."""
    return momentum_sgd_update(grad, moment, lr, g.zeros_like(grad), momentum=momentum, nesterov=nesterov)[:2]


@operator("MomentumSGDUpdate", outputs=3, differentiable=False)
def momentum_sgd_update(
    grad: Tensor, moment: Tensor, lr: Tensor, param: Tensor, *, momentum: float = 0.0, nesterov: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """SGD with momentum. It subtracts, so `lr` is positive. Outputs: the step, the momentum, the parameter."""
    new = apply_rule(sgd, param, grad, lr, {"momentum": moment}, momentum=momentum, nesterov=nesterov)
    return new.reports["step"].reshape(grad.shape), new.slots[0], new.param


@operator("SparseMomentumSGDUpdate", outputs=3, differentiable=False, ragged=(0, 4))
def sparse_momentum_sgd_update(
    grad: Tensor,
    moment: Tensor,
    lr: Tensor,
    param: Tensor,
    indices: Tensor,
    *,
    momentum: float = 0.0,
    nesterov: bool = False,
    dedup: Dedup = "",
) -> tuple[Tensor, Tensor, Tensor]:
    """`MomentumSGDUpdate` on the rows `indices`."""
    rows = touched_rows(param, indices, grad, dedup)
    new = apply_rule(sgd, param, rows, lr, {"momentum": moment}, momentum=momentum, nesterov=nesterov)
    return new.reports["step"].reshape(grad.shape), new.slots[0], new.param


@operator("RmsProp", outputs=3, differentiable=False)
def rms_prop_step(
    grad: Tensor,
    mean_squares: Tensor,
    moment: Tensor,
    lr: Tensor,
    *,
    decay: float = 0.9,
    momentum: float = 0.0,
    epsilon: float = 1e-5,
) -> tuple[Tensor, ...]:
    """RMSProp's step, to be subtracted from a parameter; then the new mean squares and momentum."""
    slots = {"mean_squares": mean_squares, "momentum": moment}
    new = apply_rule(rms_prop, g.zeros_like(grad), grad, lr, slots, decay=decay, momentum=momentum, epsilon=epsilon)
    return new.reports["step"], *new.slots


@operator("Lars", differentiable=False)
def lars(
    param: Tensor,
    grad: Tensor,
    weight_decay: Tensor,
    trust: Tensor,
    lr_max: Tensor,
    *,
    offset: float = 0.5,
    lr_min: float = 0.02,
) -> Tensor:
    """A layer's own factor on the rate: `trust / (|grad| / |param| + weight_decay + offset)`, within bounds."""
    if grad.size != param.size:
        raise ShapeError(f"the gradient has the shape {grad.shape}, but its parameter has {param.shape}")
    dtype = trust.dtype
    decay, trust, lr_max = (scalar(x, "each setting").astype(param.dtype) for x in (weight_decay, trust, lr_max))
    param_norm, grad_norm = g.sqrt((param * param).sum()), g.sqrt((grad * grad).sum())
    factor = g.where(param_norm > 0, trust / (grad_norm / param_norm + decay + offset), 1)
    return g.maximum(g.minimum(factor, lr_max), lr_min).reshape(1).astype(dtype)
