"""Lowers convolution and its gradients, each by the method that suits its shape; and pooling."""

from __future__ import annotations

from types import ModuleType

from netbuilder.compiler.emitter import Emitter, lowers
from netbuilder.compiler.lowering.convolution import deep, depthwise, direct, pooling, winograd  # noqa: F401
from netbuilder.compiler.lowering.convolution.layer import Layer
from netbuilder.compiler.simplify import Simplifier, rewrites
from netbuilder.graph.tensor import Tensor
from netbuilder.graph.windows import Conv, ConvFilterGradient, ConvInputGradient

rewrites(Conv, ConvInputGradient, ConvFilterGradient)(Simplifier.product)


def _is_staged(node: Tensor, position: int) -> bool:
    """Whether an input is images that get copied to patches."""
    return position == 0 or isinstance(node.primitive, ConvFilterGradient)


def _method(layer: Layer) -> ModuleType:
    return next((method for method in (depthwise, deep, winograd) if method.suits(layer)), direct)


@lowers(Conv, has_epilogue=True, totals_columns=True, takes_prologue=_is_staged)
def _conv(e: Emitter, node: Tensor, conv: Conv) -> None:
    x, w = node.inputs[:2]
    layer = Layer(e, node, conv.window, conv.groups, x, w, node)
    _method(layer).emit_forward(layer)


@lowers(ConvInputGradient, has_epilogue=True, totals_columns=True, takes_prologue=_is_staged)
def _input_gradient(e: Emitter, node: Tensor, conv: ConvInputGradient) -> None:
    dy, w = node.inputs[:2]
    layer = Layer(e, node, conv.window, conv.groups, node, w, dy)
    _method(layer).emit_input_gradient(layer)


@lowers(ConvFilterGradient, has_epilogue=True, takes_prologue=_is_staged)
def _filter_gradient(e: Emitter, node: Tensor, conv: ConvFilterGradient) -> None:
    x, dy = node.inputs[:2]
    layer = Layer(e, node, conv.window, conv.groups, x, node, dy)
    _method(layer).emit_filter_gradient(layer)
