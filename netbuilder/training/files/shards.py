"""Checkpoints whose large arrays lie in several files, each written by the process that holds those rows."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from netbuilder.errors import CheckpointError, MissingFileError
from netbuilder.training.archive import Archive, PathLike
from netbuilder.training.files.container import checked_path, read_archive, write_archive
from netbuilder.training.files.lazy import LazyArray

SHARDED_VERSION = 2
"""Of the checkpoint that lists the shards."""

_KIND, _VERSION, _SUFFIX = "checkpoint shard", 1, ".shard"


def shard_folder(path: PathLike) -> str:
    """Where the shards of the checkpoint `path` go."""
    return os.path.realpath(checked_path(path)) + ".shards"


def write_shard(folder: str, stem: str, arrays: Mapping[str, np.ndarray], first_rows: Mapping[str, int]) -> Any:
    """Write one shard, and return its entry in the checkpoint. An array in `first_rows` is a part of a larger one."""
    try:
        Path(folder).mkdir(exist_ok=True)
    except OSError as error:
        raise CheckpointError(f"Cannot make the folder {folder!r}: {error.strerror}.") from error
    archive = Archive(_KIND, _VERSION, {"first_rows": dict(first_rows)}, arrays)
    return {"file": stem + _SUFFIX, "sha256": write_archive(Path(folder, stem + _SUFFIX), archive)}


def write_sharded(path: PathLike, archive: Archive, entries: Sequence[Mapping[str, str]]) -> None:
    """Write the checkpoint that lists the shards. Those of the one before it stay until it is in place."""
    folder = Path(shard_folder(path))
    description = archive.description | {"shards": {"folder": folder.name, "files": list(entries)}}
    write_archive(path, dataclasses.replace(archive, version=SHARDED_VERSION, description=description))
    remove_shards(path, but=[entry["file"] for entry in entries])


def remove_shards(path: PathLike, but: Collection[str] = ()) -> None:
    """Remove those of the checkpoints that `path` has replaced, and their folder if that leaves it empty."""
    folder = Path(shard_folder(path))
    with contextlib.suppress(OSError):
        for file in folder.glob("*" + _SUFFIX):
            if file.name not in but:
                file.unlink(missing_ok=True)
        folder.rmdir()


def sharded_arrays(archive: Archive, path: str, verifies: Callable[[int], bool]) -> dict[str, Any]:
    """The arrays in the shards of the checkpoint at `path`, yet unread. `verifies` picks the shards to check."""
    listed, home = archive.description["shards"], Path(os.path.realpath(path)).parent
    arrays: dict[str, Any] = {}
    parts: dict[str, list[tuple[int, LazyArray]]] = {}
    for number, entry in enumerate(listed["files"]):
        file = home / _plain_name(listed["folder"]) / _plain_name(entry["file"])
        try:
            shard = read_archive(file, lazy=True, verify=verifies(number))
        except MissingFileError:
            raise CheckpointError(
                f"{path!r} needs its shard {str(file)!r}, which is not there. Keep the folder beside the checkpoint, "
                "on a file system that all processes share."
            ) from None
        if (shard.kind, shard.digest) != (_KIND, entry["sha256"]):
            raise CheckpointError(f"{str(file)!r} is not the shard that was written with {path!r}.")
        for name, array in shard.arrays.items():
            if (first := shard.description["first_rows"].get(name)) is None:
                arrays[name] = array
            else:
                parts.setdefault(name, []).append((first, array))
    return arrays | {name: _joined(name, sorted(found, key=lambda part: part[0])) for name, found in parts.items()}


def _plain_name(name: str) -> str:
    if name in ("", ".", "..") or os.path.basename(name) != name:
        raise ValueError(f"it names the shard or folder {name!r}, which is not beside it")
    return name


def _joined(name: str, parts: Sequence[tuple[int, LazyArray]]) -> LazyArray:
    end, like = 0, parts[0][1]
    for first, part in parts:
        if (first, part.shape[1:], part.dtype) != (end, like.shape[1:], like.dtype):
            raise ValueError(f"the shards of {name!r} do not fit together")
        end += part.shape[0]

    def rows(start: int, stop: int) -> np.ndarray:
        spans = ((part, max(start - first, 0), min(stop - first, part.shape[0])) for first, part in parts)
        return np.concatenate([part.rows(low, high) for part, low, high in spans if low < high])

    return LazyArray((end, *like.shape[1:]), like.dtype, rows)
