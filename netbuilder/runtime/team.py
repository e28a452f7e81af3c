"""The worker threads of this process. They spin in the executor while there is work, and else sleep on a lock."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable

import numpy as np

from netbuilder.kernels.jitted import Jitted
from netbuilder.limits import most_threads
from netbuilder.runtime import layout
from netbuilder.runtime.native import load

_FOLLOW = Jitted("netbuilder.runtime.executor", "follow")


def _system_calls() -> list[int]:
    if sys.platform == "win32":  # Sleep() counts milliseconds, so a waiting thread only ever yields there.
        kernel = ctypes.windll.kernel32
        functions = [kernel.SwitchToThread, kernel.SwitchToThread, kernel.QueryPerformanceCounter]
    else:
        libc = ctypes.CDLL(None)
        functions = [libc.sched_yield, libc.usleep, libc.clock_gettime]
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]


def new_clock() -> ctypes.Array[ctypes.c_int64]:
    """What the executor needs to read the time: two words for a timespec, and the clock function's first argument."""
    clock = (ctypes.c_int64 * 3)()
    if sys.platform == "win32":
        clock[2] = ctypes.addressof(clock) + 8  # Its ticks go where the nanoseconds would.
    else:
        clock[2] = time.CLOCK_MONOTONIC_RAW if sys.platform == "darwin" else time.CLOCK_MONOTONIC  # The finer one.
    return clock


def seconds_per_tick() -> float:
    frequency = ctypes.c_int64(10**9)
    if sys.platform == "win32":
        ctypes.windll.kernel32.QueryPerformanceFrequency(ctypes.byref(frequency))
    return 1 / frequency.value


class Team:
    """One team serves every plan. A plan that finds it busy does all its shares itself, so cores are not overbooked."""

    def __init__(self) -> None:
        self._state = np.zeros(layout.MAILBOXES + layout.SPACING * (os.cpu_count() or 1), np.int64)
        self._state[[layout.YIELD, layout.SLEEP, layout.CLOCK]] = _system_calls()
        self.address: int = self._state.ctypes.data
        self._hiring = threading.Lock()
        self._asked = 1
        self._threads: list[threading.Thread] = []
        self._alarms: list[threading.Lock] = []

    def wake(self, threads: int) -> None:
        """Have workers ready for a call that splits rows into up to `threads` shares."""
        if threads > self._asked:
            self._hire(threads)
        for alarm in self._alarms[: threads - 1]:
            if alarm.locked():
                try:
                    alarm.release()
                except RuntimeError:  # Another caller has just woken this worker.
                    continue

    def _hire(self, threads: int) -> None:
        serve = load(_FOLLOW).function
        with self._hiring, contextlib.suppress(RuntimeError):  # Without more threads the leader does their shares.
            self._asked = threads
            while len(self._threads) < min(threads, most_threads()) - 1:
                alarm, share = threading.Lock(), len(self._threads) + 1
                thread = threading.Thread(target=self._work, args=(serve, alarm, share), daemon=True)
                thread.name = f"netbuilder-{share}"
                thread.start()
                self._threads.append(thread)
                self._alarms.append(alarm)
                self._state[layout.WORKERS] = share

    def _work(self, serve: Callable[..., int], alarm: threading.Lock, share: int) -> None:
        while alarm.acquire() and not self._state[layout.LEAVE]:
            serve(self.address, share, 0, 0)

    def dismiss(self) -> None:
        """End the workers: they must not be in machine code when the interpreter frees it."""
        self._state[layout.LEAVE] = 1
        self.wake(len(self._threads) + 1)
        for thread in self._threads:
            thread.join(1)


current = Team()


def _start_afresh() -> None:
    global current
    current = Team()


atexit.register(lambda: current.dismiss())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
