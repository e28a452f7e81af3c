"""A graph as machine code: its tapes, its arena, and their ties to the arrays of a memory."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from netbuilder.compiler import arena, lowering  # noqa: F401
from netbuilder.compiler.emitter import emit_graph
from netbuilder.compiler.layouts import choose_layouts
from netbuilder.compiler.memory import Memory, allocate
from netbuilder.compiler.program import Program
from netbuilder.compiler.strided import Strided
from netbuilder.graph.sizes import is_free, is_identical, value_at_hand
from netbuilder.graph.sources import Placeholder
from netbuilder.graph.tensor import Shape, Tensor
from netbuilder.kernels.target import current_target
from netbuilder.limits import reserve
from netbuilder.runtime.tape import Buffer, Row, Tape


def _strides(array: np.ndarray) -> Shape:
    return tuple([stride // array.itemsize for stride in array.strides])


def _lies_as(array: np.ndarray, place: Strided) -> bool:
    if is_identical(strides := _strides(array), place.strides):
        return True
    axes = zip(place.shape, strides, place.strides, strict=True)
    return array.size == 0 or all(size == 1 or actual == planned for size, actual, planned in axes)


class Executable:
    """Compiled for the layouts that the arrays have now. `attach` says whether it still fits them."""

    has_free_sizes = False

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
        self._orders: dict[str, Shape] = {}
        self._addresses: dict[Buffer, int] = {}
        self._attached: dict[str, weakref.ref[np.ndarray]] = {}
        self.needs_setup = True
        self.moves = 0
        """How often a buffer has been given a new address."""
        choose_layouts(nodes, results, memory)
        self._leaves = {node: node.primitive.name for node in nodes if isinstance(node.primitive, Placeholder)}
        for name in set(self._leaves.values()) & set(results):
            memory.writable(name, memory[name].shape, memory[name].dtype)
        bindings = {node: self._input(name, node) for node, name in self._leaves.items()}
        unchanging = {x.buffer for name, x in self._places.items() if name in steady and name not in results}
        self.program = Program(current_target(), threads, {x for x in unchanging if x and not is_free(x.nbytes)})
        self.program.late = [] if self.has_free_sizes else None
        assignments = [(x, functools.partial(self._output, name, x)) for name, x in results.items()]
        emit_graph(self.program, bindings, assignments, hoist=bool(unchanging))
        new = (x for name, x in results.items() if name not in memory and not is_free(x.size))
        self._result_bytes = sum(x.size * x.dtype.itemsize for x in new)
        self._allocate()

    def _input(self, name: str, x: Tensor) -> Strided:
        if name not in self._places:
            array = self._memory[name]
            order = self._orders[name] = self._memory.order(name) or tuple(range(x.ndim))
            place = Strided.dense(Buffer(x.size * x.dtype.itemsize, name), x.shape, x.dtype, order)
            fits = is_free(x.size) or _lies_as(array, place)
            self._places[name] = place if fits else place._replace(strides=_strides(array))
        return self._places[name]

    def _output(self, name: str, x: Tensor, free_order: Shape) -> Strided:
        if name not in self._places:
            settled = self._memory.order_for(name, tuple(map(value_at_hand, x.shape)), x.dtype)
            order = self._orders[name] = settled or free_order
            buffer = Buffer(x.size * x.dtype.itemsize, name)
            self._places[name] = Strided.dense(buffer, x.shape, x.dtype, order)
        return self._places[name]

    def _allocate(self) -> None:
        """Constants and the results of the setup get space of their own. All else goes in the arena."""
        program = self.program
        scratch, share_bytes = arena.scratch_for(program.setup + program.rows)
        lasting, self._spans = arena.sort_out(program.setup, program.rows, scratch)
        self._lasting, self.arena_bytes = arena.pack(lasting)
        reserve(self.arena_bytes + self._result_bytes, "One step of this net")
        self._own = allocate([self.arena_bytes], np.dtype(np.uint8))
        setup_bytes = arena.scratch_for(program.setup)[1] if is_free(share_bytes) else share_bytes
        self.setup = Tape(program.setup, program.target, scratch, setup_bytes)
        self.tape = self._link(program.rows, scratch, share_bytes)
        for buffer, address in arena.fill(self._own, self._lasting).items():
            self._place(buffer, address)
        self._find_room()

    def _link(self, rows: Sequence[Row], scratch: Buffer, share_bytes: int) -> Tape:
        return Tape(rows, self.program.target, scratch, share_bytes)

    def _find_room(self) -> None:
        self._lay_out(*arena.pack(self._spans))

    def _lay_out(self, offsets: Mapping[Buffer, int], nbytes: int) -> None:
        reserve(self._own.nbytes + nbytes + self._result_bytes, "One step of this net")
        self._arena, self._arena_start = self._memory.arena_for(self, nbytes), 0
        self._passing, self.arena_bytes = offsets, self._own.nbytes + nbytes

    @property
    def own_bytes(self) -> int:
        """The space that it shares with no other plan."""
        return self._own.nbytes if self._memory.takes_turns else self.arena_bytes

    def _place(self, buffer: Buffer, address: int) -> None:
        if self._addresses.get(buffer) != address:
            self._addresses[buffer] = address
            self.moves += 1
            self.setup.place(buffer, address)
            self.tape.place(buffer, address)

    def _plain(self, place: Strided) -> Strided:
        """`place` at the present sizes."""
        return place

    def attach(self) -> bool:
        """Point the tapes at the arrays that the memory holds now. False if one is laid out in another way for good."""
        memory, start = self._memory, self._arena.space.ctypes.data
        if start != self._arena_start:
            self._arena_start = start
            for buffer, offset in self._passing.items():
                self._place(buffer, start + offset)
        for name in self._written:
            if not is_free(*self._places[name].shape):
                memory.writable(name, self._places[name].shape, self._places[name].dtype)
        for name, planned in self._places.items():
            if name in self._attached and self._attached[name]() is memory[name]:
                continue
            place = self._plain(planned)
            if place is not planned:
                memory.let_vary(name, self._orders[name])
            elif memory.order(name) is None and not _lies_as(memory[name], place):
                memory.settle(name, place.order)
            if not _lies_as(memory[name], place) or (place is not planned and memory.order(name) != self._orders[name]):
                return False
            assert place.buffer is not None
            self._place(place.buffer, memory[name].ctypes.data)
            self._attached[name] = weakref.ref(memory[name])
            self.needs_setup |= place.buffer in self.program.steady
        return True

    def timed_rows(self, steps: int) -> list[tuple[Row, float]]:
        """Run `steps` steps under a clock. Returns each row, with the seconds that it took in all."""
        failed, totals = self.tape.profile(steps)
        if failed:
            raise self.failure(failed)
        return list(zip(self.tape.rows, totals, strict=True))

    def failure(self, row: Row) -> Exception:
        return self.program.failures[row](self._read)

    def _address(self, buffer: Buffer) -> int:
        return self._addresses[buffer]

    def _read(self, place: Strided) -> np.ndarray:
        assert place.buffer is not None
        itemsize = place.dtype.itemsize
        first = (ctypes.c_char * itemsize).from_address(self._address(place.buffer) + place.offset * itemsize)
        strides = [stride * itemsize for stride in place.strides]
        return np.lib.stride_tricks.as_strided(
            np.frombuffer(memoryview(first), place.dtype), place.shape, strides
        ).copy()
