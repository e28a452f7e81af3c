"""A run's folder. docs/command.md describes it, and each version of it is read for ever."""

from __future__ import annotations

import contextlib
import json
import math
import os
import shutil
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from netbuilder import __version__
from netbuilder.atomic import replacing
from netbuilder.cli import plots
from netbuilder.config.transfer import CHECKPOINT
from netbuilder.data import write_csv
from netbuilder.errors import CheckpointError, DataError, NetBuilderWarning
from netbuilder.training import Trainer

KIND, VERSION = "netbuilder run", 1
RECORD, CONFIG, HISTORY, SEARCH = "run.json", "config.yaml", "history.csv", "search"
_LOCK = ".lock"
OWN_NAMES = (RECORD, CONFIG, CHECKPOINT, HISTORY, plots.PNG, plots.SVG, SEARCH)


@dataclass
class Run:
    """A folder, and what its `run.json` says."""

    folder: Path
    record: dict[str, Any] = field(default_factory=dict)
    _held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack, init=False, compare=False, repr=False)

    @classmethod
    def open(cls, folder: Path) -> Run:
        try:
            record = json.loads((folder / RECORD).read_bytes())
            if record["kind"] != KIND or not {"command", "finished", "data_checksum"} <= record.keys():
                raise ValueError("it is not a run's record")
            is_newer = record["version"] > VERSION
        except FileNotFoundError:
            raise CheckpointError(f"{folder} is not a run's folder: it has no {RECORD}.") from None
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise CheckpointError(f"{folder / RECORD} is damaged: {error}.") from None
        if is_newer:
            raise CheckpointError(f"{folder} has format version {record['version']}, from a newer netbuilder. Upgrade.")
        return cls(folder, record)

    @property
    def config(self) -> Path:
        return self.folder / CONFIG

    @property
    def checkpoint(self) -> Path:
        return self.folder / CHECKPOINT

    def own_files(self) -> list[Path]:
        """Those that exist. Whatever else is in the folder is the user's."""
        return [self.folder / name for name in OWN_NAMES if os.path.lexists(self.folder / name)]

    def lock(self, cleanup: contextlib.ExitStack) -> None:
        """Keep other processes from writing here. The lock ends with the process, so none is ever stale."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            _lock(self.folder, cleanup.enter_context(self._held))
        except BlockingIOError:
            raise CheckpointError(f"Another process is writing {self.folder}. Wait, or choose another --out.") from None
        except OSError:  # some network file systems have no locks
            pass

    def clear(self) -> None:
        """The record stays, so that the folder is still known as a run's if this is cut short."""
        # Windows deletes no file that is open, so those that people open go first, while the run is still whole.
        for path in sorted(self.own_files(), key=lambda path: path.name in (CHECKPOINT, CONFIG, SEARCH)):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name != RECORD:
                path.unlink()

    def remove(self) -> None:
        self.clear()
        (self.folder / RECORD).unlink()
        self._held.close()  # On Windows the lock is a file in the folder.
        with contextlib.suppress(OSError):  # the user's own files are in it
            self.folder.rmdir()

    def write_record(self, **changes: Any) -> None:
        self.record = {"kind": KIND, "version": VERSION} | self.record | {"netbuilder": __version__} | changes
        with replacing(self.folder / RECORD) as file:
            file.write(json.dumps(self.record, indent=2).encode() + b"\n")

    def write_config(self, text: str) -> None:
        with replacing(self.config) as file:
            file.write(text.encode())

    def save(self, trainer: Trainer, plot: bool = False) -> None:
        """Write the checkpoint and the history. The checkpoint holds the history too, so only it must succeed."""
        trainer.save(self.checkpoint)
        history = trainer.history
        rows = zip(history.epochs, *history.values(), strict=True)
        with _unless_held(self.folder / HISTORY):
            cells = (["" if math.isnan(x) else x for x in row] for row in rows)
            write_csv(self.folder / HISTORY, ["epoch", *history], cells)
        if plot and history.epochs:
            with _unless_held(self.folder / plots.PNG):
                plots.write(history, self.folder)


@contextlib.contextmanager
def _unless_held(path: Path) -> Iterator[None]:
    """On Windows, a file that Excel or a viewer has open cannot be replaced."""
    try:
        yield
    except (PermissionError, DataError) as error:
        if not any(isinstance(each, PermissionError) for each in (error, error.__cause__)):
            raise
        message = f"{path} could not be replaced, and is out of date until the next save. Is it open in a program?"
        warnings.warn(message, NetBuilderWarning, stacklevel=1)


def _lock(folder: Path, cleanup: contextlib.ExitStack) -> None:
    """Raises BlockingIOError if another process has the lock."""
    if sys.platform == "win32":  # It locks no folders, but it removes this file when its last user ends.
        import msvcrt

        cleanup.callback(os.close, handle := os.open(folder / _LOCK, os.O_CREAT | os.O_RDWR | os.O_TEMPORARY))
        try:
            msvcrt.locking(handle, msvcrt.LK_NBLCK, 1)
        except PermissionError as error:
            raise BlockingIOError from error
    else:
        import fcntl

        cleanup.callback(os.close, handle := os.open(folder, os.O_RDONLY))
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
