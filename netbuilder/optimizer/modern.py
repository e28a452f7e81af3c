"""Optimizers that Caffe2 never had. Each also takes `policy` with its arguments, and `sparse_dedup_aggregator`."""

from __future__ import annotations

from typing import Any

from netbuilder import core
from netbuilder.errors import ModelError
from netbuilder.ops.updates import modern
from netbuilder.optimizer.rule import RuleOptimizer
from netbuilder.optimizer.settings import takes_synonyms


class AdamWOptimizer(RuleOptimizer):
    """Adam with decoupled weight decay, as in its paper and in PyTorch."""

    rule = staticmethod(modern.adamw)

    @takes_synonyms
    def __init__(
        self,
        lr: float = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.01,
        **kwargs: Any,
    ) -> None:
        super().__init__(lr, beta1=beta1, beta2=beta2, epsilon=epsilon, weight_decay=weight_decay, **kwargs)
        self._require("beta1", "beta2", below=1)
        self._require("epsilon", "weight_decay")


class LambOptimizer(RuleOptimizer):
    """LAMB: AdamW with each tensor's step scaled to that tensor's norm, for large batches."""

    rule = staticmethod(modern.lamb)

    @takes_synonyms
    def __init__(
        self,
        lr: float = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        weight_decay: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(lr, beta1=beta1, beta2=beta2, epsilon=epsilon, weight_decay=weight_decay, **kwargs)
        self._require("beta1", "beta2", below=1)
        self._require("epsilon", "weight_decay")


class LionOptimizer(RuleOptimizer):
    """Lion: every weight moves by the rate, in the direction of its momentum. Use a third to a tenth of Adam's rate."""

    rule = staticmethod(modern.lion)

    @takes_synonyms
    def __init__(
        self, lr: float = 1e-4, beta1: float = 0.9, beta2: float = 0.99, weight_decay: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(lr, beta1=beta1, beta2=beta2, weight_decay=weight_decay, **kwargs)
        self._require("beta1", "beta2", below=1)
        self._require("weight_decay")


class MuonOptimizer(RuleOptimizer):
    """Muon: orthogonalized momentum, meant for hidden weight matrices. Give biases and tables another optimizer.

    A filter counts as a matrix with one row for each output channel, and a vector as a matrix of one row.
    """

    rule = staticmethod(modern.muon)

    @takes_synonyms
    def __init__(
        self,
        lr: float = 0.02,
        momentum: float = 0.95,
        nesterov: bool = True,
        weight_decay: float = 0.0,
        ns_steps: int = 5,
        epsilon: float = 1e-7,
        **kwargs: Any,
    ) -> None:
        kwargs.update(momentum=momentum, nesterov=nesterov, weight_decay=weight_decay, epsilon=epsilon)
        super().__init__(lr, ns_steps=ns_steps, **kwargs)
        self._require("momentum", below=1)
        self._require("epsilon", "weight_decay")
        if not isinstance(ns_steps, int) or not 0 <= ns_steps < 100:
            raise ModelError(f"The ns_steps of MuonOptimizer must be a whole number below 100, not {ns_steps!r}.")


class ScheduleFreeAdamWOptimizer(RuleOptimizer):
    """AdamW that needs no schedule. It trains one set of weights; `Trainer` predicts and evaluates with an average."""

    rule = staticmethod(modern.schedule_free_adamw)
    beta1: float

    @takes_synonyms
    def __init__(
        self,
        lr: float = 2.5e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.0,
        warmup_steps: int = 0,
        **kwargs: Any,
    ) -> None:
        kwargs.update(beta1=beta1, beta2=beta2, epsilon=epsilon, weight_decay=weight_decay)
        super().__init__(lr, warmup_steps=warmup_steps, **kwargs)
        self._require("beta1", "beta2", below=1)
        self._require("epsilon", "weight_decay", "warmup_steps")
        if beta1 == 0:
            raise ModelError("The beta1 of ScheduleFreeAdamWOptimizer must be above 0, or it keeps no average.")

    def record_evaluation(self, net: core.Net, param: core.BlobReference) -> None:
        if self._rate:
            net.Add([param, net.Scale(param + "_lead", param + "_to_average", scale=1 - 1 / self.beta1)], param)
