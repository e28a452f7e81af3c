"""The layers of BERT, the vision transformer and Llama, as the `transformers` package defines them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.layers import Arrays, Conv, Dense, Layer, uniform
from benchmarks.sequence_layers import LayerNorm, dense_parameters

RMS_EPSILON = 1e-6
ADAPTED = ("q", "v")
ADAPTER_SCALE = 2.0


@dataclass(frozen=True)
class Patches(Layer):
    """An image becomes a learned first token and one for each patch, with a learned row for each place added."""

    kind = "patches"
    conv: Conv

    @property
    def length(self) -> int:
        return 1 + self.conv.side**2

    def parameters(self, rng: np.random.Generator) -> Arrays:
        shapes = {"first": (1, 1, self.conv.channels), "positions": (self.length, self.conv.channels)}
        return {name: uniform(rng, shape, 0.5) for name, shape in shapes.items()}

    def children(self) -> Sequence[Layer]:
        return [self.conv]


class FirstToken(Layer):
    kind = "first_token"


@dataclass(frozen=True)
class EncoderBlock(Layer):
    """Attention to all tokens, then a perceptron with GELU. It normalizes their inputs, or else the residual sums.

    With a `rank`, the weights of the queries and the values are w + ADAPTER_SCALE * lora_b @ lora_a.
    Of the block that `is_last`, the net reads one token. Only the work that this needs is counted.
    """

    kind = "encoder_block"
    units: int
    heads: int
    length: int
    normalizes_inputs: bool
    is_last: bool
    rank: int = 0

    def _dense(self) -> list[Dense]:
        sizes = {"q": (1, 1), "k": (1, 1), "v": (1, 1), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        return [Dense(f"{self.name}_{name}", a * self.units, b * self.units) for name, (a, b) in sizes.items()]

    def parameters(self, rng: np.random.Generator) -> Arrays:
        arrays = dense_parameters(self._dense(), rng)
        for name in ADAPTED if self.rank else ():
            arrays[f"{self.name}_{name}_lora_a"] = uniform(rng, (self.rank, self.units), self.units**-0.5)
            arrays[f"{self.name}_{name}_lora_b"] = np.zeros((self.units, self.rank), np.float32)
        return arrays

    def _weight_multiply_adds(self) -> int:
        keys_and_values = 2 * self.units**2
        others = sum(layer.multiply_adds() for layer in self._dense()) - keys_and_values
        return self.length * keys_and_values + self._queries * others

    @property
    def _queries(self) -> int:
        return 1 if self.is_last else self.length

    def multiply_adds(self) -> int:
        return self._weight_multiply_adds() + 2 * self.length * self.units * (self._queries + len(ADAPTED) * self.rank)

    def training_multiply_adds(self) -> int:
        return super().training_multiply_adds() - bool(self.rank) * self._weight_multiply_adds()

    def children(self) -> Sequence[LayerNorm]:
        return [LayerNorm(f"{self.name}_norm{number}", self.units) for number in (1, 2)]


@dataclass(frozen=True)
class RmsNorm(Layer):
    kind = "rms_norm"
    units: int

    def parameters(self, rng: np.random.Generator) -> Arrays:
        return {f"{self.name}_scale": np.ones(self.units, np.float32)}


@dataclass(frozen=True)
class LlamaBlock(Layer):
    """Causal attention with rotary positions, then a gated perceptron without biases. RMS norms come before both."""

    kind = "llama_block"
    units: int
    heads: int
    hidden: int
    length: int

    def _dense(self) -> list[Dense]:
        sizes = {f"attention_{name}": (self.units, self.units) for name in ("q", "k", "v", "out")}
        sizes.update(gate=(self.units, self.hidden), up=(self.units, self.hidden), down=(self.hidden, self.units))
        return [Dense(f"{self.name}_{name}", *pair) for name, pair in sizes.items()]

    def parameters(self, rng: np.random.Generator) -> Arrays:
        arrays = dense_parameters(self._dense(), rng)
        return {name: value for name, value in arrays.items() if name.endswith("_w") or "_attention_" in name}

    def multiply_adds(self) -> int:
        return self.length * (sum(layer.multiply_adds() for layer in self._dense()) + self.length * self.units)

    def children(self) -> Sequence[RmsNorm]:
        return [RmsNorm(f"{self.name}_norm{number}", self.units) for number in (1, 2)]
