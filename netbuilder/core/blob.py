"""References to blobs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from netbuilder import ops, scope
from netbuilder.core.arithmetic import Arithmetic
from netbuilder.core.sizes import FreeSize
from netbuilder.errors import UsageError
from netbuilder.proto.values import Named

if TYPE_CHECKING:
    from netbuilder.core.net import Net


class BlobReference(Named, Arithmetic):
    """A blob's full name, which name scopes leave alone. It equals and hashes as that string.

    `blob.Relu([], "y")` records an operator in the blob's net, with the blob as its first input. So do arithmetic,
    indexing and the functions of `netbuilder.graph`, as in `graph.tanh(x[:, 1:] * 2).mean()`. Adding a string gives
    another name.
    """

    _generation: int | None = None
    """How often the name had been given to a new value when an operator wrote this one."""
    _reader: Net | None = None
    """For a parameter, the net of the model that it was asked from."""

    def __init__(self, name: str | bytes | BlobReference, net: Net | None = None) -> None:
        self._name = name.decode() if isinstance(name, bytes) else str(name)
        self._from_net = net
        self.meta: dict[str, Any] = {}

    def __hash__(self) -> int:
        return hash(self._name)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, BlobReference):
            return self._name == other._name
        return (
            self._name.encode() == other if isinstance(other, bytes) else isinstance(other, str) and self._name == other
        )

    def __str__(self) -> str:
        return self._name

    def __format__(self, spec: str) -> str:
        return format(self._name, spec)

    def __repr__(self) -> str:
        return f'BlobReference("{self._name}")'

    def __add__(self, other: Any) -> BlobReference:
        return BlobReference(self._name + other, self._from_net) if _is_text(other) else super().__add__(other)

    def __radd__(self, other: Any) -> BlobReference:
        return BlobReference(other + self._name, self._from_net) if _is_text(other) else super().__radd__(other)

    def __reduce__(self) -> tuple[Any, ...]:
        # The name comes first, since a reference may be a key in a dict that its own net holds.
        return type(self), (self._name,), vars(self)

    def Net(self) -> Net | None:
        """The net that made this reference."""
        return self._from_net

    def GetNameScope(self) -> str:
        return self._name[: self._name.rfind("/") + 1]

    def GetUnscopedName(self) -> str:
        return self._name[self._name.rfind("/") + 1 :]

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        if op_type in ("shape", "dtype", "ndim"):  # Python comes here when a property raises AttributeError.
            self._known()
        ops.lookup(op_type)
        if self._from_net is None:
            raise AttributeError(f"The blob {self._name!r} belongs to no net. Write net.{op_type}(blob, ...).")
        record = getattr(self._from_net, op_type)

        def chained(inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
            return record([self, *as_list(inputs)], *args, **kwargs)

        return chained

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *ops.operator_names()})


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not isinstance(value, FreeSize)


class GradientSlice(NamedTuple):
    """A sparse gradient: row `indices[i]` of the parameter has the gradient `values[i]`."""

    indices: Any
    values: Any


def ScopedName(name: str | bytes) -> str:
    """`name` behind the current name scope."""
    return scope.CurrentNameScope() + (name.decode() if isinstance(name, bytes) else name)


def ScopedBlobReference(name: str | bytes, net: Net | None = None) -> BlobReference:
    """A reference to `name` in the current name scope."""
    return BlobReference(ScopedName(name), net)


def as_list(blobs: Any) -> list[Any]:
    """One blob, several or None, as a list."""
    if blobs is None:
        return []
    is_one = isinstance(blobs, (str, bytes, BlobReference)) or not isinstance(blobs, (list, tuple, Iterable))
    return [blobs] if is_one else list(blobs)


def full_names(blobs: Any) -> list[str]:
    """The names that an operator records: strings get the name scope, and references do not."""
    return [blob._name if isinstance(blob, BlobReference) else _scoped(blob) for blob in as_list(blobs)]


def _scoped(name: Any) -> str:
    if not isinstance(name, (str, bytes)):
        raise UsageError(f"A blob is a string or a BlobReference, not {type(name).__name__} ({name!r:.60}).")
    return ScopedName(name)


def output_to_list(op_output: Any) -> list[BlobReference]:
    """What recording an operator returned, as a list."""
    return as_list(op_output)
