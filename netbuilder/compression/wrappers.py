"""Quantizers that decide where and how other quantizers apply. An update refreshes those too."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder import graph as g
from netbuilder.compression.overrider import Overrider, fixed, setting
from netbuilder.compression.pruners import count_of, largest
from netbuilder.compression.quantizers import Quantizer
from netbuilder.compression.site import Kind, Site, Slot
from netbuilder.errors import ArgumentError
from netbuilder.graph import Tensor


@dataclass(frozen=True)
class Wrapper(Quantizer, abstract=True):
    kinds = ("parameter",)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, part in self.parts().items():
            if not isinstance(part, Quantizer):
                raise ArgumentError(
                    f"{name} of {type(self).__name__} must be a quantizer, such as ShiftQuantizer(3), not {part!r}."
                )
            if part.has_penalty:
                raise ArgumentError(
                    f"{name} of {type(self).__name__} has a penalty, which only the outermost may have."
                )

    def waits(self, kind: Kind) -> bool:
        return True


def _distance(x: Tensor, quantized: Tensor) -> Tensor:
    """sum|x - quantized|. Through a straight-through gradient it would be flat, so the target is held still."""
    return abs(x - g.stop_gradient(quantized)).sum()


@dataclass(frozen=True)
class IncrementalQuantizer(Wrapper):
    """Incremental network quantization (Zhou et al., 2017): the largest weights are quantized first, and frozen.

    Args:
        interval: The share that an update brings the quantized weights up to. Raise it between updates.
        count_zero: If False, `interval` is a share of the weights that are not zero.
    """

    quantizer: Quantizer
    interval: float = setting(0.5, low=0, high=1)
    count_zero: bool = True

    def parts(self) -> dict[str, Overrider]:
        return {"quantizer": self.quantizer}

    def slots(self, shape: tuple[int, ...], site: Site[Any]) -> dict[str, Slot]:
        # The values are copied, since momentum and weight decay move even a weight that has no gradient.
        return {"mask": Slot(shape), "frozen": Slot(shape)}

    def _held(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        """`x` with its frozen values, except where a pruner has since put a zero."""
        return g.stop_gradient(g.where((site["mask"] > 0) & g.not_equal(x, 0), site["frozen"], x))

    def apply(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        return g.where(site["mask"] > 0, self.quantizer.transform(self._held(x, site), site.part("quantizer")), x)

    def update(self, x: np.ndarray, site: Site[np.ndarray]) -> None:
        done, counted = site["mask"] > 0, (x != 0) | self.count_zero
        missing = count_of(site["interval"], int(counted.sum())) - int((done & counted).sum())
        added = largest(np.where(counted & ~done, np.abs(x), -1), missing)
        site["frozen"] = np.where(added, x, site["frozen"])
        site["mask"] = done | added
        self.quantizer.refresh(site.evaluate(self._held, x), site.part("quantizer"))

    def bits(self, site: Site[Tensor]) -> Tensor:
        return g.where(site["mask"] > 0, self.quantizer.stored_bits(site.part("quantizer")), 32)

    def unit(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        return self.quantizer.unit(self._held(x, site), site.part("quantizer"))


@dataclass(frozen=True)
class MixedQuantizer(Wrapper):
    """A quantizer for each group of output channels. Channels that have none yet pass unchanged.

    Args:
        index: The quantizer whose turn it is, from 0. Each update moves it on, until it is the last.
        interval: The share of the free channels that an update gives to it: those that it changes least.
        reg_factor: The loss gains this times the distance from the weights to that quantizer's values.
    """

    quantizers: Sequence[Quantizer]
    index: int = setting(0, low=0, whole=True)
    interval: float = setting(0.5, low=0, high=1)
    reg_factor: float = fixed(0.0, low=0)

    def __post_init__(self) -> None:
        if not isinstance(self.quantizers, list | tuple) or not self.quantizers:
            raise ArgumentError(f"quantizers of MixedQuantizer must be a list of them, not {self.quantizers!r}.")
        object.__setattr__(self, "quantizers", tuple(self.quantizers))
        super().__post_init__()
        if self.index >= len(self.quantizers):
            raise ArgumentError(f"index of MixedQuantizer counts from 0, so it must be below {len(self.quantizers)}.")

    def parts(self) -> dict[str, Overrider]:
        return {f"quantizers.{place}": quantizer for place, quantizer in enumerate(self.quantizers)}

    def slots(self, shape: tuple[int, ...], site: Site[Any]) -> dict[str, Slot]:
        return {"labels": Slot(site.channel_shape(shape))}

    def _picked(self, labels: Tensor, options: Sequence[Tensor], free: Tensor) -> Tensor:
        for label, option in enumerate(options, 1):
            free = g.where(g.equal(labels, label), option, free)
        return free

    def _results(self, x: Tensor, site: Site[Tensor]) -> list[Tensor]:
        return [part.transform(x, site.part(name)) for name, part in self.parts().items()]

    def apply(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        return self._picked(site["labels"], self._results(x, site), x)

    @property
    def has_penalty(self) -> bool:
        return self.reg_factor > 0

    def penalty(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        return self.reg_factor * _distance(x, self._picked(site["index"] + 1, self._results(x, site), x))

    def update(self, x: np.ndarray, site: Site[np.ndarray]) -> None:
        for name, part in self.parts().items():
            part.refresh(x, site.part(name))
        index, labels = int(site["index"]), site["labels"]
        change = np.abs(x - site.part(f"quantizers.{index}").evaluate(self.quantizers[index].transform, x))
        errors = change.sum(tuple(a for a in range(x.ndim) if labels.shape[a] == 1), np.float64, keepdims=True)
        free = labels == 0
        given = largest(np.where(free, -errors, -math.inf), count_of(site["interval"], int(free.sum())))
        site["labels"] = np.where(given, index + 1, labels)
        site["index"] = min(index + 1, len(self.quantizers) - 1)

    def bits(self, site: Site[Tensor]) -> Tensor:
        widths = [part.stored_bits(site.part(name)) for name, part in self.parts().items()]
        return self._picked(site["labels"], widths, g.constant(32.0))

    def unit(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        units = [part.unit(x, site.part(name)) for name, part in self.parts().items()]
        return self._picked(site["labels"], units, g.constant(1, x.dtype))


@dataclass(frozen=True)
class RecentralizedQuantizer(Wrapper):
    """Quantizes positive and negative weights around their own means (Zhao et al., 2019). Zeros stay zero.

    An update stores each weight's side and the two means, which start at 1 and -1. An empty side keeps its mean.

    Args:
        mean_quantizer: Quantizes the means when they are stored.
        reg: The loss gains this times the distance from the weights to their quantized values.
    """

    quantizer: Quantizer
    mean_quantizer: Quantizer | None = None
    reg: float = fixed(0.0, low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.mean_quantizer, Wrapper) or getattr(self.mean_quantizer, "per_channel", False):
            raise ArgumentError("mean_quantizer sees only two numbers. Give a plain one, such as ShiftQuantizer(3).")

    def parts(self) -> dict[str, Overrider]:
        means = {} if self.mean_quantizer is None else {"mean_quantizer": self.mean_quantizer}
        return {"quantizer": self.quantizer, **means}

    def slots(self, shape: tuple[int, ...], site: Site[Any]) -> dict[str, Slot]:
        return {"positives": Slot(shape), "positive_mean": Slot(fill=1), "negative_mean": Slot(fill=-1)}

    def waits(self, kind: Kind) -> bool:
        return self.quantizer.waits(kind)

    def apply(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        positive = g.where(site.updated, site["positives"], x) > 0
        mean = g.where(positive, site["positive_mean"], site["negative_mean"])
        zero = g.equal(x, 0)
        # A zero passes its gradient on, or a bias could never leave it, nor a pruned weight return.
        offset = self.quantizer.transform(g.where(zero, 0, x - mean), site.part("quantizer"))
        return g.where(zero, x, mean + offset)

    @property
    def has_penalty(self) -> bool:
        return self.reg > 0

    def penalty(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        return self.reg * _distance(x, self.apply(x, site))

    def update(self, x: np.ndarray, site: Site[np.ndarray]) -> None:
        sides = {"positive_mean": x[x > 0], "negative_mean": x[x < 0]}
        means = np.array([side.mean(dtype=np.float64) if side.size else site[name] for name, side in sides.items()])
        means = means.astype(x.dtype)
        if self.mean_quantizer is not None:
            self.mean_quantizer.refresh(means, site.part("mean_quantizer"))
            means = site.part("mean_quantizer").evaluate(self.mean_quantizer.transform, means)
        site["positives"], site["positive_mean"], site["negative_mean"] = x > 0, *means
        self.quantizer.refresh(np.where(x == 0, 0, x - np.where(x > 0, *means)), site.part("quantizer"))

    def bits(self, site: Site[Tensor]) -> Tensor:
        return g.minimum(self.quantizer.stored_bits(site.part("quantizer")) + 1, 32)
