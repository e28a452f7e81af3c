"""Records a call on blobs, such as `x + 1` or `graph.tanh(x)`, as one `Apply` operator in their net."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from netbuilder import graph as g
from netbuilder.core.blob import BlobReference, ScopedName, full_names
from netbuilder.core.sizes import FreeSize
from netbuilder.errors import UsageError
from netbuilder.proto.values import to_tensor_proto

if TYPE_CHECKING:
    from netbuilder.core.net import Net

_PASS_NO_GRADIENT = ("stop_gradient", "zeros_like", "ones_like")


class Result(BlobReference):
    """A blob that arithmetic made. Nobody asks whether it is there, so a test of its truth is meant for its value."""

    def __bool__(self) -> NoReturn:
        raise UsageError(
            f"The blob {str(self)!r} has no value while the net is recorded, so `if`, `and`, `or`, `max` and `sorted` "
            "cannot test it. Use graph.where, `&`, `|` or graph.maximum; to sort blobs by name, pass key=str."
        )


def record_call(function: str, args: Sequence[Any], kwargs: Mapping[str, Any], syntax: bool = False) -> Any:
    """The result of a function of `graph`, or with `syntax` of `ops.array_syntax`, on arguments that hold blobs."""
    call = _Call([*args, *kwargs.values()])
    text = json.dumps([call.encoded(args), {name: call.encoded(value) for name, value in kwargs.items()}])
    inputs = call.values + call.measured
    net = net_of(inputs)
    stem = str(args[0]) if function == "reduce" else function
    count = len(kwargs["sizes"] if "sizes" in kwargs else args[1]) if function == "split" else None
    names = [net.NextName(stem)] if count is None else [net.NextName(stem, place) for place in range(count)]
    known = [net._tensor_of(blob) for blob in call.values]
    whole = [place for place, x in enumerate(known) if x is not None and x.dtype.kind != "f"]
    if function in _PASS_NO_GRADIENT:
        whole = list(range(len(known)))
    net.Apply(
        inputs,
        names,
        function=function,
        call=text,
        syntax=syntax or None,
        arrays=[to_tensor_proto(array) for array in call.arrays] or None,
        no_gradient=[*whole, *range(len(known), len(inputs))] or None,
    )
    results = [Result(ScopedName(name), net) for name in names]
    return results[0] if count is None else results


def record_alias(blob: BlobReference, name: str) -> BlobReference:
    """The body of `blob.named`."""
    net = net_of([blob])
    if not isinstance(name, str | BlobReference) or not str(name):
        raise UsageError(f"A blob's name is a string, not {name!r}.")
    if net.BlobIsDefined(taken := full_names(name)[0]):
        raise UsageError(f"The net has a blob named {taken!r} already, which would be overwritten. Pick another name.")
    return type(blob)(net.Copy(blob, name), net)


def net_of(blobs: Sequence[BlobReference]) -> Net:
    """The net in which to record an operator on these blobs. A parameter goes to the net that reads it."""
    owned = [(net, blob) for blob in blobs if (net := blob._from_net) is not None]
    if not owned:
        raise UsageError(f"The blob {str(blobs[0])!r} belongs to no net. Take it from model.input or net.GetBlobRef.")
    filled = [(net, blob) for net, blob in owned if net._initializes is not None]
    net, first = next((pair for pair in owned if pair[0]._initializes is None), None) or filled[0]
    if net._initializes is not None:
        net = first._reader or net._initializes
    for other, blob in owned:
        if other is not net and other is not net._init_net:
            raise UsageError(
                f"The blob {str(first)!r} belongs to the net {net.Name()!r}, but {str(blob)!r} to {other.Name()!r}. "
                f"If one reads the other's blob on purpose, say so: core.BlobReference({str(blob)!r}, net)."
            )
        if blob._generation not in (None, other._generations.get(str(blob), 0)):
            raise UsageError(
                f"A later operator has overwritten {str(blob)!r}, so this reference has lost its value. Keep the "
                "first result with blob.named(...), or take the present one with net.GetBlobRef."
            )
    return net


class _Call:
    """Splits arguments into blobs, arrays and plain values."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.values: list[BlobReference] = list(dict.fromkeys(_blobs_in(arguments)))
        self.measured: list[BlobReference] = []
        """The blobs of which only a size is read."""
        self.arrays: list[np.ndarray] = []
        if self.values:
            net_of(_blobs_in(arguments))  # Blobs of two nets may have one name.

    def encoded(self, value: Any) -> Any:
        if isinstance(value, BlobReference):
            return {"input": self.values.index(value)}
        if isinstance(value, FreeSize):
            return self._size(value)
        if isinstance(value, g.Tensor):
            if not value.is_static:
                raise UsageError("A tensor belongs in an operator's body, and cannot meet a blob. Use model.input.")
            value = g.evaluate([value])[0]
        if isinstance(value, np.ndarray):
            if value.dtype.kind not in "fiub":
                raise UsageError(f"An array beside a blob must hold numbers, not {value.dtype}. Try graph.stack.")
            self.arrays.append(value)
            return {"array": len(self.arrays) - 1}
        if isinstance(value, list | tuple | range):
            return [self.encoded(item) for item in value]
        if isinstance(value, slice):
            return {"slice": self.encoded([value.start, value.stop, value.step])}
        return {"ellipsis": None} if value is Ellipsis else _plain(value)

    def _size(self, size: FreeSize) -> Any:
        """Read from an operand where one has it, so that the operator depends on no more blobs than it must."""
        for place, blob in enumerate(self.values):
            if (x := blob._tensor()) is not None and size in (texts := [repr(n) for n in x.shape]):
                return {"axis": [place, texts.index(size)]}
        if size.operation is not None:
            return {size.operation: self.encoded(size.operands)}
        blob, axis = size.source()
        if blob not in self.measured:
            self.measured.append(blob)
        return {"axis": [len(self.values) + self.measured.index(blob), axis]}


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.dtype | type):
        return np.dtype(value).name
    if not isinstance(value, int | float | str | None):
        raise UsageError(f"A net cannot record {value!r:.60}. Beside blobs it takes numbers, strings and arrays.")
    return value


def _blobs_in(value: Any) -> list[BlobReference]:
    if isinstance(value, slice):
        value = [value.start, value.stop, value.step]
    if isinstance(value, list | tuple):
        return [blob for item in value for blob in _blobs_in(item)]
    return [value] if isinstance(value, BlobReference) else []
