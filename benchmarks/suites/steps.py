"""The headline: each engine's time for one training step, once it is shown to learn what the others learn."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from benchmarks.engines import ENGINES
from benchmarks.peak import measure_peak
from benchmarks.process import Worker, time_in_turns
from benchmarks.report import Report
from benchmarks.settings import Settings

_HEADINGS = {
    "workload": "workload",
    "label": "engine",
    "microseconds": "µs a step",
    "speed": "speed, best peer = 1",
    "percent_of_peak": "% of FMA peak",
    "peak_gigaflops": "peak GFLOP/s",
    "start_seconds": "start, s",
    "peak_megabytes": "peak MB",
    "note": "loss",
}
_TOLERANCE = 0.005
_PEAK_SECONDS = 0.03


def steps(settings: Settings) -> Report:
    """Time a step, share of the FMA peak, start-up time and peak memory."""
    report = Report(f"Training steps (threads: {settings.threads})", _HEADINGS)
    for workload in settings.choose_workloads():
        report.rows += measure(workload, settings)
    return report


def measure(workload: str, settings: Settings) -> list[dict[str, Any]]:
    """One row for each engine."""
    rows: dict[Worker, dict[str, Any]] = {}
    peaks: list[float] = []

    def take_peak() -> None:
        peaks.append(measure_peak(settings.threads, _PEAK_SECONDS))

    with ExitStack() as stack:
        for engine in settings.choose_engines():
            print(f"{workload}: starting {ENGINES[engine].label}", file=sys.stderr)
            worker = stack.enter_context(Worker(engine, workload, settings))
            rows[worker] = {"workload": settings.title_of(workload), "engine": engine, "label": ENGINES[engine].label}
            rows[worker].update(version=worker.version, losses=worker.call("warm_up"))
        for worker, seconds in time_in_turns(rows, "epoch", settings, take_peak).items():
            step, peak = seconds / worker.workload.steps, statistics.median(peaks)
            rows[worker].update(
                microseconds=step * 1e6,
                peak_gigaflops=peak / 1e9,
                percent_of_peak=100 * worker.workload.flops / step / peak,
                start_seconds=worker.start_seconds,
                peak_megabytes=(worker.call("peak_memory") or 0) / 1e6,
                losses=worker.call("comparable_losses") or rows[worker]["losses"],
            )
    for worker, row in rows.items():
        row.update(note=worker.problem, failed=worker.has_failed)
    _compare([row for worker, row in rows.items() if not worker.problem])
    return list(rows.values())


def losses_agree(losses: Sequence[float], reference: Sequence[float]) -> bool:
    """Whether the two differ by little beside how far training moved the loss, so that a wrong update shows."""
    allowed = _TOLERANCE * (max(reference) - min(reference))
    return all(abs(loss - expected) <= allowed for loss, expected in zip(losses, reference, strict=True))


def _compare(rows: list[dict[str, Any]]) -> None:
    peers = [row for row in rows if ENGINES[row["engine"]].is_peer]
    for row in rows:
        reference = (peers or rows)[0]
        if row is reference:
            row["note"] = "reference" if len(rows) > 1 else "not compared"
        elif losses_agree(row["losses"], reference["losses"]):
            row["note"] = "same"
        else:
            row.update(note=f"DIFFERS: {_brief(row['losses'])}, not {_brief(reference['losses'])}", failed=True)
        if peers:
            row["speed"] = min(peer["microseconds"] for peer in peers) / row["microseconds"]


def _brief(losses: Sequence[float]) -> str:
    return " ".join(f"{loss:.4f}" for loss in losses)
