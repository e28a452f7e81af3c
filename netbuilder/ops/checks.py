"""What operators demand of their inputs: shapes and types while planning, labels and indices while running."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, DataError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.graph.measuring import static_numbers
from netbuilder.graph.sizes import whole_sizes
from netbuilder.ops.registry import OpContext

Value = Tensor | np.ndarray
V = TypeVar("V", Tensor, np.ndarray)

# Positions are int32 in kernels, and a shape beyond this is a mistake long before it is a tensor.
LARGEST_SIZE = 2**40


def require_rank(x: Value, what: str, least: int, most: int | None = None) -> None:
    """Demand `least` to `most` dimensions; with no `most`, any number from `least` up."""
    if x.ndim < least or (most is not None and x.ndim > most):
        wanted = f"at least {least}" if most is None else str(least) if least == most else f"{least} to {most}"
        raise ShapeError(f"{what} must have {wanted} dimension(s), not the shape {x.shape}.")


def require_shape(x: Value, what: str, *shapes: Sequence[int]) -> None:
    """Demand one of `shapes`."""
    if not any(len(shape) == x.ndim and tuple(shape) == x.shape for shape in shapes):
        allowed = dict.fromkeys(map(tuple, shapes))
        raise ShapeError(f"{what} must have the shape {' or '.join(map(str, allowed))}, not {x.shape}.")


def require_alike(*xs: Value) -> None:
    """Demand one shape and one element type of all."""
    for x in xs[1:]:
        if (x.shape, x.dtype) != (xs[0].shape, xs[0].dtype):
            raise ShapeError(
                f"The inputs must agree in shape and type, but {xs[0].dtype} {xs[0].shape} meets {x.dtype} {x.shape}."
            )


def require_floats(x: Value, what: str = "The input") -> None:
    if x.dtype.kind != "f":
        raise ShapeError(f"{what} must hold floats, not {x.dtype}. Cast it first.")


def require_numbers(x: Value, what: str) -> None:
    if x.dtype.kind not in "fiu":
        raise ShapeError(f"{what} must hold numbers, not {x.dtype}. Cast it first.")


def require_booleans(x: Value, what: str) -> None:
    if x.dtype.kind != "b":
        raise ShapeError(f"{what} must hold booleans, not {x.dtype}. Cast it first.")


def require_at_least(least: float, **arguments: float) -> None:
    for name, value in arguments.items():
        if not value >= least:
            raise ArgumentError(f"{name} must be {least} or more, not {value}.")


def require_size(shape: Sequence[int]) -> tuple[int, ...]:
    """A shape that came from arguments or data, if a tensor can have it."""
    sizes = whole_sizes(shape)
    if any(size < 0 for size in sizes) or math.prod(filter(None, sizes)) > LARGEST_SIZE:
        raise ShapeError(f"No tensor can have the shape {sizes}.")
    return sizes


def integers(x: V, what: str) -> V:
    """`x` as int32 or int64, if it holds integers. Floats are refused, since 0.9 is no label."""
    if x.dtype.kind not in "iu" and x.size:  # An empty list has no type of its own, and NumPy makes it float.
        raise ShapeError(f"{what} must be integers, not {x.dtype}. Feed them as int32 or int64.")
    return x if x.dtype in (np.int32, np.int64) else x.astype(np.int32 if x.dtype.itemsize < 4 else np.int64)


def sized(x: Tensor, what: str, *shape: int) -> Tensor:
    """`x` in the given shape, whatever shape its elements came in."""
    if x.size != math.prod(shape):
        raise ShapeError(f"{what} must have {math.prod(shape)} element(s), but the shape is {x.shape}.")
    return x.reshape(shape)


def split_axis(x: Tensor, axis: int) -> int:
    """The place before `axis`, counted from the front. It may be after the last axis."""
    return axis if axis == x.ndim else g.normalize_axis(axis, x.ndim)


def as_matrix(x: Tensor, axis: int = 1) -> Tensor:
    """The axes before `axis` merged into rows, and the others into columns."""
    axis = split_axis(x, axis)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """`values` with axes of size 1 appended, so that it broadcasts along the leading axes of `like`."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


def known_numbers(op: OpContext, x: Tensor) -> list[Any]:
    """The elements of an input that decides a shape. Unlike `op.value`, it leaves free sizes free."""
    numbers = static_numbers(x)
    return op.value(x).ravel().tolist() if numbers is None else numbers


def known_integers(op: OpContext, x: Tensor, what: str) -> list[int]:
    """The values of an input that decides a shape."""
    integers(x, what)
    return known_numbers(op, x)


def known_integer(op: OpContext, x: Tensor, what: str) -> int:
    sized(x, what)
    return known_integers(op, x, what)[0]


def range_length(start: Any, stop: Any, step: Any, error: type[Exception]) -> int:
    """How many numbers `numpy.arange` gives."""
    if step != 0 and all(isinstance(x, int) for x in (start, stop, step)):
        return max(-((start - stop) // step), 0)
    if step == 0 or not g.derive(math.isfinite, (stop - start) / step):
        raise error(f"No range goes from {start} to {stop} in steps of {step}.")
    return max(math.ceil((stop - start) / step), 0)


def checked_indices(indices: Tensor, size: int, blob: str, noun: str = "index", among: str = "rows") -> Tensor:
    """`indices`, guarded to lie in [0, size)."""
    indices = integers(indices, f"The values of {blob!r}")
    return g.check(indices, (indices >= 0) & (indices < size), range_message(size, blob, noun, among))


def checked_labels(labels: Tensor, classes: int, blob: str) -> Tensor:
    return checked_indices(labels, classes, blob, "label", "classes").astype(np.int32)


def range_message(size: int, blob: str, noun: str = "index", among: str = "rows") -> str:
    allowed = f", numbered 0 to {size - 1}" if size else ""
    return f"{blob!r} has the {noun} {{value}} at position {{index}}, but there are {size} {among}{allowed}."


def bounded_lengths(lengths: Tensor, longest: int, blob: str, shortest: int = 0) -> Tensor:
    """A vector of lengths, each guarded to lie in [shortest, longest]."""
    lengths = integers(lengths, f"The lengths in {blob!r}")
    require_rank(lengths, f"The lengths in {blob!r}", 1, 1)
    message = f"{blob!r} has the length {{value}} at position {{index}}, outside {shortest} to {longest}."
    return g.check(lengths, (lengths >= shortest) & (lengths <= longest), message)


def checked_lengths(lengths: Tensor, rows: int, blob: str) -> Tensor:
    """A vector of lengths, guarded to add up to `rows`."""
    lengths = bounded_lengths(lengths, rows, blob)
    total = lengths.astype(np.int64).sum()
    message = f"The lengths in {blob!r} add up to {{value}}, not to the {rows} rows that they divide."
    return g.check(lengths, g.equal(total, rows), message, total)


def host_lengths(lengths: np.ndarray, blob: str, rows: int | None = None) -> np.ndarray:
    """On the host: a vector of lengths as int64, none negative, that adds up to `rows` if that is given."""
    lengths = integers(lengths, f"The lengths in {blob!r}").astype(np.int64)
    require_rank(lengths, f"The lengths in {blob!r}", 1, 1)
    host_check((lengths >= 0) & (lengths < 2**31), lengths, f"{blob!r} has the length {{value}} at position {{index}}.")
    if rows is not None and lengths.sum() != rows:
        raise DataError(f"The lengths in {blob!r} add up to {lengths.sum()}, not to the {rows} rows that they divide.")
    return lengths


def host_indices(indices: np.ndarray, size: int, blob: str) -> np.ndarray:
    """On the host: `indices`, if they lie in [0, size)."""
    indices = integers(indices, f"The values of {blob!r}")
    host_check((indices >= 0) & (indices < size), indices, range_message(size, blob))
    return indices


def host_check(ok: np.ndarray, shown: np.ndarray, message: str) -> None:
    """What `g.check` does, for a body that runs on the host."""
    if not np.all(ok):
        first = int(np.argmin(ok))
        raise DataError(message.replace("{value}", str(shown.flat[first])).replace("{index}", str(first)))
