"""The fill operator that makes a given array."""

from __future__ import annotations

from typing import Any

import numpy as np

from netbuilder.core.devices import DataType
from netbuilder.errors import ArgumentError
from netbuilder.proto.values import to_tensor_proto

_FILLS = {
    "bool": "GivenTensorBoolFill",
    "int16": "GivenTensorInt16Fill",
    "int32": "GivenTensorIntFill",
    "int64": "GivenTensorInt64Fill",
}


def constant_fill(value: Any, dtype: Any = None) -> tuple[str, dict[str, Any]]:
    """The type and the arguments of the operator. As in Caffe2, numbers of other types become float32."""
    if isinstance(value, bool) and dtype is None:
        return "ConstantFill", {"dtype": DataType.BOOL, "value": value}
    array = np.asarray(value, dtype)
    arguments = {"shape": array.shape, "values": array.ravel()}
    if array.dtype.kind in "SUO":
        if not all(isinstance(item, str | bytes) for item in array.ravel().tolist()):
            raise ArgumentError(f"A constant holds numbers or strings, not {value!r:.60}.")
        return "GivenTensorStringFill", arguments
    if array.dtype.name in _FILLS:
        return _FILLS[array.dtype.name], arguments
    if array.dtype == np.float64 and dtype is not None:
        # A list of floats would be rounded to float32.
        return "GivenTensorDoubleFill", {"shape": array.shape, "values": to_tensor_proto(array.ravel())}
    return "GivenTensorFill", {"shape": array.shape, "values": array.ravel().astype(np.float32)}
