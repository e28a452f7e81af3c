"""Caffe2's adaptive optimizers, with its defaults, operators and slot names."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from netbuilder import core
from netbuilder.errors import ModelError
from netbuilder.modeling.parameter_info import ParameterInfo
from netbuilder.ops.updates import adaptive_rules as rules
from netbuilder.ops.updates.state import Rule
from netbuilder.optimizer.descent import refuse_sparse
from netbuilder.optimizer.rule import RuleOptimizer, Update
from netbuilder.optimizer.schedule import Policy
from netbuilder.optimizer.settings import takes_synonyms, warn


class _AddsItsStep(RuleOptimizer):
    """Its operators add `lr * step`, so the recorded rate is negative. They read the shared iteration counter."""

    _rate_name = "alpha"
    _counts_steps = False

    def _recorded_rate(self) -> float:
        return -self._rate

    def _refuse_options(self, **options: Any) -> None:
        for name, value in options.items():
            if value:
                raise ModelError(
                    f"{type(self).__name__} does not support {name}, whose operators Caffe2 never published. "
                    "Trainer can average weights, and netbuilder.compression prunes them."
                )

    def _require_sparse(self, param: core.BlobReference, sparse: bool) -> None:
        if not sparse:
            raise ModelError(
                f"{type(self).__name__} with rowWise=True needs a sparse gradient, and that of {str(param)!r} is "
                "dense. Use it for the tables alone, under the key EMBEDDING."
            )


def _optional_outputs(update: Update, rate: bool, rate_and_step: bool) -> list[core.BlobReference]:
    if (rate or rate_and_step) and update.is_sparse:
        warn(f"The gradient of {str(update.param)!r} is sparse, so output_effective_lr writes nothing for it.")
        return []
    return [update.param + "_effective_lr", update.param + "_update"][: 2 if rate_and_step else int(rate)]


class AdagradOptimizer(_AddsItsStep):
    """Adagrad. `rowWise` keeps one sum of squares for each row of a table, and `decay` below 1 forgets old ones.

    As in Caffe2, `weight_decay` spares parameters of one axis, such as biases.
    """

    @takes_synonyms
    def __init__(
        self,
        alpha: float = 0.01,
        epsilon: float = 1e-4,
        decay: float = 1,
        weight_decay: float = 0.0,
        policy: Policy = "fixed",
        sparse_dedup_aggregator: str | None = None,
        rowWise: bool = False,
        engine: str = "",
        lars: float | None = None,
        output_effective_lr: bool = False,
        output_effective_lr_and_update: bool = False,
        pruning_options: Any = None,
        swa_options: Any = None,
        ema_options: Any = None,
        weight_scale: Any = None,
        counter_halflife: int = -1,
        **kwargs: Any,
    ) -> None:
        self.alpha, self.epsilon, self.decay, self.weight_decay = alpha, epsilon, decay, weight_decay
        self.rowWise, self.lars, self.weight_scale, self.counter_halflife = (
            rowWise,
            lars,
            weight_scale,
            counter_halflife,
        )
        self.output_effective_lr = output_effective_lr
        self.output_effective_lr_and_update = output_effective_lr_and_update
        self._require("epsilon", "decay", "weight_decay")
        self._refuse_options(pruning_options=pruning_options, swa_options=swa_options, ema_options=ema_options)
        if counter_halflife > 0 and not rowWise:
            warn("AdagradOptimizer reads counter_halflife only with rowWise=True, so it changes nothing.")
        self._setup(policy, sparse_dedup_aggregator, kwargs)

    def _rule(self, sparse: bool) -> Rule:
        return rules.row_wise_adagrad if self.rowWise else rules.adagrad

    def _check(self, param: core.BlobReference, sparse: bool) -> None:
        if self.rowWise:
            self._require_sparse(param, sparse)
        if sparse and self.decay != 1:
            raise ModelError(f"Adagrad's decay must be 1 for {str(param)!r}, whose gradient is sparse.")
        if not sparse and self.lars is not None and self.weight_decay:
            raise ModelError("AdagradOptimizer takes lars or weight_decay, and not both.")

    def _record(self, update: Update) -> None:
        param, squares = update.state[:2]
        inputs = [param, squares, *update.gradient, update.lr]
        extras = _optional_outputs(update, self.output_effective_lr, self.output_effective_lr_and_update)
        arguments = {"epsilon": self.epsilon, "weight_decay": self._decay_of(update) or None}
        if not update.is_sparse:
            update.record("Adagrad", inputs, [param, squares, *extras], decay=float(self.decay), **arguments)
        elif "update_counter" not in update.slots:
            update.record("RowWise" * bool(self.rowWise) + "SparseAdagrad", inputs, [param, squares], **arguments)
        else:
            self._record_counted(update, inputs, arguments)
        if self.weight_scale:
            scaling = {name: getattr(self.weight_scale, name) for name in ("stepsize", "upper_bound_iter", "scale")}
            for blob in (param, squares) if getattr(self.weight_scale, "to_aux", False) else (param,):
                update.net.WeightScale([blob, update.iteration], blob, **scaling)

    def _decay_of(self, update: Update) -> float:
        if not self.weight_decay:
            return 0.0
        from netbuilder import workspace

        shape = update.shape
        if shape is None:
            shape = workspace.InferShapesAndTypes([update.init_net])[0].get(str(update.param))
        if shape is None:
            raise ModelError(
                f"Adagrad's weight_decay spares vectors, so it needs the shape of {str(update.param)!r}. "
                "Feed that blob first, or give its shape to model.AddParameter."
            )
        return 0.0 if len(shape) == 1 else self.weight_decay

    def _record_counted(self, update: Update, inputs: list[Any], arguments: dict[str, Any]) -> None:
        counter, halflife = update.slots["update_counter"], self.counter_halflife
        previous = update.init_net.ConstantFill(counter, update.param + "_prev_update_iter", dtype=core.DataType.INT64)
        self._aux_params.local.append(previous)
        update.record("RowWiseSparseAdagrad", [*inputs, counter], inputs[:2], counter_halflife=halflife, **arguments)
        reads = [previous, counter, update.indices, self._share(update.iteration)]
        update.record("RowWiseCounter", reads, [previous, counter], counter_halflife=halflife)


class AdamOptimizer(_AddsItsStep):
    """Adam as Caffe2 has it: the first step has the number 2, and epsilon is added before the bias correction.

    `rowWise`, `enableRAdam` and `use_smart_decay` are for sparse gradients. `AdamWOptimizer` follows the papers.
    """

    @takes_synonyms
    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        policy: Policy = "fixed",
        use_lr_adaption: bool = False,
        lr_alpha: float = 0.01,
        normalized_lr_adaption: bool = True,
        sparse_dedup_aggregator: str | None = None,
        rowWise: bool = False,
        engine: str = "",
        enableRAdam: bool = False,
        use_smart_decay: bool = False,
        **kwargs: Any,
    ) -> None:
        self.alpha, self.beta1, self.beta2, self.epsilon = alpha, beta1, beta2, epsilon
        self.use_lr_adaption, self.lr_alpha, self.normalized_lr_adaption = (
            use_lr_adaption,
            lr_alpha,
            normalized_lr_adaption,
        )
        self.rowWise, self.enableRAdam, self.use_smart_decay = rowWise, enableRAdam, use_smart_decay
        self._require("beta1", "beta2", below=1)
        self._require("epsilon")
        if use_smart_decay and (rowWise or enableRAdam or use_lr_adaption):
            raise ModelError("use_smart_decay goes with none of rowWise, enableRAdam and use_lr_adaption.")
        if rowWise and enableRAdam:
            warn("Row-wise Adam has no rectified form, so enableRAdam changes nothing.")
        self._setup(policy, sparse_dedup_aggregator, kwargs)

    def splits_by_rows(self, shape: Sequence[int]) -> bool:
        return not self.use_lr_adaption and super().splits_by_rows(shape)

    def _rule(self, sparse: bool) -> Rule:
        return rules.smart_decay_adam if sparse and self.use_smart_decay else rules.adam

    def _check(self, param: core.BlobReference, sparse: bool) -> None:
        if self.rowWise:
            self._require_sparse(param, sparse)
        if self.enableRAdam and not sparse:
            warn("As in Caffe2, enableRAdam changes nothing for a dense gradient.")

    def _create_slots(self, init_net: core.Net, info: ParameterInfo, sparse: bool) -> dict[str, core.BlobReference]:
        if self.use_smart_decay and not sparse:
            # Dense rows miss no step, but Caffe2's programs may fetch the blob.
            init_net.ConstantFill([], info.blob + "_last_seen", shape=[1], dtype=core.DataType.INT64)
        return super()._create_slots(init_net, info, sparse)

    def _record(self, update: Update) -> None:
        arguments: dict[str, Any] = {"beta1": self.beta1, "beta2": self.beta2, "epsilon": self.epsilon}
        kind = "SmartDecay" if self.use_smart_decay else "RowWise" if self.rowWise else ""
        op_type = f"{kind}SparseAdam" if update.is_sparse else "Adam"
        if op_type == "SparseAdam":
            arguments["enableRAdam"] = bool(self.enableRAdam)
        direction = [update.param + "_effective_grad"] if self.use_lr_adaption else []
        inputs = [*update.state, *update.gradient, update.lr, self._share(update.iteration)]
        update.record(op_type, inputs, [*update.state, *direction], **arguments)
        if self.use_lr_adaption:
            adaption = {"lr_alpha": self.lr_alpha, "normalized_lr_adaption": self.normalized_lr_adaption}
            update.net.LearningRateAdaption([update.lr, update.grad, *direction], update.lr, **adaption)


class DecayAdagradOptimizer(_AddsItsStep):
    """Adagrad with momentum and decoupled weight decay. As in Caffe2, a sparse gradient gets plain Adagrad."""

    @takes_synonyms
    def __init__(
        self,
        alpha: float = 0.01,
        beta1: float = 0.0,
        beta2: float = 0.999,
        epsilon: float = 0.1,
        weight_decay: float = 0.0,
        ema_options: Any = None,
        bias_correction_first: bool = True,
        policy: Policy = "fixed",
        engine: str = "",
        **kwargs: Any,
    ) -> None:
        self.alpha, self.beta1, self.beta2, self.epsilon = alpha, beta1, beta2, epsilon
        self.weight_decay, self.bias_correction_first = weight_decay, bias_correction_first
        self._require("beta1", below=1)
        self._require("epsilon", "weight_decay")
        self._refuse_options(ema_options=ema_options)
        if beta2 != 0.999:
            warn("DecayAdagradOptimizer sums all squares, as in Caffe2, so beta2 changes nothing.")
        self._setup(policy, None, kwargs)

    def _rule(self, sparse: bool) -> Rule:
        return rules.adagrad if sparse else rules.decay_adagrad

    def _record(self, update: Update) -> None:
        inputs = [*update.state, *update.gradient, update.lr]
        if not update.is_sparse:
            inputs.append(self._share(update.iteration))
            update.record("DecayAdagrad", inputs, update.state, **self._settings(rules.decay_adagrad))
            return
        if self.beta1 or self.weight_decay:
            warn(f"The gradient of {str(update.param)!r} is sparse, so beta1 and weight_decay change nothing for it.")
        update.record("SparseAdagrad", inputs, update.state, epsilon=self.epsilon)


class AdadeltaOptimizer(_AddsItsStep, registers=False):
    """Adadelta. The paper's form has `alpha=1`."""

    rule = staticmethod(rules.adadelta)

    @takes_synonyms
    def __init__(
        self,
        alpha: float = 0.01,
        epsilon: float = 1e-4,
        decay: float = 0.95,
        policy: Policy = "fixed",
        sparse_dedup_aggregator: str | None = None,
        engine: str = "",
        **kwargs: Any,
    ) -> None:
        self.alpha, self.epsilon, self.decay = alpha, epsilon, decay
        self._require("decay", below=1)
        self._require("epsilon")
        self._setup(policy, sparse_dedup_aggregator, kwargs)

    def _record(self, update: Update) -> None:
        op_type, inputs = "Sparse" * update.is_sparse + "Adadelta", [*update.state, *update.gradient, update.lr]
        update.record(op_type, inputs, update.state, **self._settings(rules.adadelta))


class WngradOptimizer(_AddsItsStep, registers=False):
    """WNGrad: one adaptive rate for each tensor, which starts at `alpha / moment_init`."""

    rule = staticmethod(rules.wngrad)

    @takes_synonyms
    def __init__(
        self,
        alpha: float = 1.0,
        epsilon: float = 1e-9,
        policy: Policy = "fixed",
        sparse_dedup_aggregator: str | None = None,
        engine: str = "",
        moment_init: float = 100.0,
        lars: float | None = None,
        output_effective_lr: bool = False,
        output_effective_lr_and_update: bool = False,
        **kwargs: Any,
    ) -> None:
        self.alpha, self.epsilon, self.moment_init, self.lars = alpha, epsilon, moment_init, lars
        self.output_effective_lr = output_effective_lr
        self.output_effective_lr_and_update = output_effective_lr_and_update
        self._require("epsilon", "moment_init")
        self._setup(policy, sparse_dedup_aggregator, kwargs)

    def _record(self, update: Update) -> None:
        op_type, inputs = "Sparse" * update.is_sparse + "Wngrad", [*update.state, *update.gradient, update.lr]
        extras = _optional_outputs(update, self.output_effective_lr, self.output_effective_lr_and_update)
        update.record(op_type, inputs, [*update.state, *extras], epsilon=self.epsilon)


class StormOptimizer(_AddsItsStep, registers=False):
    """STORM: momentum that lengthens as an adaptive rate falls."""

    rule = staticmethod(rules.storm)
    _rate_name = "lr"

    @takes_synonyms
    def __init__(
        self,
        lr: float = 0.1,
        momentum: float = 10.0,
        beta: float = 0.1,
        grad_sq_init: float = 0.01,
        policy: Policy = "fixed",
        sparse_dedup_aggregator: str | None = None,
        lars: float | None = None,
        **kwargs: Any,
    ) -> None:
        self.lr, self.momentum, self.beta, self.grad_sq_init, self.lars = lr, momentum, beta, grad_sq_init, lars
        self._require("momentum", "beta", "grad_sq_init")
        self._setup(policy, sparse_dedup_aggregator, kwargs)

    def _record(self, update: Update) -> None:
        op_type, inputs = "Sparse" * update.is_sparse + "Storm", [*update.state, *update.gradient[::-1], update.lr]
        update.record(op_type, inputs, update.state, momentum=self.momentum, beta=self.beta)


class FtrlOptimizer(RuleOptimizer, registers=False):
    """FTRL-Proximal. `lambda1` sets weights to exactly zero."""

    rule = staticmethod(rules.ftrl)
    _operator = "Ftrl"
    _rate_name = "alpha"

    @takes_synonyms
    def __init__(
        self,
        alpha: float = 0.01,
        beta: float = 1e-4,
        lambda1: float = 0,
        lambda2: float = 0,
        sparse_dedup_aggregator: str | None = None,
        engine: str | None = "",
        policy: Policy = "fixed",
        **kwargs: Any,
    ) -> None:
        self.alpha, self.beta, self.lambda1, self.lambda2 = alpha, beta, lambda1, lambda2
        self._require("beta", "lambda1", "lambda2")
        self._setup(policy, sparse_dedup_aggregator, kwargs)

    def _densifies(self, shape: Sequence[int]) -> bool:
        # SparseFtrl takes each element for a row.
        return not shape or super()._densifies([math.prod(shape)])

    def _record(self, update: Update) -> None:
        op_type, inputs = "Sparse" * update.is_sparse + self._operator, [*update.state, *update.gradient, update.lr]
        update.record(op_type, inputs, update.state, **self._settings(rules.ftrl))


class GFtrlOptimizer(FtrlOptimizer, registers=False):
    """FTRL whose `lambda1` sets all the weights of an input feature to zero together."""

    rule = staticmethod(rules.group_ftrl)
    _operator = "GFtrl"

    def _check(self, param: core.BlobReference, sparse: bool) -> None:
        refuse_sparse(self, param, sparse)
