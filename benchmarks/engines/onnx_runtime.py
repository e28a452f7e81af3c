"""onnxruntime, fully optimized, on PyTorch's export of the net, at fixed sizes if they are. It only predicts."""

from __future__ import annotations

import io
import warnings

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from benchmarks.engines import UnsupportedError
from benchmarks.engines.pytorch import Eager, Net
from benchmarks.workloads import Workload


class _Logits(torch.nn.Module):
    def __init__(self, net: Net) -> None:
        super().__init__()
        self.net = net

    def forward(self, data: Tensor) -> Tensor:
        return self.net.logits({"data": data})


class OnnxRuntime(Eager):
    """PyTorch takes the step that every engine starts with."""

    version = onnxruntime.__version__

    def __init__(self, workload: Workload, threads: int) -> None:
        if "data" not in workload.inputs:
            raise UnsupportedError("the export takes one input")
        super().__init__(workload, threads)
        self.sessions: dict[int, tuple[onnxruntime.InferenceSession, dict[str, np.ndarray]]] = {}
        self.any_size: onnxruntime.InferenceSession | None = None

    def train(self, epochs: int) -> None:
        raise UnsupportedError("does not train")

    def _logits(self, batch: dict[str, Tensor]) -> np.ndarray:
        if self.workload.cuts:
            self.any_size = self.any_size or self._session(self.batches[0]["data"])
            return self.any_size.run(None, {"data": batch["data"].numpy()})[0]
        rows = len(batch["data"])
        if rows not in self.sessions:
            self.sessions[rows] = self._session(batch["data"]), {"data": batch["data"].contiguous().numpy()}
        session, feeds = self.sessions[rows]
        return session.run(None, feeds)[0]

    def _session(self, data: Tensor) -> onnxruntime.InferenceSession:
        self.net.params = {name: param.detach() for name, param in self.net.params.items()}
        file, options = io.BytesIO(), onnxruntime.SessionOptions()
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            free = {"data": [int(self.workload.cuts[0][1] is not None)]} if self.workload.cuts else None
            torch.onnx.export(_Logits(self.net), (data,), file, input_names=["data"], dynamic_axes=free, dynamo=False)  # type: ignore[arg-type]
        options.intra_op_num_threads = self.threads
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
        options.add_session_config_entry("session.force_spinning_stop", "1")  # Or it would spin in the others' turns.
        return onnxruntime.InferenceSession(file.getvalue(), options, providers=["CPUExecutionProvider"])
