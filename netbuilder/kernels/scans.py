"""Small kernels that walk an array in order."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from netbuilder.kernels.builder import Builder, Kernel, Variable
from netbuilder.kernels.chain import read, write
from netbuilder.kernels.functions import Accumulator, apply, register_type
from netbuilder.kernels.values import BOOL


@dataclass(frozen=True)
class SignalUnlessAll(Kernel):
    """Signals if one of `count` booleans is false. Checks and conditional jumps are made of it."""

    def write(self, k: Builder) -> None:
        flags, lanes = k.pointer("flags", BOOL), k.target.lanes()
        count = k.integer("count")
        all_hold = Accumulator(k, "min", BOOL, lanes)
        with k.loop(0, count & -lanes, lanes) as position:
            all_hold.add((flags + position).load(lanes), None)
        with k.loop(count & -lanes, count) as position:
            all_hold.add((flags + position).load(), None)
        with k.when(~all_hold.result()):
            k.signal()


@dataclass(frozen=True)
class RunningSum(Kernel):
    """Cumulative sums along rows of `columns`. A unit of work is one row."""

    dtype: np.dtype

    def write(self, k: Builder) -> None:
        source, out, columns = k.pointer("source", self.dtype), k.pointer("out", self.dtype), k.integer("columns")
        with k.loop(k.begin, k.end) as row:
            total = Variable(k.constant(0, register_type(self.dtype)))
            with k.loop(row * columns, (row + 1) * columns) as position:
                total.set(apply("add", [total.get(), read(source + position)], self.dtype))
                write(out + position, total.get())
