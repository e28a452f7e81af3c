"""Record the update of every parameter of a model, with a fallback optimizer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from netbuilder import core
from netbuilder.errors import ModelError
from netbuilder.model_helper import ModelHelper
from netbuilder.modeling.parameter_info import ParameterInfo
from netbuilder.optimizer import descent
from netbuilder.optimizer.base import Optimizer
from netbuilder.optimizer.devices import gpu_scopes
from netbuilder.optimizer.rule import RuleOptimizer
from netbuilder.optimizer.settings import require_range, warn
from netbuilder.optimizer_context import checked_optimizer
from netbuilder.regularizer import RegularizationBy

LEARNING_RATE_INJECTION = "lr_injection"

Fallback = TypeVar("Fallback", bound=Optimizer)


def build(
    model: ModelHelper, optimizer: Fallback, max_gradient_norm: float | None = None, allow_lr_injection: bool = False
) -> Fallback:
    """Record each parameter's update: by the optimizer that its context chose, or else by `optimizer`.

    Args:
        max_gradient_norm: Where the norm of all gradients together exceeds this, scale every rate down by the ratio.
        allow_lr_injection: Multiply every rate by a blob that `set_lr_injection` changes between runs.
    """
    checked_optimizer(optimizer, "The fallback")
    model.Validate()
    infos = model.GetOptimizationParamInfo()
    if again := [info.name for info in infos if info.name in model._updated_by]:
        warn(f"The updates of {again} are recorded already, so each run will now update them twice.")
    multiplier = _record_multiplier(model, infos, max_gradient_norm, allow_lr_injection)
    # The fallback keeps the multiplier for updates that are added to this net by hand, unless it has one of its own.
    keeps = optimizer._lr_multiplier is None or optimizer._multiplied_net is not None
    if keeps:
        optimizer._lr_multiplier, optimizer._multiplied_net = multiplier, model.net.Name()
    device_of = gpu_scopes(model)
    for info in infos:
        chosen = info.optimizer or optimizer
        chosen._model_lr_multiplier = None if keeps and chosen is optimizer else multiplier
        try:
            with device_of(info.name):
                record_update(model, info, chosen)
        finally:
            chosen._model_lr_multiplier = None
    return optimizer


def record_update(model: ModelHelper, info: ParameterInfo, optimizer: Optimizer) -> None:
    """One parameter's update, and then its regularizer's projection."""
    optimizer(model.net, model.param_init_net, info)
    model._updated_by[info.name] = optimizer
    if info.regularizer is not None and not getattr(optimizer, "frozen", False):
        # A projection visits the rows of a sparse gradient, unless the update has moved the others too.
        is_sparse = isinstance(info.grad, core.GradientSlice)
        moved_all = is_sparse and isinstance(optimizer, RuleOptimizer) and optimizer._densifies(info.shape or (2, 2))
        grad = None if moved_all else info.grad
        info.regularizer(model.net, model.param_init_net, info.blob, grad, by=RegularizationBy.AFTER_OPTIMIZER)


def _record_multiplier(
    model: ModelHelper, infos: Sequence[ParameterInfo], max_gradient_norm: float | None, allow_lr_injection: bool
) -> core.BlobReference | None:
    with core.role(core.Role.UPDATE):
        ratio = None if max_gradient_norm is None or not infos else _record_norm_ratio(model, infos, max_gradient_norm)
        if not allow_lr_injection:
            return ratio
        injection = core.BlobReference(LEARNING_RATE_INJECTION)
        if not model.param_init_net.BlobIsDefined(injection):
            model.param_init_net.ConstantFill([], injection, shape=[1], value=1.0)
        return injection if ratio is None else model.net.Mul([ratio, injection], "lr_multiplier")


def _record_norm_ratio(model: ModelHelper, infos: Sequence[ParameterInfo], limit: float) -> core.BlobReference:
    require_range("build_*", "max_gradient_norm", limit)
    if limit == 0:
        raise ModelError("max_gradient_norm must be above 0. Leave it out to train without a limit.")
    model._clips_rate = True
    net = model.net
    gradients = [info.grad.values if isinstance(info.grad, core.GradientSlice) else info.grad for info in infos]
    with core.NameScope("norm_clipped_grad_update"):
        squares = [
            net.SumSqrElements(core.BlobReference(str(gradient)), f"grad_{place}_squared_sum")
            for place, gradient in enumerate(gradients)
        ]
        total = net.Sum(squares, "grad_squared_full_sum")
        norm = net.Cast(net.Sqrt(total, "root"), "global_norm", to=core.DataType.FLOAT)
        clip_norm = model.param_init_net.ConstantFill([], "clip_norm", shape=[], value=float(limit))
        return net.Div([clip_norm, net.Max([norm, clip_norm], "max_norm")], "norm_ratio")


def get_lr_injection() -> np.ndarray:
    """The factor on all rates of the current workspace, for a model built with `allow_lr_injection=True`."""
    from netbuilder import workspace

    return workspace.FetchBlob(LEARNING_RATE_INJECTION)


def set_lr_injection(lr_injection_value: float) -> None:
    """Set that factor, for the runs that follow."""
    from netbuilder import workspace

    workspace.FeedBlob(LEARNING_RATE_INJECTION, np.array([float(lr_injection_value)], np.float32))


def add_weight_decay(model: ModelHelper, weight_decay: float) -> None:
    """Add `weight_decay * w` to the gradient of each of `model.weights`, normalization scales among them.

    Call it after `AddGradientOperators` and before `build_*`.
    """
    builder, weights = descent.WeightDecayBuilder(weight_decay), set(model.weights)
    for info in model.GetOptimizationParamInfo():
        if info.blob in weights:
            if info.name in model._updated_by:
                warn(f"The update of {info.name!r} is recorded already, so add_weight_decay comes too late for it.")
            builder(model.net, model.param_init_net, info)
