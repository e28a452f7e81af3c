"""Opens any file that netbuilder wrote with a net in it."""

from __future__ import annotations

import dataclasses
import importlib
import os
from collections.abc import Callable
from typing import Any

from netbuilder.errors import ArgumentError, CheckpointError
from netbuilder.execution.trust import without_file_access
from netbuilder.ops.registry import UnknownOperatorError
from netbuilder.training.archive import Archive, PathLike
from netbuilder.training.files import checkpoint
from netbuilder.training.files.container import read_archive
from netbuilder.training.trainer import Trainer


def _read_checkpoint(archive: Archive, path: str, threads: int | None) -> Trainer:
    contents = checkpoint.Contents.from_archive(archive, path)
    definition = contents.definition
    contents.definition = dataclasses.replace(
        definition,
        operators=without_file_access(definition.operators, path),
        evaluation=without_file_access(definition.evaluation, path),
    )
    try:
        trainer = Trainer.__new__(Trainer)
        trainer._restore(contents, threads)
        return trainer
    except (ArgumentError, UnknownOperatorError) as error:
        raise CheckpointError(
            f"The net in {path!r} cannot run here: {error} If the operator is your own, import it before loading."
        ) from error


READERS: dict[str, Callable[[Archive, str, int | None], Any]] = {checkpoint.KIND: _read_checkpoint}
"""By the kind of file. The layers above add theirs."""

DEFERRED: dict[str, str] = {}
"""For a kind of file, the module to import so that it is among the `READERS`."""


def load(path: PathLike, *, threads: int | None = None) -> Any:
    """The net in a file, ready to `predict` without the script that built it.

    A checkpoint gives a `Trainer`, which can also go on training. An exported net gives a `TrainedNet`.
    """
    archive, shown = read_archive(path), os.fspath(path)
    if archive.kind in DEFERRED:
        importlib.import_module(DEFERRED[archive.kind])
    if archive.kind == checkpoint.PARAMETERS_KIND:
        raise CheckpointError(f"{shown!r} holds parameters but no net. Build the net, and call trainer.load(path).")
    if archive.kind not in READERS:
        raise CheckpointError(
            f"{shown!r} is of the kind {archive.kind!r}, from a newer netbuilder. Upgrade to read it."
        )
    return READERS[archive.kind](archive, shown, threads)
