"""Watch the norms of blobs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from netbuilder import core
from netbuilder.modeling.net_modifier import BlobProbe, as_float, named_after

__all__ = ["ComputeNormForBlobs"]


class ComputeNormForBlobs(BlobProbe):
    """The sum or the mean of `abs(x) ** p`, over a blob or one of its rows. As in Caffe2, no root is taken."""

    def __init__(
        self,
        blobs: Iterable[Any],
        logging_frequency: int,
        p: int = 2,
        compute_averaged_norm: bool = False,
        row_index: int | None = None,
    ) -> None:
        super().__init__(blobs, logging_frequency, f"{'_averaged' if compute_averaged_norm else ''}_l{p}_norm")
        self._p, self._averaged, self.row_index = p, compute_averaged_norm, row_index

    def _measure(self, net: core.Net, blob: core.BlobReference) -> core.BlobReference:
        if (row := self.row_index) is not None:
            blob = net.Slice(blob, named_after(net, blob, f"_row_{row}"), starts=[row, 0], ends=[row + 1, -1])
        name = named_after(net, blob, self._suffix)
        return net.LpNorm(as_float(net, blob), name, p=self._p, average=self._averaged)
