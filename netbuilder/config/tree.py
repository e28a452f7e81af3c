"""A config as a tree of values, each of which knows where it was written."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from netbuilder.errors import ArgumentError, MemoryLimitError, NetBuilderError, did_you_mean

VERSION = 1
MAX_VALUES = 100_000
MAX_DEPTH = 40

_CHARACTERS_PER_VALUE = 64
_MOST_LISTED = 24


@dataclass(frozen=True)
class Mark:
    """Where a value stands. Paths in it start from `folder`; `via` is where a reference found it."""

    source: str
    line: int | None = None
    folder: Path = Path()
    via: Mark | None = None

    def __str__(self) -> str:
        place = self.source if self.line is None else f"{self.source}, line {self.line}"
        return place if self.via is None else f"{place} (the value is from {self.via})"

    @property
    def location(self) -> str:
        """The short form that operators and contexts carry."""
        return self.source if self.line is None else f"{self.source}:{self.line}"


class ConfigError(ArgumentError):
    """A config cannot be read or built. The message starts with the file and the line."""


@dataclass(frozen=True, eq=False)
class Node:
    """A scalar, a list of nodes or a dict of nodes.

    Aliases and references share nodes, and a node counts its parts as if they were copies. So whatever would explode
    is refused when its node is made, before anything walks it.
    """

    value: Any
    mark: Mark
    key: str = "the config"
    text: str | None = None
    """A scalar as it was spelt, since `1.50` may be a column's name."""
    is_template: bool = False
    """Whether the text holds references that are not resolved yet."""
    size: int = field(init=False)
    depth: int = field(init=False)
    has_templates: bool = field(init=False)

    def __post_init__(self) -> None:
        parts = self.children
        own = 1 + (len(self.value) // _CHARACTERS_PER_VALUE if isinstance(self.value, str) else 0)
        object.__setattr__(self, "size", own + sum(part.size for part in parts))
        object.__setattr__(self, "depth", 1 + max((part.depth for part in parts), default=0))
        object.__setattr__(self, "has_templates", self.is_template or any(part.has_templates for part in parts))
        if self.size > MAX_VALUES:
            raise self.error(f"With aliases and references written out, this has more than {MAX_VALUES:,} values.")
        if self.depth > MAX_DEPTH:
            raise self.error(f"Values are nested more than {MAX_DEPTH} deep.")

    @classmethod
    def of(cls, value: Any, mark: Mark, key: str = "the config") -> Node:
        """The tree of a plain value. Its text is taken literally, and nodes in it stay as they are."""
        if isinstance(value, Node):
            return value
        if isinstance(value, Mapping):
            return cls({name: cls.of(each, mark, name) for name, each in value.items()}, mark, key)
        if isinstance(value, list | tuple):
            return cls([cls.of(each, mark, key) for each in value], mark, key)
        return cls(str(value) if isinstance(value, Path) else value, mark, key)

    @property
    def children(self) -> Collection[Node]:
        return self.value.values() if self.is_mapping else self.value if isinstance(self.value, list) else ()

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.value, dict)

    def holding(self, value: Any) -> Node:
        """Another value in this one's place."""
        return Node(value, self.mark, self.key)

    def placed(self, mark: Mark, key: str) -> Node:
        """This value in another place."""
        return dataclasses.replace(self, mark=mark, key=key)

    def mapping(self) -> dict[str, Node]:
        """The entries. Nothing, as in `train:`, is a mapping without any."""
        if self.value is not None and not self.is_mapping:
            raise self.error(f"{self.key} must be a mapping of keys to values, not {self.describe()}.")
        return dict(self.value or {})

    def get(self, key: str) -> Node:
        """The entry of a mapping, or else a null in the mapping's place."""
        return self.mapping().get(key) or Node(None, self.mark, key)

    def without(self, *keys: str) -> Node:
        return self.holding({key: each for key, each in self.mapping().items() if key not in keys})

    def plain(self) -> Any:
        if self.is_mapping:
            return {key: each.plain() for key, each in self.value.items()}
        return [each.plain() for each in self.value] if isinstance(self.value, list) else self.value

    def describe(self) -> str:
        if isinstance(self.value, dict | list):
            return "a mapping" if self.is_mapping else "a list"
        return "null" if self.value is None else repr(self.value)[:60] if self.text is None else repr(self.text[:60])

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.mark}: {message}")

    def require_keys(self, known: Collection[str], owner: str, noun: str = "key") -> None:
        """Refuse the first key that is not `known`."""
        for key, each in self.mapping().items():
            if key not in known:
                raise each.error(f"{owner} has no {noun} {key[:60]!r}.{nearest(key, known)}")

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Give an error inside the line of the entry that it names, or else this node's."""
        try:
            yield
        except (ConfigError, MemoryLimitError):
            raise
        except (NetBuilderError, ArithmeticError, LookupError, TypeError, ValueError) as error:
            entries = self.value if self.is_mapping else {}
            named = (entries[word] for word in re.findall(r"\w+", str(error)) if word in entries and word != "type")
            raise next(named, self).error(str(error)) from error


def nearest(name: str, known: Collection[str]) -> str:
    """A sentence with the nearest known name, or else with all of them, if they are few."""
    name = name[:100]
    longer = sorted((each for each in known if len(name) > 2 and each.lower().startswith(name.lower())), key=len)
    if hint := did_you_mean(name, known) or (f" Did you mean {longer[0]!r}?" if longer else ""):
        return hint
    return f" Choose from: {', '.join(known)}." if 0 < len(known) <= _MOST_LISTED else ""
