"""Losses."""

from __future__ import annotations

import math

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.activations import softmax_parts, softplus
from netbuilder.ops.checks import (
    as_matrix,
    checked_labels,
    checked_lengths,
    integers,
    range_message,
    require_alike,
    require_at_least,
    require_floats,
    require_rank,
    require_shape,
    sized,
)
from netbuilder.ops.layout import BREW_ARGUMENTS
from netbuilder.ops.registry import OpContext, operator
from netbuilder.ops.uses import Use

SMALLEST_PROBABILITY = 1e-20
IGNORED_PIXEL = -1


def label_mask(labels: Tensor, scores: Tensor, blob: str) -> Tensor:
    """Whether each element of the matrix `scores` is in the column of its row's label."""
    rows, classes = scores.shape
    labels = checked_labels(labels, classes, blob)
    return g.equal(sized(labels, f"With one label for each row, {blob!r}", rows, 1), g.arange(classes))


def _is_smoothed(amount: float) -> bool:
    if not 0 <= amount <= 1:
        raise ArgumentError(f"label_smoothing must lie between 0 and 1, not {amount}.")
    return amount > 0


def smoothed_targets(targets: Tensor, scores: Tensor, amount: float, masked: float = -math.inf) -> Tensor:
    """Distributions along the last axis. A class whose score is `masked` gets no share."""
    if not _is_smoothed(amount):
        return targets
    targets, possible = targets.astype(scores.dtype), (scores > masked).astype(scores.dtype)
    count = possible.sum(-1, keepdims=True)
    return g.where(count > 0, targets * (1 - amount) + possible * (amount / count), targets)


def smoothed_coins(targets: Tensor, logits: Tensor, amount: float) -> Tensor:
    """Targets from 0 to 1, moved towards a half unless an infinite logit masks them."""
    if not _is_smoothed(amount):
        return targets
    return g.where(g.isfinite(logits), targets * (1 - amount) + amount / 2, targets)


def _softmax_loss(
    logits: Tensor, targets: Tensor, weights: Tensor | None, scale: float, by_rows: bool = False
) -> tuple[Tensor, Tensor]:
    """The probabilities, and the weighted mean of the cross-entropy with a mask or with distributions."""
    require_at_least(0, scale=scale)
    probabilities, shifted, total = softmax_parts(logits, [-1])
    # The maximum leaves the logits before the logarithm joins them, or it would round that away.
    if targets.dtype == bool:
        losses = g.log(total) - g.where(targets, shifted, 0).sum(-1, keepdims=True)
        errors = g.where(targets, probabilities - 1, probabilities)
    else:
        mass = targets.sum(-1, keepdims=True)
        losses = g.log(total) * mass - g.where(targets > 0, targets * shifted, 0).sum(-1, keepdims=True)
        errors = probabilities * mass - targets
    losses = g.custom_gradient(losses, [logits], lambda dy: [errors * dy])
    share: g.Operand = scale / max(losses.size, 1)
    if weights is not None:
        losses = g.where(g.equal(weights, 0), 0, losses * g.stop_gradient(weights))
        if not by_rows:
            counted = g.stop_gradient(weights).sum()
            share = g.where(g.equal(counted, 0), 0, scale / counted)
    return probabilities, losses.sum() * share


def _checked_distributions(targets: Tensor, logits: Tensor, blob: str) -> Tensor:
    require_floats(targets, f"With label_prob=1, {blob!r}")
    targets = g.check(targets, targets >= 0, f"{blob!r} has the probability {{value}} at position {{index}}.")
    targets = sized(targets, f"With label_prob=1, {blob!r}", *logits.shape)
    mass = targets.sum(-1)
    message = f"The probabilities in row {{index}} of {blob!r} add up to {{value}}, not to 1."
    return g.check(targets, abs(mass - 1) < 1e-3, message, mass)


@operator(
    "SoftmaxWithLoss",
    outputs=2,
    differentiable=(0,),
    ignored=(*BREW_ARGUMENTS, "only_loss"),
    indices=lambda inputs, arguments: () if arguments.get("label_prob") else (1,),
    uses=(Use.FLOATS, Use.PROBABILITIES, Use.FLOATS),
    first_output=lambda arguments: [("Softmax", {"axis": arguments.get("axis", 1)})],
)
def softmax_with_loss(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    axis: int = 1,
    scale: float = 1.0,
    label_prob: bool = False,
    average_by_batch_size: bool = False,
    label_smoothing: float = 0.0,
    op: OpContext,
) -> tuple[Tensor, Tensor]:
    """The softmax, and its mean cross-entropy with class numbers or, under `label_prob`, with distributions."""
    require_floats(logits, "The logits")
    rows = as_matrix(logits, g.normalize_axis(axis, logits.ndim))
    targets = (_checked_distributions if label_prob else label_mask)(labels, rows, op.inputs[1])
    targets = smoothed_targets(targets, rows, label_smoothing)
    if weights is not None:
        weights = sized(weights, "With one weight for each row, the weights", rows.shape[0], 1)
    probabilities, loss = _softmax_loss(rows, targets, weights, scale, average_by_batch_size)
    return probabilities.reshape(logits.shape), loss


@operator(
    "SpatialSoftmaxWithLoss",
    outputs=2,
    differentiable=(0,),
    refused={"order": "NCHW"},
    first_output=lambda arguments: [
        ("Transpose", {"axes": [0, 2, 3, 1]}),
        ("Softmax", {"axis": 3}),
        ("Transpose", {"axes": [0, 3, 1, 2]}),
    ],
)
def spatial_softmax_with_loss(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    scale: float = 1.0,
    label_smoothing: float = 0.0,
    op: OpContext,
) -> tuple[Tensor, Tensor]:
    """The softmax over the channels of each pixel, and the mean loss. Pixels with the label -1 do not count."""
    require_rank(logits, "The logits", 4, 4)
    pixels = g.moveaxis(logits, 1, -1)
    *shape, classes = pixels.shape
    labels = integers(labels, f"The labels in {op.inputs[1]!r}")
    message = range_message(classes, op.inputs[1], "label", "classes")
    labels = g.check(labels, (labels >= IGNORED_PIXEL) & (labels < classes), message)
    labels = sized(labels, "With one for each pixel, the labels", *shape, 1).astype(np.int32)
    counted = g.not_equal(labels, IGNORED_PIXEL).astype(logits.dtype)
    weights = counted if weights is None else counted * sized(weights, "The weights", *shape, 1)
    targets = smoothed_targets(g.equal(labels, g.arange(classes)), pixels, label_smoothing)
    probabilities, loss = _softmax_loss(pixels, targets, weights, scale)
    return g.moveaxis(probabilities, -1, 1), loss


def _log_probability(p: Tensor) -> Tensor:
    """log(p), kept finite. Unlike the floor's own, the gradient still pulls a probability of zero up."""
    require_floats(p, "The probabilities")
    return g.log(g.straight_through(g.maximum(p, SMALLEST_PROBABILITY), p))


def _as_rows(p: Tensor) -> Tensor:
    """A vector is one row."""
    require_rank(p, "The probabilities", 1)
    return as_matrix(p, 1 if p.ndim > 1 else 0)


@operator("LabelCrossEntropy", differentiable=(0,))
def label_cross_entropy(
    probabilities: Tensor, labels: Tensor, *, label_smoothing: float = 0.0, op: OpContext
) -> Tensor:
    """For each row, minus the logarithm of the probability of its label."""
    rows = _as_rows(probabilities)
    is_label = label_mask(labels, rows, op.inputs[1])
    if label_smoothing:
        return cross_entropy(rows, is_label, label_smoothing=label_smoothing)
    return -_log_probability(g.where(is_label, rows, 0).sum(1))


@operator("CrossEntropy", differentiable=(0,))
def cross_entropy(probabilities: Tensor, targets: Tensor, *, label_smoothing: float = 0.0) -> Tensor:
    """For each row, the cross-entropy with a target distribution."""
    rows = _as_rows(probabilities)
    require_shape(targets, "The targets", probabilities.shape, rows.shape)
    targets = smoothed_targets(targets.reshape(rows.shape), rows, label_smoothing, masked=0)
    return -(targets * _log_probability(rows)).sum(1)


def binary_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Each element's cross-entropy. A logit of minus infinity masks an element whose target is 0."""
    return g.maximum(logits, 0) - g.where(g.equal(targets, 0), 0, logits * targets) + g.log1p(g.exp(-abs(logits)))


def _sigmoid_losses(logits: Tensor, targets: Tensor) -> Tensor:
    losses = binary_losses(logits, targets)
    return g.custom_gradient(losses, [logits], lambda dy: [dy * (g.sigmoid(logits) - targets)])


def _mean_of_last_axis(x: Tensor) -> Tensor:
    return x.mean(-1) if x.ndim else x


@operator("SigmoidCrossEntropyWithLogits", differentiable=(0,))
def sigmoid_cross_entropy(
    logits: Tensor,
    targets: Tensor,
    *,
    log_D_trick: bool = False,
    unjoined_lr_loss: bool = False,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The binary cross-entropy of logits, averaged over the last axis."""
    require_alike(logits, targets)
    targets = smoothed_coins(targets, logits, label_smoothing)
    if log_D_trick and unjoined_lr_loss:
        raise ArgumentError("log_D_trick and unjoined_lr_loss exclude each other.")
    if log_D_trick:
        return _mean_of_last_axis((2 * targets - 1) * softplus(-logits))
    if unjoined_lr_loss:
        return _mean_of_last_axis((1 - targets) * softplus(logits) - logits * targets)
    return _mean_of_last_axis(_sigmoid_losses(logits, targets))


@operator("WeightedSigmoidCrossEntropyWithLogits", differentiable=(0,))
def weighted_sigmoid_cross_entropy(
    logits: Tensor, targets: Tensor, weights: Tensor, *, label_smoothing: float = 0.0
) -> Tensor:
    """SigmoidCrossEntropyWithLogits with a weight for each element."""
    require_alike(logits, targets, weights)
    return _mean_of_last_axis(_sigmoid_losses(logits, smoothed_coins(targets, logits, label_smoothing)) * weights)


@operator("AveragedLoss")
def averaged_loss(losses: Tensor) -> Tensor:
    """The mean of all elements."""
    require_floats(losses)
    return losses.mean()


@operator("MakeTwoClass")
def make_two_class(p: Tensor) -> Tensor:
    """Turns each probability p into the pair (1 - p, p)."""
    require_floats(p)
    return g.stack([1 - p, p], -1)


def _signs(labels: Tensor, like: Tensor, blob: str) -> Tensor:
    labels = integers(labels, f"The labels in {blob!r}")
    message = f"{blob!r} has the label {{value}} at position {{index}}, but each must be 1 or -1."
    labels = g.check(labels, g.equal(labels, 1) | g.equal(labels, -1), message)
    return sized(labels, "The labels", *like.shape).astype(like.dtype)


@operator("MarginRankingCriterion", differentiable=(0, 1))
def margin_ranking(a: Tensor, b: Tensor, labels: Tensor, *, margin: float = 1.0, op: OpContext) -> Tensor:
    """max(0, margin - label * (a - b)), for labels of 1 and -1."""
    require_floats(a)
    require_alike(a, b)
    return g.maximum(margin - _signs(labels, a, op.inputs[2]) * (a - b), 0)


@operator("CosineEmbeddingCriterion", differentiable=(0,))
def cosine_embedding(similarity: Tensor, labels: Tensor, *, margin: float = 0.0, op: OpContext) -> Tensor:
    """1 - similarity for the label 1, and max(0, similarity - margin) for the label -1."""
    require_floats(similarity)
    return g.where(_signs(labels, similarity, op.inputs[1]) > 0, 1 - similarity, g.maximum(similarity - margin, 0))


def _entropy(p: Tensor) -> Tensor:
    return -p * _log_probability(p) - (1 - p) * _log_probability(1 - p)


@operator("BernoulliJSD", differentiable=(0,))
def bernoulli_jsd(p: Tensor, targets: Tensor) -> Tensor:
    """The Jensen-Shannon divergence between coins with the probabilities p and the targets."""
    require_alike(p, targets)
    return _entropy(0.5 * (p + targets)) - 0.5 * (_entropy(p) + _entropy(targets))


@operator("PairWiseLoss", differentiable=(0,))
def pairwise_loss(scores: Tensor, targets: Tensor, lengths: Tensor | None = None, *, op: OpContext) -> Tensor:
    """For each session of rows, the mean logistic loss over the pairs whose targets differ."""
    require_rank(scores, "The scores", 1)
    rows = scores.shape[0]
    if math.prod(scores.shape[1:]) != 1:
        raise ShapeError(f"There must be one score in each row, but the shape is {scores.shape}.")
    scores, targets = scores.reshape(rows), sized(targets, "The targets", rows)
    lengths = g.constant([rows]) if lengths is None else checked_lengths(lengths, rows, op.inputs[2])
    sessions = g.segment_ids(lengths, rows)
    pairs = (targets[:, None] > targets) & g.equal(sessions[:, None], sessions)
    losses = g.where(pairs, softplus(scores - scores[:, None]), 0).sum(1)
    return g.segment_sum(losses, lengths) / g.maximum(g.segment_sum(pairs.astype(scores.dtype).sum(1), lengths), 1)
