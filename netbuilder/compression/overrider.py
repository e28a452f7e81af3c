"""The base of all overriders, and the table that finds one by its name."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, dataclass
from typing import Any, ClassVar

import numpy as np

from netbuilder import graph as g
from netbuilder.compression.site import KINDS, Kind, Site, Slot
from netbuilder.errors import ArgumentError, did_you_mean
from netbuilder.graph import Tensor

OVERRIDERS: dict[str, type[Overrider]] = {}
"""Every overrider by the name of its class. A subclass enters when it is defined."""

_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Range:
    """The numbers that a field may hold. A `live` field is kept in the model's state, where it can be changed."""

    low: float = -_LARGEST
    high: float = _LARGEST
    whole: bool = False
    live: bool = False

    def checked(self, what: str, value: object) -> float:
        number: Any = value if isinstance(value, numbers.Real) else math.nan
        if isinstance(value, bool) or not self.low <= number <= self.high or (self.whole and number % 1):
            low = f" from {self.low:g}" if self.low > -_LARGEST else ""
            high = f" to {self.high:g}" if self.high < _LARGEST else ""
            raise ArgumentError(
                f"{what} must be a {'whole' if self.whole else 'finite'} number{low}{high}, not {value!r}."
            )
        return int(number) if self.whole else float(number)


def setting(default: Any = MISSING, low: float = -_LARGEST, high: float = _LARGEST, *, whole: bool = False) -> Any:
    """A numeric field that `configure` and `search` can change without a new plan. Read it as `site[name]`."""
    return dataclasses.field(default=default, metadata={"range": Range(low, high, whole, live=True)})


def fixed(default: Any = MISSING, low: float = -_LARGEST, high: float = _LARGEST, *, whole: bool = False) -> Any:
    """A numeric field that is settled when the net is built."""
    return dataclasses.field(default=default, metadata={"range": Range(low, high, whole)})


@dataclass(frozen=True, kw_only=True)
class Overrider:
    """A differentiable transform in front of a parameter, an activation or a gradient.

    An overrider is a value: it holds no state, so one may serve many tensors. A subclass is a frozen dataclass that
    defines `apply`, and `slots` and `update` if it has state.

    Args:
        enable: While False, the tensor passes unchanged.
        should_update: While False, updates leave the state as it is.
    """

    enable: bool = True
    should_update: bool = True

    kinds: ClassVar[tuple[Kind, ...]] = KINDS
    """What it can stand in front of."""
    elementwise: ClassVar[bool] = False
    """Whether each result depends on one element alone, so that `export` may remove channels around it."""
    stem: ClassVar[str] = ""
    """What it is called in the names of its state, if not its class's name in lower case."""

    def __init_subclass__(cls, abstract: bool = False) -> None:
        taken = OVERRIDERS.get(cls.__name__)
        if taken is not None and taken.__module__ != cls.__module__:
            raise ArgumentError(f"An overrider named {cls.__name__} exists already, in {taken.__module__}.")
        if not abstract:
            OVERRIDERS[cls.__name__] = cls

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            what, value = f"{field.name} of {type(self).__name__}", getattr(self, field.name)
            if isinstance(field.default, bool):
                if not isinstance(value, bool | np.bool_):
                    raise ArgumentError(f"{what} must be True or False, not {value!r}.")
                object.__setattr__(self, field.name, bool(value))
            elif "range" in field.metadata and not (value is None and field.default is None):
                object.__setattr__(self, field.name, field.metadata["range"].checked(what, value))

    def apply(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        """The overridden tensor, written over `netbuilder.graph`."""
        raise NotImplementedError(f"{type(self).__name__} must define apply(self, x, site).")

    def slots(self, shape: tuple[int, ...], site: Site[Any]) -> dict[str, Slot]:
        """The state for a tensor of this shape. An activation's shape is given as its number of channels, if known."""
        return {}

    def update(self, x: np.ndarray, site: Site[np.ndarray]) -> None:
        """Assign new values to slots, given the tensor that `apply` would receive."""

    def measures(self, kind: Kind) -> bool:
        """Whether `update` looks at `x`."""
        return type(self).update is not Overrider.update

    def waits(self, kind: Kind) -> bool:
        """Whether it has no effect before its first update."""
        return False

    @property
    def has_penalty(self) -> bool:
        return False

    def penalty(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        """What it adds to the loss, if it `has_penalty`."""
        raise NotImplementedError(f"{type(self).__name__} has a penalty, so it must define penalty(self, x, site).")

    def bits(self, site: Site[Tensor]) -> Tensor:
        """How many bits each element of the result needs."""
        return g.constant(32.0)

    def unit(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        """A scale for each channel, of which the results are whole multiples; 1 if there is none."""
        return g.constant(1, x.dtype)

    def parts(self) -> dict[str, Overrider]:
        """The overriders that this one wraps."""
        return {}

    def transform(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        """`apply`, while it is switched on."""
        return g.where(site.enabled, self.apply(x, site), x)

    def stored_bits(self, site: Site[Tensor]) -> Tensor:
        """`bits`, while it has an effect."""
        waiting = ~site.updated & self.waits(site.kind)
        return g.where(site.enabled & ~waiting, self.bits(site).astype(np.float32), 32)

    def refresh(self, x: np.ndarray, site: Site[np.ndarray]) -> None:
        """`update`, unless it is switched off or held."""
        if site["enable"] and site["should_update"]:
            self.update(x, site)
            site["updated"] = 1

    def own_settings(self) -> dict[str, float]:
        """The fields that live in the model's state, with their first values."""
        live = [f.name for f in dataclasses.fields(self) if "range" in f.metadata and f.metadata["range"].live]
        return {name: getattr(self, name) for name in ("enable", "should_update", *live)}

    def check_change(self, changes: Mapping[str, Any]) -> None:
        """Refuse settings that the state made for this overrider cannot follow."""
        dataclasses.replace(self, **changes)


def walk(overrider: Overrider, prefix: str = "") -> Iterator[tuple[str, Overrider]]:
    """An overrider and all that it wraps, each with the prefix of its names."""
    yield prefix, overrider
    for name, part in overrider.parts().items():
        yield from walk(part, f"{prefix}{name}.")


def all_settings(overrider: Overrider) -> dict[str, float]:
    """The first values of all scalar state."""
    return {
        prefix + name: float(value)
        for prefix, part in walk(overrider)
        for name, value in {**part.own_settings(), "updated": 0}.items()
    }


def all_slots(overrider: Overrider, shape: tuple[int, ...], site: Site[Any]) -> dict[str, Slot]:
    return {prefix + name: slot for prefix, part in walk(overrider) for name, slot in part.slots(shape, site).items()}


def to_plain(value: Any) -> Any:
    """An overrider as what JSON can hold."""
    if isinstance(value, Overrider):
        fields = {field.name: to_plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"type": type(value).__name__, **fields}
    return [to_plain(each) for each in value] if isinstance(value, list | tuple) else value


def from_plain(value: Any) -> Any:
    """The inverse of `to_plain`. It only looks names up, and imports nothing."""
    if isinstance(value, dict):
        name = str(value.get("type"))
        if name not in OVERRIDERS:
            hint = did_you_mean(name, OVERRIDERS) or " If it is your own, import its module first."
            raise ArgumentError(f"There is no overrider {name!r}.{hint}")
        return OVERRIDERS[name](**{key: from_plain(each) for key, each in value.items() if key != "type"})
    return tuple(from_plain(each) for each in value) if isinstance(value, list) else value
