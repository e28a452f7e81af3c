"""Learning-rate policies. Each maps the iteration `t`, a float64 scalar, to a factor on the base rate."""

from __future__ import annotations

import inspect
import math
import numbers
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, did_you_mean
from netbuilder.graph import Tensor

Policy = Callable[..., Tensor]
POLICIES: dict[str, Policy] = {}

_SUB_POLICY_ARGUMENT = re.compile(r"sub_policy_(\d+)_(.+)")


def _policy(name: str) -> Callable[[Policy], Policy]:
    return lambda function: POLICIES.setdefault(name, function)


def policy_arguments(name: str, arguments: Mapping[str, Any]) -> list[str]:
    """The arguments that a policy reads. Those of a composite depend on which parts `arguments` name."""
    if name == "composite":
        known = ["sub_policy_num_iters"]
        for place in range(np.size(arguments.get("sub_policy_num_iters", ()))):
            part = _part(arguments, place)
            own = ["policy", "lr_scale", *policy_arguments(_part_name(part, place), part)]
            known += [f"sub_policy_{place}_{each}" for each in own]
        return known
    if name not in POLICIES:
        hint = did_you_mean(str(name), [*POLICIES, "composite"])
        raise ArgumentError(f"{name!r} is not a learning-rate policy.{hint}")
    return list(inspect.signature(POLICIES[name]).parameters)[1:]


def rate_factor(name: str, t: Tensor, arguments: Mapping[str, Any]) -> Tensor:
    """The factor that a policy gives at iteration `t`. Arguments that it does not read are left out."""
    given = {key: arguments[key] for key in policy_arguments(name, arguments) if key in arguments}
    if name == "composite":
        return _composite(t, given)
    for key, parameter in list(inspect.signature(POLICIES[name]).parameters.items())[1:]:
        if key not in given and parameter.default is parameter.empty:
            raise ArgumentError(f"The policy {name!r} needs the argument {key!r}.")
        if key in given and not (isinstance(given[key], numbers.Real) and math.isfinite(given[key])):
            raise ArgumentError(f"The argument {key!r} of the policy {name!r} must be a number, not {given[key]!r}.")
    return POLICIES[name](t, **{key: float(value) for key, value in given.items()})


def _positive(**values: float) -> None:
    for name, value in values.items():
        if not value > 0:
            raise ArgumentError(f"This policy needs a positive {name}, not {value:g}.")


def _choose(test: Tensor, then: float, otherwise: float | Tensor) -> Tensor:
    return g.where(test, g.constant(then, np.float64), otherwise)


@_policy("fixed")
def fixed(t: Tensor) -> Tensor:
    return g.constant(1, np.float64)


@_policy("step")
def step(t: Tensor, stepsize: float, gamma: float) -> Tensor:
    _positive(stepsize=stepsize, gamma=gamma)
    return gamma ** (t // stepsize)


@_policy("exp")
def exponential(t: Tensor, gamma: float) -> Tensor:
    _positive(gamma=gamma)
    return gamma**t


@_policy("inv")
def inverse(t: Tensor, gamma: float, power: float) -> Tensor:
    return (1 + gamma * t) ** -power


@_policy("poly")
def polynomial(t: Tensor, max_iter: float, power: float) -> Tensor:
    _positive(max_iter=max_iter)
    return g.maximum(1 - t / max_iter, 0) ** power


@_policy("gate")
def gate(t: Tensor, num_iter: float = 0, multiplier_1: float = 1, multiplier_2: float = 1) -> Tensor:
    return _choose(t < num_iter, multiplier_1, multiplier_2)


@_policy("alter")
def alternating(t: Tensor, active_period: float, inactive_period: float, active_first: float = 1) -> Tensor:
    _positive(period=active_period + inactive_period)
    phase = t % (active_period + inactive_period)
    return (phase < active_period if active_first else phase >= inactive_period).astype(np.float64)


@_policy("slope")
def slope(t: Tensor, num_iter_1: float, num_iter_2: float, multiplier_1: float = 0, multiplier_2: float = 0) -> Tensor:
    _positive(num_iter_1=num_iter_1, span=num_iter_2 - num_iter_1)
    line = multiplier_1 + (t - num_iter_1) * ((multiplier_2 - multiplier_1) / (num_iter_2 - num_iter_1))
    return _choose(t < num_iter_1, multiplier_1, g.maximum(line, multiplier_2))


@_policy("linearWarmup")
def linear_warmup(t: Tensor, start_multiplier: float = 0, num_iter: float = 0) -> Tensor:
    return _choose(t >= num_iter, 1, start_multiplier + (1 - start_multiplier) * t / num_iter)


@_policy("constantWarmup")
def constant_warmup(t: Tensor, multiplier: float = 0.5, num_iter: float = 0) -> Tensor:
    return _choose(t < num_iter, multiplier, 1)


@_policy("pieceWarmup")
def piece_warmup(t: Tensor, m1: float = 0.5, n1: float = 0, m2: float = 0.5, n2: float = 0, m3: float = 0.5) -> Tensor:
    return _choose(t < n1, m1, _choose(t < n2, m2, m3))


@_policy("constantThenLinearWarmup")
def constant_then_linear_warmup(
    t: Tensor,
    start_warmup_multiplier: float = 0.1,
    constant_warmup_num_iter: float = 1e7,
    linear_warmup_num_iter: float = 1e7,
) -> Tensor:
    rising = linear_warmup(t - constant_warmup_num_iter, start_warmup_multiplier, linear_warmup_num_iter)
    return _choose(t < constant_warmup_num_iter, start_warmup_multiplier, rising)


@_policy("hill")
def hill(
    t: Tensor, num_iter: float, gamma: float, power: float, start_multiplier: float = 0, end_multiplier: float = 0
) -> Tensor:
    falling = g.maximum(inverse(t - num_iter, gamma, power), end_multiplier)
    return g.where(t < num_iter, linear_warmup(t, start_multiplier, num_iter), falling)


@_policy("cyclical")
def cyclical(t: Tensor, stepsize: float, base_lr: float, max_lr: float = 0.005, decay: float = 1) -> Tensor:
    _positive(stepsize=stepsize, base_lr=abs(base_lr))
    cycle = t // (2 * stepsize)
    height = 1 - abs(t / stepsize - 2 * cycle - 1)
    return 1 + (abs(max_lr / base_lr) - 1) * height * decay**cycle


@_policy("cosine")
def cosine(
    t: Tensor, min_lr: float = 0.1, max_lr: float = 0.5, period: float = 50, t_mult: float = 1, lr_shrink: float = 0.99
) -> Tensor:
    _positive(period=period, t_mult=t_mult)
    if t_mult == 1:
        cycle = t // period
        phase = t / period - cycle
    else:
        # The small term keeps rounding from putting a restart one iteration late.
        cycle = g.floor(g.log1p(t / period * (t_mult - 1)) / math.log(t_mult) + 1e-9)
        phase = (t / period - (t_mult**cycle - 1) / (t_mult - 1)) / t_mult**cycle
    return lr_shrink**cycle * (min_lr + (max_lr - min_lr) * (1 + g.cos(math.pi * phase)) / 2)


@_policy("compositeCyclical")
def composite_cyclical(
    t: Tensor,
    base_lr: float,
    start_warmup_multiplier: float = 0.1,
    constant_warmup_num_iter: float = 1e7,
    linear_warmup_num_iter: float = 1e7,
    cyclical_max_lr: float = 0.05,
    cyclical_step_size: float = 1e6,
    cyclical_decay: float = 1,
) -> Tensor:
    since = t - (constant_warmup_num_iter + linear_warmup_num_iter)
    warmup = constant_then_linear_warmup(t, start_warmup_multiplier, constant_warmup_num_iter, linear_warmup_num_iter)
    return g.where(since < 0, warmup, cyclical(since, cyclical_step_size, base_lr, cyclical_max_lr, cyclical_decay))


@_policy("compositeCosine")
def composite_cosine(
    t: Tensor,
    start_warmup_multiplier: float = 0.1,
    constant_warmup_num_iter: float = 1e7,
    linear_warmup_num_iter: float = 1e7,
    cosine_min_lr: float = 0.1,
    cosine_max_lr: float = 0.5,
    cosine_period: float = 50,
    cosine_t_mult: float = 1,
    cosine_lr_shrink: float = 0.99,
) -> Tensor:
    since = t - (constant_warmup_num_iter + linear_warmup_num_iter)
    warmup = constant_then_linear_warmup(t, start_warmup_multiplier, constant_warmup_num_iter, linear_warmup_num_iter)
    waves = cosine(since, cosine_min_lr, cosine_max_lr, cosine_period, cosine_t_mult, cosine_lr_shrink)
    return g.where(since < 0, warmup, waves)


@_policy("warmupCosine")
def warmup_cosine(
    t: Tensor, max_iter: float, num_iter: float = 0, start_multiplier: float = 0, end_multiplier: float = 0
) -> Tensor:
    """Rise to the base rate at `num_iter`, fall along half a cosine to `end_multiplier` at `max_iter`, and stay."""
    if not 0 <= num_iter < max_iter:
        raise ArgumentError(
            f"The warm-up (num_iter={num_iter:g}) must end before the last step (max_iter={max_iter:g})."
        )
    progress = g.minimum((t - num_iter) / (max_iter - num_iter), 1)
    falling = end_multiplier + (1 - end_multiplier) * (1 + g.cos(math.pi * progress)) / 2
    return g.where(t < num_iter, linear_warmup(t, start_multiplier, num_iter), falling)


def _composite(t: Tensor, arguments: Mapping[str, Any]) -> Tensor:
    """Each part holds for its number of iterations, and the last for ever. All see the true iteration."""
    lengths = np.atleast_1d(arguments.get("sub_policy_num_iters", ()))
    if not lengths.size or lengths.dtype.kind not in "iuf" or (lengths <= 0).any():
        raise ArgumentError("The policy 'composite' needs sub_policy_num_iters, a list of positive lengths.")
    parts = [_part(arguments, place) for place in range(lengths.size)]
    factors = [rate_factor(part["policy"], t, part) * float(part.get("lr_scale", 1)) for part in parts]
    result = factors[-1]
    for end, factor in reversed(list(zip(np.cumsum(lengths), factors[:-1], strict=False))):
        result = g.where(t <= float(end), factor, result)
    return result


def _part(arguments: Mapping[str, Any], place: int) -> dict[str, Any]:
    matches = ((_SUB_POLICY_ARGUMENT.fullmatch(key), value) for key, value in arguments.items())
    return {match[2]: value for match, value in matches if match and int(match[1]) == place}


def _part_name(part: Mapping[str, Any], place: int) -> str:
    if part.get("policy", "composite") == "composite":
        raise ArgumentError(
            f"The policy 'composite' needs sub_policy_{place}_policy, which cannot be 'composite' again."
        )
    return part["policy"]
