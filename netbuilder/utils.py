"""Small helpers for arguments, tensors and protos: Caffe2's `utils`."""

from __future__ import annotations

import copy
import functools
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from netbuilder import core, proto
from netbuilder.errors import ArgumentError, UsageError
from netbuilder.proto import DecodeError, Message, caffe2_pb2, values

__all__ = [
    "ITERATION_MUTEX_NAME",
    "NCHW2NHWC",
    "NHWC2NCHW",
    "OPTIMIZER_ITERATION_NAME",
    "ArgsToDict",
    "BuildUniqueMutexIter",
    "Caffe2TensorToNumpyArray",
    "ConvertProtoToBinary",
    "DebugMode",
    "EnumClassKeyVals",
    "GetContentFromProto",
    "GetContentFromProtoString",
    "MakeArgument",
    "NumpyArrayToCaffe2Tensor",
    "OpAlmostEqual",
    "ResetBlobs",
    "TryReadProtoWithClass",
    "debug",
    "raiseIfNotEqual",
]

M = TypeVar("M", bound=Message)

OPTIMIZER_ITERATION_NAME = "optimizer_iteration"
ITERATION_MUTEX_NAME = "iteration_mutex"


def MakeArgument(key: str, value: Any) -> caffe2_pb2.Argument:
    """An `Argument` that holds a number, a string, a net, or a list or an array of one of these."""
    return values.make_argument(key, value)


def ArgsToDict(args: Iterable[caffe2_pb2.Argument]) -> dict[str, Any]:
    """The arguments' values by name, as they are stored: strings are bytes. An empty argument gives None."""
    return {
        arg.name: next((value for field, value in arg.present_fields() if field.name != "name"), None) for arg in args
    }


def NumpyArrayToCaffe2Tensor(arr: np.ndarray, name: str | None = None) -> caffe2_pb2.TensorProto:
    return values.to_tensor_proto(np.asarray(arr), name)


def Caffe2TensorToNumpyArray(tensor: caffe2_pb2.TensorProto) -> np.ndarray:
    return values.to_array(tensor)


def OpAlmostEqual(
    op_a: caffe2_pb2.OperatorDef, op_b: caffe2_pb2.OperatorDef, ignore_fields: str | list[str] | None = None
) -> bool:
    """Whether two operators are equal but for the named fields."""
    first, second = copy.copy(op_a), copy.copy(op_b)
    for name in [ignore_fields] if isinstance(ignore_fields, str) else ignore_fields or ():
        first.ClearField(name)
        second.ClearField(name)
    return first == second


def TryReadProtoWithClass(cls: type[M], s: str | bytes) -> M:
    """A message from its text format, or else from its bytes."""
    try:
        return proto.parse_text(s, cls)
    except DecodeError:
        if isinstance(s, str):
            raise
    return cls.FromString(s)


def GetContentFromProto(obj: Message, function_map: Mapping[type, Callable[[Any], Any]]) -> Any:
    """The result of the function that is listed for the message's class."""
    return function_map[type(obj)](obj) if type(obj) in function_map else None


def GetContentFromProtoString(s: str | bytes, function_map: Mapping[type, Callable[[Any], Any]]) -> Any:
    """The result of the function of the first listed class that `s` can be read as."""
    for cls, function in function_map.items():
        try:
            message: Message = TryReadProtoWithClass(cls, s)
        except DecodeError:
            continue
        return function(message)
    raise DecodeError(f"The string is none of: {', '.join(cls.__name__ for cls in function_map)}.")


def ConvertProtoToBinary(proto_class: type[Message], filename: str, out_filename: str) -> None:
    Path(out_filename).write_bytes(TryReadProtoWithClass(proto_class, Path(filename).read_bytes()).SerializeToString())


def ResetBlobs(blobs: Iterable[Any]) -> None:
    """Free the memory of blobs in the current workspace."""
    from netbuilder import workspace

    for blob in blobs:
        workspace.ResetBlob(blob)


def BuildUniqueMutexIter(
    init_net: core.Net, net: core.Net, iter: Any = None, iter_mutex: Any = None, iter_val: int = 0
) -> core.BlobReference:
    """The step counter that optimizers share. The first call for an init net records it."""
    counter = core.BlobReference(OPTIMIZER_ITERATION_NAME if iter is None else iter)
    if init_net.BlobIsDefined(counter):
        return init_net.GetBlobRef(counter)
    on_cpu = core.DeviceOption(caffe2_pb2.CPU, extra_info=["device_type_override:cpu"])
    with core.DeviceScope(on_cpu):
        counter = init_net.ConstantFill([], counter, shape=[1], value=iter_val, dtype=core.DataType.INT64)
        mutex = init_net.CreateMutex([], core.BlobReference(ITERATION_MUTEX_NAME if iter_mutex is None else iter_mutex))
        net.AtomicIter([mutex, counter], counter)
    return counter


def EnumClassKeyVals(cls: type) -> dict[str, str]:
    """The upper-case string attributes of a class. No two may be equal."""
    found = {name: getattr(cls, name) for name in dir(cls) if name.isupper() and isinstance(getattr(cls, name), str)}
    if len(set(found.values())) < len(found):
        raise UsageError(f"Two names of {cls.__name__} have the same value: {found}.")
    return found


def raiseIfNotEqual(a: Any, b: Any, msg: str) -> None:
    if a != b:
        raise ArgumentError(f"{msg}. {a} != {b}")


def NHWC2NCHW(tensor: np.ndarray) -> np.ndarray:
    return np.moveaxis(tensor, -1, 1) if tensor.ndim > 1 else tensor


def NCHW2NHWC(tensor: np.ndarray) -> np.ndarray:
    return np.moveaxis(tensor, 1, -1)


class DebugMode:
    """`DebugMode.run(main)` opens the debugger where an exception leaves `main`."""

    @classmethod
    def run(cls, func: Callable[[], Any]) -> Any:
        try:
            return func()
        except Exception:
            import pdb  # It is slow to load.

            traceback.print_exc()
            pdb.post_mortem()
            raise


def debug(f: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function so that it runs in `DebugMode`."""

    @functools.wraps(f)
    def debugged(*args: Any, **kwargs: Any) -> Any:
        return DebugMode.run(lambda: f(*args, **kwargs))

    return debugged
