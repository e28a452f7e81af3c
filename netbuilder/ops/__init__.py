"""Operators: small functions over the primitives, one file for each family. Importing a family registers it."""

from netbuilder.ops import (  # noqa: F401
    activations,
    arithmetic,
    control,
    convolution,
    derived,
    diagnostics,
    elementwise,
    encodings,
    files,
    fills,
    images,
    indexing,
    joining,
    lengths,
    linear,
    losses,
    masks,
    metrics,
    named_gradients,
    normalization,
    onnx,
    pooling,
    python,
    quantized,
    ranking,
    recurrent,
    reductions,
    segments,
    sequences,
    shapes,
    strings,
    updates,
)
from netbuilder.ops.registry import OpContext, OperatorSchema, UnknownOperatorError, lookup, operator, operator_names

__all__ = ["OpContext", "OperatorSchema", "UnknownOperatorError", "lookup", "operator", "operator_names"]
