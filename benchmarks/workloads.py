"""The nets that are timed. A workload is a function whose arguments are the sizes that may be varied."""

from __future__ import annotations

import fnmatch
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
    OverlappingMaxPool,
    Relu,
    Relu6,
    Residual,
    Tanh,
    uniform,
    walk,
)
from benchmarks.sequence_layers import Embedding, LayerNorm, Lstm, TokenLogits, TransformerBlock
from benchmarks.transformer_layers import EncoderBlock, FirstToken, LlamaBlock, Patches, RmsNorm

MOMENTUM = 0.9
WEIGHT_DECAY = 0.01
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
    optimizer: str  # "adam", "adamw", "momentum" or "adagrad"
    rate: float
    batch: int
    steps: int  # in an epoch
    trained: Sequence[str] = ("*",)  # globs; the other parameters are frozen
    cuts: Sequence[tuple[int, int | None]] = ()  # if sizes change: the rows and the length to keep of each batch

    def trains(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self.trained)

    def parameters(self) -> Arrays:
        rng = np.random.default_rng(0)
        return {name: value for layer in walk(self.layers) for name, value in layer.parameters(rng).items()}

    def data(self) -> Arrays:
        rng = np.random.default_rng(1)
        return {name: spec.draw(rng, self.batch * self.steps) for name, spec in self.inputs.items()}

    def batches(self, data: Mapping) -> list[dict]:
        """An epoch's batches, as slices of any library's arrays."""
        starts = range(0, self.batch * self.steps, self.batch)
        batches = [{name: array[start : start + self.batch] for name, array in data.items()} for start in starts]
        for batch, (rows, length) in zip(batches, self.cuts, strict=False):
            batch.update({name: x[:rows, :length] if x.ndim > 1 else x[:rows] for name, x in batch.items()})
        return batches

    @property
    def flops(self) -> int:
        """Of one step's matrix products: forward, and two gradients, of which the data needs none."""
        total = sum(layer.training_multiply_adds() for layer in walk(self.layers))
        return 2 * self.batch * (total - self.layers[0].multiply_adds())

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


def _normalised_conv(
    name: str, inputs: int, channels: int, kernel: int, side: int, stride: int = 1, groups: int = 1
) -> tuple[Layer, ...]:
    conv = Conv(name, inputs, channels, kernel, side, stride, pad=kernel // 2, bias=False, groups=groups)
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
    """A two-layer LSTM on characters, from `rnn_cell`."""
    length, alphabet, width = 32, 128, 64
    layers = [
        Embedding("embedding", alphabet, width, length),
        Lstm("lstm", width, units, depth, length),
        TokenLogits("logits", units, alphabet, length),
    ]
    return Workload(_tokens(length, alphabet), layers, "adam", rate=3e-3, batch=32, steps=8)


def _heads(units: int, size: int) -> int:
    """As many as have about `size` units each, and an even number of them if that can be."""
    return max(count for count in range(1, max(1, units // size) + 1) if count == 1 or not units % (2 * count))


def transformer(units: int = 128, depth: int = 2, length: int = 64) -> Workload:
    """A small causal transformer, spelt out in operators."""
    tokens, heads = 64, 4 if units % 4 == 0 else 1
    layers = [
        Embedding("embedding", tokens, units, length, has_positions=True),
        *(TransformerBlock(f"block{number}", units, heads, length) for number in range(depth)),
        LayerNorm("norm", units),
        TokenLogits("logits", units, tokens, length),
    ]
    return Workload(_tokens(length, tokens), layers, "adam", rate=1e-3, batch=16, steps=8)


def long(units: int = 128, depth: int = 2, length: int = 1024) -> Workload:
    return replace(transformer(units, depth, length), optimizer="adamw", batch=2, steps=4)


def gpt(units: int = 192, depth: int = 4, length: int = 128, words: int = 4096) -> Workload:
    layers = [
        Embedding("embedding", words, units, length),
        *(LlamaBlock(f"block{number}", units, _heads(units, 32), units * 8 // 3, length) for number in range(depth)),
        RmsNorm("norm", units),
        TokenLogits("logits", units, words, length),
    ]
    return Workload(_tokens(length, words), layers, "adamw", rate=1e-3, batch=16, steps=4)


def vit(units: int = 192, depth: int = 4, side: int = 32) -> Workload:
    patches = Patches("patches", Conv("projection", 3, units, kernel=4, side=side // 4, stride=4))
    layers = [
        patches,
        *(
            EncoderBlock(f"block{i}", units, _heads(units, 64), patches.length, True, i == depth - 1)
            for i in range(depth)
        ),
        *(LayerNorm("norm", units), FirstToken("token"), Dense("fc", units, 10)),
    ]
    return Workload(_labelled((3, side, side), 10), layers, "adamw", rate=1e-5, batch=32, steps=4)


def _bert(units: int, depth: int, length: int, words: int, rank: int) -> Workload:
    layers = [
        *(Embedding("embedding", words, units, length, has_positions=True), LayerNorm("norm", units)),
        *(
            EncoderBlock(f"block{i}", units, _heads(units, 32), length, False, i == depth - 1, rank)
            for i in range(depth)
        ),
        *(FirstToken("token"), *_perceptron([units, units, 2], Tanh)),
    ]
    inputs = {"data": Input((length,), range(words)), "label": Input(values=range(2))}
    return Workload(inputs, layers, "adamw", rate=1e-5, batch=16, steps=4)


def minilm(units: int = 384, depth: int = 6, length: int = 64, words: int = 30522) -> Workload:
    return _bert(units, depth, length, words, rank=0)


def lora(units: int = 384, depth: int = 6, length: int = 64, words: int = 30522, rank: int = 8) -> Workload:
    """`minilm`, of which only the adapters and the classifier learn."""
    return replace(_bert(units, depth, length, words, rank), rate=1e-4, trained=("*_lora_?", "fc2_?"))


def _inverted_block(name: str, inputs: int, channels: int, side: int, stride: int, growth: int) -> tuple[Layer, ...]:
    """`side` is that of its input."""
    inner, smaller = inputs * growth, -(-side // stride)
    widening = (*_normalised_conv(f"{name}_expand", inputs, inner, 1, side), Relu6(f"{name}_relu1"))
    body = (
        *(widening if growth > 1 else ()),
        *_normalised_conv(f"{name}_depthwise", inner, inner, 3, smaller, stride, groups=inner),
        Relu6(f"{name}_relu2"),
        *_normalised_conv(f"{name}_project", inner, channels, 1, smaller),
    )
    return (Residual(name, body),) if stride == 1 and inputs == channels else body


def mobilenet(channels: int = 32, side: int = 96) -> Workload:
    """MobileNetV2; `channels` are those of its stem, and the others follow."""
    inputs, side = _labelled((3, side, side), 10), -(-side // 2)
    layers, width = [*_normalised_conv("stem", 3, channels, 3, side, stride=2), Relu6("stem_relu")], channels
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for stage, (outputs, repeats, first_stride) in enumerate(stages):
        for number, stride in enumerate([first_stride] + [1] * (repeats - 1)):
            wider = max(1, outputs * channels // 32)
            layers += _inverted_block(f"block{stage}_{number}", width, wider, side, stride, 6 if stage else 1)
            width, side = wider, -(-side // stride)
    layers += [*_normalised_conv("head", width, 40 * channels, 1, side), Relu6("head_relu")]
    layers += [GlobalAveragePool("pool"), Dense("fc", 40 * channels, 10)]
    return Workload(inputs, layers, "adamw", rate=1e-5, batch=16, steps=4)


def resnet18(channels: int = 64, side: int = 128) -> Workload:
    inputs, side = _labelled((3, side, side), 10), -(-side // 2)
    layers = [*_normalised_conv("stem", 3, channels, 7, side, stride=2), Relu("stem_relu"), OverlappingMaxPool("max")]
    side = -(-side // 2)
    for number, stride in enumerate([1, 1, 2, 1, 2, 1, 2, 1]):
        side = -(-side // stride)
        layers += _basic_block(f"block{number}", channels, side, stride)
        channels *= stride
    layers += [GlobalAveragePool("pool"), Dense("fc", channels, 10)]
    return Workload(inputs, layers, "adamw", rate=1e-5, batch=16, steps=4)


def _at_sizes(workload: Workload, cuts: Sequence[tuple[int, int | None]]) -> Workload:
    """In random order."""
    order = np.random.default_rng(2).permutation(len(cuts))
    layers = [replace(x, is_cut=True) if isinstance(x, Embedding) else x for x in workload.layers]
    batch = max(rows for rows, _ in cuts)
    return replace(workload, layers=layers, batch=batch, steps=len(cuts), cuts=[cuts[place] for place in order])


def at_first_size(workload: Workload, is_free: bool) -> Workload:
    """Its first batch alone, with a length that is declared free, or else built into the net."""
    rows, length = workload.cuts[0] if workload.cuts else (workload.batch, None)
    layers = [
        replace(x, length=length or x.length, is_cut=is_free) if isinstance(x, Embedding) else x
        for x in workload.layers
    ]
    return replace(workload, layers=layers, batch=rows, steps=1, cuts=[(rows, length)])


def lengths(units: int = 128, depth: int = 3, length: int = 69) -> Workload:
    """At the 60 lengths up to `length`."""
    return _at_sizes(transformer(units, depth, length), [(16, n) for n in range(1, length + 1)[-60:]])


def lstm_lengths(units: int = 128, depth: int = 2, length: int = 69) -> Workload:
    net = lstm(units, depth)
    layers = [replace(layer, length=length) for layer in net.layers]  # type: ignore[call-arg]
    return _at_sizes(replace(net, inputs=_tokens(length, 128), layers=layers), lengths(length=length).cuts)


def serving(units: int = 128, depth: int = 3, length: int = 104) -> Workload:
    """One row, at the 100 lengths up to `length`."""
    return _at_sizes(transformer(units, depth, length), [(1, n) for n in range(1, length + 1)[-100:]])


def rows(units: int = 256, depth: int = 2) -> Workload:
    return _at_sizes(mlp(units, depth), [(n, None) for n in range(1, 101)])


CHANGING = {"lengths": lengths, "lstm-lengths": lstm_lengths, "serving": serving, "rows": rows}
"""The workloads whose batches differ in size."""

WORKLOADS: dict[str, Callable[..., Workload]] = {
    build.__name__: build
    for build in (
        *(tiny, mlp, wide, lenet, resnet, recsys, lstm, transformer),
        *(long, gpt, vit, minilm, lora, mobilenet, resnet18),
    )
} | CHANGING


def sizes_of(name: str) -> list[str]:
    """The sizes of a workload that may be varied."""
    return [*(() if name in CHANGING else ("batch", "steps")), *inspect.signature(WORKLOADS[name]).parameters]


def make_workload(name: str, sizes: Mapping[str, int]) -> Workload:
    """A workload, or a neighbour of it."""
    shared = {key: size for key, size in sizes.items() if key in ("batch", "steps")}
    own = {key: size for key, size in sizes.items() if key not in shared}
    return replace(WORKLOADS[name](**own), **shared)  # type: ignore[arg-type]
