"""JAX as its experts run it on a CPU: the whole step or epoch jitted, donated buffers, channels last."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from benchmarks import layers
from benchmarks.engines import Engine, Interpreter, UnsupportedError
from benchmarks.workloads import MOMENTUM, WEIGHT_DECAY, Workload

Tree = dict[str, Any]

_IMAGE_AXES = {4: (0, 2, 3, 1)}
_WEIGHT_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}


def _on_device(arrays: layers.Arrays, axes: dict[int, Any]) -> Tree:
    return {
        name: jnp.asarray(array.transpose(axes.get(array.ndim, range(array.ndim)))) for name, array in arrays.items()
    }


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


class JittedStep(Engine):
    version = jax.__version__

    def __init__(self, workload: Workload, threads: int) -> None:
        if workload.optimizer == "adagrad":
            raise UnsupportedError("optax has no sparse update")
        super().__init__(workload, threads)
        params = _on_device(workload.parameters(), _WEIGHT_AXES)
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
        forward = Forward(params, statistics)
        logits = forward.apply(self.workload.layers, batch["data"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean(), forward.statistics

    def _update(self, state: tuple, batch: Tree) -> tuple[tuple, Array]:
        params, statistics, slots = state
        (loss, statistics), gradients = jax.value_and_grad(self._loss, has_aux=True)(params, statistics, batch)
        updates, slots = self.optimizer.update(gradients, slots)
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
