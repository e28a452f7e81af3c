"""Activations, arithmetic, and the small pieces of a training loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from netbuilder import core
from netbuilder.brew.layer import Blob, constant, parameter, record, side_output
from netbuilder.brew.registry import helper
from netbuilder.core import BlobReference
from netbuilder.errors import ModelError
from netbuilder.model_helper import ModelHelper
from netbuilder.modeling.initializers import Fill


@helper
def relu(model: ModelHelper, blob_in: Blob, blob_out: Blob, **kwargs: Any) -> BlobReference:
    """`max(x, 0)`."""
    return record(model, "Relu", blob_in, blob_out, **kwargs)[0]


@helper
def prelu(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob,
    num_channels: int = 1,
    slope_init: Fill | None = None,
    **kwargs: Any,
) -> BlobReference:
    """A ReLU whose negative side has the trained slope `<blob_out>_slope`: one in all, or one for each channel."""
    slope = parameter(model, blob_out + "_slope", [num_channels], (), constant(0.25), slope_init)
    return record(model, "PRelu", [blob_in, slope], blob_out, **kwargs)[0]


@helper
def tanh(model: ModelHelper, blob_in: Blob, blob_out: Blob, **kwargs: Any) -> BlobReference:
    """The hyperbolic tangent."""
    return record(model, "Tanh", blob_in, blob_out, **kwargs)[0]


@helper
def softmax(model: ModelHelper, blob_in: Blob, blob_out: Blob | None = None, **kwargs: Any) -> BlobReference:
    """Softmax over the axes from `axis` (1) on."""
    return record(model, "Softmax", blob_in, blob_out, **kwargs)[0]


@helper
def dropout(
    model: ModelHelper, blob_in: Blob, blob_out: Blob, *, is_test: bool | None = None, **kwargs: Any
) -> BlobReference:
    """Zero the share `ratio` (0.5) of the values and scale up the rest. `is_test` must be given, as in Caffe2.

    With `is_test=False`, dropout is still off under `Trainer.predict` and `evaluate`.
    """
    if is_test is None:
        raise ModelError("Argument 'is_test' is required. Pass is_test=False to brew.dropout in a net that you train.")
    return record(model, "Dropout", blob_in, [blob_out, side_output(blob_out, "_mask")], is_test=is_test, **kwargs)[0]


@helper
def concat(model: ModelHelper, blobs_in: Sequence[Blob], blob_out: Blob, **kwargs: Any) -> BlobReference:
    """Join blobs along `axis`, or else along the channels. `add_axis=1` stacks them."""
    if kwargs.get("axis") is not None:
        kwargs.pop("order", None)
    return record(model, "Concat", blobs_in, [blob_out, side_output(blob_out, "_concat_dims")], **kwargs)[0]


@helper
def depth_concat(model: ModelHelper, blobs_in: Sequence[Blob], blob_out: Blob, **kwargs: Any) -> BlobReference:
    """The old name of `concat`."""
    return concat(model, blobs_in, blob_out, **kwargs)


@helper
def sum(model: ModelHelper, blob_in: Sequence[Blob], blob_out: Blob, **kwargs: Any) -> BlobReference:
    """Add blobs of one shape."""
    return record(model, "Sum", blob_in, blob_out, **kwargs)[0]


@helper
def sub(model: ModelHelper, blob_in: Sequence[Blob], blob_out: Blob, **kwargs: Any) -> BlobReference:
    """The first blob minus the second."""
    return record(model, "Sub", blob_in, blob_out, **kwargs)[0]


@helper
def reduce_sum(model: ModelHelper, blob_in: Blob, blob_out: Blob, **kwargs: Any) -> BlobReference:
    """Sum over `axes`."""
    return record(model, "ReduceSum", blob_in, blob_out, **kwargs)[0]


@helper
def arg_min(model: ModelHelper, blob_in: Blob, blob_out: Blob, **kwargs: Any) -> BlobReference:
    """The place of the least value along `axis`."""
    return record(model, "ArgMin", blob_in, blob_out, **kwargs)[0]


@helper
def transpose(model: ModelHelper, blob_in: Blob, blob_out: Blob, **kwargs: Any) -> BlobReference:
    """Permute the axes by `axes`, or reverse them."""
    return record(model, "Transpose", blob_in, blob_out, **kwargs)[0]


@helper
def mat_mul(model: ModelHelper, blob_in: Sequence[Blob], blob_out: Blob, **kwargs: Any) -> BlobReference:
    """The product of two matrices, with `trans_a` and `trans_b`."""
    return record(model, "MatMul", blob_in, blob_out, **kwargs)[0]


@helper
def batch_mat_mul(model: ModelHelper, blob_in: Sequence[Blob], blob_out: Blob, **kwargs: Any) -> BlobReference:
    """The products of two batches of matrices, with `trans_a`, `trans_b` and `broadcast`."""
    return record(model, "BatchMatMul", blob_in, blob_out, **kwargs)[0]


@helper
def fused_8bit_rowwise_quantized_to_float(model: ModelHelper, blob_in: Blob, blob_out: Blob) -> BlobReference:
    """Unpack rows of bytes that each end in their scale and offset."""
    return record(model, "Fused8BitRowwiseQuantizedToFloat", blob_in, blob_out)[0]


@helper
def sparse_lengths_sum_4bit_rowwise_sparse(
    model: ModelHelper, blob_in: Sequence[Blob], blob_out: Blob, **kwargs: Any
) -> BlobReference:
    """Sums over bags of rows of a pruned 4-bit table, from `[table, ids, lengths, mapping]`."""
    return record(model, "SparseLengthsSum4BitRowwiseSparse", blob_in, blob_out, **kwargs)[0]


@helper
def accuracy(model: ModelHelper, blob_in: Sequence[Blob], blob_out: Blob, **kwargs: Any) -> BlobReference:
    """From `[scores, label]`, the share of rows whose label is among the `top_k` (1) best."""
    return record(model, "Accuracy", blob_in, blob_out, **kwargs)[0]


@helper
def iter(model: ModelHelper, blob_out: Blob, **kwargs: Any) -> BlobReference:
    """A counter that rises by one on each run of the net, starting at 1."""
    counter = model.param_init_net.ConstantFill([], blob_out, shape=[1], value=0, dtype=core.DataType.INT64)
    return record(model, "Iter", counter, counter, **kwargs)[0]


@helper
def db_input(model: ModelHelper, blobs_out: Sequence[Blob], batch_size: int, db: str, db_type: str) -> Any:
    """Read a batch from a database of TensorProtos on each run."""
    return model.TensorProtosDBInput([], blobs_out, batch_size, db, db_type)


@helper
def image_input(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Sequence[Blob],
    order: str = "NCHW",
    use_gpu_transform: bool = False,
    **kwargs: Any,
) -> tuple[core.BlobReference, ...]:
    """Read a batch of images and labels on each run. The other arguments are those of the ImageInput operator.

    Args:
        blob_in: A reader, from `model.CreateDB`.
        blob_out: The names of the images, which are float32 with the channels blue, green, red; and of the labels.
    """
    if "is_test" not in kwargs:
        raise ModelError("brew.image_input needs is_test: True for centre crops, or False for random ones.")
    if order != "NCHW" or use_gpu_transform:
        return model.net.ImageInput(blob_in, blob_out, use_gpu_transform=order == "NCHW", **kwargs)
    images, *labels = model.net.ImageInput(blob_in, [blob_out[0] + "_nhwc", *blob_out[1:]], **kwargs)
    return model.net.NHWC2NCHW(images, blob_out[0]), *labels


@helper
def add_weight_decay(model: ModelHelper, weight_decay: float) -> None:
    """Add `weight_decay * w` to the gradient of each of `model.weights`. Call it after `AddGradientOperators`."""
    if weight_decay < 0:
        raise ModelError(f"weight_decay must not be negative, but is {weight_decay}.")
    if weight_decay == 0:
        return
    gradients = model.get_param_to_grad(model.weights)
    decay = model.param_init_net.ConstantFill([], "wd", shape=[1], value=float(weight_decay))
    one = model.param_init_net.ConstantFill([], "ONE", shape=[1], value=1.0)
    with core.role(core.Role.GRADIENT_EDIT):
        for weight, gradient in gradients.items():
            if isinstance(gradient, core.GradientSlice):
                raise ModelError(f"{str(weight)!r} has a sparse gradient. Use its optimizer's own weight_decay.")
            model.net.WeightedSum([gradient, one, weight, decay], gradient)
