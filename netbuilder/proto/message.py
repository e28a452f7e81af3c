"""A message that behaves like protobuf's, in plain Python."""

from __future__ import annotations

import array
import numbers
import operator
from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar

from netbuilder.proto import text, wire
from netbuilder.proto.repeated import Repeated

M = TypeVar("M", bound="Message")

MESSAGE_CLASSES: dict[str, type[Message]] = {}

_DEFAULTS = {"string": "", "bytes": b"", "float": 0.0, "double": 0.0, "bool": False}
_RANGES = {"int32": (-(2**31), 2**31), "int64": (-(2**63), 2**63), "uint32": (0, 2**32), "enum": (-(2**31), 2**31)}


class Enum:
    """The names of an enumeration's numbers."""

    def __init__(self, name: str, **values: int) -> None:
        self.name = name
        self._values = values
        vars(self).update(values)

    def __getattr__(self, name: str) -> int:
        raise AttributeError(f"{name} is not a value of this enumeration.")

    def Name(self, number: int) -> str:
        for name, value in self._values.items():
            if value == number:
                return name
        raise ValueError(f"{self.name} has no value {number}.")

    def Value(self, name: str) -> int:
        if name not in self._values:
            raise ValueError(f"{self.name} has no value {name!r}.")
        return self._values[name]

    def keys(self) -> list[str]:
        return list(self._values)

    def values(self) -> list[int]:
        return list(self._values.values())

    def items(self) -> list[tuple[str, int]]:
        return list(self._values.items())


class Field:
    """One field of a message. `type` is a scalar type's name, an `Enum`, or the name of a message class."""

    def __init__(
        self, number: int, type: str | Enum, default: Any = None, *, repeated: bool = False, packed: bool = False
    ) -> None:
        self.number = number
        self.type: Any = type
        self.kind = "enum" if isinstance(type, Enum) else type if type.islower() else "message"
        self.default = _DEFAULTS.get(self.kind, 0) if default is None else default
        self.repeated = repeated or packed
        self.packed = packed

    def __set_name__(self, owner: Any, name: str) -> None:
        self.name = name

    def message_class(self) -> type[Message]:
        return MESSAGE_CLASSES[self.type]

    def __get__(self, message: Any, owner: Any = None) -> Any:
        if message is None:
            return self
        value = message._values.get(self.name)
        if value is not None:
            return value
        if self.repeated:
            value = Repeated(self, message._clock)
        elif self.kind == "message":
            value = self.message_class()._blank(message._clock)
        else:
            return self.default
        message._values[self.name] = value
        return value

    def __set__(self, message: Message, value: Any) -> None:
        if self.repeated or self.kind == "message":
            if value is message._values.get(self.name):
                return
            way = "del field[:] and extend" if self.repeated else "CopyFrom"
            raise AttributeError(f"The field {self.name!r} cannot be assigned. Use {way}.")
        message._values[self.name] = self.check(value)
        message._clock[0] += 1

    def check(self, value: Any) -> Any:
        """`value` as this field stores it."""
        kind = self.kind
        if (kind == "string" and type(value) is str) or (kind == "int64" and type(value) is int and abs(value) < 2**63):
            return value
        if kind == "string" and isinstance(value, str | bytes):
            return value.decode() if isinstance(value, bytes) else str(value)
        if kind == "bytes" and isinstance(value, str | bytes):
            return value.encode("utf-8", "surrogateescape") if isinstance(value, str) else bytes(value)
        if kind in ("float", "double") and isinstance(value, numbers.Real):
            return array.array("f", [float(value)])[0] if kind == "float" else float(value)
        if kind == "bool" and (isinstance(value, numbers.Integral) or type(value).__name__ in ("bool", "bool_")):
            return bool(value)
        if kind in _RANGES and isinstance(value, numbers.Integral):
            number, (low, high) = operator.index(value), _RANGES[kind]
            if not low <= number < high or (kind == "enum" and number not in self.type.values()):
                raise ValueError(f"{number} is out of range for the {kind} field {self.name!r}.")
            return int(number)
        raise TypeError(f"The field {self.name!r} takes {kind}, not {type(value).__name__} ({value!r:.60}).")


class _Descriptor:
    """protobuf's descriptor of the class, with which its `text_format` reads and prints our messages."""

    def __get__(self, message: Any, owner: Any) -> Any:
        return wire.mirror_class(owner).DESCRIPTOR


class Message:
    """The base of all messages. Subclasses declare `Field`s."""

    __slots__ = ("__weakref__", "_clock", "_marked", "_values")
    FIELDS: ClassVar[dict[str, Field]] = {}
    _NESTED: ClassVar[frozenset[str]] = frozenset()
    """The fields that hold a list or a message, and so share this message's clock."""
    NOTES: ClassVar[dict[str, Any]] = {}
    """Attributes that are copied with the message, and are no part of its bytes or its equality; with defaults."""
    DESCRIPTOR = _Descriptor()

    _clock: list[int]
    _marked: bool
    _values: dict[str, Any]

    def __init_subclass__(cls) -> None:
        fields = [value for value in vars(cls).values() if isinstance(value, Field)]
        cls.FIELDS = {field.name: field for field in sorted(fields, key=lambda field: field.number)}
        cls._NESTED = frozenset(field.name for field in fields if field.repeated or field.kind == "message")
        MESSAGE_CLASSES[cls.__name__] = cls
        for enum in [value for value in vars(cls).values() if isinstance(value, Enum)]:
            for name, number in enum.items():
                setattr(cls, name, number)

    def __init__(self, **fields: Any) -> None:
        self._start(clock := [0])
        for name, value in fields.items():
            field = self.FIELDS.get(name) or self._field(name)
            if value is None:
                continue
            if field.repeated:
                self._values[name] = Repeated(field, clock, value)
            elif field.kind == "message":
                getattr(self, name).CopyFrom(value)
            else:
                self._values[name] = field.check(value)

    def _start(self, clock: list[int]) -> None:
        self._values = {}
        self._clock = clock
        self._marked = False
        for name, default in self.NOTES.items():
            setattr(self, name, default)

    @classmethod
    def _blank(cls: type[M], clock: list[int]) -> M:
        message = cls.__new__(cls)
        message._start(clock)
        return message

    @classmethod
    def _copy_of(cls: type[M], other: Any, clock: list[int]) -> M:
        if type(other) is not cls:
            message = cls._blank(clock)
            message.MergeFrom(other)
            return message
        message = cls.__new__(cls)
        values, message._clock, message._marked = other._values.copy(), clock, True
        for name in cls._NESTED.intersection(values):
            value = values[name]
            if value._items if type(value) is Repeated else value._is_present():
                values[name] = value._copy_of(value, clock)
            else:
                del values[name]
        message._values = values
        for name in cls.NOTES:
            setattr(message, name, getattr(other, name))
        clock[0] += 1
        return message

    def _join(self, clock: list[int]) -> None:
        """Become part of another tree."""
        self._clock = clock
        for name in self._NESTED.intersection(self._values):
            self._values[name]._join(clock)

    def _field(self, name: str) -> Field:
        if name not in self.FIELDS:
            raise ValueError(f"{type(self).__name__} has no field {name!r}.")
        return self.FIELDS[name]

    def present_fields(self) -> Iterator[tuple[Field, Any]]:
        """The fields that are set, with their values."""
        for name, value in self._values.items():
            field = self.FIELDS[name]
            if len(value) if field.repeated else field.kind != "message" or value._is_present():
                yield field, value

    def _is_present(self) -> bool:
        """Reading a nested message does not set it; writing to it does."""
        return self._marked or any(True for _ in self.present_fields())

    @property
    def revision(self) -> int:
        """A number that rises with each edit anywhere in the tree that holds this message."""
        return self._clock[0]

    def HasField(self, name: str) -> bool:
        field = self._field(name)
        if field.repeated:
            raise ValueError(f"The repeated field {name!r} has no presence. Look at its length.")
        return name in self._values and (field.kind != "message" or self._values[name]._is_present())

    def ClearField(self, name: str) -> None:
        self._field(name)
        self._values.pop(name, None)
        self._clock[0] += 1

    def Clear(self) -> None:
        self._values = {}
        self._clock[0] += 1

    def SetInParent(self) -> None:
        self._marked = True
        self._clock[0] += 1

    def MergeFrom(self, other: Any) -> None:
        """Take over the fields that are set in `other`; repeated ones are appended."""
        if type(other) is not type(self):
            if isinstance(other, Message) or type(other).__name__ != type(self).__name__:
                raise TypeError(f"Expected a {type(self).__name__}, not a {type(other).__name__}.")
            wire.merge_bytes(self, other.SerializeToString())
            return
        for field, value in list(other.present_fields()):
            if field.repeated:
                field.__get__(self).extend(value)
            elif field.kind == "message":
                field.__get__(self).MergeFrom(value)
            else:
                self._values[field.name] = value
        for name in self.NOTES:
            setattr(self, name, getattr(other, name))
        self.SetInParent()

    def CopyFrom(self, other: Any) -> None:
        if other is not self:
            self._values, before = {}, self._values
            try:
                self.MergeFrom(other)
            except BaseException:
                self._values = before
                raise

    def ListFields(self) -> list[tuple[Any, Any]]:
        ordered = sorted(self.present_fields(), key=lambda pair: pair[0].number)
        return [(self.DESCRIPTOR.fields_by_name[field.name], value) for field, value in ordered]

    def IsInitialized(self) -> bool:
        return True

    def SerializeToString(self, deterministic: bool | None = None) -> bytes:
        """The bytes of protobuf's wire format, which are always deterministic here."""
        return wire.to_bytes(self)

    def ByteSize(self) -> int:
        return len(self.SerializeToString())

    def MergeFromString(self, data: bytes) -> int:
        wire.merge_bytes(self, data)
        return len(data)

    def ParseFromString(self, data: bytes) -> int:
        """Replace the contents by those of `data`. If that fails, they stay."""
        self._values, before = {}, self._values
        try:
            return self.MergeFromString(data)
        except BaseException:
            self._values = before
            raise

    @classmethod
    def FromString(cls: type[M], data: bytes) -> M:
        message = cls()
        message.ParseFromString(data)
        return message

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Message) or type(other) is not type(self):
            return NotImplemented
        return dict(self.present_fields()) == dict(other.present_fields())

    def __str__(self) -> str:
        return text.format_message(self)

    __repr__ = __str__

    def __copy__(self: M) -> M:
        return self._copy_of(self, [0])

    def __deepcopy__(self: M, memo: Any) -> M:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {field.name: value._items if field.repeated else value for field, value in self.present_fields()}
        return type(self), (), (fields, {name: getattr(self, name) for name in self.NOTES})

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        self.MergeFrom(type(self)(**state[0]))
        for name, value in state[1].items():
            setattr(self, name, value)
