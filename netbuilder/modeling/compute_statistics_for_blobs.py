"""Watch the range and spread of blobs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from netbuilder import core
from netbuilder.modeling.net_modifier import BlobProbe, as_float, named_after

__all__ = ["ComputeStatisticsForBlobs"]


class ComputeStatisticsForBlobs(BlobProbe):
    """The minimum, maximum, mean and standard deviation of each blob."""

    def __init__(self, blobs: Iterable[Any], logging_frequency: int) -> None:
        super().__init__(blobs, logging_frequency, "_summary")

    def _measure(self, net: core.Net, blob: core.BlobReference) -> core.BlobReference:
        return net.Summarize(as_float(net, blob), named_after(net, blob, self._suffix))
