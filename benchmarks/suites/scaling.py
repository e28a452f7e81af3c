"""How the time changes with more threads, and with ten times the work."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from benchmarks.engines import ENGINES
from benchmarks.process import SideBySide, Worker, time_in_turns, usable_cores
from benchmarks.report import Report
from benchmarks.settings import Settings
from benchmarks.workloads import WORKLOADS, make_workload

_GROWTH = 10
_GROWING = {"steps": "rows", "depth": "layers", "table_rows": "rows in each table"}


def threads(settings: Settings) -> Report:
    """A step on one thread and on all of them, beside what the same cores give separate processes."""
    headings = {
        "before": "1 thread, µs",
        "after": f"{settings.threads} threads, µs",
        "ratio": "speed-up",
        "ceiling": "speed-up of separate processes",
    }
    report = Report("Threads", {"workload": "workload", "label": "engine", **headings, "note": "note"})
    for workload in settings.choose_workloads(["wide", "lenet", "resnet"]):
        for engine in settings.choose_engines(["netbuilder"]):
            report.rows.append(_speed_up(engine, workload, settings))
    return report


def _speed_up(engine: str, workload: str, settings: Settings) -> dict[str, Any]:
    cores = range(min(settings.threads, len(usable_cores())))
    with ExitStack() as stack:
        singles = [stack.enter_context(Worker(engine, workload, replace(settings, threads=1), core)) for core in cores]
        team = stack.enter_context(Worker(engine, workload, settings))
        workers = [*singles, team]
        for worker in workers:
            worker.call("warm_up")
        contestants: list[Worker | SideBySide] = [singles[0], team, SideBySide(singles)]
        times = time_in_turns(contestants, "epoch", settings)
    row = _row(engine, settings.title_of(workload), workers)
    if not row["note"]:
        before, after, apart = (times[contestant] / team.workload.steps * 1e6 for contestant in contestants)
        row.update(before=before, after=after, ratio=before / after, ceiling=before / apart)
    return row


def growth(settings: Settings) -> Report:
    """Ten times the rows or layers, planning included, and a step with ten times the embedding table."""
    headings = {"grown": f"{_GROWTH} times the", "before": "before, µs", "after": "after, µs", "ratio": "ratio"}
    report = Report("Growth", {"workload": "workload", "label": "engine", **headings, "note": "note"})
    for workload in settings.choose_workloads(["mlp", "recsys"]):
        sizes = {name: p.default for name, p in inspect.signature(WORKLOADS[workload]).parameters.items()}
        sizes.update(settings.sizes_for(workload))
        sizes["steps"] = make_workload(workload, sizes).steps
        for size in (size for size in _GROWING if size in sizes):
            grown = replace(settings, sizes={**sizes, size: sizes[size] * _GROWTH})
            for engine in settings.choose_engines(["netbuilder"]):
                row = _compare(engine, workload, settings, grown, whole_run=size != "table_rows")
                ratio = row["after"] and row["after"] / row["before"]
                report.rows.append({**row, "grown": _GROWING[size], "ratio": ratio})
    return report


def _compare(engine: str, workload: str, first: Settings, second: Settings, whole_run: bool) -> dict[str, Any]:
    """The microseconds of a step, or of building, planning and one epoch, under two settings."""
    with Worker(engine, workload, first) as before, Worker(engine, workload, second) as after:
        pair = (before, after)
        for worker in pair:
            worker.call("warm_up")
        if whole_run:
            times = {worker: worker.call("time_whole_run") for worker in pair}
        else:
            times = {
                worker: time / worker.workload.steps for worker, time in time_in_turns(pair, "epoch", first).items()
            }
    row = _row(engine, first.title_of(workload), pair)
    if not row["note"]:
        row.update(before=times[before] * 1e6, after=times[after] * 1e6)
    return row


def _row(engine: str, title: str, workers: Sequence[Worker]) -> dict[str, Any]:
    """A row without its times yet. Its note is the first problem of the workers, if they had one."""
    return {
        "workload": title,
        "label": ENGINES[engine].label,
        "before": None,
        "after": None,
        "note": next((worker.problem for worker in workers if worker.problem), None),
        "failed": any(worker.has_failed for worker in workers),
    }
