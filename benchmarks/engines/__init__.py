"""The libraries that are timed, each behind the same three calls."""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.layers import Layer
from benchmarks.workloads import Workload


class UnsupportedError(Exception):
    """The engine has no way to run this workload."""


class Engine(ABC):
    """One library, holding a workload's parameters and data."""

    version: str

    def __init__(self, workload: Workload, threads: int) -> None:
        self.workload = workload
        self.threads = threads

    @abstractmethod
    def step(self, index: int) -> float:
        """Train on one batch, and return the loss before the update."""

    @abstractmethod
    def train(self, epochs: int) -> None:
        """Train on every batch in order, in the library's fastest way, and return only when it is done."""

    def predict(self) -> Any:
        """The logits of the first row."""
        raise UnsupportedError("predict is not timed in this engine")

    def predict_batch(self) -> Any:
        """The logits of the first batch."""
        raise UnsupportedError("predict is not timed in this engine")

    def predict_each(self) -> Any:
        """Predict one batch after the other, and return the logits of the last."""
        raise UnsupportedError("predict is not timed in this engine")

    def first_step(self) -> float:
        return self.step(0)

    def comparable(self) -> Engine | None:
        """A fresh engine with the update formula of the others, if this one's differs."""
        return None


class Interpreter:
    """Runs layers by calling the method that is named after each one's kind."""

    def apply(self, layers: Sequence[Layer], x: Any) -> Any:
        for layer in layers:
            if not hasattr(self, layer.kind):
                raise UnsupportedError(f"has no {layer.kind}")
            x = getattr(self, layer.kind)(layer, x)
        return x


@dataclass(frozen=True)
class EngineSpec:
    label: str
    package: str
    class_path: str
    trains: bool = True

    @property
    def is_peer(self) -> bool:
        return self.package != "netbuilder"

    def load(self) -> type[Engine]:
        module, name = self.class_path.split(":")
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)


ENGINES = {
    "netbuilder": EngineSpec("netbuilder", "netbuilder", "caffe2_api:NetbuilderTrainer"),
    "workspace": EngineSpec("netbuilder RunNet", "netbuilder", "caffe2_api:NetbuilderWorkspace"),
    "torch": EngineSpec("PyTorch", "torch", "pytorch:Eager"),
    "compile": EngineSpec("torch.compile", "torch", "pytorch:Compiled"),
    "jax": EngineSpec("JAX step", "jax", "jax_optax:JittedStep"),
    "scan": EngineSpec("JAX scan", "jax", "jax_optax:Scan"),
    "caffe2": EngineSpec("Caffe2", "caffe2", "caffe2_api:RealCaffe2"),
    "onnxruntime": EngineSpec("onnxruntime", "onnxruntime", "onnx_runtime:OnnxRuntime", trains=False),
}
