"""Open and replace files. Compression is told from the content, and every fault names the file."""

from __future__ import annotations

import gzip
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, cast

from netbuilder.errors import DataError, MissingFileError
from netbuilder.limits import reserve

FilePath = str | os.PathLike[str]

STDIN = "/dev/stdin"
"""Stands for standard input on every system."""
GZIP_MAGIC = b"\x1f\x8b"
ZIP_MAGIC = b"PK"
CHUNK_BYTES = 1 << 22


@contextmanager
def open_binary(path: FilePath) -> Iterator[IO[bytes]]:
    """The content of a plain or gzipped file, as a stream."""
    try:
        is_stdin = os.path.normpath(path) == os.path.normpath(STDIN)
        with open(0 if is_stdin else os.fspath(path), "rb", closefd=not is_stdin) as file:
            if file.peek(2)[:2] == GZIP_MAGIC:
                with gzip.GzipFile(fileobj=file) as unpacked:
                    yield cast(IO[bytes], unpacked)
            else:
                yield file
    except FileNotFoundError as error:
        raise MissingFileError(f"{path}: there is no such file.") from error
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        raise DataError(f"{path} is damaged or cut short ({error}). Copy or download it again.") from error
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror or error}.") from error


def read_bytes(path: FilePath, growth: int) -> bytearray:
    """A whole file, refused as soon as `growth` times its unpacked size would not fit in memory."""
    content = bytearray()
    with open_binary(path) as stream:
        while chunk := stream.read(CHUNK_BYTES):
            reserve((len(content) + len(chunk)) * growth, f"reading {path}")
            content += chunk
    return content
