"""What every command prints and how it ends: results on stdout, all else on stderr, and no traceback."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import click

from netbuilder.errors import ArgumentError, NetBuilderError, NetBuilderWarning

FAILED, MISUSED, FAULT, INTERRUPTED, PIPE_CLOSED = 1, 2, 70, 130, 141


def note(message: str) -> None:
    """Tell the user something. A closed stderr is no reason to stop."""
    with contextlib.suppress(OSError):
        click.echo(message, err=True)


def report(result: Mapping[str, Any], text: str, as_json: bool) -> None:
    """Print a command's result in the form that was asked for."""
    click.echo(json.dumps(_finite(result), allow_nan=False, default=str) if as_json else text)


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, Mapping):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def format_scores(scores: Mapping[str, float]) -> str:
    return "  ".join(
        f"{name} {value:,}" if isinstance(value, int) else f"{name} {value:.4g}" for name, value in scores.items()
    )


def format_columns(described: Mapping[str, str]) -> str:
    """What each column of a table became. Neighbours that became the same share a line."""
    lines = []
    for what, group in itertools.groupby(described, described.__getitem__):
        names = [name if name.isprintable() else repr(name) for name in group]
        shown = names if len(names) <= 100 else [*names[:3], f"and {len(names) - 3:,} more"]
        lines.append(f"  {', '.join(shown)}: {what}")
    return "\n".join(lines)


def guarded(run: Callable[[], None], as_json: bool) -> int:
    """Call `run`, and turn however it ends into a message and an exit code."""
    try:
        try:
            with _plain_warnings(), _termination_as_interrupt():
                run()
        except click.exceptions.Exit as done:
            return done.exit_code
        finally:
            sys.stdout.flush()
        return 0
    except BrokenPipeError:
        _discard_stdout()
        return PIPE_CLOSED
    except KeyboardInterrupt as error:
        code, message = INTERRUPTED, str(error) or "Interrupted."
    except click.UsageError as error:
        code, message = (
            MISUSED,
            error.format_message() + (f" See '{error.ctx.command_path} --help'." if error.ctx else ""),
        )
    except Exception as error:
        if os.environ.get("NETBUILDER_TRACEBACK"):
            raise
        code, message = _explained(error)
    note(message if code == INTERRUPTED else f"error: {message}")
    try:
        if as_json:
            report({"error": message, "exit_code": code}, "", as_json)
        sys.stdout.flush()
    except OSError:
        _discard_stdout()
    return code


def _explained(error: Exception) -> tuple[int, str]:
    if isinstance(error, NetBuilderError):
        return MISUSED if isinstance(error, ArgumentError) else FAILED, str(error)
    if isinstance(error, OSError):
        return FAILED, f"{error.filename or 'The output'}: {error.strerror or error}."
    if isinstance(error, MemoryError):
        return FAILED, "There is not enough memory."
    return (
        FAULT,
        f"{type(error).__name__}: {error}. This was not foreseen; NETBUILDER_TRACEBACK=1 shows where it arose.",
    )


def _discard_stdout() -> None:
    """Python flushes stdout once more at exit, and would complain."""
    with contextlib.suppress(OSError, ValueError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    shown: set[str] = set()

    def show(message: Warning | str, *details: Any, **more: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            note(f"warning: {message}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", NetBuilderWarning)
        warnings.showwarning = show
        yield


@contextlib.contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """A scheduler's SIGTERM takes the way of Ctrl-C, which waits for the end of a step and saves the run."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(number: int, frame: Any) -> None:
        handler = signal.getsignal(signal.SIGINT)
        (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, frame)

    earlier = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier or signal.SIG_DFL)
