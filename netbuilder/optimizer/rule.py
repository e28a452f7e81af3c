"""Optimizers that are one rule over tensors. The rule names its slots where it uses them, and all else follows."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from netbuilder import core
from netbuilder.errors import ModelError, NetBuilderError
from netbuilder.modeling.net_parts import filled_shapes
from netbuilder.modeling.parameter_info import ParameterInfo
from netbuilder.ops.updates.analysis import acts_on_rows, probe
from netbuilder.ops.updates.rule_operators import operator_of, settings_of
from netbuilder.ops.updates.state import Rule, SlotSpec
from netbuilder.optimizer.base import Optimizer
from netbuilder.optimizer.schedule import Policy
from netbuilder.optimizer.settings import by_own_names, require_range, schedule_arguments, warn

_DATA_TYPES = {"float32": "FLOAT", "float64": "DOUBLE", "int32": "INT32", "int64": "INT64", "bool": "BOOL"}


@dataclass(frozen=True)
class Update:
    """The blobs that one parameter's update reads."""

    net: core.Net
    init_net: core.Net
    param: core.BlobReference
    slots: dict[str, core.BlobReference]
    indices: core.BlobReference | None
    grad: core.BlobReference
    lr: core.BlobReference
    iteration: core.BlobReference
    dedup: str | None
    shape: Sequence[int] | None

    @property
    def is_sparse(self) -> bool:
        return self.indices is not None

    @property
    def state(self) -> list[core.BlobReference]:
        return [self.param, *self.slots.values()]

    @property
    def gradient(self) -> list[core.BlobReference]:
        return [self.grad] if self.indices is None else [self.indices, self.grad]

    def record(self, op_type: str, inputs: Sequence[Any], outputs: Sequence[Any], **arguments: Any) -> None:
        """Record an operator, and tell it how to merge repeated ids if the gradient is sparse."""
        merging = {"dedup": self.dedup} if self.is_sparse and self.dedup else {}
        getattr(self.net, op_type)(inputs, outputs, **arguments, **merging)


class RuleOptimizer(Optimizer):
    """An optimizer whose static method `rule` returns the new parameter. Its keywords are the optimizer's settings::

        class SignSgd(RuleOptimizer):
            @staticmethod
            def rule(param, grad, *, lr=0.01, beta=0.9):
                mean = param.slot("mean")
                return param - lr * graph.sign(mean.assign(beta * mean + (1 - beta) * grad))

    The rule gets `lr` as a scalar tensor, after its schedule, and the other settings as plain values. If it treats
    rows independently, a sparse gradient runs it on the touched rows alone.

    Args:
        lr: The base rate.
        policy: The schedule of the rate: a name, whose arguments are given here too, or a function of the step.
        sparse_dedup_aggregator: How the gradients of a repeated id are merged: by their "sum", the default, or "mean".
    """

    rule: ClassVar[Rule]
    lars: float | None = None

    _operator: ClassVar[str] = ""
    _definition: ClassVar[str | None] = None
    _rate_name: ClassVar[str] = "lr"
    _counts_steps: ClassVar[bool] = True

    def __init_subclass__(cls, *, registers: bool = True, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if registers and "rule" in vars(cls):
            for name in settings_of(cls.rule):
                if hasattr(RuleOptimizer, name) or name in ("policy", "sparse_dedup_aggregator", "init_kwargs"):
                    raise ModelError(f"The rule of {cls.__name__} cannot have a setting named {name!r}. Rename it.")
            words = cls.__name__.removesuffix("Optimizer").split("_")
            name = "".join(word[:1].upper() + word[1:] for word in words) + "Update"
            cls._operator, cls._definition = operator_of(cls.rule, name)

    def __init__(
        self,
        lr: float | None = None,
        *,
        policy: Policy = "fixed",
        sparse_dedup_aggregator: str | None = None,
        **kwargs: Any,
    ) -> None:
        if not hasattr(self, "rule"):
            raise ModelError(f"{type(self).__name__} needs a static method `rule(param, grad, *, lr, ...)`.")
        settings = settings_of(type(self).rule)
        kwargs = by_own_names(type(self).__name__, kwargs if lr is None else {"lr": lr, **kwargs}, settings)
        values = {name: kwargs.pop(name, each.default) for name, each in settings.items()}
        if missing := [name for name, value in values.items() if value is inspect.Parameter.empty]:
            raise ModelError(
                f"{type(self).__name__} needs the argument {missing[0]!r}, for which its rule has no default."
            )
        vars(self).update(values)
        self._setup(policy, sparse_dedup_aggregator, kwargs, lenient=False)

    def _setup(
        self, policy: Policy, sparse_dedup_aggregator: str | None, kwargs: Mapping[str, Any], lenient: bool = True
    ) -> None:
        """Finish a constructor that has stored the rate and the rule's settings. Caffe2's are `lenient`."""
        owner = type(self).__name__
        require_range(owner, self._rate_name, self._rate)
        if self.lars is not None:
            self._require("lars")
        if sparse_dedup_aggregator and str(sparse_dedup_aggregator).lower() not in ("sum", "mean"):
            raise ModelError(f"sparse_dedup_aggregator is 'sum', 'mean' or None, and not {sparse_dedup_aggregator!r}.")
        own = [*vars(self), "policy", "sparse_dedup_aggregator"]
        self.init_kwargs = schedule_arguments(owner, self._rate, policy, kwargs, own, lenient=lenient)
        self.policy = policy
        self.sparse_dedup_aggregator = sparse_dedup_aggregator
        Optimizer.__init__(self)

    def _require(self, *names: str, below: float = math.inf, closed: bool = False) -> None:
        for name in names:
            require_range(type(self).__name__, name, getattr(self, name), below, closed=closed)

    @property
    def _rate(self) -> float:
        return getattr(self, self._rate_name)

    def __repr__(self) -> str:
        schedule = "" if self.policy == "fixed" else f", policy={getattr(self.policy, '__name__', self.policy)!r}"
        return f"{type(self).__name__}({self._rate:g}{schedule})"

    def scale_learning_rate(self, scale: float) -> None:
        setattr(self, self._rate_name, self._rate * scale)

    def splits_by_rows(self, shape: Sequence[int]) -> bool:
        if self.lars is not None or self._densifies(shape):
            return False
        rule = self._rule(sparse=True)
        return not probe(rule, tuple(shape), self._settings(rule)).reads_norm

    def _densifies(self, shape: Sequence[int]) -> bool:
        """Whether the rule needs the whole tensor, so that a sparse gradient is made dense for it."""
        rule = self._rule(sparse=True)
        return not acts_on_rows(rule, tuple(shape), self._settings(rule))

    def _rule(self, sparse: bool) -> Rule:
        return type(self).rule

    def _settings(self, rule: Rule) -> dict[str, Any]:
        """The values of a rule's keywords are the attributes of those names."""
        return {name: getattr(self, name) for name in settings_of(rule) if name != "lr" and hasattr(self, name)}

    def _run(self, net: core.Net, param_init_net: core.Net, param_info: ParameterInfo) -> None:
        if self._rate == 0:
            return
        param, grad = param_info.blob, param_info.grad
        indices, values = grad if isinstance(grad, core.GradientSlice) else (None, grad)
        assert values is not None
        self._check(param, sparse=indices is not None)
        self._clear_local_lr_multiplier()
        if self.lars is not None and indices is None:
            self._add_local_lr_multiplier(self._record_lars(net, param_init_net, param, values))
        elif self.lars is not None:
            warn(f"The gradient of {str(param)!r} is sparse, so lars changes nothing for it.")
        lr, iteration = self.build_lr(
            net, param_init_net, -self._recorded_rate(), policy=self.policy, **self.init_kwargs
        )
        slots = self._create_slots(param_init_net, param_info, sparse=indices is not None)
        self._aux_params.local.extend(slots.values())
        dedup = self.sparse_dedup_aggregator and self.sparse_dedup_aggregator.lower()
        shape = _shape_of(param_info, param_init_net)
        self._record(Update(net, param_init_net, param, slots, indices, values, lr, iteration, dedup, shape))

    def _check(self, param: core.BlobReference, sparse: bool) -> None:
        """Raise if the settings do not go with this kind of gradient."""

    def _recorded_rate(self) -> float:
        """The base rate, with the sign that the update operator expects."""
        return self._rate

    def _record(self, update: Update) -> None:
        settings = self._settings(type(self).rule)
        update.record(
            "Sparse" * update.is_sparse + self._operator,
            [update.param, *update.gradient, update.lr, *update.slots.values()],
            update.state,
            rule=self._definition,
            slots=list(update.slots) or None,
            unset=[name for name, value in settings.items() if value is None] or None,
            **settings,
        )

    def _share(self, blob: core.BlobReference) -> core.BlobReference:
        if blob not in self._aux_params.shared:
            self._aux_params.shared.append(blob)
        return blob

    def _record_lars(self, net: core.Net, init_net: core.Net, param: core.BlobReference, grad: Any) -> Any:
        inputs = [param, grad, *self.create_lars_inputs(init_net, 0.0, 1.0, math.inf)]
        return net.Lars(inputs, self.make_unique_blob_name(f"{param}_lars"), offset=self.lars, lr_min=0.0)

    def _create_slots(self, init_net: core.Net, info: ParameterInfo, sparse: bool) -> dict[str, core.BlobReference]:
        """Run the rule on placeholders to learn its slots, and record their fills."""
        rule = self._rule(sparse)
        shape = _shape_of(info, init_net)
        try:
            # Which slots a rule names hardly depends on the shape, so a matrix stands in for an unknown one.
            probed = (2, 2) if shape is None else tuple(shape)
            specs = probe(rule, probed, self._settings(rule), counts_steps=self._counts_steps).specs
        except NetBuilderError as error:
            raise type(error)(f"{type(self).__name__} cannot update {info.name!r}: {error}") from error
        return {name: _fill_slot(init_net, info.blob, shape, spec) for name, spec in specs.items()}


def _shape_of(info: ParameterInfo, init_net: core.Net) -> Sequence[int] | None:
    return filled_shapes(init_net).get(info.name) if info.shape is None else info.shape


def _fill_slot(init_net: core.Net, param: core.BlobReference, shape: Any, spec: SlotSpec) -> core.BlobReference:
    dtype = spec.dtype or np.dtype(np.float32)
    if spec.dtype is not None and dtype.name not in _DATA_TYPES:
        raise ModelError(f"The slot {spec.name!r} must have one of the types {', '.join(_DATA_TYPES)}, not {dtype}.")
    fill = {"value": dtype.type(spec.init).item()}
    if spec.dtype is not None:
        fill["dtype"] = getattr(core.DataType, _DATA_TYPES[dtype.name])
    name = param + "_" + spec.name
    if spec.per == "element" and (shape is None or init_net.BlobIsDefined(param)):
        return init_net.ConstantFill(param, name, extra_shape=list(spec.extra) or None, **fill)
    if spec.per == "row" and shape is None:
        rows = init_net.Slice(init_net.Shape(param, name + "_shape"), name + "_rows", starts=[0], ends=[1])
        return init_net.ConstantFill(rows, name, input_as_shape=True, extra_shape=list(spec.extra) or None, **fill)
    return init_net.ConstantFill([], name, shape=list(spec.stored_shape(tuple(shape or ()))), **fill)


def update_rule(rule: Rule) -> type[RuleOptimizer]:
    """Make an optimizer class of a function `rule(param, grad, *, lr, ...)` that returns the new parameter::

        @update_rule
        def RmsScaled(param, grad, *, lr=1e-3, decay=0.99, eps=1e-8):
            mean_square = param.slot("mean_square")
            smoothed = mean_square.assign(decay * mean_square + (1 - decay) * grad**2)
            return param - lr * grad / (graph.sqrt(smoothed) + eps)

        with UseOptimizer(RmsScaled(3e-4, decay=0.9)): ...

    It is compiled as the built-in rules are. See `RuleOptimizer` and `Param`.
    """
    members = {name: getattr(rule, name) for name in ("__doc__", "__module__", "__qualname__")}
    return type(rule.__name__, (RuleOptimizer,), {**members, "rule": staticmethod(rule)})
