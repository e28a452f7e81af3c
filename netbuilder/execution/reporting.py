"""Adds the operator, its blobs and the user's line to errors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

from netbuilder import graph as g
from netbuilder.errors import MissingBlobError, NetBuilderError, ShapeError, did_you_mean
from netbuilder.execution.instructions import Instruction, is_hidden, visible

BODY_FAULTS = (NetBuilderError, ArithmeticError, LookupError, TypeError, ValueError)
"""What a body raises when its inputs or arguments do not fit it."""


def blame(error: Exception, culprit: object, inputs: str = "") -> Exception:
    """An error of the same kind as ours that names the culprit. Other kinds become a `ShapeError`."""
    message = f"{culprit}: {str(error).rstrip('.')}.{inputs}"
    blamed = type(error).__new__(type(error)) if isinstance(error, NetBuilderError) else ShapeError()
    vars(blamed).update(vars(error), is_explained=True)
    blamed.args = (message,)
    return blamed


def raise_for_body(error: Exception, instruction: Instruction, inputs: Sequence[Any]) -> NoReturn:
    """For one of the `BODY_FAULTS`. Only the innermost operator lists its inputs."""
    shown = [
        f"{visible(name)!r} is {value.dtype} {tuple(value.shape)}"
        for name, value in list(zip(instruction.inputs, inputs, strict=True))[:8]
        if hasattr(value, "dtype") and not hasattr(error, "is_explained")
    ]
    cause = error.__cause__ if isinstance(error, NetBuilderError) else error
    raise blame(error, instruction, f" Its inputs: {', '.join(shown)}." if shown else "") from cause


def missing_input(instruction: Instruction, name: str, known: Iterable[str]) -> MissingBlobError:
    hint = did_you_mean(visible(name), [each for each in known if not is_hidden(each) and each != name])
    return MissingBlobError(
        f"{instruction}: the blob {visible(name)!r} has no value. Feed it, or first run the net that writes it.{hint}"
    )


def explain(error: g.CheckError) -> Exception:
    """A failed check, with the operator that made it."""
    return error if error.origin is None or hasattr(error, "is_explained") else blame(error, error.origin)


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Let a check that fails inside name its operator, blobs and line."""
    try:
        yield
    except g.CheckError as error:
        raise explain(error) from None
