"""Operators that ONNX has too. Runtimes fuse and tune these, so they are written as they are, not as primitives.

A writer gets the operator's input tensors and its expanded result, from which it reads the window that Caffe2's many
spellings came to. It returns None to leave the operator to its primitives.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder.graph import Tensor
from netbuilder.graph.tensor import toposort
from netbuilder.graph.windows import Conv, Pool
from netbuilder.interop.primitives import window_attributes
from netbuilder.ops.integers import DEQUANTIZE, QUANTIZE

Write = Callable[..., str]  # (draft, *input names) -> the name of the first output


@dataclass(frozen=True)
class Layer:
    type: str
    arguments: Mapping[str, Any]
    inputs: Sequence[Tensor]
    result: Tensor

    @property
    def has_channels_first(self) -> bool:
        return self.arguments.get("order", "NCHW").upper() == "NCHW"

    def primitive(self, kind: Any) -> Any:
        since = max(x.serial for x in self.inputs) + 1
        return next((x.primitive for x in toposort([self.result], since) if isinstance(x.primitive, kind)), None)


def _node(kind: str, count: int | None = None, **attributes: Any) -> Write:
    return lambda d, *inputs: d.add(kind, *inputs[:count], **attributes)


def _fc(layer: Layer) -> Write | None:
    (x, w, *bias), axis = layer.inputs, layer.arguments.get("axis", 1)
    if w.ndim != 2 or layer.arguments.get("axis_w", 1) != 1 or any(b.ndim != 1 for b in bias):
        return None
    if x.ndim > 2 and axis in (-1, x.ndim - 1):

        def write(d: Any, rows: str, weight: str, *bias: str) -> str:
            product = d.add("MatMul", rows, d.add("Transpose", weight))
            return d.add("Add", product, *bias) if bias else product

        return write
    if x.ndim < 2 or axis not in (1, 1 - x.ndim):
        return None
    return lambda d, name, *weights: d.add("Gemm", name if x.ndim == 2 else d.add("Flatten", name), *weights, transB=1)


def _conv(layer: Layer) -> Write | None:
    conv = layer.primitive(Conv)
    return _node("Conv", group=conv.groups, **window_attributes(conv.window)) if conv else None


def _pool(layer: Layer) -> Write | None:
    kind = "MaxPool" if layer.type.startswith("Max") else "AveragePool"
    if layer.arguments.get("global_pooling"):
        return _node(f"Global{kind}")
    pool = layer.primitive(Pool)
    if not pool or any(max(pads) >= size for pads, size in zip(pool.window.pads, pool.window.kernel, strict=True)):
        return None
    counting = {"count_include_pad": 1} if layer.arguments.get("count_include_pad") else {}
    return (
        None
        if counting and layer.arguments.get("legacy_pad")
        else _node(kind, **window_attributes(pool.window), **counting)
    )


def _softmax(layer: Layer) -> Write | None:
    ndim, axis = layer.result.ndim, layer.arguments.get("axis", 1)
    if ndim and axis in (-1, ndim - 1):
        return _node("Softmax")
    return lambda d, x: d.add("Reshape", d.add("Softmax", d.add("Flatten", x, axis=axis)), d.add("Shape", x))


def _layer_norm(layer: Layer) -> Write | None:
    axis = layer.arguments.get("axis", 1)
    if len(layer.inputs) < 3 or layer.inputs[1].shape != layer.result.shape[axis:]:
        return None
    return _node("LayerNormalization", axis=axis, epsilon=layer.arguments.get("epsilon", 1e-5))


def _lrn(layer: Layer) -> Write | None:
    given = {name: value for name, value in layer.arguments.items() if name != "order"}
    return _node("LRN", **given) if layer.result.ndim == 4 and given["size"] % 2 else None


def _gather(layer: Layer) -> Write | None:
    return None if layer.arguments.get("match_outer") else _node("Gather", axis=layer.arguments.get("axis", 0))


def _dequantize(layer: Layer) -> Write | None:
    """With a zero point, without which onnxruntime would not choose its integer kernels."""
    zeros, axis = np.zeros(layer.inputs[1].shape), layer.arguments.get("axis", 0)
    return lambda d, codes, scale: d.add("DequantizeLinear", codes, scale, d.constant(zeros, np.int8), axis=axis)


def _quantize(layer: Layer) -> Write | None:
    """QuantizeLinear saturates only at 255, so fewer codes need a Clip. A scale for each row goes by primitives."""
    if "scale" not in layer.arguments or layer.result.dtype != np.float32:
        return None
    scale, zero, top = layer.arguments["scale"], layer.arguments.get("zero", 0), layer.arguments["top"]

    def write(d: Any, x: str) -> str:
        grid = d.constant(scale, np.float32), d.constant(zero, np.uint8)
        x = x if top == 255 else d.add("Clip", x, *(d.constant((n - zero) * scale, np.float32) for n in (0, top)))
        return d.add("DequantizeLinear", d.add("QuantizeLinear", x, *grid), *grid)

    return write


def _imported(layer: Layer) -> Write | None:
    given = {name: value for name, value in layer.arguments.items() if name not in ("kind", "opset")}
    is_as_in_our_opset = layer.arguments["opset"] >= 13 and given.keys() <= {
        "approximate",
        "axis",
        "epsilon",
        "stash_type",
    }
    return _node(layer.arguments["kind"], **given) if is_as_in_our_opset and layer.arguments["kind"] in _FUSED else None


_FUSED = ("DequantizeLinear", "Gelu", "LayerNormalization", "Softmax")
_WRITERS: dict[str, Callable[[Layer], Write | None]] = {
    "FC": _fc,
    "Onnx": _imported,
    DEQUANTIZE: _dequantize,
    QUANTIZE: _quantize,
    **{f"Conv{rank}": _conv for rank in ("", "1D", "2D", "3D")},
    **{f"{kind}Pool{rank}": _pool for kind in ("Max", "Average") for rank in ("", "1D", "2D", "3D")},
    "SpatialBN": lambda layer: _node("BatchNormalization", epsilon=layer.arguments.get("epsilon", 1e-5)),
    "Softmax": _softmax,
    "LayerNorm": _layer_norm,
    "LRN": _lrn,
    "Gather": _gather,
    "Flatten": lambda layer: _node("Flatten", axis=layer.arguments.get("axis", 1)),
    "Gelu": lambda layer: _node("Gelu", approximate="tanh" if layer.arguments.get("fast_gelu") else "none"),
}


def native_writer(layer: Layer) -> Write | None:
    if layer.type in _WRITERS and layer.has_channels_first and layer.result.dtype.kind == "f":
        return _WRITERS[layer.type](layer)
    return None
