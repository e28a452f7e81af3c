"""The most floating-point work that this CPU can do, as measured: the yardstick for the kernels."""

from __future__ import annotations

import time
from dataclasses import dataclass

import numpy as np

from netbuilder.kernels.builder import Builder, Kernel, Variable
from netbuilder.kernels.target import current_target
from netbuilder.kernels.values import F32
from netbuilder.runtime.tape import Buffer, Call, Row, Tape

_SUMS = 12  # Enough independent sums to hide the latency of two FMA units.
_ROUNDS = 2_000_000


@dataclass(frozen=True)
class MultiplyAdds(Kernel):
    """Nothing but FMAs on registers."""

    def write(self, k: Builder) -> None:
        memory, lanes = k.scratch.of(F32), k.target.lanes()
        factor = memory.load(lanes)
        sums = [Variable((memory + 1 + i).load(lanes)) for i in range(_SUMS)]
        with k.loop(0, _ROUNDS):
            for total in sums:
                total.set(factor.fma(factor, total.get()))
        for i, total in enumerate(sums):
            (memory + i * lanes).store(total.get())


def measure_peak(threads: int, seconds: float = 0.5) -> float:
    """The best float32 FLOP/s of `threads` threads within `seconds`."""
    target, share_bytes = current_target(), 1024
    memory = np.zeros(threads * share_bytes, np.uint8)
    scratch = Buffer(memory.nbytes)
    tape = Tape([Row(Call(MultiplyAdds(), {}), threads, threads)], target, scratch, share_bytes)
    tape.place(scratch, memory.ctypes.data)
    best, deadline = np.inf, time.perf_counter() + seconds
    while (started := time.perf_counter()) < deadline or best == np.inf:
        tape.run(1)
        best = min(best, time.perf_counter() - started)
    return 2 * _SUMS * _ROUNDS * target.lanes() * threads / best
