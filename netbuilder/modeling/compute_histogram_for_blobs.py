"""Watch the distribution of blobs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from netbuilder import core
from netbuilder.modeling.net_modifier import BlobProbe, as_float, named_after

__all__ = ["ComputeHistogramForBlobs"]


class ComputeHistogramForBlobs(BlobProbe):
    """The share of values in each bucket, with one more bucket at each end; of this run, or of all runs so far."""

    def __init__(
        self,
        blobs: Iterable[Any],
        logging_frequency: int,
        num_buckets: int = 30,
        lower_bound: float = 0.0,
        upper_bound: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        super().__init__(blobs, logging_frequency, f"_{'acc' if accumulate else 'curr'}_normalized_hist")
        self._buckets = {"num_buckets": num_buckets, "lower_bound": lower_bound, "upper_bound": upper_bound}
        self._accumulate = accumulate

    def _measure(self, net: core.Net, blob: core.BlobReference) -> core.BlobReference:
        names = [named_after(net, blob, suffix) for suffix in ("_curr_hist", "_acc_hist")]
        current, total = net.AccumulateHistogram(as_float(net, blob), names, **self._buckets)
        counts = as_float(net, total if self._accumulate else current)
        return net.NormalizeL1(counts, named_after(net, blob, self._suffix))
