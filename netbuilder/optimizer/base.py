"""`Optimizer`: what records the update of one parameter, and the rate that the update reads."""

from __future__ import annotations

import collections
import copy
import threading
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from netbuilder import core, scope, utils
from netbuilder.errors import ModelError
from netbuilder.modeling.parameter_info import ParameterInfo
from netbuilder.optimizer.schedule import Policy, record_factor

Self = TypeVar("Self", bound="Optimizer")

_optimizer_instance_count: dict[str, int] = collections.defaultdict(int)
_counting = threading.Lock()


class AuxOptimizerParams(NamedTuple):
    """The blobs that an optimizer has added: each parameter's slots, and what all of them share."""

    local: list[core.BlobReference]
    shared: list[core.BlobReference]


def reset_optimizer_instance_count() -> None:
    """Number the optimizers from 0 again. The number is in the name of each one's rate."""
    _optimizer_instance_count.clear()


class Optimizer:
    """The base of all optimizers. `optimizer(net, param_init_net, param, grad)` records one parameter's update.

    To write an optimizer, see `update_rule` and `RuleOptimizer`. One written for Caffe2 overrides `_run`.
    """

    frozen: ClassVar[bool] = False

    def __init__(self) -> None:
        self._aux_params = AuxOptimizerParams([], [])
        with _counting:
            self._instance_num = _optimizer_instance_count[type(self).__name__]
            _optimizer_instance_count[type(self).__name__] += 1
        self._lr_multiplier: core.BlobReference | None = None
        self._multiplied_net: str | None = None
        """If `build` set the multiplier, the name of the one net that it is for."""
        self._local_lr_multiplier: core.BlobReference | None = None
        self._model_lr_multiplier: core.BlobReference | None = None

    def __call__(self, net: core.Net, param_init_net: core.Net, param: Any, grad: Any = None) -> None:
        """Record the update of `param` by `grad`, or of a `ParameterInfo` that holds its gradient."""
        if grad is not None:
            param = ParameterInfo(None, core.BlobReference(param) if isinstance(param, str) else param, grad=grad)
        if not isinstance(param, ParameterInfo) or param.grad is None:
            raise ModelError(f"{type(self).__name__} needs the gradient of {str(param)!r} to update it.")
        with core.role(core.Role.UPDATE):
            self._run(net, param_init_net, param)

    def _run(self, net: core.Net, param_init_net: core.Net, param_info: ParameterInfo) -> None:
        raise NotImplementedError(f"{type(self).__name__} records no update. Derive it from RuleOptimizer.")

    def splits_by_rows(self, shape: Any) -> bool:
        """Whether a parameter of this shape may be cut into blocks of rows that are updated apart."""
        return False

    def record_evaluation(self, net: core.Net, param: core.BlobReference) -> None:
        """Record operators that overwrite `param` with the weights to evaluate, if those are not the trained ones."""

    def scale_learning_rate(self, scale: float) -> None:
        """Multiply the base rate. It acts on updates that are recorded afterwards."""
        raise NotImplementedError(f"{type(self).__name__} has no rate to scale.")

    def get_auxiliary_parameters(self) -> AuxOptimizerParams:
        """The blobs, other than the parameters, that hold this optimizer's state."""
        return self._aux_params

    @property
    def attributes(self) -> dict[str, Any]:
        """A copy of the settings."""
        return {name: copy.copy(value) for name, value in vars(self).items() if name != "_instance_num"}

    def get_cpu_blob_name(self, base_str: str, node_name: str = "") -> str:
        return f"{type(self).__name__}_{self._instance_num}_{base_str}{node_name}_cpu"

    def get_gpu_blob_name(self, base_str: str, gpu_id: int, node_name: str = "") -> str:
        return f"{type(self).__name__}_{self._instance_num}_{base_str}{node_name}_gpu{gpu_id}"

    def make_unique_blob_name(self, base_str: str) -> str:
        """A name that no other optimizer of this process uses."""
        device = scope.CurrentDeviceScope()
        if device is not None and core.IsGPUDeviceType(device.device_type):
            return self.get_gpu_blob_name(base_str, device.device_id, device.node_name)
        return self.get_cpu_blob_name(base_str, "" if device is None else device.node_name)

    def build_lr(
        self,
        net: core.Net,
        param_init_net: core.Net,
        base_learning_rate: float,
        learning_rate_blob: str | None = None,
        policy: Policy = "fixed",
        iter_val: int = 0,
        **kwargs: Any,
    ) -> tuple[core.BlobReference, core.BlobReference]:
        """The blobs of the rate, which is negated for operators that add it, and of the iteration."""
        iteration = utils.BuildUniqueMutexIter(param_init_net, net, iter_val=iter_val)
        name = learning_rate_blob or self._rate_name_in(net, repr((base_learning_rate, policy, kwargs)))
        lr = core.ScopedBlobReference(name, net)
        if not net.BlobIsDefined(lr):
            inputs = [iteration]
            if callable(policy):
                inputs, policy = [iteration, record_factor(policy, core.BlobReference(iteration, net))], "fixed"
            net.LearningRate(inputs, lr, base_lr=-float(base_learning_rate), policy=policy, **kwargs)
        for multiplier, name in (
            (self._lr_multiplier if self._multiplied_net in (None, net.Name()) else None, "scaled_lr"),
            (self._model_lr_multiplier, "scaled_lr"),
            (self._local_lr_multiplier, "local_scaled_lr"),
        ):
            if multiplier is not None:
                lr = net.Mul([lr, multiplier], self.make_unique_blob_name(name))
        return lr, iteration

    def _rate_name_in(self, net: core.Net, schedule: str) -> str:
        """A copied or unpickled optimizer may have the number of another. They share a rate only if it is the same."""
        name = self.make_unique_blob_name("lr")
        if schedule not in net.get_attributes(name):
            net.add_attribute(name, schedule)
        place = net.get_attributes(name).index(schedule)
        return f"{name}_{place}" if place else name

    def add_lr_multiplier(self, lr_multiplier: core.BlobReference | None) -> None:
        """Multiply the rate by this blob, in updates that are recorded afterwards."""
        self._lr_multiplier, self._multiplied_net = lr_multiplier, None

    def _add_local_lr_multiplier(self, local_lr_multiplier: core.BlobReference, is_gpu_blob: bool = False) -> None:
        self._local_lr_multiplier = local_lr_multiplier

    def _clear_local_lr_multiplier(self) -> None:
        self._local_lr_multiplier = None

    @staticmethod
    def dedup(net: core.Net, sparse_dedup_aggregator: str | None, grad: core.GradientSlice) -> core.GradientSlice:
        """`grad` with its repeated ids merged, if an aggregator is named."""
        return net.DeduplicateGradientSlices(grad, sparse_dedup_aggregator) if sparse_dedup_aggregator else grad

    def create_lars_inputs(
        self, param_init_net: core.Net, weight_decay: float, trust: float, lr_max: float
    ) -> tuple[core.BlobReference, ...]:
        """The last three inputs of the Lars operator."""
        values = {"weight_decay": weight_decay, "trust": trust, "lr_max": min(lr_max, float(np.finfo(np.float32).max))}
        return tuple(param_init_net.ConstantFill([], name, shape=[1], value=float(x)) for name, x in values.items())

    def _fork(self: Self) -> Self:
        """A twin with the same number, which can record without this optimizer knowing."""
        twin = copy.copy(self)
        twin._aux_params = AuxOptimizerParams([], [])
        return twin


class Frozen(Optimizer):
    """Leaves its parameters as they are. Their gradients are not computed."""

    frozen = True

    def _run(self, net: core.Net, param_init_net: core.Net, param_info: ParameterInfo) -> None:
        pass

    def splits_by_rows(self, shape: Any) -> bool:
        return True

    def scale_learning_rate(self, scale: float) -> None:
        pass

    def __repr__(self) -> str:
        return "Frozen()"
