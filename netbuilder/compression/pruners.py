"""Overriders that set part of a tensor to zero."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder import graph as g
from netbuilder.compression.overrider import Overrider, fixed, setting
from netbuilder.compression.site import Kind, Site, Slot
from netbuilder.errors import ArgumentError
from netbuilder.graph import Tensor

# Shares are kept in float32, where 0.1 is a little more than a tenth: of 10 elements it must still mean one.
_ROUNDING = 2.0**-24


def count_of(share: float | np.ndarray, size: int) -> int:
    """ceil(share * size)."""
    count = float(np.float32(share)) * size
    return math.ceil(count - min(count * _ROUNDING, 0.5))


def largest(scores: np.ndarray, count: int) -> np.ndarray:
    """A mask of the `count` largest scores; the lower index wins a tie."""
    mask = np.zeros(scores.size, bool)
    mask[np.argsort(-scores, axis=None, kind="stable")[: max(count, 0)]] = True
    return mask.reshape(scores.shape)


def _largest_in_rows(rows: Tensor, count: Tensor) -> Tensor:
    """`largest` for each row of a matrix, with a count that is known only at run time."""
    places = g.arange(rows.shape[1])
    last = g.where(g.equal(places, count - 1), g.argsort(rows, descending=True), -1).max(1, keepdims=True)
    least = g.where(g.equal(places, last), rows, 0).max(1, keepdims=True)
    return (count > 0) & ((rows > least) | (g.equal(rows, least) & (places <= last)))


def _threshold(x: Tensor, site: Site[Tensor]) -> Tensor:
    """mean|x| + alpha * std|x|."""
    axes = site.whole_axes(x.ndim)
    mean = abs(x).mean(axes, keepdims=True)
    return mean + site["alpha"] * g.sqrt(((abs(x) - mean) ** 2).mean(axes, keepdims=True))


@dataclass(frozen=True)
class Pruner(Overrider, abstract=True):
    """y = mask * x. A parameter's mask starts full and changes on update; other tensors get a new one at each step."""

    def select(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        """Which elements to keep."""
        raise NotImplementedError

    def slots(self, shape: tuple[int, ...], site: Site[Any]) -> dict[str, Slot]:
        return {"mask": Slot(shape, 1)} if site.kind == "parameter" else {}

    def apply(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        return x * (site["mask"] if site.kind == "parameter" else self.select(x, site).astype(x.dtype))

    def update(self, x: np.ndarray, site: Site[np.ndarray]) -> None:
        if site.kind == "parameter":
            site["mask"] = site.evaluate(self.select, x)

    def measures(self, kind: Kind) -> bool:
        return kind == "parameter"

    def waits(self, kind: Kind) -> bool:
        return kind == "parameter"


@dataclass(frozen=True)
class MagnitudePruner(Pruner):
    """Keeps the ceil(density * n) largest magnitudes; the lower index wins a tie."""

    density: float = setting(low=0, high=1)

    def select(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        size = math.prod(x.shape[axis] for axis in site.whole_axes(x.ndim))
        count = site["density"].astype(np.float64) * size
        count = g.ceil(count - g.minimum(count * _ROUNDING, 0.5)).astype(np.int32)
        return _largest_in_rows(abs(x).reshape(-1, size), count).reshape(x.shape)


@dataclass(frozen=True)
class NMPruner(Pruner):
    """Keeps the `n` largest magnitudes of each `m` consecutive inputs of an output. So does a short last group."""

    n: int = setting(2, low=0, whole=True)
    m: int = fixed(4, low=1, high=2**16, whole=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n > self.m:
            raise ArgumentError(f"NMPruner cannot keep n={self.n} of every m={self.m} elements.")

    def select(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        axis = 0 if site.kind == "activation" else site.axis
        moved = g.moveaxis(abs(x), axis, 0) if x.ndim > 1 else abs(x).reshape(1, x.size)
        rows = moved.reshape(moved.shape[0], -1)
        padded = g.pad(rows, [(0, 0), (0, -rows.shape[1] % self.m)])
        kept = _largest_in_rows(padded.reshape(-1, self.m), site["n"].astype(np.int32))
        kept = kept.reshape(padded.shape)[:, : rows.shape[1]].reshape(moved.shape)
        return g.moveaxis(kept, 0, axis) if x.ndim > 1 else kept.reshape(x.shape)


@dataclass(frozen=True)
class MeanStdPruner(Pruner):
    """Keeps the magnitudes above mean|x| + alpha * std|x|."""

    alpha: float = setting(-2.0)

    def select(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        return abs(x) > _threshold(x, site)


@dataclass(frozen=True)
class SurgeryPruner(Pruner):
    """Dynamic network surgery (Guo et al., 2016): pruned weights still get their gradient, so they can return.

    With t = mean|x| + alpha * std|x|, an update keeps |x| > on_factor * t, prunes |x| <= off_factor * t, and leaves
    the rest as it was.
    """

    alpha: float = setting(-2.0)
    on_factor: float = setting(1.1, low=0)
    off_factor: float = setting(0.9, low=0)

    kinds = ("parameter",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.off_factor > self.on_factor:
            raise ArgumentError(f"off_factor ({self.off_factor}) must not exceed on_factor ({self.on_factor}).")

    def select(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        threshold = _threshold(x, site)
        stays = (site["mask"] > 0) & (abs(x) > site["off_factor"] * threshold)
        return (abs(x) > site["on_factor"] * threshold) | stays

    def apply(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        return g.straight_through(super().apply(x, site), x)


@dataclass(frozen=True)
class ChannelPruner(Overrider, abstract=True):
    """y = mask * x, with one element of the mask for each channel."""

    density: float = setting(low=0, high=1)

    def slots(self, shape: tuple[int, ...], site: Site[Any]) -> dict[str, Slot]:
        return {"mask": Slot((math.prod(site.channel_shape(shape)),), 1)}

    def apply(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        return x * site["mask"].reshape(site.channel_shape(x.shape))

    def waits(self, kind: Kind) -> bool:
        return True


@dataclass(frozen=True)
class FilterPruner(ChannelPruner):
    """Keeps the share `density` of output channels with the largest L1 norm (Li et al., 2017).

    The mask also covers the layer's bias, and the scale and shift of a batch norm that follows.
    """

    kinds = ("parameter",)

    def update(self, x: np.ndarray, site: Site[np.ndarray]) -> None:
        filters = np.moveaxis(np.atleast_1d(np.abs(x)), site.axis, 0)
        norms = filters.reshape(len(filters), -1).sum(1, dtype=np.float64)
        site["mask"] = largest(norms, count_of(site["density"], norms.size))


@dataclass(frozen=True)
class SlimmingPruner(ChannelPruner):
    """Network slimming (Liu et al., 2017): keeps the channels of a batch norm whose scale is largest in magnitude.

    Args:
        weight: The loss gains weight * sum|scale|, which drives the scales of needless channels to zero.
        global_threshold: Rank the channels of all such layers together.
        incremental: Rank only the channels that are left, and keep the share `density` of those.
    """

    weight: float = fixed(0.01, low=0)
    global_threshold: bool = True
    incremental: bool = False

    kinds = ("activation",)

    @property
    def has_penalty(self) -> bool:
        return self.weight > 0

    def penalty(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        return self.weight * abs(site["gamma"]).sum()

    def measures(self, kind: Kind) -> bool:
        return False

    def update(self, x: np.ndarray, site: Site[np.ndarray]) -> None:
        pool = [site]
        if self.global_threshold:
            pool = [peer for other, peer in site.peers if other.global_threshold and peer.enabled]
        scores = [np.where((peer["mask"] > 0) | (not self.incremental), np.abs(peer["gamma"]), -1) for peer in pool]
        ranked = np.concatenate(scores)
        kept = largest(ranked, count_of(site["density"], int((ranked >= 0).sum())))
        by_layer = np.split(kept, np.cumsum([len(each) for each in scores]))
        site["mask"] = by_layer[[peer.name for peer in pool].index(site.name)]
