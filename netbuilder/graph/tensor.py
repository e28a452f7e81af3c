"""Symbolic values, and the base of the primitives that make them."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

import netbuilder.graph as g
from netbuilder.errors import NetBuilderError, ShapeError
from netbuilder.graph.sizes import current_origin

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Shape = tuple[int, ...]
"""Any of them may be a free `Size`, which acts as an int."""
Axes = int | Sequence[int] | None

_serials = itertools.count()
by_age = operator.attrgetter("serial")
"""As a key, it sorts tensors into an order in which they can be computed."""


@contextlib.contextmanager
def origin(source: Any) -> Iterator[None]:
    """Stamp the tensors made inside with `source`; errors and the profiler report it."""
    token = current_origin.set(source)
    try:
        yield
    finally:
        current_origin.reset(token)


def next_serial() -> int:
    """All tensors that are made from now on have greater serials, and all older ones smaller."""
    return next(_serials)


class NoGradientError(NetBuilderError, RuntimeError):
    """A gradient was asked for through something that has none."""


@dataclass(frozen=True)
class Primitive:
    """A pure function of tensors. Its fields are its attributes, so equal primitives of equal inputs are equal."""

    is_variable: ClassVar[bool] = False
    is_view: ClassVar[bool] = False

    def evaluate(self, node: Tensor, /, *arrays: Any) -> Any:
        """The value in NumPy: the definition that every kernel is tested against."""
        raise NotImplementedError

    def gradient(self, node: Tensor, dy: Any, /) -> Sequence[Tensor | g.Rows | None]:
        """One gradient for each of `node.inputs`, given that of `node`."""
        raise NoGradientError(f"{type(self).__name__} has no gradient. Stop the gradient in front of it.")


class Tensor:
    """An immutable value of known shape and type: one node of the primitive graph."""

    __slots__ = ("base", "dtype", "inputs", "is_static", "ndim", "origin", "primitive", "serial", "shape", "size")
    __array_ufunc__ = None  # Makes `array * tensor` call our reflected operator.

    def __init__(self, primitive: Primitive, inputs: Iterable[Tensor], shape: Shape, dtype: np.dtype) -> None:
        self.primitive = primitive
        self.inputs = sources = tuple(inputs)
        self.shape = shape
        self.ndim = len(shape)
        self.size: int = math.prod(shape)
        self.dtype = dtype
        self.origin: Any = current_origin.get()
        self.serial = next(_serials)
        is_static = not primitive.is_variable
        for x in sources:  # Quicker than all(), and a deep net makes millions.
            if not x.is_static:
                is_static = False
                break
        self.is_static: bool = is_static
        self.base: Tensor | None = None
        """For a view, the leaf or computed node whose elements it shows."""
        if primitive.is_view:
            self.base = sources[0] if sources[0].base is None else sources[0].base

    def with_inputs(self, inputs: Iterable[Tensor]) -> Tensor:
        """The same computation on other inputs of the same shapes."""
        twin = Tensor(self.primitive, inputs, self.shape, self.dtype)
        twin.origin = self.origin
        return twin

    @property
    def T(self) -> Tensor:
        """The last two axes swapped."""
        return g.moveaxis(self, -1, -2)

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        return g.reshape(self, _unpack(shape))

    def transpose(self, *axes: int | Sequence[int]) -> Tensor:
        return g.transpose(self, _unpack(axes) if axes else None)

    def astype(self, dtype: DTypeLike) -> Tensor:
        return g.cast(self, dtype)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return g.reduce("sum", self, axis, keepdims)

    def prod(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return g.reduce("prod", self, axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return g.reduce("max", self, axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return g.reduce("min", self, axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return g.mean(self, axis, keepdims)

    def __repr__(self) -> str:
        return f"<{self.primitive} {self.dtype}{list(self.shape)}>"

    def __bool__(self) -> bool:
        raise ShapeError("A tensor has no value while the graph is built, so `if` cannot test it. Use where().")

    def __getitem__(self, key: Any) -> Tensor:
        return g.index(self, key)

    def __neg__(self) -> Tensor:
        return g.negative(self)

    def __abs__(self) -> Tensor:
        return g.absolute(self)

    def __invert__(self) -> Tensor:
        return g.bitwise_not(self)

    def __add__(self, other: g.Operand) -> Tensor:
        return g.add(self, other)

    def __radd__(self, other: g.Operand) -> Tensor:
        return g.add(other, self)

    def __sub__(self, other: g.Operand) -> Tensor:
        return g.subtract(self, other)

    def __rsub__(self, other: g.Operand) -> Tensor:
        return g.subtract(other, self)

    def __mul__(self, other: g.Operand) -> Tensor:
        return g.multiply(self, other)

    def __rmul__(self, other: g.Operand) -> Tensor:
        return g.multiply(other, self)

    def __truediv__(self, other: g.Operand) -> Tensor:
        return g.divide(self, other)

    def __rtruediv__(self, other: g.Operand) -> Tensor:
        return g.divide(other, self)

    def __floordiv__(self, other: g.Operand) -> Tensor:
        return g.floor_divide(self, other)

    def __mod__(self, other: g.Operand) -> Tensor:
        return g.mod(self, other)

    def __pow__(self, other: g.Operand) -> Tensor:
        return g.power(self, other)

    def __rpow__(self, other: g.Operand) -> Tensor:
        return g.power(other, self)

    def __matmul__(self, other: Tensor) -> Tensor:
        return g.matmul(self, other)

    def __and__(self, other: g.Operand) -> Tensor:
        return g.bitwise_and(self, other)

    def __or__(self, other: g.Operand) -> Tensor:
        return g.bitwise_or(self, other)

    def __xor__(self, other: g.Operand) -> Tensor:
        return g.bitwise_xor(self, other)

    def __lt__(self, other: g.Operand) -> Tensor:
        return g.less(self, other)

    def __le__(self, other: g.Operand) -> Tensor:
        return g.less_equal(self, other)

    def __gt__(self, other: g.Operand) -> Tensor:
        return g.less(other, self)

    def __ge__(self, other: g.Operand) -> Tensor:
        return g.less_equal(other, self)


def _unpack(values: Sequence[Any]) -> tuple[int, ...]:
    return tuple(values[0]) if len(values) == 1 and isinstance(values[0], Iterable) else tuple(values)


def normalize_axis(axis: int, ndim: int) -> int:
    """`axis` counted from the front."""
    if not -ndim <= axis < ndim:
        raise ShapeError(f"axis {axis} does not exist in a tensor of {ndim} dimensions")
    return int(axis) % ndim


def toposort(outputs: Iterable[Tensor], since: int = 0) -> list[Tensor]:
    """All that `outputs` depend on, in the order of creation, leaving out what is older than serial `since`."""
    found = list({node: None for node in outputs if node.serial >= since})
    seen = set(found)
    for node in found:
        for source in node.inputs:
            if source not in seen and source.serial >= since:
                seen.add(source)
                found.append(source)
    return sorted(found, key=by_age)
