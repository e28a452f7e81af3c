"""The rules of Caffe2's adaptive optimizers, with its slot names. Each sees a positive rate."""

from __future__ import annotations

import math

import numpy as np

from netbuilder import graph as g
from netbuilder.graph import Tensor
from netbuilder.ops.updates.apply import bias_correction
from netbuilder.ops.updates.state import Param


def adagrad(
    param: Param, grad: Tensor, *, lr: Tensor, epsilon: float, decay: float = 1.0, weight_decay: float = 0.0
) -> Tensor:
    grad = grad + weight_decay * param if weight_decay else grad
    squares = param.slot("squared_sum")
    scale = g.sqrt(squares.assign((squares if decay == 1 else decay * squares) + grad * grad)) + epsilon
    param.report("rate", lr / scale)
    return param - param.report("step", lr * grad / scale)


def row_wise_adagrad(
    param: Param, grad: Tensor, *, lr: Tensor, epsilon: float, weight_decay: float, counter_halflife: int
) -> Tensor:
    """One sum of squares for each row. With a half-life, rows that are seldom touched decay more when they are."""
    squares = param.slot("avg_squared_sum", per="row")
    if counter_halflife > 0:
        touches = param.slot("update_counter", per="row", dtype=np.float64).astype(param.dtype)
        grad = grad + g.where(touches > 0, weight_decay * counter_halflife / touches, weight_decay) * param
    elif weight_decay:
        grad = grad + weight_decay * param
    return param - lr / (g.sqrt(squares.assign(squares + param.row_mean(grad * grad))) + epsilon) * grad


def decay_adagrad(
    param: Param,
    grad: Tensor,
    *,
    lr: Tensor,
    beta1: float,
    epsilon: float,
    weight_decay: float,
    bias_correction_first: bool,
) -> Tensor:
    """Adagrad with momentum and decoupled weight decay."""
    first, second = param.slot("first_mo1ment"), param.slot("second_moment")  # The stray 1 is in Caffe2's blob name.
    mean = first.assign(beta1 * first + (1 - beta1) * grad)
    squares = second.assign(second + grad * grad)
    rate = lr / bias_correction(beta1, param.step) if bias_correction_first else lr
    return param - (rate * mean / (g.sqrt(squares) + epsilon) + lr * weight_decay * param)


def adadelta(param: Param, grad: Tensor, *, lr: Tensor, epsilon: float, decay: float) -> Tensor:
    gradients, steps = param.slot("squared_moment"), param.slot("squared_moment_update")
    mean_square = gradients.assign(decay * gradients + (1 - decay) * grad * grad)
    step = g.sqrt((steps + epsilon) / (mean_square + epsilon)) * grad
    steps.assign(decay * steps + (1 - decay) * step * step)
    return param - lr * step


def wngrad(
    param: Param, grad: Tensor, *, lr: Tensor, epsilon: float, moment_init: float = 0.0, sparse: bool = False
) -> Tensor:
    """One growing divisor for the whole tensor. The step uses it before it grows, and Caffe2's sparse form grows it
    without epsilon.
    """
    divisor = param.slot("moment", moment_init, per="tensor")
    divisor.assign(divisor + param.squared_gradient_norm / (divisor if sparse else divisor + epsilon))
    return param - param.report("step", param.report("rate", lr / (divisor + epsilon)) * grad)


def storm(param: Param, grad: Tensor, *, lr: Tensor, momentum: float, beta: float, grad_sq_init: float = 0.0) -> Tensor:
    """Momentum that lengthens as the rate falls."""
    moment, squares = param.slot("moment"), param.slot("grad_sq_sum", grad_sq_init, per="tensor")
    rate = lr / g.cbrt(beta + squares.assign(squares + param.squared_gradient_norm))
    return param - rate * moment.assign(grad + (1 - momentum * rate * rate) * (moment - grad))


def adam(
    param: Param, grad: Tensor, *, lr: Tensor, beta1: float, beta2: float, epsilon: float, rowWise: bool = False
) -> Tensor:
    """Both bias corrections are in the rate, so epsilon is added to the uncorrected root."""
    mean, squares = adam_moments(param, grad, beta1, beta2, rowWise)
    correction = g.sqrt(bias_correction(beta2, param.step)) / bias_correction(beta1, param.step)
    direction = mean / (g.sqrt(squares) + epsilon)
    param.report("direction", correction * direction)
    return param - lr * correction * direction


def rectified_adam(param: Param, grad: Tensor, *, lr: Tensor, beta1: float, beta2: float, epsilon: float) -> Tensor:
    """RAdam: plain momentum until enough gradients have been seen to trust their variance."""
    mean, squares = adam_moments(param, grad, beta1, beta2)
    step = param.count.astype(np.float64)
    seen = bias_correction(beta2, step)
    limit = 2 / (1 - beta2) - 1
    length = limit - 2 * step * (1 - seen) / seen
    rectifier = g.sqrt(seen * (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length))
    factor = (g.where(length >= 5, rectifier, 1) / bias_correction(beta1, step)).astype(param.dtype)
    direction = param.report("direction", factor * mean / g.where(length >= 5, g.sqrt(squares) + epsilon, 1))
    return param - lr * direction


def smart_decay_adam(param: Param, grad: Tensor, *, lr: Tensor, beta1: float, beta2: float, epsilon: float) -> Tensor:
    """When a row is touched, it catches up with the decay and the momentum of the steps that it missed."""
    first, second = param.slot("first_moment"), param.slot("second_moment")
    last_seen = param.slot("last_seen", per="row", dtype=np.int64)
    gap = (last_seen.assign(param.count) - last_seen).astype(param.dtype)
    missed = g.where(gap > 1, beta1 * (1 - beta1 ** (gap - 1)) / (1 - beta1), 0)
    mean = first.assign(beta1**gap * first + (1 - beta1) * grad)
    squares = second.assign(beta2**gap * second + (1 - beta2) * grad * grad)
    return param - lr * (mean + missed * first) / (g.sqrt(squares) + epsilon)


def adam_moments(
    param: Param, grad: Tensor, beta1: float, beta2: float, row_wise: bool = False
) -> tuple[Tensor, Tensor]:
    """Advance the running means of the gradient and of its square."""
    first = param.slot("first_moment")
    second = param.slot("avg_second_moment", per="row") if row_wise else param.slot("second_moment")
    square = param.row_mean(grad * grad) if row_wise else grad * grad
    return first.assign(beta1 * first + (1 - beta1) * grad), second.assign(beta2 * second + (1 - beta2) * square)


def ftrl(param: Param, grad: Tensor, *, lr: Tensor, beta: float, lambda1: float, lambda2: float) -> Tensor:
    """Follow the regularized leader. The L1 term sets weights to exactly zero."""
    linear, curvature = _follow_leader(param, grad, "ftrl_nz", lr, beta, lambda2)
    solution = g.where(abs(linear) <= lambda1, 0, (lambda1 * g.sign(linear) - linear) / curvature)
    return g.where(lr > 0, solution, param)


def group_ftrl(param: Param, grad: Tensor, *, lr: Tensor, beta: float, lambda1: float, lambda2: float) -> Tensor:
    """FTRL whose L1 term sets all the weights of one input feature to zero together."""
    linear, curvature = _follow_leader(param, grad, "gftrl_nz", lr, beta, lambda2)
    norm, threshold = g.sqrt((linear * linear).sum(0, keepdims=True)), lambda1 * math.sqrt(param.shape[0])
    solution = g.where(norm <= threshold, 0, linear * (threshold / norm - 1) / curvature)
    return g.where(lr > 0, solution, param)


def _follow_leader(
    param: Param, grad: Tensor, name: str, lr: Tensor, beta: float, lambda2: float
) -> tuple[Tensor, Tensor]:
    """Advance the interleaved sums n and z. At a rate of 0 they stand still, as the formulas divide by it."""
    sums = param.slot(name, extra=[2])
    # Masks and sums pick the halves of a pair, since a rule that is to run on single rows cannot slice.
    is_n = g.arange(2) < 1
    n, z = g.where(is_n, sums, 0).sum(-1), g.where(is_n, 0, sums).sum(-1)
    squares = n + grad * grad
    root, inverse_rate = g.sqrt(squares), 1 / lr
    linear = z + grad - (root - g.sqrt(n)) * inverse_rate * param
    sums.assign(g.where(lr > 0, g.where(is_n, squares[..., None], linear[..., None]), sums))
    return linear, (beta + root) * inverse_rate + lambda2
