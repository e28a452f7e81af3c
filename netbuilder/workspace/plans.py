"""Runs plans. Concurrent steps take turns, one net at a time, so they repeat exactly.

A step that waits on a queue cannot hand over its turn, so in a plan with queues each concurrent step has a thread.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from netbuilder import core
from netbuilder.errors import ArgumentError, MissingBlobError, UsageError
from netbuilder.ops.queues import WAITING_OPERATORS
from netbuilder.proto.caffe2_pb2 import ExecutionStep, PlanDef
from netbuilder.proto.values import nested_operators

if TYPE_CHECKING:
    from netbuilder.workspace.space import Workspace

Turns = Generator[None, None, None]
"""Yields after each net, to let other steps run."""
_TURN_SECONDS = 0.01


def run(plan: Any, workspace: Workspace) -> None:
    if isinstance(plan, core.ExecutionStep):
        plan = core.Plan(plan)
    proto = (
        plan.Proto() if isinstance(plan, core.Plan) else PlanDef.FromString(plan) if isinstance(plan, bytes) else plan
    )
    if not isinstance(proto, PlanDef):
        raise UsageError(f"Expected a Plan, an ExecutionStep, a PlanDef or its bytes, not {type(plan).__name__}.")
    execution = _Execution(proto, workspace)
    for step in proto.execution_step:
        for _ in execution.instances(step):
            pass


def _interleaved(runs: Iterable[Turns]) -> Turns:
    active = list(runs)
    while active:
        for turns in list(active):
            if next(turns, turns) is turns:
                active.remove(turns)
            yield


class _Execution:
    def __init__(self, plan: PlanDef, workspace: Workspace) -> None:
        self.workspace = workspace
        self.definitions = {net.name: net for net in plan.network}
        self.created: set[str] = set()
        operators = (each for net in plan.network for op in net.op for each in (op, *nested_operators(op)))
        self.waits = any(op.type in WAITING_OPERATORS for op in operators)

    def together(self, runs: list[Turns]) -> Turns:
        return self.threaded(runs) if self.waits and len(runs) > 1 else _interleaved(runs)

    def threaded(self, runs: list[Turns]) -> Turns:
        """An error in one run, or Ctrl-C, closes the queues and ends the others."""
        failures: list[BaseException] = []

        def finish(turns: Turns) -> None:
            try:
                while not failures and next(turns, turns) is not turns:
                    pass
            except BaseException as error:
                failures.append(error)
                self.workspace.close_queues()

        threads = [threading.Thread(target=finish, args=(turns,), daemon=True) for turns in runs]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.is_alive():
                    thread.join(_TURN_SECONDS)
                    yield
        except BaseException as error:
            failures.append(error)
            self.workspace.close_queues()
            raise
        if failures:
            raise failures[0]

    def run_net(self, name: str, count: int = 1) -> None:
        if name not in self.definitions:
            raise MissingBlobError(f"A step names the net {name!r}, which the plan does not hold.")
        with self.workspace.lock:
            if name not in self.created:
                self.workspace.create_net(self.definitions[name], overwrite=True)
                self.created.add(name)
        self.workspace.nets[name].run(count)

    def should_stop(self, step: ExecutionStep) -> bool:
        value = self.workspace.store.get(step.should_stop_blob) if step.should_stop_blob else None
        if value is not None and np.size(value) != 1:
            raise ArgumentError(f"The stop blob {step.should_stop_blob!r} must hold one truth value.")
        return value is not None and bool(value)

    def instances(self, step: ExecutionStep) -> Turns:
        if step.network and step.substep:
            raise ArgumentError(f"The step {step.name!r} has both nets and substeps.")
        if step.criteria_network:
            raise ArgumentError(f"The step {step.name!r} has a criteria_network. Use should_stop_blob.")
        if step.create_workspace and step.num_concurrent_instances > 1:
            raise ArgumentError(f"The instances of the step {step.name!r} cannot each have a workspace. Run one.")
        before = set(self.workspace.store) if step.create_workspace else None
        yield from self.together([self.reported(step) for _ in range(max(step.num_concurrent_instances, 1))])
        for name in () if before is None else set(self.workspace.store) - before:
            self.workspace.remove_blob(name)

    def reported(self, step: ExecutionStep) -> Turns:
        """The loop of a step, with its reporters run whenever they are due, and once at its end."""
        reporters = [(sub, sub.run_every_ms / 1000) for sub in step.substep if sub.HasField("run_every_ms")]
        if step.report_net:
            reporters.append((ExecutionStep(network=[step.report_net]), step.report_interval))
        due = [time.monotonic() + interval for _, interval in reporters]
        for _ in self.loop(step, alone=not reporters):
            for index, (reporter, interval) in enumerate(reporters):
                if time.monotonic() >= due[index]:
                    yield from self.instances(reporter)
                    due[index] = time.monotonic() + interval
            yield
        for reporter, _ in reporters:
            yield from self.instances(reporter)

    def loop(self, step: ExecutionStep, alone: bool) -> Turns:
        if step.should_stop_blob and step.HasField("num_iter"):
            raise ArgumentError(f"The step {step.name!r} has both should_stop_blob and num_iter.")
        endless = bool(step.should_stop_blob) and not step.only_once
        remaining = step.num_iter if step.HasField("num_iter") else 1
        if alone and len(step.network) == 1 and not step.should_stop_blob:
            self.run_net(step.network[0], max(remaining, 0))
            yield
            return
        substeps = [sub for sub in step.substep if not sub.HasField("run_every_ms")]
        while endless or remaining > 0:
            remaining -= 1
            for name in step.network:
                self.run_net(name)
                yield
                if self.should_stop(step):
                    return
            runs = [self.instances(sub) for sub in substeps]
            for turns in [self.together(runs)] if step.concurrent_substeps else runs:
                yield from turns
                if self.should_stop(step):
                    return
            if endless and step.should_stop_blob not in self.workspace.store:
                raise self.workspace.missing(step.should_stop_blob)
