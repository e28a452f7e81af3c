"""Readers for IDX, .npy and .npz. Nothing is unpickled, and a header's claim is checked before it is allocated."""

from __future__ import annotations

import gzip
import math
import os
import struct
import tokenize
import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from typing import IO, Literal

import numpy as np
from numpy.lib import format as npy

from netbuilder.data.files import CHUNK_BYTES, ZIP_MAGIC, FilePath, open_binary
from netbuilder.errors import ArgumentError, DataError, did_you_mean
from netbuilder.limits import reserve

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_AXES = 32


@dataclass(frozen=True)
class _Header:
    shape: tuple[int, ...]
    dtype: np.dtype
    order: Literal["C", "F"] = "C"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_idx(path: FilePath) -> np.ndarray:
    """Read an IDX file, the format of MNIST."""
    with open_binary(path) as stream:
        header = _idx_header(stream, str(path))
        return _read_values(stream, header, str(path), _bytes_left(stream, path))


def read_npy(path: FilePath, *, mmap: bool = False) -> np.ndarray:
    """Read a .npy file. With `mmap` it is mapped read-only, and may be larger than memory."""
    with open_binary(path) as stream:
        header = _npy_header(stream, str(path))
        stored = _bytes_left(stream, path)
        if not mmap or header.nbytes == 0:
            return _read_values(stream, header, str(path), stored)
        if stored is None:
            raise ArgumentError(f"{path} is compressed, so it cannot be mapped. Unpack it, or leave out mmap=True.")
        _check_length(header, stored, str(path))
        return np.memmap(path, header.dtype, "r", stream.tell(), header.shape, header.order)


def read_npz(path: FilePath, keys: Collection[str] | None = None) -> dict[str, np.ndarray]:
    """Read the arrays of a .npz file by name: all of them, or only `keys`."""
    with open_binary(path) as stream:
        if stream.read(len(ZIP_MAGIC)) != ZIP_MAGIC:
            raise DataError(f"{path} is not a .npz file.")
        try:
            with zipfile.ZipFile(stream) as archive:
                members = _choose_members(archive, keys, path)
                reserve(sum(member.file_size for member in members.values()), f"reading {path}")
                return {key: _read_member(archive, member, f"{path}, array {key!r}") for key, member in members.items()}
        except (NotImplementedError, UnicodeDecodeError) as error:
            raise DataError(f"{path} is damaged, or is not a .npz file ({error}).") from error


def read_array(path: FilePath, key: str | None = None) -> np.ndarray:
    """Read one array from an IDX, .npy or .npz file, told by its content. `key` chooses within a .npz file."""
    with open_binary(path) as stream:
        start = stream.read(len(npy.MAGIC_PREFIX))
    if start.startswith(ZIP_MAGIC):
        arrays = read_npz(path, None if key is None else [key])
        if len(arrays) != 1:
            raise ArgumentError(f"{path} holds the arrays {list(arrays)}. Choose one with key=.")
        return next(iter(arrays.values()))
    if key is not None:
        raise ArgumentError(f"key={key!r} chooses an array within a .npz file, and {path} is not one.")
    if start == npy.MAGIC_PREFIX:
        return read_npy(path)
    if start.startswith(b"\0\0"):
        return read_idx(path)
    raise DataError(f"{path} is not an IDX, .npy or .npz file: it starts with {start!r}.")


def _idx_header(stream: IO[bytes], source: str) -> _Header:
    magic = stream.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES or magic[3] > _MAX_AXES:
        raise DataError(f"{source} is not an IDX file: it starts with {magic!r}.")
    sizes = stream.read(4 * magic[3])
    if len(sizes) < 4 * magic[3]:
        raise DataError(f"{source} is cut short within its header. Copy or download it again.")
    return _Header(struct.unpack(f">{magic[3]}I", sizes), np.dtype(_IDX_TYPES[magic[2]]))


def _npy_header(stream: IO[bytes], source: str) -> _Header:
    try:
        major, _ = npy.read_magic(stream)
        if major not in (1, 2, 3):
            raise ValueError(f"format version {major} is unknown")
        # Version 3 differs from 2 only in how it spells the names of a record's fields.
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(stream)
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise DataError(f"{source} is not a .npy file, or its header is damaged ({error}).") from error
    if dtype.hasobject:
        raise DataError(
            f"{source} holds pickled Python objects, and loading them could run code. "
            "Save it again as numbers or text: array.astype(float) or array.astype(str)."
        )
    if len(shape) > _MAX_AXES or min(shape, default=0) < 0:
        raise DataError(f"{source} has a damaged header: it gives the shape {shape}.")
    return _Header(shape, dtype, "F" if fortran_order else "C")


def _choose_members(
    archive: zipfile.ZipFile, keys: Collection[str] | None, path: FilePath
) -> dict[str, zipfile.ZipInfo]:
    members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
    if keys is None:
        return members
    for key in keys:
        if key not in members:
            raise DataError(f"{path} has no array {key!r}; it holds {list(members)}.{did_you_mean(key, members)}")
    return {key: members[key] for key in keys}


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, source: str) -> np.ndarray:
    if member.flag_bits & 1:
        raise DataError(f"{source} is encrypted. Unpack the archive first.")
    with archive.open(member) as stream:
        header = _npy_header(stream, source)
        return _read_values(stream, header, source, member.file_size - stream.tell())


def _bytes_left(stream: IO[bytes], path: FilePath) -> int | None:
    """What follows in the stream, where that is known without reading it."""
    if isinstance(stream, gzip.GzipFile) or not os.path.isfile(path):
        return None
    return os.path.getsize(path) - stream.tell()


def _check_length(header: _Header, found: int, source: str) -> None:
    claim = f"its header promises {header.nbytes:,} bytes ({header.dtype.name} of shape {header.shape})"
    if found < header.nbytes:
        raise DataError(f"{source} is cut short: {claim}, and {found:,} follow. Copy or download it again.")
    if found > header.nbytes:
        raise DataError(f"{source} is damaged, or holds several arrays: {claim}, and more follow.")


def _read_values(stream: IO[bytes], header: _Header, source: str, stored: int | None) -> np.ndarray:
    if stored is not None:
        _check_length(header, stored, source)
    reserve(header.nbytes, f"reading {source}")
    content = np.empty(header.nbytes, np.uint8)
    filled = 0
    while chunk := stream.read(min(CHUNK_BYTES, header.nbytes - filled)):
        content[filled : filled + len(chunk)] = np.frombuffer(chunk, np.uint8)
        filled += len(chunk)
    # Reading past the end is also what makes gzip verify its checksum.
    _check_length(header, filled + len(stream.read(1)), source)
    try:
        values: np.ndarray = np.ndarray(header.shape, header.dtype, content.data, order=header.order)
    except (ValueError, TypeError) as error:
        raise DataError(f"{source} has a damaged header: it gives the shape {header.shape}.") from error
    if values.dtype.byteorder in "=|":
        return values
    return values.byteswap(inplace=True).view(values.dtype.newbyteorder("="))
