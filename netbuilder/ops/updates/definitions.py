"""Tells apart the definitions of one name, as when a notebook's cell runs again, in this process and in a later one."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any, Generic, TypeVar

from netbuilder.errors import NetBuilderWarning

Made = TypeVar("Made")

_DEEPEST = 6  # A closure may hold its own function.


class Definitions(Generic[Made]):
    """What was made of each definition of `name`, under a key that a file can hold."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._made: dict[str, Made] = {}

    def __len__(self) -> int:
        return len(self._made)

    def add(self, function: Callable[..., Any], made: Made) -> str:
        """Returns the key: a digest of the function, and how many like it came before."""
        digest = hashlib.blake2b(repr(_outline(function)).encode(), digest_size=6).hexdigest()
        key = f"{digest}:{len(self._like(digest))}"
        self._made[key] = made
        return key

    def find(self, key: str) -> Made:
        """The very definition, or else the latest with its code, or else the latest. Without a key, the first."""
        if not key or key in self._made:
            return self._made[key or next(iter(self._made))]
        if alike := self._like(key):
            return alike[-1]
        if len({_digest(each) for each in self._made}) > 1:
            message = f"{self.name} has several definitions here, and none is the saved one. The latest is used."
            warnings.warn(message, NetBuilderWarning, stacklevel=2)
        return next(reversed(self._made.values()))

    def _like(self, key: str) -> list[Made]:
        return [made for each, made in self._made.items() if _digest(each) == _digest(key)]


def _digest(key: str) -> str:
    return key.partition(":")[0]


def _outline(value: Any, depth: int = 0) -> Any:
    """What a function computes, without its file, its lines or any address."""
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
        value = (value.__code__, *cells)
    if isinstance(value, CodeType):
        value = (value.co_code, value.co_names, value.co_consts)
    if isinstance(value, tuple | list) and depth < _DEEPEST:
        return [_outline(each, depth + 1) for each in value]
    return value if isinstance(value, int | float | str | bytes | None) else type(value).__name__
