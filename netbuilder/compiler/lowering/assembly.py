"""Concatenation, embedding and tables are copies into the output, or parts of it."""

from __future__ import annotations

from collections.abc import Iterator

from netbuilder.compiler.emitter import Emitter, has_fixed_margins, lowers
from netbuilder.compiler.nests import emit_copy
from netbuilder.compiler.strided import Strided
from netbuilder.graph.sources import Tabulated
from netbuilder.graph.tensor import Shape, Tensor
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
    whole = e.output(node)
    is_in_place = e.place(x).buffer is whole.buffer and has_fixed_margins(node)
    for margin in _margins(whole, primitive.starts, x.shape) if is_in_place else [whole]:
        emit_copy(e.program, e.place(fill).broadcast(margin.shape), margin)
    emit_copy(e.program, e.place(x), whole.slice(primitive.starts, x.shape, primitive.steps))


def _margins(place: Strided, starts: Shape, shape: Shape) -> Iterator[Strided]:
    """What lies around a box, in slabs."""

    def slab(axis: int, start: int, size: int) -> Strided:
        corner = [start * (other == axis) for other in range(len(shape))]
        return place.slice(corner, (*place.shape[:axis], size, *place.shape[axis + 1 :]))

    for axis, (start, size) in enumerate(zip(starts, shape, strict=True)):
        yield from (slab(axis, 0, start), slab(axis, start + size, place.shape[axis] - start - size))
        place = slab(axis, start, size)
