"""What an update rule sees: a parameter that hands out slots. This module runs a rule once, on tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ModelError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.graph.tensor import Primitive, Shape, toposort

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Rule = Callable[..., Tensor]
Extent = Literal["element", "row", "tensor"]


@dataclass(frozen=True)
class SlotSpec:
    """How to allocate a slot: `extra` values for each element or row of the parameter, or for the whole of it."""

    name: str
    init: float
    per: Extent
    extra: Shape
    dtype: np.dtype | None

    def stored_shape(self, param_shape: Shape) -> Shape:
        return {"element": param_shape, "row": param_shape[:1], "tensor": ()}[self.per] + self.extra or (
            () if self.per == "element" else (1,)
        )

    def seen_shape(self, param_shape: Shape) -> Shape:
        """The shape in which a rule sees the slot: one that broadcasts against the parameter."""
        column = param_shape[:1] + (1,) * (len(param_shape) - 1)
        return {"element": param_shape, "row": column, "tensor": ()}[self.per] + self.extra


@dataclass
class Trace:
    """One run of a rule: the new parameter, the slots that it named, and their new values."""

    param: Tensor
    specs: dict[str, SlotSpec] = field(default_factory=dict)
    slots: dict[str, Tensor] = field(default_factory=dict)
    reports: dict[str, Tensor] = field(default_factory=dict)
    reads_norm: bool = False
    starts_from_tensor: bool = False


@dataclass(frozen=True)
class _Alias(Primitive):
    """Stands for its input while a rule runs, and is gone from the results."""


class Slot(Tensor):
    """State that lasts from one step to the next. As a tensor, it is the value from before this step."""

    def __init__(self, name: str, value: Tensor, trace: Trace) -> None:
        super().__init__(_Alias(), [value], value.shape, value.dtype)
        self.name = name
        self._trace = trace

    def assign(self, value: g.Operand) -> Tensor:
        """Keep `value` for the next step, and return it."""
        new = value.astype(self.dtype) if isinstance(value, Tensor) else g.constant(value, self.dtype)
        try:
            self._trace.slots[self.name] = g.broadcast_to(new, self.shape)
        except ShapeError as error:
            raise ShapeError(f"the slot {self.name!r} has the shape {self.shape}, not {new.shape}") from error
        return new


class Param(Tensor):
    """The parameter that a rule updates; under a sparse gradient, the rows of it that are touched."""

    def __init__(
        self, value: Tensor, read: Callable[[SlotSpec], Tensor], step: Tensor | None, squared_norm: Tensor
    ) -> None:
        super().__init__(_Alias(), [value], value.shape, value.dtype)
        self._read = read
        self._step = step
        self._squared_norm = squared_norm
        self._slots: dict[str, Slot] = {}
        self._trace = Trace(value)

    def slot(
        self,
        name: str,
        init: float | Tensor = 0.0,
        *,
        per: Extent = "element",
        extra: Sequence[int] = (),
        dtype: DTypeLike | None = None,
    ) -> Slot:
        """The state `<parameter>_<name>`. Naming it here is what allocates, initializes and checkpoints it.

        Args:
            init: Its value before the first step: a number, or a tensor such as the parameter itself.
            per: One value for each "element" of the parameter, for each "row", or for the whole "tensor".
            extra: More axes, at the end.
            dtype: Its type, if not the parameter's.
        """
        if name not in self._slots:
            if per not in ("element", "row", "tensor"):
                raise ModelError(f"The slot {name!r} is per 'element', 'row' or 'tensor', and not per {per!r}.")
            if not isinstance(name, str) or name in ("", "grad"):
                raise ModelError(f"{name!r} cannot name a slot. Give it a word of its own, such as 'momentum'.")
            start = 0.0 if isinstance(init, Tensor) else init
            spec = SlotSpec(name, start, per, tuple(extra), None if dtype is None else np.dtype(dtype))
            stored = self._read(spec)
            if stored.size != math.prod(spec.stored_shape(self.shape)):
                raise ShapeError(f"the slot {name!r} of shape {stored.shape} does not fit a parameter of {self.shape}")
            value = stored.reshape(spec.seen_shape(self.shape)).astype(spec.dtype or self.dtype)
            self._trace.specs[name], self._trace.slots[name] = spec, value
            if isinstance(init, Tensor):
                self._trace.starts_from_tensor = True
                value = self._trace.slots[name] = g.where(g.equal(self.step, 1), init.astype(value.dtype), value)
            self._slots[name] = Slot(name, value, self._trace)
        return self._slots[name]

    @property
    def step(self) -> Tensor:
        """The number of this update, from 1, as a scalar of the parameter's type."""
        return self.count.astype(self.dtype)

    @property
    def count(self) -> Tensor:
        """`step` as an int64."""
        if self._step is None:
            counter = self.slot("step", per="tensor", dtype=np.int64)
            self._step = counter.assign(counter + 1)
        return self._step

    @property
    def squared_gradient_norm(self) -> Tensor:
        """The sum of squares of the whole gradient. Unlike `(grad * grad).sum()`, it keeps a sparse update sparse."""
        self._trace.reads_norm = True
        return self._squared_norm

    def row_mean(self, x: Tensor) -> Tensor:
        """The mean of each row of `x`, in the shape of a slot that is per "row"."""
        return x.mean(tuple(range(1, x.ndim)), keepdims=True) if x.ndim > 1 else x

    def report(self, name: str, value: Tensor) -> Tensor:
        """Offer `value` to an operator that has an output for it, and return it. Unread, it costs nothing."""
        self._trace.reports[name] = value
        return value


def trace_rule(
    rule: Rule,
    param: Tensor,
    grad: Tensor,
    read: Callable[[SlotSpec], Tensor],
    settings: Mapping[str, Any],
    step: Tensor | None = None,
    squared_norm: Tensor | None = None,
) -> Trace:
    """Run `rule`, whose slots `read` supplies. Without `step`, the rule counts its own in a slot."""
    seen = Param(param, read, step, (grad * grad).sum() if squared_norm is None else squared_norm)
    result = rule(seen, grad, **settings)
    if not isinstance(result, Tensor) or result.shape != param.shape or result.dtype != param.dtype:
        raise ModelError(
            f"The rule {rule.__qualname__} must return the new parameter, a {param.dtype} tensor of shape "
            f"{param.shape}, such as `param - lr * grad`. It returned {result!r:.80}."
        )
    trace = seen._trace
    plain = _without_aliases([result, *trace.slots.values(), *trace.reports.values()], seen.serial)
    trace.param = plain.get(result, result)
    trace.slots = {name: plain.get(value, value) for name, value in trace.slots.items()}
    trace.reports = {name: plain.get(value, value) for name, value in trace.reports.items()}
    return trace


def _without_aliases(outputs: Sequence[Tensor], since: int) -> dict[Tensor, Tensor]:
    plain: dict[Tensor, Tensor] = {}
    for node in toposort(outputs, since):
        inputs = [plain.get(source, source) for source in node.inputs]
        if isinstance(node.primitive, _Alias):
            plain[node] = inputs[0]
        elif any(source in plain for source in node.inputs):
            plain[node] = node.with_inputs(inputs)
    return plain
