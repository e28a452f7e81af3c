"""Measures of how well a net predicts."""

from __future__ import annotations

import numpy as np

from netbuilder import graph as g
from netbuilder.graph import Tensor
from netbuilder.ops.checks import require_at_least, require_floats, require_rank
from netbuilder.ops.layout import BREW_ARGUMENTS
from netbuilder.ops.losses import label_mask
from netbuilder.ops.registry import OpContext, operator


def _label_ranks(scores: Tensor, labels: Tensor, op: OpContext) -> tuple[Tensor, Tensor]:
    """How many classes come before each row's label, and the mask of the labels.

    Of equal scores the lower class comes first. NaN counts against the label, so a diverged net scores nothing.
    """
    require_floats(scores, "The scores")
    require_rank(scores, "The scores", 2, 2)
    mask = label_mask(labels, scores, op.inputs[1])
    own = g.where(mask, scores, 0).sum(1, keepdims=True)
    is_lower_class = g.arange(scores.shape[1]) < labels.reshape(own.shape).astype(np.int32)
    behind = (scores < own) | (g.equal(scores, own) & ~is_lower_class)
    return (~behind).astype(np.int32).sum(1), mask


@operator("Accuracy", differentiable=False, ignored=BREW_ARGUMENTS)
def accuracy(scores: Tensor, labels: Tensor, *, top_k: int = 1, op: OpContext) -> Tensor:
    """The share of rows whose label is among the `top_k` highest scores."""
    require_at_least(1, top_k=top_k)
    ranks, _ = _label_ranks(scores, labels, op)
    return (ranks < min(top_k, scores.shape[1])).astype(scores.dtype).mean()


@operator("MultiClassAccuracy", outputs=2, differentiable=False)
def multi_class_accuracy(scores: Tensor, labels: Tensor, *, op: OpContext) -> tuple[Tensor, Tensor]:
    """The accuracy within each class, and the number of its rows."""
    ranks, mask = _label_ranks(scores, labels, op)
    rows = mask.astype(np.int32).sum(0)
    right = (mask & g.equal(ranks, 0)[:, None]).astype(scores.dtype).sum(0)
    return right / g.maximum(rows, 1).astype(scores.dtype), rows


@operator("Perplexity")
def perplexity(probabilities: Tensor) -> Tensor:
    """The inverse of the geometric mean of the probabilities that the right labels got."""
    return g.exp(-g.log(probabilities).mean())
