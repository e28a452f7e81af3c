"""Where a parameter lives, for Caffe2 programs that call optimizers by hand under a `DeviceScope`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from netbuilder import core
from netbuilder.errors import ModelError
from netbuilder.model_helper import ModelHelper
from netbuilder.proto.caffe2_pb2 import DeviceOption


def _get_param_to_device(model: ModelHelper) -> dict[str, DeviceOption]:
    operators = [*model.net.Proto().op, *model.param_init_net.Proto().op]
    return {blob: op.device_option for op in operators for blob in (*op.input, *op.output)}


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
