"""What compression needs to know of a layer, be it built here or imported."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_OUR_NAMES = {
    "GlobalAveragePool": "AveragePool",
    "GlobalMaxPool": "MaxPool",
    "GroupNormalization": "GroupNorm",
    "Identity": "Copy",
    "InstanceNormalization": "InstanceNorm",
    "LayerNormalization": "LayerNorm",
}
_ALIKE = {"Add", "AveragePool", "Concat", "Dropout", "Flatten", "MaxPool", "Mul", "Sub", "Sum"}
_ALIKE |= {"Elu", "Gelu", "HardSigmoid", "LeakyRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Tanh"}
# Blob arithmetic on one blob or on two, with no other argument.
_APPLIED = {
    '[[{"input": 0}], {}]': {"leaky_relu": "LeakyRelu", "silu": "Swish"}
    | {name: name.title() for name in ("gelu", "relu", "sigmoid", "softplus", "tanh")},
    '[[{"input": 0}, {"input": 1}], {}]': {"add": "Add", "multiply": "Mul", "subtract": "Sub"},
}


def kind_of(type: str, arguments: Mapping[str, Any]) -> str:
    """An operator's type. One from ONNX or from blob arithmetic goes by the name of one that treats channels alike."""
    if type == "Apply":
        return _APPLIED.get(arguments["call"], {}).get(arguments["function"], type)
    kind = arguments.get("kind") if type == "Onnx" else None
    return kind if kind in _ALIKE else _OUR_NAMES.get(str(kind), type)


def product_axes(type: str, arguments: Mapping[str, Any]) -> tuple[int, int] | None:
    """If it multiplies its first input by a weight: that input's first feature axis, and the weight's output axis."""
    kind = arguments.get("kind") if type == "Onnx" else type
    if kind == "FC":
        return arguments.get("axis", 1), 0
    if kind == "Conv":
        return 1, 0
    if kind == "ConvTranspose":
        return 1, 1 if arguments.get("order", "NCHW") == "NCHW" else -1
    if type == "Onnx" and kind in ("Gemm", "MatMul"):
        return -1, 0 if arguments.get("transB") else -1
    return None
