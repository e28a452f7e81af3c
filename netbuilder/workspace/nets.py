"""A net that is ready to run in a workspace."""

from __future__ import annotations

import dataclasses
import threading
import time
from collections.abc import Mapping, Sequence

from netbuilder import execution
from netbuilder.core import Net
from netbuilder.errors import ArgumentError, UsageError
from netbuilder.execution.linking import Signature
from netbuilder.execution.reporting import explained, missing_input
from netbuilder.ops.derived import MAIN_OUTPUT
from netbuilder.proto.caffe2_pb2 import NetDef
from netbuilder.proto.devices import require_cpu

_SLICE_SECONDS = 0.05


def as_net_def(net: object) -> NetDef:
    """The definition behind a `Net`, a `ModelHelper`, a `NetDef` or its bytes."""
    if isinstance(net, NetDef):
        return net
    if isinstance(net, bytes):
        return NetDef.FromString(net)
    if isinstance(net, Net) or (hasattr(type(net), "Proto") and hasattr(net, "param_init_net")):
        return net.Proto()  # type: ignore[attr-defined]
    if type(net).__name__ == "NetDef":
        return NetDef.FromString(net.SerializeToString())  # type: ignore[attr-defined]
    raise UsageError(f"Expected a Net, a NetDef or its bytes, not {type(net).__name__} ({net!r:.60}).")


def _without_unfed_gradients(steps: list[execution.Instruction], store: execution.Store) -> list[execution.Instruction]:
    """Let gradient operators do without the gradients of side outputs that nobody has fed."""
    unfed = {name for name in execution.free_inputs(steps) if name not in store}

    def trimmed(step: execution.Instruction) -> execution.Instruction:
        main = MAIN_OUTPUT.get(step.schema.name)
        if step.derivation is None or main not in step.derivation.seeded:
            return step
        first = len(step.inputs) - len(step.derivation.seeded)
        named = zip(step.derivation.seeded, step.inputs[first:], strict=True)
        seeds = {place: name for place, name in named if place == main or name not in unfed}
        derivation = dataclasses.replace(step.derivation, seeded=tuple(seeds))
        return dataclasses.replace(step, inputs=(*step.inputs[:first], *seeds.values()), derivation=derivation)

    return list(map(trimmed, steps)) if unfed else steps


class CreatedNet:
    """A snapshot of a net's operators. It sees later feeds, and no later edits."""

    def __init__(
        self,
        proto: NetDef,
        store: execution.Store,
        lock: threading.RLock,
        earlier: Mapping[Signature, Sequence[str]] | None = None,
        defers: bool = False,
    ) -> None:
        require_cpu(proto.device_option)
        self.name, self.store, self._lock = proto.name, store, lock
        self._runs_under_way, self._is_closed = 0, False
        self.seed = proto.device_option.random_seed if proto.device_option.HasField("random_seed") else None
        self.steps = _without_unfed_gradients(execution.instructions_of(proto.op, earlier), store)
        self.require_inputs()
        self.runner = execution.Runner(self.steps, store, seed=self.seed, defers=defers)

    def require_inputs(self) -> None:
        for name in execution.free_inputs(self.steps):
            if name not in self.store:
                raise missing_input(next(step for step in self.steps if name in step.inputs), name, self.store)

    def declare_outputs(self) -> None:
        """Make the blobs that the net writes exist, so that a net that reads them can be created."""
        for name in self.runner.outputs:
            if name not in self.store:
                self.store[name] = None

    def run(self, num_iter: int = 1) -> None:
        """Run the net `num_iter` times."""
        with self._lock:
            self._runs_under_way += 1
            try:
                self._run(num_iter)
            finally:
                self._runs_under_way -= 1
                if self._is_closed:
                    self.close()

    def _run(self, num_iter: int) -> None:
        if num_iter == 1:
            self.runner.run()
        elif num_iter < 0:
            raise ArgumentError(f"num_iter is {num_iter}, and cannot be negative.")
        elif num_iter:
            self._repeat(num_iter)

    def _repeat(self, count: int) -> None:
        """Stay in compiled code, but come back often enough to feel Ctrl-C."""
        self.runner.run()
        count -= 1
        plan = self.runner.plan() if count else None
        if plan is None:
            self.runner.run(count)
            return
        size = 1
        with explained():
            while count:
                size, start = min(size, count), time.perf_counter()
                plan.run(size)
                count -= size
                size *= 2 if time.perf_counter() - start < _SLICE_SECONDS / 2 else 1

    def close(self) -> None:
        """Free the net's own blobs. If a thread is waiting in the middle of it, that thread does so at its end."""
        self._is_closed = True
        if self._runs_under_way:
            return
        self.runner.close()
