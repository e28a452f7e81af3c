"""`Workspace`: one set of blobs and nets."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Concatenate, ParamSpec, TypeVar

import numpy as np

from netbuilder import core, execution
from netbuilder.core import BlobReference
from netbuilder.errors import ArgumentError, DataError, MissingBlobError, UsageError, did_you_mean
from netbuilder.execution.instructions import HIDDEN
from netbuilder.execution.linking import Signature
from netbuilder.ops import derived
from netbuilder.ops.python import TensorCPU
from netbuilder.ops.queues import BlobsQueue
from netbuilder.proto import blob_files
from netbuilder.proto.caffe2_pb2 import DeviceOption, NetDef, OperatorDef, PlanDef, Role
from netbuilder.proto.devices import require_cpu
from netbuilder.workspace import plans
from netbuilder.workspace.nets import CreatedNet, as_net_def

P = ParamSpec("P")
T = TypeVar("T")

_RECENT = 8
"""How many nets and operators that were run once stay planned, since scripts run them again in loops."""
_REMEMBERED = 4096
"""For how many operators that were run once a gradient operator can still follow."""
_NUMBERS = frozenset(map(np.dtype, "?bBhHiIlLqQefd"))


def blob_name(name: Any) -> str:
    if isinstance(name, str | BlobReference):
        return str(name)
    if isinstance(name, bytes):
        return name.decode()
    raise UsageError(f"A blob is named by a string or a BlobReference, not {type(name).__name__} ({name!r:.60}).")


def _admitted(name: str, value: Any) -> Any:
    """What a blob holds when it is fed `value`."""
    if isinstance(value, str | bytes):
        return value.encode() if isinstance(value, str) else value
    if type(value).__name__ == "TensorProto":
        return blob_files.to_array(value)
    if not hasattr(value, "__array__"):
        raise DataError(
            f"The blob {name!r} can be fed an array or a string, not a {type(value).__name__}. "
            "Write np.array(value, dtype=np.float32), or the type that its readers need."
        )
    array = np.asarray(value)
    if array.dtype.kind in "SUO":
        items = array.ravel().tolist()
        if all(isinstance(item, str | bytes) for item in items):
            return np.array([x.encode() if isinstance(x, str) else x for x in items], object).reshape(array.shape)
    if array.dtype.newbyteorder("=") not in _NUMBERS:
        raise DataError(f"The blob {name!r} can hold numbers or strings, not elements of the type {array.dtype}.")
    return array


def _in_turn(method: Callable[Concatenate[Workspace, P], T]) -> Callable[Concatenate[Workspace, P], T]:
    @functools.wraps(method)
    def locked(self: Workspace, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self.lock:
            return method(self, *args, **kwargs)

    return locked


class Blob:
    """A handle on one blob of a workspace."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self._workspace, self._name = workspace, name

    def feed(self, arg: Any, device_option: DeviceOption | None = None) -> bool:
        return self._workspace.feed_blob(self._name, arg, device_option)

    def fetch(self) -> Any:
        return self._workspace.fetch_blob(self._name)

    def is_tensor(self) -> bool:
        return isinstance(self._workspace.store.get(self._name), np.ndarray)

    def tensor(self) -> TensorCPU:
        """The blob's tensor, whose `data` is no copy."""
        if self._workspace.store.get(self._name) is None:
            self.feed(np.zeros(0, np.float32))
        return _LiveTensor(self._workspace, self._name)

    as_tensor = tensor

    def serialize(self, name: Any) -> bytes:
        return blob_files.to_blob_proto(blob_name(name), self.fetch()).SerializeToString()

    def deserialize(self, content: bytes) -> None:
        with self._workspace.lock:
            self._workspace.store[self._name] = blob_files.from_blob_bytes(content)


class _LiveTensor(TensorCPU):
    def __init__(self, workspace: Workspace, name: str) -> None:
        self._workspace, self._name = workspace, name

    @property
    def data(self) -> np.ndarray:
        return self._workspace.store[self._name]

    def feed(self, array: Any) -> None:
        self._workspace.feed_blob(self._name, array)


class _Blobs(Mapping[Any, Blob]):
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    def __getitem__(self, name: Any) -> Blob:
        if not self._workspace.has_blob(name):
            raise self._workspace.missing(blob_name(name))
        return Blob(self._workspace, blob_name(name))

    def __setitem__(self, name: Any, value: Any) -> None:
        self._workspace.feed_blob(name, value)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._workspace.store))

    def __len__(self) -> int:
        return len(self._workspace.store)


class Workspace:
    """Blobs, and the nets that were created on them. The functions of `workspace` act on `Workspace.current`.

    Threads take turns: a call has the workspace to itself, except while a net waits on a queue or runs a `Python`
    operator.
    """

    current: ClassVar[Workspace]

    def __init__(self, root_folder: str | os.PathLike[str] = ".") -> None:
        # The store does not keep us alive, so dropping a workspace frees its arrays without a wait for the collector.
        self.store = execution.Store(folder=os.fspath(root_folder), owner=weakref.proxy(self))
        self.lock = threading.RLock()
        self.nets: dict[str, CreatedNet] = {}
        self._recent: OrderedDict[int, tuple[Any, int, CreatedNet]] = OrderedDict()
        self._earlier: dict[Signature, Sequence[str]] = {}
        self._readers: dict[str, set[Signature]] = defaultdict(set)
        self._seeds: dict[Signature, int] = {}

    @property
    def blobs(self) -> Mapping[Any, Blob]:
        return _Blobs(self)

    @contextlib.contextmanager
    def unlocked(self) -> Iterator[None]:
        """Give up this thread's turn for the length of a block, however deep in calls it is."""
        depth = 0
        try:
            with contextlib.suppress(RuntimeError):  # It says that the lock is not ours, or no longer.
                while True:
                    self.lock.release()
                    depth += 1
            yield
        finally:
            for _ in range(depth):
                self.lock.acquire()

    def close_queues(self, drop: bool = False) -> None:
        """Wake every thread that waits on a queue of this workspace."""
        for value in list(self.store.objects.values()):
            if isinstance(value, BlobsQueue):
                value.close(drop)

    def missing(self, name: str) -> MissingBlobError:
        if name in self.store:
            return MissingBlobError(f"The blob {name!r} has no value yet. Feed it, or run the net that writes it.")
        return MissingBlobError(f"The workspace has no blob {name!r}.{did_you_mean(name, self.store)}")

    def has_blob(self, name: Any) -> bool:
        return blob_name(name) in self.store

    @_in_turn
    def create_blob(self, name: Any) -> Blob:
        if not self.has_blob(name):
            self.store[blob_name(name)] = None
        return Blob(self, blob_name(name))

    @_in_turn
    def remove_blob(self, name: Any) -> bool:
        existed = self.has_blob(name)
        if existed:
            del self.store[blob_name(name)]
        return existed

    def feed_blob(self, name: Any, arr: Any, device_option: DeviceOption | None = None) -> bool:
        if type(name) is not str:
            name = blob_name(name)
        if device_option is not None:
            require_cpu(device_option)
        with self.lock:
            if type(arr) is np.ndarray and arr.dtype in _NUMBERS:
                self.store.memory.put(name, arr)
            else:
                self.store[name] = _admitted(name, arr)
        return True

    def fetch_blob(self, name: Any) -> Any:
        if type(name) is not str:
            name = blob_name(name)
        with self.lock:
            value = self.store.get(name)
            if value is None:
                raise self.missing(name)
            return value.copy() if isinstance(value, np.ndarray) else value

    @_in_turn
    def create_net(self, net: Any, overwrite: bool = False) -> CreatedNet:
        """Take a snapshot of a net, to be run by its name. All that it reads must exist."""
        proto = as_net_def(net)
        if proto.name in self.nets and not overwrite:
            raise ArgumentError(f"The net {proto.name!r} was created before. Pass overwrite=True to replace it.")
        created = CreatedNet(proto, self.store, self.lock, defers=True)
        created.declare_outputs()
        if proto.name in self.nets:
            self.nets[proto.name].close()
        self.nets[proto.name] = created
        return created

    def net(self, name: str) -> CreatedNet:
        if name not in self.nets:
            raise MissingBlobError(f"No net {name!r} was created. Call CreateNet first.{did_you_mean(name, self.nets)}")
        return self.nets[name]

    def run(self, obj: Any) -> None:
        """Run a net, an operator, a plan or an execution step once."""
        if isinstance(obj, OperatorDef):
            self.run_operator(obj)
        elif isinstance(obj, core.Plan | core.ExecutionStep | PlanDef):
            self.run_plan(obj)
        else:
            self.run_net_once(obj)

    @_in_turn
    def run_net_once(self, net: Any) -> None:
        proto = as_net_def(net)
        created = self._recall(proto) or self._remember(proto, CreatedNet(proto, self.store, self.lock))
        created.runner.restart(created.seed)
        created.run()

    @_in_turn
    def run_operator(self, op: OperatorDef | bytes) -> None:
        """Run one operator, and keep what its gradient operator needs if that is run next."""
        op = OperatorDef.FromString(op) if isinstance(op, bytes) else op
        if not isinstance(op, OperatorDef):
            raise UsageError(f"Expected an OperatorDef, such as core.CreateOperator makes, not {type(op).__name__}.")
        created = None if op.is_gradient_op else self._recall(op)
        created = created or self._remember(op, CreatedNet(NetDef(op=[op]), self.store, self.lock, self._earlier))
        step = created.steps[-1]
        signature = (step.type.removesuffix(derived.SUFFIX) if step.derivation else step.type, *step.recorded)
        created.runner.restart(self._seeds.get(signature) if step.derivation else None)
        if step.derivation is None:
            self._note_forward(signature, step, created.runner.seed)
        created.run()

    def _note_forward(self, signature: Signature, step: execution.Instruction, seed: int) -> None:
        """Keep the old values of what this operator overwrites, for itself and for those that have read them."""
        if step.role is not Role.FORWARD:
            return
        self._forget(signature)
        self._earlier[signature], self._seeds[signature] = list(step.inputs), seed
        for name in step.inputs if step.schema.differentiable else ():
            self._readers[name].add(signature)
        for name in step.outputs:
            for reader in self._readers.pop(name, ()) if isinstance(self.store.get(name), np.ndarray) else ():
                kept = f"{HIDDEN}before {reader[0]} {hash(reader)}{HIDDEN}{name}"
                self.store[kept] = self.store[name]
                self._earlier[reader] = [kept if source == name else source for source in self._earlier[reader]]
        if len(self._earlier) > _REMEMBERED:
            self._forget(next(iter(self._earlier)))

    def _forget(self, signature: Signature) -> None:
        self._seeds.pop(signature, None)
        for name in self._earlier.pop(signature, ()):
            if execution.is_hidden(name):
                self.store.pop(name, None)
            else:
                self._readers[name].discard(signature)

    def _recall(self, proto: NetDef | OperatorDef) -> CreatedNet | None:
        entry = self._recent.get(id(proto))
        if entry is None or entry[1] != proto.revision:
            return None
        self._recent.move_to_end(id(proto))
        return entry[2]

    def _remember(self, proto: NetDef | OperatorDef, created: CreatedNet) -> CreatedNet:
        if id(proto) in self._recent:
            self._recent.pop(id(proto))[2].close()
        self._recent[id(proto)] = (proto, proto.revision, created)
        if len(self._recent) > _RECENT:
            self._recent.popitem(last=False)[1][2].close()
        return created

    def run_plan(self, plan: Any) -> None:
        plans.run(plan, self)

    @_in_turn
    def clear(self) -> None:
        """Drop all blobs and nets."""
        self.close_queues(drop=True)
        self.store.discard_all("")
        for created in [*self.nets.values(), *(entry[2] for entry in self._recent.values())]:
            created.close()
        for table in (self.nets, self._recent, self._earlier, self._readers, self._seeds):
            table.clear()


Workspace.current = Workspace()
