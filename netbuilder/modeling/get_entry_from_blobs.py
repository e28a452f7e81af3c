"""Watch single entries of matrices."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from netbuilder import core
from netbuilder.errors import ArgumentError
from netbuilder.modeling.net_modifier import BlobProbe, named_after

__all__ = ["GetEntryFromBlobs"]


class GetEntryFromBlobs(BlobProbe):
    """The entry `[i1, i2]` of each blob, as a matrix. With `i2=-1`, the whole row."""

    def __init__(self, blobs: Iterable[Any], logging_frequency: int, i1: int = 0, i2: int = 0) -> None:
        if i1 < 0 or i2 < -1:
            raise ArgumentError(f"The index is out of range: i1 is at least 0, and i2 at least -1; not {i1} and {i2}.")
        super().__init__(blobs, logging_frequency, f"_{i1}_{'all' if i2 == -1 else i2}")
        self._starts, self._ends = [i1, max(i2, 0)], [i1 + 1, -1 if i2 == -1 else i2 + 1]

    def _measure(self, net: core.Net, blob: core.BlobReference) -> core.BlobReference:
        return net.Slice(blob, named_after(net, blob, self._suffix), starts=self._starts, ends=self._ends)
