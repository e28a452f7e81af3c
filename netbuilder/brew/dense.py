"""Fully connected layers and embedding tables."""

from __future__ import annotations

import math
from typing import Any, Literal

from netbuilder.brew.layer import (
    XAVIER,
    ZEROS,
    Blob,
    constant,
    fresh_name,
    last_size,
    operand,
    output_name,
    parameter,
    record,
    required,
    sizes_from,
    uniform,
)
from netbuilder.brew.registry import helper
from netbuilder.core import BlobReference
from netbuilder.errors import ModelError, whole_number
from netbuilder.model_helper import ModelHelper
from netbuilder.modeling.initializers import Fill, Initializer
from netbuilder.modeling.parameter_info import ParameterTags as Tags


@helper
def linear(
    model: ModelHelper,
    x: Blob,
    name: Blob | None,
    units: int,
    bias: bool = True,
    *,
    dim_in: int | None = None,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
) -> BlobReference:
    """`x @ w.T + b` on the last axis: from (..., width) to (..., units).

    Args:
        dim_in: The width of `x`, if it is not known.
        weight_init: A fill such as `("GaussianFill", {"std": 0.02})`, and so is `bias_init`. By default both are
            uniform within 1 / sqrt(width), as in PyTorch.

    The parameters are `<name>_w` of the shape (units, width), and with `bias` `<name>_b`.

        hidden = g.relu(brew.linear(model, x, "hidden", 256))
    """
    x = operand(model, x)
    if bias not in (0, 1):
        raise ModelError(f"The bias of brew.linear is True or False, not {bias!r}. It takes only its output's width.")
    sizes = last_size(x, dim_in), whole_number("units", units)
    return affine(model, x, output_name(model, name), *sizes, bias, weight_init, bias_init)


def affine(
    model: ModelHelper,
    x: BlobReference,
    name: Blob,
    width: int,
    units: int,
    bias: bool,
    weight_init: Fill | None,
    bias_init: Fill | None,
    output: Blob | None = None,
) -> BlobReference:
    """`linear` as a part of another helper, where its `arg_scope` does not reach."""
    start = uniform(max(width, 1) ** -0.5)
    inputs = [x, parameter(model, name + "_w", [units, width], Tags.WEIGHT, start, weight_init, like=x)]
    if bias:
        inputs.append(parameter(model, name + "_b", [units], Tags.BIAS, start, bias_init, like=x))
    return record(model, "FC", inputs, fresh_name(model, output or name), axis=-1)[0]


@helper
def fc(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int | None = None,
    dim_out: int | None = None,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    WeightInitializer: type[Initializer] | None = None,
    BiasInitializer: type[Initializer] | None = None,
    *,
    no_bias: bool = False,
    **kwargs: Any,
) -> BlobReference:
    """`x @ w.T + b`, with the parameters `<blob_out>_w` of shape (dim_out, dim_in) and `<blob_out>_b`.

    The input is flattened from `axis` (1) on. Weights start by XavierFill and biases at zero. `dim_in` may be
    left out where the input's shape is known.
    """
    name, dim_out = output_name(model, blob_out), required("dim_out", dim_out)
    if "bias" in kwargs or "use_bias" in kwargs:
        raise ModelError("To leave the bias out, brew.fc takes no_bias=True, and brew.linear bias=False.")
    shape = [dim_out, _features(model, blob_in, dim_in, kwargs)]
    inputs = [blob_in, parameter(model, name + "_w", shape, Tags.WEIGHT, XAVIER, weight_init, WeightInitializer)]
    if not no_bias:
        inputs.append(parameter(model, name + "_b", [dim_out], Tags.BIAS, ZEROS, bias_init, BiasInitializer))
    return record(model, "FC", inputs, name, **kwargs)[0]


def _features(model: ModelHelper, blob_in: Blob, given: int | None, kwargs: dict[str, Any]) -> int:
    return math.prod(sizes_from(model, blob_in, kwargs.get("axis", 1))) if given is None else given


@helper
def packed_fc(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int | None = None,
    dim_out: int | None = None,
    *args: Any,
    **kwargs: Any,
) -> BlobReference:
    """The same as `fc`: the compiler packs weights wherever that pays."""
    return fc(model, blob_in, blob_out, dim_in, dim_out, *args, **kwargs)


@helper
def fc_decomp(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int | None = None,
    dim_out: int | None = None,
    rank_approx: int = 5,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    WeightInitializer: type[Initializer] | None = None,
    BiasInitializer: type[Initializer] | None = None,
    **kwargs: Any,
) -> BlobReference:
    """`x @ v @ u.T + b`: a layer whose weight has low rank, with the parameters `_u`, `_v` and `_b`."""
    name, dim_out = output_name(model, blob_out), required("dim_out", dim_out)
    dim_in = _features(model, blob_in, dim_in, kwargs)
    u = parameter(model, name + "_u", [dim_out, rank_approx], Tags.WEIGHT, XAVIER, weight_init, WeightInitializer)
    v = parameter(model, name + "_v", [dim_in, rank_approx], Tags.WEIGHT, XAVIER, weight_init, WeightInitializer)
    bias = parameter(model, name + "_b", [dim_out], Tags.BIAS, ZEROS, bias_init, BiasInitializer)
    reduced = record(model, "MatMul", [blob_in, v], name + "_reduced", axis_a=kwargs.pop("axis", 1))[0]
    return record(model, "FC", [reduced, u, bias], name, axis=-1, **kwargs)[0]


@helper
def elementwise_linear(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim: int | None = None,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    **kwargs: Any,
) -> BlobReference:
    """`x * w + b` for each of `dim` features, starting as the identity."""
    name, dim = output_name(model, blob_out), _features(model, blob_in, dim, kwargs)
    weight = parameter(model, name + "_w", [dim], Tags.WEIGHT, constant(1), weight_init)
    bias = parameter(model, name + "_b", [dim], Tags.BIAS, constant(0), bias_init)
    return record(model, "ElementwiseLinear", [blob_in, weight, bias], name, **kwargs)[0]


@helper
def embedding(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    num_embeddings: int,
    dim: int,
    lengths: Blob | None = None,
    mode: Literal["sum", "mean"] = "sum",
    weight_init: Fill | None = None,
    WeightInitializer: type[Initializer] | None = None,
) -> BlobReference:
    """Look up the ids `blob_in` in the table `<blob_out>_w`, which is tagged WEIGHT and EMBEDDING.

    With `lengths`, the ids are bags laid end to end, and each bag gives the sum or the mean of its rows. The table's
    gradient is sparse, so an update touches only the rows that were read.
    """
    if mode not in ("sum", "mean") or (mode == "mean" and lengths is None):
        raise ModelError(f"The mode of brew.embedding is 'sum', or 'mean' together with lengths; it was {mode!r}.")
    name = output_name(model, blob_out)
    tags = [Tags.WEIGHT, Tags.EMBEDDING]
    table = parameter(model, name + "_w", [num_embeddings, dim], tags, XAVIER, weight_init, WeightInitializer)
    if lengths is None:
        return record(model, "Gather", [table, blob_in], name)[0]
    return record(model, "SparseLengths" + mode.title(), [table, blob_in, lengths], name)[0]
