"""The time from starting Python to the end of the first step, by what the cache of compiled code holds."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.engines import ENGINES
from benchmarks.process import Worker
from benchmarks.report import Report
from benchmarks.settings import Settings

_HEADINGS = {
    "workload": "workload",
    "label": "engine",
    "cold": "empty cache, s",
    "warm": "warm cache, s",
    "resized": "new batch and layer sizes, s",
    "note": "note",
}
_NEW_SIZES = {"batch": 50, "units": 300, "channels": 24}


def startup(settings: Settings) -> Report:
    """Start-up with an empty cache, a warm one, and one warmed at other sizes."""
    report = Report("Start to the end of the first step", _HEADINGS)
    for workload in settings.choose_workloads(["mlp", "resnet"]):
        for engine in settings.choose_engines(["netbuilder"]):
            row: dict[str, Any] = {"workload": settings.title_of(workload), "label": ENGINES[engine].label}
            with tempfile.TemporaryDirectory() as cache:
                same = replace(settings, cache=Path(cache))
                resized = replace(same, sizes={**same.sizes, **_NEW_SIZES})
                for state, chosen in {"cold": same, "warm": same, "resized": resized}.items():
                    with Worker(engine, workload, chosen) as worker:
                        row.update({state: worker.start_seconds, "note": worker.problem, "failed": worker.has_failed})
                    if worker.problem:
                        break
            report.rows.append(row)
    return report
