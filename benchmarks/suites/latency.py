"""What one small call costs, where Python's overhead is all there is."""

from __future__ import annotations

from contextlib import ExitStack

from benchmarks.engines import ENGINES
from benchmarks.process import Worker, time_in_turns
from benchmarks.report import Report
from benchmarks.settings import Settings

_CALLS = {"step": "a step from Python", "predict": "predict one row"}
_HEADINGS = {
    "workload": "workload",
    "call": "call",
    "label": "engine",
    "microseconds": "µs",
    "share": "time, PyTorch = 1",
    "note": "note",
}


def latency(settings: Settings) -> Report:
    """A step that returns its loss, and a prediction for one row."""
    report = Report("Latency", _HEADINGS)
    for workload in settings.choose_workloads(["tiny"]):
        with ExitStack() as stack:
            engines = settings.choose_engines(["netbuilder", "torch"])
            workers = [stack.enter_context(Worker(engine, workload, settings)) for engine in engines]
            for action, call in _CALLS.items():
                for worker in workers:
                    worker.time(action, 1)  # the first call plans
                times = {worker.engine: time for worker, time in time_in_turns(workers, action, settings).items()}
                for worker in workers:
                    time = times.get(worker.engine)
                    report.rows.append(
                        {
                            "workload": settings.title_of(workload),
                            "call": call,
                            "label": ENGINES[worker.engine].label,
                            "microseconds": time and time * 1e6,
                            "share": time / times["torch"] if time and "torch" in times else None,
                            "note": worker.problem,
                            "failed": worker.has_failed,
                        }
                    )
    return report
