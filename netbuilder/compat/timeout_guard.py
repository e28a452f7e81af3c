"""Ends a process that hangs."""

from __future__ import annotations

import contextlib
import faulthandler
import logging
import os
import signal
import threading
from collections.abc import Iterator

__all__ = ["CompleteInTimeOrDie", "EuthanizeIfNecessary"]

_GRACE_SECONDS = 10.0


def _watch(seconds: float, done: threading.Event) -> None:
    if done.wait(seconds):
        return
    logging.getLogger("timeout_guard").error("Process %d is not done after %g s.", os.getpid(), seconds)
    faulthandler.dump_traceback(2)
    if hasattr(signal, "pthread_kill"):  # Only a signal to the main thread itself ends a wait of that thread.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    else:
        signal.raise_signal(signal.SIGINT)
    threading.Event().wait(_GRACE_SECONDS)
    os.abort()


def _start_watching(seconds: float) -> threading.Event:
    done = threading.Event()
    threading.Thread(target=_watch, args=(seconds, done), name="timeout_guard", daemon=True).start()
    return done


@contextlib.contextmanager
def CompleteInTimeOrDie(timeout_secs: float) -> Iterator[None]:
    """If the block takes longer, print all threads' stacks and interrupt the process as Ctrl-C does.

    A process that is still there ten seconds later is aborted. A net's first run includes its compilation.
    """
    done = _start_watching(timeout_secs)
    try:
        yield
    finally:
        done.set()


def EuthanizeIfNecessary(timeout_secs: float = 120) -> None:
    """Do the same if the process has not ended by itself within `timeout_secs`."""
    _start_watching(timeout_secs)
