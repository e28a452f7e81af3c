"""Machine code for a graph with free sizes. A new size costs some arithmetic, and the rows of the `Late` groups."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder.compiler import arena
from netbuilder.compiler.annex import Annex, LateGroups
from netbuilder.compiler.executable import Executable
from netbuilder.compiler.memory import Memory, allocate
from netbuilder.compiler.strided import Strided
from netbuilder.graph.measuring import AtSizes
from netbuilder.graph.sizes import Formulas, FreeSizes, Values, is_free
from netbuilder.graph.tensor import Shape, Tensor
from netbuilder.runtime.resizable import ResizableTape
from netbuilder.runtime.tape import Buffer, Row

_HEADROOM = 1.25
_FIT_BYTES, _ANNEX_BYTES = 1 << 22, 1 << 25
"""How much is kept of the sizes seen before. Those with rows of their own may take as much as the arena."""


@dataclass(eq=False)
class Fit:
    """All that differs from one set of sizes to another."""

    values: Values
    vector: np.ndarray
    address: int
    shapes: Mapping[str, Shape]
    needs: np.ndarray
    """The bytes of the buffers in the arena."""
    threads: int
    annex: Annex | None
    layout: int = -1
    """The last layout of the arena that was found to have room for them."""

    @property
    def nbytes(self) -> int:
        return self.vector.nbytes + self.needs.nbytes + 1024 + (self.annex.nbytes if self.annex else 0)


def _has_room(needs: np.ndarray, room: np.ndarray) -> bool:
    return bool((needs <= room).all())


class ResizableExecutable(Executable):
    """Before it runs at some sizes: `fit`, `make_room`, `select`, `attach`, and `attach_annex` if there is one."""

    has_free_sizes = True
    tape: ResizableTape

    def __init__(
        self,
        nodes: Sequence[Tensor],
        results: Mapping[str, Tensor],
        memory: Memory,
        threads: int,
        steady: Collection[str],
        sizes: FreeSizes,
    ) -> None:
        self._sizes, sizes.hashes_pin = sizes, False
        self._annex_space = Buffer(0)
        super().__init__(nodes, results, memory, threads, steady)
        self._varying = {name: place for name, place in self._places.items() if is_free(*place.shape)}
        self._varying_results = [(name, x.dtype) for name, x in self._varying.items() if name in results]
        self._varying_inputs = [name for node, name in self._leaves.items() if is_free(*node.shape)]
        needs = {buffer.nbytes: None for buffer in self._spans if is_free(buffer.nbytes)}
        positions = {need: position for position, need in enumerate(needs)}
        self._need_of = {x: positions[x.nbytes] for x in self._spans if is_free(x.nbytes)} | {self._annex_space: -1}
        shares = {row.shares: None for row in self.program.rows}
        groups = [self.tape.expressions, needs, shares, *(place.shape for place in self._varying.values())]
        self._ends = np.cumsum([len(group) for group in groups]).tolist()
        self._formulas = Formulas(sizes, [x for group in groups for x in group])
        self._fits: dict[Values, Fit] = {}
        self._fit_bytes = self.layouts = self._greatest_need = 0
        self._room = np.full(len(needs) + 1, -1)
        self._prepared = np.empty(0, np.uint8)
        self._late = LateGroups(self.program)
        self._annex: Annex | None = None
        self._watched: list[tuple[str, Shape]] = []  # Fixed here, but another plan may resize them where they lie.
        self.selected: Fit

    def _link(self, rows: Sequence[Row], scratch: Buffer, share_bytes: int) -> ResizableTape:
        detours = [late.row for late in self.program.late or ()]
        return ResizableTape(rows, self.program.target, scratch, share_bytes, detours)

    def _find_room(self) -> None:
        """That waits for the first sizes."""

    def fit(self, values: Values) -> Fit | None:
        """None if the plan does not hold for these values."""
        if (fit := self._fits.get(values)) is None and (numbers := self._formulas(values)) is not None:
            fit = self._fits[values] = self._new_fit(values, numbers)
            self._fit_bytes += fit.nbytes
            while self._fit_bytes > (max(_ANNEX_BYTES, self.arena_bytes) if fit.annex else _FIT_BYTES):
                self._fit_bytes -= self._fits.pop(next(iter(self._fits))).nbytes
        return fit

    def _new_fit(self, values: Values, numbers: list[Any]) -> Fit:
        words, needs, shares, *shapes = (numbers[a:b] for a, b in zip([0, *self._ends], self._ends, strict=False))
        annex = None
        if self.program.late:
            annex = Annex(self._late, AtSizes(self._sizes, values), self.tape, {*self._spans, *self._lasting})
            words += annex.entries
            shares.append(annex.tape.threads)
        vector = np.array([0, *words], np.int64)
        vector[0] = address = vector.ctypes.data
        named = dict(zip(self._varying, map(tuple, shapes), strict=True))
        needed = np.array([*needs, annex.passing_bytes if annex else 0], np.int64)
        return Fit(values, vector, address, named, needed, max(shares, default=1), annex)

    def has_room(self, fit: Fit) -> bool:
        if _has_room(fit.needs, self._room):
            fit.layout = self.layouts
        return fit.layout == self.layouts

    def make_room(self, fits: Sequence[Fit]) -> None:
        """Lay the arena out anew unless it holds the temporaries of each of these."""
        needs = np.max([fit.needs for fit in fits], axis=0)
        if not _has_room(needs, self._room):
            room, layout = needs, self._pack(needs)
            self._greatest_need = max(self._greatest_need, layout[1])
            ample = np.where(needs > self._room, needs * _HEADROOM, self._room).astype(np.int64)
            if self.layouts and _has_room(needs, ample) and (wide := self._pack(ample))[1] <= 2 * self._greatest_need:
                room, layout = ample, wide
            self._lay_out(*layout)
            self._room, self.layouts = room, self.layouts + 1
        for fit in fits:
            fit.layout = self.layouts

    def _pack(self, room: np.ndarray) -> tuple[dict[Buffer, int], int]:
        given = room.tolist()
        sizes = {x: given[position] for x, position in self._need_of.items()}
        spans = {self._annex_space: (0, len(self.tape.rows) + len(self.setup.rows))} if self.program.late else {}
        return arena.pack(spans | self._spans, sizes)

    def select(self, fit: Fit) -> None:
        """Take the next steps at these sizes, and give the results their shapes."""
        for name, dtype in self._varying_results:
            self._memory.writable(name, fit.shapes[name], dtype)
        self.selected, self.tape.threads = fit, fit.threads
        self.tape.take_next(fit.address)

    def finds_shapes(self, fit: Fit) -> bool:
        """Whether those of its arrays that can change their shapes without moving have the right ones."""
        memory, shapes = self._memory, fit.shapes
        for name in self._varying_inputs:
            if memory[name].shape != shapes[name]:
                return False
        return not self._watched or all(memory[name].shape == shape for name, shape in self._watched)

    def attach(self) -> bool:
        is_attached = super().attach()
        fixed = ((name, place.shape) for name, place in self._places.items() if name not in self._varying)
        self._watched = [(name, shape) for name, shape in fixed if self._memory.varies(name)]
        return is_attached

    def fits_in_a_row(self, schedule: Sequence[Values]) -> list[Fit]:
        """Those of the first steps that can be taken in one call: with the same arrays, and no setup between them."""
        fits: list[Fit] = []
        for values in schedule:
            fit = self.fit(values)
            if fit is None or fit.shapes != self.selected.shapes or (fit.annex and fit.annex.setup.rows):
                break
            fits.append(fit)
        return fits

    def run_through(self, fits: Sequence[Fit]) -> None:
        for annex in {fit.annex for fit in fits if fit.annex}:
            self.attach_annex(annex)
        addresses = np.array([fit.address for fit in fits], np.int64)
        self.tape.threads = max(fit.threads for fit in fits)
        self.tape.take_next(addresses.ctypes.data, len(fits))
        if failed := self.tape.run(len(fits)):
            self.selected = fits[-1 - self.tape.waiting]
            raise self.failure(failed)

    def _plain(self, place: Strided) -> Strided:
        return AtSizes(self._sizes, self.selected.values)(place) if is_free(*place.shape) else place

    def _address(self, buffer: Buffer) -> int:
        return self.tape.own_addresses.get(buffer) or self._addresses[buffer]

    def attach_annex(self, annex: Annex, is_stale: bool = False) -> None:
        """Point it at its buffers, and do its work on the steady inputs unless that still stands."""
        if annex.prepared_bytes > self._prepared.nbytes:
            self._prepared, self._annex = allocate([annex.prepared_bytes], self._prepared.dtype), None
            self.moves += 1
        if annex.moves != self.moves:
            annex.attach(self._addresses, self._addresses[self._annex_space], self._prepared.ctypes.data)
            annex.moves = self.moves
        if annex.setup.rows and (is_stale or annex is not self._annex):
            annex.setup.run(1)
        self._annex = annex

    def failure(self, row: Row) -> Exception:
        error = super().failure(row)
        error.args = (AtSizes(self._sizes, self.selected.values).text(str(error)),)
        return error

    def _read(self, place: Strided) -> np.ndarray:
        return super()._read(AtSizes(self._sizes, self.selected.values)(place))

    def timed_rows(self, steps: int) -> list[tuple[Row, float]]:
        at, annex = AtSizes(self._sizes, self.selected.values), self.selected.annex
        if annex:
            annex.tape.take_seconds()
        rows = super().timed_rows(steps)[1:]
        if annex:
            rows = annex.in_place_of_detours(rows)
        return [(_at_sizes(row, at), seconds) for row, seconds in rows]


def _at_sizes(row: Row, at: AtSizes) -> Row:
    return Row(row.call, shares=at(row.shares), flops=at(row.flops), traffic=at(row.traffic), origins=row.origins)
