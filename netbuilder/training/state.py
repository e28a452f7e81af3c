"""The arrays that a net or a trainer owns, and the runners planned against them."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from netbuilder import execution as ex
from netbuilder.compiler import Memory
from netbuilder.errors import ArgumentError, DataError, ShapeError, did_you_mean
from netbuilder.execution.instructions import HIDDEN

# Checkpoints store these names, so they never change.
OWN = "trainer:"
SEED = OWN + "seed"
STEPS = OWN + "steps"
RATE_SCALE = OWN + "rate_scale"
AVERAGE = OWN + "average/"
AVERAGE_MASS = OWN + "average_mass"
SKIPPED = OWN + "skipped"
"""For each parameter, the steps that trained others and left it out. It exists once there has been such a step."""
EPOCH = OWN + "epoch/"
CURSOR = EPOCH + "cursor"
TOTAL = EPOCH + "total/"
WEIGHT = EPOCH + "weight/"
PENDING = OWN + "pending/"
PENDING_STEPS = PENDING + "steps"
PENDING_WEIGHT = PENDING + "weight"
PENDING_GRADIENT = PENDING + "gradient/"
PENDING_INDICES = PENDING + "indices/"

CLOCK = ex.Clock(SEED, STEPS)

_SMALL = 1 << 16


def hidden(purpose: str, name: str = "") -> str:
    """A blob name that no user's can collide with, and that errors show as `name`."""
    return f"{HIDDEN}{purpose}{HIDDEN}{name or purpose}"


class _Closable(Protocol):
    def close(self) -> None: ...


Closable = TypeVar("Closable", bound=_Closable)


class State:
    """`names` lists the net's own blobs: parameters, slots and constants. `memory` also holds the counters above."""

    def __init__(self, values: dict[str, Any], seed: int, threads: int | None) -> None:
        """Takes the arrays out of `values` one by one, so that no two copies of all of them exist."""
        self._runners: dict[Hashable, Any] = {}
        self.store = ex.Store(Memory(takes_turns=True))
        self.memory = self.store.memory
        self.threads = threads
        self.names = dict.fromkeys(values)
        self.lock = threading.RLock()
        self.views: list[SharedState] = []
        _STATES.add(self)
        self.revision = 0
        """Rises with every change, so that what was derived from the arrays knows when it is stale."""
        for name in self.names:
            self.store[name] = values.pop(name)
        self.memory.put(SEED, np.int64(seed))
        self.memory.put(STEPS, np.int64(0))

    def __del__(self) -> None:
        # Runners are cyclic; opened here, their arenas go now and not at some later collection.
        self.forget_runners()

    def forget_runners(self) -> None:
        while self._runners:
            self._runners.popitem()[1].close()

    def runner(self, key: Hashable, make: Callable[[], Closable]) -> Closable:
        """The one runner for `key`. It serves all shapes, and its plans lie in the store's cache."""
        if key not in self._runners:
            self._runners[key] = make()
        return self._runners[key]

    def running(
        self, key: Hashable, make: Callable[[], Sequence[ex.Instruction]], keep: Iterable[str], clock: ex.Clock = CLOCK
    ) -> ex.Runner:
        """The `runner` of some instructions that need no batch from Python."""
        return self.runner(key, lambda: ex.Runner(make(), self.store, keep, threads=self.threads, clock=clock))

    def forget_runner(self, key: Hashable) -> None:
        if key in self._runners:
            self._runners.pop(key).close()

    def touch(self) -> None:
        """Call this, with the lock, before the arrays change. It waits for the threads that are reading them."""
        self.revision += 1
        for view in self.views:
            if view.is_fresh:
                with view.lock:
                    view.is_fresh = False

    def count(self, name: str) -> int:
        return int(self.memory[name]) if name in self.memory else 0

    def copy_of(self, name: str) -> np.ndarray:
        return np.array(self.memory[name], order="C")

    def starting_with(self, prefix: str) -> list[str]:
        return [name for name in self.memory if name.startswith(prefix)]

    def converted(self, values: Mapping[Any, Any], finite: bool) -> dict[str, np.ndarray]:
        """Arrays that can replace those of the same names. All are checked before the caller assigns any."""
        if not isinstance(values, Mapping):
            raise ArgumentError(f"Expected a mapping from names to arrays, but got {type(values).__name__}.")
        return {str(name): self._converted(str(name), value, finite) for name, value in values.items()}

    def _converted(self, name: str, value: Any, finite: bool) -> np.ndarray:
        if name not in self.names or name not in self.memory:
            raise ArgumentError(f"The net holds no array {name!r}.{did_you_mean(name, self.names)}")
        held = self.memory[name]
        try:
            given = np.asarray(value)
        except (TypeError, ValueError) as error:
            raise DataError(f"The value for {name!r} is no array: {error}") from error
        if given.shape != held.shape or given.dtype.kind not in "fiub":
            raise ShapeError(f"{name!r} is {held.dtype} {held.shape}, but was given {given.dtype} {given.shape}.")
        with np.errstate(all="ignore"):
            array = given.astype(held.dtype, copy=False)
        if held.dtype.kind != "f" and not np.array_equal(array, given):
            raise DataError(f"{name!r} holds {held.dtype}, and the given values do not fit in that type.")
        if finite and not is_finite(array):
            raise DataError(f"The value for {name!r} holds NaN, infinity, or a number too large for {held.dtype}.")
        return array

    def assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.touch()
        for name, array in arrays.items():
            self.memory.put(name, array)


class SharedState(State):
    """The arrays of another state where they lie, with plans of its own, so that a second thread can predict."""

    def __init__(self, threads: int | None) -> None:
        super().__init__({}, 0, threads)
        self.is_fresh = False

    def follow(self, state: State) -> None:
        """The caller holds both locks."""
        self.names, self.is_fresh, self.revision = state.names, True, self.revision + 1
        for name in state.names:
            if name not in state.memory:
                self.store[name] = state.store[name]
            elif (order := state.memory.order(name)) is None:
                self.memory.borrow(name, state.memory[name])
            elif self.memory.get(name) is not state.memory[name]:
                self.memory.adopt(name, state.memory[name], order)


_STATES = weakref.WeakSet[State]()


def _free_locks() -> None:
    """A thread that held one does not exist in a forked child."""
    for state in _STATES:
        if state.lock.acquire(blocking=False):
            state.lock.release()
        else:
            state.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_locks)


def is_finite(array: np.ndarray) -> bool:
    if array.size <= _SMALL or array.dtype.kind != "f":
        return array.dtype.kind != "f" or np.count_nonzero(np.isfinite(array)) == array.size
    return bool(-np.inf < array.min() and array.max() < np.inf)  # Allocates nothing; NaN spreads through both.
