"""`ops`: records operators and opens blocks in the innermost `NetBuilder`."""

from __future__ import annotations

from typing import Any

from netbuilder.core import Net
from netbuilder.errors import UsageError
from netbuilder.net_builder import blocks
from netbuilder.net_builder.builder import NetBuilder, set_flag

_OF_TASKS = ("task_", "local_")


class Operations:
    """Any method of `Net`, such as `ops.Add([a, b])` or `ops.Const(1)`, and the blocks below."""

    def __getattr__(self, op_type: str) -> Any:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        if op_type.startswith(_OF_TASKS):
            raise UsageError(f"ops.{op_type} belongs to Caffe2's tasks, which are left out. Use a net of its own.")
        if NetBuilder.current(required=False) is None:
            raise AttributeError(f"ops.{op_type} records into a builder. Use it inside `with NetBuilder():`.")
        return getattr(self.net(), op_type)

    def net(self, net: Net | None = None, name: str | None = None) -> Net:
        """Append `net`; without one, return the net that operators are recorded into."""
        builder = NetBuilder.current()
        return builder.current_net(name) if net is None else builder.add(net)

    def stop(self) -> None:
        """End the innermost block here."""
        self.stop_if(set_flag(self.net(), None, True))

    def stop_if(self, blob: Any) -> None:
        """End the innermost block here if the single boolean `blob` holds."""
        NetBuilder.current().stop_if(blob)

    def loop(self, iters: Any = None, name: str | None = None) -> blocks.Loop:
        """A block that repeats `iters` times, a number or a blob, or until `stop_if`. `.iter()` numbers its trips."""
        return blocks.Loop(iters, name)

    def stop_guard(self, has_stopped_blob: Any = None, name: str | None = None) -> blocks.StopGuard:
        """A block that runs once. Afterwards, `.has_stopped()` says whether `stop_if` cut it short."""
        return blocks.StopGuard(has_stopped_blob, name)

    def If(self, cond: Any, name: str | None = None) -> blocks.RunIf:
        """A block that runs if `cond` holds. Its `.Elif(cond)` and `.Else()` open the others of a chain."""
        if cond is None:
            raise UsageError("ops.If needs a blob that holds a single boolean.")
        return blocks.RunIf(cond, name)

    def IfNet(self, cond: Any, name: str | None = None) -> blocks.IfNet:
        """A block that becomes an If operator. The blobs that it alone names vanish with it."""
        return blocks.IfNet(cond, name)

    def Else(self, name: str | None = None) -> blocks.ElseNet:
        """The other branch of the `IfNet` block just before."""
        return blocks.ElseNet(name)

    def WhileNet(self, name: str | None = None) -> blocks.WhileNet:
        """A block that becomes a While operator. It starts with a `Condition` block."""
        return blocks.WhileNet(name)

    def Condition(self, name: str | None = None) -> blocks.Condition:
        """The block that runs before each trip of a `WhileNet`. The output of its last operator is the condition."""
        return blocks.Condition(name)


ops = Operations()
