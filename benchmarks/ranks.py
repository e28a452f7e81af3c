"""What each rank of the distributed suites runs. Rank 0 prints the result as JSON."""

from __future__ import annotations

import json
import os
import resource
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.engines import Engine
from benchmarks.engines.caffe2_api import NetbuilderTrainer
from benchmarks.process import usable_cores
from benchmarks.workloads import make_workload
from netbuilder import ModelHelper, Trainer, brew, distributed, optimizer
from netbuilder.distributed.job import current

_EPOCH_STEPS = 40
_CHECKED_STEPS = 4


def _gathered(value: Any) -> list[Any]:
    job = current()
    assert job is not None
    return job.gather("the benchmark", value)


def workers(folder: str, name: str, sizes: dict[str, int], with_torch: bool, seconds: float, rounds: int) -> Any:
    """Seconds for a step, and a loss, on rank 0 alone and on all ranks. The engines take turns."""
    rank, workload = distributed.rank(), replace(make_workload(name, sizes), steps=_EPOCH_STEPS)
    if sys.platform == "linux":
        os.sched_setaffinity(0, [usable_cores()[rank % len(usable_cores())]])
    engines: dict[str, Engine | None] = {
        "alone": None if rank else NetbuilderTrainer(workload, threads=1),
        "all_reduce": NetbuilderTrainer(workload, threads=1, strategy=distributed.AllReduce()),
    }
    if with_torch:
        from benchmarks.engines.pytorch import DataParallel

        engines["torch"] = DataParallel(workload, rank, distributed.size(), Path(folder, "store"))
    results: dict[str, Any] = {}
    for key, engine in engines.items():
        losses = [engine.step(0) for _ in range(_CHECKED_STEPS)] if engine else []
        results[key] = {"losses": losses, "times": []}
    epochs = dict.fromkeys(engines, 1)
    for turn in range(rounds + 2):
        for key, engine in engines.items():
            _gathered(None)
            began = time.perf_counter()
            if engine is not None:
                engine.train(epochs[key])
            took = _gathered(time.perf_counter() - began)[0] / epochs[key]
            if turn:
                results[key]["times"].append(took / workload.steps)
                epochs[key] = max(1, round(seconds / rounds / took))
    return {key: {"losses": x["losses"], "seconds": statistics.median(x["times"])} for key, x in results.items()}


def servers(folder: str, count: int, rows: int, width: int) -> Any:
    """Each rank's bytes before it has a trainer, and its peak over filling a table, training, saving and loading."""
    model = ModelHelper("table")
    bags = brew.embedding(model, "ids", "bags", rows, width, lengths="lengths")
    model.net.SoftmaxWithLoss([brew.fc(model, bags, "logits", width, 2), "label"], ["softmax", "loss"])
    rng, before = np.random.default_rng(0), _peak_bytes()
    data = {"ids": rng.integers(0, rows, (1024, 10)), "lengths": np.full(1024, 10), "label": rng.integers(0, 2, 1024)}
    strategy = distributed.ParameterServer(count)
    trainer = Trainer(model, "loss", optimizer=optimizer.AdagradOptimizer(0.1), seed=0, strategy=strategy)
    trainer.fit(data, batch_size=256, epochs=1)
    trainer.save(Path(folder, "table.safetensors"))
    trainer.load(Path(folder, "table.safetensors"))
    return _gathered([before, _peak_bytes()])


def _peak_bytes() -> int:
    """Linux's own figure starts afresh with each program, whereas rusage inherits the launcher's."""
    if sys.platform == "linux":
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    function, *arguments = json.loads(sys.argv[1])
    result = {"workers": workers, "servers": servers}[function](*arguments)
    if distributed.rank() == 0:
        print(json.dumps(result))
