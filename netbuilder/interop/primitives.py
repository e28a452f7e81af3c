"""Each primitive as ONNX nodes. Every operator is made of these, so every operator can be exported."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from netbuilder.graph import Tensor, indexing, ordering, windows
from netbuilder.graph.elementwise import Map
from netbuilder.graph.reductions import MatMul, Reduce
from netbuilder.graph.sizes import derive, is_free, is_identical
from netbuilder.graph.sources import Constant, Iota, Measure, Tabulated
from netbuilder.graph.views import Broadcast, Concatenate, Embed, Reshape, Slice, Transpose
from netbuilder.interop.onnx_file import OnnxError
from netbuilder.interop.onnx_graph import Draft

_SAME = ["sqrt", "exp", "log", "tanh", "sigmoid", "erf", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh"]
_NODES = {name: name.capitalize() for name in [*_SAME, "add", "pow", "sign", "relu", "floor", "ceil", "less", "equal"]}
_NODES |= {"subtract": "Sub", "multiply": "Mul", "divide": "Div", "negative": "Neg", "absolute": "Abs", "rint": "Round"}
_NODES |= {"maximum": "Max", "minimum": "Min", "less_equal": "LessOrEqual", "where": "Where"}
_NODES |= {f"bitwise_{name}": f"Bitwise{name.capitalize()}" for name in ("and", "or", "xor", "not")}
_FAR = 2**40


@functools.singledispatch
def write(primitive: Any, d: Draft, node: Tensor, *inputs: str) -> str:
    """Add the nodes for `node`, whose inputs have these names, and return the name of its value."""
    raise OnnxError(f"{node.origin} cannot be exported: ONNX has nothing like {type(primitive).__name__}.")


def _register(kind: type) -> Callable[[Callable[..., str]], Any]:
    return write.register(kind)


_register(Constant)(lambda p, d, node: d.constant(p.evaluate(node), node.dtype))
_register(Measure)(lambda p, d, node: d.reshape(d.constant(p.numbers, node.dtype), node.shape))
_register(Tabulated)(lambda p, d, node, _: d.constant(p.evaluate(node), node.dtype))
_register(Iota)(lambda p, d, node: d.arange(node.size, node.dtype))
_register(Reshape)(lambda p, d, node, x: d.reshape(x, node.shape))
_register(Transpose)(lambda p, d, node, x: d.add("Transpose", x, perm=p.axes))
_register(Concatenate)(lambda p, d, node, *parts: d.add("Concat", *parts, axis=p.axis))
_register(MatMul)(lambda p, d, node, a, b: d.add("MatMul", a, b))
_register(ordering.CumSum)(lambda p, d, node, x: d.add("CumSum", x, d.constant(-1)))


def _empty(d: Draft, node: Tensor) -> str:
    """onnxruntime drops an Expand to no elements, and before 1.27 also arithmetic with an empty constant."""
    return d.reshape(d.constant([], node.dtype), node.shape)


@_register(Broadcast)
def _broadcast(p: Broadcast, d: Draft, node: Tensor, x: str) -> str:
    return d.add("Expand", x, d.constant(node.shape)) if node.size else _empty(d, node)


@_register(Map)
def _map(p: Map, d: Draft, node: Tensor, *inputs: str) -> str:
    function, x, dtype = p.function, inputs[0], node.inputs[-1].dtype
    if any(not is_free(size) and size == 0 for size in node.shape):
        return _empty(d, node)
    if function == "cast":
        return d.cast(x, node.dtype)
    if function == "not_equal":
        return d.add("Not", d.add("Equal", *inputs))
    if function == "fmod":
        return d.add("Mod", *inputs, fmod=1)
    if function in _NODES and dtype.kind == "b" and function != "equal":
        if function.startswith("bitwise"):
            return d.add(_NODES[function].removeprefix("Bitwise"), *inputs)
        numbers = [name if function == "where" and i == 0 else d.cast(name, np.int32) for i, name in enumerate(inputs)]
        return d.cast(d.add(_NODES[function], *numbers), bool)
    if function in _NODES:
        return d.add(_NODES[function], *inputs)
    one, two, size = d.constant(1, dtype), d.constant(2, dtype), d.add("Abs", x)
    if function == "expm1":
        return d.add("Sub", d.add("Exp", x), one)
    if function == "log1p":
        return d.add("Log", d.add("Add", x, one))
    if function in ("trunc", "cbrt"):
        part = d.add("Floor", size) if function == "trunc" else d.add("Pow", size, d.constant(1 / 3, dtype))
        return d.add("Mul", d.add("Sign", x), part)
    if function == "binade":  # The nearest power of two is safe from the logarithm's rounding; then go down if above.
        near = d.add("Pow", two, d.add("Round", d.add("Div", d.add("Log", size), d.constant(math.log(2), dtype))))
        return d.add("Where", d.add("Less", size, near), d.add("Div", near, two), near)
    raise OnnxError(f"{node.origin} cannot be exported: it draws random numbers even in test mode.")


@_register(Reduce)
def _reduce(p: Reduce, d: Draft, node: Tensor, x: str) -> str:
    if node.dtype.itemsize >= 4:
        return d.add(f"Reduce{p.kind.capitalize()}", x, d.constant(p.axes))
    wide = d.cast(x, np.float32 if node.dtype.kind == "f" else np.int32)
    return d.cast(d.add(f"Reduce{p.kind.capitalize()}", wide, d.constant(p.axes)), node.dtype)


def _end(end: int, step: int) -> int:
    """ONNX counts a negative end from the back, so one that lies before the start must lie far before it."""
    return end if step > 0 else end + derive(max, derive(min, end, 0), -1) * _FAR


def _slice(d: Draft, x: str, starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]) -> str:
    ends = [start + step * size for start, step, size in zip(starts, steps, shape, strict=True)]
    bounds = (starts, list(map(_end, ends, steps)), range(len(shape)), steps)
    return d.add("Slice", x, *map(d.constant, bounds))


_register(Slice)(lambda p, d, node, x: _slice(d, x, p.starts, p.steps, node.shape))


@_register(Embed)
def _embed(p: Embed, d: Draft, node: Tensor, x: str, fill: str) -> str:
    shape = node.inputs[0].shape
    if all(step == 1 for step in p.steps):
        after = [whole - start - size for whole, start, size in zip(node.shape, p.starts, shape, strict=True)]
        return d.add("Pad", x, d.constant([*p.starts, *after]), fill)
    places = d.reshape(_slice(d, d.reshape(d.arange(node.size), node.shape), p.starts, p.steps, shape), (-1, 1))
    flat = d.add("ScatterND", d.add("Expand", fill, d.constant([node.size])), places, d.reshape(x, [-1]))
    return d.reshape(flat, node.shape)


def _inside_or(d: Draft, indices: str, rows: int, otherwise: int) -> tuple[str, str]:
    """The indices, with those outside the table replaced; and which were inside."""
    wide = d.cast(indices, np.int64)
    inside = d.add("And", d.add("GreaterOrEqual", wide, d.constant(0)), d.add("Less", wide, d.constant(rows)))
    return d.add("Where", inside, wide, d.constant(otherwise)), inside


@_register(indexing.Gather)
def _gather(p: indexing.Gather, d: Draft, node: Tensor, table: str, indices: str) -> str:
    safe, inside = _inside_or(d, indices, node.inputs[0].shape[0], 0)
    keep, rows = d.reshape(inside, [-1] + [1] * (node.ndim - 1)), d.add("Gather", table, safe)
    return d.add("And", keep, rows) if node.dtype == bool else d.add("Where", keep, rows, d.constant(0, node.dtype))


def _scattered(d: Draft, like: Tensor, table: str, indices: str, values: str, mode: str) -> str:
    """Rows for indices outside the table go to one more row, which is then cut off."""
    safe, _ = _inside_or(d, indices, like.shape[0], like.shape[0])
    longer = d.add("Concat", table, d.full((1, *like.shape[1:]), 0, like.dtype), axis=0)
    reduction = {"add": "add", "set": "none", "maximum": "max", "minimum": "min"}[mode]
    # Runtimes spread ScatterND over threads, and then lose sums into a repeated row.
    spread = d.add("Expand", d.reshape(safe, [-1] + [1] * (like.ndim - 1)), d.add("Shape", values))
    result = d.add("ScatterElements", longer, spread, values, reduction=reduction)
    return _slice(d, result, [0], [1], like.shape[:1])


_register(indexing.Scatter)(lambda p, d, node, table, ids, rows: _scattered(d, node, table, ids, rows, p.mode))


def _segment_ids(d: Draft, lengths: str, segments: int, total: int) -> str:
    """A running count of the segments that have ended."""
    ends = d.add("Min", d.add("CumSum", d.cast(lengths, np.int64), d.constant(0)), d.constant(total))
    marks = d.add(
        "ScatterElements", d.full([total + 1], 0, np.int64), ends, d.full([segments], 1, np.int64), reduction="add"
    )
    return _inside_or(d, _slice(d, d.add("CumSum", marks, d.constant(0)), [0], [1], [total]), segments, -1)[0]


_register(indexing.SegmentIds)(
    lambda p, d, node, x: d.cast(_segment_ids(d, x, node.inputs[0].size, node.size), np.int32)
)


@_register(indexing.SegmentSum)
def _segment_sum(p: indexing.SegmentSum, d: Draft, node: Tensor, values: str, lengths: str) -> str:
    ids = _segment_ids(d, lengths, node.shape[0], node.inputs[0].shape[0])
    return _scattered(d, node, d.full(node.shape, 0, node.dtype), ids, values, "add")


@_register(indexing.FirstOccurrence)
def _first_occurrence(p: indexing.FirstOccurrence, d: Draft, node: Tensor, x: str) -> str:
    _, first, which = d.add_many("Unique", [d.cast(x, np.int64)], 3)
    return d.cast(d.add("Gather", first, which), np.int32)


@_register(ordering.ArgSort)
def _argsort(p: ordering.ArgSort, d: Draft, node: Tensor, x: str) -> str:
    return d.cast(d.add_many("TopK", [x, d.constant(node.shape[-1:])], 2, largest=0)[1], np.int32)


def window_attributes(window: windows.Window) -> dict[str, Any]:
    """An attribute is a plain number, so a free size in one is pinned."""
    pads = [width for side in zip(*window.pads, strict=True) for width in side]
    given = {"kernel_shape": window.kernel, "strides": window.strides, "pads": pads, "dilations": window.dilations}
    return {name: list(map(int, sizes)) for name, sizes in given.items()}


def _channels_first(d: Draft, x: str, ndim: int) -> str:
    return d.add("Transpose", x, perm=[0, ndim - 1, *range(1, ndim - 1)])


def _channels_last(d: Draft, x: str, ndim: int) -> str:
    return d.add("Transpose", x, perm=[0, *range(2, ndim), 1])


@_register(windows.Conv)
@_register(windows.ConvInputGradient)
def _conv(p: windows.Conv | windows.ConvInputGradient, d: Draft, node: Tensor, x: str, w: str) -> str:
    ndim, attributes = node.ndim, {**window_attributes(p.window), "group": p.groups}
    inputs = _channels_first(d, x, ndim), d.add("Transpose", w, perm=[ndim - 1, ndim - 2, *range(ndim - 2)])
    if isinstance(p, windows.Conv):
        return _channels_last(d, d.add("Conv", *inputs, **attributes), ndim)
    axes = zip(node.shape[1:-1], p.window.pads, p.window.kernel, p.window.dilations, p.window.strides, strict=True)
    rest = [(size + sum(pads) - (kernel - 1) * dilation - 1) % stride for size, pads, kernel, dilation, stride in axes]
    return _channels_last(d, d.add("ConvTranspose", *inputs, **attributes, output_padding=rest), ndim)


@_register(windows.Pool)
def _pool(p: windows.Pool, d: Draft, node: Tensor, x: str) -> str:
    is_global = is_identical(p.window.kernel, node.inputs[0].shape[1:-1]) and not any(map(any, p.window.pads))
    if is_global and is_free(*p.window.kernel):
        return _reduce(Reduce(p.kind, tuple(range(1, node.ndim - 1))), d, node, x)
    attributes = window_attributes(p.window)
    del attributes["pads"]  # Runtimes refuse a pad as wide as the kernel, so it is a node of its own.
    pads = [width for side in zip((0, 0), *p.window.pads, (0, 0), strict=True) for width in side]
    padded = d.add("Pad", x, d.constant(pads), d.constant(-np.inf if p.kind == "max" else 0, node.dtype))
    image = _channels_first(d, padded, node.ndim)
    if p.kind == "max":
        return _channels_last(d, d.add("MaxPool", image, **attributes), node.ndim)
    # onnxruntime 1.20 moves the zeros back into the pool, and counts them only if told to.
    mean = _channels_last(d, d.add("AveragePool", image, count_include_pad=1, **attributes), node.ndim)
    return d.add("Mul", mean, d.constant(math.prod(p.window.kernel), node.dtype))
