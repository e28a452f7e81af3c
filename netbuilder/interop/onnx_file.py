"""Reads an ONNX file that may be damaged or hostile: it stays in its folder, and within the memory limit."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from netbuilder.errors import MissingFileError, NetBuilderError, require
from netbuilder.limits import reserve
from netbuilder.ops.onnx.table import ELEMENT_TYPES

_EXTERNAL = 1

METADATA_KEY = "netbuilder.metadata"
"""Under it, a model has `trainer.metadata` as JSON: the encoding of a table, for one."""


class OnnxError(NetBuilderError, ValueError):
    """An ONNX file is damaged or uses what is not supported, or a net cannot be written as one."""


def read_model(path: Path) -> Any:
    """The `ModelProto`, with tensors that lie in other files left there."""
    onnx, protobuf = require("onnx", "interop"), require("google.protobuf.message", "interop")
    if not path.is_file():
        raise MissingFileError(f"There is no file {str(path)!r}.")
    reserve(3 * path.stat().st_size, f"The model {str(path)!r}")
    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
    except (protobuf.DecodeError, OSError) as error:
        raise OnnxError(f"{str(path)!r} is not an ONNX model, or it is cut short: {error}") from None
    # The opsets are stored after the graph, so a file that ends between two fields lacks them.
    if not (model.ir_version and model.graph.output and model.opset_import):
        raise OnnxError(f"{str(path)!r} is not an ONNX model, or it is cut short: it has no graph or no opset.")
    graph = model.graph
    names = [graph.name, *(x.name for x in (*graph.input, *graph.output, *graph.initializer))]
    for node in graph.node:
        names += [node.op_type, node.domain, *node.input, *node.output, *(a.name for a in node.attribute)]
    if not all(isinstance(name, str) and "\0" not in name for name in names):
        raise OnnxError(f"{str(path)!r} is damaged: a name in it is not text.")
    return model


def type_name(number: int) -> str:
    types = require("onnx", "interop").TensorProto.DataType
    return types.Name(number) if number in types.values() else f"number {number}"


def to_array(tensor: Any, label: str, path: Path | None) -> np.ndarray:
    """The value of a `TensorProto` of the model `label`, which was read from `path`."""
    what, shape = f"The tensor {tensor.name!r} of {label}", tuple(tensor.dims)
    if tensor.data_type not in ELEMENT_TYPES or min(shape, default=0) < 0:
        raise OnnxError(
            f"{what} has the type {type_name(tensor.data_type)} and the shape {shape}: it is not supported."
        )
    dtype = ELEMENT_TYPES[tensor.data_type]
    reserve(math.prod(shape) * dtype.itemsize, what)
    try:
        if tensor.data_location != _EXTERNAL:
            return require("onnx.numpy_helper", "interop").to_array(tensor)
        place = {entry.key: entry.value for entry in tensor.external_data}
        source = _beside(path, place.get("location", ""))
        flat = np.fromfile(source, dtype.newbyteorder("<"), math.prod(shape), offset=int(place.get("offset", 0)))
        return flat.reshape(shape).astype(dtype)
    except (ValueError, OverflowError, OSError) as error:
        raise OnnxError(f"{what} cannot be read: {error}.") from None


def _beside(model: Path | None, location: str) -> Path:
    """A file in the model's folder. In Hugging Face's cache both are links, which lead into one other folder."""
    if model is not None:
        folder = model.parent.resolve()
        named = Path(os.path.normpath(folder / location))
        source = named.resolve()
        is_linked = named.is_relative_to(folder) and source.parent == model.resolve().parent
        if source.is_file() and (source.is_relative_to(folder) or is_linked):
            return source
    raise ValueError(f"its data is said to be in {location!r}, which is no file in that folder")


def metadata_of(model: Any, path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(next((x.value for x in model.metadata_props if x.key == METADATA_KEY), "{}")))
    except (TypeError, ValueError, RecursionError) as error:
        raise OnnxError(f"The {METADATA_KEY} of {str(path)!r} is damaged: {error}.") from error
