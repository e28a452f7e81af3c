"""`NetBuilder`: a `with` block that collects nets, and the blocks nested in it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any, TypeVar

from netbuilder import context, control_ops_util, core
from netbuilder.core import BlobReference, ExecutionStep, Net
from netbuilder.errors import UsageError

Builder = TypeVar("Builder", bound="NetBuilder")


def set_flag(net: Net, blob: BlobReference | None, value: bool) -> BlobReference:
    return net.ConstantFill([], blob or 1, value=value, dtype=core.DataType.BOOL)


class NetBuilder(context.Managed):
    """Collects what `ops` records inside `with NetBuilder() as builder:`.

    Run it as `core.to_execution_step(builder)`. With `_use_control_ops=True`, `builder.get()` is a single net, in
    which blocks are If and While operators: it can be differentiated, and its loops run in compiled code.

    Args:
        name: The prefix of the names of its nets.
        initial_scope: Blobs from outside that `IfNet` and `WhileNet` blocks may read and write.
    """

    _repeats = True
    """Whether a block with a stop blob starts again until it is stopped."""

    def __init__(
        self,
        name: str | None = None,
        initial_scope: Iterable[Any] | None = None,
        _stop_blob_required: bool = False,
        _stop_blob: BlobReference | None = None,
        _fullname: str | None = None,
        _use_control_ops: bool = False,
    ) -> None:
        if name and _fullname:
            raise UsageError("Give a NetBuilder either a name or a _fullname.")
        self._parent = parent = NetBuilder.current(required=False)
        self.name: str = _fullname or "/".join(part for part in (parent and parent.name, name) if part)
        self._use_control_ops: bool = _use_control_ops or (parent is not None and parent._use_control_ops)
        self._scope: set[str] = {str(blob) for blob in initial_scope or ()} | (parent._visible() if parent else set())
        self._stop_blob, self._stop_blob_required = _stop_blob, _stop_blob_required
        self._children: list[Any] = []
        self._stops: list[int] = []
        """For each `stop_if`, the number of children up to and with it."""
        self._net: Net | None = None
        self._open_if: Any = None
        """The `IfNet` block that an `Else` would belong to."""
        self._is_frozen = False
        self._contexts = contextlib.ExitStack()

    @classmethod
    def current(cls, value: Any = None, required: bool = True) -> Any:
        """The innermost open builder."""
        builder = super().current(value, required=False)
        if required and builder is None:
            raise UsageError("`ops` records into a builder. Use it inside `with NetBuilder():`.")
        return builder

    def __enter__(self: Builder) -> Builder:
        self._require_open()
        context.push(self)
        self._contexts.callback(context.remove, self)
        self._contexts.enter_context(core.net_name_prefix(self.name))
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._contexts:
            if error_type is None:
                self._finish()
                if self._stop_blob_required and self._stop_blob is None:
                    raise UsageError("This loop would never end. Give it a count, or call ops.stop_if inside it.")
                self.freeze()
        if error_type is None:
            self._deliver()

    def _finish(self) -> None:
        """Record what ends the block."""

    def _deliver(self) -> None:
        """Hand the finished block to the one around it. A plain builder is added by its user, if at all."""

    def __str__(self) -> str:
        return self.name or "Un-named NetBuilder"

    def _require_open(self) -> None:
        if self._is_frozen:
            raise UsageError(f"The block of {self} has ended, so nothing can be added to it.")

    def _visible(self) -> set[str]:
        """The blobs that a block nested here shares with this one."""
        names = set(self._scope)
        for child in self._children:
            if isinstance(child, NetBuilder):
                names |= child._visible()
            else:
                names.update(*(net.UsedBlobNames() for net in ([child] if isinstance(child, Net) else child.Nets())))
        return names

    def add(self, child: Any) -> Any:
        """Append a net, an execution step or another builder, and return it."""
        self._require_open()
        if not isinstance(child, Net | ExecutionStep | NetBuilder):
            raise UsageError(f"A NetBuilder holds nets, execution steps and builders, not {type(child).__name__}.")
        if self._use_control_ops and isinstance(child, ExecutionStep):
            raise UsageError(f"The step {child} cannot be part of a single net. Add its nets, or use ops.loop.")
        self._children.append(child)
        self._net = self._open_if = None
        return child

    def current_net(self, name: str | None = None) -> Net:
        """The net that operators are recorded into; with `name`, a new one."""
        self._require_open()
        if self._net is None or name is not None:
            with core.net_name_prefix(self.name):
                self._net = self.add(Net(name or ""))
        self._open_if = None
        return self._net

    def stop_blob(self) -> BlobReference:
        """The boolean that ends this block once it is true. It is false each time the block starts."""
        if self._stop_blob is None:
            self._require_open()
            with core.net_name_prefix(self.name):
                start = Net("start")
            self._stop_blob = set_flag(start, BlobReference(start.NextName("stop_blob")), False)
            self._children.insert(0, start)
        return self._stop_blob

    def stop_if(self, blob: Any) -> None:
        """Skip the rest of this block, and end it, if the single boolean `blob` holds."""
        stop, net = self.stop_blob(), self.current_net()
        net.Reshape(blob, stop, shape=[])  # A stop blob that changed its shape would keep a loop from compiling.
        self._stops.append(len(self._children))
        self._net = None

    def freeze(self) -> None:
        """End the recording."""
        if self._is_frozen:
            return
        for child in self._children:
            if isinstance(child, NetBuilder):
                child.freeze()
        if self._use_control_ops and self._children:
            self._children, self._stop_blob = [self._as_one_net()], None
        self._is_frozen = True

    def get(self) -> list[Any]:
        """The nets and the nested builders, in order. Nothing can be added after this."""
        self.freeze()
        return self._children

    def _as_one_net(self) -> Net:
        if self._stop_blob is None:
            return self.merge_nets(self._children)
        net, stop = Net("block"), self._stop_blob
        going_on = BlobReference(net.NextName("going_on"))
        outer = self._scope | {str(stop), str(going_on)}
        set_flag(net, stop, False)
        parts = [self._children[a:b] for a, b in zip([0, *self._stops], [*self._stops, None], strict=True)]
        body = self._guarded([self.merge_nets(part) for part in parts], outer)
        if not self._repeats:
            return net.AppendNet(body)
        test = Net("test")
        test.Not(stop, going_on)
        control_ops_util.add_while_op(net, going_on, outer, body, test)
        return net

    def _guarded(self, parts: list[Net], outer: set[str]) -> Net:
        """The first part, and then the others unless it has stopped."""
        net = Net("part").AppendNet(parts[0])
        if any(part.Proto().op for part in parts[1:]):
            outer = outer | net.UsedBlobNames()
            control_ops_util.add_if_op(net, net.Not(self._stop_blob), outer, self._guarded(parts[1:], outer))
        return net

    @staticmethod
    def merge_nets(nets_or_builders: Iterable[Any], outer_blob_names: Iterable[Any] = ()) -> Net:
        """One net with the operators of all. Those of `outer_blob_names` that it writes are its external outputs."""
        nets = []
        for child in nets_or_builders:
            if isinstance(child, NetBuilder) and child._stop_blob is None:
                nets.append(NetBuilder.merge_nets(child.get()))
            elif isinstance(child, Net):
                nets.append(child)
            else:
                raise UsageError(f"{child} runs as a step of a plan, so it cannot be part of a single net.")
        outputs = [str(blob) for blob in outer_blob_names]
        if len(nets) == 1 and not outputs:
            return nets[0]
        merged = Net("merged")
        for net in nets:
            merged.AppendNet(net)
        written = control_ops_util.reads_and_writes(merged)[1]
        merged.AddExternalOutput(*(name for name in outputs if name in written))
        return merged
