"""The first row of a tape with free sizes: it writes this step's sizes into the arguments of all other rows."""

from __future__ import annotations

from dataclasses import dataclass

from netbuilder.kernels.builder import Builder, Kernel
from netbuilder.kernels.values import I64


@dataclass(frozen=True)
class Resize(Kernel):
    """Takes the next vector of values, if one is waiting.

    `queue` holds how many are waiting, and where the address of the next one lies. `table` holds its length, and then
    (word, slot, base) for each word that is to become base + values[slot].
    """

    def write(self, k: Builder) -> None:
        queue, table = k.pointer("queue", I64), k.pointer("table", I64)
        waiting, cursor = queue.load(), (queue + 1).load()
        with k.when(waiting > 0):
            queue.store(waiting - 1)
            (queue + 1).store(cursor + I64.itemsize)
            values = k.at(k.at(cursor, I64).load(), I64)
            with k.loop(0, table.load()) as entry:
                word, slot, base = ((table + (entry * 3 + field)).load() for field in (1, 2, 3))
                k.at(word, I64).store(base + (values + slot).load())
