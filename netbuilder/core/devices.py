"""Element types, device options and start-up flags."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable

from netbuilder.errors import NetBuilderWarning
from netbuilder.proto import caffe2_pb2
from netbuilder.proto.devices import GPU_TYPES

# These flags chose logging, threads and allocation in Caffe2; none changes a result.
_HARMLESS_FLAGS = ("caffe2_", "logtostderr", "minloglevel", "v")
_init_args: list[str] = []


class DataType:
    """Caffe2's numbers for element types."""

    UNDEFINED = 0
    FLOAT = 1
    INT32 = 2
    BYTE = 3
    STRING = 4
    BOOL = 5
    UINT8 = 6
    INT8 = 7
    UINT16 = 8
    INT16 = 9
    INT64 = 10
    FLOAT16 = 12
    DOUBLE = 13
    ZERO_COLLISION_HASH = 14
    REBATCHING_BUFFER = 15


def GlobalInit(args: Iterable[str]) -> bool:
    """Accept Caffe2's start-up flags, which change nothing here. A flag that was not Caffe2's gets a warning."""
    args = list(args)
    for flag in args[1:]:
        if flag.startswith("-") and not flag.lstrip("-").startswith(_HARMLESS_FLAGS):
            warnings.warn(f"GlobalInit does not know the flag {flag!r}.", NetBuilderWarning, stacklevel=2)
    _init_args.extend(args[1:])
    return True


def SetEnginePref(*preferences: object) -> None:
    """Changes nothing: each operator has one engine."""


SetGlobalEnginePref = SetOpEnginePref = SetPerOpEnginePref = SetEnginePref


def GetGlobalInitArgs() -> list[str]:
    """The flags that `GlobalInit` was given."""
    return list(_init_args)


def DeviceOption(
    device_type: int,
    device_id: int = 0,
    random_seed: int | None = None,
    node_name: str | None = None,
    numa_node_id: int | None = None,
    extra_info: Iterable[str] | None = None,
) -> caffe2_pb2.DeviceOption:
    """A device option. Any can be recorded; a GPU's runs, on the CPU, only with NETBUILDER_GPU_ON_CPU=1."""
    return caffe2_pb2.DeviceOption(
        device_type=device_type,
        device_id=device_id,
        random_seed=random_seed,
        node_name=node_name,
        numa_node_id=numa_node_id,
        extra_info=extra_info,
    )


def IsGPUDeviceType(device_type: int) -> bool:
    return device_type in GPU_TYPES


def InferOpBlobDevices(op: caffe2_pb2.OperatorDef) -> tuple[list[caffe2_pb2.DeviceOption], ...]:
    """The device of each input, and of each output. It is the operator's own."""
    return tuple([copy.copy(op.device_option) for _ in blobs] for blobs in (op.input, op.output))


def InferOpBlobDevicesAsDict(op: caffe2_pb2.OperatorDef) -> tuple[dict[str, caffe2_pb2.DeviceOption], ...]:
    """`InferOpBlobDevices`, by the names of the blobs."""
    return tuple({name: copy.copy(op.device_option) for name in blobs} for blobs in (op.input, op.output))


def device_option_equal(
    opt1: caffe2_pb2.DeviceOption | None,
    opt2: caffe2_pb2.DeviceOption | None,
    ignore_node_name: bool = True,
    ignore_random_seed: bool = True,
) -> bool:
    """Whether two options name the same device. All CPUs are one device."""
    if opt1 is None or opt2 is None:
        return opt1 is opt2
    compared = ["device_type"]
    compared += ["device_id"] if opt1.device_type != caffe2_pb2.CPU else []
    compared += [] if ignore_node_name else ["node_name"]
    compared += [] if ignore_random_seed else ["random_seed"]
    return all(getattr(opt1, name) == getattr(opt2, name) for name in compared)
