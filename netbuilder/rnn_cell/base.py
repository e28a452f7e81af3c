"""`RNNCell`: what one step of a recurrent layer records, and how that is applied to a whole sequence."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from netbuilder import core, recurrent
from netbuilder.brew.layer import ZEROS, Blob, parameter
from netbuilder.control_ops_util import reference
from netbuilder.core import BlobReference
from netbuilder.errors import ModelError
from netbuilder.model_helper import ModelHelper
from netbuilder.modeling.backward import require_no_own_penalty

States = Sequence[BlobReference]


class StateInitializer:
    """Makes the first states of a cell: parameters that start at zero, and are shared by the rows of a batch."""

    def __init__(self, hidden_size: int, names: Sequence[str] = ("hidden",)) -> None:
        self.hidden_size, self.names = hidden_size, names

    def create_states(self, model: ModelHelper) -> list[BlobReference]:
        return [parameter(model, f"initial_{name}_state", [self.hidden_size], [], ZEROS) for name in self.names]


class RNNCell:
    """The base of cells. A subclass records a step in `apply_override`, and names its states.

    Args:
        name: The prefix of its blobs.
        forward_only: Turns a `DropoutCell` off. Other cells have gradients all the same.
        initializer: Its `create_states(model)` makes the first states when none are given.
    """

    def __init__(self, name: str | None = None, forward_only: bool = False, initializer: Any = None) -> None:
        self.name, self.forward_only, self.initializer = name, forward_only, initializer
        self.recompute_blobs: list[Any] = []

    def scope(self, name: str) -> str:
        """`name` with this cell's prefix."""
        return f"{self.name}/{name}" if self.name else name

    def apply_over_sequence(
        self,
        model: ModelHelper,
        inputs: Blob,
        seq_lengths: Blob | None = None,
        initial_states: Sequence[Blob] | None = None,
        outputs_with_grads: Iterable[int] | None = None,
    ) -> tuple[BlobReference, States]:
        """Run over `inputs` of (time, batch, features). Returns the outputs, and each state's steps and last step.

        Gradients flow from all of these, whatever `outputs_with_grads` says.
        """
        first = self._first_states(model, initial_states)
        prepared = self.prepare_input(model, reference(inputs))
        step = ModelHelper(self.name, model.init_params, param_model=model, arg_scope=model.arg_scope)
        input_t, timestep = step.net.AddScopedExternalInputs("input_t", "timestep")
        before = step.net.AddScopedExternalInputs(*(name + "_prev" for name in self.get_state_names()))
        after = self._checked(self._apply(step, input_t, reference(seq_lengths), before, timestep, None))
        require_no_own_penalty(step)
        states = recurrent.recurrent_net(
            model.net,
            step.net,
            inputs=[(input_t, prepared)],
            initial_cell_inputs=list(zip(before, first, strict=True)),
            links=dict(zip(before, after, strict=True)),
            timestep=timestep,
            scope=self.name,
        )
        return self._prepare_output_sequence(model, states), states

    def apply(
        self, model: ModelHelper, input_t: Blob, seq_lengths: Blob | None, states: Sequence[Blob], timestep: Blob
    ) -> tuple[BlobReference, States]:
        """Record a single step, on an input of (1, batch, features). Returns its output and the next states."""
        prepared, before = self.prepare_input(model, reference(input_t)), self._checked(states)
        after = self._apply(model, prepared, reference(seq_lengths), before, reference(timestep), None)
        return self._prepare_output(model, after), after

    def apply_override(
        self,
        model: ModelHelper,
        input_t: Any,
        seq_lengths: Any,
        states: States,
        timestep: Any,
        extra_inputs: Any = None,
    ) -> States:
        """Record one step on the prepared input, and return the next states."""
        raise NotImplementedError(f"{type(self).__name__} must define apply_override.")

    def prepare_input(self, model: ModelHelper, input_blob: Any) -> Any:
        """Record what can be computed for all steps at once, such as a projection of the input."""
        return input_blob

    def get_state_names(self) -> list[str]:
        return [self.scope(name) for name in self.get_state_names_override()]

    def get_state_names_override(self) -> Sequence[str]:
        """The names of the states, without the cell's prefix."""
        raise NotImplementedError(f"{type(self).__name__} must define get_state_names_override.")

    def get_output_state_index(self) -> int:
        """Which of the states is the output."""
        return 0

    def get_output_dim(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define get_output_dim.")

    # Cells written for Caffe2 override these three, so they keep its names.
    def _apply(
        self,
        model: ModelHelper,
        input_t: Any,
        seq_lengths: Any,
        states: States,
        timestep: Any,
        extra_inputs: Any = None,
    ) -> States:
        return self.apply_override(model, input_t, seq_lengths, states, timestep, extra_inputs)

    def _prepare_output(self, model: ModelHelper, states: States) -> BlobReference:
        return states[self.get_output_state_index()]

    def _prepare_output_sequence(self, model: ModelHelper, state_outputs: States) -> BlobReference:
        return state_outputs[2 * self.get_output_state_index()]

    def _first_states(self, model: ModelHelper, given: Sequence[Blob] | None) -> States:
        if given is not None:
            return self._checked(given)
        if self.initializer is None:
            raise ModelError(f"{type(self).__name__} has no initializer, so it needs initial_states.")
        with core.NameScope(self.name or ""):
            return self._checked(self.initializer.create_states(model))

    def _checked(self, states: Sequence[Blob] | Blob) -> States:
        blobs, names = [states] if isinstance(states, Blob) else list(states), self.get_state_names()
        if len(blobs) != len(names):
            raise ModelError(f"{type(self).__name__} has {len(names)} state(s), {names}, but got {len(blobs)}.")
        return list(map(reference, blobs))
