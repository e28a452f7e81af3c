"""Convolutions and pooling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from netbuilder.brew.layer import XAVIER, ZEROS, Blob, channels, output_name, parameter, record, required, side_output
from netbuilder.brew.registry import helper
from netbuilder.core import BlobReference
from netbuilder.errors import ModelError
from netbuilder.model_helper import ModelHelper
from netbuilder.modeling.initializers import Fill, Initializer
from netbuilder.modeling.parameter_info import ParameterTags as Tags

Transform = Callable[[ModelHelper, Blob, list[Blob]], object]


@helper
def conv(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int | None = None,
    dim_out: int | None = None,
    kernel: int | Sequence[int] | None = None,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    WeightInitializer: type[Initializer] | None = None,
    BiasInitializer: type[Initializer] | None = None,
    group: int = 1,
    transform_inputs: Transform | None = None,
    *,
    order: str = "NCHW",
    no_bias: bool = False,
    **kwargs: Any,
) -> BlobReference:
    """A 2-D convolution from `dim_in` to `dim_out` channels, with the parameters `<blob_out>_w` and `<blob_out>_b`.

    `kernel` is one size or (height, width). `stride`, `pad`, `dilation` and their per-axis forms go to the operator.
    `transform_inputs(model, blob_out, inputs)` may change the list of the operator's inputs.
    """
    name, dim_in = output_name(model, blob_out), channels(model, blob_in, dim_in, order)
    dim_out, kernel = required("dim_out", dim_out), required("kernel", kernel)
    sizes, kernel_arguments = _planar(kernel)
    shape = _filter_shape(name, dim_out, dim_in, sizes, group, order)
    inputs = [blob_in, parameter(model, name + "_w", shape, Tags.WEIGHT, XAVIER, weight_init, WeightInitializer)]
    if not no_bias:
        inputs.append(parameter(model, name + "_b", [dim_out], Tags.BIAS, ZEROS, bias_init, BiasInitializer))
    if transform_inputs:
        transform_inputs(model, name, inputs)
    return record(model, "Conv", inputs, name, order=order, **kernel_arguments, **_grouped(group), **kwargs)[0]


@helper
def conv_nd(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int | None = None,
    dim_out: int | None = None,
    kernel: int | Sequence[int] | None = None,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    WeightInitializer: type[Initializer] | None = None,
    BiasInitializer: type[Initializer] | None = None,
    group: int = 1,
    transform_inputs: Transform | None = None,
    order: str = "NCHW",
    *,
    no_bias: bool = False,
    **kwargs: Any,
) -> BlobReference:
    """As `conv`, with one spatial axis for each size in `kernel`. It takes `strides`, `pads` and `dilations`."""
    name, dim_in = output_name(model, blob_out), channels(model, blob_in, dim_in, order)
    dim_out, kernel = required("dim_out", dim_out), required("kernel", kernel)
    sizes = list(kernel) if isinstance(kernel, Sequence) else [kernel]
    shape = _filter_shape(name, dim_out, dim_in, sizes, group, order)
    inputs = [blob_in, parameter(model, name + "_w", shape, Tags.WEIGHT, XAVIER, weight_init, WeightInitializer)]
    if not no_bias:
        inputs.append(parameter(model, name + "_b", [dim_out], Tags.BIAS, ZEROS, bias_init, BiasInitializer))
    if transform_inputs:
        transform_inputs(model, name, inputs)
    return record(model, "Conv", inputs, name, order=order, kernels=sizes, **_grouped(group), **kwargs)[0]


@helper
def conv_transpose(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int | None = None,
    dim_out: int | None = None,
    kernel: int | Sequence[int] | None = None,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    *,
    order: str = "NCHW",
    group: int = 1,
    no_bias: bool = False,
    **kwargs: Any,
) -> BlobReference:
    """A transposed 2-D convolution. Its weight has the shape (dim_in, dim_out, height, width) in NCHW."""
    name, dim_in = output_name(model, blob_out), channels(model, blob_in, dim_in, order)
    dim_out, kernel = required("dim_out", dim_out), required("kernel", kernel)
    sizes, kernel_arguments = _planar(kernel)
    shape = _filter_shape(name, dim_in, dim_out, sizes, group, order)
    inputs = [blob_in, parameter(model, name + "_w", shape, Tags.WEIGHT, XAVIER, weight_init)]
    if not no_bias:
        inputs.append(parameter(model, name + "_b", [dim_out], Tags.BIAS, ZEROS, bias_init))
    return record(model, "ConvTranspose", inputs, name, order=order, **kernel_arguments, **_grouped(group), **kwargs)[0]


@helper
def group_conv(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int | None = None,
    dim_out: int | None = None,
    kernel: int | Sequence[int] | None = None,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    group: int = 1,
    **kwargs: Any,
) -> BlobReference:
    """`conv` with its channels in `group` groups."""
    return conv(model, blob_in, blob_out, dim_in, dim_out, kernel, weight_init, bias_init, group=group, **kwargs)


@helper
def group_conv_deprecated(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob,
    dim_in: int,
    dim_out: int,
    kernel: int | Sequence[int],
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    group: int = 1,
    *,
    order: str = "NCHW",
    **kwargs: Any,
) -> BlobReference:
    """A grouped convolution as one `conv` for each group, named `<blob_out>_gconv_<i>`. Prefer `group_conv`."""
    _check_groups(blob_out, dim_in, dim_out, group)
    names = [side_output(blob_out, f"_gconv_split_{i}") for i in range(group)]
    sizes = dim_in // group, dim_out // group
    results = [
        conv(model, part, blob_out + f"_gconv_{i}", *sizes, kernel, weight_init, bias_init, order=order, **kwargs)
        for i, part in enumerate(record(model, "Split", blob_in, names, order=order))
    ]
    return record(model, "Concat", results, [blob_out, side_output(blob_out, "_concat_dims")], order=order)[0]


@helper
def max_pool(model: ModelHelper, blob_in: Blob, blob_out: Blob, *, order: str = "NCHW", **kwargs: Any) -> BlobReference:
    """The maximum of each window. Give `kernel`, `stride` and `pad`, or `global_pooling=True`."""
    return record(model, "MaxPool", blob_in, blob_out, order=order, **kwargs)[0]


@helper
def average_pool(
    model: ModelHelper, blob_in: Blob, blob_out: Blob, *, order: str = "NCHW", **kwargs: Any
) -> BlobReference:
    """The mean of each window, padding left out. Give `kernel`, `stride` and `pad`, or `global_pooling=True`."""
    return record(model, "AveragePool", blob_in, blob_out, order=order, **kwargs)[0]


@helper
def max_pool_with_index(
    model: ModelHelper, blob_in: Blob, blob_out: Blob, order: str = "NCHW", **kwargs: Any
) -> BlobReference:
    """`max_pool` that also writes the place of each maximum to `<blob_out>_index`."""
    return record(model, "MaxPoolWithIndex", blob_in, [blob_out, blob_out + "_index"], order=order, **kwargs)[0]


def _planar(kernel: int | Sequence[int]) -> tuple[list[int], dict[str, int]]:
    """A 2-D kernel's sizes, and the arguments that state them."""
    if not isinstance(kernel, Sequence):
        return [kernel, kernel], {"kernel": kernel}
    if len(kernel) != 2:
        raise ModelError(f"This helper takes a 2-D kernel, not {kernel!r}. Use brew.conv_nd for other ranks.")
    return list(kernel), {"kernel_h": kernel[0], "kernel_w": kernel[1]}


def _filter_shape(name: Blob, filters: int, depth: int, sizes: list[int], group: int, order: str) -> list[int]:
    _check_groups(name, filters, depth, group)
    if order not in ("NCHW", "NHWC"):
        raise ModelError(f"The order of {str(name)!r} must be 'NCHW' or 'NHWC', not {order!r}.")
    return [filters, depth // group, *sizes] if order == "NCHW" else [filters, *sizes, depth // group]


def _check_groups(name: Blob, first: int, second: int, group: int) -> None:
    if group < 1 or first % group or second % group:
        raise ModelError(f"The channels of {str(name)!r}, {first} and {second}, do not divide into {group} groups.")


def _grouped(group: int) -> dict[str, int]:
    return {} if group == 1 else {"group": group}
