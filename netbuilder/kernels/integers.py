"""Matrix products with int8 weights, which stay a quarter the size all the way to the registers.

The weights lie in panels of a few vectors of columns, each as quads of four rows:

    `CodeGemm`      [panel][quad][column][4]    a 32-bit lane has four weights of one column
    `WideningGemm`  [panel][quad][4][column]    a load of bytes widens to one vector of floats

A panel is small enough to stay in the cache at its whole depth, so nothing is blocked or packed while running.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from netbuilder.kernels.builder import Builder, Kernel, Variable, unravel
from netbuilder.kernels.lookahead import LINE_BYTES
from netbuilder.kernels.loops import finish
from netbuilder.kernels.stealing import claimed_units
from netbuilder.kernels.target import Target
from netbuilder.kernels.values import F32, I32, U8, Pointer, Value, llvm_type

I8, I16 = np.dtype("i1"), np.dtype("i2")
QUAD = 4
_INSTRUCTIONS = {  # By the bytes in a vector: the CPU's feature, and the intrinsics for bytes and for 16-bit words.
    64: ("+avx512bw", "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
    32: ("+avx2", "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
}


def multiplies_codes(target: Target) -> bool:
    """Whether `CodeGemm` can run."""
    return target.vector_bytes in _INSTRUCTIONS and _INSTRUCTIONS[target.vector_bytes][0] in target.features.split(",")


def _reinterpreted(x: Value, dtype: np.dtype) -> Value:
    lanes = x.lanes * x.dtype.itemsize // dtype.itemsize
    return x.k.value(f"bitcast {x} to {llvm_type(dtype, lanes)}", dtype, lanes)


@dataclass(frozen=True)
class _PanelGemm(Kernel):
    """epilogue(A @ B). A unit of work is `block_rows` of one panel, panels fastest, and comes from `claimed_units`."""

    def vectors(self, target: Target) -> int:
        """Of columns, in a panel."""
        raise NotImplementedError

    def tallest(self, target: Target) -> int:
        """The rows of a register tile."""
        raise NotImplementedError

    def write(self, k: Builder) -> None:
        m, n, quads, block_rows, panels = k.integers("m n quads block_rows panels")
        width, sums = self.vectors(k.target) * k.target.lanes(), k.scratch.of(F32)
        held = Variable(k.constant(-1))
        with claimed_units(k) as unit:
            block, panel = unravel(unit, [k.end, panels])
            first, column = block * block_rows, panel * width
            rows, columns = block_rows.min(m - first), (n - column).min(width)
            with k.when(block.ne(held.get())):
                self._begin_block(k, first, rows)
                held.set(block)
            b = k.pointer("b", I8) + column * quads * QUAD
            tallest = self.tallest(k.target)
            tiles = (rows + (tallest - 1)) / tallest
            # The next panel comes from far memory while this one is multiplied, an equal share for each tile.
            most = min(QUAD * width, 2 * LINE_BYTES)
            ahead = _Ahead(Variable(b + quads * (QUAD * width)), (QUAD * width / tiles).min(most), most)
            with k.loop(0, tiles) as tile:
                start, end = (rows * (tile + i) / tiles for i in range(2))
                for height in range(1, tallest + 1):
                    with k.when((end - start).eq(height)):
                        totals = self._tile(k, first, start, rows, height, b, ahead)
                        for i, row in enumerate(totals):
                            for j, total in enumerate(row):
                                (sums + i * width + j * total.lanes).store(total)
                # After each tile, so that the epilogue's stores drain behind the next one's arithmetic.
                finish(k, sums, k.constant(width), k.constant(0), (first + start, end - start), (column, columns))

    def _begin_block(self, k: Builder, first: Value, rows: Value) -> None:
        pass

    def _tile(
        self, k: Builder, first: Value, start: Value, rows: Value, height: int, b: Pointer, ahead: _Ahead
    ) -> list[list[Value]]:
        """The sums of `height` rows, from row `start` of the block of `rows` that begins at `first`."""
        raise NotImplementedError


@dataclass(frozen=True)
class _Ahead:
    """Prefetches `pace` bytes for each quad, which is `most` at most."""

    place: Variable[Pointer]
    pace: Value
    most: int

    @contextlib.contextmanager
    def quads(self, k: Builder, step: int) -> Iterator[Value]:
        lines = max(1, step * self.most // LINE_BYTES)
        gap = self.pace * step / lines
        with k.loop(0, k.integer("quads"), step) as quad:
            for _ in range(lines):
                self.place.get().prefetch(2)
                self.place.set(self.place.get() + gap)
            yield quad


@dataclass(frozen=True)
class CodeGemm(_PanelGemm):
    """A holds unsigned bytes. Their products with `depth` weights are added in 16 bits, and then in 32.

    x86 does the first two with saturation, so the caller must know that no such sum overflows. A `depth` of 2 takes
    three instructions for the work of four FMAs, and a `depth` of 4 takes five for eight.
    """

    depth: int

    def vectors(self, target: Target) -> int:
        return target.registers // 8

    def tallest(self, target: Target) -> int:
        return 3 if (target.registers, self.depth) == (16, 4) else 4

    def _tile(
        self, k: Builder, first: Value, start: Value, rows: Value, height: int, b: Pointer, ahead: _Ahead
    ) -> list[list[Value]]:
        size, lanes, vectors, step = k.target.vector_bytes, k.target.lanes(), self.vectors(k.target), self.depth // 2
        _, of_bytes, of_words = _INSTRUCTIONS[size]
        starts = [(k.pointer("a", U8) + (first + start + i) * k.integer("a_row")).pinned() for i in range(height)]
        totals = [[Variable(k.constant(0, I32, lanes)) for _ in range(vectors)] for _ in range(height)]
        ones = k.constant(1, I16, 2 * lanes)
        with ahead.quads(k, step) as quad:
            weights = [
                [(b + (quad + q) * (vectors * size) + j * size).load(size) for q in range(step)] for j in range(vectors)
            ]
            for row, sums in zip(starts, totals, strict=True):
                words = [(row + (quad + q) * QUAD).of(I32).load().splat(lanes) for q in range(step)]
                codes = [_reinterpreted(word, U8) for word in words]
                for column, total in zip(weights, sums, strict=True):
                    pairs = [k.call(of_bytes, pair, I16, 2 * lanes) for pair in zip(codes, column, strict=True)]
                    total.set(total.get() + k.call(of_words, [sum(pairs[1:], pairs[0]), ones], I32, lanes))
        return [[total.get().to(F32) for total in row] for row in totals]


@dataclass(frozen=True)
class WideningGemm(_PanelGemm):
    """A holds floats, and the weights become floats in registers. That pays for a few rows, which wait for memory.

    The rows are first copied to the scratch memory at `packed_a`, as [quad][row][4], so a tile needs one pointer.
    """

    def vectors(self, target: Target) -> int:
        return 2

    def tallest(self, target: Target) -> int:
        return 12 if target.registers > 16 else 6

    def _begin_block(self, k: Builder, first: Value, rows: Value) -> None:
        packed = k.scratch.of(F32) + k.integer("packed_a")
        with k.loop(0, rows) as row:
            source, target = k.pointer("a", F32) + (first + row) * k.integer("a_row"), packed + row * QUAD
            with k.loop(0, k.integer("quads")) as quad:
                (target + quad * rows * QUAD).store((source + quad * QUAD).load(QUAD))

    def _tile(
        self, k: Builder, first: Value, start: Value, rows: Value, height: int, b: Pointer, ahead: _Ahead
    ) -> list[list[Value]]:
        lanes, vectors = k.target.lanes(), self.vectors(k.target)
        totals = [[Variable(k.constant(0, F32, lanes)) for _ in range(vectors)] for _ in range(height)]
        packed = k.scratch.of(F32) + k.integer("packed_a") + start * QUAD
        with ahead.quads(k, 1) as quad:
            a, codes = packed + quad * rows * QUAD, b + quad * (QUAD * vectors * lanes)
            for d in range(QUAD):
                weights = [(codes + (d * vectors + j) * lanes).load(lanes).to(F32) for j in range(vectors)]
                for i, sums in enumerate(totals):
                    factor = (a + (i * QUAD + d)).load().splat(lanes)
                    for weight, total in zip(weights, sums, strict=True):
                        total.set(factor.fma(weight, total.get()))
        return [[total.get() for total in row] for row in totals]
