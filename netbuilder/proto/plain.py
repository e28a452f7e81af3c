"""Messages as JSON-ready dicts, for files that the base install must read without protobuf."""

from __future__ import annotations

import base64
from typing import Any, TypeVar

import numpy as np

from netbuilder.proto.message import Field, Message
from netbuilder.proto.wire import DecodeError

M = TypeVar("M", bound=Message)

_FLOATS = {"float": "<f4", "double": "<f8"}
_MAX_DEPTH = 100


def to_plain(message: Message) -> dict[str, Any]:
    """Dicts, lists, strings and integers that hold the message exactly, with each operator's role and line."""
    plain = {field.name: _encode(field, value) for field, value in message.present_fields()}
    notes = {name: getattr(message, name) for name, usual in message.NOTES.items() if getattr(message, name) != usual}
    return {**plain, "@": notes} if notes else plain


def from_plain(plain: Any, cls: type[M]) -> M:
    """The inverse of `to_plain`."""
    message = cls()
    try:
        _fill(message, plain, 0)
    except (AttributeError, KeyError, IndexError, TypeError, ValueError) as error:
        raise DecodeError(f"The stored {cls.__name__} is damaged: {error!r:.200}") from error
    return message


def _encode(field: Field, value: Any) -> Any:
    if field.kind in _FLOATS:
        return base64.b64encode(np.asarray(value, _FLOATS[field.kind]).tobytes()).decode()
    items = list(value) if field.repeated else [value]
    if field.kind == "message":
        items = [to_plain(item) for item in items]
    elif field.kind == "bytes":
        items = [item.decode("latin-1") for item in items]
    return items if field.repeated else items[0]


def _fill(message: Message, plain: Any, depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise ValueError(f"messages are nested more than {_MAX_DEPTH} deep")
    message.SetInParent()
    for name, value in plain.items():
        if name == "@":
            for note, content in value.items():
                setattr(message, note, type(message.NOTES[note])(content))
            continue
        field = message.FIELDS[name]
        items: Any = value if field.repeated else [value]
        if field.kind == "message":
            for item in items:
                _fill(getattr(message, name).add() if field.repeated else getattr(message, name), item, depth + 1)
            continue
        if field.kind in _FLOATS:
            items = np.frombuffer(base64.b64decode(value, validate=True), _FLOATS[field.kind])
        elif field.kind == "bytes":
            items = [item.encode("latin-1") for item in items]
        if field.repeated:
            getattr(message, name).extend(items)
        else:
            setattr(message, name, items[0])
