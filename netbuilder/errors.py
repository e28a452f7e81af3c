"""Errors and warnings. Each error is also the built-in type that Caffe2 raises in its place."""

from __future__ import annotations

import difflib
import importlib
import math
import numbers
from collections.abc import Iterable
from types import ModuleType


class NetBuilderError(Exception):
    """The base of every error that netbuilder raises on purpose."""


class NetBuilderWarning(UserWarning):
    """The category of every warning that netbuilder gives."""


class ShapeError(NetBuilderError, RuntimeError, ValueError):
    """Shapes or element types do not fit together."""


class DataError(NetBuilderError, RuntimeError, ValueError):
    """A value in the data is not allowed, such as a label or an index out of range."""


class SizeError(ShapeError, DataError):
    """An input is longer or shorter than the net can take."""


class ArgumentError(NetBuilderError, RuntimeError, ValueError):
    """An argument or a setting has a value that cannot be honoured."""


class ModelError(NetBuilderError, AssertionError, RuntimeError, ValueError):
    """A model, one of its parameters or one of its optimizers is set up in a way that cannot work."""


class MissingOptimizerError(ModelError):
    """A parameter has a gradient, but neither a context nor a fallback gave it an optimizer."""


class UsageError(NetBuilderError, AssertionError, TypeError, ValueError):
    """A call breaks a rule of the API. Caffe2 asserts in most of these places."""


class MissingBlobError(NetBuilderError, RuntimeError, KeyError, ValueError):
    """A blob or a net of this name does not exist, or holds no value yet."""

    __str__ = RuntimeError.__str__  # KeyError would put the message in quotes.


class NotOfferedError(NetBuilderError, NotImplementedError):
    """A part of Caffe2 is left out. The message names the way to do it here."""


class CompileError(NetBuilderError, RuntimeError):
    """A kernel cannot be built for this machine."""


class MemoryLimitError(NetBuilderError, MemoryError, RuntimeError):
    """A net or a file needs more memory than this process may have."""


class CheckpointError(NetBuilderError, OSError, RuntimeError, ValueError):
    """A checkpoint cannot be written, or is damaged, foreign or made for another net."""


class MissingFileError(CheckpointError, DataError, FileNotFoundError):
    """There is no file at the path, be it a checkpoint, a net, a config or data."""


class DivergenceError(NetBuilderError, FloatingPointError, RuntimeError):
    """Training produced NaN or infinity. The trainer keeps the last finite parameters."""


class DistributedError(NetBuilderError, RuntimeError, ValueError):
    """The processes of a job built different models, were given different data, or made different calls."""


class MissingExtraError(NetBuilderError, ImportError):
    """A feature needs a package from one of the optional extras."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known name, with a leading space; empty if none is near."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This feature needs {module}. In netbuilder's checkout, run: pip install '.[{extra}]'"
        ) from error


def whole_number(name: str, value: object, least: int = 1) -> int:
    """`value` as an int, if it is a whole number from `least` that fits in 63 bits."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) < 2**63:
        raise ArgumentError(f"{name} must be a whole number of at least {least} (and below 2**63), not {value!r}.")
    return int(value)


def real_number(
    name: str,
    value: object,
    *,
    zero: bool = False,
    below: float = math.inf,
    closed: bool = False,
    error: type[NetBuilderError] = ArgumentError,
) -> float:
    """`value` as a float, if it is positive (or 0, with `zero`) and under `below` (or equal, with `closed`)."""
    number = float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    if not (0 < number < below or (zero and number == 0) or (closed and number == below)):
        upper = "" if below == math.inf else f" and {'at most' if closed else 'below'} {below:g}"
        raise error(f"{name} must be a finite number {'from' if zero else 'above'} 0{upper}, not {value!r}.")
    return number
