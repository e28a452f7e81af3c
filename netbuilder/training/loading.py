"""Opens any file that netbuilder wrote with a net in it."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from netbuilder.errors import CheckpointError
from netbuilder.training import checkpoint
from netbuilder.training.archive import Archive, PathLike, read_archive
from netbuilder.training.trainer import Trainer


def _read_checkpoint(archive: Archive, path: str, threads: int | None) -> Trainer:
    return Trainer._from_contents(checkpoint.Contents.from_archive(archive, path), threads)


READERS: dict[str, Callable[[Archive, str, int | None], Any]] = {checkpoint.KIND: _read_checkpoint}
"""By the kind of file. The layers above add theirs."""


def load(path: PathLike, *, threads: int | None = None) -> Any:
    """The net in a file, ready to `predict` without the script that built it.

    A checkpoint gives a `Trainer`, which can also go on training. An exported net gives a `TrainedNet`.
    """
    archive, shown = read_archive(path), os.fspath(path)
    if archive.kind not in READERS:
        raise CheckpointError(
            f"{shown!r} is of the kind {archive.kind!r}, from a newer netbuilder. Upgrade to read it."
        )
    return READERS[archive.kind](archive, shown, threads)
