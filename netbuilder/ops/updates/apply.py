"""Apply a rule inside an operator: to a whole parameter, or to the rows that a sparse gradient touches."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.updates.analysis import acts_on_rows
from netbuilder.ops.updates.state import Rule, SlotSpec, trace_rule

Dedup = Literal["", "sum", "mean"]


@dataclass(frozen=True)
class Updated:
    """The new parameter and slots, in the shapes and order in which they came, and what the rule reported."""

    param: Tensor
    slots: list[Tensor]
    reports: dict[str, Tensor]

    @property
    def state(self) -> tuple[Tensor, ...]:
        return self.param, *self.slots


def scalar(x: Tensor, what: str) -> Tensor:
    """An input that holds one number, without axes."""
    if x.size != 1:
        raise ShapeError(f"{what} must hold one number, but has the shape {x.shape}")
    return x.reshape(())


def iteration_of(counter: Tensor) -> Tensor:
    """An iteration counter as an int64 scalar."""
    if counter.dtype.kind not in "iu":
        raise ShapeError(f"the iteration counter must be an integer, not {counter.dtype}")
    return scalar(counter, "the iteration counter").astype(np.int64)


def checked_ids(table: Tensor, indices: Tensor) -> Tensor:
    """`indices` as a vector that is known to lie inside `table`."""
    if not table.ndim or indices.dtype.kind not in "iu":
        raise ShapeError(f"cannot pick rows of a tensor of shape {table.shape} by indices of type {indices.dtype}")
    ok = (indices >= 0) & (indices < table.shape[0])
    message = f"the index {{value}} at position {{index}} is outside the {table.shape[0]} rows of the table"
    return g.check(indices, ok, message).reshape(indices.size)


def touched_rows(table: Tensor, indices: Tensor, values: Tensor, dedup: Dedup = "") -> g.Rows:
    """A checked sparse gradient of `table`, with repeated ids merged if `dedup` says how."""
    ids = checked_ids(table, indices)
    if values.size != ids.size * math.prod(table.shape[1:]):
        raise ShapeError(f"values of {values.shape} are not one row of {table.shape} for each of {ids.size} indices")
    rows = g.Rows(ids, values.reshape(ids.size, *table.shape[1:]))
    return g.merge_rows(rows, average=dedup == "mean") if dedup else rows


def apply_rule(
    rule: Rule,
    param: Tensor,
    grad: Tensor | g.Rows,
    lr: Tensor,
    slots: Mapping[str, Tensor],
    step: Tensor | None = None,
    **settings: Any,
) -> Updated:
    """One update. A sparse gradient is applied id by id if the rule acts on rows, and is made dense otherwise."""
    values = grad.values if isinstance(grad, g.Rows) else grad
    if param.dtype.kind != "f" or values.dtype != param.dtype:
        raise ShapeError(
            f"a {param.dtype} parameter cannot take a {values.dtype} gradient; both must be of one float type"
        )
    with_rate = {**settings, "lr": scalar(lr, "the learning rate").astype(param.dtype)}
    if isinstance(grad, g.Rows):
        if acts_on_rows(rule, param.shape, settings):
            return _apply_to_rows(rule, param, grad, slots, step, with_rate)
        grad = grad.dense(param.shape)
    if grad.size != param.size:
        raise ShapeError(f"the gradient has the shape {grad.shape}, but its parameter has {param.shape}")
    trace = trace_rule(rule, param, grad.reshape(param.shape), lambda spec: _given(slots, spec), with_rate, step)
    return Updated(trace.param, [_like(trace.slots.get(name, old), old) for name, old in slots.items()], trace.reports)


def _apply_to_rows(
    rule: Rule, param: Tensor, grad: g.Rows, slots: Mapping[str, Tensor], step: Tensor | None, settings: dict[str, Any]
) -> Updated:
    def read_touched(spec: SlotSpec) -> Tensor:
        slot = _given(slots, spec)
        if spec.per == "tensor":
            return slot
        if slot.size != math.prod(spec.stored_shape(param.shape)):
            raise ShapeError(f"the slot {spec.name!r} of shape {slot.shape} does not fit a parameter of {param.shape}")
        return g.gather(slot.reshape(spec.stored_shape(param.shape)), grad.indices)

    # All touched rows at once: this names the slots, and yields the reports and the slots of the whole tensor.
    norm = (grad.values * grad.values).sum()
    together = trace_rule(rule, g.gather(param, grad.indices), grad.values, read_touched, settings, step, norm)
    tables = {
        name: slots[name].reshape(spec.stored_shape(param.shape))
        for name, spec in together.specs.items()
        if spec.per != "tensor"
    }

    def update_row(*rows: Tensor) -> list[Tensor]:
        given = {**slots, **dict(zip(tables, rows[1:-1], strict=True))}
        trace = trace_rule(rule, rows[0][None], rows[-1][None], lambda spec: given[spec.name], settings, step, norm)
        return [_like(trace.param, rows[0]), *(_like(trace.slots[name], given[name]) for name in tables)]

    new_param, *new_tables = g.update_rows([param, *tables.values()], grad.indices, [grad.values], update_row)
    new_slots = {**slots, **together.slots, **dict(zip(tables, new_tables, strict=True))}
    return Updated(new_param, [_like(new_slots[name], old) for name, old in slots.items()], together.reports)


def _given(slots: Mapping[str, Tensor], spec: SlotSpec) -> Tensor:
    if spec.name not in slots:
        raise ShapeError(f"the rule names the slot {spec.name!r}, but the operator was recorded without it")
    return slots[spec.name]


def _like(new: Tensor, old: Tensor) -> Tensor:
    return new.reshape(old.shape).astype(old.dtype)


def bias_correction(beta: float, step: Tensor) -> Tensor:
    """`1 - beta ** step`, without the cancellation."""
    return -g.expm1(step * math.log(beta)) if beta > 0 else g.ones_like(step)
