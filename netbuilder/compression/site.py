"""What an overrider sees of the one tensor that it stands in front of."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from netbuilder import graph as g
from netbuilder.graph import Tensor

Kind = Literal["parameter", "activation", "gradient"]
KINDS: tuple[Kind, ...] = ("parameter", "activation", "gradient")

Value = TypeVar("Value", Tensor, np.ndarray)


@dataclass(frozen=True)
class Slot:
    """An array of an overrider's state. One that is `trained` gets the optimizer of the parameter that it serves.

    Attributes:
        spread: It starts uniformly random, up to so far from `fill`.
        tag: For a trained slot: its only tag, by which alone it then gets its optimizer.
    """

    shape: tuple[int, ...] = ()
    fill: float = 0.0
    trained: bool = False
    spread: float = 0.0
    tag: str | None = None


@dataclass(frozen=True)
class Site(Generic[Value]):
    """An overrider's settings and slots, as `site[name]`: tensors in `apply`, and arrays to assign in `update`.

    Attributes:
        name: The parameter or the layer.
        axis: The axis of the output channels. For the input of a layer, the first axis of its features.
        noise: While training, gives uniform numbers of a shape, new at each step.
        peers: In `update`, the state that all overriders of this class had before it.
    """

    name: str
    kind: Kind
    axis: int = 0
    values: dict[str, Value] = dataclasses.field(default_factory=dict)
    prefix: str = ""
    noise: Callable[[tuple[int, ...]], Tensor] | None = None
    peers: Sequence[tuple[Any, Site[np.ndarray]]] = ()

    def __getitem__(self, name: str) -> Value:
        return self.values[self.prefix + name]

    def __setitem__(self: Site[np.ndarray], name: str, value: Any) -> None:
        held = self[name]
        self.values[self.prefix + name] = np.broadcast_to(value, held.shape).astype(held.dtype)

    @property
    def enabled(self) -> Value:
        return self["enable"] > 0

    @property
    def updated(self) -> Value:
        """Whether an update has run."""
        return self["updated"] > 0

    def part(self, name: str) -> Site[Value]:
        """The site of a wrapped overrider."""
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def number(self: Site[np.ndarray], name: str) -> float:
        """A setting as the decimal that was given, and not as the float32 nearest to it."""
        return float(str(np.float32(self[name])))

    def whole_axes(self, ndim: int) -> tuple[int, ...]:
        """The axes of a statistic of the whole tensor. No sample's result may depend on the rest of its batch."""
        return tuple(range(self.kind == "activation", ndim))

    def channel_axes(self, ndim: int) -> tuple[int, ...]:
        """The axes of a statistic of one channel. A vector, and one sample of an activation, count as one channel."""
        if self.kind == "activation" or ndim < 2:
            return self.whole_axes(ndim)
        return tuple(axis for axis in range(ndim) if axis != self.axis % ndim)

    def channel_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape in which one value for each channel broadcasts against `shape`."""
        return tuple(size if axis == self.axis % len(shape) else 1 for axis, size in enumerate(shape))

    def evaluate(
        self: Site[np.ndarray], function: Callable[[Tensor, Site[Tensor]], Tensor], x: np.ndarray
    ) -> np.ndarray:
        """The value of `function(x, site)`, which is written over tensors, with the present state."""
        tensors = {
            name: g.constant(value, x.dtype if x.dtype == np.float64 else np.float32)
            for name, value in self.values.items()
        }
        return g.evaluate([function(g.constant(x), Site(self.name, self.kind, self.axis, tensors, self.prefix))])[0]
