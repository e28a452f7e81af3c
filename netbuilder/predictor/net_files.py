"""Nets in files, in protobuf's binary or text format."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from netbuilder.atomic import replacing
from netbuilder.errors import MissingFileError
from netbuilder.proto import DecodeError, parse_text
from netbuilder.proto.caffe2_pb2 import NetDef
from netbuilder.proto.databases import DatabaseError
from netbuilder.workspace.nets import as_net_def

_TEXT_SUFFIXES = (".pbtxt", ".prototxt", ".txt")
_MAX_BYTES = 2**31 - 1
"""The most that protobuf reads as one message."""


class _MissingNetError(MissingFileError, DatabaseError):
    """Caught as a missing file, and as a database that cannot be opened."""


def read_net(path: str | os.PathLike[str]) -> NetDef:
    """The net in a file. The contents say whether it is binary or text."""
    name = os.fspath(path)
    if not os.path.isfile(name):
        raise _MissingNetError(f"There is no file {name!r}.")
    if os.path.getsize(name) > _MAX_BYTES:
        raise DecodeError(f"{name!r} is larger than 2 GiB, which no net's file is.")
    data = Path(name).read_bytes()
    try:
        net = parse_text(data, NetDef) if _is_text(data) else NetDef.FromString(data)
    except DecodeError as error:
        raise DecodeError(f"{name!r}: {error}") from error
    if not (net.op or net.HasField("name")) or not all(op.type.isidentifier() for op in net.op):
        raise DecodeError(f"{name!r} is no Caffe2 net: it is empty, or a message of another kind.")
    return net


def _is_text(data: bytes) -> bool:
    """Every operator of a binary net starts with the control character 0x12."""
    return not any(byte < 9 or 13 < byte < 32 for byte in data[:4096])


def write_net(net: Any, path: str | os.PathLike[str]) -> None:
    """Write a `Net` or a `NetDef`: as text if the name ends in .pbtxt, .prototxt or .txt, and else as bytes."""
    proto, name = as_net_def(net), os.fspath(path)
    content = str(proto).encode() if name.endswith(_TEXT_SUFFIXES) else proto.SerializeToString()
    with replacing(name) as file:
        file.write(content)
