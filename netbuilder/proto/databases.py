"""Caffe2's key-value files: minidb, and LMDB through the `lmdb` package."""

from __future__ import annotations

import enum
import itertools
import os
import struct
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from netbuilder.atomic import replacing
from netbuilder.errors import ArgumentError, NetBuilderError, require
from netbuilder.proto.wire import DecodeError

Record = tuple[bytes, bytes]

_HEADER = struct.Struct("<ii")
"""A minidb record is the lengths of its key and its value, and then the two."""


class DatabaseError(NetBuilderError, OSError, RuntimeError):
    """A database cannot be opened or written."""


def registered_dbs() -> list[str]:
    return ["lmdb", "minidb"]


def _kind(db_type: str) -> str:
    if db_type.lower() not in registered_dbs():
        raise ArgumentError(f"The database type {db_type!r} is not supported. Use 'minidb' or 'lmdb'.")
    return db_type.lower()


def records(db_type: str, path: str) -> Iterator[Record]:
    """The keys and values of a database, in its order."""
    return _minidb_records(path) if _kind(db_type) == "minidb" else _lmdb_records(path)


def _minidb_records(path: str) -> Iterator[Record]:
    if not os.path.isfile(path):
        raise DatabaseError(f"There is no minidb file {path!r}.")
    with open(path, "rb", buffering=1 << 16) as file:
        left, read, header_size = os.fstat(file.fileno()).st_size, file.read, _HEADER.size
        while left:
            header = read(header_size)
            key_size, value_size = _HEADER.unpack(header) if len(header) == header_size else (0, 0)
            left -= header_size + key_size + value_size
            if key_size <= 0 or value_size < 0 or left < 0:
                raise DecodeError(f"{path!r} is cut short, or is no minidb file: see byte {file.tell() - len(header)}.")
            yield read(key_size), read(value_size)


class _Environment:
    """LMDB lets a process open a database only once, so its readers share this."""

    opened: ClassVar[weakref.WeakValueDictionary[Any, _Environment]] = weakref.WeakValueDictionary()

    def __init__(self, path: str, data: str) -> None:
        self.lmdb = require("lmdb", "interop")
        self.handle = self.lmdb.open(path, readonly=True, lock=False, subdir=path != data)
        # A mapped page beyond the file's end would kill the process when it is read.
        if _used_bytes(self.handle) > os.path.getsize(data):
            self.handle.close()
            raise DecodeError(f"The LMDB database {path!r} is cut short.")


def _lmdb_records(path: str) -> Iterator[Record]:
    data = os.path.join(path, "data.mdb") if os.path.isdir(path) else path
    if not os.path.isfile(data):
        raise DatabaseError(f"There is no LMDB database {path!r}.")
    lmdb, status = require("lmdb", "interop"), os.stat(data)
    try:
        identity = (status.st_dev, status.st_ino, os.getpid())
        environment = _Environment.opened.get(identity) or _Environment(path, data)
        _Environment.opened[identity] = environment
        with environment.handle.begin() as transaction:
            yield from transaction.cursor()
    except lmdb.Error as error:
        raise DecodeError(f"{path!r} cannot be read as an LMDB database: {error}") from error


def write(db_type: str, path: str, items: Iterable[tuple[str | bytes, bytes]], append: bool = False) -> None:
    """Store records. A write that fails leaves what was there."""
    encoded = ((key.encode() if isinstance(key, str) else key, value) for key, value in items)
    try:
        (_write_minidb if _kind(db_type) == "minidb" else _write_lmdb)(path, encoded, append)
    except OSError as error:
        raise DatabaseError(f"The database {path!r} cannot be written: {error.strerror or error}.") from error


def _write_minidb(path: str, items: Iterable[Record], append: bool) -> None:
    with open(path, "ab") if append else replacing(path) as file:
        for key, value in items:
            file.writelines([_HEADER.pack(len(key), len(value)), key, value])


def _write_lmdb(path: str, items: Iterable[Record], append: bool) -> None:
    """On Windows the file is as long as the map, so that grows as it must, and is cut to size at the end."""
    lmdb, pairs = require("lmdb", "interop"), list(items)
    room = 2**20 + 2 * sum(len(key) + len(value) for key, value in pairs)
    try:
        with lmdb.open(path, map_size=2**20) as environment:
            while not _stored(environment, pairs, append, room):
                room *= 2
            environment.set_mapsize(_used_bytes(environment))
    except lmdb.Error as error:
        raise OSError(str(error)) from error


def _used_bytes(environment: Any) -> int:
    return (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]


def _stored(environment: Any, pairs: list[Record], append: bool, room: int) -> bool:
    environment.set_mapsize(_used_bytes(environment) + (room >> 16 << 16))
    try:
        with environment.begin(write=True) as transaction:
            if not append:
                transaction.drop(environment.open_db(txn=transaction), delete=False)
            for key, value in pairs:
                transaction.put(key, value)
    except require("lmdb", "interop").MapFullError:
        return False
    return True


class Reader:
    """Reads a database round and round; with shards, only every `num_shards`-th record."""

    def __init__(self, db_type: str, source: str, num_shards: int = 1, shard_id: int = 0) -> None:
        if not 0 <= shard_id < num_shards:
            raise ArgumentError(f"shard_id is {shard_id}, and must be below num_shards, which is {num_shards}.")
        self.db_type, self.source, self._shard = _kind(db_type), source, (shard_id, None, num_shards)
        self._records: Iterator[Record] = iter(())
        self._next: Record | None = None
        self._resume_at = b""

    @classmethod
    def resumed(cls, db_type: str, source: str, key: str) -> Reader:
        """A reader that goes on at `key`. It opens nothing until it is read."""
        reader = cls(db_type, source)
        reader._resume_at = key.encode()
        return reader

    def peek(self) -> Record:
        """The next record, which stays the next."""
        self._next = self._next or next(self._records, None)
        if self._next is None:
            self._records = itertools.islice(records(self.db_type, self.source), *self._shard)
            self._next = next((pair for pair in self._records if self._resume_at in (b"", pair[0])), None)
            self._resume_at = b""
        if self._next is None:
            raise DecodeError(f"The database {self.source!r} has no records to read.")
        return self._next

    def key(self) -> str:
        return self.peek()[0].decode(errors="replace")

    def read(self) -> bytes:
        """The next value."""
        value, self._next = self.peek()[1], None
        return value

    def take(self, count: int) -> list[bytes]:
        """The next `count` values."""
        values: list[bytes] = []
        while len(values) < count:
            values.append(self.read())
            values += [value for _, value in itertools.islice(self._records, count - len(values))]
        return values


class Mode(enum.Enum):
    """How `create_db` opens a database."""

    read = 0
    write = 1
    new = 2


class Transaction:
    """Collects records, and writes them at `commit` or when it is dropped."""

    def __init__(self, database: DB) -> None:
        self._database = database
        self._pending: list[tuple[str | bytes, bytes]] = []

    def put(self, key: str | bytes, value: str | bytes) -> None:
        self._pending.append((key, value.encode() if isinstance(value, str) else value))

    def commit(self) -> None:
        pending, self._pending = self._pending, []
        if pending:
            write(self._database.db_type, self._database.source, pending, append=True)

    __del__ = commit


class Cursor:
    """A place in a database."""

    def __init__(self, database: DB) -> None:
        self._database = database
        self.seek_to_first()

    def seek_to_first(self) -> None:
        self._records = records(self._database.db_type, self._database.source)
        self.next()

    def next(self) -> None:
        self._record = next(self._records, None)

    def valid(self) -> bool:
        return self._record is not None

    def _current(self) -> Record:
        if self._record is None:
            raise ArgumentError("The cursor is past the last record.")
        return self._record

    def key(self) -> bytes:
        return self._current()[0]

    def value(self) -> bytes:
        return self._current()[1]


class DB:
    """An open database, as scripts that write training data use it."""

    def __init__(self, db_type: str, source: str | os.PathLike[str], mode: Mode) -> None:
        self.db_type, self.source, self.mode = _kind(db_type), os.fspath(source), mode
        self._transactions: weakref.WeakSet[Transaction] = weakref.WeakSet()
        if mode is not Mode.read:
            write(self.db_type, self.source, [], append=mode is Mode.write)

    def new_transaction(self) -> Transaction:
        if self.mode is Mode.read:
            raise ArgumentError(f"The database {self.source!r} is open for reading.")
        transaction = Transaction(self)
        self._transactions.add(transaction)
        return transaction

    def new_cursor(self) -> Cursor:
        return Cursor(self)

    def close(self) -> None:
        for transaction in list(self._transactions):
            transaction.commit()


create_db = DB
