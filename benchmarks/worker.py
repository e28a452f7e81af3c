"""One engine on one workload, in a process of its own. Each line of JSON on its input calls a `Session` method."""

from __future__ import annotations

import json
import os
import resource
import sys
import time
import traceback
from pathlib import Path
from typing import Any

from benchmarks.engines import ENGINES, Engine, UnsupportedError
from benchmarks.workloads import at_first_size, make_workload

_REPEATED_STEPS = 4
_COMPARED_LOGITS = 1000


class Session:
    def start(self, engine: str, workload: str, sizes: dict[str, int], threads: int) -> str:
        """Build the engine and take its first step; returns the library's version."""
        self.workload = make_workload(workload, sizes)
        self.engine = ENGINES[engine].load()(self.workload, threads)
        self.first_loss = self.engine.step(0)
        return self.engine.version

    def keep_first_size(self, is_free: bool) -> None:
        """Go on with a new engine for `at_first_size`."""
        self.workload = at_first_size(self.workload, is_free)
        self.engine = type(self.engine)(self.workload, self.engine.threads)

    def warm_up(self) -> list[float]:
        """Run every path once; returns the losses on the way."""
        return _trajectory(self.engine, self.first_loss)

    def comparable_losses(self) -> list[float] | None:
        """The losses of `warm_up` under the others' update formula, if the engine's own differs."""
        other = self.engine.comparable()
        return None if other is None else _trajectory(other, other.step(0))

    def time(self, action: str, repeats: int) -> float:
        """The seconds that `repeats` epochs, single steps or predictions take."""
        engine, steps = self.engine, self.workload.steps
        start = time.perf_counter()
        if action == "epoch":
            engine.train(repeats)
        elif action == "step":
            for index in range(repeats):
                engine.step(index % steps)
        else:
            call = getattr(engine, action)
            for _ in range(repeats):
                call()
        return time.perf_counter() - start

    def logits(self, action: str) -> list[float]:
        """The first few that "predict" or "predict_batch" gives."""
        return getattr(self.engine, action)().ravel()[:_COMPARED_LOGITS].tolist()

    def time_whole_run(self, action: str = "epoch") -> float:
        """The seconds to build another engine like this one, plan, and train one epoch or do another action."""
        start = time.perf_counter()
        engine = type(self.engine)(self.workload, self.engine.threads)
        engine.train(1) if action == "epoch" else getattr(engine, action)()
        return time.perf_counter() - start

    def peak_memory(self) -> int:
        """The most resident bytes so far."""
        if sys.platform != "linux":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        # On Linux, ru_maxrss starts from the parent's peak.
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def _trajectory(engine: Engine, first_loss: float) -> list[float]:
    """Losses on one batch, so that they show what the update achieves. The last follows an epoch of `train`."""
    losses = [first_loss, *(engine.step(0) for _ in range(_REPEATED_STEPS - 1))]
    engine.train(1)
    return [*losses, engine.step(0)]


def serve() -> None:
    # Libraries print what they like, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    session = Session()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        answer: dict[str, Any]
        try:
            answer = {"value": getattr(session, method)(*arguments)}
        except UnsupportedError as error:
            answer = {"unsupported": str(error)}
        except Exception as error:
            traceback.print_exc()
            answer = {"error": traceback.format_exception_only(type(error), error)[0].splitlines()[0]}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    serve()
