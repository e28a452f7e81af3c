"""One view of what compression works on: a trainer, or a model whose parameters are in the workspace."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from netbuilder import execution as ex
from netbuilder import workspace
from netbuilder.compression.folding import FoldedNet, fold
from netbuilder.compression.links import Link, links_in
from netbuilder.errors import ArgumentError, DataError
from netbuilder.model_helper import ModelHelper
from netbuilder.training.feeding.inputs import Input, find_inputs
from netbuilder.training.feeding.tables import Dataset, columns_of, is_stream, is_table, row_columns
from netbuilder.training.net import TrainedNet
from netbuilder.training.step.definition import NetDefinition, names_of

Model = TrainedNet | ModelHelper
Data = Any
Outputs = Any

_PROBE_ROWS = 4


class Subject:
    def __init__(self, model: Model, may_initialize: bool = False) -> None:
        if not isinstance(model, TrainedNet | ModelHelper):
            raise ArgumentError(f"Expected a Trainer or a ModelHelper, but got {model!r:.60}.")
        self.model, self._may_initialize = model, may_initialize
        self.recipe = model._definition if isinstance(model, TrainedNet) else NetDefinition(list(model.net.Proto().op))

    @functools.cached_property
    def steps(self) -> list[ex.Instruction]:
        """The forward and the backward pass."""
        return [*self.recipe.phases.forward, *self.recipe.phases.backward]

    @functools.cached_property
    def links(self) -> list[Link]:
        return links_in(self.steps)

    @functools.cached_property
    def _held(self) -> list[str]:
        if isinstance(self.model, TrainedNet):
            return [name for name in self.model._state.names if name in self.model._state.memory]
        filled = {name for op in self.model.param_init_net.Proto().op for name in op.output}
        filled.update(map(str, self.model.GetAllParams("")))
        return [name for name in ex.free_inputs(self.steps) if name in filled]

    def read(self, names: Iterable[str] | None = None) -> dict[str, np.ndarray]:
        """Copies of these arrays, or of all that the two passes read."""
        if names is None:
            read = set(ex.free_inputs(self.steps))
            names = [name for name in self._held if name in read]
        if isinstance(self.model, ModelHelper):
            if self._may_initialize and not any(map(workspace.HasBlob, self._held)):
                return ex.initial_values(self.model.param_init_net.Proto().op, seed=0)
            return {name: workspace.FetchBlob(name) for name in names}
        with self.model._state.lock:
            return {name: self.model._state.copy_of(name) for name in names}

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        if isinstance(self.model, TrainedNet):
            self.model.set_params(arrays)
        else:
            for name, array in arrays.items():
                workspace.FeedBlob(name, array)

    @functools.cached_property
    def _inputs(self) -> dict[str, Input]:
        if isinstance(self.model, TrainedNet):
            return self.model._inputs
        return find_inputs(self.recipe.forward_instructions, self._held, np.dtype(np.float32))

    def batch(self, data: Data, rows: int | None = None, needed: Iterable[str] | None = None) -> dict[str, np.ndarray]:
        """The first `rows` of the inputs, in the types that the net takes. By default, of all that `data` has."""
        data = data() if callable(data) else data
        data = next(iter(data), None) if is_stream(data) else data
        if needed is None:
            needed = [str(key) for key in data] if is_table(data) else self._inputs
        wanted = set(needed)
        columns = columns_of(data, {name: x for name, x in self._inputs.items() if name in wanted}, self._inputs)
        counts = {len(array) for array in row_columns(columns, self._inputs).values()}
        if 0 in counts:
            raise DataError("The data is empty. Give a few rows of each input.")
        if rows is not None and len(counts) == 1:
            columns = Dataset(columns, self._inputs).take(slice(rows))
        return {name: array.astype(self._inputs[name].target(array.dtype)) for name, array in columns.items()}

    def folded(self, outputs: Outputs, data: Data | None) -> tuple[FoldedNet, dict[str, np.ndarray]]:
        """The net that predicts `outputs`, or all that it can from `data`; and a batch for it."""
        data = self._stand_in() if data is None else data
        if outputs is None:
            data = self.batch(data, _PROBE_ROWS)
            outputs = (
                _ends(self.recipe.forward_instructions, {*self._held, *data})
                or self.recipe.forward_instructions[0].outputs
            )
        names = [self.recipe.require_blob(name, "an output") for name in names_of(outputs)]
        if not names:
            raise ArgumentError('Name at least one output, such as "softmax".')
        if isinstance(self.model, TrainedNet):
            operators, arrays = self.model.forward_net(names)
        else:
            operators, arrays = self.recipe.operators_for(names)[0], self.read()
        net = fold(operators, arrays, names)
        return net, self.batch(data, _PROBE_ROWS, ex.free_inputs(net.steps()))

    def _stand_in(self) -> dict[str, np.ndarray]:
        """Zeros in the shapes that the inputs last had, although not all in the same call."""
        seen = self.model.input_types if isinstance(self.model, TrainedNet) else {}
        if not seen or any(blob.lengths for blob in self._inputs.values()):
            raise ArgumentError("The shapes of the inputs are not known. Pass data= a few rows of each.")
        rows = min((shape[0] for shape, _ in seen.values() if shape), default=1)
        return {
            name: np.broadcast_to(np.zeros((), dtype), (rows, *shape[1:]) if shape else ())
            for name, (shape, dtype) in seen.items()
            if name in self._inputs
        }


def _ends(steps: Sequence[ex.Instruction], known: set[str]) -> list[str]:
    """The results that can be computed from `known`, and that nothing computable reads."""
    ends: dict[str, None] = {}
    for step in steps:
        if step.outputs and known.issuperset(step.inputs):
            known.update(step.outputs)
            for name in step.inputs:
                ends.pop(name, None)
            ends[step.outputs[0]] = None
    return list(ends)
