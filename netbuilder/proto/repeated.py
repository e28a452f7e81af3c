"""The lists behind repeated fields. Each edit advances the clock that a whole tree of messages shares."""

from __future__ import annotations

import array
from collections.abc import Iterable, Iterator, MutableSequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from netbuilder.proto.message import Field

# Numbers are packed, since an init net may hold millions of them.
_TYPE_CODES = {"float": "f", "double": "d", "int32": "i", "int64": "q", "uint32": "I", "enum": "i"}


class Repeated(MutableSequence):
    """A repeated field: a list that checks its elements, and copies the messages that are put into it."""

    __slots__ = ("_clock", "_field", "_items")

    def __init__(self, field: Field, clock: list[int], values: Iterable[Any] | None = None) -> None:
        self._field = field
        self._clock = clock
        if values is not None:
            self._items: Any = self._admit(values)
        else:
            self._items = array.array(_TYPE_CODES[field.kind]) if field.kind in _TYPE_CODES else []

    @classmethod
    def _copy_of(cls, other: Repeated, clock: list[int]) -> Repeated:
        copy = cls.__new__(cls)
        copy._field, copy._clock = other._field, clock
        copy._items = copy._admit(other._items) if other._field.kind == "message" else other._items[:]
        return copy

    def _join(self, clock: list[int]) -> None:
        self._clock = clock
        if self._field.kind == "message":
            for message in self._items:
                message._join(clock)

    def _take(self, messages: list[Any]) -> None:
        """`extend` without the copies, for new messages that nothing else holds."""
        for message in messages:
            message._join(self._clock)
        self._items += messages
        self._clock[0] += 1

    def _admit(self, values: Iterable[Any]) -> Any:
        """`values`, checked, in the container that `_items` is."""
        field = self._field
        if field.kind == "message":
            copy_of = field.message_class()._copy_of
            return [copy_of(value, self._clock) for value in values]
        if type(values) is Repeated and values._field.kind == field.kind:
            return values._items[:]
        if field.kind == "string":
            return [value if type(value) is str else field.check(value) for value in values]
        if field.kind not in _TYPE_CODES:
            return [field.check(value) for value in values]
        code = _TYPE_CODES[field.kind]
        if isinstance(values, np.ndarray):
            if values.ndim == 1 and (np.can_cast(values.dtype, code) or (code == "f" and values.dtype.kind == "f")):
                return array.array(code, values.astype(code, copy=False).tobytes())
            values = values.tolist()
        try:
            return array.array(code, iter(values))
        except OverflowError as error:
            raise ValueError(f"A value is out of range for the {field.kind} field {field.name!r}.") from error

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self._items)

    def __contains__(self, value: object) -> bool:
        return value in self._items

    def __getitem__(self, index: Any) -> Any:
        return list(self._items[index]) if isinstance(index, slice) else self._items[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._items[index] = self._admit(value) if isinstance(index, slice) else self._admit([value])[0]
        self._clock[0] += 1

    def __delitem__(self, index: Any) -> None:
        del self._items[index]
        self._clock[0] += 1

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Repeated):
            return bool(self._items == other._items)
        return isinstance(other, list | tuple) and list(self._items) == list(other)

    def __repr__(self) -> str:
        return repr(list(self._items))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._items, dtype)

    def insert(self, index: int, value: Any) -> None:
        self._items.insert(index, self._admit([value])[0])
        self._clock[0] += 1

    def append(self, value: Any) -> None:
        self.extend([value])

    def extend(self, values: Iterable[Any]) -> None:
        self._items.extend(self._admit(values))
        self._clock[0] += 1

    def add(self, **fields: Any) -> Any:
        """Append a new message and return it."""
        self.append(self._field.message_class()(**fields))
        return self._items[-1]

    def clear(self) -> None:
        del self[:]

    def reverse(self) -> None:
        self._items.reverse()
        self._clock[0] += 1

    def sort(self, *, key: Any = None, reverse: bool = False) -> None:
        ordered = sorted(self._items, key=key, reverse=reverse)
        self._items = ordered if isinstance(self._items, list) else self._admit(ordered)
        self._clock[0] += 1

    def MergeFrom(self, other: Iterable[Any]) -> None:
        self.extend(other)
