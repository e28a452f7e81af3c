"""Reads and writes the bytes of messages, through mirror classes that the protobuf library builds."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, TypeVar

from netbuilder.errors import NetBuilderError, UsageError, require

if TYPE_CHECKING:
    from netbuilder.proto.message import Message

M = TypeVar("M", bound="Message")


class DecodeError(NetBuilderError, RuntimeError, ValueError):
    """Bytes or text are not the message that they should be."""


def mirror_class(cls: type[Message]) -> Any:
    """The protobuf class with the same fields."""
    return _mirrors()[cls.__name__]


@functools.cache
def _mirrors() -> dict[str, Any]:
    from netbuilder.proto import caffe2_legacy_pb2, metanet_pb2  # noqa: F401  (one file describes all messages)
    from netbuilder.proto.message import MESSAGE_CLASSES

    descriptor_pb2 = require("google.protobuf.descriptor_pb2", "interop")
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="netbuilder/caffe2.proto", package="caffe2", syntax="proto2")
    enums = {}
    for name, cls in MESSAGE_CLASSES.items():
        described = file.message_type.add(name=name)
        for field in cls.FIELDS.values():
            entry = described.field.add(name=field.name, number=field.number)
            entry.label = kinds.LABEL_REPEATED if field.repeated else kinds.LABEL_OPTIONAL
            entry.type = getattr(kinds, f"TYPE_{field.kind.upper()}")
            if field.packed:
                entry.options.packed = True
            if field.kind == "message":
                entry.type_name = f".caffe2.{field.type}"
            if field.kind == "enum":
                entry.type_name = f".caffe2.{field.type.name}"
                enums[field.type.name] = field.type
                if not field.repeated:
                    entry.default_value = field.type.Name(field.default)
    for name, enum in enums.items():
        described = file.enum_type.add(name=name)
        for label, number in enum.items():
            described.value.add(name=label, number=number)
    # A pool of our own, so that real Caffe2 or ONNX can be loaded in the same process.
    pool = require("google.protobuf.descriptor_pool", "interop").DescriptorPool()
    pool.Add(file)
    factory = require("google.protobuf.message_factory", "interop")
    return {name: factory.GetMessageClass(pool.FindMessageTypeByName(f"caffe2.{name}")) for name in MESSAGE_CLASSES}


def to_bytes(message: Message) -> bytes:
    mirror = mirror_class(type(message))()
    _write(message, mirror)
    return mirror.SerializeToString()


def parse_mirror(data: bytes, cls: type[Message]) -> Any:
    """The bytes of a message of the class `cls`, as protobuf's own object."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise UsageError(f"Expected the bytes of a {cls.__name__}, not {type(data).__name__}. Open the file with 'rb'.")
    mirror = mirror_class(cls)()
    try:
        mirror.ParseFromString(bytes(data))
    except (require("google.protobuf.message", "interop").DecodeError, UnicodeDecodeError) as error:
        raise DecodeError(f"The bytes are no whole {cls.__name__}: they are cut short, or of another kind.") from error
    return mirror


def merge_bytes(message: Message, data: bytes) -> None:
    try:
        _read(parse_mirror(data, type(message)), message)
    except UnicodeDecodeError as error:
        raise DecodeError(f"The bytes are no {type(message).__name__}: a name in them is not UTF-8.") from error


def parse_text(text: str | bytes, cls: type[M]) -> M:
    """Read a message of the class `cls` from protobuf's text format, which `str(message)` writes."""
    text_format = require("google.protobuf.text_format", "interop")
    mirror, message = mirror_class(cls)(), cls()
    try:
        text_format.Merge(text, mirror)
        _read(mirror, message)
    except (text_format.ParseError, UnicodeDecodeError, RecursionError) as error:
        raise DecodeError(f"The text is no {cls.__name__}: {str(error)[:200]}") from error
    return message


def _write(message: Message, mirror: Any) -> None:
    mirror.SetInParent()
    for field, value in message.present_fields():
        if field.kind == "message":
            for item in value if field.repeated else [value]:
                _write(item, getattr(mirror, field.name).add() if field.repeated else getattr(mirror, field.name))
        elif field.repeated:
            getattr(mirror, field.name).extend(value)
        else:
            setattr(mirror, field.name, value)


def _read(mirror: Any, message: Message) -> None:
    message.SetInParent()
    for described, value in mirror.ListFields():
        field = message.FIELDS[described.name]
        if field.kind == "message":
            for item in value if field.repeated else [value]:
                _read(item, getattr(message, field.name).add() if field.repeated else getattr(message, field.name))
        elif field.repeated:
            getattr(message, field.name).extend(value)
        else:
            setattr(message, field.name, value)
