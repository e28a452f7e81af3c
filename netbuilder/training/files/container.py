"""The file under checkpoints and exported nets: safetensors with a kind, a version and a checksum."""

from __future__ import annotations

import functools
import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from netbuilder.atomic import drafting
from netbuilder.errors import ArgumentError, CheckpointError, MissingFileError
from netbuilder.limits import reserve
from netbuilder.training.archive import Archive, PathLike
from netbuilder.training.files.lazy import LazyArray

_CONTAINER_VERSION = "1"


def write_archive(path: PathLike, archive: Archive) -> str:
    """Whatever happens meanwhile, `path` holds either the old file or the whole new one. Returns the checksum."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    # safetensors writes an array's memory as it lies, so any other order would come back scrambled.
    arrays = {name: _plain(array) for name, array in archive.arrays.items()}
    header = json.dumps(
        {"kind": archive.kind, "version": archive.version, "description": archive.description}, separators=(",", ":")
    )
    metadata = {"netbuilder": _CONTAINER_VERSION, "header": header, "sha256": _digest(header, arrays)}

    if os.path.exists(checked_path(path)) and not os.path.isfile(path):
        raise CheckpointError(f"Cannot save to {os.fspath(path)!r}: it is not a regular file. Give a file's name.")
    try:
        with drafting(os.fsdecode(path)) as draft:
            save_file(arrays, draft, metadata)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise CheckpointError(
            f"Cannot save to {os.fspath(path)!r}: {cause}. Any file that was there is unchanged."
        ) from error
    return metadata["sha256"]


def read_archive(path: PathLike, *, lazy: bool = False, verify: bool = True) -> Archive:
    """Read and verify a file. Nothing in it is executed, and no more is allocated than its size.

    With `lazy`, each array that has rows stays in the file, as a `LazyArray`.
    """
    from safetensors import SafetensorError, safe_open

    name = checked_path(path)
    if not os.path.exists(name):
        raise MissingFileError(f"There is no file {name!r}.")
    if not os.path.isfile(name):
        raise CheckpointError(f"{name!r} is not a regular file. Give the checkpoint's own name.")
    reserve(0 if lazy else os.path.getsize(name), f"the file {name!r}")
    try:
        with safe_open(name, framework="np") as file:
            metadata = file.metadata() or {}
            _require_ours(name, metadata)
            arrays = {key: _left_in(name, file, key) if lazy else file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"Cannot read {name!r}: {error}.") from error
    except (SafetensorError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(f"{name!r} is truncated, damaged or no checkpoint at all ({error}).") from error

    header, digest = metadata.get("header", ""), metadata.get("sha256", "")
    if verify and digest != _digest(header, arrays):
        raise CheckpointError(f"{name!r} was damaged or altered after it was written: its checksum does not match.")
    try:
        fields = json.loads(header)
        return Archive(str(fields["kind"]), int(fields["version"]), dict(fields["description"]), arrays, digest)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{name!r} has a malformed header ({error!r}).") from error


def _left_in(path: str, file: Any, key: str) -> Any:
    stored = file.get_slice(key)
    shape = tuple(stored.get_shape())
    if not shape or not all(shape):
        return file.get_tensor(key)
    return LazyArray(shape, stored[0:1].dtype, functools.partial(_read_rows, path, key))


def _read_rows(path: str, key: str, start: int, stop: int) -> np.ndarray:
    """The file is mapped anew each time, since the pages that were read count as this process's memory until then."""
    from safetensors import safe_open

    with safe_open(path, framework="np") as file:
        return file.get_slice(key)[start:stop]


def _require_ours(name: str, metadata: Mapping[str, str]) -> None:
    if "netbuilder" not in metadata:
        raise CheckpointError(
            f"{name!r} is a safetensors file that netbuilder did not write, or was altered. "
            "To take its arrays: trainer.set_params(safetensors.numpy.load_file(path))."
        )
    if metadata["netbuilder"] != _CONTAINER_VERSION:
        raise CheckpointError(f"{name!r} is damaged, or comes from a newer netbuilder. Upgrade to read it.")


def checked_path(path: PathLike) -> str:
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path) or "\0" in os.fsdecode(path):
        raise ArgumentError(f"Expected a file's path, but got {path!r}.")
    return os.fsdecode(path)


def _plain(array: np.ndarray) -> np.ndarray:
    return np.asarray(array, dtype=array.dtype.newbyteorder("<"), order="C")


def _digest(header: str, arrays: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(arrays):
        array = arrays[name]
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        for _, piece in array.pieces() if isinstance(array, LazyArray) else [(0, array)]:
            digest.update(_plain(piece).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
