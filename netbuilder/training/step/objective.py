"""Label smoothing and row weights, as changes to the bodies of a net's loss operators."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.errors import ArgumentError, DataError, ShapeError
from netbuilder.ops import losses
from netbuilder.ops.checks import as_matrix
from netbuilder.training.feeding.tables import Columns, as_array
from netbuilder.training.state import hidden
from netbuilder.training.step.definition import Phases

ROW_WEIGHTS = hidden("row weights")
"""The input that holds a weight for each row."""

_SIGMOID_LOSSES = ("SigmoidCrossEntropyWithLogits", "WeightedSigmoidCrossEntropyWithLogits")
_CLASSIFIERS = ("SoftmaxWithLoss", "LabelCrossEntropy", "CrossEntropy", *_SIGMOID_LOSSES)
_MEANS = ("AveragedLoss", "ReduceMean", "ReduceFrontMean")
_REDUCTIONS = (*_MEANS, "SumElements", "ReduceSum", "ReduceFrontSum", "SumSqrElements", "LpNorm", "ReduceL1")
_SOFTMAX_LOSSES = ("SoftmaxWithLoss", "SpatialSoftmaxWithLoss")

Body = Callable[..., Any]


def classifiers(phases: Phases, loss: str) -> list[ex.Instruction]:
    """The cross-entropy operators that the loss depends on."""
    return [step for step in ex.prune(phases.forward, [loss], effects=False) if step.type in _CLASSIFIERS]


def smoothed(phases: Phases, loss: str, amount: float) -> Phases:
    """Move `amount` of each target's probability evenly to all classes."""
    if not (steps := classifiers(phases, loss)):
        raise ArgumentError(f"label_smoothing needs a loss made by one of {', '.join(_CLASSIFIERS)}; {loss!r} is not.")
    return with_bodies(phases, {step: _smoothing(step, amount) for step in steps})


def _smoothing(step: ex.Instruction, amount: float) -> Body:
    def body(scores: g.Tensor, targets: g.Tensor, *others: g.Tensor, op: Any, **keywords: Any) -> Any:
        if step.type in _SIGMOID_LOSSES:
            return call_body(step, [scores, targets * (1 - amount) + amount / 2, *others], op, keywords)
        rows = as_matrix(scores, keywords.get("axis", 1) if scores.ndim > 1 else 0)
        if targets.dtype.kind != "f":
            targets = losses.label_mask(targets, rows, op.inputs[1]).astype(rows.dtype)
        targets = targets * (1 - amount) + amount / rows.shape[1]
        if step.type == "SoftmaxWithLoss":
            return call_body(step, [scores, targets, *others], op, {**keywords, "label_prob": True})
        return losses.cross_entropy(scores, targets)

    return body


def weighted(phases: Phases, loss: str) -> Phases:
    """Weigh the rows by `ROW_WEIGHTS` where the loss sums over them. A mean becomes sum(w * loss) / sum(w)."""
    needed, steps, reading_rows = {loss}, [], _steps_that_read_rows(phases)
    for step in reversed(phases.forward):
        if not needed.isdisjoint(step.outputs):
            is_softmax_loss = step.type in _SOFTMAX_LOSSES and not needed.isdisjoint(step.outputs[1:])
            needed.difference_update(step.outputs)
            if step not in reading_rows:
                needed.update(step.inputs)
            elif step.type in _REDUCTIONS or (is_softmax_loss and step.type == "SoftmaxWithLoss"):
                if not reading_rows[step]:
                    raise ArgumentError(
                        f"{step} reads time-major values, whose rows cannot be weighted. Transpose them back before "
                        "the loss, so that the first axis is that of the data's rows."
                    )
                steps.append(step)
            elif is_softmax_loss or _joins_rows(step):
                raise ArgumentError(f"{step} cannot weigh its rows. Take the rows' losses to AveragedLoss instead.")
            else:
                needed.update(step.inputs)
    if not steps:
        raise ArgumentError(
            f"Weights need a loss that SoftmaxWithLoss or one of {', '.join(_REDUCTIONS)} makes from the rows' losses; "
            f"{loss!r} is not."
        )
    return with_bodies(phases, {step: _weighting(step) for step in steps}, ROW_WEIGHTS)


def _steps_that_read_rows(phases: Phases) -> dict[ex.Instruction, bool]:
    """For each, whether the rows lie along its first axis, as they do not in a time-major tensor.

    A penalty on parameters reads no rows, nor does the mean of what is a mean already.
    """
    rows_first, steps = dict.fromkeys(phases.fed, True), {}
    for step in phases.forward:
        read = [rows_first[name] for name in step.inputs if name in rows_first]
        for name in step.outputs:
            rows_first.pop(name, None)
        if not read:
            continue
        first = steps[step] = any(read)
        axes, outputs = list(step.keywords.get("axes") or ()), step.outputs
        if step.type == "Transpose" and axes[:1] != [0]:
            first = not first
        elif step.type == "RecurrentNetwork":
            first = False
        elif step.type in _SOFTMAX_LOSSES:
            outputs = outputs[:1]
        elif _joins_rows(step):
            only_time = not first and (axes == [0] or step.type.startswith("ReduceFront"))
            first, outputs = True, outputs if only_time and step.keywords.get("num_reduce_dim", 1) == 1 else ()
        rows_first.update(dict.fromkeys(outputs, first))
    return steps


def _joins_rows(step: ex.Instruction) -> bool:
    return step.type in (*_REDUCTIONS, "ReduceL2") and 0 in (step.keywords.get("axes") or [0])


def _weighting(step: ex.Instruction) -> Body:
    def body(x: g.Tensor, *others: g.Tensor, op: Any, **keywords: Any) -> Any:
        *rest, weights = others
        weights = g.where(weights > 0, weights / weights.mean(), 0).astype(x.dtype)
        if step.type == "SumSqrElements" or (step.type == "LpNorm" and keywords.get("p", 2) == 2):
            weights = g.sqrt(weights)
        if step.type != "SoftmaxWithLoss":
            return call_body(step, [x * _spread(weights, x.shape), *rest], op, keywords)
        weights = _spread(weights, as_matrix(x, keywords.get("axis", 1)).shape[:1])
        return call_body(step, [x, rest[0], weights * rest[1].reshape(-1) if rest[1:] else weights], op, keywords)

    return body


def _spread(weights: g.Tensor, shape: Sequence[int]) -> g.Tensor:
    """Each row's weight over all its losses, such as those of its time steps."""
    if not shape or shape[0] % weights.size:
        raise ShapeError(f"the losses of the shape {tuple(shape)} do not belong to the {weights.size} weighted rows")
    repeated = g.broadcast_to(weights.reshape(weights.size, 1), (weights.size, shape[0] // weights.size))
    return repeated.reshape(shape[0], *(1 for _ in shape[1:]))


def call_body(step: ex.Instruction, inputs: Sequence[g.Tensor], op: Any, keywords: Mapping[str, Any]) -> Any:
    return step.schema.body(*inputs, **keywords, **({"op": op} if step.schema.takes_context else {}))


def with_bodies(phases: Phases, bodies: Mapping[ex.Instruction, Body], *extra: str) -> Phases:
    """Give forward steps new bodies that also read `extra`. Their gradient steps, being derived, follow suit."""
    by_operator = {id(step.recorded): body for step, body in bodies.items()}

    def changed(step: ex.Instruction) -> ex.Instruction:
        if id(step.recorded) not in by_operator:
            return step
        count = len(step.recorded[0])
        return dataclasses.replace(
            step,
            schema=dataclasses.replace(step.schema, body=by_operator[id(step.recorded)]),
            inputs=(*step.inputs[:count], *extra, *step.inputs[count:]),
            derivation=step.derivation
            and dataclasses.replace(step.derivation, inputs=step.derivation.inputs + len(extra)),
        )

    return phases._replace(forward=list(map(changed, phases.forward)), backward=list(map(changed, phases.backward)))


class RowWeights:
    """Makes the weight of each row from `fit`'s `class_weights` and `sample_weights`."""

    def __init__(self, class_weights: Any, sample_weights: Any, labels: Sequence[str]) -> None:
        self.key = sample_weights if isinstance(sample_weights, str) else None
        self.samples = None if self.key or sample_weights is None else _valid("sample_weights", sample_weights)
        self.classes: tuple[np.ndarray, np.ndarray] | None = None
        if hasattr(class_weights, "to_dict"):  # A pandas series, which `value_counts` sorts by count and not by class.
            class_weights = class_weights.to_dict()
        self.lists_all_classes = not isinstance(class_weights, Mapping)
        if class_weights is not None:
            if len(labels) != 1:
                raise ArgumentError(
                    "class_weights needs one cross-entropy loss whose labels are an input of the net. "
                    "Give each row its weight through sample_weights instead."
                )
            self.label = labels[0]
            weights = _valid("class_weights", class_weights if self.lists_all_classes else list(class_weights.values()))
            classes = np.arange(len(weights)) if self.lists_all_classes else np.array(list(class_weights))
            if classes.dtype.kind not in "iub" or (classes < 0).any():
                raise ArgumentError(f"The keys of class_weights must be class numbers, not {list(class_weights)}.")
            self.classes = np.sort(classes), weights[np.argsort(classes)]

    def of(self, data: Any, columns: Columns, rows: int) -> np.ndarray:
        weights = np.ones(rows) if self.samples is None else self.samples
        if self.key is not None:
            if self.key not in data:
                raise DataError(f"sample_weights names the key {self.key!r}, which the data does not have.")
            weights = _valid(self.key, data[self.key])
        if len(weights) != rows:
            raise DataError(f"There are {len(weights)} sample weights for {rows} rows.")
        return weights if self.classes is None else weights * self._by_class(columns[self.label], *self.classes, rows)

    def _by_class(self, labels: np.ndarray, classes: np.ndarray, weights: np.ndarray, rows: int) -> np.ndarray:
        if labels.size != rows or (labels.dtype.kind == "f" and (labels % 1 > 0).any()):
            raise DataError(f"class_weights needs one class number for each row in {self.label!r}.")
        places = np.minimum(np.searchsorted(classes, labels.reshape(-1)), len(classes) - 1)
        is_listed = classes[places] == labels.reshape(-1)
        if self.lists_all_classes and not is_listed.all():
            row = int(np.argmin(is_listed))
            raise DataError(f"{self.label!r} is {labels.flat[row]} in row {row}, but class_weights has {len(classes)}.")
        return np.where(is_listed, weights[places], 1.0)


def _valid(name: str, values: Any) -> np.ndarray:
    weights = as_array(name, values).astype(np.float64)
    if weights.ndim == 0 or weights.size != len(weights) or not weights.size:
        raise DataError(f"{name} must be a list of numbers, but has the shape {weights.shape}.")
    if (bad := np.flatnonzero(~((weights >= 0) & (weights < 1e30)))).size:
        raise DataError(f"{name} has {weights.flat[bad[0]]} in row {bad[0]}, but weights are finite and not negative.")
    return weights.reshape(-1)
