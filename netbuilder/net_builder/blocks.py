"""The blocks that `ops` opens. Each records its start when it is entered, and joins the block around it at its end."""

from __future__ import annotations

from typing import Any

import numpy as np

from netbuilder import control_ops_util, core
from netbuilder.core import BlobReference, Net
from netbuilder.errors import UsageError
from netbuilder.net_builder.builder import NetBuilder, set_flag


class Block(NetBuilder):
    """A builder that needs another around it."""

    def __init__(self, name: str | None, **options: Any) -> None:
        self._outer = NetBuilder.current()
        super().__init__(name, **options)

    def _prepare(self) -> Net:
        """The outer net, for operators that go in front of the block."""
        return self._outer.current_net()

    def _share(self, *blobs: Any) -> None:
        self._scope.update(map(str, blobs))

    def _deliver(self) -> None:
        self._outer.add(self)


class RunOnce(Block):
    """`stop_if` skips the rest of this block, and nothing else."""

    _repeats = False

    def _finish(self) -> None:
        if self._stop_blob is not None:
            set_flag(self.current_net(), self._stop_blob, True)


class StopGuard(RunOnce):
    def __init__(self, has_stopped_blob: Any = None, name: str | None = None) -> None:
        super().__init__(name)
        self._stopped = set_flag(self._prepare(), has_stopped_blob, True)
        self._share(self._stopped)

    def _finish(self) -> None:
        set_flag(self.current_net(), self._stopped, False)
        super()._finish()

    def has_stopped(self) -> BlobReference:
        """The boolean that says whether a `stop_if` cut this block short."""
        if not self._is_frozen:
            raise UsageError("Whether a block has stopped is known only after it. Call has_stopped() there.")
        return self._stopped


class RunIf(RunOnce):
    """One link of a chain of If, Elif and Else. `settled` holds once an earlier link has run."""

    def __init__(self, condition: Any, name: str | None, settled: BlobReference | None = None) -> None:
        super().__init__(name)
        net, self._is_else = self._prepare(), condition is None
        if settled is None:
            self._skipped, self._settled = net.Not(condition), net.Copy(condition)
        elif condition is None:
            self._skipped = self._settled = settled
        else:
            self._skipped, self._settled = net.Or([settled, net.Not(condition)]), net.Or([settled, condition])
        self._share(self._skipped)
        self.stop_if(self._skipped)

    def Elif(self, cond: Any, name: str | None = None) -> RunIf:
        """A block that runs if `cond` holds, and no earlier one of this chain has run."""
        if self._is_else:
            raise UsageError("Nothing can follow an Else.")
        return RunIf(cond, name, self._settled)

    def Else(self, name: str | None = None) -> RunIf:
        """A block that runs if no earlier one of this chain has."""
        return self.Elif(None, name)


class Loop(Block):
    def __init__(self, iters: Any = None, name: str | None = None) -> None:
        super().__init__(name, _stop_blob_required=True)
        self._counter: BlobReference | None = None
        if iters is None:
            return
        net = self._prepare()
        if isinstance(iters, str | BlobReference):
            limit = net.Cast(iters, to=core.DataType.INT64)
        elif isinstance(iters, int | np.integer):
            limit = net.Const(int(iters), dtype=np.int64)
        else:
            raise UsageError(f"A loop takes a whole number or a blob, not {iters!r}.")
        self._counter = net.Const(0, dtype=np.int64)
        self._share(limit, self._counter)
        self.stop_if(self.current_net().GE([self._counter, limit]))

    def iter(self) -> BlobReference:
        """The int64 number of the present trip, from 0."""
        if self._counter is None:
            raise UsageError("Only a loop with a count numbers its trips. Use ops.loop(count).")
        return self._counter

    def _finish(self) -> None:
        if self._counter is not None:
            net = self.current_net()
            net.Add([self._counter, net.Const(1, dtype=np.int64)], self._counter)


class NestedNet(Block):
    """A block that becomes a net inside an operator. `stop_if` skips the rest of that net."""

    _repeats = False

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name, _use_control_ops=True)

    def _body(self) -> Net:
        return self.merge_nets(self.get())


class IfNet(NestedNet):
    def __init__(self, condition: Any, name: str | None = None) -> None:
        super().__init__(name)
        self._condition = control_ops_util.reference(condition)

    def _deliver(self) -> None:
        self._net_around = self._outer.current_net()
        control_ops_util.add_if_op(self._net_around, self._condition, self._scope, self._body())
        self._recorded = len(self._net_around.Proto().op)
        self._outer._open_if = self


class ElseNet(NestedNet):
    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self._if: IfNet = self._outer._open_if
        if self._if is None or len(self._if._net_around.Proto().op) != self._if._recorded:
            raise UsageError("ops.Else() must directly follow an ops.IfNet block. After ops.If, use its .Else().")

    def _deliver(self) -> None:
        then, net = self._if, Net("if")
        control_ops_util.add_if_op(net, then._condition, then._scope, then._body(), self._body())
        operators = then._net_around.Proto().op
        net.Proto().op[0].location = operators[-1].location
        del operators[-1]
        then._net_around.AppendNet(net)
        self._outer._open_if = None


class WhileNet(NestedNet):
    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self._test: Net | None = None

    def _finish(self) -> None:
        if self._test is None:
            raise UsageError("An ops.WhileNet block must start with an ops.Condition block.")

    def stop_if(self, blob: Any) -> None:
        raise UsageError("An ops.WhileNet ends by its Condition alone. To leave a loop early, use ops.loop.")

    def _deliver(self) -> None:
        assert self._test is not None
        condition = self._test.Proto().op[-1].output[0]
        control_ops_util.add_while_op(self._outer.current_net(), condition, self._scope, self._body(), self._test)


class Condition(NestedNet):
    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        if not isinstance(self._outer, WhileNet) or self._outer._test is not None:
            raise UsageError("An ops.Condition block belongs directly inside an ops.WhileNet block, once.")
        self._loop = self._outer

    def _deliver(self) -> None:
        test = self._body()
        if not test.Proto().op or len(test.Proto().op[-1].output) != 1:
            raise UsageError("The last operator of an ops.Condition block must have one output: the condition.")
        self._loop._test = test
