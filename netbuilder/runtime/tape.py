"""A tape: rows of (kernel, arguments) in one array, which the executor walks."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from netbuilder.graph.sizes import Size
from netbuilder.kernels.builder import Kernel
from netbuilder.kernels.jitted import Jitted
from netbuilder.kernels.target import Target
from netbuilder.runtime import layout, team
from netbuilder.runtime.native import Native, load

_LEAD = Jitted("netbuilder.runtime.executor", "lead")


@dataclass(eq=False)
class Buffer:
    """Bytes that kernels use: a named array outside the plan, constant `data`, or else space in the arena."""

    nbytes: int
    name: str | None = None
    data: bytes | None = None


class Address(NamedTuple):
    buffer: Buffer
    offset: int = 0


@dataclass(eq=False, kw_only=True)
class Window(Buffer):
    """The present step of a sequence. It has no space of its own: a loop moves every address of it on each trip."""

    name: str | None = "window"
    first: Address
    stride: int  # In bytes.


class Mentions(NamedTuple):
    """As an argument, a table: its length, then (word, first address, stride) for each word that names a window."""

    windows: Sequence[Window]


class Call(NamedTuple):
    """A kernel and its arguments: integers, addresses, or the calls that it makes in turn."""

    kernel: Kernel | Jitted
    arguments: Mapping[str, Any]

    def buffers(self) -> Iterator[Buffer]:
        for value in self.arguments.values():
            if type(value) is int or type(value) is Size:
                continue
            if isinstance(value, Address):
                yield value.buffer
            elif isinstance(value, Call):
                yield from value.buffers()
            elif isinstance(value, Mentions):
                yield from (window.first.buffer for window in value.windows)


@dataclass(eq=False)
class Row:
    """One call. If its kernel signals, the tape goes on at `on_signal`. If that is None, it `pauses` or fails."""

    call: Call
    units: int = 1
    shares: int = 1
    scratch_bytes: int = 0
    on_signal: Row | None = None
    flops: int = 0
    traffic: int = 0
    origins: tuple[Any, ...] = field(default=(), repr=False)
    pauses: bool = False


class Tape:
    """Rows laid out for the executor. Addresses are filled in by `place`, and again whenever a buffer moves."""

    def __init__(self, rows: Sequence[Row], target: Target, scratch: Buffer, share_bytes: int) -> None:
        self.rows = list(rows)
        self.threads = max((row.shares for row in rows if type(row.shares) is int), default=1)
        self._target = target
        self._words: list[int] = []
        self._itself = Buffer(0)
        self._uses: dict[Buffer, list[int]] = {self._itself: []}
        self._natives: dict[int, Native] = {}  # Hashing a long chain again for each row would be slow.
        self._tables: dict[int, Mentions] = {}
        self._starts = {row: self._write_row(row, scratch, share_bytes) for row in rows}
        for row, following in zip(rows, [*rows[1:], None], strict=False):
            for word, destination in ((layout.NEXT, following), (layout.ON_SIGNAL, row.on_signal)):
                if destination is not None:
                    self._point_inside(self._starts[row] + word, self._starts[destination])
        for position, mentions in reversed(self._tables.items()):  # An inner loop's table may name outer windows.
            self._point_inside(position, self._write_table(mentions))
        self._finish()
        self._offsets = np.array(self._words, np.int64)
        self._words.clear()
        self._array = self._offsets.copy()
        self._views = self._array.data, self._offsets.data  # For a few words, these are quicker than NumPy.
        self._first_row = self._array.ctypes.data if rows else 0
        self._lead = load(_LEAD, target).function
        self.place(self._itself, self._first_row)

    def _finish(self) -> None:
        """A subclass may change and add words here."""

    def _set(self, position: int, value: int | Address | Call | Mentions) -> None:
        if isinstance(value, Address):
            self._uses.setdefault(value.buffer, []).append(position)
            self._words[position] = value.offset
        elif isinstance(value, Call):
            self._point_inside(position, self._write_call(value, header=1))
        elif isinstance(value, Mentions):
            self._tables[position] = value
        else:
            self._words[position] = value

    def _point_inside(self, position: int, target: int) -> None:
        self._uses[self._itself].append(position)
        self._words[position] = 8 * target

    def _write_call(self, call: Call, header: int) -> int:
        if (native := self._natives.get(id(call.kernel))) is None:
            native = self._natives[id(call.kernel)] = load(call.kernel, self._target)
        start, values = len(self._words), list(map(call.arguments.__getitem__, native.arguments))
        self._words += [native.address, *[0] * (header - 1), *values]
        for position, value in enumerate(values, start + header):
            if type(value) is not int and type(value) is not Size:  # Few are not, and a deep net has millions.
                self._set(position, value)
        return start

    def _write_table(self, mentions: Mentions) -> int:
        fields: list[int | Address] = []
        for window in mentions.windows:
            for word in self._uses.get(window, ()):
                first = Address(window.first.buffer, window.first.offset + self._words[word])
                fields += [Address(self._itself, 8 * word), first, window.stride]
        start = len(self._words)
        self._words += [len(fields) // 3] + [0] * len(fields)
        for position, value in enumerate(fields, start + 1):
            self._set(position, value)
        return start

    def _write_row(self, row: Row, scratch: Buffer, share_bytes: int) -> int:
        start = self._write_call(row.call, layout.HEADER)
        self._words[start + layout.UNITS] = row.units
        self._words[start + layout.SHARES] = row.shares
        self._words[start + layout.SCRATCH_BYTES] = share_bytes
        self._uses.setdefault(scratch, []).append(start + layout.SCRATCH)
        return start

    def place(self, buffer: Buffer, address: int) -> None:
        """Say where `buffer` lies. The caller keeps that memory alive."""
        words, offsets = self._views
        for position in self._uses.get(buffer, ()):
            words[position] = offsets[position] + address

    def address_of(self, row: Row) -> int:
        return self._first_row + 8 * self._starts[row]

    def address_after(self, row: Row) -> int:
        """That of the next row in the list, or 0."""
        offset = int(self._offsets[self._starts[row] + layout.NEXT])
        return offset and self._first_row + offset

    def lead_on(self, row: Row, address: int) -> None:
        """After `row`, go on at a row of another tape."""
        self._array[self._starts[row] + layout.NEXT] = address

    def run(self, steps: int, clock: int = 0) -> Row | None:
        """Walk the tape `steps` times, or until a row fails; returns that row.

        A pause only comes back to Python, which handles its signals, and then goes on.
        """
        row = self._walk(self._first_row, steps, clock)
        while row is not None and row.pauses:
            steps_left = self._field(row, layout.STEPS_LEFT)
            while row is not None and row.pauses:
                row = self._walk(self._field(row, layout.NEXT), 1, clock)
            row = row or self._walk(self._first_row, steps_left, clock)
        return row

    def _field(self, row: Row, word: int) -> int:
        return int(self._array[self._starts[row] + word])

    def _walk(self, start_address: int, steps: int, clock: int) -> Row | None:
        crew = 0
        if self.threads > 1 or clock:
            team.current.wake(self.threads)
            crew = team.current.address
        failed = self._lead(start_address, steps, crew, clock)
        if not failed:
            return None
        return next(row for row in self.rows if self.address_of(row) == failed)

    def profile(self, steps: int) -> tuple[Row | None, list[float]]:
        """Like `run`, and also the seconds that each row took in all."""
        clock = team.new_clock()
        self.take_seconds()
        return self.run(steps, ctypes.addressof(clock)), self.take_seconds()

    def take_seconds(self) -> list[float]:
        """The time that each row has taken under a clock. It starts again from zero."""
        counters = np.array([start + layout.NANOSECONDS for start in self._starts.values()], np.intp)
        seconds, self._array[counters] = self._array[counters] * team.seconds_per_tick(), 0
        return seconds.tolist()
