"""Scatters and sparse update rules. They change rows in place, so their cost does not depend on the table's size."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder import graph as g
from netbuilder.compiler.emitter import Emitter, emit_graph, lowers
from netbuilder.compiler.lowering.rows import CYCLES_PER_MISS, as_matrix
from netbuilder.compiler.nests import emit_copy
from netbuilder.compiler.simplify import Simplifier, rewrites
from netbuilder.compiler.strided import Strided
from netbuilder.graph.autodiff import Identity
from netbuilder.graph.blocks import Block, Result, trace
from netbuilder.graph.elementwise import FUNCTIONS, Map
from netbuilder.graph.indexing import Gather, Scatter, UpdateRows
from netbuilder.graph.reductions import Reduce
from netbuilder.graph.tensor import Primitive, Shape, Tensor
from netbuilder.graph.views import Broadcast, Reshape
from netbuilder.kernels.chain import Access, Chain, Operand, Step, Store
from netbuilder.kernels.rows import UpdateRowsInPlace
from netbuilder.kernels.scans import SignalUnlessAll


@dataclass(frozen=True)
class RowRule(Primitive):
    """`UpdateRows`, with more inputs at the end: indices for each per-index value that is `looked_up`."""

    rule: Block
    looked_up: tuple[bool, ...]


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


@lowers(RowRule, overwrites=lambda node, position: 1 + position, free_sizes=True)
def _update_rows(e: Emitter, node: Tensor, update: RowRule) -> None:
    tables = []
    for position, x in enumerate(node.inputs[1 : 1 + len(update.rule.outputs)]):
        tables.append(e.result(node, position) or e.program.temporary(x.shape, x.dtype))
        if not (e.place(x).is_dense and e.place(x).address == tables[-1].address):
            emit_copy(e.program, e.place(x), tables[-1])
    if node.inputs[0].size and all(table.shape[0] for table in tables):
        emit = _emit_one_kernel if _fits_one_kernel(update.rule) else _emit_loop_over_indices
        emit(e, node, update, tables)


def _is_relabelling(node: Tensor) -> bool:
    is_repeated_number = isinstance(node.primitive, Broadcast) and node.inputs[0].size == 1
    return is_repeated_number or isinstance(node.primitive, Reshape | Identity)


def _fits_one_kernel(rule: Block) -> bool:
    """Whether the rule only does element-wise work and reductions, on whole rows and on single numbers."""
    sizes = {x.size for x in (*rule.nodes, *rule.parameters)} - {1}
    kinds_fit = all(not x.inputs or _is_relabelling(x) or isinstance(x.primitive, Map | Reduce) for x in rule.nodes)
    return kinds_fit and len(sizes) <= 1 and 0 not in sizes


def _chain(rule: Block, operands: Sequence[Operand]) -> Chain:
    numbers = {x: i for i, x in enumerate(rule.parameters)}
    steps: list[Step] = []
    for node in rule.nodes:
        if isinstance(node.primitive, Map | Reduce):
            function = node.primitive.function if isinstance(node.primitive, Map) else node.primitive.kind
            numbers[node] = len(operands) + len(steps)
            steps.append(Step(function, node.dtype, tuple(numbers[x] for x in node.inputs)))
        elif node.inputs:
            numbers[node] = numbers[node.inputs[0]]
    return Chain(
        tuple(operands), tuple(steps), tuple(Store(numbers[x], operands[i]) for i, x in enumerate(rule.outputs))
    )


def _emit_one_kernel(e: Emitter, node: Tensor, update: RowRule, tables: Sequence[Strided]) -> None:
    rule, indices = update.rule, e.dense(node.inputs[0])
    sources, lookups = node.inputs[1 : 1 + len(rule.parameters)], list(node.inputs[1 + len(rule.parameters) :])
    columns = max(x.size for x in (*rule.nodes, *rule.parameters))
    arguments: dict[str, Any] = {"indices": indices.address, "count": indices.size, "rows": tables[0].shape[0]}
    operands, lookup_types = [], list[np.dtype | None]([None] * len(sources))
    for i, (x, row) in enumerate(zip(sources, rule.parameters, strict=True)):
        is_wide, stride = row.size > 1, 0
        if i < len(tables):
            place, stride = tables[i], row.size
        elif i < len(tables) + len(update.looked_up):
            place = as_matrix(e, x)
            stride = place.strides[0]
            if update.looked_up[i - len(tables)]:
                lookup = e.dense(lookups.pop(0))
                lookup_types[i] = lookup.dtype
                zeros = e.program.constant(np.zeros(columns, np.int64))
                arguments |= {f"in{i}.indices": lookup.address, f"in{i}.rows": x.shape[0], "zeros": zeros.address}
        elif e.place(x).buffer is not None and not any(e.place(x).strides):
            place, is_wide = e.place(x), False
        else:
            place = e.dense(x)
        operands.append(Operand(x.dtype, Access.VECTOR if is_wide else Access.REPEATED))
        arguments |= {f"in{i}": place.address, f"in{i}.0": stride}
    chain = _chain(rule, operands)
    cycles = indices.size * len(tables) * (CYCLES_PER_MISS + columns / 2) if columns > 1 else 0
    units = e.program.shares(cycles)
    e.program.emit(
        UpdateRowsInPlace(chain, indices.dtype, tuple(lookup_types)),
        {**arguments, "columns": columns, "units": units},
        units,
        cycles,
        flops=indices.size * columns * len(chain.steps),
        traffic=2 * indices.size * sum(x.size * x.dtype.itemsize for x in rule.outputs),
    )


def _emit_loop_over_indices(e: Emitter, node: Tensor, update: RowRule, tables: Sequence[Strided]) -> None:
    """Any other rule runs as a loop on the tape: gather the rows, apply it, and put them back."""
    program, rule = e.program, update.rule
    cursor, is_done = program.temporary((), np.dtype(np.int64)), program.temporary((), np.dtype(bool))
    places = [cursor, e.place(node.inputs[0]), *tables, *map(e.place, node.inputs[1 + len(tables) :])]
    bindings = {g.placeholder(str(i), place.shape, place.dtype): place for i, place in enumerate(places)}
    position, indices, *sources = bindings
    index = g.where(position < indices.size, g.gather(indices, position), -1)  # Even no ids at all get one trip.
    lookups = iter(sources[len(rule.parameters) :])
    picks = [index] * len(tables) + [g.gather(next(lookups), position) if via else position for via in update.looked_up]
    rows = [g.gather(source, pick) for source, pick in zip(sources, picks, strict=False)]
    updated = rule.inline([*rows, *sources[len(rows) : len(rule.parameters)]])
    writes = [(g.scatter(x, index, row, "set"), table) for x, row, table in zip(sources, updated, tables, strict=False)]

    emit_copy(program, program.constant(np.array(0, np.int64)), cursor)
    top = len(program.rows)
    emit_graph(program, bindings, [*writes, (position + 1, cursor), (position + 1 >= indices.size, is_done)])
    program.emit(SignalUnlessAll(), {"flags": is_done.address, "count": 1}).on_signal = program.rows[top]
