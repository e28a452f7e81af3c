"""Lowers convolution and its gradients, each by the method that suits its shape; and pooling."""

from __future__ import annotations

from netbuilder.compiler.emitter import Emitter, lowers
from netbuilder.compiler.lowering.convolution import channelwise, direct, winograd
from netbuilder.compiler.lowering.convolution.layer import Layer
from netbuilder.compiler.simplify import Simplifier, rewrites
from netbuilder.graph.tensor import Tensor
from netbuilder.graph.windows import Conv, ConvFilterGradient, ConvInputGradient

rewrites(Conv, ConvInputGradient, ConvFilterGradient)(Simplifier.product)


def _is_depthwise(w: Tensor, groups: int) -> bool:
    return groups > 1 and w.shape[-2:] == (1, groups)


def _is_staged(node: Tensor, position: int) -> bool:
    """Whether an input is images that get copied to patches."""
    assert isinstance(node.primitive, Conv | ConvInputGradient | ConvFilterGradient)
    if isinstance(node.primitive, ConvFilterGradient):
        return not _is_depthwise(node, node.primitive.groups)
    return position == 0 and not _is_depthwise(node.inputs[1], node.primitive.groups)


@lowers(Conv, has_epilogue=True, totals_columns=True, takes_prologue=_is_staged)
def _conv(e: Emitter, node: Tensor, conv: Conv) -> None:
    x, w = node.inputs[:2]
    if _is_depthwise(w, conv.groups):
        channelwise.emit_window_sums(e, node, conv.window, "weighted", is_reversed=False)
    else:
        layer = Layer(e, node, conv.window, conv.groups, x, w, node)
        (winograd if winograd.suits(layer) else direct).emit_forward(layer)


@lowers(ConvInputGradient, has_epilogue=True, totals_columns=True, takes_prologue=_is_staged)
def _input_gradient(e: Emitter, node: Tensor, conv: ConvInputGradient) -> None:
    dy, w = node.inputs[:2]
    if _is_depthwise(w, conv.groups):
        channelwise.emit_window_sums(e, node, conv.window, "weighted", is_reversed=True)
    else:
        layer = Layer(e, node, conv.window, conv.groups, node, w, dy)
        (winograd if winograd.suits(layer) else direct).emit_input_gradient(layer)


@lowers(ConvFilterGradient, has_epilogue=True, takes_prologue=_is_staged)
def _filter_gradient(e: Emitter, node: Tensor, conv: ConvFilterGradient) -> None:
    x, dy = node.inputs[:2]
    if _is_depthwise(node, conv.groups):
        channelwise.emit_depthwise_filter_gradient(e, node, conv.window)
    else:
        layer = Layer(e, node, conv.window, conv.groups, x, node, dy)
        (winograd if winograd.suits(layer) else direct).emit_filter_gradient(layer)
