"""Layers as plain descriptions. An engine supports one by having a method named after its `kind`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

Arrays = dict[str, np.ndarray]


def uniform(rng: np.random.Generator, shape: tuple[int, ...], bound: float) -> np.ndarray:
    """Values within ±bound, made in place so that no temporary counts towards the peak memory."""
    values = rng.random(shape, np.float32)
    values -= 0.5
    values *= 2 * bound
    return values


@dataclass(frozen=True)
class Layer:
    """The output blob is `name`, and the parameters have Caffe2's names and layouts."""

    kind: ClassVar[str]
    name: str

    def parameters(self, rng: np.random.Generator) -> Arrays:
        """The values from which every engine starts."""
        return {}

    def multiply_adds(self) -> int:
        """Of the matrix products in the forward pass, for one row."""
        return 0

    def training_multiply_adds(self) -> int:
        """Of the forward pass and the gradients of the input and the weights."""
        return 3 * self.multiply_adds()

    def children(self) -> Sequence[Layer]:
        return ()


@dataclass(frozen=True)
class Dense(Layer):
    """A fully connected layer, which flattens each row first."""

    kind = "dense"
    inputs: int
    units: int

    def parameters(self, rng: np.random.Generator) -> Arrays:
        weight = uniform(rng, (self.units, self.inputs), math.sqrt(3 / self.inputs))
        return {f"{self.name}_w": weight, f"{self.name}_b": np.zeros(self.units, np.float32)}

    def multiply_adds(self) -> int:
        return self.inputs * self.units


@dataclass(frozen=True)
class Conv(Layer):
    """A square convolution whose output is `side` by `side`."""

    kind = "conv"
    inputs: int
    channels: int
    kernel: int
    side: int
    stride: int = 1
    pad: int = 0
    bias: bool = True
    groups: int = 1

    def parameters(self, rng: np.random.Generator) -> Arrays:
        shape = (self.channels, self.inputs // self.groups, self.kernel, self.kernel)
        weight = {f"{self.name}_w": uniform(rng, shape, math.sqrt(3 / math.prod(shape[1:])))}
        return {**weight, f"{self.name}_b": np.zeros(self.channels, np.float32)} if self.bias else weight

    def multiply_adds(self) -> int:
        return self.inputs // self.groups * self.channels * (self.kernel * self.side) ** 2


@dataclass(frozen=True)
class BatchNorm(Layer):
    kind = "batch_norm"
    channels: int

    def parameters(self, rng: np.random.Generator) -> Arrays:
        ones = np.ones(self.channels, np.float32)
        return {f"{self.name}_s": ones, f"{self.name}_b": np.zeros_like(ones)}


class Relu(Layer):
    kind = "relu"


class Relu6(Layer):
    kind = "relu6"


class Tanh(Layer):
    kind = "tanh"


class MaxPool(Layer):
    """Windows of 2 by 2 that do not overlap."""

    kind = "max_pool"


class OverlappingMaxPool(Layer):
    """Windows of 3 by 3 at stride 2, with padding."""

    kind = "overlapping_max_pool"


class GlobalAveragePool(Layer):
    kind = "global_average_pool"


@dataclass(frozen=True)
class Residual(Layer):
    """`body(x) + shortcut(x)`; an empty shortcut is the identity."""

    kind = "residual"
    body: tuple[Layer, ...]
    shortcut: tuple[Layer, ...] = ()

    def children(self) -> Sequence[Layer]:
        return self.body + self.shortcut


@dataclass(frozen=True)
class EmbeddingBags(Layer):
    """For each table `t`, the sum of the rows in the input `ids{t}`; the sums are concatenated."""

    kind = "embedding_bags"
    tables: int
    rows: int
    width: int

    def parameters(self, rng: np.random.Generator) -> Arrays:
        return {f"{self.name}{table}": uniform(rng, (self.rows, self.width), 0.1) for table in range(self.tables)}


def walk(layers: Sequence[Layer]) -> Iterator[Layer]:
    """Every layer, nested ones included."""
    for layer in layers:
        yield layer
        yield from walk(layer.children())
