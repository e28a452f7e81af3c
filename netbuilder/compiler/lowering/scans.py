"""Checks, sorting, running sums and the other primitives that walk an array in order."""

from __future__ import annotations

import math

from netbuilder.compiler.emitter import Emitter, lowers
from netbuilder.graph.guards import Check
from netbuilder.graph.indexing import FirstOccurrence, SegmentIds
from netbuilder.graph.ordering import ArgSort, CumSum
from netbuilder.graph.sizes import derive
from netbuilder.graph.tensor import Tensor
from netbuilder.kernels import jitted
from netbuilder.kernels.rows import NumberSegments
from netbuilder.kernels.scans import RunningSum, SignalUnlessAll


@lowers(Check, may_fail=True, free_sizes=True)
def _check(e: Emitter, node: Tensor, check: Check) -> None:
    ok, shown = e.dense(node.inputs[0]), e.place(node.inputs[1])
    if shown.buffer is None:
        shown = e.dense(node.inputs[1])
    # Naming `shown` keeps it in the arena until this row has passed.
    row = e.program.emit(SignalUnlessAll(), {"flags": ok.address, "count": ok.size, "shown": shown.address})
    e.program.failures[row] = lambda read: check.failure(node, read(ok), read(shown))


@lowers(ArgSort, free_sizes=True)
def _argsort(e: Emitter, node: Tensor, _: ArgSort) -> None:
    keys, columns = e.dense(node.inputs[0]), node.shape[-1]
    arguments = {"keys": keys.address, "out": e.output(node).address, "columns": columns}
    cycles = 10 * node.size * derive(math.log2, columns + 1)
    e.program.emit(jitted.argsort(keys.dtype), arguments, node.size // columns, cycles, scratch_bytes=4 * columns)


@lowers(CumSum, free_sizes=True)
def _cumsum(e: Emitter, node: Tensor, _: CumSum) -> None:
    arguments = {"source": e.dense(node.inputs[0]).address, "out": e.output(node).address, "columns": node.shape[-1]}
    e.program.emit(RunningSum(node.dtype), arguments, node.size // node.shape[-1], cycles=3 * node.size)


@lowers(FirstOccurrence, free_sizes=True)
def _first_occurrence(e: Emitter, node: Tensor, _: FirstOccurrence) -> None:
    keys, bits = e.dense(node.inputs[0]), derive(int.bit_length, node.size) + 1
    arguments = {"keys": keys.address, "out": e.output(node).address, "count": node.size, "bits": bits}
    e.program.emit(jitted.first_occurrence(keys.dtype), arguments, scratch_bytes=4 << bits)


@lowers(SegmentIds, free_sizes=True)
def _segment_ids(e: Emitter, node: Tensor, _: SegmentIds) -> None:
    lengths = e.dense(node.inputs[0])
    arguments = {"lengths": lengths.address, "segments": lengths.size, "out": e.output(node).address}
    e.program.emit(NumberSegments(lengths.dtype), {**arguments, "total": node.size})
