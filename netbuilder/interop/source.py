"""An ONNX graph as plain objects, checked for what can run here."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from netbuilder.errors import require
from netbuilder.interop.onnx_file import OnnxError, to_array, type_name
from netbuilder.ops.onnx import definitions
from netbuilder.ops.onnx.table import ELEMENT_TYPES

OWN_DOMAIN = "netbuilder"
"""A node of this domain is one of our own operators. `from_torch` writes these; a file may not."""

_DEFAULT_DOMAINS = ("", "ai.onnx")
_LITERALS = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}
_OF_SMALL_FLOATS = {"CastLike": {"saturate", "round_mode"}}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


@dataclass
class Node:
    """`kind` is an ONNX operator, or `domain.name`. An optional input or output that is left out is ""."""

    kind: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    notes: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Input:
    """A free size is a name, or None if it has none. `sizes` is None if even their number is not stated."""

    type_number: int
    sizes: tuple[int | str | None, ...] | None


@dataclass
class Source:
    """What is imported. `label` is what errors call it, and `notes` has the exporter's remarks on each value."""

    label: str
    name: str
    opset: int
    nodes: list[Node]
    weights: dict[str, np.ndarray]
    inputs: dict[str, Input]
    outputs: list[str]
    notes: dict[str, Mapping[str, str]] = field(default_factory=dict)

    @classmethod
    def of(cls, proto: Any, label: str, path: Path | None = None) -> Source:
        """From a `ModelProto`, whose external data lies beside `path`. The notes on the graph itself are under ""."""
        graph = proto.graph
        if graph.sparse_initializer:
            raise OnnxError(f"{label} needs what netbuilder does not support: sparse initializers.")
        given = {tensor.name: tensor for tensor in graph.initializer}
        source = cls(
            label,
            graph.name,
            max((entry.version for entry in proto.opset_import if entry.domain in _DEFAULT_DOMAINS), default=0),
            [_node(node, label, path) for node in graph.node],
            {name: to_array(x, label, path) for name, x in given.items() if x.data_type in ELEMENT_TYPES},
            {value.name: _input(value.type.tensor_type) for value in graph.input if value.name not in given},
            [value.name for value in graph.output],
            {"": _notes(graph), **{value.name: _notes(value) for value in graph.value_info}},
        )
        odd_types = {tensor.data_type for name, tensor in given.items() if name not in source.weights}
        source.nodes += [Node(f"weights of type {type_name(number)}", [], []) for number in odd_types]
        return source

    def readers(self) -> dict[str, list[tuple[Node, int]]]:
        """For each value, the nodes that read it, and at which place."""
        found: dict[str, list[tuple[Node, int]]] = {}
        for node in self.nodes:
            for place, name in enumerate(node.inputs):
                found.setdefault(name, []).append((node, place))
        return found

    def require_supported(self, allowed: Iterable[str] = ()) -> None:
        """One error with all that is missing, so that a user need not find it piece by piece."""
        missing = {each for node in self.nodes if node.kind not in allowed for each in _missing_in(node)}
        for name, value in self.inputs.items():
            if (number := value.type_number) not in ELEMENT_TYPES:
                missing.add(f"the input {name!r} of type {type_name(number) if number else 'other than tensor'}")
        if missing:
            raise OnnxError(
                f"{self.label} needs what netbuilder does not support: {', '.join(sorted(missing))}. "
                "netbuilder.interop.onnx_operators() lists the operators that it does."
            )
        defined = {"", *self.weights, *self.inputs}
        for node in [*self.nodes, Node("", self.outputs, [])]:
            if unknown := [name for name in node.inputs if name not in defined]:
                raise OnnxError(f"{self.label} is damaged: it reads {unknown[0]!r} before anything writes it.")
            defined.update(node.outputs)


def _missing_in(node: Node) -> list[str]:
    if node.kind not in definitions():
        return [node.kind]
    types = [value for name, value in node.attributes.items() if name in _TYPE_ATTRIBUTES and isinstance(value, int)]
    return [
        *(f"{node.kind} with {each}" for each in definitions()[node.kind].unsupported(node.attributes)),
        *(f"{node.kind} to {type_name(number)}" for number in types if number and number not in ELEMENT_TYPES),
    ]


def _notes(message: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in message.metadata_props if isinstance(entry.value, str)}


def _input(tensor_type: Any) -> Input:
    sizes = tuple(dim.dim_value if dim.dim_value > 0 else dim.dim_param or None for dim in tensor_type.shape.dim)
    return Input(tensor_type.elem_type, sizes if tensor_type.HasField("shape") else None)


def _node(proto: Any, label: str, path: Path | None) -> Node:
    kind = proto.op_type if proto.domain in _DEFAULT_DOMAINS else f"{proto.domain}.{proto.op_type}"
    node = Node(kind, list(proto.input), list(proto.output), {}, str(proto.name), _notes(proto))
    while node.inputs and not node.inputs[-1]:
        node.inputs.pop()
    for attribute in proto.attribute:
        try:
            value = require("onnx.helper", "interop").get_attribute_value(attribute)
            if kind == "Constant" and attribute.name in _LITERALS:
                node.attributes["value"] = np.array(value, _LITERALS[attribute.name])
                continue
        except (TypeError, ValueError) as error:
            raise OnnxError(f"{label} is damaged: {attribute.name} of a {kind} cannot be read: {error}.") from None
        if attribute.type == attribute.TENSOR and value.data_type not in ELEMENT_TYPES:
            node.attributes["to"] = value.data_type
        elif attribute.type == attribute.TENSOR:
            node.attributes[attribute.name] = to_array(value, label, path)
        elif attribute.name not in _OF_SMALL_FLOATS.get(kind, ()):
            node.attributes[attribute.name] = list(map(_text, value)) if isinstance(value, list) else _text(value)
    return node


def _text(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
