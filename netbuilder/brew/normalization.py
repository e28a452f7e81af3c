"""Normalizations. Their scales are tagged WEIGHT and NORM, and their shifts BIAS and NORM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from netbuilder.brew.layer import (
    Blob,
    channels,
    constant,
    fresh_name,
    last_size,
    operand,
    output_name,
    parameter,
    record,
    side_output,
    sizes_from,
)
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
    dim_in: int | None = None,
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
    name, dim_in = output_name(model, blob_out), channels(model, blob_in, dim_in, order)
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
    dim_in: int | None = None,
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
    name, dim_in = output_name(model, blob_out), channels(model, blob_in, dim_in, order)
    scale = _vector(model, name + "_s", dim_in, _SCALE, init_scale, ScaleInitializer)
    shift = _vector(model, name + "_b", dim_in, _SHIFT, init_bias, BiasInitializer)
    outputs = [name, name + "_mean", name + "_std"]
    return record(model, "GroupNorm", [blob_in, scale, shift], outputs, order=order, **kwargs)[0]


@helper
def instance_norm(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int | None = None,
    order: str = "NCHW",
    *,
    is_test: bool = False,
    **kwargs: Any,
) -> BlobReference:
    """Normalize each channel of each sample: scale `_s` and shift `_b`. `is_test` only drops the side outputs."""
    name, dim_in = output_name(model, blob_out), channels(model, blob_in, dim_in, order)
    inputs = [blob_in, _vector(model, name + "_s", dim_in, _SCALE, 1), _vector(model, name + "_b", dim_in, _SHIFT, 0)]
    outputs = [name] if is_test else [name, name + "_sm", name + "_siv"]
    return record(model, "InstanceNorm", inputs, outputs, order=order, **kwargs)[0]


@helper
def layer_norm(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob,
    dim_in: int | Sequence[int] | None = None,
    axis: int = 1,
    epsilon: float = 1e-4,
    initial_scale: float = 1.0,
    initial_bias: float = 0.0,
) -> tuple[BlobReference, BlobReference, BlobReference]:
    """Normalize the axes from `axis` on, whose shape is `dim_in`. Returns the result, the mean and the deviation."""
    dim_in = sizes_from(model, blob_in, axis) if dim_in is None else dim_in
    shape = dim_in if isinstance(dim_in, Sequence) else [dim_in]
    scale = parameter(model, blob_out + "_scale", shape, _SCALE, constant(initial_scale))
    shift = parameter(model, blob_out + "_bias", shape, _SHIFT, constant(initial_bias))
    outputs = [blob_out, blob_out + "_mean", blob_out + "_std"]
    normalized, mean, deviation = record(
        model, "LayerNorm", [blob_in, scale, shift], outputs, axis=axis, epsilon=epsilon, elementwise_affine=True
    )
    return normalized, mean, deviation


@helper
def rms_norm(
    model: ModelHelper, x: Blob, name: Blob | None, epsilon: float = 1e-6, *, dim_in: int | None = None
) -> BlobReference:
    """Divide the last axis by its root mean square, and multiply it by a learned scale.

    Args:
        x: Any shape (..., width).
        epsilon: Added to the mean square, inside the root.
        dim_in: The width of `x`, if it is not known.

    The parameter `<name>_scale` has the shape (width,), starts at 1, and is tagged WEIGHT and NORM.

        x = brew.rms_norm(model, x, "norm")
    """
    name, x = output_name(model, name), operand(model, x)
    scale = parameter(model, name + "_scale", [last_size(x, dim_in)], _SCALE, constant(1), like=x)
    return record(model, "RMSNorm", [x, scale], fresh_name(model, name), axis=-1, eps=epsilon)[0]


@helper
def lrn(model: ModelHelper, blob_in: Blob, blob_out: Blob, order: str = "NCHW", **kwargs: Any) -> BlobReference:
    """Local response normalization across channels. Give `size`, `alpha`, `beta` and `bias`."""
    return record(model, "LRN", blob_in, [blob_out, side_output(blob_out, "_scale")], order=order, **kwargs)[0]


@helper
def moments_with_running_stats(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob,
    dim_in: int | None = None,
    RunningMeanInitializer: Start = None,
    RunningVarianceInitializer: Start = None,
    order: str = "NCHW",
    **kwargs: Any,
) -> tuple[BlobReference, BlobReference]:
    """The mean and variance of each channel of a batch. It also creates `_rm` and `_riv`, for you to update."""
    dim_in = channels(model, blob_in, dim_in, order)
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
