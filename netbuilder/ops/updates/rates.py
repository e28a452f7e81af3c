"""Iteration counters and learning rates."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import NetBuilderWarning, ShapeError, did_you_mean
from netbuilder.graph import Tensor
from netbuilder.ops.registry import operator
from netbuilder.ops.updates.apply import iteration_of, scalar
from netbuilder.ops.updates.policies import policy_arguments, rate_factor


@operator("Iter", differentiable=False)
def count(counter: Tensor) -> Tensor:
    """An integer counter plus one."""
    iteration_of(counter)
    return counter + 1


@operator("AtomicIter", differentiable=False)
def count_atomically(mutex: Any, counter: Tensor) -> Tensor:
    """`Iter`. A net's results are written at once, so the mutex is not needed."""
    return count(counter)


@operator("CreateMutex", differentiable=False)
def create_mutex() -> Tensor:
    """A token for `AtomicIter`. It is a tensor, so that the counter stays in compiled code."""
    return g.constant(0, np.int32)


@operator("LearningRate", differentiable=False)
def learning_rate(
    iteration: Tensor, factor: Tensor | None = None, *, base_lr: float, policy: str, **arguments: Any
) -> Tensor:
    """`base_lr` times the factor that `policy` gives at this iteration, and times `factor`, as a float32 scalar."""
    known = policy_arguments(policy, arguments)
    for name in arguments:
        if name not in known:
            message = f"The policy {policy!r} of LearningRate has no argument {name!r}, so it changes nothing."
            warnings.warn(message + did_you_mean(name, known), NetBuilderWarning, stacklevel=2)
    t = iteration_of(iteration).astype(np.float64)
    rate = base_lr * rate_factor(policy, t, {**arguments, "base_lr": base_lr})
    return (rate if factor is None else rate * scalar(factor, "the factor").astype(np.float64)).astype(np.float32)


@operator("LearningRateAdaption", differentiable=False)
def learning_rate_adaption(
    lr: Tensor, grad: Tensor, direction: Tensor, *, lr_alpha: float = 0.01, normalized_lr_adaption: bool = True
) -> Tensor:
    """One step of descent on a (negative) rate itself, by the agreement of a gradient with the last direction."""
    if grad.size != direction.size:
        raise ShapeError(f"the gradient has the shape {grad.shape}, but the direction has {direction.shape}")
    agreement = (grad * direction.reshape(grad.shape)).sum()
    rate = scalar(lr, "the learning rate").astype(grad.dtype)
    if normalized_lr_adaption:
        first, second = (g.sqrt(g.maximum((x * x).sum(), 1e-12)) for x in (grad, direction))
        agreement = rate * agreement / (first * second)
    return (rate - lr_alpha * agreement).reshape(lr.shape).astype(lr.dtype)
