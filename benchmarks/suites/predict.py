"""Inference on a batch and on one row, once each engine is shown to give the same logits."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import numpy as np

from benchmarks.engines import ENGINES
from benchmarks.process import Worker, time_in_turns
from benchmarks.report import Report
from benchmarks.settings import Settings

_CALLS = {"predict_batch": "a batch", "predict": "one row"}
_HEADINGS = {
    "workload": "workload",
    "call": "rows",
    "label": "engine",
    "microseconds": "µs",
    "speed": "speed, best peer = 1",
    "note": "logits",
}
_TOLERANCE = 0.005  # Of the largest logit. The engines have each taken a step.


def predict(settings: Settings) -> Report:
    """`predict` beside onnxruntime."""
    report = Report(f"Prediction (threads: {settings.threads})", _HEADINGS)
    for workload in settings.choose_workloads(["minilm", "vit", "mobilenet", "resnet18"]):
        with ExitStack() as stack:
            engines = settings.choose_engines(["netbuilder", "onnxruntime"])
            workers = [stack.enter_context(Worker(engine, workload, settings)) for engine in engines]
            for action, call in _CALLS.items():
                common = {"workload": settings.title_of(workload), "call": call}
                report.rows += [common | row for row in _measure(workers, action, settings)]
    return report


def _measure(workers: list[Worker], action: str, settings: Settings) -> list[dict[str, Any]]:
    logits = {worker: np.array(worker.call("logits", action)) for worker in workers}
    times = time_in_turns(workers, action, settings)
    peers = [worker for worker in times if ENGINES[worker.engine].is_peer]
    rows = []
    for worker in workers:
        row = {"label": ENGINES[worker.engine].label, "note": worker.problem, "failed": worker.has_failed}
        if worker in times:
            reference = (peers or list(times))[0]
            agrees = np.abs(logits[worker] - logits[reference]).max() <= _TOLERANCE * np.abs(logits[reference]).max()
            note = "reference" if worker is reference else "same" if agrees else "DIFFER"
            speed = min(times[peer] for peer in peers) / times[worker] if peers else None
            row.update(microseconds=times[worker] * 1e6, speed=speed, note=note, failed=not agrees)
        rows.append(row)
    return rows
