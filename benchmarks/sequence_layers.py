"""Layers over rows of tokens. Between them, a value has the shape (batch, length, features)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.layers import Arrays, Dense, Layer, uniform

NORM_EPSILON = 1e-4


def dense_parameters(layers: Sequence[Dense], rng: np.random.Generator) -> Arrays:
    return {name: value for layer in layers for name, value in layer.parameters(rng).items()}


@dataclass(frozen=True)
class Embedding(Layer):
    """A row for each token, with a dense gradient. With `has_positions`, a learned row for each place is added."""

    kind = "embedding"
    tokens: int
    width: int
    length: int
    has_positions: bool = False
    is_cut: bool = False  # whether rows may be shorter than `length`

    def parameters(self, rng: np.random.Generator) -> Arrays:
        table = {f"{self.name}_w": uniform(rng, (self.tokens, self.width), 0.5)}
        return {**table, "positions": uniform(rng, (self.length, self.width), 0.5)} if self.has_positions else table


@dataclass(frozen=True)
class Lstm(Layer):
    """`depth` layers whose states start at zero."""

    kind = "lstm"
    inputs: int
    units: int
    depth: int
    length: int

    def projections(self) -> list[tuple[str, str]]:
        """For each layer, the names of what projects its input and its hidden state."""
        scopes = [f"{self.name}/layer_{number}" for number in range(self.depth)] if self.depth > 1 else [self.name]
        return [(f"{scope if number else self.name}/i2h", f"{scope}/gates_t") for number, scope in enumerate(scopes)]

    def _dense(self) -> list[Dense]:
        names = [name for pair in self.projections() for name in pair]
        return [Dense(name, self.units if place else self.inputs, 4 * self.units) for place, name in enumerate(names)]

    def parameters(self, rng: np.random.Generator) -> Arrays:
        return dense_parameters(self._dense(), rng)

    def multiply_adds(self) -> int:
        return self.length * sum(layer.multiply_adds() for layer in self._dense())


@dataclass(frozen=True)
class LayerNorm(Layer):
    kind = "layer_norm"
    units: int

    def parameters(self, rng: np.random.Generator) -> Arrays:
        ones = np.ones(self.units, np.float32)
        return {f"{self.name}_scale": ones, f"{self.name}_bias": np.zeros_like(ones)}


@dataclass(frozen=True)
class TransformerBlock(Layer):
    """Causal attention, then a perceptron with GELU. Each normalizes its input, and adds its output to it.

    Only the unmasked half of the attention's products counts.
    """

    kind = "transformer_block"
    units: int
    heads: int
    length: int

    def _dense(self) -> list[Dense]:
        sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        return [Dense(f"{self.name}_{name}", a * self.units, b * self.units) for name, (a, b) in sizes.items()]

    def parameters(self, rng: np.random.Generator) -> Arrays:
        return dense_parameters(self._dense(), rng)

    def multiply_adds(self) -> int:
        return self.length * (sum(layer.multiply_adds() for layer in self._dense()) + self.length * self.units)

    def children(self) -> Sequence[LayerNorm]:
        return [LayerNorm(f"{self.name}_norm{number}", self.units) for number in (1, 2)]


@dataclass(frozen=True)
class TokenLogits(Dense):
    """A fully connected layer that gives one row for each token of the batch."""

    kind = "token_logits"
    length: int

    def multiply_adds(self) -> int:
        return self.length * super().multiply_adds()
