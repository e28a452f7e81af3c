"""The rows of a plan as they are written, and what a primitive's lowering uses to write them."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from netbuilder.compiler.strided import Strided
from netbuilder.graph.measuring import AtSizes
from netbuilder.graph.sizes import derive, is_free
from netbuilder.graph.tensor import Shape
from netbuilder.kernels.builder import Kernel
from netbuilder.kernels.jitted import Jitted
from netbuilder.kernels.stealing import CLAIM_BYTES
from netbuilder.kernels.target import Target
from netbuilder.runtime.resizable import Numbers
from netbuilder.runtime.tape import Address, Buffer, Call, Row

_CYCLES_PER_SHARE = 8000  # Less work than this does not repay waking another core and moving the data to it.

Failure = Callable[[Callable[[Strided], np.ndarray]], Exception]


class Late(NamedTuple):
    """A group that is lowered for each set of sizes, into another program. `row` keeps its place and its buffers."""

    row: Row
    lower: Callable[[Program, AtSizes], None]


def _shares(units: int, cycles: float, threads: int) -> int:
    return max(1, min(units, threads, int(cycles // _CYCLES_PER_SHARE)))


@functools.lru_cache(1024)  # Each new set of sizes asks, and mostly for a single one of them.
def _as_words(dtype: np.dtype, *values: Any) -> dict[int, int]:
    with np.errstate(over="ignore"):
        data = np.array(values, dtype).tobytes()
    return dict(enumerate(memoryview(data + bytes(-len(data) % 8)).cast("q")))


def claims(units: int, shares: int, threads: int = 0) -> dict[str, Any]:
    """The arguments of a kernel that takes its `units` from `claimed_units`. Free `shares` need their limit."""
    nbytes = (threads or shares) * CLAIM_BYTES
    ranges = Buffer(nbytes, data=bytes(nbytes))
    return {"units": units, "shares": shares, "claims": Address(ranges)}


@dataclass
class Program:
    """`rows` run in every step; `setup` runs only when the `steady` buffers have changed."""

    target: Target
    threads: int
    steady: Collection[Buffer] = ()
    late: list[Late] | None = None
    """Only a whole plan with free sizes has the list. A loop's trip does not: its setup runs in every step."""

    def __post_init__(self) -> None:
        self.rows: list[Row] = []
        self.setup: list[Row] = []
        self.failures: dict[Row, Failure] = {}  # Given a way to read a tensor, each makes the error of a failed row.
        self.origins: tuple[Any, ...] = ()
        self.loops: dict[Hashable, Row] = {}  # The rows of element-wise work so far, by all but their addresses.
        self._constants: dict[bytes, Buffer] = {}
        self.constant_bytes = 0

    def shares(self, cycles: float) -> int:
        """Among how many threads to split work of this estimated cost."""
        return self._split(self.threads, cycles)

    def _split(self, units: int, cycles: float) -> int:
        if self.threads > 1 and is_free(units, cycles):
            return derive(_shares, units, cycles, self.threads)
        return 1 if self.threads == 1 else _shares(units, cycles, self.threads)

    def emit(
        self,
        kernel: Kernel | Jitted,
        arguments: Mapping[str, Any],
        units: int = 1,
        cycles: float = 0,
        scratch_bytes: int = 0,
        flops: int = 0,
        traffic: int = 0,
    ) -> Row:
        """Append a row. Each share gets `scratch_bytes` of its own; `flops` and `traffic` are for the profiler."""
        shares = self._split(units, cycles)
        row = Row(Call(kernel, arguments), units, shares, scratch_bytes, None, flops, traffic, self.origins)
        self.rows.append(row)
        return row

    @contextlib.contextmanager
    def in_setup(self) -> Iterator[None]:
        rows, self.rows = self.rows, self.setup
        try:
            yield
        finally:
            self.rows = rows

    def temporary(self, shape: Shape, dtype: np.dtype) -> Strided:
        """Dense space in the arena, from the first row that names it to the last. It starts with any contents."""
        return Strided.dense(Buffer(math.prod(shape) * dtype.itemsize), shape, dtype)

    def numbers(self, values: tuple[Any, ...], shape: Shape, dtype: np.dtype) -> Strided:
        """Like a constant, for values that come of free sizes."""
        words = list(derive(_as_words, dtype, *values).values())
        return Strided.dense(Numbers(8 * len(words), words=words), shape, dtype)

    def constant(self, array: np.ndarray) -> Strided:
        data = array.tobytes()
        if data not in self._constants:
            self._constants[data] = Buffer(len(data), data=data)
            self.constant_bytes += len(data)
        return Strided.dense(self._constants[data], array.shape, array.dtype)
