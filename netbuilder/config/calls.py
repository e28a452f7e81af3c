"""Turns a layer into the call of a brew helper or an operator that a Python script would make."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from netbuilder import ModelHelper, brew, ops
from netbuilder.brew.registry import helper_names
from netbuilder.config.contexts import initializer_for, make_fill, operator_arguments
from netbuilder.config.layers import LAYER_KEYS, PARAMETER, Layer, input_keys
from netbuilder.config.objects import Argument, Count, arguments_of, keywords
from netbuilder.config.registry import type_hint
from netbuilder.config.tree import Node
from netbuilder.data import TableEncoding, embed_columns
from netbuilder.graph import Shape
from netbuilder.modeling.initializers import Initializer

Call = Callable[[ModelHelper, Sequence[Any]], list[Any]]
"""Records the layer on some inputs, and returns its outputs."""

EMBED_COLUMNS = embed_columns.__name__

_LOSSES = ("cross_entropy", "binary_cross_entropy", "mse", "huber")
_ON_THE_LAST_AXIS = ("linear", "rms_norm", "attention", "lstm", "gru")
_HELPERS = {
    **dict.fromkeys((*_LOSSES, *_ON_THE_LAST_AXIS), None),
    **dict.fromkeys(("conv", "conv_nd", "group_conv"), "Conv"),
    **dict.fromkeys(("embedding", "layer_norm"), None),
    **dict.fromkeys(("fc", "fc_decomp"), "FC"),
    "accuracy": "Accuracy",
    "arg_min": "ArgMin",
    "average_pool": "AveragePool",
    "batch_mat_mul": "BatchMatMul",
    "concat": "Concat",
    "conv_transpose": "ConvTranspose",
    "dropout": "Dropout",
    "elementwise_linear": "ElementwiseLinear",
    "instance_norm": "InstanceNorm",
    "lrn": "LRN",
    "mat_mul": "MatMul",
    "max_pool": "MaxPool",
    "prelu": "PRelu",
    "reduce_sum": "ReduceSum",
    "relu": "Relu",
    "softmax": "Softmax",
    "spatial_bn": "SpatialBN",
    "spatial_gn": "GroupNorm",
    "sub": "Sub",
    "sum": "Sum",
    "tanh": "Tanh",
    "transpose": "Transpose",
}
"""The helpers that are layers, each with the operator that gets its further arguments."""

_FILLED_TAGS = {"weight_init": ["WEIGHT"], "bias_init": ["BIAS"], "slope_init": []}
_SIZES = ("dim_in", "dim_out", "dim", "num_embeddings", "num_channels", "rank_approx", "units", "heads", "layers")
_WHOLE = (int, int | None)


def make_call(
    layer: Layer, shapes: Sequence[Shape | None], modules: Collection[str], encoding: TableEncoding | None
) -> Call:
    """`shapes` are those of the inputs, where they are known."""
    name = layer.type.value
    helpers = [*_HELPERS, *(each for each in helper_names() if not _is_ours(brew.find_helper(each)))]
    if name == PARAMETER:
        return _parameter(layer)
    if name == EMBED_COLUMNS:
        return _columns(layer, encoding)
    if name in helpers:
        return _helper(layer, shapes)
    if name in (operators := ops.operator_names()):
        return _operator(layer)
    lower = [*modules, *helpers, PARAMETER, EMBED_COLUMNS]
    # Of `relu` and `Relu`, the hint takes the later one: that is the one in the user's own letter case.
    known = [*lower, *operators] if name[:1].isupper() else [*operators, *lower]
    raise layer.type.error(f"There is no layer of the type {layer.type.describe()}.{type_hint(name, known)}")


def _is_ours(function: Callable[..., Any]) -> bool:
    return function.__module__.startswith("netbuilder.")


def _given(layer: Layer, arguments: dict[str, Argument]) -> dict[str, Any]:
    layer.arguments.require_keys([*arguments, *LAYER_KEYS], layer.type.value)
    return keywords(layer.arguments, arguments, layer.type.value)


def _operator(layer: Layer) -> Call:
    name, schema = layer.type.value, ops.lookup(layer.type.value)
    if schema.host:
        raise layer.type.error(f"{name} runs in Python, where it could reach files or code, so a config cannot use it.")
    arguments = operator_arguments(name)
    if schema.takes_any_argument:
        arguments = {key: Argument(key) for key in layer.arguments.mapping()} | arguments
    given = _given(layer, arguments)

    def call(model: ModelHelper, inputs: Sequence[Any]) -> list[Any]:
        return _as_list(getattr(model.net, name)(list(inputs), layer.outputs, **given))

    return call


def _helper(layer: Layer, shapes: Sequence[Shape | None]) -> Call:
    name, function = layer.type.value, brew.find_helper(layer.type.value)
    given = _given(layer, _helper_arguments(layer, function))
    own, shape = inspect.signature(function).parameters, shapes[0] if shapes else None
    for key, tags in _FILLED_TAGS.items():
        if key in own:
            narrow = ["EMBEDDING"] if name == "embedding" else []
            if fill := given.pop(key, None) or (initializer_for(layer.blocks, narrow + tags) if tags else None):
                given[key] = make_fill(fill)
    if (width := "dim" if name == "elementwise_linear" else "dim_in") in own and width not in given:
        if shape is None or len(shape) < 2:
            raise layer.arguments.error(
                f"{name} needs the key {width!r}: its input has the shape {shape or 'unknown'}."
            )
        given[width] = _input_width(name, shape, given)
    if name == "dropout":
        given.setdefault("is_test", False)
    count = len(layer.inputs) - len(layer.input_keys)
    is_loss = name in _LOSSES and _is_ours(function)
    if is_loss and count != 2:
        raise layer.arguments.error(f"{name} reads two inputs. Write from: [the prediction, the target].")
    if name in ("embedding", *_ON_THE_LAST_AXIS) and _is_ours(function) and count != 1:
        others = "".join(f" The key {key} names another." for key in input_keys(name))
        raise layer.arguments.error(f"{name} reads one input.{others}")
    if "memory" in layer.input_keys and (memory := shapes[count + layer.input_keys.index("memory")]):
        given.setdefault("memory_dim", memory[-1])
    if len(layer.outputs) > 1 and _is_ours(function):
        raise layer.arguments.error(f"{name} has one output, but outputs names {len(layer.outputs)}.")

    def call(model: ModelHelper, inputs: Sequence[Any]) -> list[Any]:
        first, named = list(inputs[:count]), dict(zip(layer.input_keys, inputs[count:], strict=True))
        takes_list = not is_loss and (count != 1 or name in ("concat", "sum"))
        return _as_list(function(model, *([first] if takes_list else first), layer.outputs[0], **named, **given))

    return call


def _helper_arguments(layer: Layer, function: Callable[..., Any]) -> dict[str, Argument]:
    name = layer.type.value
    own = dict(list(arguments_of(function).items())[3:])  # after the model, the input and the output
    if name in _HELPERS and _is_ours(function):
        own = {
            key: x for key, x in own.items() if not (key.endswith("Initializer") or key in ("transform_inputs", "name"))
        }
        # In Python these have defaults only because they stand after the optional dim_in.
        own |= {key: own[key]._replace(required=True) for key in ("dim_out", "kernel") if key in own}
        further = operator_arguments(operator) if (operator := _HELPERS[name]) else {}
        own |= {key: x._replace(required=False) for key, x in further.items() if key not in own}
        own |= {
            key: own[key]._replace(annotation=Count) for key in _SIZES if key in own and own[key].annotation in _WHOLE
        }
    elif any(each.kind is each.VAR_KEYWORD for each in inspect.signature(function).parameters.values()):
        own = {key: Argument(key) for key in layer.arguments.mapping()} | own
    own |= {key: Argument(key, Node) for key in _FILLED_TAGS if key in own}
    width = "dim" if name == "elementwise_linear" else "dim_in"
    return own | ({width: own[width]._replace(required=False)} if width in own else {})


def _input_width(name: str, shape: Sequence[int], given: dict[str, Any]) -> int | list[int]:
    if name in _ON_THE_LAST_AXIS:
        return shape[-1]
    if name in ("fc", "fc_decomp", "elementwise_linear"):
        return math.prod(shape[given.get("axis", 1) :])
    if name == "layer_norm":
        return list(shape[given.get("axis", 1) :])
    return shape[-1 if given.get("order") == "NHWC" else 1]


def _parameter(layer: Layer) -> Call:
    if layer.inputs or len(layer.outputs) > 1:
        raise layer.arguments.error("A parameter has no inputs, and one output.")
    given = _given(layer, {"shape": Argument("shape", Sequence[Count], True), "tags": Argument("tags", Sequence[str])})
    tags = given.get("tags", ["WEIGHT"])
    fill = initializer_for(layer.blocks, tags)
    operator, arguments = make_fill(fill) if fill else ("ConstantFill" if "BIAS" in tags else "XavierFill", {})
    return lambda model, _: [
        model.create_param(layer.outputs[0], given["shape"], Initializer(operator, **arguments), tags)
    ]


def _columns(layer: Layer, encoding: TableEncoding | None) -> Call:
    if encoding is None or len(layer.inputs) != 1:
        raise layer.type.error(f"{EMBED_COLUMNS} reads one input: the data, which must be of the type csv.")
    given = _given(layer, {"dim": Argument("dim", Count)})
    return lambda model, inputs: [embed_columns(model, inputs[0], layer.outputs[0], encoding, **given)]


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]
