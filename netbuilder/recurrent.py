"""Runs a net over the steps of sequences: what `rnn_cell` is built on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from netbuilder import core
from netbuilder.control_ops_util import places_without_gradient, reads_and_writes, reference
from netbuilder.core import BlobReference, Net
from netbuilder.errors import UsageError

__all__ = ["recurrent_net", "set_rnn_executor_config"]


def recurrent_net(
    net: Net,
    cell_net: Net,
    inputs: Sequence[tuple[Any, Any]],
    initial_cell_inputs: Sequence[tuple[Any, Any]],
    links: Mapping[Any, Any],
    timestep: Any = None,
    scope: str | None = None,
    outputs_with_grads: Iterable[int] = (0,),
    recompute_blobs_on_backward: Any = None,
    forward_only: bool = False,
) -> tuple[BlobReference, ...]:
    """Add to `net` an operator that runs `cell_net` once for each step. Returns each state's steps, then its last one.

    Gradients flow from all outputs, and the compiler decides what to store for them, so `outputs_with_grads`,
    `recompute_blobs_on_backward` and `forward_only` change nothing.

    Args:
        inputs: Pairs of a blob of `cell_net` and the sequence, of (time, batch, ...), whose steps it holds.
        initial_cell_inputs: Pairs of a state that `cell_net` reads and its first value: (D,), (N, D) or (1, N, D).
        links: For each of those states, the blob of `cell_net` that holds its next value.
        timestep: The blob of `cell_net` that holds the number of the step, as int32 of the shape (1,).
        scope: The prefix of the operator's own blobs.
    """
    sequences = {str(inner): str(reference(outer)) for inner, outer in inputs}
    first = {str(inner): str(reference(outer)) for inner, outer in initial_cell_inputs}
    following = {str(before): str(after) for before, after in links.items()}
    reads, writes = reads_and_writes(cell_net)
    if not sequences or not first:
        raise UsageError("A recurrent net needs at least one sequence and one state.")
    for name in first:
        if following.get(name) not in (*reads, *writes):
            raise UsageError(f"`links` must map the state {name!r} to the blob of the cell net that is its next value.")
    step = "timestep" if timestep is None else str(timestep)
    shared = [name for name in reads if name not in sequences and name not in first and name != step]
    read = [*sequences.values(), *first.values(), *shared]
    prefix = scope or net.NextName("recurrent")
    states = [f"{prefix}/{name}_states" for name in first]
    results = [following[name] + suffix for name in first for suffix in ("_all", "_last")]
    written = [*results, core.ScopedName(f"{prefix}/step_workspaces"), *(name for name in shared if name in writes)]
    unshared = len(read) - len(shared)
    outputs = net.RecurrentNetwork(
        list(map(BlobReference, read)),
        list(map(BlobReference, written)),
        alias_src=[state for state in states for _ in range(2)],
        alias_dst=results,
        alias_offset=[1, -1] * len(states),
        recurrent_states=states,
        initial_recurrent_state_ids=list(range(len(sequences), unshared)),
        link_internal=[*(blob for name in first for blob in (name, following[name])), *sequences],
        link_external=[*(state for state in states for _ in range(2)), *sequences.values()],
        link_offset=[0, 1] * len(states) + [0] * len(sequences),
        step_net=cell_net,
        timestep=step,
        enable_rnn_executor=True,  # It changes nothing, but scripts look for it.
        no_gradient=[unshared + place for place in places_without_gradient(shared, [cell_net])] or None,
    )
    return outputs[: len(results)]


def set_rnn_executor_config(rnn_op: Any, num_threads: int | None = None, max_cuda_streams: int | None = None) -> None:
    """Changes nothing: a step's kernels share the threads of the whole net."""
