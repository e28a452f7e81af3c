"""JAX as its experts run it on a CPU: the whole step or epoch jitted, donated buffers, channels last."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from benchmarks import layers, sequence_layers, transformer_layers
from benchmarks.engines import Engine, Interpreter, UnsupportedError
from benchmarks.workloads import MOMENTUM, WEIGHT_DECAY, Workload

Tree = dict[str, Any]

_IMAGE_AXES = {4: (0, 2, 3, 1)}
_WEIGHT_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}


def _on_device(arrays: layers.Arrays, axes: dict[int, Any], tables: Collection[str] = ()) -> Tree:
    return {
        name: jnp.asarray(array.transpose(axes[array.ndim]) if array.ndim in axes and name not in tables else array)
        for name, array in arrays.items()
    }


def _attend(parts: Iterable[Array], heads: int, is_causal: bool, turn: Callable[[Array], Array] = jnp.asarray) -> Array:
    q, k, v = (x.reshape(*x.shape[:2], heads, -1) for x in parts)
    return jax.nn.dot_product_attention(turn(q), turn(k), v, is_causal=is_causal).reshape(*q.shape[:2], -1)


def _rotary(x: Array) -> Array:
    _, length, _, size = x.shape
    angles = np.tile(np.outer(np.arange(length), 10000 ** (-np.arange(0, size, 2) / size)), 2)[:, None]
    low, high = jnp.split(x, 2, -1)
    return x * np.cos(angles).astype(x.dtype) + jnp.concatenate([-high, low], -1) * np.sin(angles).astype(x.dtype)


class Forward(Interpreter):
    """One traced pass, which leaves the new running statistics in `statistics`."""

    def __init__(self, params: Tree, statistics: Tree) -> None:
        self.params = params
        self.statistics = dict(statistics)

    def dense(self, layer: layers.Dense, x: Array) -> Array:
        if x.ndim == 4:
            x = x.transpose(0, 3, 1, 2).reshape(len(x), -1)
        return x @ self.params[f"{layer.name}_w"] + self.params[f"{layer.name}_b"]

    def conv(self, layer: layers.Conv, x: Array) -> Array:
        strides, pads, axes = (layer.stride,) * 2, [(layer.pad, layer.pad)] * 2, ("NHWC", "HWIO", "NHWC")
        weight = self.params[f"{layer.name}_w"]
        y = lax.conv_general_dilated(x, weight, strides, pads, dimension_numbers=axes, feature_group_count=layer.groups)
        return y + self.params[f"{layer.name}_b"] if layer.bias else y

    def batch_norm(self, layer: layers.BatchNorm, x: Array) -> Array:
        mean = x.mean((0, 1, 2))
        variance = jnp.square(x).mean((0, 1, 2)) - jnp.square(mean)
        self.statistics[layer.name] = 0.9 * self.statistics[layer.name] + 0.1 * jnp.stack([mean, variance])
        scale = self.params[f"{layer.name}_s"] * lax.rsqrt(variance + 1e-5)
        return (x - mean) * scale + self.params[f"{layer.name}_b"]

    def relu(self, layer: layers.Relu, x: Array) -> Array:
        return jax.nn.relu(x)

    def relu6(self, layer: layers.Relu6, x: Array) -> Array:
        return jax.nn.relu6(x)

    def overlapping_max_pool(self, layer: layers.OverlappingMaxPool, x: Array) -> Array:
        return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)])

    def tanh(self, layer: layers.Tanh, x: Array) -> Array:
        return jnp.tanh(x)

    def max_pool(self, layer: layers.MaxPool, x: Array) -> Array:
        # The gradient of reduce_window is a slow loop on the CPU.
        rows, height, width, channels = x.shape
        return x.reshape(rows, height // 2, 2, width // 2, 2, channels).max((2, 4))

    def global_average_pool(self, layer: layers.GlobalAveragePool, x: Array) -> Array:
        return x.mean((1, 2))

    def residual(self, layer: layers.Residual, x: Array) -> Array:
        return self.apply(layer.body, x) + self.apply(layer.shortcut, x)

    def embedding(self, layer: sequence_layers.Embedding, x: Array) -> Array:
        rows = self.params[f"{layer.name}_w"][x]
        return rows + self.params["positions"] if layer.has_positions else rows

    def _linear(self, name: str, x: Array) -> Array:
        y = x @ self.params[f"{name}_w"] + self.params.get(f"{name}_b", 0)
        if f"{name}_lora_a" not in self.params:
            return y
        return y + x @ self.params[f"{name}_lora_a"] * transformer_layers.ADAPTER_SCALE @ self.params[f"{name}_lora_b"]

    def _perceive(self, name: str, x: Array) -> Array:
        return self._linear(f"{name}_down", jax.nn.gelu(self._linear(f"{name}_up", x), approximate=False))

    def token_logits(self, layer: sequence_layers.TokenLogits, x: Array) -> Array:
        return self._linear(layer.name, x.reshape(-1, layer.inputs))

    def layer_norm(self, layer: sequence_layers.LayerNorm, x: Array) -> Array:
        normalized = jax.nn.standardize(x, epsilon=sequence_layers.NORM_EPSILON)
        return normalized * self.params[f"{layer.name}_scale"] + self.params[f"{layer.name}_bias"]

    def rms_norm(self, layer: transformer_layers.RmsNorm, x: Array) -> Array:
        squares = jnp.square(x).mean(-1, keepdims=True)
        return x * lax.rsqrt(squares + transformer_layers.RMS_EPSILON) * self.params[f"{layer.name}_scale"]

    def transformer_block(self, layer: sequence_layers.TransformerBlock, x: Array) -> Array:
        first, second = layer.children()
        parts = jnp.split(self._linear(f"{layer.name}_qkv", self.layer_norm(first, x)), 3, -1)
        x += self._linear(f"{layer.name}_out", _attend(parts, layer.heads, is_causal=True))
        return x + self._perceive(layer.name, self.layer_norm(second, x))

    def patches(self, layer: transformer_layers.Patches, x: Array) -> Array:
        tokens = self.conv(layer.conv, x).reshape(len(x), -1, layer.conv.channels)
        return jnp.concatenate([self.params["first"].repeat(len(x), 0), tokens], 1) + self.params["positions"]

    def first_token(self, layer: transformer_layers.FirstToken, x: Array) -> Array:
        return x[:, 0]

    def encoder_block(self, layer: transformer_layers.EncoderBlock, x: Array) -> Array:
        def attend(name: str, x: Array) -> Array:
            parts = (self._linear(f"{name}_{part}", x) for part in "qkv")
            return self._linear(f"{name}_out", _attend(parts, layer.heads, is_causal=False))

        for part, norm in zip((attend, self._perceive), layer.children(), strict=True):
            if layer.normalizes_inputs:
                x += part(layer.name, self.layer_norm(norm, x))
            else:
                x = self.layer_norm(norm, x + part(layer.name, x))
        return x

    def llama_block(self, layer: transformer_layers.LlamaBlock, x: Array) -> Array:
        first, second = layer.children()
        normalized = self.rms_norm(first, x)
        parts = (self._linear(f"{layer.name}_attention_{part}", normalized) for part in "qkv")
        x += self._linear(f"{layer.name}_attention_out", _attend(parts, layer.heads, is_causal=True, turn=_rotary))
        normalized = self.rms_norm(second, x)
        gate, up = (self._linear(f"{layer.name}_{part}", normalized) for part in ("gate", "up"))
        return x + self._linear(f"{layer.name}_down", jax.nn.silu(gate) * up)


class JittedStep(Engine):
    version = jax.__version__

    def __init__(self, workload: Workload, threads: int) -> None:
        if workload.optimizer == "adagrad":
            raise UnsupportedError("optax has no sparse update")
        if workload.cuts:
            raise UnsupportedError("it would compile for each size")
        super().__init__(workload, threads)
        tables = [f"{layer.name}_w" for layer in workload.layers if isinstance(layer, sequence_layers.Embedding)]
        arrays = _on_device(workload.parameters(), _WEIGHT_AXES, ["positions", *tables])
        params = {name: array for name, array in arrays.items() if workload.trains(name)}
        self.optimizer = {
            "adam": optax.adam(workload.rate),
            "adamw": optax.adamw(workload.rate, weight_decay=WEIGHT_DECAY),
            "momentum": optax.sgd(workload.rate, MOMENTUM),
        }[workload.optimizer]
        slots = self.optimizer.init(params)
        if workload.optimizer == "adam":  # Caffe2's first step has t = 2
            slots = optax.tree_utils.tree_set(slots, count=jnp.asarray(np.int32(1)))
        norms = [layer for layer in layers.walk(workload.layers) if isinstance(layer, layers.BatchNorm)]
        statistics = {layer.name: jnp.asarray(np.zeros((2, layer.channels), np.float32)) for layer in norms}
        # Frozen weights travel with the statistics, or they would be compiled in as constants.
        statistics |= {name: array for name, array in arrays.items() if name not in params}
        self.state = (params, statistics, slots)
        self.batches = [_on_device(batch, _IMAGE_AXES) for batch in workload.batches(workload.data())]
        self.jitted_step = jax.jit(self._update, donate_argnums=0)

    def step(self, index: int) -> float:
        self.state, loss = self.jitted_step(self.state, self.batches[index])
        return float(loss)

    def train(self, epochs: int) -> None:
        for batch in self.batches * epochs:
            self.state, _ = self.jitted_step(self.state, batch)
        jax.block_until_ready(self.state)

    def _loss(self, params: Tree, statistics: Tree, batch: Tree) -> tuple[Array, Tree]:
        forward = Forward(params | statistics, statistics)
        logits = forward.apply(self.workload.layers, batch["data"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"].ravel())
        return losses.mean(), forward.statistics

    def _update(self, state: tuple, batch: Tree) -> tuple[tuple, Array]:
        params, statistics, slots = state
        (loss, statistics), gradients = jax.value_and_grad(self._loss, has_aux=True)(params, statistics, batch)
        updates, slots = self.optimizer.update(gradients, slots, params)
        return (optax.apply_updates(params, updates), statistics, slots), loss


class Scan(JittedStep):
    """A whole epoch in one call, by `lax.scan`."""

    def __init__(self, workload: Workload, threads: int) -> None:
        super().__init__(workload, threads)
        self.epoch = {name: jnp.asarray(np.stack([batch[name] for batch in self.batches])) for name in workload.inputs}
        # Inside a loop, XLA's convolutions run some ten times slower.
        unroll = any(isinstance(layer, layers.Conv) for layer in layers.walk(workload.layers))
        self.jitted_epoch = jax.jit(
            lambda state, epoch: lax.scan(self._update, state, epoch, unroll=unroll)[0], donate_argnums=0
        )

    def train(self, epochs: int) -> None:
        for _ in range(epochs):
            self.state = self.jitted_epoch(self.state, self.epoch)
        jax.block_until_ready(self.state)
