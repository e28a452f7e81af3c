"""Caffe2's messages as plain Python objects. The protobuf library is needed only to read or write their bytes."""

from netbuilder.proto import caffe2_pb2
from netbuilder.proto.message import Message
from netbuilder.proto.plain import from_plain, to_plain
from netbuilder.proto.values import arguments_of, make_argument
from netbuilder.proto.wire import DecodeError, parse_text

__all__ = [
    "DecodeError",
    "Message",
    "arguments_of",
    "caffe2_pb2",
    "from_plain",
    "make_argument",
    "parse_text",
    "to_plain",
]
