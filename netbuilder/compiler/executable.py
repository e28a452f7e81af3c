"""A graph as machine code: its tapes, its arena, and their ties to the arrays of a memory."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from netbuilder.compiler import arena, lowering  # noqa: F401
from netbuilder.compiler.emitter import emit_graph
from netbuilder.compiler.layouts import choose_layouts
from netbuilder.compiler.memory import ALIGNMENT, Memory, allocate
from netbuilder.compiler.program import Program
from netbuilder.compiler.strided import Strided
from netbuilder.graph.sources import Placeholder
from netbuilder.graph.tensor import Shape, Tensor
from netbuilder.kernels.target import current_target
from netbuilder.limits import reserve
from netbuilder.runtime.tape import Buffer, Row, Tape


def _strides(array: np.ndarray) -> Shape:
    return tuple(stride // array.itemsize for stride in array.strides)


def _lies_as(array: np.ndarray, place: Strided) -> bool:
    axes = zip(place.shape, _strides(array), place.strides, strict=True)
    return array.size == 0 or all(size == 1 or actual == planned for size, actual, planned in axes)


class Executable:
    """Compiled for the layouts that the arrays have now. `attach` says whether it still fits them."""

    def __init__(
        self,
        nodes: Sequence[Tensor],
        results: Mapping[str, Tensor],
        memory: Memory,
        threads: int,
        steady: Collection[str],
    ) -> None:
        self._memory, self._written = memory, list(results)
        self._places: dict[str, Strided] = {}
        self._addresses: dict[Buffer, int] = {}
        self._attached: dict[str, weakref.ref[np.ndarray]] = {}
        choose_layouts(nodes, results, memory)
        leaves = {node: node.primitive.name for node in nodes if isinstance(node.primitive, Placeholder)}
        for name in set(leaves.values()) & set(results):
            memory.writable(name, results[name].shape, results[name].dtype)
        bindings = {node: self._input(name) for node, name in leaves.items()}
        unchanging = {self._places[name].buffer for name in steady if name in self._places and name not in results}
        self.program = Program(current_target(), threads, {buffer for buffer in unchanging if buffer})
        assignments = [(x, functools.partial(self._output, name, x)) for name, x in results.items()]
        emit_graph(self.program, bindings, assignments, hoist=bool(unchanging))
        self._allocate(sum(x.size * x.dtype.itemsize for name, x in results.items() if name not in memory))

    def _input(self, name: str) -> Strided:
        if name not in self._places:
            array = self._memory[name]
            place = Strided.dense(Buffer(array.nbytes, name), array.shape, array.dtype, self._memory.order(name))
            self._places[name] = place if _lies_as(array, place) else place._replace(strides=_strides(array))
        return self._places[name]

    def _output(self, name: str, x: Tensor, free_order: Shape) -> Strided:
        if name not in self._places:
            order = self._memory.order(name) if name in self._memory and self._memory[name].shape == x.shape else None
            buffer = Buffer(x.size * x.dtype.itemsize, name)
            self._places[name] = Strided.dense(buffer, x.shape, x.dtype, order or free_order)
        return self._places[name]

    def _allocate(self, result_bytes: int) -> None:
        """Constants and the results of the setup get space of their own. All else goes in the arena."""
        program = self.program
        rows = program.setup + program.rows
        share_bytes = -(-max((row.scratch_bytes for row in rows), default=0) // ALIGNMENT) * ALIGNMENT
        scratch = Buffer(share_bytes * max((row.shares for row in rows), default=1))
        spans = {scratch: (0, len(rows)), **arena.lifetimes(program.setup, program.rows)}
        lasting = {buffer: span for buffer, span in spans.items() if span == (0, len(rows)) and buffer is not scratch}
        self._lasting, lasting_bytes = arena.pack(lasting)
        self._passing, passing_bytes = arena.pack({x: span for x, span in spans.items() if x not in lasting})
        self.arena_bytes = lasting_bytes + passing_bytes
        self.own_bytes = lasting_bytes if self._memory.takes_turns else self.arena_bytes
        reserve(self.arena_bytes + result_bytes, "One step of this net")
        self._own = allocate([lasting_bytes], np.dtype(np.uint8))
        self._arena, self._arena_start = self._memory.arena_for(self, passing_bytes), 0
        self.setup, self.tape = (
            Tape(part, program.target, scratch, share_bytes) for part in (program.setup, program.rows)
        )
        start = self._own.ctypes.data
        for buffer, offset in self._lasting.items():
            self._place(buffer, start + offset)
            if buffer.data is not None:
                self._own[offset : offset + buffer.nbytes] = np.frombuffer(buffer.data, np.uint8)

    def _place(self, buffer: Buffer, address: int) -> None:
        self.setup.place(buffer, address)
        self.tape.place(buffer, address)

    def attach(self) -> bool:
        """Point the tapes at the arrays that the memory holds now. False if one is laid out in another way for good."""
        memory, start = self._memory, self._arena.space.ctypes.data
        if start != self._arena_start:
            self._arena_start = start
            for buffer, offset in self._passing.items():
                self._place(buffer, start + offset)
        for name in self._written:
            memory.writable(name, self._places[name].shape, self._places[name].dtype)
        for name, place in self._places.items():
            if name in self._attached and self._attached[name]() is memory[name]:
                continue
            if not _lies_as(memory[name], place) and memory.order(name) is None:
                memory.settle(name, place.order)
            if not _lies_as(memory[name], place):
                return False
            address = memory[name].ctypes.data
            assert place.buffer is not None
            if self._addresses.get(place.buffer) != address:
                self._addresses[place.buffer] = address
                self._place(place.buffer, address)
            self._attached[name] = weakref.ref(memory[name])
        return True

    def failure(self, row: Row) -> Exception:
        return self.program.failures[row](self._read)

    def _read(self, place: Strided) -> np.ndarray:
        assert place.buffer is not None
        itemsize = place.dtype.itemsize
        if place.buffer.name is None:
            is_own = place.buffer in self._lasting
            space, offsets = (self._own, self._lasting) if is_own else (self._arena.space, self._passing)
            start = space[offsets[place.buffer] :][:itemsize].view(place.dtype)
        else:
            start = self._memory[place.buffer.name]
        strides = [place.offset * itemsize, *(stride * itemsize for stride in place.strides)]
        return np.lib.stride_tricks.as_strided(start, (2, *place.shape), strides)[1, ...].copy()
