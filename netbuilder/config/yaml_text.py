"""From YAML text to a tree, and back. Scalars are those of YAML 1.2: `1e-3` is a number, and `no` is text."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import yaml

from netbuilder.config.tree import MAX_DEPTH, MAX_VALUES, ConfigError, Mark, Node

_TAG = "tag:yaml.org,2002:"
_DIGITS = r"[0-9]+(?:_[0-9]{3})*"
_LONGEST_NUMBER = 100
_SCALARS: dict[str, tuple[re.Pattern[str], Callable[[str], Any]]] = {
    "null": (re.compile(r"(?:~|null|Null|NULL|)\Z"), lambda text: None),
    "bool": (re.compile(r"(?:true|True|TRUE|false|False|FALSE)\Z"), lambda text: text.lower() == "true"),
    "int": (
        re.compile(rf"(?:[-+]?{_DIGITS}|0o[0-7]+|0x[0-9a-fA-F]+)\Z"),
        lambda text: int(text, 0 if text[:2] in ("0o", "0x") else 10),
    ),
    "float": (
        re.compile(
            rf"(?:[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))\Z"
        ),
        lambda text: float(text.replace(".", "") if text[-1].isalpha() else text),
    ),
    "merge": (re.compile(r"<<\Z"), str),
}


class _Composer(yaml.SafeLoader):
    """Only its composer is used, so no tag ever constructs anything."""

    yaml_implicit_resolvers = {None: [(_TAG + name, pattern) for name, (pattern, _) in _SCALARS.items()]}  # noqa: RUF012

    def __init__(self, text: str, mark: Mark) -> None:
        super().__init__(text)
        self.origin, self.nesting, self.composed = mark, 0, 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.nesting, self.composed = self.nesting + 1, self.composed + 1
        if self.nesting > MAX_DEPTH or self.composed > MAX_VALUES:
            fault = (
                f"nested more than {MAX_DEPTH} deep"
                if self.nesting > MAX_DEPTH
                else f"more than {MAX_VALUES:,} in number"
            )
            raise ConfigError(f"{_at(self.origin, self.peek_event().start_mark)}: The values are {fault}.")
        node = super().compose_node(parent, index)
        self.nesting -= 1
        return node


class _Dumper(yaml.SafeDumper):
    """Quotes the text that either version of YAML would read as something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def choose_scalar_style(self) -> str:
        # In single quotes, PyYAML folds the line breaks of Unicode into spaces.
        return super().choose_scalar_style() if getattr(self.event, "value", "").isprintable() else '"'


for _name, (_pattern, _) in _SCALARS.items():
    _Dumper.add_implicit_resolver(_TAG + _name, _pattern, None)


def _at(origin: Mark, place: Any) -> Mark:
    return origin if origin.line is None or place is None else dataclasses.replace(origin, line=place.line + 1)


def parse(text: str, origin: Mark, key: str = "the config") -> Node:
    """The tree of one YAML document. If `origin` has a line, each node gets its own."""
    try:
        root = _Composer(text, origin).get_single_node()
    except ConfigError:
        raise
    except yaml.reader.ReaderError as error:
        mark = dataclasses.replace(origin, line=origin.line and text.count("\n", 0, error.position) + 1)
        raise ConfigError(f"{mark}: YAML does not allow the character U+{error.character:04X}.") from None
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"{_at(origin, error.problem_mark)}: {_explained(error, origin)}") from None
    except (ValueError, OverflowError) as error:  # an escape that names no character
        raise ConfigError(f"{origin.source}: This is not valid YAML: {error}.") from None
    return Node(None, origin, key) if root is None else _Converter(origin).convert(root, root, key)


def _explained(error: yaml.MarkedYAMLError, origin: Mark) -> str:
    began = error.context_mark and origin.line and f" from line {error.context_mark.line + 1}"
    message = f"This is not valid YAML: {error.problem}" + (
        f" ({error.context}{began or ''})." if error.context else "."
    )
    lines = error.problem_mark.buffer.split("\n") if error.problem_mark and error.problem_mark.buffer else []
    place = error.problem_mark.line if error.problem_mark else 0
    line = "".join(lines[max(0, place - 1) : place + 1])
    if "\xa0" in line:
        return f"{message} This line or the one above has a no-break space. Type a plain one."
    if "'\\t'" in message:
        return f"{message} Use spaces, not tabs."
    return f"{message} A reference is written $(name)." if "${" in line else message


class _Converter:
    def __init__(self, origin: Mark) -> None:
        self.origin = origin
        self.done: dict[int, Node | None] = {}
        self.copied = 0

    def convert(self, node: yaml.Node, place: yaml.Node, key: str) -> Node:
        """`node` under `key`, with the line of `place`. An alias is the very node that has the anchor."""
        mark = _at(self.origin, place.start_mark)
        if id(node) not in self.done:
            self.done[id(node)] = None
            self.done[id(node)] = converted = self._convert(node, mark, key)
            return converted
        if (shared := self.done[id(node)]) is None:
            raise ConfigError(f"{mark}: This alias stands inside the value that it names, which makes a cycle.")
        self.copied += shared.size
        if self.copied > MAX_VALUES:
            raise ConfigError(f"{mark}: With its aliases written out, the file has more than {MAX_VALUES:,} values.")
        return shared.placed(mark, key)

    def _convert(self, node: yaml.Node, mark: Mark, key: str) -> Node:
        kind = node.tag.removeprefix(_TAG)
        if isinstance(node, yaml.MappingNode) and kind == "map":
            return Node(self._entries(node), mark, key)
        if isinstance(node, yaml.SequenceNode) and kind == "seq":
            return Node([self.convert(item, item, key) for item in node.value], mark, key)
        if isinstance(node, yaml.ScalarNode):
            text = node.value
            if kind == "str" or (kind in _SCALARS and len(text) > _LONGEST_NUMBER):
                return Node(text, mark, key, text, is_template="$(" in text)
            if kind in _SCALARS and _SCALARS[kind][0].match(text):
                return Node(_SCALARS[kind][1](text), mark, key, text)
        tag = node.tag.replace(_TAG, "!!")[:80]
        raise ConfigError(f"{mark}: The tag {tag} is not allowed here. A config holds plain values, and runs no code.")

    def _entries(self, node: yaml.MappingNode) -> dict[str, Node]:
        own: dict[str, Node] = {}
        inherited: dict[str, Node] = {}
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise ConfigError(f"{_at(self.origin, name.start_mark)}: A key must be a name, not a list or mapping.")
            entry = self.convert(value, name, name.value)
            if name.value in own:
                first = f" It is first on line {own[name.value].mark.line}." if entry.mark.line else ""
                raise entry.error(f"The key {name.value[:60]!r} is a duplicate.{first} Remove one, or rename it.")
            own[name.value] = entry
            if name.tag == _TAG + "merge":
                for base in reversed(entry.value if isinstance(entry.value, list) else [entry]):
                    inherited |= base.mapping()
        merges = any(name.tag == _TAG + "merge" for name, _ in node.value)
        return inherited | {key: entry for key, entry in own.items() if not (merges and key == "<<")}


def dump(node: Node) -> str:
    """Text that `parse` reads as the same tree."""
    return yaml.dump(
        _escaped(node), Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120
    )


def _escaped(node: Node) -> Any:
    if node.is_mapping:
        return {key: _escaped(each) for key, each in node.value.items()}
    if isinstance(node.value, list):
        return [_escaped(each) for each in node.value]
    return node.value.replace("$(", "$$(") if isinstance(node.value, str) and not node.is_template else node.value
