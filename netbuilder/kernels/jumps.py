"""The kernels that loops and branches are made of. One that signals makes the tape jump."""

from __future__ import annotations

from dataclasses import dataclass

from netbuilder.kernels.builder import Builder, Kernel
from netbuilder.kernels.values import I64


@dataclass(frozen=True)
class Jump(Kernel):
    """Signals unless `taken` is 0. A jump that is never taken is a place to land on."""

    def write(self, k: Builder) -> None:
        with k.when(k.integer("taken").ne(0)):
            k.signal()


@dataclass(frozen=True)
class Periodic(Kernel):
    """Signals on one call in every `period`, which it counts at `calls`."""

    def write(self, k: Builder) -> None:
        calls = k.pointer("calls", I64)
        count = calls.load() + 1
        is_due = count >= k.integer("period")
        calls.store(is_due.select(0, count))
        with k.when(is_due):
            k.signal()


@dataclass(frozen=True)
class BeginTrip(Kernel):
    """Moves the addresses in `table` to where they belong on the trip whose number is at `trip`."""

    def write(self, k: Builder) -> None:
        table, trip = k.pointer("table", I64), k.pointer("trip", I64).load()
        with k.loop(0, table.load()) as entry:
            word, first, stride = ((table + (entry * 3 + field)).load() for field in (1, 2, 3))
            k.at(word, I64).store(first + trip * stride)


@dataclass(frozen=True)
class EndTrip(Kernel):
    """Counts a trip, and signals while there have been fewer than `trips`."""

    def write(self, k: Builder) -> None:
        trip = k.pointer("trip", I64)
        done = trip.load() + 1
        trip.store(done)
        with k.when(done < k.integer("trips")):
            k.signal()
