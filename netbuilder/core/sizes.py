"""A free size as users see it in `blob.shape`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, NoReturn

from netbuilder.errors import UsageError
from netbuilder.graph.sizes import is_free
from netbuilder.graph.symbols import Symbol
from netbuilder.ops.expressions import SIZE_ARITHMETIC

if TYPE_CHECKING:
    from netbuilder.core.blob import BlobReference


def _arithmetic(operation: str, is_reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: FreeSize, other: Any) -> Any:
        if isinstance(other, str) and not isinstance(other, FreeSize):
            return SIZE_ARITHMETIC[operation](*((other, str(self)) if is_reflected else (str(self), other)))
        if not isinstance(other, FreeSize | Real):
            return NotImplemented
        return _made(operation, (other, self) if is_reflected else (self, other))

    return method


def _made(operation: str | None, operands: Sequence[Any]) -> Any:
    value = _traced(operation, operands)
    if not is_free(value):
        return value
    size = FreeSize(repr(value))
    size.operation, size.operands = operation, operands
    return size


def _traced(operation: str | None, operands: Sequence[Any]) -> Any:
    """The size in the terms of the graph."""
    if operation is None:
        return operands[0]._known().shape[operands[1]]
    values = (_traced(x.operation, x.operands) if isinstance(x, FreeSize) else x for x in operands)
    return SIZE_ARITHMETIC[operation](*values)


class FreeSize(str, Symbol):
    """A size that only the data fixes. It equals its text, such as "batch" or "time - 1".

    It has arithmetic, and serves as a number beside blobs and in the functions of `graph`, where each run gives it its
    value. Python itself cannot have that value, so `range(size)` and `size > 5` are errors.
    """

    __array_ufunc__ = None

    operation: str | None
    operands: Sequence[Any]
    """Those of the operation; without one, a blob and one of its axes."""

    @staticmethod
    def of(blob: BlobReference, axis: int) -> FreeSize:
        return _made(None, (blob, axis))

    def source(self) -> Sequence[Any]:
        """The blob and the axis that this size was read from."""
        if repr(_traced(None, self.operands)) != self:
            raise UsageError(f"The size {self} came from {str(self.operands[0])!r}, which was overwritten since.")
        return self.operands

    def _record_call(self, function: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        from netbuilder.core.expressions import record_call

        return record_call(function, args, kwargs)

    def _refuse(self, *_: Any) -> NoReturn:
        raise UsageError(
            f"The size {self} is free, so it is no number while the net is recorded. Use it in arithmetic and in the "
            "functions of graph, such as graph.arange, or declare that axis with a number in model.input."
        )

    def __neg__(self) -> Any:
        return self * -1

    __index__ = __int__ = __float__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", True)
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv"), _arithmetic("floordiv", True)
    __truediv__, __rtruediv__ = _arithmetic("truediv"), _arithmetic("truediv", True)
    __mod__, __rmod__ = _arithmetic("mod"), _arithmetic("mod", True)
    __pow__, __rpow__ = _arithmetic("pow"), _arithmetic("pow", True)
