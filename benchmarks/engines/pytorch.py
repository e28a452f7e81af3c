"""PyTorch as its experts run it on a CPU: functional calls, fused optimizers, channels last, denormals flushed."""

from __future__ import annotations

import atexit
import math
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import layers, sequence_layers, transformer_layers
from benchmarks.engines import Engine, Interpreter, UnsupportedError
from benchmarks.workloads import ADAGRAD_EPSILON, MOMENTUM, WEIGHT_DECAY, Workload


def _tensor(array: np.ndarray) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _turns(length: int, size: int) -> tuple[Tensor, ...]:
    """The cosines and sines of rotary positions."""
    angles = torch.outer(torch.arange(length), 10000 ** (-torch.arange(0, size, 2) / size)).repeat(1, 2)
    return angles.cos(), angles.sin()


def _heads(x: Tensor, count: int) -> Tensor:
    return x.unflatten(2, (count, -1)).transpose(1, 2)


class Net(Interpreter):
    def __init__(self, workload: Workload) -> None:
        self.layers = workload.layers
        arrays = workload.parameters()
        self.params = {name: _tensor(value).requires_grad_(workload.trains(name)) for name, value in arrays.items()}
        blocks = [layer for layer in self.layers if isinstance(layer, transformer_layers.LlamaBlock)]
        self.turns = _turns(blocks[0].length, blocks[0].units // blocks[0].heads) if blocks else ()
        norms = [layer for layer in layers.walk(self.layers) if isinstance(layer, layers.BatchNorm)]
        self.statistics = {layer.name: (torch.zeros(layer.channels), torch.ones(layer.channels)) for layer in norms}
        stacks = [layer for layer in self.layers if isinstance(layer, sequence_layers.Lstm)]
        self.recurrent = {layer.name: self._adopt(layer) for layer in stacks}

    def _adopt(self, layer: sequence_layers.Lstm) -> torch.nn.LSTM:
        """A module that takes over the layer's parameters. Its last two gates are in the other order."""
        module = torch.nn.LSTM(layer.inputs, layer.units, layer.depth, batch_first=True)
        for number, names in enumerate(layer.projections()):
            for side, name in (("ih", names[0]), ("hh", names[1])):
                for kind, suffix in (("weight", "_w"), ("bias", "_b")):
                    gates, own = (
                        self.params[name + suffix].detach().chunk(4),
                        getattr(module, f"{kind}_{side}_l{number}"),
                    )
                    own.data.copy_(torch.cat([gates[place] for place in (0, 1, 3, 2)]))
                    self.params[name + suffix] = own
        return module

    def logits(self, batch: dict[str, Tensor]) -> Tensor:
        return self.apply(self.layers, batch.get("data", batch))

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        return functional.cross_entropy(self.logits(batch), batch["label"].flatten())

    def dense(self, layer: layers.Dense, x: Tensor) -> Tensor:
        rows = x if x.ndim == 2 else x.flatten(1)
        return functional.linear(rows, self.params[f"{layer.name}_w"], self.params[f"{layer.name}_b"])

    def conv(self, layer: layers.Conv, x: Tensor) -> Tensor:
        weight, bias = self.params[f"{layer.name}_w"], self.params.get(f"{layer.name}_b")
        return functional.conv2d(x, weight, bias, layer.stride, layer.pad, groups=layer.groups)

    def batch_norm(self, layer: layers.BatchNorm, x: Tensor) -> Tensor:
        scale, bias = self.params[f"{layer.name}_s"], self.params[f"{layer.name}_b"]
        return functional.batch_norm(x, *self.statistics[layer.name], scale, bias, training=torch.is_grad_enabled())

    def relu(self, layer: layers.Relu, x: Tensor) -> Tensor:
        return x.relu_()

    def relu6(self, layer: layers.Relu6, x: Tensor) -> Tensor:
        return functional.relu6(x, inplace=True)

    def overlapping_max_pool(self, layer: layers.OverlappingMaxPool, x: Tensor) -> Tensor:
        return functional.max_pool2d(x, 3, 2, 1)

    def tanh(self, layer: layers.Tanh, x: Tensor) -> Tensor:
        return x.tanh_()

    def max_pool(self, layer: layers.MaxPool, x: Tensor) -> Tensor:
        return functional.max_pool2d(x, 2)

    def global_average_pool(self, layer: layers.GlobalAveragePool, x: Tensor) -> Tensor:
        return functional.adaptive_avg_pool2d(x, 1)

    def residual(self, layer: layers.Residual, x: Tensor) -> Tensor:
        return self.apply(layer.body, x).add_(self.apply(layer.shortcut, x))

    def embedding_bags(self, layer: layers.EmbeddingBags, batch: dict[str, Tensor]) -> Tensor:
        sums = [
            functional.embedding_bag(batch[f"ids{index}"], self.params[f"{layer.name}{index}"], mode="sum", sparse=True)
            for index in range(layer.tables)
        ]
        return torch.cat(sums, 1)

    def embedding(self, layer: sequence_layers.Embedding, x: Tensor) -> Tensor:
        rows = functional.embedding(x, self.params[f"{layer.name}_w"])
        if not layer.has_positions:
            return rows
        return rows.add_(self.params["positions"][: x.shape[1]] if layer.is_cut else self.params["positions"])

    def lstm(self, layer: sequence_layers.Lstm, x: Tensor) -> Tensor:
        return self.recurrent[layer.name](x)[0]

    def _linear(self, name: str, x: Tensor) -> Tensor:
        y = functional.linear(x, self.params[f"{name}_w"], self.params.get(f"{name}_b"))
        if f"{name}_lora_a" not in self.params:
            return y
        narrow = functional.linear(x, self.params[f"{name}_lora_a"]) * transformer_layers.ADAPTER_SCALE
        return y + functional.linear(narrow, self.params[f"{name}_lora_b"])

    def token_logits(self, layer: sequence_layers.TokenLogits, x: Tensor) -> Tensor:
        return self._linear(layer.name, x.flatten(0, 1))

    def layer_norm(self, layer: sequence_layers.LayerNorm, x: Tensor) -> Tensor:
        scale, bias = self.params[f"{layer.name}_scale"], self.params[f"{layer.name}_bias"]
        return functional.layer_norm(x, (layer.units,), scale, bias, sequence_layers.NORM_EPSILON)

    def transformer_block(self, layer: sequence_layers.TransformerBlock, x: Tensor) -> Tensor:
        first, second = layer.children()
        mixed = self._linear(f"{layer.name}_qkv", self.layer_norm(first, x))
        queries, keys, values = (_heads(part, layer.heads) for part in mixed.chunk(3, 2))
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self._linear(f"{layer.name}_out", attended.transpose(1, 2).flatten(2))
        hidden = functional.gelu(self._linear(f"{layer.name}_up", self.layer_norm(second, x)))
        return x + self._linear(f"{layer.name}_down", hidden)

    def patches(self, layer: transformer_layers.Patches, x: Tensor) -> Tensor:
        tokens = self.conv(layer.conv, x).flatten(2).transpose(1, 2)
        return torch.cat([self.params["first"].expand(x.shape[0], -1, -1), tokens], 1).add_(self.params["positions"])

    def first_token(self, layer: transformer_layers.FirstToken, x: Tensor) -> Tensor:
        return x[:, 0]

    def encoder_block(self, layer: transformer_layers.EncoderBlock, x: Tensor) -> Tensor:
        def attend(x: Tensor) -> Tensor:
            heads = (_heads(self._linear(f"{layer.name}_{name}", x), layer.heads) for name in "qkv")
            attended = functional.scaled_dot_product_attention(*heads)
            return self._linear(f"{layer.name}_out", attended.transpose(1, 2).flatten(2))

        def perceive(x: Tensor) -> Tensor:
            return self._linear(f"{layer.name}_down", functional.gelu(self._linear(f"{layer.name}_up", x)))

        for part, norm in zip((attend, perceive), layer.children(), strict=True):
            x = x + part(self.layer_norm(norm, x)) if layer.normalizes_inputs else self.layer_norm(norm, x + part(x))
        return x

    def rms_norm(self, layer: transformer_layers.RmsNorm, x: Tensor) -> Tensor:
        scale = self.params[f"{layer.name}_scale"]
        return functional.rms_norm(x, (layer.units,), scale, transformer_layers.RMS_EPSILON)

    def llama_block(self, layer: transformer_layers.LlamaBlock, x: Tensor) -> Tensor:
        def turned(x: Tensor) -> Tensor:
            (cos, sin), (low, high) = self.turns, x.chunk(2, -1)
            return x * cos + torch.cat([-high, low], -1) * sin

        first, second = layer.children()
        normalized = self.rms_norm(first, x)
        q, k, v = (_heads(self._linear(f"{layer.name}_attention_{name}", normalized), layer.heads) for name in "qkv")
        attended = functional.scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True)
        x = x + self._linear(f"{layer.name}_attention_out", attended.transpose(1, 2).flatten(2))
        normalized = self.rms_norm(second, x)
        gate, up = (self._linear(f"{layer.name}_{name}", normalized) for name in ("gate", "up"))
        return x + self._linear(f"{layer.name}_down", functional.silu(gate) * up)


def _optimizer(workload: Workload, params: list[Tensor]) -> torch.optim.Optimizer:
    if workload.optimizer == "momentum":
        return torch.optim.SGD(params, workload.rate, momentum=MOMENTUM, fused=True)
    if workload.optimizer == "adagrad":  # the fused form takes no sparse gradient
        return torch.optim.Adagrad(params, workload.rate, eps=ADAGRAD_EPSILON, fused=not workload.is_sparse)
    if workload.optimizer == "adamw":
        return torch.optim.AdamW(params, workload.rate, weight_decay=WEIGHT_DECAY, fused=True)
    adam = torch.optim.Adam(params, workload.rate, fused=True)
    for param in params:  # Caffe2's first step has t = 2
        adam.state[param].update(
            step=torch.tensor(1.0), exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param)
        )
    return adam


class Eager(Engine):
    version = str(torch.__version__)

    def __init__(self, workload: Workload, threads: int) -> None:
        super().__init__(workload, threads)
        torch.set_flush_denormal(True)
        torch.set_num_threads(threads)
        torch.sparse.check_sparse_tensor_invariants.disable()
        self.net = Net(workload)
        self.loss: Any = self.net.loss
        self.optimizer = _optimizer(workload, [param for param in self.net.params.values() if param.requires_grad])
        self.steps = 0
        arrays = workload.data()
        data = {name: _tensor(array.astype(np.int64) if name == "label" else array) for name, array in arrays.items()}
        self.batches = workload.batches(data)
        if workload.cuts:
            self.batches = [{name: x.contiguous() for name, x in batch.items()} for batch in self.batches]
        self.row = {name: tensor[:1] for name, tensor in data.items()}

    def step(self, index: int) -> float:
        return self._update(self.batches[index]).item()

    def train(self, epochs: int) -> None:
        for batch in self.batches * epochs:
            self._update(batch)

    def predict(self) -> np.ndarray:
        return self._logits(self.row)

    def predict_batch(self) -> np.ndarray:
        return self._logits(self.batches[0])

    def predict_each(self) -> np.ndarray:
        for batch in self.batches:
            logits = self._logits(batch)
        return logits

    def _logits(self, batch: dict[str, Tensor]) -> np.ndarray:
        with torch.inference_mode():
            return self.net.logits(batch).numpy()

    def _update(self, batch: dict[str, Tensor]) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.loss(batch)
        loss.backward()
        self.steps += 1
        if self.workload.optimizer == "adam":  # Caffe2 adds epsilon before the bias correction, PyTorch after it
            self.optimizer.param_groups[0]["eps"] = 1e-8 / math.sqrt(1 - 0.999 ** (self.steps + 1))
        self.optimizer.step()
        return loss


class Compiled(Eager):
    """The forward and backward passes each as one compiled graph."""

    def __init__(self, workload: Workload, threads: int) -> None:
        if workload.is_sparse:
            raise UnsupportedError("compiles no sparse gradient")
        if any(isinstance(layer, sequence_layers.Lstm) for layer in workload.layers):
            raise UnsupportedError("does not compile nn.LSTM")
        super().__init__(workload, threads)
        self.loss = torch.compile(self.net.loss, fullgraph=True, dynamic=False)


class _Module(torch.nn.Module):
    def __init__(self, net: Net) -> None:
        super().__init__()
        net.params = {name: torch.nn.Parameter(value) for name, value in net.params.items()}
        self.held, self.forward = torch.nn.ParameterList(net.params.values()), net.loss


class DataParallel(Eager):
    """One rank of DistributedDataParallel, over Gloo on the loopback interface. It takes its part of each batch."""

    def __init__(self, workload: Workload, rank: int, ranks: int, store: Path) -> None:
        super().__init__(workload, threads=1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        torch.distributed.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=ranks)
        atexit.register(torch.distributed.destroy_process_group)
        module = _Module(self.net)
        self.loss = torch.nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True, static_graph=True)
        self.optimizer = _optimizer(workload, list(module.parameters()))
        self.batches = [{name: x.tensor_split(ranks)[rank] for name, x in batch.items()} for batch in self.batches]

    def step(self, index: int) -> float:
        loss = self._update(self.batches[index]).detach()
        torch.distributed.all_reduce(loss)
        return loss.item() / torch.distributed.get_world_size()
