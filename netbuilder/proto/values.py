"""Converts between Python or NumPy values and the messages that hold them."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from netbuilder.errors import ArgumentError
from netbuilder.proto.caffe2_pb2 import Argument, NetDef, OperatorDef, TensorProto
from netbuilder.proto.message import Message
from netbuilder.proto.wire import DecodeError

DTYPES: dict[int, np.dtype] = {
    TensorProto.DataType.Value(name): np.dtype(dtype)
    for name, dtype in {
        "FLOAT": "float32",
        "INT32": "int32",
        "STRING": "object",
        "BOOL": "bool",
        "UINT8": "uint8",
        "INT8": "int8",
        "UINT16": "uint16",
        "INT16": "int16",
        "INT64": "int64",
        "FLOAT16": "float16",
        "DOUBLE": "float64",
    }.items()
}
"""NumPy's type for each of Caffe2's type numbers."""

_DATA_TYPES = {dtype: number for number, dtype in DTYPES.items()}
_PAYLOADS = {"float32": "float_data", "float64": "double_data", "int64": "int64_data", "object": "string_data"}
_LONG = 1024


class Named:
    """The base of things that stand for their name when they are an argument."""

    __slots__ = ()


def data_type_of(dtype: Any) -> int:
    """Caffe2's type number for a NumPy type."""
    dtype = np.dtype(object if np.dtype(dtype).kind in "SU" else dtype).newbyteorder("=")
    if dtype not in _DATA_TYPES:
        raise ArgumentError(f"Caffe2 has no element type for {dtype}. Convert the array, to int64 or float32, say.")
    return _DATA_TYPES[dtype]


_PLAIN_FIELDS = {int: "i", float: "f", str: "s"}


def make_argument(name: str, value: Any) -> Argument:
    """An `Argument` that holds a number, a string, a net, a tensor, or a list or an array of one of these."""
    if plain := _PLAIN_FIELDS.get(type(value)):
        return Argument(name=name, **{plain: value})
    if type(value) in (list, tuple) and set(map(type, value)) == {int}:
        return Argument(name=name, ints=value)
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "fiub":
        return Argument(name=name, **{"floats" if value.dtype.kind == "f" else "ints": value.ravel()})
    if isinstance(value, np.ndarray):
        value = value.ravel().tolist() if value.ndim else value.item()
    field, single = _classify(value)
    if field:
        return Argument(name=name, **{field: single})
    if isinstance(value, Iterable) and not (isinstance(value, Mapping) and value):
        pairs = [_classify(item) for item in value]
        fields = {field for field, _ in pairs}
        plural = {"i": "ints", "f": "floats", "fi": "floats", "s": "strings", "n": "nets", "t": "tensors", "": "ints"}
        if "" not in fields and (chosen := plural.get("".join(sorted(fields)))):
            return Argument(name=name, **{chosen: [item for _, item in pairs]})
    raise ArgumentError(f"The argument {name!r} must be a number, a string, a net or a list of one kind: {value!r:.80}")


def _classify(value: Any) -> tuple[str, Any]:
    if field := _PLAIN_FIELDS.get(type(value)):
        return field, value
    if isinstance(value, numbers.Integral | np.bool_):
        return "i", int(value)
    if isinstance(value, numbers.Real):
        return "f", float(value)
    if isinstance(value, str | bytes | os.PathLike | Named):
        return "s", str(value) if isinstance(value, Named) else os.fspath(value)
    if hasattr(type(value), "Proto"):
        value = value.Proto()
    if isinstance(value, NetDef | TensorProto):
        return "n" if isinstance(value, NetDef) else "t", value
    return ("s", value.SerializeToString()) if isinstance(value, Message) else ("", None)


def value_of(argument: Argument) -> Any:
    """What an argument holds: strings as `str`, tensors and long lists of `values` as arrays, and [] if nothing."""
    for field, value in argument.present_fields():
        if field.name == "name":
            continue
        if field.name in ("i", "f"):
            return value
        if field.name in ("floats", "ints"):
            return np.array(value) if argument.name == "values" and len(value) > _LONG else list(value)
        items = list(value) if field.repeated else [value]
        if field.kind == "bytes":
            items = [item.decode("utf-8", "surrogateescape") for item in items]
        elif field.type == "TensorProto":
            items = [to_array(item) for item in items]
        return items if field.repeated else items[0]
    return []


def arguments_of(holder: OperatorDef | NetDef) -> dict[str, Any]:
    """The arguments of an operator or a net, by name."""
    return {argument.name: value_of(argument) for argument in holder.arg}


def to_tensor_proto(array: np.ndarray, name: str | None = None) -> TensorProto:
    """A `TensorProto` that holds an array exactly."""
    tensor = TensorProto(dims=array.shape, data_type=data_type_of(array.dtype), name=name)
    flat = array.astype(DTYPES[tensor.data_type], copy=False).ravel()
    payload = _PAYLOADS.get(flat.dtype.name, "int32_data")
    getattr(tensor, payload).extend(flat.view(np.uint16) if flat.dtype == np.float16 else flat)
    return tensor


def elements_of(tensor: TensorProto) -> np.ndarray:
    """The elements that a tensor, or one chunk of it, holds, in a flat array."""
    label = f"The tensor {tensor.name!r}" if tensor.name else "A tensor"
    if tensor.data_type == TensorProto.DataType.BYTE:
        return np.frombuffer(tensor.byte_data, np.uint8).copy()
    if tensor.data_type not in DTYPES or tensor.data_format not in (0, 1):
        kind = TensorProto.DataType.Name(tensor.data_type)
        raise DecodeError(f"{label} has the type {kind} in format {tensor.data_format}, which cannot be read.")
    dtype = DTYPES[tensor.data_type]
    raw = tensor.raw_data or tensor.byte_data
    if raw and dtype.kind != "O":
        is_bfloat16 = tensor.data_format == 1
        stored = np.dtype("<u2") if is_bfloat16 else np.dtype(np.uint8) if dtype.kind == "b" else dtype
        if len(raw) % stored.itemsize:
            raise DecodeError(f"{label} holds {len(raw)} bytes, which is no whole number of {dtype} elements.")
        flat = np.frombuffer(raw, stored)
        return ((flat.astype(np.uint32) << 16).view(np.float32) if is_bfloat16 else flat).astype(dtype)
    flat = np.array(getattr(tensor, _PAYLOADS.get(dtype.name, "int32_data")), object if dtype.kind == "O" else None)
    return flat.astype(np.uint16).view(np.float16) if dtype == np.float16 else flat.astype(dtype, copy=False)


def to_array(tensor: TensorProto) -> np.ndarray:
    """The array that a `TensorProto` holds. Without `dims`, several elements make a vector."""
    flat, shape = elements_of(tensor), tuple(tensor.dims)
    if not shape and flat.size != 1:
        return flat
    if min(shape, default=0) < 0 or math.prod(shape) != flat.size:
        raise DecodeError(f"The tensor {tensor.name!r} has the shape {shape}, but holds {flat.size} elements.")
    return flat.reshape(shape)


def nested_operators(op: OperatorDef) -> Iterator[OperatorDef]:
    """The operators of all the nets among `op`'s arguments, at any depth."""
    pending = _inner_operators(op)[::-1]
    while pending:  # No recursion: a file may nest nets deeper than Python's stack.
        yield (inner := pending.pop())
        pending += _inner_operators(inner)[::-1]


def _inner_operators(op: OperatorDef) -> list[OperatorDef]:
    nets = (net for arg in op.arg for net in (*arg.nets, *([arg.n] if arg.HasField("n") else [])))
    return [inner for net in nets for inner in net.op]
