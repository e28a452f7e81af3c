"""Cells that are made of other cells."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from netbuilder import brew, core, scope
from netbuilder.brew.layer import Blob
from netbuilder.control_ops_util import reference
from netbuilder.core import BlobReference
from netbuilder.errors import ModelError
from netbuilder.model_helper import ModelHelper
from netbuilder.modeling.parameter_sharing import ParameterSharing
from netbuilder.rnn_cell.base import RNNCell, States


class DropoutCell(RNNCell):
    """Another cell with dropout on its output, but not on its states. It needs the keyword `is_test`."""

    def __init__(
        self, internal_cell: RNNCell, dropout_ratio: float | None = None, use_cudnn: bool = False, **kwargs: Any
    ) -> None:
        if "is_test" not in kwargs:
            raise ModelError("DropoutCell needs is_test: False for training. Trainer.predict turns dropout off itself.")
        self.is_test = kwargs.pop("is_test")
        super().__init__(**{"initializer": internal_cell.initializer, **kwargs})
        self.internal_cell, self.dropout_ratio = internal_cell, dropout_ratio
        self._masks = itertools.count()

    def prepare_input(self, model: ModelHelper, input_blob: Any) -> Any:
        return self.internal_cell.prepare_input(model, input_blob)

    def get_state_names(self) -> list[str]:
        return self.internal_cell.get_state_names()

    def get_output_state_index(self) -> int:
        return self.internal_cell.get_output_state_index()

    def get_output_dim(self) -> int:
        return self.internal_cell.get_output_dim()

    def apply_override(self, model: ModelHelper, *args: Any, **kwargs: Any) -> States:
        return self.internal_cell._apply(model, *args, **kwargs)

    def _prepare_output(self, model: ModelHelper, states: States) -> BlobReference:
        return self._dropped(model, self.internal_cell._prepare_output(model, states))

    def _prepare_output_sequence(self, model: ModelHelper, state_outputs: States) -> BlobReference:
        return self._dropped(model, self.internal_cell._prepare_output_sequence(model, state_outputs))

    def _dropped(self, model: ModelHelper, output: BlobReference) -> BlobReference:
        if not self.dropout_ratio or self.forward_only:
            return output
        with core.NameScope(self.name or ""):
            name = f"{output}_with_dropout_mask{next(self._masks)}"
            return brew.dropout(model, output, name, ratio=float(self.dropout_ratio), is_test=self.is_test)


class MultiRNNCellInitializer:
    """The first states of each layer, from its own initializer."""

    def __init__(self, cells: Sequence[RNNCell]) -> None:
        self.cells = cells

    def create_states(self, model: ModelHelper) -> list[BlobReference]:
        states: list[BlobReference] = []
        for layer, cell in enumerate(self.cells):
            with core.NameScope(f"layer_{layer}"):
                states += cell._first_states(model, None)
        return states


class MultiRNNCell(RNNCell):
    """Cells in layers, each of which reads the output of the one before. The states are those of all, in order.

    The layers whose numbers are in `residual_output_layers` add their input to their output.
    """

    def __init__(
        self, cells: Sequence[RNNCell], residual_output_layers: Iterable[int] | None = None, **kwargs: Any
    ) -> None:
        self.cells, self.residual_output_layers = list(cells), list(residual_output_layers or ())
        super().__init__(**{"initializer": MultiRNNCellInitializer(self.cells), **kwargs})
        if not self.cells or any(not 0 < layer < len(self.cells) for layer in self.residual_output_layers):
            raise ModelError("MultiRNNCell needs a cell or more, and only the layers after the first can be residual.")
        self._starts = [0, *itertools.accumulate(len(cell.get_state_names()) for cell in self.cells)]
        lowest = max(layer for layer in range(len(self.cells)) if layer not in self.residual_output_layers)
        self.output_connected_layers = list(range(lowest, len(self.cells)))
        """The layers whose outputs add up to this cell's."""
        self.output_indices = [
            self._starts[i] + self.cells[i].get_output_state_index() for i in self.output_connected_layers
        ]

    def _layer_scope(self, layer: int) -> str:
        return self.scope(f"layer_{layer}")

    def _of_layer(self, blobs: States, layer: int, each: int = 1) -> States:
        return blobs[each * self._starts[layer] : each * self._starts[layer + 1]]

    def prepare_input(self, model: ModelHelper, input_blob: Any) -> Any:
        blob = reference(input_blob)
        with core.NameScope(self.name or ""):
            return self.cells[0].prepare_input(model, blob)

    def get_state_names(self) -> list[str]:
        return [
            f"{self._layer_scope(i)}/{name}" for i, cell in enumerate(self.cells) for name in cell.get_state_names()
        ]

    def get_output_state_index(self) -> int:
        return self.output_indices[-1]

    def get_output_dim(self) -> int:
        return self.cells[-1].get_output_dim()

    def apply_override(
        self,
        model: ModelHelper,
        input_t: Any,
        seq_lengths: Any,
        states: States,
        timestep: Any,
        extra_inputs: Any = None,
    ) -> States:
        after: list[BlobReference] = []
        for layer, cell in enumerate(self.cells):
            with core.NameScope(self._layer_scope(layer)):
                prepared, extra = (cell.prepare_input(model, input_t), None) if layer else (input_t, extra_inputs)
                own = cell._apply(model, prepared, seq_lengths, self._of_layer(states, layer), timestep, extra)
                after += map(reference, own)
                if layer + 1 < len(self.cells):
                    output = cell._prepare_output(model, own)
                    if layer in self.residual_output_layers:
                        output = brew.sum(model, [output, input_t], self.scope(f"residual_output_{layer}"))
                    input_t = output
        return after

    def _prepare_output(self, model: ModelHelper, states: States) -> BlobReference:
        layers = self.output_connected_layers
        outputs = [self.cells[i]._prepare_output(model, self._of_layer(states, i)) for i in layers]
        return outputs[0] if len(outputs) == 1 else brew.sum(model, outputs, self.scope("residual_output"))

    def _prepare_output_sequence(self, model: ModelHelper, state_outputs: States) -> BlobReference:
        layers = self.output_connected_layers
        outputs = [self.cells[i]._prepare_output_sequence(model, self._of_layer(state_outputs, i, 2)) for i in layers]
        return outputs[0] if len(outputs) == 1 else brew.sum(model, outputs, self.scope("residual_output_sequence"))


class UnrolledCell(RNNCell):
    """Records another cell `T` times, under `timestep_0/` and so on, so that each step's blobs can be fetched.

    Its first states must be given, in the shape (1, batch, features). It is no faster than the loop.
    """

    def __init__(self, cell: RNNCell, T: int) -> None:
        super().__init__(cell.name)
        if T < 1:
            raise ModelError(f"UnrolledCell needs one step or more, not {T}.")
        self.cell, self.T = cell, T

    def get_state_names(self) -> list[str]:
        return self.cell.get_state_names()

    def apply_over_sequence(
        self,
        model: ModelHelper,
        inputs: Blob,
        seq_lengths: Blob | None = None,
        initial_states: Sequence[Blob] | None = None,
        outputs_with_grads: Iterable[int] | None = None,
    ) -> tuple[BlobReference, States]:
        states, lengths, net = self._first_states(model, initial_states), reference(seq_lengths), model.net
        prepared = self.cell.prepare_input(model, reference(inputs))
        rows = [BlobReference(f"{prepared}_timestep_{t}", net) for t in range(self.T)]
        net.Split(prepared, rows, axis=0, split=[1] * self.T)
        steps = []
        for t, row in enumerate(rows):
            with ParameterSharing({f"timestep_{t}": ""}), scope.NameScope(f"timestep_{t}"):
                timestep = net.ConstantFill([], "timestep", value=t, shape=[1], dtype=core.DataType.INT32)
                states = self._checked(self.cell._apply(model, row, lengths, states, timestep, None))
            steps.append(states)
        results = []
        for history in zip(*steps, strict=True):
            name = str(history[0]).replace("timestep_0/", "", 1) + "_concat"
            results += [
                net.Concat(history, [BlobReference(name), BlobReference(name + "_info")], axis=0)[0],
                history[-1],
            ]
        return self.cell._prepare_output_sequence(model, results), results
