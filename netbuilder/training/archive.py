"""The file under checkpoints and exported nets: safetensors with a kind, a version and a checksum."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import secrets
import shutil
import stat
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from netbuilder.errors import ArgumentError, CheckpointError, MissingFileError
from netbuilder.runtime.limits import reserve

PathLike = str | os.PathLike[str]

_CONTAINER_VERSION = "1"
_STALE_AFTER_SECONDS = 3600


@dataclass(frozen=True)
class Archive:
    """Named arrays and a JSON description. `kind` and `version` say how to read the description."""

    kind: str
    version: int
    description: dict[str, Any]
    arrays: Mapping[str, np.ndarray]


def write_archive(path: PathLike, archive: Archive) -> None:
    """Write the file so that, whatever happens meanwhile, `path` holds either the old file or the whole new one."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    # safetensors writes an array's memory as it lies, so any other order would come back scrambled.
    arrays = {name: _plain(array) for name, array in archive.arrays.items()}
    header = json.dumps(
        {"kind": archive.kind, "version": archive.version, "description": archive.description}, separators=(",", ":")
    )
    metadata = {"netbuilder": _CONTAINER_VERSION, "header": header, "sha256": _digest(header, arrays)}

    target = Path(os.path.realpath(_checked(path)))
    if target.exists() and not target.is_file():
        raise CheckpointError(f"Cannot save to {os.fspath(path)!r}: it is not a regular file. Give a file's name.")
    # In a folder of its own, since safetensors may make more files there, which a kill would leave behind.
    prefix = f".{target.name[:64]}.partial-"
    partial = target.with_name(prefix + secrets.token_hex(6)) / "checkpoint"
    try:
        partial.parent.mkdir()
        partial.touch()
        mode = stat.S_IMODE((target if target.exists() else partial).stat().st_mode)
        save_file(arrays, partial, metadata)
        with open(partial, "rb+") as file:
            os.fsync(file.fileno())
        os.chmod(partial, mode)
        os.replace(partial, target)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise CheckpointError(
            f"Cannot save to {os.fspath(path)!r}: {cause}. Any file that was there is unchanged."
        ) from error
    finally:
        shutil.rmtree(partial.parent, ignore_errors=True)
    _sync_folder(target.parent)
    _remove_stale(target.parent, prefix)


def read_archive(path: PathLike) -> Archive:
    """Read and verify a file. Nothing in it is executed, and no more is allocated than its size."""
    from safetensors import SafetensorError, safe_open

    name = _checked(path)
    if not os.path.exists(name):
        raise MissingFileError(f"There is no file {name!r}.")
    if not os.path.isfile(name):
        raise CheckpointError(f"{name!r} is not a regular file. Give the checkpoint's own name.")
    reserve(os.path.getsize(name), f"the file {name!r}")
    try:
        with safe_open(name, framework="np") as file:
            metadata = file.metadata() or {}
            _require_ours(name, metadata)
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (it is no dict)
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"Cannot read {name!r}: {error}.") from error
    except (SafetensorError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(f"{name!r} is truncated, damaged or no checkpoint at all ({error}).") from error

    header = metadata.get("header", "")
    if metadata.get("sha256") != _digest(header, arrays):
        raise CheckpointError(f"{name!r} was damaged or altered after it was written: its checksum does not match.")
    try:
        fields = json.loads(header)
        return Archive(str(fields["kind"]), int(fields["version"]), dict(fields["description"]), arrays)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{name!r} has a malformed header ({error!r}).") from error


def _require_ours(name: str, metadata: Mapping[str, str]) -> None:
    if "netbuilder" not in metadata:
        raise CheckpointError(
            f"{name!r} is a safetensors file that netbuilder did not write, or was altered. "
            "To take its arrays: trainer.set_params(safetensors.numpy.load_file(path))."
        )
    if metadata["netbuilder"] != _CONTAINER_VERSION:
        raise CheckpointError(f"{name!r} is damaged, or comes from a newer netbuilder. Upgrade to read it.")


def _checked(path: PathLike) -> str:
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path) or "\0" in os.fsdecode(path):
        raise ArgumentError(f"Expected a file's path, but got {path!r}.")
    return os.fsdecode(path)


def _plain(array: np.ndarray) -> np.ndarray:
    return np.asarray(array, dtype=array.dtype.newbyteorder("<"), order="C")


def _digest(header: str, arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(arrays):
        array = _plain(arrays[name])
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _sync_folder(folder: Path) -> None:
    """Make the rename last through a power cut, where the file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_stale(folder: Path, prefix: str) -> None:
    """Remove what killed saves left behind. A young one may be another process's save in progress."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(prefix) and time.time() - entry.stat().st_mtime > _STALE_AFTER_SECONDS:
                shutil.rmtree(entry.path)
