"""One call of one operator, with inputs that are the same on every machine."""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple

import numpy as np


class Draw(NamedTuple):
    """A float32 array that is drawn when the case runs."""

    low: float
    high: float
    shape: tuple[int, ...]


# Caffe2 gives each of tied maxima the whole gradient.
TIED: dict[str, Any] = {"smooth": False, "differs": "gradients"}


def real(*shape: int) -> Draw:
    return Draw(-2.0, 2.0, shape)


def positive(*shape: int) -> Draw:
    return Draw(0.3, 2.0, shape)


def unit(*shape: int) -> Draw:
    return Draw(0.05, 0.95, shape)


def f32(values: Any) -> np.ndarray:
    return np.array(values, np.float32)


def i32(values: Any) -> np.ndarray:
    return np.array(values, np.int32)


def i64(values: Any) -> np.ndarray:
    return np.array(values, np.int64)


def flags(values: Any) -> np.ndarray:
    return np.array(values, bool)


def texts(*values: str) -> np.ndarray:
    return np.array([value.encode() for value in values], object)


def seed_for(shape: tuple[int, ...], position: int) -> np.ndarray:
    """The gradient that is fed into output number `position`."""
    return np.asarray(np.random.RandomState(position).uniform(0.5, 1.5, shape), np.float32)


class Case:
    """An operator, its inputs and its arguments.

    outputs: how many outputs to name.
    in_place: output position to the position of the input that it overwrites.
    seeded: the outputs that receive a gradient.
    smooth: False where finite differences are no oracle: at a kink, or where the gradient is a convention.
    differs: "gradients" or "outputs", where Caffe2's are wrong and ours are not. docs/porting.md lists these.
    random: the values are drawn, so only shapes and types can be compared.
    """

    def __init__(
        self,
        operator: str,
        *inputs: Draw | np.ndarray,
        outputs: int = 1,
        in_place: dict[int, int] | None = None,
        seeded: tuple[int, ...] = (0,),
        smooth: bool = True,
        differs: str = "",
        random: bool = False,
        **arguments: Any,
    ) -> None:
        self.operator, self.arguments, self._inputs = operator, arguments, inputs
        self.seeded, self.smooth, self.differs, self.random = seeded, smooth, differs, random
        self.input_names = [f"in{i}" for i in range(len(inputs))]
        self.output_names = [f"in{in_place[i]}" if i in (in_place or {}) else f"out{i}" for i in range(outputs)]

    def inputs(self) -> list[np.ndarray]:
        generator = np.random.RandomState(zlib.crc32(self.operator.encode()))
        return [
            np.asarray(generator.uniform(*given), np.float32) if isinstance(given, Draw) else given.copy()
            for given in self._inputs
        ]

    @property
    def id(self) -> str:
        """A readable name that changes whenever the case does, so a stale record cannot match."""
        shapes = ",".join("x".join(map(str, given.shape)) or "scalar" for given in self._inputs)
        arguments = "".join(f",{name}={value}" for name, value in self.arguments.items()).replace(" ", "")
        data = [given if isinstance(given, Draw) else (given.dtype.name, given.tolist()) for given in self._inputs]
        digest = zlib.crc32(repr((data, arguments, self.output_names, self.seeded)).encode())
        return f"{self.operator}({(shapes + arguments).strip(',')[:70]})-{digest:08x}"
