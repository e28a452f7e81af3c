"""Operators on arrays of strings, which are bytes objects. They run on the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from netbuilder.errors import ShapeError
from netbuilder.ops.checks import require_at_least, require_rank
from netbuilder.ops.registry import operator


def as_text(element: Any) -> str:
    """An element as Caffe2 prints it."""
    if isinstance(element, bytes):
        return element.decode("utf-8", "surrogateescape")
    return f"{element:g}" if isinstance(element, float | bool) else str(element)


def _map(function: Callable[[bytes], Any], strings: np.ndarray, dtype: type) -> np.ndarray:
    elements = strings.ravel().tolist()
    if strings.dtype.kind not in "OSU" or not all(isinstance(element, bytes | str) for element in elements):
        raise ShapeError(f"The input must hold strings, not {strings.dtype}.")
    results = [function(element.encode() if isinstance(element, str) else element) for element in elements]
    return np.array(results, dtype).reshape(strings.shape)


@operator("StringPrefix", host=True, differentiable=False)
def string_prefix(strings: np.ndarray, *, length: int = 3) -> np.ndarray:
    """The first `length` bytes of each string."""
    require_at_least(0, length=length)
    return _map(lambda string: string[:length], strings, object)


@operator("StringSuffix", host=True, differentiable=False)
def string_suffix(strings: np.ndarray, *, length: int = 3) -> np.ndarray:
    """The last `length` bytes of each string."""
    require_at_least(0, length=length)
    return _map(lambda string: string[max(len(string) - length, 0) :], strings, object)


@operator("StringStartsWith", host=True, differentiable=False)
def string_starts_with(strings: np.ndarray, *, prefix: bytes = b"") -> np.ndarray:
    """Whether each string starts with `prefix`."""
    return _map(lambda string: string.startswith(prefix), strings, bool)


@operator("StringEndsWith", host=True, differentiable=False)
def string_ends_with(strings: np.ndarray, *, suffix: bytes = b"") -> np.ndarray:
    """Whether each string ends with `suffix`."""
    return _map(lambda string: string.endswith(suffix), strings, bool)


@operator("StringEquals", host=True, differentiable=False)
def string_equals(strings: np.ndarray, *, text: bytes = b"") -> np.ndarray:
    """Whether each string is `text`."""
    return _map(lambda string: string == text, strings, bool)


@operator("StringJoin", host=True, differentiable=False)
def string_join(x: np.ndarray, *, delimiter: str = ",", axis: int = 0) -> np.ndarray:
    """One string for each row (axis 0) or column (axis 1), with the delimiter after each element."""
    require_rank(x, "The input", 1, 2)
    if axis not in (0, 1):
        raise ShapeError(f"axis must be 0 or 1, not {axis}.")
    rows = x if x.ndim == 2 else x[:, None]
    lines = ["".join(as_text(element) + delimiter for element in line) for line in (rows.T if axis else rows).tolist()]
    return np.array([line.encode("utf-8", "surrogateescape") for line in lines], object)
