"""A nested net run over the steps of sequences, and the units of LSTM and GRU cells."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.checks import integers, require_floats, require_rank, require_shape, sized
from netbuilder.ops.control import Blobs, inputs_with_gradient, run_nested
from netbuilder.ops.registry import OpContext, operator
from netbuilder.proto.caffe2_pb2 import NetDef

BLOB_ARGUMENTS = ("alias_dst", "alias_src", "link_external", "link_internal", "recurrent_states", "timestep")
"""The arguments of RecurrentNetwork that name blobs."""

# Gradients are derived for all outputs, and the compiler decides what to store.
_BACKWARD_HINTS = (
    *("backward_link_external", "backward_link_internal", "backward_link_offset", "backward_step_net"),
    *("enable_rnn_executor", "no_gradient", "outputs_with_grads", "param", "param_grads"),
    *("recompute_blobs_on_backward", "rnn_executor.max_cuda_streams", "rnn_executor.num_threads"),
)


@dataclass(frozen=True)
class _State:
    """A blob that the step net reads as `before` and writes as `after`. The input at `place` is its first value."""

    before: str
    after: str
    place: int


class _Wiring:
    """Caffe2's description of a recurrence, by links and aliases, resolved to inputs and names in the step net."""

    def __init__(self, op: OpContext, arguments: dict[str, Any]) -> None:
        def rows(*names: str) -> list[tuple[Any, ...]]:
            columns = [arguments.get(name, ()) for name in names]
            if len(set(map(len, columns))) > 1:
                raise ArgumentError(f"The arguments {', '.join(names)} must have one length.")
            return list(zip(*columns, strict=True))

        links = rows("link_internal", "link_external", "link_offset")
        inner = {(external, offset): internal for internal, external, offset in links}
        states = dict(rows("recurrent_states", "initial_recurrent_state_ids"))
        for name, place in states.items():
            if (name, 0) not in inner or (name, 1) not in inner or not 0 <= place < len(op.inputs):
                raise ArgumentError(f"The state {name!r} needs a first value, and links at the offsets 0 and 1.")
        self.states = [_State(inner[name, 0], inner[name, 1], place) for name, place in states.items()]
        self.sequences: dict[str, int] = {}
        for internal, external, offset in links:
            if offset not in ((0, 1) if external in states else (0,)) or external not in (*states, *op.inputs):
                raise ArgumentError(f"{internal!r} is linked to {external!r}, which is neither a state nor an input.")
            if external not in states:
                self.sequences[internal] = op.inputs.index(external)
        aliases = rows("alias_src", "alias_offset")
        if not self.sequences or any(name not in states or offset not in (1, -1) for name, offset in aliases):
            raise ArgumentError("It needs a sequence, and each output must be all steps of a state, or the last one.")
        self.outputs = [(list(states).index(name), offset == 1) for name, offset in aliases]
        """For each output, its state, and whether it holds all steps."""
        self.updated = [_State(name, name, op.inputs.index(name)) for name in op.outputs[len(aliases) + 1 :]]
        """Outer blobs that each step overwrites, such as running statistics."""


def _first_state(x: Any, batch: int, name: str) -> tuple[int, ...]:
    """The shape that a step sees: one row of time, the batch, and the features."""
    if not x.ndim or (x.ndim > 1 and x.shape[-2] not in (1, batch)) or x.shape[:-2] not in ((), (1,)):
        raise ShapeError(f"The first state {name!r} must be (D,), ({batch}, D) or (1, {batch}, D), not {x.shape}.")
    return 1, batch, x.shape[-1]


def _gradient(
    inputs: Sequence[Any], outputs: Sequence[Any], seeds: Sequence[Any], *, op: OpContext, **arguments: Any
) -> list[Any]:
    """On the host: the gradient through time, from the runs that the forward operator made."""
    wiring = _Wiring(op, arguments)
    found = [np.zeros_like(x) for x in inputs]
    by_state = [
        (wiring.states[state], whole, seed) for (state, whole), seed in zip(wiring.outputs, seeds, strict=False)
    ]
    states, flowing = wiring.states + wiring.updated, [(s, seed) for s, whole, seed in by_state if not whole]
    flowing += zip(wiring.updated, seeds[len(wiring.outputs) + 1 :], strict=True)
    for t, pull_back in reversed(list(enumerate(op.pullbacks))):
        after: Blobs = {}
        for state, seed in flowing + [(state, seed[t : t + 1]) for state, whole, seed in by_state if whole]:
            after[state.after] = after.get(state.after, 0) + seed
        before = pull_back(after)
        flowing = [(state, before.pop(state.before)) for state in states if state.before in before]
        for name, gradient in before.items():
            if name in wiring.sequences:
                found[wiring.sequences[name]][t : t + 1] += gradient
            elif name in op.inputs:
                found[op.inputs.index(name)] += gradient
    for state, gradient in flowing:
        first = found[state.place]
        first += gradient.reshape(first.shape) if gradient.size == first.size else gradient.sum((0, 1))
    return found


@operator(
    "RecurrentNetwork",
    differentiable=inputs_with_gradient,
    gradient=_gradient,
    ignored=_BACKWARD_HINTS,
    refused=("link_window",),
)
def recurrent_network(
    sequence: Tensor,
    *others: Tensor,
    step_net: NetDef,
    recurrent_states: Sequence[str],
    initial_recurrent_state_ids: Sequence[int],
    link_internal: Sequence[str],
    link_external: Sequence[str],
    link_offset: Sequence[int],
    alias_src: Sequence[str],
    alias_offset: Sequence[int],
    alias_dst: Sequence[str] = (),
    timestep: str = "timestep",
    op: OpContext,
) -> list[Tensor]:
    """Runs `step_net` on each step of sequences of the shape (time, batch, ...), and gives the states that it went by.

    Record it with `recurrent.recurrent_net`, or through `rnn_cell`.
    """
    wiring, inputs = _Wiring(op, locals()), [sequence, *others]
    sequences = [inputs[place] for place in wiring.sequences.values()]
    for x in sequences:
        require_rank(x, "A sequence, of (time, batch, ...),", 2)
        require_shape(x, "Each sequence", sequences[0].shape[:1] + x.shape[1:])
    length, batch = sequences[0].shape[:2]
    library: Any = np if op.on_host else g
    first = [
        library.broadcast_to(inputs[s.place], _first_state(inputs[s.place], batch, op.inputs[s.place]))
        for s in wiring.states
    ] + [inputs[s.place] for s in wiring.updated]
    states, count = wiring.states + wiring.updated, len(wiring.states)

    def step(*values: Tensor) -> list[Tensor]:
        names = [*(state.before for state in states), *wiring.sequences, timestep]
        blobs = dict(zip([*op.inputs, *names], [*inputs, *values], strict=True))
        blobs = run_nested(op, step_net, blobs, iteration=values[-1])
        for state, before in zip(states, values, strict=False):
            if state.after not in blobs:
                raise ArgumentError(f"The step net does not write the state {state.after!r}.")
            require_shape(blobs[state.after], f"The state {state.after!r}, like {state.before!r},", before.shape)
        after = [blobs[state.after] for state in states]
        return after + [x[0] for x in after[:count]]

    rows = [x[:, None] for x in (*sequences, library.arange(length, dtype=np.int32))]
    last, histories = _scan_on_host(step, first, rows, count) if op.on_host else g.scan(step, first, rows)
    no_workspaces = library.full((), 0, np.int32)
    return [*((histories if whole else last)[state] for state, whole in wiring.outputs), no_workspaces, *last[count:]]


def _scan_on_host(step: Any, state: list[Any], sequences: list[Any], count: int) -> tuple[list[Any], list[Any]]:
    histories = [np.empty((len(sequences[0]), *x.shape[1:]), x.dtype) for x in state[:count]]
    for t, rows in enumerate(zip(*sequences, strict=True)):
        state = step(*state, *rows)[: len(state)]
        for history, x in zip(histories, state, strict=False):
            history[t] = x[0]
    return state, histories


def _gates(gates: Tensor, count: int, hidden: Tensor) -> list[Tensor]:
    require_rank(hidden, "A state, of (1, batch, features),", 3, 3)
    require_floats(hidden, "A state")
    width = hidden.shape[2]
    require_shape(gates, f"The {count} gates", (*hidden.shape[:2], count * width))
    return g.split(gates, [width] * count, axis=2)


def _within_lengths(
    updated: Sequence[Tensor], before: Sequence[Tensor], timing: Sequence[Tensor], has_lengths: bool, drop: bool
) -> list[Tensor]:
    """The updated states, except in the rows whose sequences have ended."""
    if len(timing) != 1 + has_lengths:
        wanted = "the lengths and the timestep" if has_lengths else "the timestep alone"
        raise ArgumentError(f"With sequence_lengths={has_lengths}, the gates are followed by {wanted}.")
    if not has_lengths:
        return list(updated)
    lengths = sized(integers(timing[0], "The lengths"), "The lengths, one for each row,", before[0].shape[1], 1)
    goes_on = sized(integers(timing[1], "The timestep"), "The timestep").astype(lengths.dtype) < lengths
    return [g.where(goes_on, new, 0 if drop else old) for new, old in zip(updated, before, strict=True)]


@operator("LSTMUnit", outputs=2, differentiable=(0, 1, 2))
def lstm_unit(
    hidden: Tensor,
    cell: Tensor,
    gates: Tensor,
    *lengths_and_timestep: Tensor,
    forget_bias: float = 0.0,
    drop_states: bool = False,
    sequence_lengths: bool = True,
) -> list[Tensor]:
    """The next hidden and cell states, from gates in the order input, forget, output, candidate.

    After the end of its sequence a row keeps its states, or with `drop_states` holds zeros.
    """
    require_shape(cell, "The cell state, like the hidden one,", hidden.shape)
    write, forget, read, candidate = _gates(gates, 4, hidden)
    new_cell = g.sigmoid(forget + forget_bias) * cell + g.sigmoid(write) * g.tanh(candidate)
    updated = [g.sigmoid(read) * g.tanh(new_cell), new_cell]
    return _within_lengths(updated, [hidden, cell], lengths_and_timestep, sequence_lengths, drop_states)


@operator("GRUUnit", differentiable=(0, 1), ignored=("forget_bias",))
def gru_unit(
    hidden: Tensor,
    gates: Tensor,
    *lengths_and_timestep: Tensor,
    drop_states: bool = False,
    sequence_lengths: bool = True,
) -> list[Tensor]:
    """The next hidden state, from gates in the order reset, update, candidate. The reset gate has been applied.

    After the end of its sequence a row keeps its state, or with `drop_states` holds zeros.
    """
    _, update, candidate = _gates(gates, 3, hidden)
    kept = g.sigmoid(update)
    updated = kept * hidden + (1 - kept) * g.tanh(candidate)
    return _within_lengths([updated], [hidden], lengths_and_timestep, sequence_lengths, drop_states)
