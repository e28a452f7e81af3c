"""From an ONNX file to a model that can be trained."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from netbuilder import core, execution
from netbuilder.errors import MissingBlobError, did_you_mean, require
from netbuilder.interop.onnx_file import OnnxError, metadata_of, read_model, to_array, type_name
from netbuilder.interop.tags import tags_by_use
from netbuilder.model_helper import ModelHelper
from netbuilder.ops.onnx import definitions
from netbuilder.ops.onnx.table import ELEMENT_TYPES
from netbuilder.proto.values import DTYPES, data_type_of, make_argument, to_tensor_proto
from netbuilder.training import TrainedNet

_DEFAULT_DOMAINS = ("", "ai.onnx")
_SMALL = 1024  # A constant of up to this many elements joins the net itself, where it can decide shapes.
_TYPE_NUMBERS = {dtype: number for number, dtype in ELEMENT_TYPES.items()}
_LITERALS = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}
_OF_SMALL_FLOATS = {"CastLike": {"saturate", "round_mode"}}


def onnx_operators() -> list[str]:
    """The ONNX operators that can be imported."""
    return sorted(definitions())


def import_onnx(
    path: str | os.PathLike[str],
    *,
    tags: Mapping[str, str | Iterable[str] | None] | None = None,
    train_batch_norm: bool = False,
) -> ModelHelper:
    """A model with the file's operators and blob names, whose parameters start at the file's weights.

    The `UseOptimizer` contexts that are open around the call apply. The file's outputs are `net.external_outputs`.

    Args:
        tags: Other tags for some weights, by name. A tag of your own picks out layers; None makes a weight a constant.
        train_batch_norm: Let training use each batch's statistics and update the running ones. By default they stay
            fixed, as the file says.
    """
    importer = _Importer(Path(path), train_batch_norm)
    found = tags_by_use(importer.nodes, importer.weights)
    for name, chosen in (tags or {}).items():
        if name not in importer.weights:
            raise MissingBlobError(f"{os.fspath(path)!r} has no weight {name!r}.{did_you_mean(name, importer.weights)}")
        found[name] = () if chosen is None else (chosen,) if isinstance(chosen, str) else tuple(chosen)
    return importer.record({name: each for name, each in found.items() if each})


def load_onnx(path: str | os.PathLike[str], *, threads: int | None = None) -> TrainedNet:
    """The file's net, ready to `predict` its outputs."""
    importer = _Importer(Path(path), train_batch_norm=False)
    model, names = importer.record({}), [value.name for value in importer.graph.output]
    arrays = execution.initial_values(model.param_init_net.Proto().op)
    net = TrainedNet(model.net.Proto().op, arrays, outputs=names if names[1:] else names[0], threads=threads)
    net.metadata.update(importer.metadata)
    for value in importer.inputs:
        sizes = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        if sizes and all(sizes[1:]):
            net.input_types[value.name] = ((sizes[0] or 1, *sizes[1:]), ELEMENT_TYPES[value.type.tensor_type.elem_type])
    return net


def _literal(array: np.ndarray) -> dict[str, Any]:
    """As arguments that hold any type exactly."""
    data = np.frombuffer(array.tobytes(), np.uint8)
    return {"value": to_tensor_proto(data), "dims": list(array.shape), "to": _TYPE_NUMBERS[array.dtype]}


class _Importer:
    def __init__(self, path: Path, train_batch_norm: bool) -> None:
        self.path, self.train_batch_norm = path, train_batch_norm
        proto = read_model(path)
        self.graph, self.metadata = proto.graph, metadata_of(proto, path)
        self.opset = max((entry.version for entry in proto.opset_import if entry.domain in _DEFAULT_DOMAINS), default=0)
        given = {tensor.name for tensor in self.graph.initializer}
        self.inputs = [value for value in self.graph.input if value.name not in given]
        self._require_supported()
        self.weights = {tensor.name: to_array(tensor, path) for tensor in self.graph.initializer}
        self.nodes = []
        for node in self.graph.node:
            if node.op_type == "Identity" and node.input[:1] and node.output[:1] and node.input[0] in given:
                self.weights[node.output[0]] = self.weights[node.input[0]]  # PyTorch stores equal weights this way.
            else:
                self.nodes.append(node)

    def _require_supported(self) -> None:
        """One error with all that is missing, so that a user need not find it piece by piece."""
        missing = set()
        for node in self.graph.node:
            if node.domain not in _DEFAULT_DOMAINS or node.op_type not in definitions():
                missing.add(".".join(filter(None, (node.domain, node.op_type))))
                continue
            known = definitions()[node.op_type].keywords - {"op", "opset"} | _OF_SMALL_FLOATS.get(node.op_type, set())
            known |= set(_LITERALS) if node.op_type == "Constant" else set()
            missing |= {f"{node.op_type} with {a.name}" for a in node.attribute if a.name not in known}
            targets = [a.i for a in node.attribute if a.name == "to" and a.i not in ELEMENT_TYPES]
            missing |= {f"{node.op_type} to {type_name(number)}" for number in targets}
        for value in self.inputs:
            if (number := value.type.tensor_type.elem_type) not in ELEMENT_TYPES:
                missing.add(f"the input {value.name!r} of type {type_name(number) if number else 'other than tensor'}")
        missing |= {"sparse initializers"} if self.graph.sparse_initializer else set()
        if missing:
            raise OnnxError(
                f"{str(self.path)!r} needs what netbuilder does not support: {', '.join(sorted(missing))}. "
                "netbuilder.interop.onnx_operators() lists the operators that it does."
            )

    def record(self, tags: Mapping[str, tuple[str, ...]]) -> ModelHelper:
        model = ModelHelper(self.graph.name or "imported")
        with core.NameScope("", reset=True):
            for name, array in self.weights.items():
                self._record_weight(model, name, array, tags.get(name))
            for value in self.inputs:
                model.net.AddExternalInput(value.name)
                dtype = ELEMENT_TYPES[value.type.tensor_type.elem_type]
                if dtype != np.float32 and dtype in DTYPES.values():  # Data would otherwise be taken as float32.
                    model.net.Cast(value.name, value.name, to=data_type_of(dtype))
            defined = {"", *self.weights, *(value.name for value in self.inputs)}
            for node in self.nodes:
                self._require_defined(node.input, defined)
                defined.update(node.output)
                self._record_node(model.net, node, tags)
            self._require_defined([value.name for value in self.graph.output], defined)
            for value in self.graph.output:
                if not model.net.BlobIsDefined(value.name):
                    model.net.AddExternalInput(value.name)
                model.net.AddExternalOutput(core.BlobReference(value.name, model.net))
        return model

    def _require_defined(self, names: Iterable[str], defined: set[str]) -> None:
        if unknown := [name for name in names if name not in defined]:
            raise OnnxError(f"{str(self.path)!r} is damaged: it reads {unknown[0]!r} before anything writes it.")

    def _record_weight(self, model: ModelHelper, name: str, array: np.ndarray, tags: tuple[str, ...] | None) -> None:
        if (not tags and array.size <= _SMALL) or array.dtype not in DTYPES.values():
            model.net.Onnx([], name, kind="Constant", opset=self.opset, **_literal(array))
            return
        fill = {"values": to_tensor_proto(array), "shape": list(array.shape), "dtype": data_type_of(array.dtype)}
        blob = model.param_init_net.GivenTensorFill([], name, **fill)
        if tags:
            model.AddParameter(blob, tags, array.shape)

    def _attributes(self, node: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for attribute in node.attribute:
            value = require("onnx.helper", "interop").get_attribute_value(attribute)
            if attribute.name in _LITERALS:
                found |= _literal(np.array(value, _LITERALS[attribute.name]))
            elif attribute.type == attribute.TENSOR:
                found |= _literal(to_array(value, self.path))
            elif attribute.name not in _OF_SMALL_FLOATS.get(node.op_type, ()):
                found[attribute.name] = value.decode(errors="replace") if isinstance(value, bytes) else value
        return found

    def _record_node(self, net: core.Net, node: Any, tags: Mapping[str, tuple[str, ...]]) -> None:
        attributes, inputs = self._attributes(node), list(node.input)
        while inputs and not inputs[-1]:
            inputs.pop()
        outputs = [name or str(net.NextBlob("unused")) for name in node.output]
        native = self._native(node.op_type, inputs, attributes, tags) if len(outputs) == 1 else None
        if native is None:
            absent = [place for place, name in enumerate(inputs) if not name]
            native = "Onnx", {"kind": node.op_type, "opset": self.opset, "absent": absent or None, **attributes}
        kind, arguments = native
        if kind == "SpatialBN" and self.train_batch_norm:
            outputs += [*inputs[3:], f"{outputs[0]}_sm", f"{outputs[0]}_siv"]
        operator = core.CreateOperator(kind, [name for name in inputs if name], outputs)
        operator.arg.extend(make_argument(name, value) for name, value in arguments.items() if value is not None)
        net.extend_ops([operator])

    def _native(
        self, kind: str, inputs: list[str], given: dict[str, Any], tags: Mapping[str, tuple[str, ...]]
    ) -> tuple[str, dict[str, Any]] | None:
        """The Caffe2 operator for a layer with float32 weights: it has tuned gradients, sparse ones for a table."""
        places = inputs[:1] if kind == "Gather" else inputs[1:]
        weights = [self.weights.get(name) for name in places]
        shapes = [w.shape for w in weights if w is not None and w.dtype == np.float32]
        if not places or len(shapes) < len(places):
            return None
        if kind == "Conv" and given.get("auto_pad", "NOTSET") == "NOTSET":
            windows = {name: given.get(name) for name in ("strides", "pads", "dilations", "group")}
            return "Conv", {"kernels": list(shapes[0][2:]), **windows}
        is_plain = [given.get(name, default) for name, default in (("alpha", 1), ("beta", 1), ("transA", 0))] == [
            1,
            1,
            0,
        ]
        if kind == "Gemm" and is_plain and given.get("transB") and shapes[1:] == [shapes[0][:1]]:
            return "FC", {}
        if kind == "BatchNormalization" and not given.get("training_mode") and given.get("spatial", 1):
            return "SpatialBN", {
                "is_test": not self.train_batch_norm,
                **{n: given.get(n) for n in ("epsilon", "momentum")},
            }
        if kind == "Gather" and not given.get("axis") and inputs[0] in tags:
            return "Gather", {"wrap_indices": True}
        return None
