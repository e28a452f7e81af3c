"""Fully connected layers and embedding tables."""

from __future__ import annotations

from typing import Any, Literal

from netbuilder.brew.layer import XAVIER, ZEROS, Blob, constant, output_name, parameter, record
from netbuilder.brew.registry import helper
from netbuilder.core import BlobReference
from netbuilder.errors import ModelError
from netbuilder.model_helper import ModelHelper
from netbuilder.modeling.initializers import Fill, Initializer
from netbuilder.modeling.parameter_info import ParameterTags as Tags


@helper
def fc(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    dim_out: int,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    WeightInitializer: type[Initializer] | None = None,
    BiasInitializer: type[Initializer] | None = None,
    **kwargs: Any,
) -> BlobReference:
    """`x @ w.T + b`, with the parameters `<blob_out>_w` of shape (dim_out, dim_in) and `<blob_out>_b`.

    The input is flattened from `axis` (1) on. Weights start by XavierFill and biases at zero.
    """
    name = output_name(model, blob_out)
    weight = parameter(model, name + "_w", [dim_out, dim_in], Tags.WEIGHT, XAVIER, weight_init, WeightInitializer)
    bias = parameter(model, name + "_b", [dim_out], Tags.BIAS, ZEROS, bias_init, BiasInitializer)
    return record(model, "FC", [blob_in, weight, bias], name, **kwargs)[0]


@helper
def packed_fc(
    model: ModelHelper, blob_in: Blob, blob_out: Blob | None, dim_in: int, dim_out: int, *args: Any, **kwargs: Any
) -> BlobReference:
    """The same as `fc`: the compiler packs weights wherever that pays."""
    return fc(model, blob_in, blob_out, dim_in, dim_out, *args, **kwargs)


@helper
def fc_decomp(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    dim_out: int,
    rank_approx: int = 5,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    WeightInitializer: type[Initializer] | None = None,
    BiasInitializer: type[Initializer] | None = None,
    **kwargs: Any,
) -> BlobReference:
    """`x @ v @ u.T + b`: a layer whose weight has low rank, with the parameters `_u`, `_v` and `_b`."""
    name = output_name(model, blob_out)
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
    dim: int,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    **kwargs: Any,
) -> BlobReference:
    """`x * w + b` for each of `dim` features, starting as the identity."""
    name = output_name(model, blob_out)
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
