"""The nets that are timed. A workload is a function whose arguments are the sizes that may be varied."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.layers import (
    Arrays,
    BatchNorm,
    Conv,
    Dense,
    EmbeddingBags,
    GlobalAveragePool,
    Layer,
    MaxPool,
    Relu,
    Residual,
    Tanh,
    uniform,
    walk,
)
from benchmarks.sequence_layers import Embedding, LayerNorm, Lstm, TokenLogits, TransformerBlock

MOMENTUM = 0.9
ADAGRAD_EPSILON = 1e-4


@dataclass(frozen=True)
class Input:
    """One row of an input: floats, or integers drawn from `values`."""

    shape: tuple[int, ...] = ()
    values: range | None = None

    def draw(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        if self.values is None:
            return uniform(rng, (rows, *self.shape), 1.0)
        return rng.integers(self.values.start, self.values.stop, (rows, *self.shape), np.int32)


@dataclass(frozen=True)
class Workload:
    """A net from the input `data` to logits, trained on softmax cross-entropy with the input `label`."""

    inputs: Mapping[str, Input]
    layers: Sequence[Layer]
    optimizer: str  # "adam", "momentum" or "adagrad"
    rate: float
    batch: int
    steps: int  # in an epoch

    def parameters(self) -> Arrays:
        rng = np.random.default_rng(0)
        return {name: value for layer in walk(self.layers) for name, value in layer.parameters(rng).items()}

    def data(self) -> Arrays:
        rng = np.random.default_rng(1)
        return {name: spec.draw(rng, self.batch * self.steps) for name, spec in self.inputs.items()}

    def batches(self, data: Mapping) -> list[dict]:
        """An epoch's batches, as slices of any library's arrays."""
        starts = range(0, self.batch * self.steps, self.batch)
        return [{name: array[start : start + self.batch] for name, array in data.items()} for start in starts]

    @property
    def flops(self) -> int:
        """Of one step's matrix products: forward, and two gradients, of which the data needs none."""
        total = sum(layer.multiply_adds() for layer in walk(self.layers))
        return 2 * self.batch * (3 * total - self.layers[0].multiply_adds())

    @property
    def is_sparse(self) -> bool:
        return any(isinstance(layer, EmbeddingBags) for layer in walk(self.layers))


def _perceptron(sizes: Sequence[int], activation: type[Layer]) -> list[Layer]:
    layers: list[Layer] = []
    for index in range(1, len(sizes)):
        layers += [Dense(f"fc{index}", sizes[index - 1], sizes[index]), activation(f"hidden{index}")]
    return layers[:-1]


def _labelled(shape: tuple[int, ...], classes: int) -> dict[str, Input]:
    return {"data": Input(shape), "label": Input(values=range(classes))}


def tiny(units: int = 64, depth: int = 2) -> Workload:
    layers = _perceptron([16, *[units] * depth, 4], Tanh)
    return Workload(_labelled((16,), 4), layers, "adam", rate=1e-3, batch=32, steps=256)


def mlp(units: int = 256, depth: int = 2) -> Workload:
    layers = _perceptron([784, units, *[max(units // 2, 1)] * (depth - 1), 10], Relu)
    return Workload(_labelled((784,), 10), layers, "adam", rate=1e-4, batch=128, steps=32)


def wide(units: int = 1024, depth: int = 2) -> Workload:
    layers = _perceptron([units, *[units] * depth, 10], Relu)
    return Workload(_labelled((units,), 10), layers, "momentum", rate=1e-2, batch=256, steps=8)


def lenet(channels: int = 20, units: int = 500) -> Workload:
    second = channels * 5 // 2
    layers = [
        *(Conv("conv1", 1, channels, kernel=5, side=24), MaxPool("pool1")),
        *(Conv("conv2", channels, second, kernel=5, side=8), MaxPool("pool2")),
        *_perceptron([second * 4 * 4, units, 10], Relu),
    ]
    return Workload(_labelled((1, 28, 28), 10), layers, "momentum", rate=1e-3, batch=64, steps=8)


def _normalised_conv(name: str, inputs: int, channels: int, kernel: int, side: int, stride: int) -> tuple[Layer, ...]:
    conv = Conv(name, inputs, channels, kernel, side, stride, pad=kernel // 2, bias=False)
    return conv, BatchNorm(f"{name}_bn", channels)


def _basic_block(name: str, inputs: int, side: int, stride: int) -> tuple[Layer, ...]:
    channels = inputs * stride
    body = (
        *_normalised_conv(f"{name}_conv1", inputs, channels, 3, side, stride),
        Relu(f"{name}_relu1"),
        *_normalised_conv(f"{name}_conv2", channels, channels, 3, side, 1),
    )
    shortcut = _normalised_conv(f"{name}_shortcut", inputs, channels, 1, side, stride) if stride > 1 else ()
    return Residual(name, body, shortcut), Relu(f"{name}_relu2")


def resnet(channels: int = 16) -> Workload:
    layers = [
        *_normalised_conv("stem", 3, channels, 3, side=32, stride=1),
        Relu("stem_relu"),
        *_basic_block("block1", channels, side=32, stride=1),
        *_basic_block("block2", channels, side=16, stride=2),
        *_basic_block("block3", 2 * channels, side=8, stride=2),
        GlobalAveragePool("pool"),
        Dense("fc", 4 * channels, 10),
    ]
    return Workload(_labelled((3, 32, 32), 10), layers, "momentum", rate=1e-2, batch=64, steps=3)


def recsys(units: int = 128, table_rows: int = 100_000) -> Workload:
    bags, bag_size = EmbeddingBags("table", tables=8, rows=table_rows, width=32), 10
    inputs = {f"ids{table}": Input((bag_size,), range(table_rows)) for table in range(bags.tables)}
    inputs.update(lengths=Input(values=range(bag_size, bag_size + 1)), label=Input(values=range(2)))
    layers = [bags, *_perceptron([bags.tables * bags.width, units, 2], Relu)]
    return Workload(inputs, layers, "adagrad", rate=1e-2, batch=256, steps=32)


def _tokens(length: int, count: int) -> dict[str, Input]:
    return dict.fromkeys(("data", "label"), Input((length,), range(count)))


def lstm(units: int = 128, depth: int = 2) -> Workload:
    """The model of examples/char_lstm.py."""
    length, alphabet, width = 32, 128, 64
    layers = [
        Embedding("embedding", alphabet, width, length),
        Lstm("lstm", width, units, depth, length),
        TokenLogits("logits", units, alphabet, length),
    ]
    return Workload(_tokens(length, alphabet), layers, "adam", rate=3e-3, batch=32, steps=8)


def transformer(units: int = 128, depth: int = 2) -> Workload:
    """The model of examples/transformer.py."""
    length, tokens, heads = 64, 64, 4 if units % 4 == 0 else 1
    layers = [
        Embedding("embedding", tokens, units, length, has_positions=True),
        *(TransformerBlock(f"block{number}", units, heads, length) for number in range(depth)),
        LayerNorm("norm", units),
        TokenLogits("logits", units, tokens, length),
    ]
    return Workload(_tokens(length, tokens), layers, "adam", rate=1e-3, batch=16, steps=8)


WORKLOADS: dict[str, Callable[..., Workload]] = {
    build.__name__: build for build in (tiny, mlp, wide, lenet, resnet, recsys, lstm, transformer)
}


def sizes_of(name: str) -> list[str]:
    """The sizes of a workload that may be varied."""
    return ["batch", "steps", *inspect.signature(WORKLOADS[name]).parameters]


def make_workload(name: str, sizes: Mapping[str, int]) -> Workload:
    """A workload, or a neighbour of it."""
    shared = {key: size for key, size in sizes.items() if key in ("batch", "steps")}
    own = {key: size for key, size in sizes.items() if key not in shared}
    return replace(WORKLOADS[name](**own), **shared)  # type: ignore[arg-type]
