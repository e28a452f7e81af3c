"""Plans: nested loops over nets, which `workspace.RunPlan` runs."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from netbuilder.core.blob import BlobReference, ScopedName, as_list
from netbuilder.core.naming import UniqueNames
from netbuilder.core.net import Net, get_net_name
from netbuilder.errors import UsageError
from netbuilder.proto import caffe2_pb2


class ExecutionStep:
    """A loop over nets, or over other steps. It cannot change once it is part of another step or of a plan."""

    _step_names_used = UniqueNames()

    def __init__(self, name: str, nets: Net | Iterable[Net] | None = None, num_iter: int | None = None) -> None:
        self._step = caffe2_pb2.ExecutionStep(name=name or self._step_names_used.claim("step"), num_iter=num_iter)
        self._nets: dict[str, Net] = {}
        self._substeps: list[Any] = []
        self._is_used = False
        for net in as_list(nets):
            self.AddNet(net)

    def _editable(self) -> caffe2_pb2.ExecutionStep:
        if self._is_used:
            raise UsageError(f"The step {self.Name()!r} is part of a plan or a step already, and cannot change.")
        return self._step

    def __str__(self) -> str:
        return self.Name()

    def Name(self) -> str:
        return self._step.name

    def Proto(self) -> caffe2_pb2.ExecutionStep:
        return self._step

    def get_net(self, name: str) -> Net:
        return self._nets[name]

    def HasNets(self) -> bool:
        return bool(self._step.network)

    def HasSubsteps(self) -> bool:
        return bool(self._step.substep)

    def Nets(self) -> list[Net]:
        """The nets of this step and of those inside it."""
        return list(self._nets.values())

    def Substeps(self) -> list[Any]:
        return self._substeps

    def SetIter(self, num_iter: int) -> None:
        self._editable().num_iter = num_iter

    def SetCreateWorkspace(self, create_workspace: bool) -> None:
        self._editable().create_workspace = create_workspace

    def SetNumConcurrentInstances(self, num_concurrent_instances: int) -> None:
        self._editable().num_concurrent_instances = num_concurrent_instances

    def SetOnlyOnce(self, only_once: bool) -> None:
        self._editable().only_once = only_once

    def SetShouldStopBlob(self, should_stop_blob: BlobReference | str) -> None:
        """Loop until this blob is true. It is looked at after each net or substep."""
        self._editable().should_stop_blob = str(should_stop_blob)

    def RunEveryMillis(self, interval: int) -> None:
        """Make this a reporter: its parent runs it at this interval, and once at its end."""
        self._editable().run_every_ms = interval

    def SetReportNet(self, report_net: Net, report_interval: int) -> None:
        """Run a net every `report_interval` seconds, and once at the end."""
        step = self._editable()
        step.report_net, step.report_interval = report_net.Name(), report_interval
        self._nets.setdefault(report_net.Name(), report_net)

    def SetConcurrentSubsteps(self, concurrent_substeps: bool) -> None:
        if self.HasNets():
            raise UsageError("Only a step of substeps can run them concurrently; this one has nets.")
        self._editable().concurrent_substeps = concurrent_substeps

    def AddSubstep(self, substep: ExecutionStep | caffe2_pb2.ExecutionStep) -> ExecutionStep:
        step = self._editable()
        if self.HasNets():
            raise UsageError(f"The step {self.Name()!r} has nets, so it cannot have substeps too.")
        if isinstance(substep, ExecutionStep):
            substep._is_used = True
            if not (substep.HasNets() or substep.HasSubsteps()):
                return self
            self._nets.update(substep._nets)
        self._substeps.append(substep)
        step.substep.append(substep.Proto() if isinstance(substep, ExecutionStep) else substep)
        return self

    def AddNet(self, net: Net) -> ExecutionStep:
        step = self._editable()
        if self.HasSubsteps() or not isinstance(net, Net):
            raise UsageError(f"The step {self.Name()!r} takes either Net objects or substeps.")
        self._nets.setdefault(net.Name(), net)
        step.network.append(net.Name())
        return self

    def get_all_attributes(self, name: str) -> list[Any]:
        return [attribute for net in self._nets.values() for attribute in net.get_attributes(name)]

    @classmethod
    def create_from_proto(
        cls,
        step_proto: caffe2_pb2.ExecutionStep,
        net_obj_dict: dict[str, Net | None],
        net_proto_dict: Mapping[str, caffe2_pb2.NetDef],
    ) -> ExecutionStep:
        """Rebuild a step. Its nets are made from `net_proto_dict`, once each, and kept in `net_obj_dict`."""

        def net(name: str) -> Net:
            made = net_obj_dict[name] = net_obj_dict.get(name) or Net(net_proto_dict[name])
            return made

        step = cls(step_proto.name)
        step._step = copy.copy(step_proto)
        del step._step.network[:], step._step.substep[:]
        for name in step_proto.network:
            step.AddNet(net(name))
        for substep in step_proto.substep:
            step.AddSubstep(cls.create_from_proto(substep, net_obj_dict, net_proto_dict))
        if step_proto.HasField("report_net"):
            step.SetReportNet(net(step_proto.report_net), step_proto.report_interval)
        return step


class Plan:
    """Execution steps to run one after the other, with copies of the nets that they name."""

    def __init__(self, name_or_step: str | ExecutionStep) -> None:
        if not isinstance(name_or_step, str | ExecutionStep):
            raise UsageError(f"A Plan is made from a name or an ExecutionStep, not {type(name_or_step).__name__}.")
        self._plan = caffe2_pb2.PlanDef(name=str(name_or_step))
        self._nets: dict[str, Net] = {}
        self._steps: list[ExecutionStep] = []
        if isinstance(name_or_step, ExecutionStep):
            self.AddStep(name_or_step)

    def __str__(self) -> str:
        return self._plan.name

    def Proto(self) -> caffe2_pb2.PlanDef:
        return self._plan

    def AddNets(self, nets: Iterable[Net]) -> None:
        for net in nets:
            if get_net_name(net) not in self._nets:
                self._nets[get_net_name(net)] = net
                self._plan.network.append(net.Proto())

    def Nets(self) -> list[Net]:
        return list(self._nets.values())

    def AddStep(self, step: ExecutionStep) -> None:
        if not isinstance(step, ExecutionStep):
            raise UsageError(f"A plan takes an ExecutionStep, not {type(step).__name__}.")
        step._is_used = True
        if step.HasNets() or step.HasSubsteps():
            self._plan.execution_step.append(step.Proto())
            self._steps.append(step)
            self.AddNets(step.Nets())

    def Steps(self) -> list[ExecutionStep]:
        return self._steps

    def get_all_attributes(self, name: str) -> list[Any]:
        return [attribute for net in self._nets.values() for attribute in net.get_attributes(name)]

    @classmethod
    def create_from_proto(cls, plan_proto: caffe2_pb2.PlanDef) -> Plan:
        plan, nets = cls(plan_proto.name), {net.name: net for net in plan_proto.network}
        made: dict[str, Net | None] = {}
        for step in plan_proto.execution_step:
            plan.AddStep(ExecutionStep.create_from_proto(step, made, nets))
        return plan


def to_execution_step(step_or_nets: Any, default_name: str | None = None) -> ExecutionStep:
    """A step as it is; a net, a list of nets or steps, or a `NetBuilder`, as a step."""
    if isinstance(step_or_nets, ExecutionStep):
        return step_or_nets
    stop_blob = None
    if not isinstance(step_or_nets, Net) and hasattr(step_or_nets, "get"):
        default_name = default_name or getattr(step_or_nets, "name", None)
        step_or_nets, stop_blob = step_or_nets.get(), getattr(step_or_nets, "_stop_blob", None)
    return execution_step(default_name, step_or_nets, should_stop_blob=stop_blob)


def execution_step(
    default_name: str | None,
    steps_or_nets: Any,
    num_iter: int | None = None,
    report_net: Net | None = None,
    report_interval: int | None = None,
    concurrent_substeps: bool | None = None,
    should_stop_blob: BlobReference | str | None = None,
    only_once: bool | None = None,
    num_concurrent_instances: int | None = None,
    create_workspace: bool = False,
    run_every_ms: int | None = None,
) -> ExecutionStep:
    """A step that runs a net, a step or a list of them: `num_iter` times, or until `should_stop_blob` is true."""
    if should_stop_blob is not None and num_iter is not None:
        raise UsageError("Give a step either should_stop_blob or num_iter.")
    if report_net is not None and report_interval is None:
        raise UsageError("A report_net needs a report_interval, in seconds.")
    step = ExecutionStep(default_name or "", num_iter=1 if should_stop_blob is None and num_iter is None else num_iter)
    step.Proto().MergeFrom(
        caffe2_pb2.ExecutionStep(
            should_stop_blob=None if should_stop_blob is None else str(should_stop_blob),
            only_once=only_once,
            concurrent_substeps=concurrent_substeps,
            num_concurrent_instances=num_concurrent_instances,
            create_workspace=create_workspace or None,
            run_every_ms=run_every_ms,
        )
    )
    if report_net is not None and report_interval is not None:
        step.SetReportNet(report_net, report_interval)
    children = list(steps_or_nets) if isinstance(steps_or_nets, list | tuple) else [steps_or_nets]
    for child in [] if steps_or_nets is None else children:
        if all(isinstance(each, Net) for each in children):
            step.AddNet(child)
        elif isinstance(child, Net | ExecutionStep | list | tuple) or hasattr(child, "get"):
            step.AddSubstep(to_execution_step(child))
        else:
            raise UsageError(f"A step runs nets and other steps, not {type(child).__name__}.")
    return step


def scoped_execution_step(name: str, *args: Any, **kwargs: Any) -> ExecutionStep:
    """`execution_step` with the name scope in front of its name."""
    return execution_step(ScopedName(name) if name else name, *args, **kwargs)
