"""Regularizers: penalties that join the loss, and projections that follow the update. See `UseRegularizer`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from netbuilder import core, utils
from netbuilder.core import BlobReference, Net
from netbuilder.errors import ModelError

__all__ = [
    "BoundedGradientProjection",
    "ConstantNorm",
    "ElasticNet",
    "ElasticNetL1NormTrimmed",
    "GroupL1Norm",
    "L0ApproxNorm",
    "L1Norm",
    "L1NormTrimmed",
    "L2Norm",
    "LogBarrier",
    "LpNorm",
    "MaxNorm",
    "RegularizationBy",
    "Regularizer",
    "SparseL1Norm",
    "SparseL2Norm",
    "SparseLpNorm",
]


class RegularizationBy:
    """The two moments at which a regularizer may act."""

    AFTER_OPTIMIZER = "after_optimizer"
    ON_LOSS = "on_loss"


class Regularizer:
    """The base of all regularizers. A subclass overrides `_run_on_loss`, `_run_after_optimizer` or both."""

    def __init__(self) -> None:
        self.kEpsilon = 1e-9

    def __call__(self, net: Net, param_init_net: Net, param: BlobReference, grad: Any = None, by: Any = None) -> Any:
        """Record the penalty and return its blob (`by="on_loss"`), or record the projection (`"after_optimizer"`)."""
        if not isinstance(param, BlobReference):
            raise ModelError(f"A regularizer takes its parameter as a BlobReference, and not as {param!r}.")
        if by == RegularizationBy.ON_LOSS:
            return self._run_on_loss(net, param_init_net, param, grad)
        if by != RegularizationBy.AFTER_OPTIMIZER:
            raise ModelError(f"{type(self).__name__} needs by='on_loss' or by='after_optimizer', and not by={by!r}.")
        with core.role(core.Role.UPDATE):
            return self._run_after_optimizer(net, param_init_net, param, grad)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if name != "kEpsilon")
        return f"{type(self).__name__}({settings})"

    def _run_on_loss(self, net: Net, param_init_net: Net, param: BlobReference, grad: Any = None) -> Any:
        return None

    def _run_after_optimizer(self, net: Net, param_init_net: Net, param: BlobReference, grad: Any) -> Any:
        return None

    def _feature_grouping(self, param: BlobReference, net: Net) -> BlobReference:
        """The length of each column: all the weights of one input feature."""
        return _root(net, net.ReduceFrontSum(net.Sqr(param, _fresh(net, param, "sqr")), _fresh(net, param, "sums")))

    def _ensure_clipped(
        self,
        net: Net,
        param: BlobReference,
        grad: Any = None,
        min: float | None = None,
        max: float | None = None,
        open_range: bool = False,
        left_open: bool = False,
        right_open: bool = False,
    ) -> None:
        low = None if min is None else float(min) + self.kEpsilon * (open_range or left_open)
        high = None if max is None else float(max) - self.kEpsilon * (open_range or right_open)
        net.EnsureClipped(_touched(param, grad), param, min=low, max=high)


class L1Norm(Regularizer):
    """The penalty `reg_lambda * sum(|w|)`."""

    def __init__(self, reg_lambda: float) -> None:
        super().__init__()
        self.reg_lambda = _at_least_zero("reg_lambda", reg_lambda)

    def _run_on_loss(self, net: Net, param_init_net: Net, param: BlobReference, grad: Any = None) -> BlobReference:
        return _scaled(net, net.LpNorm(param, _fresh(net, param, "l1_regularization"), p=1), self.reg_lambda)


class L2Norm(Regularizer):
    """The penalty `reg_lambda * sum(w ** 2)`, whose gradient is `2 * reg_lambda * w`."""

    def __init__(self, reg_lambda: float) -> None:
        super().__init__()
        self.reg_lambda = _at_least_zero("reg_lambda", reg_lambda)

    def _run_on_loss(self, net: Net, param_init_net: Net, param: BlobReference, grad: Any = None) -> BlobReference:
        return _scaled(net, net.LpNorm(param, _fresh(net, param, "l2_regularization"), p=2), self.reg_lambda)


class L1NormTrimmed(Regularizer):
    """`L1Norm` that spares the `k` largest magnitudes along the last axis."""

    def __init__(self, reg_lambda: float, k: int) -> None:
        super().__init__()
        self.reg_lambda, self.k = _at_least_zero("reg_lambda", reg_lambda), _count("k", k)

    def _run_on_loss(self, net: Net, param_init_net: Net, param: BlobReference, grad: Any = None) -> BlobReference:
        magnitudes = net.Abs(param, _fresh(net, param, "abs"))
        largest = net.TopK(magnitudes, [_fresh(net, param, "top"), _fresh(net, param, "top_indices")], k=self.k)[0]
        sums = [net.SumElements(blob, _fresh(net, blob, "sum")) for blob in (magnitudes, largest)]
        return _scaled(net, net.Sub(sums, _fresh(net, param, "l1_trimmed_regularization")), self.reg_lambda)


class ElasticNet(Regularizer):
    """`L1Norm(l1)` plus `L2Norm(l2)`."""

    def __init__(self, l1: float, l2: float) -> None:
        super().__init__()
        self.l1, self.l2 = _at_least_zero("l1", l1), _at_least_zero("l2", l2)

    def _run_on_loss(self, net: Net, param_init_net: Net, param: BlobReference, grad: Any = None) -> BlobReference:
        terms = [part._run_on_loss(net, param_init_net, param) for part in (L1Norm(self.l1), L2Norm(self.l2))]
        return net.Add(terms, _fresh(net, param, "elastic_net_regularization"))


class ElasticNetL1NormTrimmed(Regularizer):
    """`L1NormTrimmed(l1, k)` plus `L2Norm(l2)`."""

    def __init__(self, l1: float, l2: float, k: int) -> None:
        super().__init__()
        self.l1, self.l2, self.k = _at_least_zero("l1", l1), _at_least_zero("l2", l2), _count("k", k)

    def _run_on_loss(self, net: Net, param_init_net: Net, param: BlobReference, grad: Any = None) -> BlobReference:
        parts = L1NormTrimmed(self.l1, self.k), L2Norm(self.l2)
        terms = [part._run_on_loss(net, param_init_net, param) for part in parts]
        return net.Add(terms, _fresh(net, param, "elastic_net_l1_trimmed_regularization"))


class LpNorm(Regularizer):
    """`reg_lambda` times the p-norm of the lengths of the columns. With p below 1 it selects input features."""

    def __init__(self, reg_lambda: float, p_value: float = 0.5) -> None:
        super().__init__()
        self.reg_lambda, self.p_value = _at_least_zero("reg_lambda", reg_lambda), _above_zero("p_value", p_value)

    def _run_on_loss(self, net: Net, param_init_net: Net, param: BlobReference, grad: Any = None) -> BlobReference:
        powers = net.Pow(self._feature_grouping(param, net), _fresh(net, param, "lp"), exponent=float(self.p_value))
        total = net.ReduceFrontSum(powers, _fresh(net, powers, "sum"))
        norm = net.Pow(total, _fresh(net, param, "dense_feature_regularization"), exponent=1 / self.p_value)
        return _scaled(net, norm, self.reg_lambda)


class L0ApproxNorm(Regularizer):
    """`reg_lambda` times a count of the columns beyond `budget`. A column shorter than `alpha` counts in part."""

    def __init__(self, reg_lambda: float, alpha: float = 0.01, budget: float = 0) -> None:
        super().__init__()
        self.reg_lambda, self.alpha = _at_least_zero("reg_lambda", reg_lambda), _above_zero("alpha", alpha)
        self.budget = _at_least_zero("budget", budget)

    def _run_on_loss(self, net: Net, param_init_net: Net, param: BlobReference, grad: Any = None) -> BlobReference:
        capped = net.Clip(self._feature_grouping(param, net), _fresh(net, param, "l0"), max=float(self.alpha))
        count = _scaled(net, net.ReduceFrontSum(capped, _fresh(net, capped, "sum")), 1 / self.alpha)
        if self.budget:
            budget = net.ConstantFill([], _fresh(net, param, "budget"), shape=[1], value=float(self.budget))
            count = net.Relu(net.Sub([count, budget], _fresh(net, count, "excess")), _fresh(net, count, "over"))
        return net.Scale(count, _fresh(net, param, "dense_feature_regularization"), scale=float(self.reg_lambda))


class GroupL1Norm(Regularizer):
    """The group lasso: `reg_lambda * sum(sqrt(size) * norm)` over runs of columns whose sizes are `groups`."""

    def __init__(self, reg_lambda: float, groups: Sequence[int], stabilizing_val: float = 0) -> None:
        super().__init__()
        if not isinstance(groups, list | tuple) or not groups or any(size < 0 for size in groups):
            raise ModelError(f"groups must be a list of the numbers of columns in each group, not {groups!r}.")
        self.reg_lambda, self.groups = _at_least_zero("reg_lambda", reg_lambda), list(groups)
        self.stabilizing_val = _at_least_zero("stabilizing_val", stabilizing_val)

    def _run_on_loss(self, net: Net, param_init_net: Net, param: BlobReference, grad: Any = None) -> BlobReference:
        columns = net.ReduceFrontSum(net.Sqr(param, _fresh(net, param, "sqr")), _fresh(net, param, "sums"))
        sizes = net.Const(np.array(self.groups, np.int32), _fresh(net, param, "group_sizes"))
        squares = net.LengthsSum([columns, sizes], _fresh(net, param, "group_squares"))
        if self.stabilizing_val:
            floor = net.Const(float(self.stabilizing_val), _fresh(net, squares, "floor"))
            squares = net.Add([squares, floor], _fresh(net, squares, "stabilized"))
        weights = net.Const(np.sqrt(self.groups) * self.reg_lambda, _fresh(net, param, "group_weights"), np.float32)
        terms = net.Mul([_root(net, squares), weights], _fresh(net, param, "group_norms"))
        return net.LpNorm(terms, _fresh(net, param, "group_l1_regularization"), p=1)


class LogBarrier(Regularizer):
    """Keeps a parameter positive by the penalty `-reg_lambda * sum(log(w))`, which fades by a rate policy."""

    def __init__(
        self, reg_lambda: float, discount_policy: str = "inv", discount_options: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__()
        self.reg_lambda, self.discount_policy = _above_zero("reg_lambda", reg_lambda), discount_policy
        self.discount_options = discount_options or ({"gamma": 1.0, "power": 1.0} if discount_policy == "inv" else {})

    def _run_on_loss(self, net: Net, param_init_net: Net, param: BlobReference, grad: Any = None) -> BlobReference:
        discount = net.LearningRate(
            utils.BuildUniqueMutexIter(param_init_net, net),
            _fresh(net, param, "log_barrier_discount"),
            base_lr=-float(self.reg_lambda),
            policy=self.discount_policy,
            **self.discount_options,
        )
        logs = net.Log(net.Clip(param, _fresh(net, param, "non_neg"), min=self.kEpsilon), _fresh(net, param, "log"))
        return net.Mul([net.SumElements(logs, _fresh(net, logs, "sum")), discount], _fresh(net, param, "log_barrier"))

    def _run_after_optimizer(self, net: Net, param_init_net: Net, param: BlobReference, grad: Any) -> None:
        self._ensure_clipped(net, param, grad, min=0, open_range=True)


class BoundedGradientProjection(Regularizer):
    """Clips a parameter to [lb, ub] after each update. An open end moves inwards by `epsilon`."""

    def __init__(
        self,
        lb: float | None = None,
        ub: float | None = None,
        left_open: bool = False,
        right_open: bool = False,
        epsilon: float | None = None,
    ) -> None:
        super().__init__()
        self.lb, self.ub, self.left_open, self.right_open = lb, ub, left_open, right_open
        self.kEpsilon = self.kEpsilon if epsilon is None else _above_zero("epsilon", epsilon)
        if lb is not None and ub is not None and not lb + self.kEpsilon * left_open <= ub - self.kEpsilon * right_open:
            raise ModelError(f"No value lies between the bounds lb={lb} and ub={ub}.")

    def _run_after_optimizer(self, net: Net, param_init_net: Net, param: BlobReference, grad: Any) -> None:
        self._ensure_clipped(net, param, grad, self.lb, self.ub, left_open=self.left_open, right_open=self.right_open)


class MaxNorm(Regularizer):
    """After each update, shortens the rows that are longer than `norm`. The parameter's own type decides `dtype`."""

    def __init__(self, norm: float = 1.0, dtype: str | None = None) -> None:
        super().__init__()
        self.norm = _above_zero("norm", norm)

    def _run_after_optimizer(self, net: Net, param_init_net: Net, param: BlobReference, grad: Any) -> None:
        net.SparseNormalize(_touched(param, grad), param, use_max_norm=True, norm=float(self.norm))


class ConstantNorm(Regularizer):
    """After each update, scales the rows to the length `norm`."""

    def __init__(self, norm: float = 1.0) -> None:
        super().__init__()
        self.norm = _above_zero("norm", norm)

    def _run_after_optimizer(self, net: Net, param_init_net: Net, param: BlobReference, grad: Any) -> None:
        net.SparseNormalize(_touched(param, grad), param, use_max_norm=False, norm=float(self.norm))


class SparseLpNorm(Regularizer):
    """After each update, shrinks the touched rows: by the amount `reg_lambda` for p = 1, by that share for p = 2."""

    def __init__(self, p: float, reg_lambda: float) -> None:
        super().__init__()
        if p not in (1, 2) or not 0 < reg_lambda < 1:
            raise ModelError(f"p must be 1 or 2 and reg_lambda between 0 and 1, but they are {p} and {reg_lambda}.")
        self.p, self.reg_lambda = p, reg_lambda

    def _run_after_optimizer(self, net: Net, param_init_net: Net, param: BlobReference, grad: Any) -> None:
        net.SparseLpRegularizer(_touched(param, grad), param, p=float(self.p), reg_lambda=float(self.reg_lambda))


class SparseL1Norm(SparseLpNorm):
    """`SparseLpNorm` with p = 1."""

    def __init__(self, reg_lambda: float) -> None:
        super().__init__(1.0, reg_lambda)


class SparseL2Norm(SparseLpNorm):
    """`SparseLpNorm` with p = 2."""

    def __init__(self, reg_lambda: float) -> None:
        super().__init__(2.0, reg_lambda)


def _fresh(net: Net, source: BlobReference, suffix: str) -> BlobReference:
    return net.NextBlob(f"{source}_{suffix}")


def _scaled(net: Net, blob: BlobReference, factor: float) -> BlobReference:
    return net.Scale(blob, blob, scale=float(factor))


def _root(net: Net, squares: BlobReference) -> BlobReference:
    """A square root whose gradient at zero is zero. These penalties drive groups there, and must not then give NaN."""
    return net.Sqrt(net.Clip(squares, _fresh(net, squares, "positive"), min=1e-36), _fresh(net, squares, "root"))


def _touched(param: BlobReference, grad: Any) -> list[BlobReference]:
    """The inputs of a projection: under a sparse gradient, it visits only the rows that were updated."""
    return [param, grad.indices] if isinstance(grad, core.GradientSlice) else [param]


def _at_least_zero(name: str, value: float) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= value < math.inf):
        raise ModelError(f"{name} must be a finite number that is not negative, not {value!r}.")
    return value


def _count(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or value < 1:
        raise ModelError(f"{name} must be a positive integer, not {value!r}.")
    return int(value)


def _above_zero(name: str, value: float) -> float:
    if _at_least_zero(name, value) == 0:
        raise ModelError(f"{name} must be above 0.")
    return value
