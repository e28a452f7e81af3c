"""The rules that Caffe2 never had. Each follows its paper, and counts its own steps from 1."""

from __future__ import annotations

import math

from netbuilder import graph as g
from netbuilder.graph import Tensor
from netbuilder.ops.updates.adaptive_rules import adam_moments
from netbuilder.ops.updates.apply import bias_correction
from netbuilder.ops.updates.rule_operators import register_rule
from netbuilder.ops.updates.state import Param


def adamw(
    param: Param, grad: Tensor, *, lr: Tensor, beta1: float, beta2: float, epsilon: float, weight_decay: float
) -> Tensor:
    """Adam with decoupled weight decay (Loshchilov and Hutter)."""
    factor, direction = _adam_direction(param, grad, beta1, beta2, epsilon)
    return _decayed(param, lr, weight_decay) - lr * factor * direction


def folded_adam(param: Param, grad: Tensor, *, lr: Tensor, beta1: float, beta2: float, epsilon: float) -> Tensor:
    """Adam with its bias corrections folded into the rate, as in scikit-learn, so that epsilon meets the raw moment."""
    mean, squares = adam_moments(param, grad, beta1, beta2)
    factor = g.sqrt(bias_correction(beta2, param.step)) / bias_correction(beta1, param.step)
    return param - lr * factor * (mean / (g.sqrt(squares) + epsilon))


def lamb(
    param: Param, grad: Tensor, *, lr: Tensor, beta1: float, beta2: float, epsilon: float, weight_decay: float
) -> Tensor:
    """AdamW whose step is scaled to the norm of its parameter (You et al.)."""
    factor, direction = _adam_direction(param, grad, beta1, beta2, epsilon)
    step = factor * direction + weight_decay * param
    param_norm, step_norm = _norm(param), _norm(step)
    return param - lr * g.where((param_norm > 0) & (step_norm > 0), param_norm / step_norm, 1) * step


def lion(param: Param, grad: Tensor, *, lr: Tensor, beta1: float, beta2: float, weight_decay: float) -> Tensor:
    """The sign of an interpolated momentum (Chen et al.)."""
    momentum = param.slot("momentum")
    momentum.assign(beta2 * momentum + (1 - beta2) * grad)
    return _decayed(param, lr, weight_decay) - lr * g.sign(beta1 * momentum + (1 - beta1) * grad)


def muon(
    param: Param,
    grad: Tensor,
    *,
    lr: Tensor,
    momentum: float,
    nesterov: bool,
    weight_decay: float,
    ns_steps: int,
    epsilon: float,
) -> Tensor:
    """Momentum, orthogonalized by Newton-Schulz iteration (Jordan et al.)."""
    velocity = param.slot("momentum")
    smoothed = velocity.assign(momentum * velocity + grad)
    direction = grad + momentum * smoothed if nesterov else smoothed
    matrix = direction.reshape(param.shape[0] if param.ndim > 1 else 1, -1)
    rows, columns = matrix.shape
    step = _orthogonalized(matrix / (_norm(matrix) + epsilon), ns_steps).reshape(param.shape)
    return _decayed(param, lr, weight_decay) - lr * math.sqrt(max(1, rows / columns)) * step


def schedule_free_adamw(
    param: Param,
    grad: Tensor,
    *,
    lr: Tensor,
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
    warmup_steps: int,
) -> Tensor:
    """AdamW that averages its iterates in the place of a schedule (Defazio et al.)."""
    # The parameter is the paper's y. Keeping z - y and not z lets a user set the parameter at any time.
    lead, second = param.slot("lead"), param.slot("second_moment")
    peak, total = param.slot("lr_max", per="tensor"), param.slot("weight_sum", per="tensor")
    rate = lr * g.minimum(param.step / warmup_steps, 1) if warmup_steps else lr
    weight = peak.assign(g.maximum(peak, rate)) ** 2
    share = g.where(weight > 0, weight / total.assign(total + weight), 0)
    squares = second.assign(beta2 * second + (1 - beta2) * grad * grad)
    root = g.sqrt(bias_correction(beta2, param.step))
    step = rate * root * grad / (g.sqrt(squares) + epsilon * root)
    step = step + rate * weight_decay * param if weight_decay else step
    lead.assign((1 - share) * (lead - beta1 * step))
    return param + share * lead + (beta1 * (1 - share) - 1) * step


def _adam_direction(param: Param, grad: Tensor, beta1: float, beta2: float, epsilon: float) -> tuple[Tensor, Tensor]:
    """Adam's corrected step as a scalar times a tensor, which costs one root and one division for each element."""
    mean, squares = adam_moments(param, grad, beta1, beta2)
    root = g.sqrt(bias_correction(beta2, param.step))
    return root / bias_correction(beta1, param.step), mean / (g.sqrt(squares) + epsilon * root)


def _orthogonalized(x: Tensor, steps: int) -> Tensor:
    """Push the singular values of `x`, which are at most 1, towards 1. The square products use the shorter side."""
    is_tall = x.shape[0] > x.shape[1]
    for _ in range(steps):
        gram = x.T @ x if is_tall else x @ x.T
        polynomial = -4.7750 * gram + 2.0315 * (gram @ gram)
        x = 3.4445 * x + (x @ polynomial if is_tall else polynomial @ x)
    return x


def _decayed(param: Param, lr: Tensor, weight_decay: float) -> Tensor:
    return (1 - lr * weight_decay) * param if weight_decay else param


def _norm(x: Tensor) -> Tensor:
    return g.sqrt((x * x).sum())


register_rule(adamw, "AdamW")
register_rule(folded_adam, "FoldedAdam")
register_rule(lamb, "Lamb")
register_rule(lion, "Lion")
register_rule(muon, "Muon")
register_rule(schedule_free_adamw, "ScheduleFreeAdamW")
