"""What overriders add to a training step, and what removing filters takes from a prediction."""

from __future__ import annotations

import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import netbuilder
from benchmarks.engines.caffe2_api import NetbuilderTrainer
from benchmarks.report import Report
from benchmarks.settings import Settings
from benchmarks.workloads import Workload, make_workload
from netbuilder import compression as c

_HEADINGS = {
    "workload": "workload",
    "action": "action",
    "label": "on each weight",
    "microseconds": "µs",
    "ratio": "time, plain = 1",
}
_TRAINED: dict[str, list[c.Overrider]] = {
    "nothing": [],
    "magnitude, dynamic fixed point": [c.MagnitudePruner(0.1), c.DynamicFixedPointQuantizer(4)],
    "surgery, small floats": [c.SurgeryPruner(1.0), c.FloatingPointQuantizer(4, mantissa_width=1)],
    "2:4, int8": [c.NMPruner(2, 4), c.Int8Quantizer()],
}
_EXPORTED: dict[str, list[c.Overrider]] = {"nothing": [], "half the filters removed": [c.FilterPruner(0.5)]}


def compression(settings: Settings) -> Report:
    """A step with a pruner and a quantizer on each weight, and a batch predicted by an exported net."""
    report = Report(f"Compression (threads: {settings.threads})", _HEADINGS)
    if "netbuilder" not in settings.choose_engines(["netbuilder"]):
        return report
    for name in settings.choose_workloads(["lenet"]):
        workload = make_workload(name, settings.sizes_for(name))
        engines = {label: _engine(workload, chain, settings) for label, chain in _TRAINED.items()}
        epochs = {label: functools.partial(engine.train, 1) for label, engine in engines.items()}
        predictions = {label: _predictor(_engine(workload, chain, settings)) for label, chain in _EXPORTED.items()}
        for action, calls, count in (("train a step", epochs, workload.steps), ("predict a batch", predictions, 1)):
            times = time_in_turns(calls, settings)
            for label, seconds in times.items():
                figures = {"microseconds": seconds / count * 1e6, "ratio": seconds / times["nothing"]}
                report.rows.append({"workload": settings.title_of(name), "action": action, "label": label, **figures})
    return report


def _engine(workload: Workload, chain: list[c.Overrider], settings: Settings) -> NetbuilderTrainer:
    with c.UseOverrider({"WEIGHT": chain}):
        engine = NetbuilderTrainer(workload, settings.threads)
    if chain:
        c.update(engine.trainer)
    return engine


def _predictor(engine: NetbuilderTrainer) -> Callable[[], Any]:
    batch = {name: array for name, array in engine.batches[0].items() if name != "label"}
    with tempfile.TemporaryDirectory() as folder:
        c.export(engine.trainer, Path(folder, "net"), engine.net.logits, batch)
        net = netbuilder.load(Path(folder, "net"), threads=engine.threads)
    return functools.partial(net.predict, batch, str(engine.net.logits))


def time_in_turns(calls: Mapping[str, Callable[[], Any]], settings: Settings) -> dict[str, float]:
    """The median seconds of each call. They take turns, so that a noisy moment hits them alike."""
    times: dict[str, list[float]] = {label: [] for label in calls}
    for call in calls.values():
        call()
    for _ in range(settings.rounds):
        for label, call in calls.items():
            end = time.perf_counter() + settings.seconds / settings.rounds
            while (start := time.perf_counter()) < end or not times[label]:
                call()
                times[label].append(time.perf_counter() - start)
    return {label: statistics.median(each) for label, each in times.items()}
