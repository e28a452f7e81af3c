"""Label smoothing and row weights, as changes to a net's loss operators."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.training.feeding.weights import ROW_WEIGHTS
from netbuilder.training.state import hidden
from netbuilder.training.step.analysis import RowFacts, Sum
from netbuilder.training.step.definition import Phases
from netbuilder.training.step.rewriting import AddUp, with_sums

_RELATIVE_WEIGHTS = hidden("relative weights")


def classifiers(forward: Sequence[ex.Instruction], loss: str) -> list[ex.Instruction]:
    """The cross-entropies that the loss depends on. They take `label_smoothing`, and targets as their second input."""
    needed = ex.prune(forward, [loss], effects=False)
    return [x for x in needed if "label_smoothing" in x.schema.arguments]


def smoothed(phases: Phases, loss: str, amount: float) -> Phases:
    """Move `amount` of each target's probability evenly to all classes that are not masked out."""
    streams = {x.stream for x in classifiers(phases.forward, loss)}

    def smooth(instruction: ex.Instruction) -> ex.Instruction:
        own = instruction.keywords.get("label_smoothing")
        both = 1 - (1 - amount) * (1 - own) if own else amount
        return dataclasses.replace(instruction, keywords={**instruction.keywords, "label_smoothing": both})

    return phases.changed(lambda part: [smooth(x) if x.stream in streams else x for x in part])


def weighted(phases: Phases, loss: str, facts: RowFacts) -> Phases:
    """Weigh the rows by `ROW_WEIGHTS` where the loss sums over them. A mean becomes sum(w * loss) / sum(w)."""
    value = facts[loss]
    if facts.error is not None:
        raise facts.error
    if facts.scanned is not None:
        raise ArgumentError(
            f"{facts.scanned} is fed time-major, so the data's rows are its time steps and cannot be weighted. "
            "Give the data one row for each sample, and transpose inside the net."
        )
    if value.unweighable is not None:
        raise ArgumentError(
            f"{value.unweighable} cannot weigh its rows. Take the rows' losses to AveragedLoss instead."
        )
    if not value.last_sums or value.has_rows:
        raise ArgumentError(
            f"Weights need a loss that is made of means or sums over the rows, as by AveragedLoss; {loss!r} is not."
        )
    phases = phases.changed(lambda part: with_sums(part, value.last_sums, _weighted_sum, _RELATIVE_WEIGHTS))
    return phases._replace(forward=[ex.inline(_relative, [ROW_WEIGHTS], [_RELATIVE_WEIGHTS]), *phases.forward])


def _relative(weights: g.Tensor) -> g.Tensor:
    return g.where(weights > 0, weights / weights.mean(), 0)


def _weighted_sum(total: Sum, x: g.Tensor, add_up: AddUp, weights: g.Tensor) -> g.Tensor:
    """Each row's weight goes to all its losses, such as those of its time steps."""
    assert total.place is not None
    axis, rows = total.place.axis, weights.size
    if axis >= x.ndim or x.shape[axis] % rows:
        raise ShapeError(f"the losses of the shape {x.shape} do not belong to the {rows} weighted rows")
    x, others = x if x.dtype.kind == "f" else x.astype(np.float32), x.shape[axis] // rows
    is_outermost = total.place.outer == 1
    spread = (
        g.broadcast_to(weights[:, None], (rows, others)) if is_outermost else g.broadcast_to(weights, (others, rows))
    )
    spread = spread.reshape(x.shape[axis], *(1,) * (x.ndim - 1 - axis)).astype(x.dtype)
    return add_up(g.where(spread > 0, x * spread, 0))
