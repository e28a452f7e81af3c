"""Label smoothing and weights, as changes to a net's loss operators."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.training.feeding.weights import CLASS_WEIGHTS, ROW_WEIGHTS, WeightedClasses
from netbuilder.training.state import hidden
from netbuilder.training.step.analysis import RowFacts, Sum
from netbuilder.training.step.definition import Phases
from netbuilder.training.step.rewriting import AddUp, as_floats, with_sums

BATCH_WEIGHT = hidden("batch weight")
"""The sum of the rows' weights, or else their number."""

_WEIGHTS, _RELATIVE_WEIGHTS, _COUNT_WEIGHTS = hidden("weights"), hidden("relative weights"), hidden("count weights")


def classifiers(forward: Sequence[ex.Instruction], loss: str) -> list[ex.Instruction]:
    """The cross-entropies that the loss depends on. They take `label_smoothing`, and targets as their second input."""
    needed = ex.prune(forward, [loss], effects=False)
    return [x for x in needed if "label_smoothing" in x.schema.arguments]


def labelled(forward: Sequence[ex.Instruction], loss: str) -> ex.Instruction:
    """The cross-entropy whose labels `class_weights` goes by."""
    found = classifiers(forward, loss)
    if len({x.inputs[1] for x in found}) != 1:
        raise ArgumentError(
            "class_weights needs one cross-entropy loss, or several with the same labels. "
            "Give each row its weight through sample_weights instead."
        )
    return found[0]


def smoothed(phases: Phases, loss: str, amount: float) -> Phases:
    """Move `amount` of each target's probability evenly to all classes that are not masked out."""
    streams = {x.stream for x in classifiers(phases.forward, loss)}

    def smooth(instruction: ex.Instruction) -> ex.Instruction:
        own = instruction.keywords.get("label_smoothing")
        both = 1 - (1 - amount) * (1 - own) if own else amount
        return dataclasses.replace(instruction, keywords={**instruction.keywords, "label_smoothing": both})

    return phases.changed(lambda part: [smooth(x) if x.stream in streams else x for x in part])


def weighted(phases: Phases, loss: str, facts: RowFacts, classes: WeightedClasses | None) -> Phases:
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
    weighing = [ex.inline(g.identity, [ROW_WEIGHTS], [_WEIGHTS])]
    weighing += [] if classes is None else _by_class(phases.forward, loss, classes)
    weighing.append(ex.inline(_relative, [_WEIGHTS], [_RELATIVE_WEIGHTS, _COUNT_WEIGHTS, BATCH_WEIGHT]))
    edit = functools.partial(_weighted_sum, of_labels={x.stream for x in classifiers(phases.forward, loss)})
    others = {*value.last_sums} - {*value.divisors}
    phases = phases.changed(lambda part: with_sums(part, others, edit, _RELATIVE_WEIGHTS))
    phases = phases.changed(lambda part: with_sums(part, value.divisors, edit, _COUNT_WEIGHTS))
    return phases._replace(forward=[*weighing, *phases.forward])


def _by_class(forward: list[ex.Instruction], loss: str, classes: WeightedClasses) -> list[ex.Instruction]:
    """Any term may need the weights, so the labels are made once more up front. The compiler merges the two."""
    classifier, names = labelled(forward, loss), dict[str, str]()
    label = classifier.inputs[1]
    labelling = ex.prune(forward[: forward.index(classifier)], [label], effects=False)
    labelling = ex.redirected(labelling, names, lambda _, name: hidden("to weigh by", name))

    def class_weights(labels: g.Tensor, rows: g.Tensor, table: g.Tensor) -> g.Tensor:
        places = _class_places(labels, classifier, classes)
        weights = g.where(places >= 0, g.gather(table, places.reshape(places.size)).reshape(places.shape), 1)
        if weights.size == rows.size:
            return rows * weights.reshape(rows.shape)
        if weights.ndim < 2 or weights.shape[0] != rows.size:
            raise ShapeError(f"the labels of the shape {labels.shape} must have the {rows.size} rows first")
        return rows[:, None] * weights.reshape(rows.size, weights.size // rows.size)

    return [*labelling, ex.inline(class_weights, [names.get(label, label), _WEIGHTS, CLASS_WEIGHTS], [_WEIGHTS])]


def class_checks(forward: Sequence[ex.Instruction], loss: str, classes: WeightedClasses) -> list[ex.Instruction]:
    """To follow the forward pass. They refuse class weights that do not fit the net or the labels."""

    def class_weights(scores: g.Tensor, labels: g.Tensor) -> g.Tensor:
        if scores.size == labels.size and classes.number > 2:
            raise ArgumentError("it needs class numbers as labels, or else two weights for targets of 0 and 1")
        if classes.number > max(scores.size // max(labels.size, 1), 2):
            raise ArgumentError(
                f"it has a weight for the class {classes.number - 1}, which the net has not. Classes count from 0"
            )
        return _class_places(labels, classifier, classes)

    classifier = labelled(forward, loss)
    return [ex.inline(class_weights, classifier.inputs[:2], [_WEIGHTS])]


def _class_places(labels: g.Tensor, classifier: ex.Instruction, classes: WeightedClasses) -> g.Tensor:
    """Of each label in `CLASS_WEIGHTS`, or -1. The loss itself refuses a negative label that it does not ignore."""
    found = f"{classifier.inputs[1]!r} has the value {{value}} at position {{index}}"
    if labels.dtype.kind == "f":
        labels = g.check(labels, g.equal(g.floor(labels), labels), f"{found}, but class_weights needs class numbers.")
    labels = labels.astype(np.int64)
    if classes.are_all:
        is_known = (labels < classes.number) | g.equal(labels, classifier.keywords.get("ignore") or 0)
        labels = g.check(labels, is_known, f"{found}, but class_weights has {classes.number}.")
    return g.where((labels >= 0) & (labels < classes.number), labels, -1)


def _relative(weights: g.Tensor) -> tuple[g.Tensor, g.Tensor, g.Tensor]:
    """Those for losses; those for counts, which must not all be zero; and what the batch weighs.

    A row with many labels has the mean of their weights.
    """
    total = weights.sum() / (weights.size // weights.shape[0])
    relative = g.where(weights > 0, weights / weights.mean(), 0)
    return relative, g.where(total > 0, relative, 1), total


def _weighted_sum(total: Sum, x: g.Tensor, add_up: AddUp, weights: g.Tensor, *, of_labels: set[int | None]) -> g.Tensor:
    """Each row's weight goes to all its losses, such as those of its time steps. A matrix has one for each label."""
    assert total.place is not None
    x, axis, rows = as_floats(x), total.place.axis, weights.shape[0]
    if weights.ndim > 1:
        if total.stream not in of_labels or x.size != weights.size or (axis, total.place.outer) != (0, 1):
            raise ArgumentError(
                "class_weights has a weight for each of the many labels of a row, but this does not add up one loss "
                "for each. Make the loss of brew.cross_entropy or SoftmaxWithLoss with class numbers alone"
            )
        spread = weights.reshape(x.shape)
    else:
        if axis >= x.ndim or x.shape[axis] % rows:
            raise ShapeError(f"the losses of the shape {x.shape} do not belong to the {rows} weighted rows")
        others = x.shape[axis] // rows
        spread = weights[:, None] if total.place.outer == 1 else weights[None]
        spread = g.broadcast_to(spread, (rows, others) if total.place.outer == 1 else (others, rows))
        spread = spread.reshape(x.shape[axis], *(1,) * (x.ndim - 1 - axis))
    spread = spread.astype(x.dtype)
    return add_up(g.where(spread > 0, x * spread, 0))
