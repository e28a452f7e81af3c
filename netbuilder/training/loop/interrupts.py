"""Letting Ctrl-C land between steps, and never inside the bookkeeping."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def uninterrupted(patience: float = 1) -> Iterator[list[int]]:
    """Hold Ctrl-C back until the block ends, unless it comes more than `patience` times.

    Gives the list of those that are held. To empty it is to take them over.
    """
    handler, held = signal.getsignal(signal.SIGINT), list[int]()
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield held
        return

    def hold(number: int, frame: FrameType | None) -> None:
        held.append(number)
        if len(held) > patience:
            held.clear()
            handler(number, frame)

    try:
        signal.signal(signal.SIGINT, hold)
        yield held
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(signal.SIGINT, None)
