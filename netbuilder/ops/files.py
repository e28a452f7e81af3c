"""Operators that read and write Caffe2's databases."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from netbuilder.errors import ArgumentError, DataError, did_you_mean
from netbuilder.ops.registry import OpContext, operator
from netbuilder.proto import blob_files, databases
from netbuilder.proto.batches import BatchDecoder
from netbuilder.proto.caffe2_pb2 import BlobProto, BlobSerializationOptions, SerializationOptions
from netbuilder.proto.wire import DecodeError


def _path(name: str, absolute_path: bool, op: OpContext) -> str:
    if not name:
        raise ArgumentError("it needs the argument 'db'")
    return name if absolute_path else os.path.join(op.folder, name)


def _stripped(name: str, prefix: str) -> str:
    """What follows the first `prefix` in `name`."""
    return name.partition(prefix)[2] if prefix and prefix in name else name


def _require_distinct(names: Sequence[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ArgumentError(f"it names the blob {repeated[0]!r} twice")


@operator("Save", outputs=0, host=True, differentiable=False, ignored=("db_options",), reaches="files")
def save(
    *blobs: Any,
    db: str,
    db_type: str,
    absolute_path: bool = False,
    strip_prefix: str = "",
    blob_name_overrides: Sequence[str] = (),
    chunk_size: int = -1,
    options: bytes = b"",
    op: OpContext,
) -> None:
    """Writes its inputs to a database, in the workspace's folder unless `absolute_path` is set."""
    if blob_name_overrides and (strip_prefix or len(blob_name_overrides) != len(blobs)):
        raise ArgumentError("blob_name_overrides needs one name for each input, and cannot go with strip_prefix")
    names = blob_name_overrides or [_stripped(name, strip_prefix) for name in op.inputs]
    _require_distinct(names)
    rules = SerializationOptions.FromString(options).options

    def records() -> Iterator[tuple[str, bytes]]:
        for name, value in zip(names, blobs, strict=True):
            matches = (rule for rule in rules if re.fullmatch(rule.blob_name_regex or ".*", name))
            rule = next(matches, BlobSerializationOptions())
            # The argument says 0 for one chunk and -1 for the default; the options say it the other way round.
            size = rule.chunk_size or {0: -1, -1: 0}.get(chunk_size, chunk_size) or blob_files.CHUNK_SIZE
            as_bfloat16 = rule.float_format == BlobSerializationOptions.FloatFormat.FLOAT_BFLOAT16
            yield from blob_files.to_records(name, value, size if size > 0 else None, as_bfloat16)

    databases.write(db_type, _path(db, absolute_path, op), records())


@operator(
    "Checkpoint", "Snapshot", outputs=0, host=True, differentiable=False, ignored=("db_options",), reaches="files"
)
def checkpoint(
    iteration: np.ndarray,
    *blobs: Any,
    db: str,
    db_type: str,
    every: int = 1,
    absolute_path: bool = False,
    strip_prefix: str = "",
    op: OpContext,
) -> None:
    """Saves all its inputs whenever the first is a multiple of `every`. A `%d` in `db` stands for that number."""
    if every < 1 or iteration.size != 1 or iteration.dtype.kind not in "iu":
        raise ArgumentError("`every` must be positive, and the first input one integer, the iteration")
    if (number := int(iteration.item())) % every == 0:
        name = re.sub(r"%(\d{0,2})l{0,2}[diu]", lambda match: format(number, match[1] + "d"), db)
        settings: dict[str, Any] = {"db_type": db_type, "absolute_path": absolute_path, "strip_prefix": strip_prefix}
        save(iteration, *blobs, db=name, op=op, **settings)


@operator("Load", host=True, differentiable=False, ignored=("keep_device", "db_options", "shape"), reaches="files")
def load(
    *readers: databases.Reader,
    db: str = "",
    dbs: Sequence[str] = (),
    db_type: str = "",
    absolute_path: bool = False,
    load_all: bool = False,
    allow_incomplete: bool = False,
    add_prefix: str = "",
    strip_prefix: str = "",
    source_blob_names: Sequence[str] = (),
    op: OpContext,
) -> list[Any]:
    """Reads its outputs from databases, or with `load_all` every blob in them. If it fails, no blob changes."""
    if source_blob_names and (load_all or strip_prefix or len(source_blob_names) != len(op.outputs)):
        raise ArgumentError("source_blob_names needs a name for each output, and no load_all or strip_prefix")
    wanted = list(source_blob_names or op.outputs)
    _require_distinct(wanted)
    sources = [(checked_reader(reader).db_type, reader.source) for reader in readers]
    sources = sources or [(db_type, _path(name, absolute_path, op)) for name in dbs or [db]]

    found: dict[str, Any] = {}
    stored: set[str] = set()
    for source in sources:
        chunks, asked = defaultdict(list), set(wanted)
        for key, value in databases.records(*source):
            name = add_prefix + _stripped(key.decode(errors="replace").split(blob_files.CHUNK_MARK)[0], strip_prefix)
            stored.add(name)
            if load_all or name in asked:
                chunks[name].append(value)
        try:
            _require_distinct([*found, *chunks])
            found |= {name: blob_files.from_chunks(name, [*map(BlobProto.FromString, chunks[name])]) for name in chunks}
        except DecodeError as error:
            raise DecodeError(f"{source[1]!r}: {error}") from error
    paths = ", ".join(repr(path) for _, path in sources)
    if (missing := [name for name in wanted if name not in found]) and not allow_incomplete:
        raise DataError(f"there is no blob {missing[0]!r} in {paths}.{did_you_mean(missing[0], stored)}")
    if load_all:
        if not found:
            raise DecodeError(f"there is no blob in {paths}")
        op.blobs.update(found)
    return [found.get(name) for name in wanted]


@operator("DBExists", host=True, differentiable=False, ignored=("db_type",), reaches="files")
def db_exists(*, db_name: str, absolute_path: bool = False, op: OpContext) -> np.ndarray:
    """Whether the database's file or folder exists."""
    return np.array(os.path.exists(_path(db_name, absolute_path, op)))


@operator("CreateDB", host=True, differentiable=False, reaches="files")
def create_db(*, db: str, db_type: str = "leveldb", num_shards: int = 1, shard_id: int = 0) -> databases.Reader:
    """A reader of an LMDB or minidb database, for `TensorProtosDBInput` or `Load`."""
    reader = databases.Reader(db_type, db, num_shards, shard_id)
    reader.peek()
    return reader


def checked_reader(value: Any) -> databases.Reader:
    if not isinstance(value, databases.Reader):
        raise ArgumentError("its input must be a reader, which CreateDB makes")
    return value


@operator("TensorProtosDBInput", host=True, differentiable=False, ignored=("no_prefetch",), reaches="readers")
def tensor_protos_db_input(reader: databases.Reader, *, batch_size: int = 0, op: OpContext) -> list[np.ndarray]:
    """The next `batch_size` records, stacked, one output for each of their tensors; with 0, one record as it is."""
    source = checked_reader(reader).source
    try:
        records = reader.take(max(batch_size, 1))
        columns = op.state.setdefault(source, BatchDecoder()).stacked(records)
        if columns and len(columns) == len(op.outputs):
            return columns if batch_size else [column[0] for column in columns]
        rows = blob_files.tensor_rows(records)
    except DecodeError as error:
        raise DecodeError(f"{source!r}: {error}") from error
    if any(len(row) != len(op.outputs) for row in rows):
        raise DataError(f"it names {len(op.outputs)} output(s), but the records of {source!r} hold another number")
    for name, column in zip(op.outputs, zip(*rows, strict=True), strict=True):
        if len({(x.shape, x.dtype) for x in column}) > 1:
            raise DataError(f"the records of {source!r} differ in the shape or type of {name!r}")
    return [np.stack(column) for column in zip(*rows, strict=True)] if batch_size else rows[0]
