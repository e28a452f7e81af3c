"""The two things that every helper does: create its parameters, and record its operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from netbuilder import core
from netbuilder.model_helper import ModelHelper
from netbuilder.modeling.initializers import ExternalInitializer, Fill, Initializer, update_initializer
from netbuilder.modifier_context import Layer, open_contexts
from netbuilder.ops import registry

Blob = str | core.BlobReference

XAVIER: Fill = ("XavierFill", {})
ZEROS: Fill = ("ConstantFill", {})


def constant(value: float) -> Fill:
    return "ConstantFill", {"value": float(value)}


def parameter(
    model: ModelHelper,
    name: Blob,
    shape: Sequence[int],
    tags: str | Sequence[str],
    default: Fill,
    fill: Fill | None = None,
    initializer_class: type[Initializer] | None = None,
) -> core.BlobReference:
    """Create a parameter, filled as the caller asked or else by `default`."""
    initializer = update_initializer(initializer_class, fill, default) if model.init_params else ExternalInitializer()
    return model.create_param(name, shape, initializer, tags)


def output_name(model: ModelHelper, blob_out: Blob | None) -> Blob:
    """The name of a layer, from which its parameters take theirs."""
    return blob_out or model.net.NextName()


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
