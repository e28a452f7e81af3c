"""Named arrays that plans read and write."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from netbuilder.graph.views import inverse
from netbuilder.limits import reserve

ALIGNMENT = 64
_HEADROOM, _MOST_VIEWS = 1.25, 256
_SMALL_ROOM, _MOST_SLACK = 1 << 22, 64  # A large room is given up for an array that fills less than this part of it.


def allocate(shape: Sequence[int], dtype: np.dtype, order: Sequence[int] | None = None) -> np.ndarray:
    """Zeros that start on a cache line, with the axes laid out in `order`, outermost first."""
    nbytes = math.prod(shape) * dtype.itemsize
    reserve(nbytes, f"An array of the shape {tuple(shape)}")
    raw = np.zeros(nbytes + ALIGNMENT, np.uint8)
    return _view(raw, shape, dtype, order, -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % ALIGNMENT)


def _view(
    room: np.ndarray, shape: Sequence[int], dtype: np.dtype, order: Sequence[int] | None, start: int = 0
) -> np.ndarray:
    if order is None or order == tuple(range(len(shape))):
        return np.ndarray(shape, dtype, room, start)
    return np.ndarray([shape[axis] for axis in order], dtype, room, start).transpose(inverse(order))


class Arena:
    """Space for the temporaries of plans that never run at the same time. It is as large as the largest needs."""

    def __init__(self) -> None:
        self.space = np.empty(0, np.uint8)
        self._needs = weakref.WeakKeyDictionary[object, int]()

    def fit(self, user: object, nbytes: int) -> bool:
        """Provide `nbytes` for as long as `user` lives. True if the space has moved."""
        needed = max([nbytes, *self._needs.values()])
        moves = not needed <= self.space.nbytes <= 2 * needed
        if moves:
            self.space = allocate([needed], self.space.dtype)  # Its pages are not touched before the old ones go.
        self._needs[user] = nbytes
        return moves


class Memory(Mapping[str, np.ndarray]):
    """The state of a workspace or a trainer. `memory[name]` is the live array, in whatever layout suits the kernels.

    Compiling a plan may move an array, so look it up again after `version` has changed.
    With `takes_turns`, the owner sees to it that one plan runs at a time, and all of them share one arena.
    """

    def __init__(self, takes_turns: bool = False) -> None:
        self.takes_turns = takes_turns
        self._arena = Arena() if takes_turns else None
        self._arrays: dict[str, np.ndarray] = {}
        self._borrowed: set[str] = set()
        self._orders: dict[str, tuple[int, ...]] = {}
        self._rooms: dict[str, np.ndarray] = {}
        self._views: dict[str, dict[tuple[int, ...], np.ndarray]] = {}  # Of each room, by their shapes.
        self.version = 0
        self.moves = 0
        """Like `version`, but it stays while arrays only change their shapes where they lie: see `let_vary`."""

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def __contains__(self, name: object) -> bool:
        return name in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __delitem__(self, name: str) -> None:
        self._replace(name, self._arrays[name])
        del self._arrays[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.takes_turns,), dict(self._arrays)

    def __setstate__(self, arrays: dict[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            self.put(name, array)

    def put(self, name: str, value: Any) -> None:
        """Store a copy of `value`; in place if its shape and type are those of the array already there."""
        array = np.asarray(value)
        held = self._arrays.get(name)
        if held is None or held.shape != array.shape or held.dtype != array.dtype or name in self._borrowed:
            if array.dtype.kind not in "fiub":
                self._replace(name, array.copy())
                return
            held = self._renew(name, array.shape, array.dtype if array.dtype.isnative else array.dtype.newbyteorder())
        held[...] = array

    def borrow(self, name: str, array: np.ndarray) -> None:
        """Let plans read `array` where it lies. They never write to it."""
        if not (array.dtype.isnative and array.flags.aligned) or any(s % array.itemsize for s in array.strides):
            self.put(name, array)
        elif self._arrays.get(name) is not array:
            self._replace(name, array)
            self._borrowed.add(name)

    def adopt(self, name: str, array: np.ndarray, order: tuple[int, ...]) -> None:
        """Let plans read and write `array` where it lies: dense, on a cache line, and with its axes in `order`."""
        self._replace(name, array)
        self._orders[name] = order

    def order(self, name: str) -> tuple[int, ...] | None:
        """The order of the axes in memory, once that is settled."""
        return tuple(range(self[name].ndim)) if name in self._borrowed else self._orders.get(name)

    def order_for(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...] | None:
        """The order that an array of this shape would have under `name`, if that is settled."""
        held = self._arrays.get(name)
        return (
            self.order(name) if held is not None and (held.shape == shape or self._stays(name, shape, dtype)) else None
        )

    def let_vary(self, name: str, order: tuple[int, ...]) -> None:
        """From now on the array keeps its order when its shape changes, and while there is room its address too.

        `order` counts only if none is settled. A borrowed array stays where it is, if that is dense.
        """
        held = self._arrays[name]
        if name not in self._rooms and not (name in self._borrowed and held.flags.c_contiguous):
            order = self.order(name) or order
            self._in_new_room(name, held.shape, held.dtype, order, 1)[...] = held

    def strided(self, names: Collection[str]) -> list[str]:
        """Those of the arrays that are borrowed and not dense. Only a plan of fixed sizes reads them where they lie."""
        return [name for name in self._borrowed if name in names and not self._arrays[name].flags.c_contiguous]

    def varies(self, name: str) -> bool:
        return name in self._rooms

    def _stays(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> bool:
        return name in self._rooms and len(shape) == self._arrays[name].ndim and dtype == self._arrays[name].dtype

    def _renew(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """An array of another shape or type, with any contents."""
        views = self._views.get(name)
        if views and (array := views.get(shape)) is not None and array.dtype == dtype:
            self._arrays[name] = array
            self.version += 1
            return array
        if not self._stays(name, shape, dtype):
            return self._replace(name, allocate(shape, dtype))
        room, nbytes, order = self._rooms[name], math.prod(shape) * dtype.itemsize, self._orders[name]
        if not nbytes <= room.nbytes <= max(_SMALL_ROOM, _MOST_SLACK * nbytes):
            return self._in_new_room(name, shape, dtype, order, _HEADROOM)
        if views is None or len(views) >= _MOST_VIEWS:
            views = self._views[name] = {}
        array = self._arrays[name] = views[shape] = _view(room, shape, dtype, order)
        self.version += 1
        return array

    def _in_new_room(
        self, name: str, shape: tuple[int, ...], dtype: np.dtype, order: tuple[int, ...], headroom: float
    ) -> np.ndarray:
        reserve(nbytes := math.prod(shape) * dtype.itemsize, f"An array of the shape {shape}")
        room = allocate([int(nbytes * headroom)], np.dtype(np.uint8))
        array = self._replace(name, _view(room, shape, dtype, order))
        self._rooms[name], self._orders[name] = room, order
        return array

    def settle(self, name: str, order: tuple[int, ...]) -> None:
        """Lay an array out with its axes in `order`, for good: plans that disagreed would move it back and forth."""
        held = self._arrays[name]
        if not held.transpose(order).flags.c_contiguous:
            self._replace(name, allocate(held.shape, held.dtype, order))[...] = held
        self._orders[name] = order
        self._views.pop(name, None)

    def writable(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """The array in which a plan puts its result `name`; it keeps the contents if they fit."""
        held = self._arrays.get(name)
        if held is None or held.shape != shape or held.dtype != dtype:
            return self._renew(name, shape, dtype)
        if name in self._borrowed:
            self.put(name, held)
        return self._arrays[name]

    def arena_for(self, user: object, nbytes: int) -> Arena:
        """Space that keeps nothing from one run of `user` to the next."""
        arena = self._arena or Arena()
        if arena.fit(user, nbytes) and arena is self._arena:
            self.version += 1
            self.moves += 1
        return arena

    def _replace(self, name: str, array: np.ndarray) -> np.ndarray:
        self._arrays[name] = array
        self._borrowed.discard(name)
        self._orders.pop(name, None)
        self._rooms.pop(name, None)
        self._views.pop(name, None)
        self.version += 1
        self.moves += 1
        return array
