"""Losses that follow PyTorch: each gives one mean, and passes gradients to its target too."""

from __future__ import annotations

import math

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.checks import as_matrix, range_message, require_floats, require_rank
from netbuilder.ops.losses import binary_losses, smoothed_coins, smoothed_targets
from netbuilder.ops.registry import OpContext, operator
from netbuilder.ops.uses import Use


def _in_shape(targets: Tensor, shape: g.Shape, blob: str) -> Tensor:
    """A column may stand for a vector. Broadcasting would compare each row with every other, so it is refused."""
    short, long = sorted((targets.shape, shape), key=len)
    if long not in (short, (*short, 1)):
        raise ShapeError(f"{blob!r} must have the shape {shape}, not {targets.shape}")
    return targets.reshape(shape)


def _paired(prediction: Tensor, targets: Tensor, op: OpContext) -> Tensor:
    require_floats(prediction, "The prediction")
    return _in_shape(targets, prediction.shape, op.inputs[1]).astype(prediction.dtype)


@operator("BrewMse")
def mean_squared_error(prediction: Tensor, targets: Tensor, *, op: OpContext) -> Tensor:
    """The mean of the squared differences of all elements."""
    return ((prediction - _paired(prediction, targets, op)) ** 2).mean()


@operator("BrewHuber")
def huber_loss(prediction: Tensor, targets: Tensor, *, delta: float = 1.0, op: OpContext) -> Tensor:
    """The mean of half the squared difference where that is within `delta`, and of a straight line beyond."""
    if not delta > 0:
        raise ArgumentError(f"delta must be above 0, not {delta}.")
    error = prediction - _paired(prediction, targets, op)
    return g.where(abs(error) < delta, 0.5 * error * error, delta * (abs(error) - 0.5 * delta)).mean()


@operator("BrewBinaryCrossEntropy")
def binary_cross_entropy(logits: Tensor, targets: Tensor, *, label_smoothing: float = 0.0, op: OpContext) -> Tensor:
    """The mean over all elements of the cross-entropy of `sigmoid(logits)` with targets from 0 to 1."""
    targets = _paired(logits, targets, op)
    message = f"{op.inputs[1]!r} has the value {{value}} at position {{index}}, but a target lies between 0 and 1."
    targets = g.check(targets, (targets >= 0) & (targets <= 1), message)
    targets = smoothed_coins(targets, logits, label_smoothing)
    losses = binary_losses(logits, targets)
    return g.custom_gradient(
        losses, [logits, targets], lambda dy: [dy * (g.sigmoid(logits) - targets), -dy * logits]
    ).mean()


@operator("BrewCrossEntropy", uses=Use.EXACT)
def cross_entropy(
    logits: Tensor, targets: Tensor, *, ignore: int | None = None, label_smoothing: float = 0.0, op: OpContext
) -> Tensor:
    """The mean cross-entropy of the softmax over the last axis, with labels that are not `ignore`.

    Targets of the shape of the logits are probabilities.
    """
    require_floats(logits, "The logits")
    require_rank(logits, "The logits", 1)
    rows = as_matrix(logits, -1)
    if targets.shape == logits.shape:
        if ignore is not None:
            raise ArgumentError(f"ignore needs labels, but {op.inputs[1]!r} has the shape of probabilities.")
        if logits.shape[-1] == 1:
            raise ShapeError("the softmax of one class is always 1. For one logit, use brew.binary_cross_entropy")
        return _against_probabilities(rows, as_matrix(targets, -1).astype(rows.dtype), label_smoothing).mean()
    labels = _labels(_in_shape(targets, logits.shape[:-1], op.inputs[1]), rows.shape[1], ignore, op.inputs[1])
    labels = labels.reshape(*logits.shape[:-1], 1)
    # The logits keep their shape: if they are a slice, a matrix of them would be a copy.
    total = _against_labels(logits, labels, label_smoothing).reshape(labels.size, 1).sum()
    if ignore is None:
        return total / max(labels.size, 1)
    return total / g.maximum((labels >= 0).astype(rows.dtype).reshape(labels.size, 1).sum(), 1)


def _labels(given: Tensor, classes: int, ignore: int | None, blob: str) -> Tensor:
    """Checked, as int32, and with -1 for `ignore`."""
    given = given if given.dtype.kind == "f" or given.dtype == np.int32 else given.astype(np.int64)
    labels = given.astype(np.int32)
    is_class = (labels >= 0) & (labels < classes) & g.equal(labels.astype(given.dtype), given)
    is_allowed = is_class if ignore is None else is_class | g.equal(given, ignore)
    labels = g.check(labels, is_allowed, range_message(classes, blob, "label", "classes"), given)
    return labels if ignore is None else g.where(g.equal(given, ignore), -1, labels)


def _against_labels(rows: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    logs, is_label = g.log_softmax(rows), g.equal(labels, g.arange(rows.shape[-1]))
    losses = -g.where(is_label, logs, 0).sum(-1, keepdims=True)
    errors = g.softmax(rows)
    if smoothing:
        spread = smoothed_targets(g.zeros_like(rows), rows, smoothing)
        evenly = g.where(spread > 0, spread * logs, 0).sum(-1, keepdims=True)
        losses, errors = (1 - smoothing) * losses - evenly, errors - spread
    losses, errors = g.where(labels >= 0, losses, 0), g.where(is_label, errors - (1 - smoothing), errors)
    return g.custom_gradient(losses, [rows], lambda dy: [errors * g.where(labels >= 0, dy, 0)])


def _against_probabilities(rows: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    targets = smoothed_targets(targets, rows, smoothing)
    logs = g.log_softmax(rows)
    is_masked = g.equal(logs, -math.inf) & g.equal(targets, 0)
    return -(targets * g.where(is_masked, 0, logs)).sum(-1)
