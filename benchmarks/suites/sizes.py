"""Lengths and batch sizes that change from call to call."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import numpy as np

from benchmarks.engines import ENGINES
from benchmarks.process import Worker, time_in_turns
from benchmarks.report import Report
from benchmarks.settings import Settings
from benchmarks.suites.steps import losses_agree
from benchmarks.workloads import CHANGING

_HEADINGS = {
    "workload": "workload",
    "label": "engine",
    "microseconds": "µs a call",
    "speed": "speed, PyTorch = 1",
    "first_pass_seconds": "first pass, s",
    "free_over_fixed": "time, free / fixed plan",
    "note": "results",
}
_PREDICTING = ("serving", "rows")
_OF_ONE_SIZE = ("transformer", "lstm")
_TOLERANCE = 0.005  # Of the largest logit.


def sizes(settings: Settings) -> Report:
    """Steps and predictions at many sizes. The first pass starts from building the model, with cached kernels."""
    report = Report(f"Sizes that change (threads: {settings.threads})", _HEADINGS)
    for workload in settings.choose_workloads([*CHANGING, *_OF_ONE_SIZE]):
        report.rows += _measure(workload, settings) if workload in CHANGING else [_of_one_size(workload, settings)]
    return report


def _of_one_size(workload: str, settings: Settings) -> dict[str, Any]:
    """Its steps with a free batch and length, against those of its usual plan."""
    with Worker("netbuilder", workload, settings) as free:
        free.call("keep_first_size", True)
        ratio = _free_over_fixed(free, workload, "first_step", settings)
    row = {"workload": settings.title_of(workload), "label": ENGINES[free.engine].label, "free_over_fixed": ratio}
    return {**row, "note": free.problem, "failed": free.has_failed}


def _free_over_fixed(free: Worker, workload: str, action: str, settings: Settings) -> float | None:
    with Worker(free.engine, workload, settings) as fixed:
        fixed.call("keep_first_size", False)
        for worker in (free, fixed):
            worker.time(action, 1)
        times = time_in_turns([free, fixed], action, settings)
    if fixed.problem and not free.problem:
        free.problem, free.has_failed = fixed.problem, fixed.has_failed
    return None if free.problem else times[free] / times[fixed]


def _measure(workload: str, settings: Settings) -> list[dict[str, Any]]:
    predicts = workload in _PREDICTING
    action, repeated = ("predict_each", "predict_batch") if predicts else ("epoch", "first_step")
    with ExitStack() as stack:
        engines = settings.choose_engines(["torch", "netbuilder", *["onnxruntime"] * predicts])
        workers = [stack.enter_context(Worker(engine, workload, settings)) for engine in engines]
        results = {w: w.call("logits", action) if predicts else w.call("warm_up") for w in workers}
        times = time_in_turns(workers, action, settings)
        rows = {worker: {"first_pass_seconds": worker.call("time_whole_run", action)} for worker in workers}
        for free in (worker for worker in times if worker.engine == "netbuilder"):
            rows[free]["free_over_fixed"] = _free_over_fixed(free, workload, repeated, settings)
    torch = next((seconds for worker, seconds in times.items() if worker.engine == "torch"), None)
    for worker, row in rows.items():
        row.update(workload=settings.title_of(workload), label=ENGINES[worker.engine].label)
        row.update(note=worker.problem, failed=worker.has_failed)
        if worker in times:
            reference = next(iter(times))
            agrees = (_logits_agree if predicts else losses_agree)(results[worker], results[reference])
            row.update(microseconds=times[worker] / worker.workload.steps * 1e6, speed=torch and torch / times[worker])
            row.update(note="reference" if worker is reference else "same" if agrees else "DIFFER", failed=not agrees)
    return list(rows.values())


def _logits_agree(logits: Any, reference: Any) -> bool:
    return bool(np.abs(np.subtract(logits, reference)).max() <= _TOLERANCE * np.abs(reference).max())
