"""Objects that append operators to a finished net."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Mapping
from typing import Any

from netbuilder import core
from netbuilder.errors import ModelError, NotOfferedError

__all__ = ["NetModifier"]


class NetModifier(abc.ABC):
    """Override `modify_net`. Calling the modifier applies it."""

    @abc.abstractmethod
    def modify_net(self, net: core.Net, init_net: Any = None, grad_map: Any = None, blob_to_device: Any = None) -> None:
        """Append operators to `net`. `blob_to_device` changes nothing, since all blobs are on the CPU."""

    def __call__(
        self,
        net: core.Net,
        init_net: core.Net | None = None,
        grad_map: Mapping[Any, Any] | None = None,
        blob_to_device: Any = None,
        modify_output_record: bool = False,
    ) -> None:
        if modify_output_record:
            raise NotOfferedError("modify_output_record needs `schema`, which is left out. Fetch the blob by its name.")
        self.modify_net(net, init_net=init_net, grad_map=grad_map, blob_to_device=blob_to_device)


def defined_blob(net: core.Net, name: Any) -> core.BlobReference:
    blob = core.BlobReference(str(name), net)
    if not net.BlobIsDefined(blob):
        raise ModelError(f"The blob {str(name)!r} is not defined in the net {net.Name()!r}.")
    return blob


class BlobProbe(NetModifier):
    """Measures each of `blobs` into `<blob><field_name_suffix()>`, and prints that every so many runs (0: never)."""

    def __init__(self, blobs: Iterable[Any], logging_frequency: int, suffix: str) -> None:
        self._blobs = [blobs] if isinstance(blobs, str | core.BlobReference) else list(blobs)
        self._logging_frequency, self._suffix = logging_frequency, suffix

    def field_name_suffix(self) -> str:
        """What the name of a measurement adds to the name of its blob."""
        return self._suffix

    def modify_net(self, net: core.Net, init_net: Any = None, grad_map: Any = None, blob_to_device: Any = None) -> None:
        for blob in [defined_blob(net, name) for name in self._blobs]:
            measurement = self._measure(net, blob)
            if self._logging_frequency >= 1:
                net.Print(measurement, [], every_n=self._logging_frequency)

    @abc.abstractmethod
    def _measure(self, net: core.Net, blob: core.BlobReference) -> core.BlobReference: ...


def named_after(net: core.Net, blob: Any, suffix: str) -> core.BlobReference:
    """An unused name in the current scope."""
    return net.NextScopedBlob(prefix=f"{blob}{suffix}")


def as_float(net: core.Net, blob: core.BlobReference) -> core.BlobReference:
    return net.Cast(blob, named_after(net, blob, "_float"), to=core.DataType.FLOAT)
