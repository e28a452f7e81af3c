"""Options that several commands share."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from netbuilder.errors import ArgumentError

Decorator = Callable[[Any], Any]
PATH = click.Path(path_type=Path, readable=False)


def _together(*decorators: Decorator) -> Decorator:
    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def _import_modules(context: click.Context, option: click.Parameter, names: Sequence[str]) -> None:
    from netbuilder.config.registry import KINDS, register

    for name in names:
        try:
            module = _imported(name)
        except Exception as error:
            raise ArgumentError(f"--import {name} failed: {type(error).__name__}: {error}") from error
        for each in vars(module).values():
            if isinstance(each, type) and issubclass(each, tuple(KINDS)) and each.__module__ == module.__name__:
                register(each)


def _imported(name: str) -> ModuleType:
    """The working folder is searched last, so that a stray file there cannot stand in for a library."""
    path = Path(name)
    folder, module = (path.parent, path.stem) if path.suffix == ".py" else (Path(), name)
    sys.path.append(os.path.abspath(folder))
    importlib.invalidate_caches()
    imported = importlib.import_module(module)
    if path.suffix == ".py" and not (imported.__file__ and path.samefile(imported.__file__)):
        raise ImportError(f"another module is named {module!r}. Rename the file.")
    return imported


def _unescaped(context: click.Context, option: click.Parameter, delimiter: str | None) -> str | None:
    return "\t" if delimiter in ("\\t", "tab") else delimiter


common = _together(
    click.option("--threads", type=click.IntRange(1), metavar="N", help="The most threads to use. Default: all cores."),
    click.option(
        "--import",
        multiple=True,
        metavar="MODULE",
        expose_value=False,
        callback=_import_modules,
        help="Run this Python module or file first, so that its classes and layers can be named.",
    ),
    click.option("--json", "as_json", is_flag=True, help="Print only JSON on stdout."),
)

csv_format = _together(
    click.option("--delimiter", metavar="CHAR", callback=_unescaped, help="CSV: what parts the cells, or 'tab'."),
    click.option("--decimal", type=click.Choice([".", ","]), help="CSV: the decimal mark."),
    click.option("--encoding", metavar="NAME", help="CSV: the text's encoding, such as cp1252."),
    click.option("--header/--no-header", default=None, help="CSV: whether a row of names comes first."),
    click.option("--day-first/--month-first", default=None, help="Table: which 01/02/2024 has first."),
    click.option("--sheet", metavar="NAME", help="Workbook: the sheet to read. Default: the first."),
)

table = _together(
    click.option("--target", metavar="COLUMN", help="Table: the column to predict."),
    click.option("--task", type=click.Choice(["classification", "regression"]), help="Table: by default, as it looks."),
    click.option("--folds", type=int, metavar="N", help="Table: train an ensemble over N folds, such as 5."),
    click.option("--categorical", multiple=True, metavar="COLUMN", help="Table: treat this column as categories."),
    click.option("--numeric", multiple=True, metavar="COLUMN", help="Table: treat this column as amounts."),
    click.option("--dates", "--date", multiple=True, metavar="COLUMN", help="Table: treat this column as dates."),
    click.option("--text", multiple=True, metavar="COLUMN", help="Table: treat this column as a bag of words."),
    click.option("--ignore", multiple=True, metavar="COLUMN", help="Table: leave this column out."),
    click.option("--keep-totals", flag_value=True, default=None, help="Table: keep rows that look like totals."),
    csv_format,
)

sources = click.argument("sources", nargs=-1, required=True, metavar="SOURCE... [KEY=VALUE]...")

force = click.option("--force", is_flag=True, help="Replace what is at --out.")

run = _together(
    click.option("--out", "-o", type=PATH, metavar="RUN", help="The run's folder. Default: a new one in runs/."),
    click.option("--init", type=PATH, metavar="RUN", help="Start from the parameters of a run or a checkpoint."),
    click.option("--seed", type=int, metavar="N", help="Fixes the initial values, the shuffling and dropout."),
    force,
    click.option("--quiet", "-q", is_flag=True, help="Show no progress."),
)


def require_new_file(path: Path, force: bool, inputs: Sequence[Path] = ()) -> None:
    """Refuse to write over a file, unless the user said so; and over one of the command's `inputs` in any case."""
    if path.is_dir():
        raise ArgumentError(f"{path} is a folder. Give --out the name of a file.")
    if not path.parent.is_dir():
        raise ArgumentError(f"The folder {path.parent} does not exist. Make it, or choose another --out.")
    if path.is_file():
        if any(each.is_file() and path.samefile(each) for each in inputs):
            raise ArgumentError(f"{path} is an input of this command. Choose another --out.")
        if not force:
            raise ArgumentError(f"{path} exists already. Choose another --out, or pass --force to replace it.")
