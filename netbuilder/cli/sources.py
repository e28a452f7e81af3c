"""Sorts a command's arguments into a run, configs, a table and overrides, and makes one config of them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from netbuilder.cli.runs import Run
from netbuilder.config.merging import assign, merge, override, read_files
from netbuilder.config.sources import FORMAT_OPTIONS
from netbuilder.config.tree import Mark, Node
from netbuilder.data import read_table
from netbuilder.errors import ArgumentError, MissingFileError

_OVERRIDE = re.compile(r"[\w.]+=")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_TRAIN_FLAGS = ("seed", "init", "threads", "epochs", "batch_size")


def is_config(path: Path) -> bool:
    return path.suffix.lower() in _CONFIG_SUFFIXES


@dataclass
class Sources:
    """Later parts win: the run's config, the other configs, the table, the flags, the overrides."""

    run: Run | None = None
    configs: list[Path] = field(default_factory=list)
    table: Path | None = None
    overrides: list[str] = field(default_factory=list)
    flags: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, words: Sequence[str], flags: Mapping[str, Any]) -> Sources:
        sources = cls(flags={name: value for name, value in flags.items() if value not in (None, ())})
        for word in words:
            path = Path(word)
            if _OVERRIDE.match(word) and not os.path.exists(word):
                sources.overrides.append(word)
            elif not os.path.exists(word):
                raise MissingFileError(f"{word}: there is no such file or folder.")
            elif is_config(path):
                sources.configs.append(path)
            elif path.suffix == ".safetensors":
                raise ArgumentError(f"{path} holds a net, but no config. Name its run's folder, or pass it as --init.")
            elif earlier := (sources.run and sources.run.folder) if path.is_dir() else sources.table:
                raise ArgumentError(f"Name one run and one data file at most, not both {earlier} and {path}.")
            elif path.is_dir():
                sources.run = Run.open(path)
            else:
                sources.table = path
        if not (sources.run or sources.configs or sources.table):
            raise ArgumentError("Name a CSV file, a config or a run's folder.")
        return sources

    @property
    def name(self) -> str:
        """What a new run is called."""
        path = self.configs[-1] if self.configs else self.table or (self.run and self.run.folder.resolve())
        return (path and path.name.split(".")[0]) or "run"

    def tree(self, resumes: bool = False) -> Node:
        """Unless it is resumed, a run also gives the parameters to start from."""
        tree = read_files([self.run.config] if self.run else self.configs)
        if self.run is not None:
            start = {} if resumes else {"init": self.run.folder}
            tree = assign(tree, ["train"], Node.of(start, Mark(str(self.run.folder))))
            tree = merge(tree, read_files(self.configs))
        if self.table is not None:
            kind = "arrays" if self.table.suffix.lower() == ".npz" else "csv"
            tree = assign(tree, ["data"], Node.of({"type": kind, "path": self.table}, Mark(str(self.table)), "data"))
        for name, value in self.flags.items():
            flag = Mark("--" + name.replace("_", "-"))
            tree = assign(tree, ["train" if name in _TRAIN_FLAGS else "data", name], Node.of(value, flag, name))
        for setting in self.overrides:
            tree = override(tree, setting)
        data = tree.get("data")
        if self.table is not None and data.get("type").value == "csv" and data.get("target").value is None:
            options = {key: self.flags[key] for key in FORMAT_OPTIONS if key in self.flags}
            columns = read_table(self.table, **options).columns
            shown = ", ".join(columns if len(columns) <= 20 else (*columns[:10], "...", *columns[-9:]))
            raise ArgumentError(f"Say which column to predict, with --target COLUMN. {self.table} has: {shown}.")
        return tree
