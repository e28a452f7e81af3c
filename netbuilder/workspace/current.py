"""The functions that act on the current workspace, and the table of named workspaces."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import warnings
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

import numpy as np

from netbuilder import ops, scope
from netbuilder.core import Net, get_net_name
from netbuilder.errors import ArgumentError, MissingBlobError, NetBuilderError, NetBuilderWarning, did_you_mean
from netbuilder.proto.caffe2_pb2 import DeviceOption, OperatorDef
from netbuilder.workspace.nets import as_net_def
from netbuilder.workspace.space import Workspace, blob_name

_workspaces = {"default": Workspace.current}


def SwitchWorkspace(name: str, create_if_missing: bool = False) -> None:
    """Make a named workspace the current one."""
    if name not in _workspaces:
        if not create_if_missing:
            raise MissingBlobError(f"There is no workspace {name!r}.{did_you_mean(name, _workspaces)}")
        _workspaces[name] = Workspace()
    Workspace.current = _workspaces[name]


def CurrentWorkspace() -> str:
    """The name of the current workspace."""
    return next(name for name, workspace in _workspaces.items() if workspace is Workspace.current)


def Workspaces() -> list[str]:
    return sorted(_workspaces)


@contextlib.contextmanager
def WorkspaceGuard(workspace_name: str) -> Iterator[None]:
    """Work in a named workspace, made if need be, for the length of a block."""
    before = CurrentWorkspace()
    SwitchWorkspace(workspace_name, True)
    try:
        yield
    finally:
        SwitchWorkspace(before)


def ResetWorkspace(root_folder: str | os.PathLike[str] | None = None) -> bool:
    """Drop the current workspace's blobs and nets. Operators write their files into `root_folder`."""
    if root_folder is not None:
        os.makedirs(root_folder, exist_ok=True)
        Workspace.current.store.folder = os.fspath(root_folder)
    Workspace.current.clear()
    return True


def RootFolder() -> str:
    return Workspace.current.store.folder


def Blobs() -> list[str]:
    return sorted(Workspace.current.store)


def Nets() -> list[str]:
    return sorted(Workspace.current.nets)


def HasBlob(name: Any) -> bool:
    return Workspace.current.has_blob(name)


def CreateBlob(name: Any) -> bool:
    """Make a blob exist without a value, so that a net that reads it can be created."""
    Workspace.current.create_blob(name)
    return True


def ResetBlob(name: Any) -> None:
    """Free a blob's value."""
    if not HasBlob(name):
        raise Workspace.current.missing(blob_name(name))
    with Workspace.current.lock:
        Workspace.current.store[blob_name(name)] = None


def FeedBlob(name: Any, arr: Any, device_option: DeviceOption | None = None) -> bool:
    """Copy an array or a string into a blob. Name scopes do not apply. Any shape will do, at any time."""
    return Workspace.current.feed_blob(name, arr, device_option or scope.CurrentDeviceScope())


def FetchBlob(name: Any) -> Any:
    """A copy of a blob's value. For a blob that has none yet it warns, and returns a description as Caffe2 does."""
    try:
        return Workspace.current.fetch_blob(name)
    except MissingBlobError as error:
        if not HasBlob(name):
            raise
        # Scripts print or store all of `Blobs()`, also between CreateNet and the first run.
        warnings.warn(str(error), NetBuilderWarning, stacklevel=2)
        return f"{blob_name(name)}, a blob without a value (uninitialized).".encode()


def FetchBlobs(names: Iterable[Any]) -> list[Any]:
    return [FetchBlob(name) for name in names]


def GetBlobSizeBytes(name: Any) -> int:
    value = np.asarray(Workspace.current.fetch_blob(name))
    return value.nbytes + (sum(map(len, value.flat)) if value.dtype == object else 0)


def SerializeBlob(name: Any) -> bytes:
    """The blob as the bytes of a `BlobProto`."""
    return Workspace.current.blobs[name].serialize(name)


def DeserializeBlob(name: Any, content: bytes) -> None:
    Workspace.current.create_blob(name).deserialize(content)


def CreateNet(net: Any, overwrite: bool = False, input_blobs: Iterable[Any] | None = None) -> bool:
    """Take a snapshot of a net for `RunNet`. All that it reads must exist, or be named in `input_blobs`."""
    for name in input_blobs or ():
        CreateBlob(name)
    Workspace.current.create_net(net, overwrite)
    return True


def RunNet(name: Any, num_iter: int = 1, allow_fail: bool = False) -> bool:
    """Run a created net, given as the net or its name. With `allow_fail`, an error gives False."""
    try:
        Workspace.current.net(name if type(name) is str else GetNetName(name)).run(num_iter)
    except NetBuilderError:
        if not allow_fail or GetNetName(name) not in Workspace.current.nets:
            raise
        return False
    return True


def RunNetOnce(net: Any) -> bool:
    """Run a net as it is now, without creating it."""
    Workspace.current.run_net_once(net)
    return True


def RunOperatorOnce(operator: OperatorDef | bytes) -> bool:
    Workspace.current.run_operator(operator)
    return True


def RunOperatorsOnce(operators: Iterable[OperatorDef | bytes]) -> bool:
    return all(map(RunOperatorOnce, operators))


def RunOperatorMultiple(operator: OperatorDef | bytes, num_runs: int) -> bool:
    return RunOperatorsOnce([operator] * num_runs)


def RunPlan(plan_or_step: Any) -> bool:
    """Run a `Plan` or an `ExecutionStep`. Its nets are created anew."""
    Workspace.current.run_plan(plan_or_step)
    return True


class BackgroundPlan:
    """A plan that runs in a thread. Other threads can use its workspace between its nets."""

    def __init__(self, plan: Any, workspace: Workspace) -> None:
        self._succeeded = False
        self._thread = threading.Thread(target=self._run, args=(plan, workspace), daemon=True)
        self._thread.start()

    def _run(self, plan: Any, workspace: Workspace) -> None:
        workspace.run_plan(plan)
        self._succeeded = True

    def is_done(self) -> bool:
        self._thread.join(0.001)
        return not self._thread.is_alive()

    def is_succeeded(self) -> bool:
        return self._succeeded


def RunPlanInBackground(plan_or_step: Any) -> BackgroundPlan:
    return BackgroundPlan(plan_or_step, Workspace.current)


def BenchmarkNet(name: Any, warmup_runs: int, main_runs: int, run_individual: bool = False) -> list[float]:
    """A list of one number: the milliseconds that a run of a created net takes."""
    if run_individual:
        warnings.warn("Operators are fused, so BenchmarkNet times only the whole net.", NetBuilderWarning, stacklevel=2)
    if main_runs < 1:
        raise ArgumentError(f"main_runs is {main_runs}, and must be at least 1.")
    RunNet(name, warmup_runs)
    start = time.perf_counter()
    RunNet(name, main_runs)
    return [(time.perf_counter() - start) * 1000 / main_runs]


def BenchmarkNetOnce(name: Any) -> float:
    """The milliseconds that one run of a created net takes."""
    return BenchmarkNet(name, 0, 1)[0]


def RegisteredOperators() -> list[str]:
    return ops.operator_names()


def GetNameScope() -> str:
    return scope.CurrentNameScope()


def GetNetName(net: Any) -> str:
    return get_net_name(net if isinstance(net, str | Net) else as_net_def(net))


def StringifyProto(obj: Any) -> bytes:
    """The bytes of a message, or of the message behind a net or a plan."""
    return obj if isinstance(obj, bytes) else (obj.Proto() if hasattr(type(obj), "Proto") else obj).SerializeToString()


StringifyBlobName = blob_name
StringifyNetName = GetNetName


class _BlobDict(MutableMapping[Any, Any]):
    """The current workspace as a dict: reading fetches, and writing feeds."""

    def __getitem__(self, name: Any) -> Any:
        return FetchBlob(name)

    def __setitem__(self, name: Any, value: Any) -> None:
        FeedBlob(name, value)

    def __delitem__(self, name: Any) -> None:
        if not Workspace.current.remove_blob(name):
            raise Workspace.current.missing(blob_name(name))

    def __contains__(self, name: object) -> bool:
        return HasBlob(name)

    def __iter__(self) -> Iterator[str]:
        return iter(Blobs())

    def __len__(self) -> int:
        return len(Workspace.current.store)


blobs = _BlobDict()
