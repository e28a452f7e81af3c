"""Records an imported graph in a model, as `brew` would: the open contexts see its parameters and its layers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from netbuilder import core
from netbuilder.brew.layer import record
from netbuilder.interop.source import OWN_DOMAIN, Node, Source
from netbuilder.interop.tags import Tags
from netbuilder.model_helper import ModelHelper
from netbuilder.modeling.summary import CONSTANTS_ATTRIBUTE
from netbuilder.ops.onnx.table import ELEMENT_TYPES
from netbuilder.proto.values import DTYPES, data_type_of, to_tensor_proto

_SMALL = 1024  # A constant of up to this many elements joins the net itself, where it can decide shapes.
_TYPE_NUMBERS = {dtype: number for number, dtype in ELEMENT_TYPES.items()}


def record_weights(source: Source, tags: Mapping[str, Tags]) -> ModelHelper:
    """A model with the source's weights. Those that have `tags` are its parameters."""
    model = ModelHelper(source.name or "imported")
    with core.NameScope("", reset=True):
        for name, array in source.weights.items():
            if (name not in tags and array.size <= _SMALL) or array.dtype not in DTYPES.values():
                model.net.Onnx([], name, kind="Constant", opset=source.opset, **_literal(array))
                continue
            fill = {"values": to_tensor_proto(array), "shape": list(array.shape), "dtype": data_type_of(array.dtype)}
            blob = model.param_init_net.GivenTensorFill([], name, **fill)
            if name in tags:
                model.AddParameter(blob, tags[name], array.shape)
    constants = {name: x.shape for name, x in source.weights.items() if name not in tags and x.dtype.kind == "f"}
    model.net.add_attribute(CONSTANTS_ATTRIBUTE, constants)
    return model


def record_nodes(model: ModelHelper, source: Source, train_batch_norm: bool = False, declares: bool = False) -> None:
    """If it `declares` the inputs, the blobs know their shapes, and data must have the fixed sizes."""
    with core.NameScope("", reset=True):
        for name, value in source.inputs.items():
            dtype = ELEMENT_TYPES[value.type_number]
            if declares and value.sizes is not None:
                model.input(name, value.sizes, dtype)
                continue
            model.net.AddExternalInput(name)
            if dtype in DTYPES.values():  # ONNX's operators mix no types, whatever the data's.
                model.net.Cast(name, name, to=data_type_of(dtype))
        for node in source.nodes:
            _record_node(model, source, node, train_batch_norm)
        for name in source.outputs:
            if not model.net.BlobIsDefined(name):
                model.net.AddExternalInput(name)
            model.net.AddExternalOutput(core.BlobReference(name, model.net))


def _literal(array: np.ndarray) -> dict[str, Any]:
    """As arguments that hold any type exactly."""
    data = np.frombuffer(array.tobytes(), np.uint8)
    return {"value": to_tensor_proto(data), "dims": list(array.shape), "to": _TYPE_NUMBERS[array.dtype]}


def _record_node(model: ModelHelper, source: Source, node: Node, train_batch_norm: bool) -> None:
    outputs = [name or str(model.net.NextBlob("unused")) for name in node.outputs]
    native = _native(model, source, node, train_batch_norm) if len(outputs) == 1 else None
    if native is None:
        absent = [place for place, name in enumerate(node.inputs) if not name]
        native = "Onnx", {"kind": node.kind, "opset": source.opset, "absent": absent or None, **node.attributes}
        if isinstance(value := node.attributes.get("value"), np.ndarray):
            native[1].update(_literal(value))
    kind, arguments = native
    if kind == "SpatialBN" and not arguments["is_test"]:
        outputs += [*node.inputs[3:], f"{outputs[0]}_sm", f"{outputs[0]}_siv"]
    given = {name: value for name, value in arguments.items() if value is not None}
    record(model, kind, [name for name in node.inputs if name], outputs, **given)


def _native(
    model: ModelHelper, source: Source, node: Node, train_batch_norm: bool
) -> tuple[str, dict[str, Any]] | None:
    """Our own operator for a layer with float32 weights: it has tuned gradients, sparse ones for a table."""
    kind, inputs, given = node.kind, node.inputs, node.attributes
    if kind.startswith(OWN_DOMAIN + "."):
        return kind.removeprefix(OWN_DOMAIN + "."), given
    places = inputs[:1] if kind == "Gather" else inputs[1:]
    weights = [source.weights.get(name) for name in places]
    shapes = [w.shape for w in weights if w is not None and w.dtype == np.float32]
    if not places or len(shapes) < len(places):
        return None
    if kind == "Conv" and given.get("auto_pad", "NOTSET") == "NOTSET":
        windows = {name: given.get(name) for name in ("strides", "pads", "dilations", "group")}
        return "Conv", {"kernels": list(shapes[0][2:]), **windows}
    is_plain = given.get("alpha", 1) == given.get("beta", 1) == 1 and not given.get("transA")
    if kind == "Gemm" and is_plain and given.get("transB") and shapes[1:] == [shapes[0][:1]]:
        return "FC", {}
    if kind == "BatchNormalization" and not given.get("training_mode"):
        return "SpatialBN", {"is_test": not train_batch_norm, **{n: given.get(n) for n in ("epsilon", "momentum")}}
    if kind == "Gather" and not given.get("axis") and model.get_param_info(inputs[0]):
        return "Gather", {"wrap_indices": True}
    return None
