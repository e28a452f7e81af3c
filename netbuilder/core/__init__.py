"""Nets, blob references, operators and their gradients: Caffe2's `core`."""

from netbuilder.core.backward import IR
from netbuilder.core.blob import BlobReference, GradientSlice, ScopedBlobReference, ScopedName, output_to_list
from netbuilder.core.dag import get_op_ids_in_path, get_output_producers, get_ssa, get_undefined_blobs
from netbuilder.core.devices import (
    DataType,
    DeviceOption,
    GetGlobalInitArgs,
    GlobalInit,
    InferOpBlobDevices,
    InferOpBlobDevicesAsDict,
    IsGPUDeviceType,
    SetEnginePref,
    SetGlobalEnginePref,
    SetOpEnginePref,
    SetPerOpEnginePref,
    device_option_equal,
)
from netbuilder.core.gradient_registry import GradientRegistry
from netbuilder.core.net import Net, get_net_name, net_name_prefix
from netbuilder.core.operators import (
    CreateOperator,
    CreatePythonOperator,
    IsOperator,
    IsOperatorWithEngine,
    RefreshRegisteredOperators,
    role,
    user_location,
)
from netbuilder.core.plan import ExecutionStep, Plan, execution_step, scoped_execution_step, to_execution_step
from netbuilder.ops import registry
from netbuilder.proto.caffe2_pb2 import Role
from netbuilder.scope import DeviceScope, NameScope

_REGISTERED_OPERATORS = registry.NAMES  # Scripts and tests look here to see whether an operator exists.

__all__ = [
    "IR",
    "BlobReference",
    "CreateOperator",
    "CreatePythonOperator",
    "DataType",
    "DeviceOption",
    "DeviceScope",
    "ExecutionStep",
    "GetGlobalInitArgs",
    "GlobalInit",
    "GradientRegistry",
    "GradientSlice",
    "InferOpBlobDevices",
    "InferOpBlobDevicesAsDict",
    "IsGPUDeviceType",
    "IsOperator",
    "IsOperatorWithEngine",
    "NameScope",
    "Net",
    "Plan",
    "RefreshRegisteredOperators",
    "Role",
    "ScopedBlobReference",
    "ScopedName",
    "SetEnginePref",
    "SetGlobalEnginePref",
    "SetOpEnginePref",
    "SetPerOpEnginePref",
    "device_option_equal",
    "execution_step",
    "get_net_name",
    "get_op_ids_in_path",
    "get_output_producers",
    "get_ssa",
    "get_undefined_blobs",
    "net_name_prefix",
    "output_to_list",
    "role",
    "scoped_execution_step",
    "to_execution_step",
    "user_location",
]


def __getattr__(name: str) -> object:
    """`core.C` is `workspace.C`, which is built on this package and so cannot be imported with it."""
    if name != "C":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from netbuilder import workspace

    return workspace.C
