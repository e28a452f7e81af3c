"""A server's threads calling `predict` on one net."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks.engines.caffe2_api import NetbuilderTrainer
from benchmarks.report import Report
from benchmarks.settings import Settings
from benchmarks.suites.compression import time_in_turns
from benchmarks.workloads import make_workload

_HEADINGS = {
    "workload": "workload",
    "microseconds": "µs a call, alone",
    "ratio": "rate, one caller = 1",
    "note": "logits",
}
_CALLS = 20


def callers(settings: Settings) -> Report:
    """One row at a time from one thread, and from `threads` of them. The net itself runs on one."""
    report = Report(f"Callers (threads: {settings.threads})", _HEADINGS)
    if "netbuilder" not in settings.choose_engines(["netbuilder"]):
        return report
    for name in settings.choose_workloads(["minilm", "vit", "mobilenet"]):
        predict = NetbuilderTrainer(make_workload(name, settings.sizes_for(name)), threads=1).predict
        with ThreadPoolExecutor(settings.threads) as pool:
            one, many = (functools.partial(_serve, pool, predict, count) for count in (1, settings.threads))
            times = time_in_turns({"one": one, "all": many}, settings)
            agrees = all(np.array_equal(logits, predict()) for logits in many())
        figures = {"microseconds": times["one"] / _CALLS * 1e6, "ratio": settings.threads * times["one"] / times["all"]}
        verdict = {"note": "same" if agrees else "DIFFER", "failed": not agrees}
        report.rows.append({"workload": settings.title_of(name), **figures, **verdict})
    return report


def _serve(pool: ThreadPoolExecutor, predict: Callable[[], Any], count: int) -> list[Any]:
    """The last result of each of `count` callers."""
    return list(pool.map(lambda _: [predict() for _ in range(_CALLS)][-1], range(count)))
