"""Gathers and bags. A gather in front of a bag is folded into that kernel."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from netbuilder.compiler.emitter import Emitter, lowers
from netbuilder.compiler.nests import dense
from netbuilder.compiler.simplify import Simplifier, rewrites
from netbuilder.compiler.strided import Strided
from netbuilder.graph.elementwise import Map
from netbuilder.graph.indexing import Gather, SegmentSum
from netbuilder.graph.tensor import Primitive, Tensor
from netbuilder.graph.views import Broadcast
from netbuilder.kernels.chain import Access
from netbuilder.kernels.rows import GatherRows, SumBags

CYCLES_PER_MISS = 30


@dataclass(frozen=True)
class Bags(Primitive):
    """Inputs: a table, lengths, then indices and weights if there are any."""

    indexed: bool
    weighted: bool
    is_variable = True  # It has no reference to be folded with.


def as_matrix(e: Emitter, x: Tensor) -> Strided:
    """`x` as rows whose elements lie side by side."""
    shape = (x.shape[0], math.prod(x.shape[1:]))
    place = e.place(x).reshape(shape)
    if place is None or place.buffer is None or (shape[1] > 1 and place.strides[1] != 1):
        place = e.dense(x).reshape(shape)
    assert place is not None
    return place


@rewrites(Gather)
def _gather_nothing(s: Simplifier, node: Tensor, inputs: list[Tensor]) -> Tensor:
    return s.keep(node, inputs) if inputs[0].size else s.full(node.shape, 0, node.dtype)


@lowers(Gather, free_sizes=True)
def _gather(e: Emitter, node: Tensor, _: Gather) -> None:
    table, indices = e.place(node.inputs[0]), e.dense(node.inputs[1])
    if table.buffer is None:
        table = dense(e.program, table)
    row_size = node.size // indices.size
    table = table.reshape((table.shape[0], row_size)) or table
    *outer, columns = table.shape[1:]
    access = Access.REPEATED if columns == 1 else Access.VECTOR if table.strides[-1] == 1 else Access.STRIDED
    arguments = {
        "table": table.address,
        "indices": indices.address,
        "out": e.output(node).address,
        "rows": table.shape[0],
        "row_size": row_size,
        "row_stride": table.strides[0],
        "columns": columns,
        "column_stride": table.strides[-1],
        **{f"size.{axis}": size for axis, size in enumerate(outer)},
        **{f"stride.{axis}": stride for axis, stride in enumerate(table.strides[1:-1])},
    }
    # Only the width of an element matters to a copy.
    kernel = GatherRows(np.dtype(f"u{node.dtype.itemsize}"), indices.dtype, len(outer), access)
    nbytes = node.size * node.dtype.itemsize
    e.program.emit(kernel, arguments, indices.size, 5 * indices.size + nbytes / 4, traffic=2 * nbytes)


@rewrites(SegmentSum)
def _fold_into_bags(s: Simplifier, node: Tensor, inputs: list[Tensor]) -> Tensor:
    values, lengths = inputs
    if values.size == 0:
        return s.full(node.shape, 0, node.dtype)
    weights = []
    if values.primitive == Map("multiply"):
        for rows, factor in (values.inputs, values.inputs[::-1]):
            if isinstance(factor.primitive, Broadcast) and factor.inputs[0].size == rows.shape[0]:
                if factor.inputs[0].shape[:1] == rows.shape[:1]:
                    values, weights = rows, [factor.inputs[0]]
                break
    table, *indices = values.inputs if isinstance(values.primitive, Gather) else [values]
    return s.make(Bags(bool(indices), bool(weights)), [table, lengths, *indices, *weights], node.shape, node.dtype)


@lowers(Bags, fills_rows=True, free_sizes=True)
def _bags(e: Emitter, node: Tensor, bags: Bags) -> None:
    table = as_matrix(e, node.inputs[0])
    lengths, *others = map(e.dense, node.inputs[1:])
    names = ["indices"] * bags.indexed + ["weights"] * bags.weighted
    total, columns = others[0].size if others else table.shape[0], table.shape[1]
    arguments = {
        "table": table.address,
        "lengths": lengths.address,
        "out": e.output(node).address,
        "out_stride": e.output(node).strides[0],
        "rows": table.shape[0],
        "row_stride": table.strides[0],
        "columns": columns,
        "total": total,
        **{name: place.address for name, place in zip(names, others, strict=True)},
    }
    kernel = SumBags(node.dtype, lengths.dtype, others[0].dtype if bags.indexed else None, bags.weighted)
    traffic = (total * columns + node.size) * node.dtype.itemsize
    cycles = total * (CYCLES_PER_MISS + columns / 4)
    e.program.emit(kernel, arguments, lengths.size, cycles, flops=total * columns, traffic=traffic)
