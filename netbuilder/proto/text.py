"""Prints a message in protobuf's text format."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from netbuilder.proto.message import Field, Message

_ESCAPES = {byte: f"\\{byte:03o}" for byte in range(256) if not 32 <= byte < 127}
_ESCAPES.update({9: r"\t", 10: r"\n", 13: r"\r", 34: r"\"", 39: r"\'", 92: r"\\"})


def format_message(message: Message) -> str:
    return "".join(_lines(message, ""))


def _lines(message: Message, indent: str) -> Iterator[str]:
    for field, value in sorted(message.present_fields(), key=lambda pair: pair[0].number):
        for item in value if field.repeated else [value]:
            if field.kind == "message":
                yield f"{indent}{field.name} {{\n"
                yield from _lines(item, indent + "  ")
                yield f"{indent}}}\n"
            else:
                yield f"{indent}{field.name}: {_scalar(field, item)}\n"


def _scalar(field: Field, value: Any) -> str:
    if field.kind in ("string", "bytes"):
        data = value.encode("utf-8", "surrogateescape") if field.kind == "string" else value
        return '"' + data.decode("latin-1").translate(_ESCAPES) + '"'
    if field.kind == "enum":
        return field.type.Name(value)
    if field.kind == "bool":
        return "true" if value else "false"
    return str(np.float32(value)) if field.kind == "float" else repr(value)
