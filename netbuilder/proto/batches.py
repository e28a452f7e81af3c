"""Decodes batches of `TensorProtos` records quickly, with no work in Python for each tensor or element.

Records of one length nearly always differ only in their tensors' elements. So protobuf reads the first of each length,
and the others are cut at the same places, once the bytes around their elements are seen to be the same.
"""

from __future__ import annotations

import io
import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from netbuilder.proto.blob_files import tensor_rows
from netbuilder.proto.caffe2_pb2 import TensorProto

_ELEMENT_FIELDS = {field.number: name for name, field in TensorProto.FIELDS.items() if name.endswith("_data")}
_VARINT, _DELIMITED = 0, 2
_MOST_LAYOUTS, _MOST_OF_ONE_LENGTH = 4096, 16
_BYTES_AT_ONCE = 1 << 16


class _Column(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    has_varints: bool


class _Layout(NamedTuple):
    cutter: struct.Struct
    """Cuts a record into frames, and between each two the elements of a tensor."""
    frames: tuple[bytes, ...]
    columns: tuple[_Column, ...]


class BatchDecoder:
    """Remembers the layouts of one database's records."""

    def __init__(self) -> None:
        self._layouts: dict[int, list[_Layout]] = {}
        self._columns: tuple[_Column, ...] = ()
        self._buffers: list[io.BytesIO] = []
        """One for each column. They are kept, since fresh memory would cost more than all the rest."""
        self._patience = _MOST_LAYOUTS

    def stacked(self, records: Sequence[bytes]) -> list[np.ndarray] | None:
        """An array for each of the records' tensors; None unless all are plain, and like the database's first."""
        if not self._columns and not self._learn(records[0]):
            return None
        for buffer in self._buffers:
            buffer.seek(0)
        sizes: list[list[int]] = [[] for _ in self._columns]
        together = 1 + _BYTES_AT_ONCE // (1 + len(records[0]))
        for start in range(0, len(records), together):
            if (rows := self._cut(records[start : start + together])) is None:
                return None
            for buffer, lengths, entries in zip(self._buffers, sizes, [*zip(*rows, strict=True)][1::2], strict=True):
                buffer.writelines(entries)
                lengths += map(len, entries)
        arrays = []
        for buffer, lengths, column in zip(self._buffers, sizes, self._columns, strict=True):
            buffer.truncate()
            if (array := _decoded(buffer.getvalue(), lengths, column)) is None:
                return None
            arrays.append(array)
        return arrays

    def _cut(self, records: Sequence[bytes]) -> list[tuple[bytes, ...]] | None:
        rows = []
        for record in records:
            for cutter, frames, _ in self._layouts.get(len(record), ()):
                if (parts := cutter.unpack(record))[::2] == frames:
                    break
            else:
                if not (parts := self._learn(record)):
                    return None
            rows.append(parts)
        return rows

    def _learn(self, record: bytes) -> tuple[bytes, ...]:
        """The parts of a record of a new layout, or none if it is not plain."""
        self._patience -= 1
        if self._patience < 0 or (layout := _layout_of(record)) is None:
            return ()
        if not self._columns:
            self._columns, self._buffers = layout.columns, [io.BytesIO() for _ in layout.columns]
        rivals = self._layouts.setdefault(len(record), [])
        if layout.columns != self._columns or len(rivals) == _MOST_OF_ONE_LENGTH:
            return ()
        rivals.append(layout)
        return layout.cutter.unpack(record)


def _varint(data: bytes, place: int) -> tuple[int, int]:
    """A number and the place after it. Each byte holds seven bits, the lowest first, and says if another follows."""
    end = next(each for each in itertools.count(place) if data[each] < 0x80) + 1
    return sum((byte & 0x7F) << 7 * power for power, byte in enumerate(data[place:end])), end


def _fields(data: bytes, place: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """The number, wire type, start and end of each field of a valid message, up to the first of an unusual type."""
    while place < end:
        tag, start = _varint(data, place)
        if tag & 7 not in (_VARINT, _DELIMITED):
            yield tag >> 3, tag & 7, start, end
            return
        size, place = _varint(data, start)
        if tag & 7 == _DELIMITED:
            start, place = place, place + size
        yield tag >> 3, tag & 7, start, place


def _layout_of(record: bytes) -> _Layout | None:
    (arrays,), tensors = tensor_rows([record]), list(_fields(record, 0, len(record)))
    if not arrays or [tensor[:2] for tensor in tensors] != [(1, _DELIMITED)] * len(arrays):
        return None
    cuts, columns = [0], []
    for array, (_, _, *span) in zip(arrays, tensors, strict=True):
        found = [x for x in _fields(record, *span) if x[0] in _ELEMENT_FIELDS or x[1] not in (_VARINT, _DELIMITED)]
        if len(found) != 1 or found[0][1] != _DELIMITED or not array.size:
            return None
        number, _, start, end = found[0]
        has_varints = _ELEMENT_FIELDS[number].startswith("int")
        if array.dtype.kind not in ("iu" if has_varints else "iuf") or not (has_varints or end - start == array.nbytes):
            return None
        cuts += [start, end]
        columns.append(_Column(array.shape, array.dtype, has_varints))
    cutter = struct.Struct("".join(f"{end - start}s" for start, end in itertools.pairwise([*cuts, len(record)])))
    return _Layout(cutter, cutter.unpack(record)[::2], tuple(columns))


def _decoded(joined: bytes, lengths: Sequence[int], column: _Column) -> np.ndarray | None:
    shape = (len(lengths), *column.shape)
    if not column.has_varints:
        return np.frombuffer(joined, column.dtype).reshape(shape)
    data = np.frombuffer(joined, np.uint8)
    is_last, each = data < 0x80, math.prod(column.shape)
    ends = np.flatnonzero(is_last)
    expected = np.cumsum(lengths) - 1
    if len(ends) != each * len(lengths) or (ends[each - 1 :: each] != expected).any():
        return None
    # Each number gathers in its last byte's place, from there backwards. What does not fit its type is shifted out.
    values, is_longer = data.astype(column.dtype), is_last
    for back in range(1, 11):
        is_longer = is_longer[1:] & ~is_last[:-back]
        if not is_longer.any():
            return values.take(ends).reshape(shape)
        longer = values[back:] << 7 | (data[:-back] & 0x7F).astype(column.dtype)
        values[back:] ^= (values[back:] ^ longer) * is_longer
    return None
