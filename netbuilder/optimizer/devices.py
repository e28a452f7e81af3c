"""Where a parameter lives, for Caffe2 programs that call optimizers by hand under a `DeviceScope`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from netbuilder import core
from netbuilder.errors import ModelError
from netbuilder.model_helper import ModelHelper
from netbuilder.proto.caffe2_pb2 import DeviceOption


def _get_param_to_device(model: ModelHelper) -> dict[str, DeviceOption]:
    operators = [*model.net.Proto().op, *model.param_init_net.Proto().op]
    return {blob: op.device_option for op in operators for blob in (*op.input, *op.output)}


def gpu_scopes(model: ModelHelper) -> Callable[[str], contextlib.AbstractContextManager[None]]:
    """A function that gives a parameter on a GPU that device's scope, in which Caffe2 names its rate after the GPU."""
    operators = (op for op in model.param_init_net.Proto().op if op.HasField("device_option"))
    devices = {blob: op.device_option for op in operators for blob in op.output}

    def scope_of(param: str) -> contextlib.AbstractContextManager[None]:
        if param not in devices or not core.IsGPUDeviceType(devices[param].device_type):
            return contextlib.nullcontext()
        return core.DeviceScope(core.DeviceOption(devices[param].device_type, devices[param].device_id))

    return scope_of


def get_param_device(
    param_name: Any,
    grad: Any,
    param_to_device: Mapping[str, DeviceOption] | None = None,
    default_device: DeviceOption | None = None,
) -> DeviceOption:
    """The device option of a parameter, or else of its gradient, or else the default."""
    blobs = [param_name, *(grad if isinstance(grad, core.GradientSlice) else [grad])]
    known = param_to_device or {}
    device = next((known[str(blob)] for blob in blobs if str(blob) in known), default_device)
    if device is None:
        raise ModelError(f"No operator tells the device of {str(param_name)!r}. Pass default_device.")
    return device
