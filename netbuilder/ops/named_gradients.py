"""Caffe2's commonest gradient operators, for scripts and gradient rules that record them by hand.

`AddGradientOperators` does not use these. Each is derived from its forward operator all the same.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from netbuilder import graph as g
from netbuilder.errors import ArgumentError
from netbuilder.graph import NoGradientError, Tensor
from netbuilder.ops.checks import (
    as_matrix,
    known_integers,
    require_alike,
    require_floats,
    require_rank,
    require_size,
    sized,
)
from netbuilder.ops.registry import OpContext, lookup, operator

# These need only the shape of x, which may be given in its place.
_MAY_TAKE_A_SHAPE = ("ReduceBackMean", "ReduceBackSum", "ReduceFrontMean", "ReduceFrontSum")

# The order of the inputs: "x" is the next input of the forward operator, "y" one of its outputs, and "dy" the
# gradient of its first output. Any further inputs are further inputs of the forward operator.
_LAYOUTS = {
    "x dy": ("Abs", "AveragedLoss", "IntegralImage", "LpNorm", "SumElements"),
    "dy x": ("Gelu", "ResizeNearest", "UpsampleBilinear", *_MAY_TAKE_A_SHAPE),
    "x y dy": ("AveragePool", "MaxPool", "Swish"),
    "dy x y": ("ReduceBackMax", "ReduceFrontMax", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"),
    "y dy x": ("Max", "Min"),
    "dy x x": ("Add", "Mul", "SigmoidCrossEntropyWithLogits", "Sub"),
    "x x dy": ("DotProduct", "LabelCrossEntropy", "PairWiseLoss", "SquaredL2Distance"),
    "dy x x y": ("Div",),
    "dy y y y x": ("LayerNorm",),
}


def _no_second_gradient(inputs: int, arguments: Mapping[str, Any]) -> Sequence[int]:
    raise NoGradientError("The loss depends on a gradient operator, which has no gradient. Use StopGradient after it.")


def _gradient_operator(forward: str, **options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return operator(forward + "Gradient", differentiable=_no_second_gradient, **options)


class _ForwardContext:
    """The context of a gradient operator, with the name and the inputs of its forward operator."""

    def __init__(self, op: OpContext, inputs: Sequence[str]) -> None:
        self._op, self.type, self.inputs = op, op.type.removesuffix("Gradient"), inputs

    def __getattr__(self, name: str) -> Any:
        return getattr(self._op, name)


def _forward(inputs: Sequence[Tensor], names: Sequence[str], arguments: Mapping[str, Any], op: OpContext) -> Tensor:
    context = _ForwardContext(op, names)
    schema = lookup(context.type)
    schema.check_input_count(len(inputs))
    schema.warn_of_unknown(arguments)
    results = schema.body(*inputs, **schema.bind(arguments), **({"op": context} if schema.takes_context else {}))
    return results if isinstance(results, Tensor) else results[0]


def _backward(y: Tensor, dy: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    require_floats(y)
    gradients = g.gradients([y], [sized(dy, "The gradient of the output", *y.shape)], inputs)
    return [g.dense(gradient, x) for gradient, x in zip(gradients, inputs, strict=True)]


def _register(forward: str, layout: Sequence[str]) -> None:
    def body(*blobs: Tensor, op: OpContext, **arguments: Any) -> list[Tensor]:
        if len(blobs) < len(layout):
            raise ArgumentError(f"It needs the inputs {', '.join(layout)}, but was given {len(blobs)}.")
        places = [place for place in range(len(blobs)) if place >= len(layout) or layout[place] == "x"]
        inputs = [g.identity(blobs[place]) for place in places]
        if forward in _MAY_TAKE_A_SHAPE and inputs[0].dtype.kind == "i":
            shape = require_size(known_integers(op, inputs[0], "The sizes"))
            inputs[0] = g.identity(g.full(shape, 0, blobs[0].dtype))
        y = _forward(inputs, [op.inputs[place] for place in places], arguments, op)
        wanted = lookup(forward).differentiable_inputs(len(inputs), arguments)
        return _backward(y, blobs[layout.index("dy")], [inputs[place] for place in wanted])

    body.__doc__ = f"From {', '.join(layout)} and the arguments of the forward operator."

    def outputs(inputs: int, arguments: Mapping[str, Any]) -> int:
        return len(lookup(forward).differentiable_inputs(inputs - len(layout) + layout.count("x"), arguments))

    _gradient_operator(forward, outputs=outputs)(body)


for _layout, _names in _LAYOUTS.items():
    for _name in _names:
        _register(_name, _layout.split())


@_gradient_operator("FC", outputs=3)
def fc_gradient(x: Tensor, w: Tensor, dy: Tensor, *, op: OpContext, **arguments: Any) -> list[Tensor]:
    """The gradients of the weight, the bias and the input."""
    units = as_matrix(w, lookup("FC").bind(arguments).get("axis_w", 1)).shape[0]
    x, w, b = map(g.identity, (x, w, g.full([units], 0, w.dtype)))
    return _backward(_forward([x, w, b], op.inputs, arguments, op), dy, [w, b, x])


@_gradient_operator("Conv", outputs=3)
def conv_gradient(
    x: Tensor, w: Tensor, dy: Tensor, *, no_bias: bool = False, op: OpContext, **arguments: Any
) -> list[Tensor]:
    """The gradients of the filters, the bias unless `no_bias`, and the input."""
    require_rank(w, "The filters", 3)
    x, w, b = map(g.identity, (x, w, g.full(w.shape[:1], 0, w.dtype)))
    return _backward(_forward([x, w, b], op.inputs, arguments, op), dy, [w, x] if no_bias else [w, b, x])


def _pair(y: Tensor, dy: Tensor) -> None:
    require_floats(y)
    require_alike(y, dy)


@_gradient_operator("Relu")
def relu_gradient(y: Tensor, dy: Tensor) -> Tensor:
    """From the output and its gradient."""
    _pair(y, dy)
    return g.where(y <= 0, 0, dy)


@_gradient_operator("Sigmoid")
def sigmoid_gradient(y: Tensor, dy: Tensor) -> Tensor:
    """From the output and its gradient."""
    _pair(y, dy)
    return dy * y * (1 - y)


@_gradient_operator("Tanh")
def tanh_gradient(y: Tensor, dy: Tensor) -> Tensor:
    """From the output and its gradient."""
    _pair(y, dy)
    return dy * (1 - y * y)


@_gradient_operator("Softmax")
def softmax_gradient(y: Tensor, dy: Tensor, *, axis: int = 1) -> Tensor:
    """From the output and its gradient."""
    _pair(y, dy)
    return y * (dy - (dy * y).sum(range(g.normalize_axis(axis, y.ndim), y.ndim), keepdims=True))
