"""Normalizations. Their scales are tagged WEIGHT and NORM, and their shifts BIAS and NORM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from netbuilder.brew.layer import Blob, constant, output_name, parameter, record, side_output
from netbuilder.brew.registry import helper
from netbuilder.core import BlobReference
from netbuilder.errors import ModelError
from netbuilder.model_helper import ModelHelper
from netbuilder.modeling.initializers import ExternalInitializer, Initializer
from netbuilder.modeling.parameter_info import ParameterTags as Tags

_SCALE = (Tags.WEIGHT, Tags.NORM)
_SHIFT = (Tags.BIAS, Tags.NORM)
_STATISTIC = (Tags.COMPUTED_PARAM,)

Start = Initializer | type[Initializer] | None


@helper
def spatial_bn(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    init_scale: float = 1.0,
    init_bias: float = 0.0,
    ScaleInitializer: Start = None,
    BiasInitializer: Start = None,
    RunningMeanInitializer: Start = None,
    RunningVarianceInitializer: Start = None,
    order: str = "NCHW",
    *,
    is_test: bool = False,
    **kwargs: Any,
) -> BlobReference:
    """Batch normalization of `dim_in` channels: scale `_s`, shift `_b`, running mean `_rm` and variance `_riv`.

    `epsilon` and `momentum` go to the operator. With `is_test` it always uses the running statistics; without, it
    uses them only under `Trainer.predict` and `evaluate`.
    """
    name = output_name(model, blob_out)
    scale = _vector(model, name + "_s", dim_in, _SCALE, init_scale, ScaleInitializer)
    shift = _vector(model, name + "_b", dim_in, _SHIFT, init_bias, BiasInitializer)
    mean = _vector(model, name + "_rm", dim_in, _STATISTIC, 0, RunningMeanInitializer)
    variance = _vector(model, name + "_riv", dim_in, _STATISTIC, 1, RunningVarianceInitializer)
    outputs = [name] if is_test else [name, mean, variance, name + "_sm", name + "_siv"]
    inputs = [blob_in, scale, shift, mean, variance]
    return record(model, "SpatialBN", inputs, outputs, order=order, is_test=int(is_test), **kwargs)[0]


@helper
def spatial_gn(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    init_scale: float = 1.0,
    init_bias: float = 0.0,
    ScaleInitializer: Start = None,
    BiasInitializer: Start = None,
    *,
    order: str = "NCHW",
    is_test: bool = False,
    **kwargs: Any,
) -> BlobReference:
    """Group normalization: scale `_s` and shift `_b`. Give `group`. It is the same with `is_test` as without."""
    name = output_name(model, blob_out)
    scale = _vector(model, name + "_s", dim_in, _SCALE, init_scale, ScaleInitializer)
    shift = _vector(model, name + "_b", dim_in, _SHIFT, init_bias, BiasInitializer)
    outputs = [name, name + "_mean", name + "_std"]
    return record(model, "GroupNorm", [blob_in, scale, shift], outputs, order=order, **kwargs)[0]


@helper
def instance_norm(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    order: str = "NCHW",
    *,
    is_test: bool = False,
    **kwargs: Any,
) -> BlobReference:
    """Normalize each channel of each sample: scale `_s` and shift `_b`. `is_test` only drops the side outputs."""
    name = output_name(model, blob_out)
    inputs = [blob_in, _vector(model, name + "_s", dim_in, _SCALE, 1), _vector(model, name + "_b", dim_in, _SHIFT, 0)]
    outputs = [name] if is_test else [name, name + "_sm", name + "_siv"]
    return record(model, "InstanceNorm", inputs, outputs, order=order, **kwargs)[0]


@helper
def layer_norm(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob,
    dim_in: int | Sequence[int],
    axis: int = 1,
    epsilon: float = 1e-4,
    initial_scale: float = 1.0,
    initial_bias: float = 0.0,
) -> tuple[BlobReference, BlobReference, BlobReference]:
    """Normalize the axes from `axis` on, whose shape is `dim_in`. Returns the result, the mean and the deviation."""
    shape = dim_in if isinstance(dim_in, Sequence) else [dim_in]
    scale = parameter(model, blob_out + "_scale", shape, _SCALE, constant(initial_scale))
    shift = parameter(model, blob_out + "_bias", shape, _SHIFT, constant(initial_bias))
    outputs = [blob_out, blob_out + "_mean", blob_out + "_std"]
    normalized, mean, deviation = record(
        model, "LayerNorm", [blob_in, scale, shift], outputs, axis=axis, epsilon=epsilon, elementwise_affine=True
    )
    return normalized, mean, deviation


@helper
def lrn(model: ModelHelper, blob_in: Blob, blob_out: Blob, order: str = "NCHW", **kwargs: Any) -> BlobReference:
    """Local response normalization across channels. Give `size`, `alpha`, `beta` and `bias`."""
    return record(model, "LRN", blob_in, [blob_out, side_output(blob_out, "_scale")], order=order, **kwargs)[0]


@helper
def moments_with_running_stats(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob,
    dim_in: int,
    RunningMeanInitializer: Start = None,
    RunningVarianceInitializer: Start = None,
    order: str = "NCHW",
    **kwargs: Any,
) -> tuple[BlobReference, BlobReference]:
    """The mean and variance of each channel of a batch. It also creates `_rm` and `_riv`, for you to update."""
    _vector(model, blob_out + "_rm", dim_in, _STATISTIC, 0, RunningMeanInitializer)
    _vector(model, blob_out + "_riv", dim_in, _STATISTIC, 1, RunningVarianceInitializer)
    axes = [0, 2, 3] if order == "NCHW" else [0, 1, 2]
    outputs = [blob_out + "_sm", blob_out + "_sv"]
    mean, variance = record(model, "Moments", blob_in, outputs, axes=axes, keepdims=False, **kwargs)
    return mean, variance


def _vector(
    model: ModelHelper, name: Blob, size: int, tags: Sequence[str], value: float, start: Start = None
) -> BlobReference:
    """One value for each channel. Here Caffe2 takes an initializer itself, where other helpers take its class."""
    if start is None or isinstance(start, type):
        return parameter(model, name, [size], tags, constant(value), initializer_class=start)
    if not hasattr(start, "create_param"):
        raise ModelError(f"{str(name)!r} needs an initializer, such as Initializer('ConstantFill'), not {start!r}.")
    return model.create_param(name, [size], start if model.init_params else ExternalInitializer(), tags)
