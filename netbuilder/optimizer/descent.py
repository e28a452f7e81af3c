"""Caffe2's SGD, RMSProp and YellowFin, with its defaults, operators and slot names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from netbuilder import core
from netbuilder.errors import ModelError
from netbuilder.graph import Tensor
from netbuilder.modeling.parameter_info import ParameterInfo
from netbuilder.ops.updates import descent, yellowfin
from netbuilder.ops.updates.state import Param, Rule
from netbuilder.optimizer.base import Optimizer
from netbuilder.optimizer.rule import RuleOptimizer, Update
from netbuilder.optimizer.schedule import Policy
from netbuilder.optimizer.settings import require_range, takes_synonyms


def _plain_descent(param: Param, grad: Tensor, *, lr: Tensor) -> Tensor:
    return param - lr * grad


def _one(init_net: core.Net) -> core.BlobReference:
    one = core.ScopedBlobReference("ONE_0_0")
    return one if init_net.BlobIsDefined(one) else init_net.ConstantFill([], one, shape=[1], value=1.0)


def refuse_sparse(optimizer: Optimizer, param: core.BlobReference, sparse: bool) -> None:
    """For optimizers whose rule has no meaning on some rows alone."""
    if sparse:
        raise ModelError(
            f"{type(optimizer).__name__} does not support sparse gradients, and that of {str(param)!r} is sparse. "
            "Give this parameter another optimizer, such as AdagradOptimizer, under the key EMBEDDING."
        )


class SgdOptimizer(RuleOptimizer, registers=False):
    """Stochastic gradient descent. As in Caffe2, its momentum is Nesterov's unless `nesterov=False`.

    `lars` turns on layer-wise rates, and is their offset.
    """

    _rate_name = "base_learning_rate"

    @takes_synonyms
    def __init__(
        self,
        base_learning_rate: float = 0.01,
        policy: Policy = "fixed",
        momentum: float = 0.0,
        nesterov: bool = True,
        sparse_dedup_aggregator: str | None = None,
        lars: float | None = None,
        **kwargs: Any,
    ) -> None:
        self.base_learning_rate, self.momentum, self.nesterov, self.lars = base_learning_rate, momentum, nesterov, lars
        self._require("momentum")
        self._setup(policy, sparse_dedup_aggregator, kwargs)

    def _rule(self, sparse: bool) -> Rule:
        return descent.sgd if self.momentum else _plain_descent

    def _recorded_rate(self) -> float:
        return self._rate if self.momentum else -self._rate

    def _record(self, update: Update) -> None:
        param, grad, one = update.param, update.grad, self._share(_one(update.init_net))
        if not self.momentum:
            op_type = "ScatterWeightedSum" if update.is_sparse else "WeightedSum"
            update.record(op_type, [param, one, *update.gradient, update.lr], [param])
            return
        momentum = update.slots["momentum"]
        # The values of a sparse gradient are often another blob's gradient too, so the step must not replace them.
        step = param + "_step" if update.is_sparse else grad
        update.record(
            "Sparse" * update.is_sparse + "MomentumSGDUpdate",
            [grad, momentum, update.lr, param, *update.gradient[:-1]],
            [step, momentum, param],
            **self._settings(descent.sgd),
        )


class MultiPrecisionSgdOptimizer(SgdOptimizer):
    """`SgdOptimizer`. In Caffe2 it differs only for float16 parameters, which netbuilder does not train."""

    @takes_synonyms
    def __init__(
        self,
        base_learning_rate: float = 0.1,
        momentum: float = 0.0,
        policy: Policy = "fixed",
        nesterov: bool = True,
        sparse_dedup_aggregator: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(base_learning_rate, policy, momentum, nesterov, sparse_dedup_aggregator, **kwargs)


class RmsPropOptimizer(RuleOptimizer, registers=False):
    """RMSProp, with epsilon inside the root. Its momentum accumulates whole steps."""

    rule = staticmethod(descent.rms_prop)
    _rate_name = "alpha"

    @takes_synonyms
    def __init__(
        self,
        alpha: float = 0.01,
        decay: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-5,
        policy: Policy = "fixed",
        engine: str = "",
        **kwargs: Any,
    ) -> None:
        self.alpha, self.decay, self.momentum, self.epsilon = alpha, decay, momentum, epsilon
        self._require("decay", below=1, closed=True)
        self._require("momentum", "epsilon")
        self._setup(policy, None, kwargs)

    def _check(self, param: core.BlobReference, sparse: bool) -> None:
        refuse_sparse(self, param, sparse)

    def _record(self, update: Update) -> None:
        step, slots = update.param + "_grad_o", update.slots.values()
        update.record("RmsProp", [update.grad, *slots, update.lr], [step, *slots], **self._settings(descent.rms_prop))
        update.record("Sub", [update.param, step], [update.param])


class YellowFinOptimizer(RuleOptimizer, registers=False):
    """SGD that tunes each parameter's rate and momentum, from `alpha` and `mu`. A policy scales the tuned rate."""

    rule = staticmethod(yellowfin.yellowfin)
    _rate_name = "alpha"
    _counts_steps = False

    @takes_synonyms
    def __init__(
        self,
        alpha: float = 0.1,
        mu: float = 0.0,
        beta: float = 0.999,
        curv_win_width: int = 20,
        zero_debias: bool = True,
        epsilon: float = 1e-6,
        policy: Policy = "fixed",
        sparse_dedup_aggregator: str | None = None,
        **kwargs: Any,
    ) -> None:
        self.alpha, self.mu, self.beta, self.epsilon = alpha, mu, beta, epsilon
        self.curv_win_width, self.zero_debias = curv_win_width, zero_debias
        self._require("mu", "beta", below=1)
        self._require("epsilon")
        if not isinstance(curv_win_width, int) or curv_win_width < 1:
            raise ModelError(f"curv_win_width must be a positive integer, not {curv_win_width!r}.")
        self._setup(policy, sparse_dedup_aggregator, kwargs)

    def _check(self, param: core.BlobReference, sparse: bool) -> None:
        refuse_sparse(self, param, sparse)

    def _recorded_rate(self) -> float:
        return 1.0

    def _record(self, update: Update) -> None:
        arguments = {name: getattr(self, name) for name in ("beta", "curv_win_width", "epsilon", "zero_debias")}
        inputs = [*update.state, update.grad, self._share(update.iteration), update.lr]
        update.record("YellowFin", inputs, update.state, **arguments)


class WeightDecayBuilder(Optimizer):
    """Adds `weight_decay * param` to a gradient. See `add_weight_decay`."""

    def __init__(self, weight_decay: float) -> None:
        require_range("add_weight_decay", "weight_decay", weight_decay)
        super().__init__()
        self.weight_decay = weight_decay

    def splits_by_rows(self, shape: Sequence[int]) -> bool:
        return True

    def _run(self, net: core.Net, param_init_net: core.Net, param_info: ParameterInfo) -> None:
        if isinstance(param_info.grad, core.GradientSlice):
            raise ModelError(
                f"Weight decay does not support sparse gradients, and that of {param_info.name!r} is sparse. "
                "Use the weight_decay of AdagradOptimizer or AdamWOptimizer, or the regularizer SparseL2Norm."
            )
        if not self._aux_params.shared or not param_init_net.BlobIsDefined(self._aux_params.shared[-1]):
            name = param_init_net.NextScopedBlob("wd_0_0")
            self._aux_params.shared.append(
                param_init_net.ConstantFill([], name, shape=[1], value=float(self.weight_decay))
            )
        inputs = [param_info.grad, _one(param_init_net), param_info.blob, self._aux_params.shared[-1]]
        with core.role(core.Role.GRADIENT_EDIT):
            net.WeightedSum(inputs, param_info.grad)
