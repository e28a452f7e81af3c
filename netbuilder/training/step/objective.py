"""Label smoothing and row weights, as changes to the bodies of a net's loss operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.ops import losses
from netbuilder.ops.checks import as_matrix
from netbuilder.training.feeding.weights import ROW_WEIGHTS
from netbuilder.training.state import hidden
from netbuilder.training.step.analysis import RowFacts, Sum
from netbuilder.training.step.definition import Phases
from netbuilder.training.step.rewriting import AddUp, Body, call_body, with_body, with_sums

_SIGMOID_LOSSES = ("SigmoidCrossEntropyWithLogits", "WeightedSigmoidCrossEntropyWithLogits")
_CLASSIFIERS = ("SoftmaxWithLoss", "LabelCrossEntropy", "CrossEntropy", *_SIGMOID_LOSSES)
"""The operators whose second input is a target that can be smoothed, besides those that take `label_smoothing`."""

_RELATIVE_WEIGHTS = hidden("relative weights")


def classifiers(forward: Sequence[ex.Instruction], loss: str) -> list[ex.Instruction]:
    """The cross-entropy operators that the loss depends on."""
    needed = ex.prune(forward, [loss], effects=False)
    return [x for x in needed if x.type in _CLASSIFIERS or "label_smoothing" in x.schema.arguments]


def smoothed(phases: Phases, loss: str, amount: float) -> Phases:
    """Move `amount` of each target's probability evenly to all classes that are not masked out."""
    bodies = {x.stream: _smoothing(x, amount) for x in classifiers(phases.forward, loss)}
    return phases.changed(lambda part: [with_body(x, bodies[x.stream]) if x.stream in bodies else x for x in part])


def _smoothing(instruction: ex.Instruction, amount: float) -> Body:
    def body(scores: g.Tensor, targets: g.Tensor, *others: g.Tensor, op: Any, **keywords: Any) -> Any:
        if instruction.type not in _CLASSIFIERS:
            both = 1 - (1 - amount) * (1 - keywords.get("label_smoothing", 0))
            return call_body(instruction, [scores, targets, *others], op, {**keywords, "label_smoothing": both})
        if instruction.type in _SIGMOID_LOSSES:
            targets = losses.smoothed_coins(targets, scores, amount)
            return call_body(instruction, [scores, targets, *others], op, keywords)
        takes_logits = instruction.type == "SoftmaxWithLoss"
        rows = as_matrix(scores, keywords.get("axis", 1) if scores.ndim > 1 else 0)
        if targets.dtype.kind != "f":
            targets = losses.label_mask(targets, rows, op.inputs[1]).astype(rows.dtype)
        targets = losses.smoothed_targets(targets.reshape(rows.shape), rows > (-np.inf if takes_logits else 0), amount)
        if takes_logits:
            return call_body(instruction, [scores, targets, *others], op, {**keywords, "label_prob": True})
        return losses.cross_entropy(scores, targets)

    return body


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
