"""The basic cell, and the LSTM cell with its variants."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from netbuilder import brew, core
from netbuilder.brew.layer import constant, parameter
from netbuilder.core import BlobReference
from netbuilder.errors import ModelError
from netbuilder.model_helper import ModelHelper
from netbuilder.rnn_cell.base import RNNCell, StateInitializer, States


class LSTMInitializer(StateInitializer):
    """The parameters `initial_hidden_state` and `initial_cell_state`."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__(hidden_size, ("hidden", "cell"))


class GatedCell(RNNCell):
    """A cell whose input is projected to all its gates by the layer `i2h`.

    Args:
        forget_bias: Added to an LSTM's forget gate. The other cells have none.
        memory_optimization: Changes nothing: the compiler decides what to store.
        drop_states: After the end of its sequence a row's states are zeros, and not its last ones.
    """

    _gates = 1
    _states: tuple[str, ...] = ("hidden",)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        forget_bias: float = 0.0,
        memory_optimization: bool = False,
        drop_states: bool = False,
        initializer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(initializer=initializer or StateInitializer(hidden_size, self._states), **kwargs)
        self.input_size, self.hidden_size, self.gates_size = input_size, hidden_size, self._gates * hidden_size
        self.forget_bias, self.drop_states = float(forget_bias), drop_states
        self.memory_optimization = memory_optimization

    def prepare_input(self, model: ModelHelper, input_blob: Any) -> BlobReference:
        return brew.fc(model, input_blob, self.scope("i2h"), self.input_size, self.gates_size, axis=2)

    def get_state_names_override(self) -> Sequence[str]:
        return [name + "_t" for name in self._states]

    def get_output_dim(self) -> int:
        return self.hidden_size

    def get_input_params(self) -> dict[str, str]:
        return {"weights": self.scope("i2h_w"), "biases": self.scope("i2h_b")}

    def get_recurrent_params(self) -> dict[str, str]:
        return {"weights": self.scope("gates_t_w"), "biases": self.scope("gates_t_b")}

    def _from_hidden(self, model: ModelHelper, hidden: BlobReference, name: str, width: int) -> BlobReference:
        return brew.fc(model, hidden, self.scope(name), self.hidden_size, width, axis=2)

    def _summed_gates(self, model: ModelHelper, input_t: Any, hidden: BlobReference) -> BlobReference:
        gates = self._from_hidden(model, hidden, "gates_t", self.gates_size)
        return brew.sum(model, [gates, input_t], gates)

    def _unit(self, unit: Any, inputs: list[Any], seq_lengths: Any, timestep: Any, outputs: Sequence[str]) -> Any:
        return unit(
            [*inputs, timestep] if seq_lengths is None else [*inputs, seq_lengths, timestep],
            [self.scope(name) for name in outputs],
            forget_bias=self.forget_bias,
            drop_states=self.drop_states,
            sequence_lengths=seq_lengths is not None,
        )


class BasicRNNCell(GatedCell):
    """`hidden = activation(i2h(x) + gates_t(hidden))`, with the activation "tanh" or "relu"."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        forget_bias: float = 0.0,
        memory_optimization: bool = False,
        drop_states: bool = False,
        initializer: Any = None,
        activation: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_size, hidden_size, forget_bias, memory_optimization, drop_states, initializer, **kwargs)
        if activation not in ("tanh", "relu"):
            raise ModelError(f'BasicRNNCell needs activation="tanh" or "relu", not {activation!r}.')
        self.activation = activation

    def apply_override(
        self,
        model: ModelHelper,
        input_t: Any,
        seq_lengths: Any,
        states: States,
        timestep: Any,
        extra_inputs: Any = None,
    ) -> States:
        net, activate = model.net, brew.tanh if self.activation == "tanh" else brew.relu
        hidden = activate(model, self._summed_gates(model, input_t, states[0]), self.scope("hidden_t"))
        if seq_lengths is None:
            return [hidden]
        lengths = net.Cast(seq_lengths, self.scope("lengths"), to=core.DataType.INT32)
        goes_on = net.GT([lengths, timestep], self.scope("goes_on"))
        ended = net.ConstantFill(hidden, self.scope("zeros"), value=0.0) if self.drop_states else states[0]
        rows = [net.Squeeze(x, self.scope(f"rows_{i}"), dims=[0]) for i, x in enumerate((hidden, ended))]
        chosen = net.Conditional([goes_on, *rows], self.scope("chosen"))
        return [net.ExpandDims(chosen, self.scope("hidden_valid" if self.drop_states else "hidden_t"), dims=[0])]


class LSTMCell(GatedCell):
    """An LSTM without peepholes. Its gates are in the order input, forget, output, candidate."""

    _gates = 4
    _states = ("hidden", "cell")
    _outputs = ("hidden_state", "cell_state")
    _is_normalized = False

    def apply_override(
        self,
        model: ModelHelper,
        input_t: Any,
        seq_lengths: Any,
        states: States,
        timestep: Any,
        extra_inputs: Any = None,
    ) -> States:
        gates = self._summed_gates(model, input_t, states[0])
        if self._is_normalized:
            gates = brew.layer_norm(model, gates, self.scope("gates_t_norm"), self.gates_size, axis=-1)[0]
        return self._unit(model.net.LSTMUnit, [*states, gates], seq_lengths, timestep, self._outputs)


class LayerNormLSTMCell(LSTMCell):
    """An LSTM whose gates are normalized together."""

    _outputs = ("hidden_t", "cell_t")
    _is_normalized = True


class MILSTMCell(LSTMCell):
    """An LSTM with multiplicative integration: the gates are `(alpha * x + beta1) * h + beta2 * x + b`."""

    _outputs = ("hidden_t_intermediate", "cell_t")

    def get_recurrent_params(self) -> dict[str, str]:
        return {"weights": self.scope("prev_t_w"), "biases": self.scope("prev_t_b")}

    def _summed_gates(self, model: ModelHelper, input_t: Any, hidden: BlobReference) -> BlobReference:
        net, projected = model.net, self._from_hidden(model, hidden, "prev_t", self.gates_size)
        alpha, beta1, beta2, b = (
            parameter(model, self.scope(name), [self.gates_size], [], constant(name != "b"))
            for name in ("alpha", "beta1", "beta2", "b")
        )
        factor = net.ElementwiseLinear([input_t, alpha, beta1], self.scope("factor_t"), axis=2)
        offset = net.ElementwiseLinear([input_t, beta2, b], self.scope("offset_t"), axis=2)
        return brew.sum(model, [net.Mul([factor, projected], self.scope("product_t")), offset], self.scope("gates_t"))


class LayerNormMILSTMCell(MILSTMCell):
    """An LSTM with multiplicative integration whose gates are normalized together."""

    _is_normalized = True
