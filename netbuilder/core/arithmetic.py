"""The side of a blob that is an array: its shape, and the operators and methods that record in its net."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from netbuilder.core.sizes import FreeSize
from netbuilder.errors import ModelError, UsageError
from netbuilder.graph import Tensor
from netbuilder.graph.sizes import is_free
from netbuilder.graph.symbols import Symbol
from netbuilder.graph.tensor import Axes

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from netbuilder.core.blob import BlobReference
    from netbuilder.core.net import Net

EQUALITY_HINT = "`==` and `!=` compare the names of blobs. For their values, use graph.equal or graph.not_equal."


class UnknownShapeError(ModelError, AttributeError):
    """The shape of a blob does not follow from declared inputs."""


def _binary(function: str, is_reflected: bool = False) -> Callable[[Any, Any], BlobReference]:
    def method(self: Arithmetic, other: Any) -> BlobReference:
        operands = self, _operand(other)
        return _syntax(function, *(operands[::-1] if is_reflected else operands))

    return method


def _operand(value: Any) -> Any:
    if isinstance(value, bool):
        raise UsageError(f"A blob cannot be combined with {value}. {EQUALITY_HINT}")
    if isinstance(value, str | bytes | None) and not isinstance(value, FreeSize):
        raise UsageError(f"Arithmetic takes blobs, numbers and arrays, not {value!r}. Use net.GetBlobRef for a name.")
    return np.asarray(value) if isinstance(value, list | tuple) else value


def _syntax(function: str, *args: Any) -> BlobReference:
    from netbuilder.core.expressions import record_call

    return record_call(function, args, {}, syntax=True)


def _unpacked(values: Sequence[Any]) -> Sequence[Any]:
    return values[0] if len(values) == 1 and isinstance(values[0], list | tuple) else values


class Arithmetic(Symbol):
    """Each of these has NumPy's meaning, and gives a new blob."""

    __array_ufunc__ = None  # Makes `array * blob` call our reflected operator.
    __iter__ = None  # Else Python would iterate by indexing, which never ends.

    _from_net: Net | None

    def _record_call(self, function: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        from netbuilder.core.expressions import record_call

        return record_call(function, args, kwargs)

    def _tensor(self) -> Tensor | None:
        return None if self._from_net is None else self._from_net._tensor_of(self)

    def _known(self) -> Tensor:
        if (tensor := self._tensor()) is None:
            raise UnknownShapeError(
                f"The shape and type of {str(self)!r} are not known. Declare the inputs that it comes from with "
                "model.input(name, shape). After an operator whose shapes only a run can tell, they stay unknown."
            )
        return tensor

    @property
    def shape(self) -> tuple[Any, ...]:
        """Integers, and for each free size a string such as "batch" that arithmetic and `reshape` take as a number."""
        blob = cast("BlobReference", self)
        return tuple(FreeSize.of(blob, axis) if is_free(n) else n for axis, n in enumerate(self._known().shape))

    @property
    def dtype(self) -> np.dtype:
        """The type of the elements."""
        return self._known().dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._known().ndim

    @property
    def T(self) -> BlobReference:
        """The last two axes swapped."""
        return _syntax("swap_last_axes", self)

    def named(self, name: str) -> BlobReference:
        """The same value under a name of your own, to fetch or to report."""
        from netbuilder.core.expressions import record_alias

        return record_alias(cast("BlobReference", self), name)

    def reshape(self, *shape: Any) -> BlobReference:
        """The same elements in another shape. One size may be -1."""
        return self._record_call("reshape", [self, _unpacked(shape)], {})

    def transpose(self, *axes: Any) -> BlobReference:
        """The axes in the given order, or else reversed."""
        return self._record_call("transpose", [self, _unpacked(axes) if axes else None], {})

    def astype(self, dtype: DTypeLike) -> BlobReference:
        """The elements in another type. Python's `float` means float32."""
        return self._record_call("cast", [self, np.dtype(np.float32 if dtype is float else dtype)], {})

    def sum(self, axis: Axes = None, keepdims: bool = False) -> BlobReference:
        """The sum along one axis, several or all. That of booleans is their count."""
        return _syntax("sum", self, axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> BlobReference:
        """The mean along one axis, several or all."""
        return _syntax("mean", self, axis, keepdims)

    def prod(self, axis: Axes = None, keepdims: bool = False) -> BlobReference:
        """The product along one axis, several or all."""
        return _syntax("prod", self, axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> BlobReference:
        """The greatest element along one axis, several or all."""
        return _syntax("max", self, axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> BlobReference:
        """The least element along one axis, several or all."""
        return _syntax("min", self, axis, keepdims)

    def __getitem__(self, key: Any) -> BlobReference:
        items = key if isinstance(key, tuple) else (key,)
        return _syntax("index", self, [None if item is None else _operand(item) for item in items])

    def __neg__(self) -> BlobReference:
        return self._record_call("negative", [self], {})

    def __abs__(self) -> BlobReference:
        return self._record_call("absolute", [self], {})

    def __invert__(self) -> BlobReference:
        return self._record_call("bitwise_not", [self], {})

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", True)
    __mod__, __rmod__ = _binary("mod"), _binary("mod", True)
    __pow__, __rpow__ = _binary("power"), _binary("power", True)
    __matmul__, __rmatmul__ = _binary("matmul"), _binary("matmul", True)
    __and__, __rand__ = _binary("bitwise_and"), _binary("bitwise_and", True)
    __or__, __ror__ = _binary("bitwise_or"), _binary("bitwise_or", True)
    __xor__, __rxor__ = _binary("bitwise_xor"), _binary("bitwise_xor", True)
    __lt__, __gt__ = _binary("less"), _binary("less", True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", True)
