"""Quantizers of activations whose results integer kernels can multiply: (code - zero) * scale, with codes from 0 up.

Their width is 7 by default. Without VNNI, x86 adds two products of bytes in 16 bits, which 8-bit codes times int8
weights would overflow. Such a layer is multiplied in float32 here, and may saturate in other runtimes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder import graph as g
from netbuilder.compression.overrider import setting
from netbuilder.compression.quantizers import Quantizer
from netbuilder.compression.site import Kind, Site, Slot
from netbuilder.graph import Tensor
from netbuilder.ops.integers import grid, own_grid


@dataclass(frozen=True)
class GridQuantizer(Quantizer, abstract=True):
    width: int = setting(7, low=2, high=8, whole=True)

    kinds = ("activation",)

    def grid(self, x: Tensor, site: Site[Tensor]) -> tuple[Tensor, Tensor]:
        """The scale, and the code of zero."""
        raise NotImplementedError

    def top(self, site: Site[Tensor]) -> Tensor:
        return g.rint(g.power(2.0, site["width"])) - 1

    def apply(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        scale, zero = self.grid(x, site)
        exact = x * (1 / scale)
        level = g.clip(g.rint(exact), -zero, self.top(site) - zero)
        is_inside = g.equal(level, g.rint(exact))
        return g.custom_gradient(level, [exact], lambda dy: [g.where(is_inside, dy, 0)]) * scale

    def bits(self, site: Site[Tensor]) -> Tensor:
        return site["width"]

    def arguments(self, site: Site[np.ndarray]) -> dict[str, Any]:
        """Those of the `QuantizeActivations` operator that does the same in a folded net."""
        return {"top": 2 ** int(site["width"]) - 1, "axis": site.axis}


@dataclass(frozen=True)
class ActivationQuantizer(GridQuantizer):
    """Rounds an activation to 2 ** `width` even steps with one fixed scale, as QuantizeLinear does.

    An update with `data=` calibrates it, and it has no effect before that. Values beyond its range are clipped, and
    get no gradient.

    Args:
        overflow_rate: The share of the calibration values that may lie beyond each end of the range.
        learned: Train the scale too, as a BIAS (Esser et al., 2020). What is trained is the logarithm of a factor.
    """

    overflow_rate: float = setting(0.0, low=0, high=0.5)
    learned: bool = False

    elementwise = True

    def slots(self, shape: tuple[int, ...], site: Site[Any]) -> dict[str, Slot]:
        return {"low": Slot(), "high": Slot(), "log_factor": Slot(trained=self.learned)}

    def waits(self, kind: Kind) -> bool:
        return True

    def grid(self, x: Tensor, site: Site[Tensor]) -> tuple[Tensor, Tensor]:
        scale, zero = grid(site["low"], site["high"], self.top(site))
        return scale * g.exp(site["log_factor"]), zero

    def apply(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        return g.where(site.updated, super().apply(x, site), x)

    def update(self, x: np.ndarray, site: Site[np.ndarray]) -> None:
        rate = site.number("overflow_rate")
        site["low"], site["high"] = np.quantile(x, [rate, 1 - rate]) if x.size else (0, 0)
        site["log_factor"] = 0

    def arguments(self, site: Site[np.ndarray]) -> dict[str, Any]:
        scale, zero = site.evaluate(lambda x, site: g.stack(self.grid(x, site)), np.zeros((), np.float32))
        return {"top": super().arguments(site)["top"], "scale": float(scale), "zero": int(zero)}


@dataclass(frozen=True)
class DynamicActivationQuantizer(GridQuantizer):
    """Rounds each row of an activation to 2 ** `width` even steps between its own extremes. It needs no calibration.

    Under the key INPUT, a row is what a layer multiplies at once: a token, or a whole image. That suits transformers,
    in which a few tokens have far larger values than the rest.
    """

    def grid(self, x: Tensor, site: Site[Tensor]) -> tuple[Tensor, Tensor]:
        return own_grid(g.stop_gradient(x), site.axis, self.top(site))
