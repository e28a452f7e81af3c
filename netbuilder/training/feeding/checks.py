"""Checks of the user's values on the host, which can name the row as the user numbers it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.compiler import Memory, Plan, compile_plan
from netbuilder.errors import DataError, ShapeError
from netbuilder.execution.plans import ShapedGraph
from netbuilder.graph.guards import Check
from netbuilder.graph.sources import Placeholder
from netbuilder.graph.tensor import toposort
from netbuilder.training.feeding.inputs import Input, Kind, exact_limit
from netbuilder.training.feeding.sequences import Sequences
from netbuilder.training.feeding.tables import Columns, Dataset, Inputs, count_rows, row_columns, stand_ins

_SCAN_ELEMENTS = 1 << 17  # The second pass over a piece finds it in the cache.
_CHECK_ELEMENTS = 1 << 22
_WORTH_COMPILING = 1 << 17

_serials = itertools.count()

RowNumbers = int | np.ndarray
"""Which of the user's rows a batch holds: the number of its first, or that of each."""


def scan(blob: Input, array: np.ndarray, rows: RowNumbers = 0) -> None:
    """Refuse NaN, infinity, and any float that the cast to the net's type would turn into something else."""
    if array.dtype.kind != "f" or not array.size or not blob.finite:
        return
    array, target = np.atleast_1d(array), blob.target(array.dtype)
    is_index = target.kind != "f"
    limit = exact_limit(array.dtype) - 1 if is_index else float(np.finfo(target).max)
    stride = max(1, _SCAN_ELEMENTS * len(array) // array.size)
    for start in range(0, len(array), stride):
        piece = array[start : start + stride]
        fits = -limit <= float(piece.min()) and float(piece.max()) <= limit
        if fits and not (is_index and (piece != np.floor(piece)).any()):
            continue
        ok = (np.abs(piece.astype(np.float64)) <= limit) & ((piece == np.floor(piece)) | (not is_index))
        first, *within = (int(i) for i in np.unravel_index(np.argmin(ok), ok.shape))
        value = piece[(first, *within)]
        place = (f"entry {start + first}" if blob.is_flat(array) else f"row {_number(start + first, rows)}") + (
            f", at {within}" if within else ""
        )
        raise DataError(f"{blob.name!r} has {_describe(value, place, target)} {blob.reader or 'The net'} reads it.")


def _scan_sequences(blob: Input, sequences: Sequences) -> None:
    scan(blob, sequences.fill)
    try:
        scan(blob, sequences.values)
    except DataError:
        for row in range(len(sequences)):  # Finds it again, in the user's numbering.
            scan(blob, sequences[row : row + 1], row)
        raise


def _describe(value: Any, place: str, target: np.dtype) -> str:
    if not np.isfinite(value):
        return f"{'NaN' if np.isnan(value) else f'an infinity ({value})'} in {place}. Fill it in, or drop the row."
    if target.kind == "f":
        return f"{value!s} in {place}, which is infinite as {target}. Scale the data."
    if value != np.floor(value):
        return f"{value!s} in {place}, but labels, indices and lengths are whole numbers."
    return f"{value!s} in {place}, where {value.dtype} no longer tells whole numbers apart. Pass integers."


def _number(position: int, rows: RowNumbers) -> int:
    return rows + position if isinstance(rows, int) else int(rows[position])


def locate(error: g.CheckError, columns: Columns, inputs: Inputs, rows: RowNumbers = 0) -> Exception:
    """An operator's complaint about a label or an index, with the user's row where that value can be found."""
    if not error.index or isinstance(error.value, bool):
        return error
    message, position = str(error), f"at position {error.index[0] if len(error.index) == 1 else error.index}"
    holders = [name for name, x in columns.items() if inputs[name].kind is Kind.INDEX and x.ndim and error.value in x]
    if len(holders := [name for name in holders if f"{name!r} has" in message] or holders) == 1:
        name = holders[0]
        first = int(np.argwhere(columns[name] == error.value)[0][0])
        place = f"in row {_row_of(name, first, columns, inputs, rows)} of {name!r}"
        return DataError(message.replace(position, place) if position in message else f"{message} It is {place}.")
    return error


def _row_of(name: str, position: int, columns: Columns, inputs: Inputs, rows: RowNumbers) -> int:
    if inputs[name].is_flat(columns[name]):
        if (lengths := inputs[name].lengths) is not None:
            position = int(np.searchsorted(np.cumsum(columns[lengths]), position, side="right"))
        else:
            position = position * count_rows(row_columns(columns, inputs)) // len(columns[name])
    return _number(position, rows)


class DataChecker:
    """Runs those of a net's own checks that need only the data over a whole data set, before any step is taken."""

    def __init__(
        self, instructions: Sequence[ex.Instruction], inputs: Inputs, store: ex.Store, threads: int | None
    ) -> None:
        self.instructions, self.inputs, self.store, self.threads = instructions, inputs, store, threads
        self._name = f"checker {next(_serials)}"

    def check(self, data: Dataset, batch_size: int, unscanned: Collection[str] = ()) -> None:
        """Raise for the first fault. The caller answers for scanning the `unscanned` inputs."""
        for name, array in data.columns.items():
            if name in data.sequences:
                _scan_sequences(self.inputs[name], data.sequences[name])
            elif name not in unscanned:
                scan(self.inputs[name], array)
        width = sum(math.prod(x.shape[1:]) for name, x in data.columns.items() if self.inputs[name].kind is Kind.INDEX)
        stride = data.rows if data.bags else max(batch_size, _CHECK_ELEMENTS // max(width, 1))
        try:
            self._check(data, stride)
        except ShapeError:  # The net may insist on its batch size; if not, the error should show the batch's shapes.
            self._check(data, batch_size)

    def _check(self, data: Dataset, stride: int) -> None:
        for start in range(0, data.rows, stride):
            batch = (
                data.columns if stride >= data.rows and not data.sequences else data.take(slice(start, start + stride))
            )
            plan = self._plan_for(batch)
            names = [node.primitive.name for node in plan.nodes if isinstance(node.primitive, Placeholder)]
            for name in names:
                plan.memory.borrow(name, batch[name])
            try:
                with ex.explained():
                    plan.run()
            except g.CheckError as error:
                if error.is_static:
                    with ex.naming_limits(self.instructions, self._blobs(batch), ex.Mode(training=False), list(batch)):
                        raise
                raise locate(error, batch, self.inputs, start) from None
            finally:
                for name in names:
                    del plan.memory[name]

    def _plan_for(self, batch: Columns) -> Plan:
        """A plan that does nothing but check."""
        key = (self._name, *((array.shape, array.dtype) for array in batch.values()))
        if (shaped := self.store.plans.get(key)) and shaped.plan:
            return shaped.plan
        results = {"\0checked": self._trace(batch)}
        nodes = toposort(results.values())
        size = sum(node.size for node in nodes if isinstance(node.primitive, Placeholder))
        plan = compile_plan(results, Memory(), self.threads, engine="reference" if size < _WORTH_COMPILING else None)
        if size <= _CHECK_ELEMENTS:  # A plan keeps its arena.
            self.store.plans.add(key, ShapedGraph(results, len(nodes), plan=plan))
        return plan

    def _blobs(self, batch: Columns) -> dict[str, g.Tensor]:
        return stand_ins(self.instructions, self.store.memory, self.inputs, batch)

    def _trace(self, batch: Columns) -> g.Tensor:
        blobs = self._blobs(batch)
        with ex.naming_limits(self.instructions, blobs, mode := ex.Mode(training=False, declared={}), list(batch)):
            traced = ex.tracing(self.instructions, blobs, mode)
            results = [x for _, _, written in traced for x in (written or {}).values()]

        # Each check is cut loose from the value that it guards, which may be a whole layer.
        needs_state: set[g.Tensor] = set()
        token = g.constant(0.0)
        for node in toposort(results):
            is_state = isinstance(node.primitive, Placeholder) and node.primitive.name not in batch
            if is_state or not needs_state.isdisjoint(node.inputs):
                needs_state.add(node)
            if isinstance(node.primitive, Check) and needs_state.isdisjoint(node.inputs[1:]):
                with g.origin(node.origin):
                    token = g.check(token, node.inputs[1], node.primitive.message, node.inputs[2])
        return token
