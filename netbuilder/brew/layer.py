"""The two things that every helper does: create its parameters, and record its operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from netbuilder import core
from netbuilder.core.arithmetic import EQUALITY_HINT
from netbuilder.core.expressions import net_of
from netbuilder.errors import ModelError, UsageError, whole_number
from netbuilder.model_helper import ModelHelper
from netbuilder.modeling.initializers import ExternalInitializer, Fill, Initializer, update_initializer
from netbuilder.modifier_context import Layer, open_contexts
from netbuilder.ops import registry

Blob = str | core.BlobReference
Value = TypeVar("Value")

XAVIER: Fill = ("XavierFill", {})
ZEROS: Fill = ("ConstantFill", {})


def constant(value: float) -> Fill:
    return "ConstantFill", {"value": float(value)}


def uniform(bound: float) -> Fill:
    return "UniformFill", {"min": -bound, "max": bound}


def parameter(
    model: ModelHelper,
    name: Blob,
    shape: Sequence[int],
    tags: str | Sequence[str],
    default: Fill,
    fill: Fill | None = None,
    initializer_class: type[Initializer] | None = None,
    like: core.BlobReference | None = None,
) -> core.BlobReference:
    """Create a parameter, filled as the caller asked or else by `default`. It is float64 if the blob `like` is."""
    initializer = update_initializer(initializer_class, fill, default) if model.init_params else ExternalInitializer()
    count = len(model.params)
    param = model.create_param(name, shape, initializer, tags)
    is_wide = like is not None and (tensor := like._tensor()) is not None and tensor.dtype == np.float64
    if is_wide and model.init_params and len(model.params) > count:
        model.param_init_net.Cast(param, param, to=core.DataType.DOUBLE)
    return param


def operand(model: ModelHelper, blob: Any) -> core.BlobReference:
    """A helper's input as a blob of its model. As in arithmetic, one of another net or a lost value is an error."""
    if isinstance(blob, str):
        return core.ScopedBlobReference(blob, model.net)
    if not isinstance(blob, core.BlobReference):
        hint = EQUALITY_HINT if isinstance(blob, bool) else "For an array, use model.input or model.net.Const."
        raise UsageError(f"A helper's input is a blob, not {blob!r:.60}. {hint}")
    # The body of a branch or a loop reads the blobs of the model around it.
    net_of([blob] if model.param_model and blob.Net() else [core.BlobReference(blob, model.net), blob])
    return _reference(model, blob)


def input_shape(blob: core.BlobReference, keyword: str = "dim_in") -> tuple[Any, ...]:
    if blob._tensor() is None:
        raise ModelError(
            f"The shape of {str(blob)!r} is not known. Declare the inputs with model.input, or pass {keyword}=."
        )
    return blob.shape


def fixed_sizes(blob: core.BlobReference, sizes: Sequence[Any]) -> list[int]:
    """Some sizes of `blob`, provided that parameters can be made for them."""
    if not sizes or any(isinstance(size, str) for size in sizes):
        raise ModelError(f"A layer needs a fixed number of features, but {str(blob)!r} has the shape {blob.shape}.")
    return list(sizes)


def last_size(blob: core.BlobReference, given: int | None, keyword: str = "dim_in") -> int:
    """The width of a helper's input."""
    return fixed_sizes(blob, input_shape(blob, keyword)[-1:])[0] if given is None else whole_number(keyword, given)


def sizes_from(model: ModelHelper, blob_in: Blob, axis: int) -> list[int]:
    """The sizes from `axis` on, which Caffe2's dense layers take for the features."""
    blob = _reference(model, blob_in)
    return fixed_sizes(blob, input_shape(blob)[axis:])


def channels(model: ModelHelper, blob_in: Blob, given: int | None, order: str) -> int:
    if given is not None:
        return given
    blob = _reference(model, blob_in)
    return fixed_sizes(blob, input_shape(blob)[-1:] if order == "NHWC" else input_shape(blob)[1:2])[0]


def required(name: str, value: Value | None) -> Value:
    """An argument that has a default only because it stands after the optional `dim_in`."""
    if value is None:
        raise UsageError(f"This helper needs the argument {name!r}. If you leave dim_in out, pass it as {name}=.")
    return value


def _reference(model: ModelHelper, blob: Blob) -> core.BlobReference:
    if isinstance(blob, str):
        return core.ScopedBlobReference(blob, model.net)
    return blob if blob.Net() else core.BlobReference(blob, model.net)


def output_name(model: ModelHelper, blob_out: Blob | None) -> Blob:
    """The name of a layer, from which its parameters take theirs."""
    return blob_out or model.net.NextName()


def fresh_name(model: ModelHelper, name: Blob) -> core.BlobReference:
    """`name`, numbered if it is taken: a layer that is used twice shares its parameters, and keeps both results."""
    blob = core.ScopedBlobReference(name, model.net) if isinstance(name, str) else name
    return model.net.NextBlob(str(blob)) if model.net.BlobIsDefined(blob) else blob


def side_output(blob_out: Blob, suffix: str) -> Blob:
    """Caffe2's name for an output that users seldom read."""
    return "_" + blob_out + suffix


def record(
    model: ModelHelper,
    op_type: str,
    inputs: Blob | Sequence[Blob],
    outputs: Blob | Sequence[Blob] | None,
    **kwargs: Any,
) -> list[core.BlobReference]:
    """Record a helper's operator between the hooks of the open contexts, and return its outputs."""
    # Every helper is handed the model's order and engine hints, whether its operator has any use for them or not.
    unread = registry.ENGINE_HINTS - {"engine"}
    if "order" not in registry.lookup(op_type).arguments:
        unread |= {"order"}
    layer = Layer(
        op_type,
        [core.ScopedBlobReference(blob, model.net) if isinstance(blob, str) else blob for blob in _listed(inputs)],
        _listed(outputs),
        {key: value for key, value in kwargs.items() if key not in unread},
    )
    contexts = open_contexts()
    for context in contexts:
        context.before_layer(model, layer)
    layer.outputs = _listed(getattr(model.net, layer.type)(layer.inputs, layer.outputs or None, **layer.arguments))
    for context in reversed(contexts):
        context.after_layer(model, layer)
    return layer.outputs


def _listed(blobs: Any) -> list[Any]:
    return list(blobs) if isinstance(blobs, list | tuple) else [] if blobs is None else [blobs]
