"""Losses with PyTorch's meaning, and gradients that a loss can be made of."""

from __future__ import annotations

from typing import Any

from netbuilder.brew.layer import Blob, fresh_name, operand, record
from netbuilder.brew.registry import helper
from netbuilder.core import BlobReference
from netbuilder.core.derivatives import record_derivative
from netbuilder.errors import ModelError
from netbuilder.model_helper import ModelHelper


@helper
def cross_entropy(
    model: ModelHelper,
    logits: Blob,
    labels: Blob,
    name: Blob | None = None,
    ignore: int | None = None,
    *,
    label_smoothing: float = 0.0,
) -> BlobReference:
    """The mean cross-entropy of the softmax of `logits` over their last axis.

    Args:
        logits: (..., classes).
        labels: Class numbers of the shape (...), or probabilities of the shape of `logits`.
        ignore: A label that does not count, such as that of padding. If no label counts, the loss is 0.
        label_smoothing: The share of each target that is spread over all classes, in `evaluate` too.

        loss = brew.cross_entropy(model, logits[:, :-1], tokens[:, 1:], "loss", ignore=0)
    """
    smoothing = label_smoothing or None
    return _loss(model, "BrewCrossEntropy", logits, labels, name, ignore=ignore, label_smoothing=smoothing)


@helper
def binary_cross_entropy(model: ModelHelper, prediction: Blob, target: Blob, name: Blob | None = None) -> BlobReference:
    """The mean over all elements of the cross-entropy of logits with targets from 0 to 1, of the same shape."""
    return _loss(model, "BrewBinaryCrossEntropy", prediction, target, name)


@helper
def mse(model: ModelHelper, prediction: Blob, target: Blob, name: Blob | None = None) -> BlobReference:
    """The mean squared error over all elements. The shapes must agree, but (rows, 1) may meet (rows,)."""
    return _loss(model, "BrewMse", prediction, target, name)


@helper
def huber(
    model: ModelHelper, prediction: Blob, target: Blob, name: Blob | None = None, delta: float = 1.0
) -> BlobReference:
    """The mean over all elements of half the squared error where that is within `delta`, and of a line beyond."""
    return _loss(model, "BrewHuber", prediction, target, name, delta=delta)


@helper
def gradient(model: ModelHelper, y: Blob, x: Blob, name: Blob | None = None) -> BlobReference:
    """The gradient of the sum of `y` by the blob `x`, in the shape of `x`.

    It is a blob like any other: `predict` gives it, a loss may depend on it, and it has gradients in turn.

        slope = brew.gradient(model, u, x)
        curvature = brew.gradient(model, slope, x)
    """
    y, x = operand(model, y), operand(model, x)
    for blob in (y, x):
        if (tensor := blob._tensor()) is not None and tensor.dtype.kind != "f":
            raise ModelError(f"brew.gradient needs floats, but {str(blob)!r} holds {tensor.dtype}.")
    return record_derivative(model.net, str(y), str(x), fresh_name(model, name or model.net.NextName("gradient")))


def _loss(model: ModelHelper, op_type: str, prediction: Blob, target: Blob, name: Blob | None, **kwargs: Any) -> Any:
    inputs = [operand(model, prediction), operand(model, target)]
    return record(model, op_type, inputs, fresh_name(model, name or model.net.NextName(op_type)), **kwargs)[0]
