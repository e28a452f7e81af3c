"""Concatenation, embedding and tables are copies into the output, or parts of it."""

from __future__ import annotations

from netbuilder.compiler.emitter import Emitter, lowers
from netbuilder.compiler.nests import emit_copy
from netbuilder.graph.sources import Tabulated
from netbuilder.graph.tensor import Tensor
from netbuilder.graph.views import Concatenate, Embed


@lowers(Concatenate, free_sizes=True)
def _concatenate(e: Emitter, node: Tensor, primitive: Concatenate) -> None:
    starts = [0] * node.ndim
    for x in node.inputs:
        emit_copy(e.program, e.place(x), e.output(node).slice(starts, x.shape))
        starts[primitive.axis] += x.shape[primitive.axis]


@lowers(Tabulated)
def _tabulated(e: Emitter, node: Tensor, primitive: Tabulated) -> None:
    emit_copy(e.program, e.program.constant(primitive.evaluate(node)), e.output(node))


@lowers(Embed, free_sizes=True)
def _embed(e: Emitter, node: Tensor, primitive: Embed) -> None:
    x, fill = node.inputs
    emit_copy(e.program, e.place(fill).broadcast(node.shape), e.output(node))
    emit_copy(e.program, e.place(x), e.output(node).slice(primitive.starts, x.shape, primitive.steps))
