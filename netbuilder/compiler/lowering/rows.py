"""Gathers, bags and sparse updates. A gather in front of a bag or an update is folded into that kernel."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder.compiler.emitter import Emitter, lowers
from netbuilder.compiler.nests import dense, emit_copy
from netbuilder.compiler.simplify import Simplifier, rewrites
from netbuilder.compiler.strided import Strided
from netbuilder.errors import ShapeError
from netbuilder.graph.autodiff import Identity
from netbuilder.graph.blocks import Block, Result, trace
from netbuilder.graph.elementwise import FUNCTIONS, Map
from netbuilder.graph.indexing import Gather, Scatter, SegmentSum, UpdateRows
from netbuilder.graph.reductions import Reduce
from netbuilder.graph.tensor import Primitive, Shape, Tensor
from netbuilder.graph.views import Broadcast, Reshape
from netbuilder.kernels.chain import Access, Chain, Operand, Step, Store
from netbuilder.kernels.rows import GatherRows, SumBags, UpdateRowsInPlace

_CYCLES_PER_MISS = 30


@dataclass(frozen=True)
class Bags(Primitive):
    """Inputs: a table, lengths, then indices and weights if there are any."""

    indexed: bool
    weighted: bool
    is_variable = True  # It has no reference to be folded with.


@dataclass(frozen=True)
class RowRule(Primitive):
    """`UpdateRows`, with more inputs at the end: indices for each per-index value that is `looked_up`."""

    rule: Block
    looked_up: tuple[bool, ...]


def _matrix(e: Emitter, x: Tensor) -> Strided:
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


@lowers(Gather)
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


@lowers(Bags)
def _bags(e: Emitter, node: Tensor, bags: Bags) -> None:
    table = _matrix(e, node.inputs[0])
    lengths, *others = map(e.dense, node.inputs[1:])
    names = ["indices"] * bags.indexed + ["weights"] * bags.weighted
    total, columns = others[0].size if others else table.shape[0], table.shape[1]
    arguments = {
        "table": table.address,
        "lengths": lengths.address,
        "out": e.output(node).address,
        "rows": table.shape[0],
        "row_stride": table.strides[0],
        "columns": columns,
        "total": total,
        **{name: place.address for name, place in zip(names, others, strict=True)},
    }
    kernel = SumBags(node.dtype, lengths.dtype, others[0].dtype if bags.indexed else None, bags.weighted)
    traffic = (total * columns + node.size) * node.dtype.itemsize
    cycles = total * (_CYCLES_PER_MISS + columns / 4)
    e.program.emit(kernel, arguments, lengths.size, cycles, flops=total * columns, traffic=traffic)


@functools.lru_cache(maxsize=256)
def _scatter_rule(mode: str, shape: Shape, dtype: np.dtype) -> Block:
    return trace(lambda row, value: [value if mode == "set" else FUNCTIONS[mode](row, value)], [(shape, dtype)] * 2)[0]


def _row_rule(s: Simplifier, rule: Block, per_index: int, inputs: list[Tensor]) -> Tensor:
    first, inputs, lookups = 1 + len(rule.outputs), list(inputs), []
    looked_up = tuple(isinstance(x.primitive, Gather) for x in inputs[first : first + per_index])
    for position, is_gather in enumerate(looked_up, first):
        if is_gather:
            inputs[position], indices = inputs[position].inputs
            lookups.append(indices)
    return s.make(RowRule(rule, looked_up), inputs + lookups, (), np.dtype(object))


@rewrites(UpdateRows)
def _fold_into_update(s: Simplifier, node: Tensor, inputs: list[Tensor]) -> Tensor:
    assert isinstance(node.primitive, UpdateRows)
    return _row_rule(s, node.primitive.rule, node.primitive.per_index, inputs)


@rewrites(Scatter)
def _scatter_as_update(s: Simplifier, node: Tensor, inputs: list[Tensor]) -> Tensor:
    assert isinstance(node.primitive, Scatter)
    table, indices, values = inputs
    update = _row_rule(s, _scatter_rule(node.primitive.mode, node.shape[1:], node.dtype), 1, [indices, table, values])
    return s.make(Result(0), [update], node.shape, node.dtype)


def _rule_steps(rule: Block, columns: int) -> tuple[tuple[Step, ...], list[int]]:
    """The rule as steps on whole rows and on single numbers, and the value of each output."""
    numbers = {x: i for i, x in enumerate(rule.parameters)}
    steps: list[Step] = []
    for node in rule.nodes:
        if node in numbers:
            continue
        primitive, source = node.primitive, node.inputs[0]
        if node.size not in (1, columns):
            raise ShapeError(f"a rule on rows of {columns} elements cannot use a tensor of {node.shape}")
        if isinstance(primitive, Reshape | Identity) or (isinstance(primitive, Broadcast) and source.size == 1):
            numbers[node] = numbers[source]
        elif isinstance(primitive, Map | Reduce):
            function = primitive.function if isinstance(primitive, Map) else primitive.kind
            numbers[node] = len(rule.parameters) + len(steps)
            steps.append(Step(function, node.dtype, tuple(numbers[x] for x in node.inputs)))
        else:
            raise ShapeError(
                f"a rule for sparse gradients sees one row at a time, and cannot use {type(primitive).__name__}: "
                "only element-wise functions and reductions of the whole row. Choose another optimizer for this table."
            )
    return tuple(steps), [numbers[x] for x in rule.outputs]


@lowers(RowRule, overwrites=lambda node, position: 1 + position)
def _update_rows(e: Emitter, node: Tensor, update: RowRule) -> None:
    rule, program = update.rule, e.program
    tables, indices = len(rule.outputs), e.dense(node.inputs[0])
    sources, lookups = node.inputs[1 : 1 + len(rule.parameters)], list(node.inputs[1 + len(rule.parameters) :])
    columns = max(x.size for x in (*rule.nodes, *rule.parameters))
    if any(x.size not in (1, columns) for x in rule.parameters):
        raise ShapeError(f"a rule cannot mix rows of the shapes {[x.shape for x in rule.parameters]}")
    arguments: dict[str, Any] = {}
    operands, lookup_types = [], list[np.dtype | None]([None] * len(sources))
    for i, (x, row) in enumerate(zip(sources, rule.parameters, strict=True)):
        is_wide, stride = row.size > 1, 0
        if i < tables:
            place, stride = e.result(node, i) or program.temporary(x.shape, x.dtype), row.size
            if not (e.place(x).is_dense and e.place(x).address == place.address):
                emit_copy(program, e.place(x), place)
        elif i < tables + len(update.looked_up):
            place = _matrix(e, x)
            stride = place.strides[0]
            if update.looked_up[i - tables]:
                lookup = e.dense(lookups.pop(0))
                lookup_types[i] = lookup.dtype
                arguments |= {f"in{i}.indices": lookup.address, f"in{i}.rows": x.shape[0]}
        elif e.place(x).buffer is not None and not any(e.place(x).strides):
            place, is_wide = e.place(x), False
        else:
            place = e.dense(x)
        operands.append(Operand(x.dtype, Access.VECTOR if is_wide else Access.REPEATED))
        arguments |= {f"in{i}": place.address, f"in{i}.0": stride}
    if not (columns and indices.size):
        return
    steps, outputs = _rule_steps(rule, columns)
    chain = Chain(tuple(operands), steps, tuple(Store(value, operands[i]) for i, value in enumerate(outputs)))
    cycles = indices.size * tables * (_CYCLES_PER_MISS + columns / 2) if columns > 1 else 0
    units = program.shares(cycles)
    if any(update.looked_up):
        arguments["zeros"] = program.constant(np.zeros(columns, np.int64)).address
    arguments |= {"indices": indices.address, "count": indices.size, "rows": sources[0].shape[0]}
    program.emit(
        UpdateRowsInPlace(chain, indices.dtype, tuple(lookup_types)),
        {**arguments, "columns": columns, "units": units},
        units,
        cycles,
        flops=indices.size * columns * len(steps),
        traffic=2 * indices.size * sum(x.size * x.dtype.itemsize for x in rule.parameters[:tables]),
    )
