"""`predict` of exported int8 nets, beside our float32 and beside onnxruntime's own quantization of the same net."""

from __future__ import annotations

import functools
import logging
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import netbuilder
from benchmarks.engines.caffe2_api import NetbuilderTrainer
from benchmarks.report import Report
from benchmarks.settings import Settings
from benchmarks.suites.compression import time_in_turns
from benchmarks.workloads import Workload, make_workload
from netbuilder import compression as c
from netbuilder.interop import export_onnx

_HEADINGS = {"workload": "workload", "label": "net", "microseconds": "µs", "ratio": "speed, our float32 = 1"}
_SHORT_SENTENCE = 12
_FLOAT = "float32"


def _variants(is_text: bool) -> dict[str, dict[str, Any]]:
    inputs = c.DynamicActivationQuantizer() if is_text else c.ActivationQuantizer()
    return {
        _FLOAT: {"WEIGHT": None},
        "8-bit weights": {"WEIGHT": c.Int8Quantizer()},
        "8-bit weights, 7-bit inputs": {"WEIGHT": c.Int8Quantizer(), "INPUT": inputs},
        "7-bit weights, 7-bit inputs": {"WEIGHT": c.Int7Quantizer(), "INPUT": inputs},
    }


def int8(settings: Settings) -> Report:
    """One row, which for a text model is a short sentence, and the workload's batch."""
    report = Report(f"int8 (threads: {settings.threads})", _HEADINGS)
    if "netbuilder" not in settings.choose_engines(["netbuilder"]):
        return report
    for name in settings.choose_workloads(["minilm", "wide", "lenet", "resnet18", "mobilenet"]):
        whole = make_workload(name, settings.sizes_for(name))
        is_text = whole.inputs["data"].values is not None
        one = {**settings.sizes_for(name), "batch": 1} | ({"length": _SHORT_SENTENCE} if is_text else {})
        for workload in (make_workload(name, one), whole):
            with tempfile.TemporaryDirectory() as folder:
                times = time_in_turns(_predictors(workload, is_text, settings.threads, Path(folder)), settings)
            title = (
                f"{settings.title_of(name)}, {' x '.join(map(str, (workload.batch, *workload.inputs['data'].shape)))}"
            )
            for label, seconds in times.items():
                figures = {"microseconds": seconds * 1e6, "ratio": times[_FLOAT] / seconds}
                report.rows.append({"workload": title, "label": label, **figures})
    return report


def _predictors(workload: Workload, is_text: bool, threads: int, folder: Path) -> dict[str, Callable[[], Any]]:
    calls: dict[str, Callable[[], Any]] = {}
    for label, overriders in _variants(is_text).items():
        with c.UseOverrider(overriders):
            engine = NetbuilderTrainer(workload, threads)
        batch = {"data": engine.batches[0]["data"]}
        if "INPUT" in overriders:
            c.update(engine.trainer, only="*_input", data=batch)
        c.export(engine.trainer, folder / "net", engine.net.logits, batch)
        net = netbuilder.load(folder / "net", threads=threads)
        calls[label] = functools.partial(net.predict, batch, str(engine.net.logits))
        if label == _FLOAT and is_text and find_spec("onnxruntime"):
            export_onnx(net, folder / "float.onnx", shapes={"data": batch["data"].shape})
            calls |= _onnxruntime(folder, batch, threads)
    return calls


def _onnxruntime(folder: Path, batch: dict[str, Any], threads: int) -> dict[str, Callable[[], Any]]:
    """Its dynamic quantization, which it advises for transformers. Without VNNI its sums may saturate."""
    import onnx
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folder / "folded.onnx")
    onnxruntime.InferenceSession(folder / "float.onnx", options)  # It quantizes only weights that are read as they lie.
    logging.disable(logging.WARNING)
    # Its quantizer would name the scale of the blob "norm" like our parameter "norm_scale".
    model = onnx.compose.add_prefix(
        onnx.load(folder / "folded.onnx"), "w/", rename_edges=False, rename_inputs=False, rename_outputs=False
    )
    quantize_dynamic(model, folder / "int8.onnx", ["MatMul"], per_channel=True)
    logging.disable(logging.NOTSET)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or it would spin in the others' turns.
    sessions = {name: onnxruntime.InferenceSession(folder / f"{name}.onnx", options) for name in ("float", "int8")}
    return {f"onnxruntime {name}": functools.partial(x.run, None, batch) for name, x in sessions.items()}
