"""Reads files, with those that they include, and lays them and the overrides on top of one another."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from netbuilder.config import yaml_text
from netbuilder.config.tree import MAX_DEPTH, VERSION, ConfigError, Mark, Node, nearest
from netbuilder.data.files import FilePath
from netbuilder.data.text import decode
from netbuilder.errors import DataError, MissingFileError

SECTIONS = ("version", "include", "vars", "data", "model", "train", "search")

_MAX_BYTES = 1 << 20
_MAX_FILES = 64


class _MissingConfigError(ConfigError, MissingFileError):
    """Caught as a fault of the config, and as a missing file."""


def merge(base: Node, top: Node) -> Node:
    """Mappings merge key by key. Anything else is replaced, and so is an object by one of another type."""
    if not (base.is_mapping and top.is_mapping):
        return top
    if "type" in base.value and "type" in top.value and base.get("type").value != top.get("type").value:
        return top
    merged = {key: merge(base.value[key], each) if key in base.value else each for key, each in top.value.items()}
    return base.holding(base.value | merged)


def read_files(paths: Iterable[FilePath]) -> Node:
    """The files, merged in order."""
    reader = _Reader()
    trees = [reader.read(Path(path), ()) for path in paths]
    tree = trees[0] if trees else Node({}, Mark("the command line"))
    for top in trees[1:]:
        tree = merge(tree, top)
    return tree


class _Reader:
    def __init__(self) -> None:
        self.files = self.bytes = 0

    def read(self, path: Path, including: tuple[str, ...], asked_by: Node | None = None) -> Node:
        prefix, real = f"{asked_by.mark}: " if asked_by else "", os.path.realpath(path)
        if real in including:
            raise ConfigError(f"{prefix}{path} includes itself, which makes a cycle.")
        if asked_by and path.exists() and not path.is_file():  # a pipe or a terminal would never end
            raise ConfigError(f"{prefix}{path} is not a file.")
        try:
            with open(path, "rb") as file:
                content = file.read(_MAX_BYTES + 1)
        except FileNotFoundError as error:
            raise _MissingConfigError(f"{prefix}{path}: there is no such file.") from error
        except OSError as error:
            raise ConfigError(f"{prefix}{path} cannot be read: {error.strerror or error}.") from error
        self.files, self.bytes = self.files + 1, self.bytes + len(content)
        if self.files > _MAX_FILES or self.bytes > _MAX_BYTES:
            raise ConfigError(f"{prefix}With {path}, the config has more than {_MAX_FILES} files or 1 MiB of text.")

        origin = Mark(str(path), 1, path.parent)
        try:
            text = decode(content, path)
        except DataError as error:
            raise ConfigError(f"{prefix}{path} is not text. If it is a config, save it as UTF-8.") from error
        parsed = yaml_text.parse(text, origin)
        _require_version(parsed.get("version"))
        parsed.require_keys(SECTIONS, "A config", "section")
        # A section with nothing under it must not wipe out that of an earlier file.
        tree = parsed.without("version", "include", *(key for key, x in parsed.mapping().items() if x.value is None))
        names = parsed.get("include")
        for name in reversed(names.value if isinstance(names.value, list) else [names] if names.value else []):
            if not isinstance(name.value, str) or "\0" in name.value:
                raise name.error(f"include takes a file's name or a list of them, not {name.describe()}.")
            tree = merge(self.read(path.parent / name.value, (*including, real), name), tree)
        return tree


def _require_version(node: Node) -> None:
    if node.value is None or (node.value in (VERSION, str(VERSION)) and node.value is not True):
        return
    if type(node.value) is int and node.value > VERSION:
        raise node.error(f"This config has version {node.value}, and netbuilder reads version {VERSION}. Upgrade it.")
    raise node.error(f"version must be {VERSION}, not {node.describe()}.")


def override(tree: Node, setting: str) -> Node:
    """Apply a setting such as `train.batch_size=64`. Its value is YAML."""
    mark = Mark(f"the override {setting[:80]!r}")
    path, equals, text = setting.partition("=")
    keys = path.strip().split(".")
    if not equals or not all(keys) or len(keys) > MAX_DEPTH:
        raise ConfigError(f"{mark}: An override is a path and a value, as in train.batch_size=64.")
    sections = SECTIONS[2:]
    if keys[0] not in sections:
        homes = [f"{name}.{keys[0]}" for name in sections if keys[0] in tree.get(name).mapping()]
        hint = f" Did you mean {homes[0]!r}?" if homes else nearest(keys[0], sections)
        raise ConfigError(f"{mark}: An override starts with a section, and {keys[0]!r} is none.{hint}")
    if keys[0] == "vars" and len(keys) > 1 and keys[1] not in (known := tree.get("vars").mapping()):
        raise ConfigError(f"{mark}: vars has no key {keys[1]!r}.{nearest(keys[1], known)}")
    return assign(tree, keys, yaml_text.parse(text, mark, keys[-1]))


def assign(node: Node, keys: Sequence[str], value: Node) -> Node:
    """`node` with `value` merged in at a path. Mappings on the way are made as needed."""
    if not keys:
        return merge(node, value)
    key, rest = keys[0], keys[1:]
    if isinstance(node.value, list):
        items = dict(zip(map(str, range(len(node.value))), node.value, strict=True))
        if key not in items:
            raise value.error(f"{node.key} is a list of {len(items)}, counted from 0, so it has no item {key!r}.")
        return node.holding(list((items | {key: assign(items[key], rest, value)}).values()))
    if node.value is not None and not node.is_mapping:
        advice = " Change the value that it refers to." if node.is_template else ""
        raise value.error(f"{node.key} is {node.describe()} ({node.mark}), so it has no key {key!r}.{advice}")
    entries = node.mapping()
    return node.holding(entries | {key: assign(entries.get(key) or Node(None, value.mark, key), rest, value)})
