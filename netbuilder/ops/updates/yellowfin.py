"""YellowFin (Zhang and Mitliagkas): SGD that tunes its own rate and momentum from a quadratic model of the loss."""

from __future__ import annotations

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError
from netbuilder.graph import Tensor
from netbuilder.ops.registry import operator
from netbuilder.ops.updates.apply import apply_rule, bias_correction, iteration_of
from netbuilder.ops.updates.state import Param

SLOTS = ("moment", "lr_avg", "mu_avg", "curv_win", "g_avg", "g2_avg", "scalars_memory")


def yellowfin(
    param: Param,
    grad: Tensor,
    *,
    lr: Tensor,
    beta: float,
    curv_win_width: int,
    epsilon: float,
    zero_debias: bool,
    nesterov: bool = False,
    alpha: float = 0.0,
    mu: float = 0.0,
) -> Tensor:
    """`lr` is a factor on the tuned rate. `alpha` and `mu` are where the rate and the momentum start."""
    velocity = param.slot("moment")
    rate, momentum = param.slot("lr_avg", alpha, per="tensor"), param.slot("mu_avg", mu, per="tensor")
    window = param.slot("curv_win", per="tensor", extra=[curv_win_width])
    mean, squares = param.slot("g_avg"), param.slot("g2_avg")
    memory = param.slot("scalars_memory", per="tensor", extra=[5])

    def smooth(average: Tensor, value: Tensor) -> Tensor:
        return beta * average + (1 - beta) * value

    debias = 1 / bias_correction(beta, param.step) if zero_debias else 1.0
    squares.assign(smooth(squares, grad * grad))
    typical = mean.assign(smooth(mean, grad)) * debias

    squared_norm = g.maximum(param.squared_gradient_norm, epsilon)
    places = g.arange(curv_win_width, np.int64)
    curvatures = window.assign(
        g.where(g.equal(places, (param.count - 1) % curv_win_width), g.log(squared_norm), window)
    )
    filled = places < param.count
    least, most = g.where(filled, curvatures, np.inf).min(), g.where(filled, curvatures, -np.inf).max()
    averages = [smooth(memory[i], value) for i, value in enumerate([g.sqrt(squared_norm), squared_norm, least, most])]
    averages.append(smooth(memory[4], averages[0] / averages[1]))
    memory.assign(g.stack(averages))

    variance = g.maximum(averages[1] * debias - (typical * typical).sum(), epsilon)
    flattest, steepest = (g.maximum(g.exp(average * debias), epsilon) for average in averages[2:4])
    best_rate, best_momentum = _single_step(averages[4] * debias, variance, flattest, steepest)
    rate.assign(g.where(param.count > 1, smooth(rate, best_rate), rate))
    momentum.assign(g.where(param.count > 1, smooth(momentum, best_momentum), momentum))

    scaled = lr * rate * grad
    step = velocity.assign(momentum * velocity + scaled)
    return param - (momentum * step + scaled if nesterov else step)


def _single_step(distance: Tensor, variance: Tensor, flattest: Tensor, steepest: Tensor) -> tuple[Tensor, Tensor]:
    """The rate and momentum that minimize the expected distance after one step: the real root of a cubic."""
    dtype = distance.dtype
    distance, variance, flattest, steepest = (x.astype(np.float64) for x in (distance, variance, flattest, steepest))
    p = (distance * flattest) ** 2 / (2 * variance)
    w = g.cbrt(-(g.sqrt(p * p + 4 / 27 * p**3) + p) / 2)
    spread = g.sqrt(steepest / flattest)
    root = g.maximum(abs(w - p / (3 * w) + 1), abs(spread - 1) / (spread + 1))
    return ((1 - root) ** 2 / flattest).astype(dtype), (root * root).astype(dtype)


@operator("YellowFin", outputs=8, differentiable=False)
def yellowfin_update(
    param: Tensor, moment: Tensor, lr_avg: Tensor, mu_avg: Tensor, curv_win: Tensor, g_avg: Tensor, g2_avg: Tensor,
    scalars_memory: Tensor, grad: Tensor, iteration: Tensor, lr_factor: Tensor | None = None,
    *, beta: float = 0.999, curv_win_width: int = 20, epsilon: float = 1e-6, nesterov: bool = False,
    zero_debias: bool = True,
) -> tuple[Tensor, ...]:  # fmt: skip
    """YellowFin. The outputs are the first eight inputs, updated. `lr_factor` scales the rate that it has tuned."""
    if curv_win_width < 1:
        raise ArgumentError(f"curv_win_width must be positive, not {curv_win_width}")
    slots = dict(zip(SLOTS, (moment, lr_avg, mu_avg, curv_win, g_avg, g2_avg, scalars_memory), strict=True))
    return apply_rule(
        yellowfin, param, grad, g.constant(1.0) if lr_factor is None else lr_factor, slots, iteration_of(iteration),
        beta=beta, curv_win_width=curv_win_width, epsilon=epsilon, nesterov=nesterov, zero_debias=zero_debias,
    ).state  # fmt: skip
