"""ONNX does not say which of its initializers are trained, so the way in which each is used decides."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Tags = tuple[str, ...]

_WEIGHT, _BIAS = ("WEIGHT",), ("BIAS",)
_NORM: dict[int, Tags] = {1: (*_WEIGHT, "NORM"), 2: (*_BIAS, "NORM")}
_BY_PLACE: dict[str, dict[int, Tags]] = {
    **{layer: {1: _WEIGHT, 2: _BIAS} for layer in ("Conv", "ConvTranspose", "PRelu")},
    **dict.fromkeys(("GroupNormalization", "InstanceNormalization", "LayerNormalization"), _NORM),
    "BatchNormalization": {**_NORM, 3: ("COMPUTED_PARAM",), 4: ("COMPUTED_PARAM",)},
    "Gemm": {0: _WEIGHT, 1: _WEIGHT, 2: _BIAS},
    "Gather": {0: (*_WEIGHT, "EMBEDDING")},
    **{product: {0: _WEIGHT, 1: _WEIGHT} for product in ("MatMul", "Mul")},
    "Add": {0: _BIAS, 1: _BIAS},
}
_VIEWS = {"Expand", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}


def tags_by_use(nodes: Sequence[Any], weights: Mapping[str, np.ndarray]) -> dict[str, Tags]:
    """The tags of each float weight that a layer reads, directly or through views. A bare scalar is a constant."""
    sources = {name: name for name, array in weights.items() if array.dtype.kind == "f" and array.ndim}
    found: dict[str, Tags] = {}
    for node in nodes:
        if node.op_type in _VIEWS and node.input[:1] and node.output[:1] and node.input[0] in sources:
            sources[node.output[0]] = sources[node.input[0]]
        for place, name in enumerate(node.input):
            if name in sources and (tags := _BY_PLACE.get(node.op_type, {}).get(place)):
                found.setdefault(sources[name], tags)
    return found
