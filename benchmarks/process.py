"""Workers seen from outside: started under a timeout, and timed in turns, so that a noisy minute hits them alike."""

from __future__ import annotations

import json
import math
import os
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.engines import ENGINES
from benchmarks.settings import Settings
from benchmarks.workloads import make_workload

_ROOT = Path(__file__).resolve().parent.parent
_SETTLE_SECONDS = 0.02  # for the last worker's threads to stop spinning
# Peers allocate in every step. These keep glibc from handing that memory back, as a tuned allocator would.
PEER_ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(1 << 32), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else list(range(os.cpu_count() or 1))


class Worker:
    """A process that has taken its first step. After a fault, `problem` says why, and each call returns None."""

    def __init__(self, engine: str, workload: str, settings: Settings, first_core: int = 0) -> None:
        self.engine = engine
        self.workload = make_workload(workload, settings.sizes_for(workload))
        self.problem: str | None = None
        self.has_failed = False  # an unsupported workload is a problem, but no failure
        self._timeout = settings.timeout
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (closed with the worker)
        python = settings.caffe2_python if ENGINES[engine].package == "caffe2" else sys.executable
        start = time.perf_counter()
        self._process = subprocess.Popen(
            [str(python), "-m", "benchmarks.worker"],
            cwd=_ROOT,
            env=_environment(engine, settings),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        if sys.platform == "linux":  # the one limit that every library's thread pool follows
            with suppress(ProcessLookupError):
                os.sched_setaffinity(self._process.pid, usable_cores()[first_core:][: settings.threads])
        self.version = self.call("start", engine, workload, settings.sizes_for(workload), settings.threads)
        self.start_seconds = None if self.problem else time.perf_counter() - start

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(BrokenPipeError), self._log, self._process:
            self._process.kill()

    def call(self, method: str, *arguments: object) -> Any:
        """Call a method of `worker.Session`."""
        if self.problem:
            return None
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], self._timeout)[0]:
            answer = {"error": f"no answer within {self._timeout:g} s"}
        elif line := self._process.stdout.readline():
            answer = json.loads(line)
        else:
            answer = {"error": f"the process ended with status {self._process.wait()}"}
        self.problem = answer.get("unsupported")
        if "error" in answer:
            self.problem, self.has_failed = f"failed: {answer['error'][:200]}", True
            self._process.kill()
            self._log.seek(0)
            print(self._log.read()[-4000:], file=sys.stderr)
        return answer.get("value")

    def time(self, action: str, repeats: int) -> float:
        """In seconds; infinite after a fault."""
        return self.call("time", action, repeats) or math.inf


class SideBySide:
    """Workers that are timed at once. They share no data, so they show what the machine's cores can give."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers = workers

    @property
    def problem(self) -> str | None:
        return next((worker.problem for worker in self.workers if worker.problem), None)

    def time(self, action: str, repeats: int) -> float:
        """The seconds that one worker's task would take at the sum of their speeds."""
        with ThreadPoolExecutor(len(self.workers)) as pool:
            times = list(pool.map(lambda worker: worker.time(action, repeats), self.workers))
        return math.inf if self.problem else 1 / sum(1 / seconds for seconds in times)


Timed = TypeVar("Timed", bound=Worker | SideBySide)


def time_in_turns(
    workers: Iterable[Timed], action: str, settings: Settings, each_round: Callable[[], object] = lambda: None
) -> dict[Timed, float]:
    """The median seconds of one "epoch", "step", "predict" or "predict_batch", for each worker that lasts."""
    turn = settings.seconds / settings.rounds
    trials = {worker: _trial(worker, action, turn) for worker in workers}
    # An engine whose one epoch outlasts a turn gets fewer turns, and its trial counts as the first.
    turns = {worker: [trial] if trial > turn else [] for worker, trial in trials.items()}
    for _ in range(settings.rounds):
        time.sleep(_SETTLE_SECONDS)
        each_round()
        for worker, times in turns.items():
            if sum(times) < 2 * settings.seconds:
                time.sleep(_SETTLE_SECONDS)
                repeats = max(1, round(turn / trials[worker]))
                times.append(worker.time(action, repeats) / repeats)
    return {worker: statistics.median(times) for worker, times in turns.items() if not worker.problem}


def _trial(worker: Worker | SideBySide, action: str, turn: float) -> float:
    """A rough time of one action."""
    repeats = 1
    while (seconds := worker.time(action, repeats)) < turn / 8:
        repeats *= 4
    return seconds / repeats


def _environment(engine: str, settings: Settings) -> dict[str, str]:
    environment = dict(os.environ)
    for library in ("OMP", "MKL"):
        environment[f"{library}_NUM_THREADS"] = str(settings.threads)
    environment["OPENBLAS_NUM_THREADS"] = "1"  # NumPy's, which no engine computes with
    if ENGINES[engine].is_peer:
        environment.update(PEER_ALLOCATOR)
    if settings.cache:
        for variable in ("NETBUILDER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR"):
            environment[variable] = str(settings.cache / variable.partition("_")[0].lower())
        environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    return environment
