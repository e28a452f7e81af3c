"""Replace a file so that, after a kill or a full disk, its name holds either the old content or all of the new."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_STALE_AFTER_SECONDS = 3600
_PAUSES = (0.01, 0.05, 0.2, 0.5)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A stream whose content takes the place of `path` only if the block ends well."""
    is_pipe_or_device = os.path.exists(path) and not os.path.isfile(path)  # Those must not be renamed over.
    with contextlib.nullcontext(path) if is_pipe_or_device else drafting(path) as draft, open(draft, "wb") as stream:
        yield stream


@contextlib.contextmanager
def drafting(path: str | os.PathLike[str]) -> Iterator[Path]:
    """The same for a writer that wants a file's name. A link is followed, and the old file's permissions stay."""
    target = Path(os.path.realpath(path))
    # In a folder of its own, since a library may make more files there, which a kill would leave behind.
    prefix = f".{target.name[:48]}.partial-"
    draft = target.with_name(prefix + os.urandom(6).hex()) / "draft"
    try:
        draft.parent.mkdir()
    except OSError as error:
        error.filename = os.fspath(path)
        raise
    try:
        draft.touch()
        mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
        yield draft
        with open(draft, "rb+") as file:
            os.fsync(file.fileno())
        os.chmod(draft, mode)
        _replace(draft, target)
    finally:
        shutil.rmtree(draft.parent, ignore_errors=True)
    _sync_folder(target.parent)
    _remove_stale(target.parent, prefix)


def _replace(draft: Path, target: Path) -> None:
    """Windows replaces no file that is open. A virus scanner or a reader of ours has it only for a moment."""
    for pause in _PAUSES if sys.platform == "win32" else ():
        with contextlib.suppress(PermissionError):
            return os.replace(draft, target)
        time.sleep(pause)
    try:
        os.replace(draft, target)
    except PermissionError as error:
        hint = ". Is it open in another program?" if sys.platform == "win32" else ""
        raise PermissionError(error.errno, f"{error.strerror}{hint}", os.fspath(target)) from None


def _sync_folder(folder: Path) -> None:
    """Make the rename last through a power cut, where the file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_stale(folder: Path, prefix: str) -> None:
    """Remove what killed writers left behind. A young one may be another process's write in progress."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(prefix) and time.time() - entry.stat().st_mtime > _STALE_AFTER_SECONDS:
                shutil.rmtree(entry.path)
