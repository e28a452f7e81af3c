"""ONNX's losses of classifiers, which a module that is given labels exports."""

from __future__ import annotations

from typing import Literal

import numpy as np

from netbuilder import graph as g
from netbuilder.graph import Tensor
from netbuilder.ops.element_types import widened
from netbuilder.ops.onnx.table import defines

Reduction = Literal["mean", "none", "sum"]


@defines("NegativeLogLikelihoodLoss", data=(0,))
def negative_log_likelihood(
    x: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    /,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """The classes lie along axis 1. The mean of no labels is zero."""
    wide, labels = widened(x), labels.astype(np.int64)
    counts = g.full(labels.shape, True, bool) if ignore_index is None else g.not_equal(labels, ignore_index)
    is_class = ~counts | ((labels >= 0) & (labels < x.shape[1]))
    labels = g.where(counts, g.check(labels, is_class, "the label {value} at {index} is no class"), 0)
    weights = g.where(counts, g.constant(1, wide.dtype) if weight is None else g.gather(widened(weight), labels), 0)
    losses = g.where(counts, -g.take_along_axis(wide, labels[:, None], 1)[:, 0] * weights, 0)
    if reduction == "mean":
        total = weights.sum()
        return (losses.sum() * g.where(g.equal(total, 0), 0, 1 / total)).astype(x.dtype)
    return (losses.sum() if reduction == "sum" else losses).astype(x.dtype)


@defines("SoftmaxCrossEntropyLoss", data=(0,))
def softmax_cross_entropy(
    x: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    /,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> list[Tensor]:
    logs = g.log_softmax(widened(x), 1)
    return [y.astype(x.dtype) for y in (negative_log_likelihood(logs, labels, weight, ignore_index, reduction), logs)]
