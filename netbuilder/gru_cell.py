"""The gated recurrent unit: Caffe2's `gru_cell`."""

from __future__ import annotations

from typing import Any

from netbuilder import brew
from netbuilder.errors import ModelError
from netbuilder.model_helper import ModelHelper
from netbuilder.rnn_cell.base import States
from netbuilder.rnn_cell.cells import GatedCell
from netbuilder.rnn_cell.layers import layer_of

__all__ = ["GRU", "GRUCell"]


class GRUCell(GatedCell):
    """A GRU, with gates in the order reset, update, output.

    The reset gate scales the hidden state in front of the output gate's layer, or with `linear_before_reset` what
    that layer gives, as in cuDNN and PyTorch.
    """

    _gates = 3

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        forget_bias: float = 0.0,
        memory_optimization: bool = False,
        drop_states: bool = False,
        linear_before_reset: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_size, hidden_size, forget_bias, memory_optimization, drop_states, **kwargs)
        self.linear_before_reset = linear_before_reset

    def get_recurrent_params(self) -> dict[str, str]:
        raise ModelError(
            "Each gate of a GRU has a layer of its own, so return_params does not apply. See model.params."
        )

    def apply_override(
        self,
        model: ModelHelper,
        input_t: Any,
        seq_lengths: Any,
        states: States,
        timestep: Any,
        extra_inputs: Any = None,
    ) -> States:
        net, name, (hidden,), width = model.net, self.scope, states, self.hidden_size
        inputs = net.Split(input_t, [name("input_t_" + gate) for gate in ("reset", "update", "output")], axis=2)
        reset = self._from_hidden(model, hidden, "reset_gate_t", width)
        update = self._from_hidden(model, hidden, "update_gate_t", width)
        reset, update = brew.sum(model, [reset, inputs[0]], reset), brew.sum(model, [update, inputs[1]], update)
        kept = net.Sigmoid(reset, name("reset_gate_t_sigmoid"))
        if self.linear_before_reset:
            output = net.Mul(
                [kept, self._from_hidden(model, hidden, "output_gate_t", width)], name("output_gate_t_mul")
            )
        else:
            output = self._from_hidden(
                model, net.Mul([kept, hidden], name("modified_hidden_t_prev")), "output_gate_t", width
            )
        output = brew.sum(model, [output, inputs[2]], name("output_gate_t_summed"))
        gates, _ = net.Concat([reset, update, output], [name("gates_t"), name("_gates_t_concat_dims")], axis=2)
        return [self._unit(net.GRUUnit, [hidden, gates], seq_lengths, timestep, ["hidden_t"])]


GRU = layer_of(GRUCell)
