"""Training on several processes of this machine: the gain from more workers, and the memory of each server."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.process import PEER_ALLOCATOR
from benchmarks.report import Report
from benchmarks.settings import Settings
from benchmarks.workloads import make_workload
from netbuilder.cli.workers import find_launcher
from netbuilder.errors import MissingExtraError

_LABELS = {"alone": "netbuilder", "all_reduce": "netbuilder AllReduce", "torch": "PyTorch DDP over Gloo"}
_TABLE_ROWS, _TABLE_WIDTH = 2_000_000, 64
_MIB = 1 << 20


def workers(settings: Settings) -> Report:
    """One worker of one thread against one for each core, on the same global batch."""
    headings = {"workload": "workload", "label": "engine", "workers": "workers", "step": "step, µs"}
    report = Report("Workers", {**headings, "ratio": "speed-up", "note": "note"})
    count = max(2, settings.threads)
    for name in settings.choose_workloads(["lenet"]):
        workload, title = make_workload(name, settings.sizes_for(name)), settings.title_of(name)
        with_torch = "torch" in settings.choose_engines(["torch"]) and not workload.is_sparse
        arguments = name, settings.sizes_for(name), with_torch, settings.seconds, settings.rounds
        results = _launched(report, settings, count, "workers", *arguments) or {}
        for key, result in results.items():
            # Batch norm sees each worker's rows alone, so its losses are others.
            differs = not np.allclose(
                result["losses"], results["alone"]["losses"], rtol=0.02 if name == "resnet" else 1e-3
            )
            row = {"workload": title, "label": _LABELS[key], "workers": 1 if key == "alone" else count}
            row |= {"step": result["seconds"] * 1e6, "ratio": results["alone"]["seconds"] / result["seconds"]}
            report.rows.append(row | {"note": "reaches another loss" if differs else None, "failed": differs})
    return report


def servers(settings: Settings) -> Report:
    """Peak memory with a large table under Adagrad, over filling, training, saving and loading."""
    headings = {"servers": "servers", "state": "table and slot, MiB", "server": "largest server, MiB"}
    report = Report("Servers", {**headings, "grown": "beyond its start, MiB", "worker": "worker, MiB", "note": "note"})
    rows = settings.sizes.get("table_rows", _TABLE_ROWS)
    for count in (1, 2):
        if peaks := _launched(report, settings, 1 + count, "servers", count, rows, _TABLE_WIDTH):
            (_, worker), (before, peak) = peaks[0], max(peaks[1:], key=lambda pair: pair[1])
            sizes = {"state": 8 * rows * _TABLE_WIDTH, "server": peak, "grown": peak - before, "worker": worker}
            report.rows.append({"servers": count} | {key: size / _MIB for key, size in sizes.items()})
    return report


def _launched(report: Report, settings: Settings, ranks: int, function: str, *arguments: Any) -> Any:
    """What a function of `benchmarks.ranks` returns; None, with a note in the report, if it cannot be had."""
    try:
        launcher = find_launcher()
    except MissingExtraError as error:
        report.rows.append({"note": str(error)})
        return None
    threads = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS")}
    environment = (
        os.environ
        | threads
        | (PEER_ALLOCATOR if function == "workers" else {})
        | {"MPIEXEC_TIMEOUT": f"{settings.timeout:.0f}"}
    )
    with tempfile.TemporaryDirectory() as folder:
        call = json.dumps([function, folder, *arguments])
        command = [launcher, "-n", str(ranks), sys.executable, "-m", "benchmarks.ranks", call]
        done = subprocess.run(
            command, cwd=Path(__file__).parents[2], env=environment, stdout=subprocess.PIPE, text=True
        )
    if done.returncode:
        report.rows.append({"note": f"failed with status {done.returncode}", "failed": True})
        return None
    return json.loads(done.stdout.splitlines()[-1])
