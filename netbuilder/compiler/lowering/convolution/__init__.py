"""Lowers convolution and its gradients, each by the method that suits its shape; and pooling."""

from __future__ import annotations

from netbuilder.compiler.emitter import Emitter, lowers
from netbuilder.compiler.lowering.convolution import channelwise, direct, winograd
from netbuilder.compiler.lowering.convolution.layer import Layer
from netbuilder.compiler.simplify import Simplifier, rewrites
from netbuilder.graph.tensor import Tensor
from netbuilder.graph.windows import Conv, ConvFilterGradient, ConvInputGradient

rewrites(Conv, ConvInputGradient, ConvFilterGradient)(Simplifier.product)


@lowers(Conv, has_epilogue=True, totals_columns=True)
def _conv(e: Emitter, node: Tensor, conv: Conv) -> None:
    x, w = node.inputs
    layer = Layer(e, node, conv.window, conv.groups, x, w, node)
    if layer.is_depthwise:
        channelwise.emit_window_sums(e, node, conv.window, "weighted", is_reversed=False)
    else:
        (winograd if winograd.suits(layer) else direct).emit_forward(layer)


@lowers(ConvInputGradient, has_epilogue=True, totals_columns=True)
def _input_gradient(e: Emitter, node: Tensor, conv: ConvInputGradient) -> None:
    dy, w = node.inputs
    layer = Layer(e, node, conv.window, conv.groups, node, w, dy)
    if layer.is_depthwise:
        channelwise.emit_window_sums(e, node, conv.window, "weighted", is_reversed=True)
    else:
        (winograd if winograd.suits(layer) else direct).emit_input_gradient(layer)


@lowers(ConvFilterGradient, has_epilogue=True)
def _filter_gradient(e: Emitter, node: Tensor, conv: ConvFilterGradient) -> None:
    x, dy = node.inputs
    layer = Layer(e, node, conv.window, conv.groups, x, node, dy)
    if layer.is_depthwise:
        channelwise.emit_depthwise_filter_gradient(e, node, conv.window)
    else:
        (winograd if winograd.suits(layer) else direct).emit_filter_gradient(layer)
