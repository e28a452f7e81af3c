"""Overriders that round a tensor to few values, with straight-through gradients. Halves round to even."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from netbuilder import graph as g
from netbuilder.compression.overrider import Overrider, fixed, setting
from netbuilder.compression.site import Kind, Site, Slot
from netbuilder.errors import ArgumentError
from netbuilder.graph import Tensor


def _power_of_two(exponent: Tensor) -> Tensor:
    """Exact, which a compiled `pow` need not be."""
    return g.binade(1.5 * g.power(2.0, g.clip(exponent, -126, 127)))


@dataclass(frozen=True)
class Quantizer(Overrider, abstract=True):
    """An overrider that wrappers accept."""


@dataclass(frozen=True)
class RoundingQuantizer(Quantizer, abstract=True):
    """With `stochastic`, training rounds up with a probability equal to the fraction. Prediction never does."""

    stochastic: bool = field(default=False, kw_only=True)

    def rounded(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        if not self.stochastic or site.noise is None:
            return g.rint(x)
        below = g.floor(x)
        return below + (site.noise(x.shape).astype(x.dtype) < x - below).astype(x.dtype)


@dataclass(frozen=True)
class FixedPoint(RoundingQuantizer, abstract=True):
    width: int = setting(8, low=1, high=24, whole=True)

    elementwise = True

    def apply(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        fraction_bits, limit = site["width"] - site["point"], _power_of_two(site["width"] - 1)
        level = self.rounded(x * _power_of_two(fraction_bits), site)
        y = g.clip(level, -limit, limit - 1) * _power_of_two(-fraction_bits)
        return g.custom_gradient(y, [x], lambda dy: [g.where((level < -limit) | (level >= limit), 0, dy)])

    def bits(self, site: Site[Tensor]) -> Tensor:
        return site["width"]


@dataclass(frozen=True)
class FixedPointQuantizer(FixedPoint):
    """Two's complement of `width` bits, `point` of them before the point, the sign included.

    Values beyond the range are clipped, and get no gradient.
    """

    point: int = setting(2, low=-64, high=64, whole=True)


@dataclass(frozen=True)
class DynamicFixedPointQuantizer(FixedPoint):
    """Fixed point whose point an update measures: the least in [-width, width] that clips at most `overflow_rate`.

    It has no effect before the first update.
    """

    overflow_rate: float = setting(0.0, low=0, high=1)

    def slots(self, shape: tuple[int, ...], site: Site[Any]) -> dict[str, Slot]:
        return {"point": Slot()}

    def waits(self, kind: Kind) -> bool:
        return True

    def apply(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        return g.where(site.updated, super().apply(x, site), x)

    def update(self, x: np.ndarray, site: Site[np.ndarray]) -> None:
        width, rate = int(site["width"]), site.number("overflow_rate")
        limit, ordered = 2.0 ** (width - 1), np.sort(x, axis=None).astype(np.float64)

        def fits(point: int) -> bool:
            levels = np.rint(ordered * 2.0 ** (width - point))
            inside = int(np.searchsorted(levels, limit) - np.searchsorted(levels, -limit))
            return (x.size - inside) / max(x.size, 1) <= rate

        site["point"] = next(filter(fits, range(-width, width)), width)


@dataclass(frozen=True)
class SmallFloat(RoundingQuantizer, abstract=True):
    width: int = setting(7, low=0, high=31, whole=True)
    exponent_bias: int | None = fixed(None, low=-127, high=255, whole=True)
    overflow_rate: float = setting(0.0, low=0, high=1)

    elementwise = True

    def mantissa(self, site: Site[Any]) -> Any:
        return site["width"] * 0

    def slots(self, shape: tuple[int, ...], site: Site[Any]) -> dict[str, Slot]:
        return {"exponent_bias": Slot(fill=self.exponent_bias or 0)}

    def waits(self, kind: Kind) -> bool:
        return self.exponent_bias is None

    def apply(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        mantissa, bias = self.mantissa(site), site["exponent_bias"]
        levels, least = _power_of_two(mantissa), _power_of_two(-bias)
        greatest = (2 - 1 / levels) * _power_of_two(_power_of_two(site["width"] - mantissa) - 1 - bias)
        magnitude = g.clip(abs(x), least, greatest)
        binade = g.binade(magnitude)
        rounded = self.rounded(magnitude / binade * levels, site) / levels * binade
        y = g.straight_through(g.where(abs(x) <= 0.5 * least, 0, g.sign(x) * rounded), x)
        return g.where(site.updated, y, x) if self.exponent_bias is None else y

    def update(self, x: np.ndarray, site: Site[np.ndarray]) -> None:
        descending = np.sort(np.abs(x), axis=None)[::-1]
        overflowing = int((np.arange(1, x.size + 1) / max(x.size, 1) <= site.number("overflow_rate")).sum())
        covered = float(descending[min(overflowing, x.size - 1)]) if x.size else 0.0
        if 0 < covered < math.inf:
            fraction, exponent = math.frexp(covered)
            top = exponent - (2 if fraction == 0.5 else 1)  # the least E with covered <= 2 ** (E + 1)
            site["exponent_bias"] = 2 ** int(site["width"] - self.mantissa(site)) - 1 - top

    def bits(self, site: Site[Tensor]) -> Tensor:
        return site["width"] + 1


@dataclass(frozen=True)
class FloatingPointQuantizer(SmallFloat):
    """Floats of `width` bits besides the sign, `mantissa_width` of them after the leading one. They saturate.

    Exponents start at -exponent_bias, and magnitudes up to half the least become zero. An update sets the bias so that
    at most the share `overflow_rate` overflows. If no `exponent_bias` is given, it has no effect before that.
    """

    mantissa_width: int = setting(3, low=0, high=23, whole=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.width - self.mantissa_width <= 8:
            raise ArgumentError(
                f"width ({self.width}) less mantissa_width ({self.mantissa_width}) is the exponent's width, "
                "which must be from 0 to 8."
            )

    def mantissa(self, site: Site[Any]) -> Any:
        return site["mantissa_width"]


@dataclass(frozen=True)
class ShiftQuantizer(SmallFloat):
    """Signed powers of two: `FloatingPointQuantizer` with no mantissa."""

    width: int = setting(3, low=0, high=8, whole=True)


@dataclass(frozen=True)
class TernaryQuantizer(Quantizer):
    """-c, 0 or c, with zero for |x| <= 0.7 * mean|x|; for the whole tensor, or `per_channel`.

    At first c follows the mean magnitude of the rest (Li and Liu, 2016). For a parameter, the first update turns it
    into 2 ** base * scale, and from then on the scale is trained.
    """

    base: int = fixed(1, low=-64, high=64, whole=True)
    per_channel: bool = False

    def _axes(self, ndim: int, site: Site[Any]) -> tuple[int, ...]:
        return site.channel_axes(ndim) if self.per_channel else site.whole_axes(ndim)

    def _signs(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        return g.where(abs(x) <= 0.7 * abs(x).mean(self._axes(x.ndim, site), keepdims=True), 0, g.sign(x))

    def _mean_of_rest(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        signs, axes = self._signs(x, site), self._axes(x.ndim, site)
        return (x * signs).sum(axes, keepdims=True) / g.maximum(abs(signs).sum(axes, keepdims=True), 1)

    def slots(self, shape: tuple[int, ...], site: Site[Any]) -> dict[str, Slot]:
        channels = shape[site.axis] if self.per_channel and len(shape) > 1 and site.kind == "parameter" else 1
        return {"scale": Slot((channels,), 1, trained=True)} if site.kind == "parameter" else {}

    def unit(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        measured = g.stop_gradient(self._mean_of_rest(x, site))
        if site.kind != "parameter":
            return measured
        return g.where(site.updated, 2.0**self.base * site["scale"].reshape(measured.shape), measured)

    def apply(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        signs, c = self._signs(x, site), self.unit(x, site)
        return g.custom_gradient(c * signs, [x, c], lambda dy: [dy, g.sum_to(dy * signs, c.shape)])

    def measures(self, kind: Kind) -> bool:
        return kind == "parameter"

    def update(self, x: np.ndarray, site: Site[np.ndarray]) -> None:
        if site.kind == "parameter" and not site.updated:
            site["scale"] = site.evaluate(self._mean_of_rest, x).ravel() / 2.0**self.base

    def bits(self, site: Site[Tensor]) -> Tensor:
        return g.constant(2.0)


@dataclass(frozen=True)
class Int8Quantizer(RoundingQuantizer):
    """Whole multiples, from -127 to 127, of max|x| / 127: for each output channel, or sample of an activation."""

    largest: ClassVar[int] = 127

    def unit(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        step = abs(x).max(site.channel_axes(x.ndim), keepdims=True) / self.largest
        return g.where(g.equal(step, 0), 1, step)

    def apply(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        step = self.unit(x, site)
        return g.straight_through(step * g.clip(self.rounded(x / step, site), -self.largest, self.largest), x)

    def bits(self, site: Site[Tensor]) -> Tensor:
        return g.constant(self.largest.bit_length() + 1.0)


@dataclass(frozen=True)
class Int7Quantizer(Int8Quantizer):
    """The same from -63 to 63. Twice as many products then fit in a 16-bit sum, which is faster without VNNI."""

    largest = 63
