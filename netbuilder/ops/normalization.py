"""Normalizations. They share one forward and one backward formula, each of which reads a tensor twice."""

from __future__ import annotations

import math
from collections.abc import Sequence

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.checks import require_alike, require_at_least, require_floats, require_rank, sized
from netbuilder.ops.layout import BREW_ARGUMENTS, Order, channel_axis, from_channels_last, per_channel, to_channels_last
from netbuilder.ops.registry import OpContext, operator


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance, with the axes kept, in one pass.

    The sums are of differences from the first element. That lies within a few deviations of the mean, so the
    variance does not cancel away however large the mean is.
    """
    require_floats(x)
    if not x.size:
        return (x.sum(axes, keepdims=True),) * 2
    pivot = g.stop_gradient(x[tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))])
    offsets = x - pivot
    mean, mean_square = offsets.mean(axes, keepdims=True), (offsets * offsets).mean(axes, keepdims=True)
    return pivot + mean, g.maximum(mean_square - mean * mean, 0)


def _batch_moments(image: Tensor) -> tuple[Tensor, Tensor]:
    """The `moments` of each channel. For float32, sums in float64 need no pivot, so a convolution can take them."""
    axes = range(image.ndim - 1)
    if image.dtype != "float32" or not image.size:
        return moments(image, axes)
    wide = image.astype("float64")
    mean, mean_square = wide.mean(axes, keepdims=True), (wide * wide).mean(axes, keepdims=True)
    return mean.astype(image.dtype), g.maximum(mean_square - mean * mean, 0).astype(image.dtype)


def _inverse_deviation(variance: Tensor, epsilon: float) -> Tensor:
    require_at_least(0, epsilon=epsilon)
    return 1 / g.sqrt(variance + epsilon)


def _normalized(x: Tensor, mean: Tensor, inverse: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """(x - mean) * inverse * scale + bias, where the statistics are those of x, and scale and bias are small.

    All that is not per element is worked out on the small tensors: the backward pass is two sums and one map.
    """
    gain = inverse * scale
    share = mean.size / max(x.size, 1)

    def backward(dy: Tensor) -> list[Tensor]:
        bias_parts = g.sum_to(dy, gain.shape)
        scale_parts = g.sum_to(dy * (x - mean), gain.shape) * inverse
        slope = g.sum_to(scale_parts * scale, mean.shape) * inverse * inverse * -share
        offset = g.sum_to(bias_parts * scale, mean.shape) * inverse * -share - slope * mean
        dx = dy * gain + (x * slope + offset)
        return [dx, g.sum_to(scale_parts, scale.shape), g.sum_to(bias_parts, bias.shape)]

    return g.custom_gradient(x * gain + (bias - mean * gain), [x, scale, bias], backward)


def _channel_vectors(image: Tensor, **vectors: Tensor) -> list[Tensor]:
    return [per_channel(vector, f"The {name}", image, "NHWC") for name, vector in vectors.items()]


@operator(
    "SpatialBN",
    outputs=lambda inputs, arguments: 1 if arguments.get("is_test") else 5,
    differentiable=(0, 1, 2),
    state=(1, 2),
    refused={"num_batches": 1},
    state_is_mean=True,
)
def spatial_bn(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_variance: Tensor,
    *,
    is_test: bool = False,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    order: Order = "NCHW",
    op: OpContext,
) -> tuple[Tensor, ...]:
    """Batch normalization. Also gives the running mean and variance, and the batch's mean and inverse deviation."""
    if not 0 <= momentum <= 1:
        raise ArgumentError(f"momentum must lie between 0 and 1, not {momentum}.")
    image = to_channels_last(x, order)
    scale, bias, old_mean, old_variance = _channel_vectors(
        image, scale=scale, bias=bias, mean=running_mean, variance=running_variance
    )
    if is_test or not op.training:
        inverse = _inverse_deviation(old_variance, epsilon)
        y = image * (scale * inverse) + (bias - old_mean * (scale * inverse))
        return from_channels_last(y, order), running_mean, running_variance, old_mean, inverse

    count = math.prod(image.shape[:-1])
    mean, variance = (moment.reshape(scale.shape) for moment in _batch_moments(image))
    inverse = _inverse_deviation(variance, epsilon) if count else variance
    y = from_channels_last(_normalized(image, mean, inverse, scale, bias), order)
    if count > 0:
        running_mean = (momentum * old_mean + (1 - momentum) * mean).reshape(running_mean.shape)
    if count > 1:  # One value says nothing about the variance.
        unbiased = (1 - momentum) * count / (count - 1) * variance
        running_variance = (momentum * old_variance + unbiased).reshape(running_variance.shape)
    return y, running_mean, running_variance, mean, inverse


@operator("GroupNorm", outputs=lambda inputs, arguments: 1 if arguments.get("is_test") else 3, ignored=("is_test",))
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, group: int = 32, epsilon: float = 1e-5, order: Order = "NCHW"
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalizes each group of channels in each image. Also gives the means and inverse deviations."""
    image = to_channels_last(x, order)
    batch, channels = image.shape[0], image.shape[-1]
    if group < 1 or channels % group:
        raise ShapeError(f"{channels} channel(s) do not divide into {group} groups.")
    by_group = (group, channels // group)
    scale, bias = (vector.reshape(by_group) for vector in _channel_vectors(image, scale=scale, bias=bias))
    grouped = image.reshape(*image.shape[:-1], *by_group)
    mean, variance = moments(grouped, [*range(1, x.ndim - 1), x.ndim])
    inverse = _inverse_deviation(variance, epsilon)
    y = _normalized(grouped, mean, inverse, scale, bias).reshape(image.shape)
    return from_channels_last(y, order), mean.reshape(batch, group), inverse.reshape(batch, group)


@operator("InstanceNorm", ignored=("is_test",))
def instance_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5, order: Order = "NCHW"
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalizes each channel of each image. Also gives the means and inverse deviations."""
    require_rank(x, "The input", 3)
    return group_norm(x, scale, bias, group=x.shape[channel_axis(x, order)], epsilon=epsilon, order=order)


@operator("LayerNorm", outputs=3, ignored=BREW_ARGUMENTS)
def layer_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    axis: int = 1,
    epsilon: float = 1e-5,
    elementwise_affine: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalizes over all axes from `axis` on. Also gives the means and deviations."""
    if not elementwise_affine == (scale is not None) == (bias is not None):
        raise ArgumentError("A scale and a bias go together with elementwise_affine=True.")
    require_at_least(0, epsilon=epsilon)
    axis = g.normalize_axis(axis, x.ndim)
    axes = range(axis, x.ndim)
    mean, variance = moments(x, axes)
    deviation = g.sqrt(variance + epsilon)
    inverse = 1 / deviation
    unit = (x - mean) * inverse

    def backward(dy: Tensor) -> list[Tensor]:
        return [(dy - dy.mean(axes, keepdims=True) - unit * (dy * unit).mean(axes, keepdims=True)) * inverse]

    y = g.custom_gradient(unit, [x], backward)
    if scale is not None and bias is not None:
        y = y * sized(scale, "The scale", *x.shape[axis:]) + sized(bias, "The bias", *x.shape[axis:])
    return y, mean.reshape(*x.shape[:axis], 1), deviation.reshape(*x.shape[:axis], 1)


@operator("RMSNorm", outputs=2)
def rms_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = 1, eps: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Divides by the root mean square over all axes from `axis` on. Also gives the inverse of that root."""
    axis = g.normalize_axis(axis, x.ndim)
    axes = range(axis, x.ndim)
    inverse = _inverse_deviation((x * x).mean(axes, keepdims=True), eps)
    unit = x * inverse
    y = g.custom_gradient(unit, [x], lambda dy: [(dy - unit * (dy * unit).mean(axes, keepdims=True)) * inverse])
    y = y * sized(scale, "The scale", *x.shape[axis:])
    return y if bias is None else y + sized(bias, "The bias", *x.shape[axis:]), inverse.reshape(x.shape[:axis])


@operator("LRN", outputs=2)
def local_response_norm(
    x: Tensor, *, size: int, alpha: float, beta: float, bias: float = 1.0, order: Order = "NCHW"
) -> tuple[Tensor, Tensor]:
    """x / s ** beta, and s: the bias plus alpha times the mean square over `size` neighbouring channels."""
    if size < 1 or size % 2 == 0:
        raise ArgumentError(f"size must be odd and positive, not {size}.")
    require_floats(x)
    image = to_channels_last(x, order)
    channels = image.shape[-1]
    reach = min(size // 2, channels)
    squares = g.pad(image * image, [(0, 0)] * (x.ndim - 1) + [(reach, reach)])
    total = sum((squares[..., i : i + channels] for i in range(1, 2 * reach + 1)), squares[..., :channels])
    spread = bias + alpha / size * total
    return from_channels_last(image * spread**-beta, order), from_channels_last(spread, order)


@operator("Normalize")
def normalize(x: Tensor, *, axis: int = -1) -> Tensor:
    """Scales each vector along an axis to the length 1."""
    return x * (1 / g.sqrt(g.maximum((x * x).sum(axis, keepdims=True), 1e-24)))


@operator("NormalizeL1")
def normalize_l1(x: Tensor, *, axis: int = -1) -> Tensor:
    """Scales each vector along an axis so that its absolute values add up to 1."""
    require_floats(x)
    total = abs(x).sum(axis, keepdims=True)
    return x / g.where(g.equal(total, 0), 1, total)


@operator(
    "AffineChannel", differentiable=lambda inputs, arguments: (0, 1, 2) if arguments.get("is_learnable") else (0,)
)
def affine_channel(
    x: Tensor, scale: Tensor, bias: Tensor, *, order: Order = "NCHW", is_learnable: bool = False
) -> Tensor:
    """x * scale + bias for each channel. Scale and bias are trained only if `is_learnable`."""
    return x * per_channel(scale, "The scale", x, order) + per_channel(bias, "The bias", x, order)


@operator("ChannelStats", outputs=2)
def channel_stats(x: Tensor, *, order: Order = "NCHW") -> tuple[Tensor, Tensor]:
    """The sum and the sum of squares of each channel."""
    require_floats(x)
    image = to_channels_last(x, order)
    return image.sum(range(x.ndim - 1)), (image * image).sum(range(x.ndim - 1))


@operator("BatchMoments", outputs=2)
def batch_moments(x: Tensor, *, order: Order = "NCHW") -> tuple[Tensor, Tensor]:
    """The mean and the mean square of each channel."""
    total, squares = channel_stats(x, order=order)
    share = total.size / max(x.size, 1)
    return total * share, squares * share


@operator("ChannelBackpropStats", outputs=2)
def channel_backprop_stats(x: Tensor, mean: Tensor, inverse_deviation: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of batch normalization's scale and bias, from its saved statistics."""
    require_alike(x, dy)
    image, dy = to_channels_last(x, "NCHW"), to_channels_last(dy, "NCHW")
    mean, inverse = _channel_vectors(image, mean=mean, deviation=inverse_deviation)
    return (dy * (image - mean)).sum(range(x.ndim - 1)) * inverse, dy.sum(range(x.ndim - 1))
