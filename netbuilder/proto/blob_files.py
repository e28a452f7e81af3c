"""Blobs as `BlobProto`s, which is how Caffe2's databases hold them. A large tensor comes in chunks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from netbuilder.errors import ArgumentError
from netbuilder.proto.caffe2_pb2 import BlobProto, DBReaderProto, TensorProto, TensorProtos
from netbuilder.proto.databases import Reader
from netbuilder.proto.values import elements_of, to_array, to_tensor_proto
from netbuilder.proto.wire import DecodeError, parse_mirror

__all__ = ["CHUNK_MARK", "from_blob_bytes", "from_chunks", "tensor_rows", "to_array", "to_blob_proto", "to_records"]

CHUNK_MARK = "#%"
"""Stands between a blob's name and the number of its chunk in a key."""
CHUNK_SIZE = 1_000_000
_MUTEX = "std::unique_ptr<std::mutex>"


def to_blob_proto(name: str, value: Any) -> BlobProto:
    if isinstance(value, np.ndarray):
        tensor = to_tensor_proto(value, name)
        tensor.segment.begin, tensor.segment.end = 0, value.size
        return BlobProto(name=name, type="Tensor", tensor=tensor)
    if isinstance(value, bytes):
        return BlobProto(name=name, type="std::string", content=value)
    if isinstance(value, Reader):
        place = DBReaderProto(name=name, source=value.source, db_type=value.db_type, key=value.key())
        return BlobProto(name=name, type="DBReader", content=place.SerializeToString())
    raise ArgumentError(f"The blob {name!r} holds a {type(value).__name__}, which cannot be stored.")


def to_records(
    name: str, value: Any, chunk_size: int | None = CHUNK_SIZE, as_bfloat16: bool = False
) -> Iterator[tuple[str, bytes]]:
    """The keys and values under which a database holds a blob. Without a `chunk_size` it is one chunk."""
    if not isinstance(value, np.ndarray):
        yield name, to_blob_proto(name, value).SerializeToString()
        return
    flat, chunk_size = value.ravel(), chunk_size or max(value.size, 1)
    for number, start in enumerate(range(0, max(flat.size, 1), chunk_size)):
        blob = to_blob_proto(name, flat[start : start + chunk_size])
        if as_bfloat16 and flat.dtype == np.float32:
            blob.tensor.ClearField("float_data")
            blob.tensor.data_format, blob.tensor.raw_data = 1, _bfloat16(flat[start : start + chunk_size])
        blob.tensor.dims[:] = value.shape
        blob.tensor.segment.begin, blob.tensor.segment.end = start, min(start + chunk_size, flat.size)
        yield f"{name}{CHUNK_MARK}{number}", blob.SerializeToString()


def _bfloat16(values: np.ndarray) -> bytes:
    rounded = (values.view(np.uint32).astype(np.uint64) + 0x8000) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded).astype("<u2").tobytes()


def tensor_rows(records: Sequence[bytes]) -> list[list[np.ndarray]]:
    """The arrays of each of these `TensorProtos`. It builds no messages of ours, which would be slow."""
    return [[to_array(tensor) for tensor in parse_mirror(record, TensorProtos).protos] for record in records]


def from_blob_bytes(content: bytes) -> Any:
    blob = BlobProto.FromString(content)
    return from_chunks(blob.name, [blob])


def from_chunks(name: str, chunks: Sequence[BlobProto]) -> Any:
    """A blob's value from all its chunks, in any order. Nothing is allocated that the chunks do not fill."""
    first = chunks[0]
    if first.type == "Tensor" and all(chunk.HasField("tensor") for chunk in chunks):
        return _joined(name, [chunk.tensor for chunk in chunks])
    if len(chunks) > 1:
        raise DecodeError(f"The blob {name!r} is stored more than once.")
    if first.type == "std::string":
        return first.content
    if first.type == _MUTEX:
        return np.zeros((), np.int32)
    if first.type == "DBReader":
        place = DBReaderProto.FromString(first.content)
        return Reader.resumed(place.db_type, place.source, place.key)
    raise DecodeError(f"The blob {name!r} is stored as {first.type!r}, which cannot be read.")


def _joined(name: str, tensors: Sequence[TensorProto]) -> np.ndarray:
    shape = tuple(tensors[0].dims)
    ordered = sorted(tensors, key=lambda tensor: tensor.segment.begin)
    pieces = [elements_of(tensor) for tensor in ordered]
    ends = list(itertools.accumulate(piece.size for piece in pieces))
    fits = all(
        (tuple(tensor.dims), tensor.data_type) == (shape, tensors[0].data_type) and tensor.segment.begin == start
        for tensor, start in zip(ordered, [0, *ends], strict=False)
    )
    if not fits or min(shape, default=0) < 0 or ends[-1] != math.prod(shape):
        raise DecodeError(
            f"The blob {name!r} has the shape {shape}, and its {len(tensors)} stored chunk(s) of {ends[-1]} elements "
            "do not make that up. The file is cut short or damaged."
        )
    try:
        return np.concatenate(pieces).reshape(shape)
    except ValueError as error:
        raise DecodeError(f"The blob {name!r} has the shape {shape}, which no array can have.") from error
