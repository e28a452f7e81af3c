"""The leaves of a graph: placeholders, constants and counters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

import netbuilder.graph as g
from netbuilder.errors import ShapeError
from netbuilder.graph.sizes import Size, is_free, value_at_hand, whole_sizes
from netbuilder.graph.tensor import Primitive, Shape, Tensor

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike


@dataclass(frozen=True)
class Placeholder(Primitive):
    """A value that is supplied by name when the graph runs."""

    name: str
    is_variable = True


@dataclass(frozen=True)
class Constant(Primitive):
    """A known array, held as bytes so that equal constants compare equal (NaN too, and -0.0 not to 0.0)."""

    data: bytes = field(repr=False)

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        return np.frombuffer(self.data, node.dtype).reshape(node.shape)


@dataclass(frozen=True)
class Measure(Primitive):
    """An array of numbers, some of which come of free sizes."""

    numbers: tuple[Any, ...]

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        return np.array([x.pinned() if type(x) is Size else x for x in self.numbers], node.dtype).reshape(node.shape)


@dataclass(frozen=True)
class Tabulated(Primitive):
    """An array that NumPy works out for each set of free sizes. Its one input only makes it no leaf."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        plain = [x.pinned() if type(x) is Size else x for x in self.arguments]
        return np.asarray(self.function(*plain), node.dtype).reshape(node.shape)


@dataclass(frozen=True)
class Iota(Primitive):
    """0, 1, 2, ...; kernels compute it from their position, so it takes no memory."""

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        return np.arange(node.size, dtype=node.dtype)


def element_type(dtype: DTypeLike) -> np.dtype:
    """`dtype` in native byte order, if tensors can have it."""
    result = np.dtype(dtype)
    if result.kind not in "fiub" or result.itemsize > 8:
        raise ShapeError(f"a tensor holds booleans, integers or floats of up to 64 bits, not {result}")
    return result if result.isnative else result.newbyteorder("=")


def valid_shape(shape: Sequence[int]) -> Shape:
    sizes = whole_sizes(shape)
    if any(size < 0 for size in sizes):
        raise ShapeError(f"the shape {sizes} has a negative size")
    return sizes


def placeholder(name: str, shape: Sequence[int], dtype: DTypeLike = np.float32) -> Tensor:
    """An input of the graph."""
    return Tensor(Placeholder(name), (), valid_shape(shape), element_type(dtype))


def constant(value: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
    """A copy of `value`. A Python float becomes float32 unless `dtype` says otherwise."""
    if type(value) is Size:
        return Tensor(Measure((value,)), (), (), constant(value_at_hand(value), dtype).dtype)
    if isinstance(value, tuple | list) and is_free(*value) and all(isinstance(x, Real) for x in value):
        like = constant([value_at_hand(x) for x in value], dtype)
        return Tensor(Measure(tuple(value)), (), like.shape, like.dtype)
    if dtype is None:
        dtype = np.float32 if type(value) is float else np.asarray(value).dtype
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(value, element_type(dtype))
    except OverflowError as error:
        raise ShapeError(f"{value!r} does not fit in {np.dtype(dtype)}") from error
    return Tensor(Constant(array.tobytes()), (), array.shape, array.dtype)


def tabulate(function: Callable[..., Any], arguments: Sequence[Any], shape: Shape, dtype: DTypeLike) -> Tensor:
    """The constant `function(*arguments)` in `shape`. Free sizes among the hashable arguments stay free."""
    if not is_free(*arguments):
        return constant(np.reshape(function(*arguments), shape), dtype)
    return Tensor(Tabulated(function, tuple(arguments)), [constant(False)], valid_shape(shape), element_type(dtype))


def full(shape: Sequence[int], value: float | Tensor, dtype: DTypeLike = np.float32) -> Tensor:
    """`value` everywhere; it takes no memory."""
    return g.broadcast_to(value.astype(dtype) if isinstance(value, Tensor) else constant(value, dtype), shape)


def zeros_like(x: Tensor) -> Tensor:
    """Zeros of the shape and type of `x`."""
    return full(x.shape, 0, x.dtype)


def ones_like(x: Tensor) -> Tensor:
    """Ones of the shape and type of `x`."""
    return full(x.shape, 1, x.dtype)


def arange(count: int, dtype: DTypeLike = np.int32) -> Tensor:
    """0, 1, ..., count - 1."""
    counter = np.dtype(np.int64 if count >= 2**31 or np.dtype(dtype) == np.int64 else np.int32)
    return Tensor(Iota(), (), valid_shape([count]), counter).astype(dtype)
