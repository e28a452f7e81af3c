"""Whole recurrent layers in one call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from netbuilder import workspace
from netbuilder.brew.layer import Blob
from netbuilder.errors import ModelError
from netbuilder.model_helper import ModelHelper
from netbuilder.rnn_cell import cells
from netbuilder.rnn_cell.base import RNNCell
from netbuilder.rnn_cell.wrappers import MultiRNNCell, UnrolledCell


def layer_of(cell_class: type[cells.GatedCell]) -> Callable[..., tuple[Any, ...]]:
    """The function that adds one layer of such cells to a model, or several."""

    def add_layers(
        model: ModelHelper,
        input_blob: Blob,
        seq_lengths: Blob | None,
        initial_states: Sequence[Blob] | None,
        dim_in: int,
        dim_out: int | Sequence[int],
        scope: str | None = None,
        outputs_with_grads: Iterable[int] = (0,),
        return_params: bool = False,
        memory_optimization: bool = False,
        forget_bias: float = 0.0,
        forward_only: bool = False,
        drop_states: bool = False,
        return_last_layer_only: bool = True,
        static_rnn_unroll_size: int | None = None,
        **cell_kwargs: Any,
    ) -> tuple[Any, ...]:
        """Add recurrent layers over `input_blob`, of (time, batch, dim_in). Returns each state's steps and last step.

        For an LSTM that is `hidden_all, hidden_last, cell_all, cell_last`. Gradients flow from all of them, so
        `outputs_with_grads`, `memory_optimization` and `forward_only` change nothing.

        Args:
            seq_lengths: The length of each row's sequence, or None if all are whole.
            initial_states: The first states of each layer in turn, of (D,), (batch, D) or (1, batch, D). With None
                they are parameters that start at zero.
            dim_out: The width, or one for each layer.
            scope: The prefix of the blobs and parameters.
            return_params: Also return the names of the parameters, for `InitFromLSTMParams`.
            drop_states: After the end of its sequence a row's states are zeros, and not its last ones.
            return_last_layer_only: Leave out the states of the other layers.
            static_rnn_unroll_size: Record this many steps one by one, in place of a loop.
        """
        widths = list(dim_out) if isinstance(dim_out, Iterable) else [dim_out]
        if return_params and len(widths) != 1:
            raise ModelError("return_params describes a single layer. For several, see model.params.")
        options = {"name": scope if len(widths) == 1 else None, "forward_only": forward_only, **cell_kwargs}
        layers = [
            cell_class(width_in, width, forget_bias, memory_optimization, drop_states, **options)
            for width_in, width in zip([dim_in, *widths], widths, strict=False)
        ]
        cell: RNNCell = layers[0] if len(layers) == 1 else MultiRNNCell(layers, name=scope, forward_only=forward_only)
        if static_rnn_unroll_size is not None:
            cell = UnrolledCell(cell, static_rnn_unroll_size)
        _, states = cell.apply_over_sequence(model, input_blob, seq_lengths, initial_states)
        results: list[Any] = list(
            states[-2 * len(layers[-1].get_state_names()) :] if return_last_layer_only else states
        )
        if return_params:
            results.append({"input": layers[0].get_input_params(), "recurrent": layers[0].get_recurrent_params()})
        return tuple(results)

    add_layers.__name__ = add_layers.__qualname__ = cell_class.__name__.removesuffix("Cell")
    return add_layers


BasicRNN = layer_of(cells.BasicRNNCell)
LSTM = layer_of(cells.LSTMCell)
MILSTM = layer_of(cells.MILSTMCell)
LayerNormLSTM = layer_of(cells.LayerNormLSTMCell)
LayerNormMILSTM = layer_of(cells.LayerNormMILSTMCell)


def GetLSTMParamNames() -> dict[str, list[str]]:
    """The keys under which `InitFromLSTMParams` takes each gate's values."""
    gates = ("input_gate", "forget_gate", "output_gate", "cell")
    return {"weights": [gate + "_w" for gate in gates], "biases": [gate + "_b" for gate in gates]}


def InitFromLSTMParams(lstm_pblobs: Mapping[str, Mapping[str, Blob]], param_values: Mapping[str, Any]) -> None:
    """Overwrite an LSTM's parameters in the workspace, from one array for each gate.

    `lstm_pblobs` comes from `return_params=True`; `param_values["input"]["forget_gate_w"]` is one of the arrays.
    """
    joined = {}
    for source, values in param_values.items():
        for kind, keys in GetLSTMParamNames().items():
            blob = lstm_pblobs[source][kind]
            held, flat = workspace.FetchBlob(blob), np.concatenate([np.ravel(values[key]) for key in keys])
            if flat.size != held.size:
                raise ModelError(f"{str(blob)!r} has the shape {held.shape}, but its gates hold {flat.size} values.")
            joined[blob] = flat.reshape(held.shape).astype(held.dtype)
    for blob, array in joined.items():
        workspace.FeedBlob(blob, array)
