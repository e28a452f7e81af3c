"""From a user's model to a definition and its initial state."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from netbuilder.errors import ArgumentError, ModelError
from netbuilder.optimizer.program import TrainingProgram, record_training
from netbuilder.proto.caffe2_pb2 import OperatorDef
from netbuilder.training.state import AVERAGE, AVERAGE_MASS, OWN
from netbuilder.training.step import objective
from netbuilder.training.step.builder import Settings
from netbuilder.training.step.definition import NetDefinition


class Recording(NamedTuple):
    """The definition of a training step, and the program that it was made from."""

    definition: NetDefinition
    program: TrainingProgram
    settings: Settings

    @property
    def fills(self) -> list[OperatorDef]:
        """The operators of the init net."""
        return self.program.param_init_net.Proto().op

    def initial_state(self, values: dict[str, Any]) -> dict[str, Any]:
        """What a trainer starts with, given the `values` that the init net made."""
        definition, settings = self.definition, self.settings
        if missing := [name for name in definition.parameters if name not in values]:
            raise ModelError(
                f"The model's param_init_net does not make the parameter {missing[0]!r}. Train the model that was made "
                "with init_params=True, and bring values in with trainer.set_params."
            )
        operators = (*definition.operators, *definition.spare_updates, *definition.evaluation)
        used = {name for op in operators for name in op.input}.union(definition.parameters, *definition.slots.values())
        values = {name: x for name, x in values.items() if name in used}
        if reserved := [name for name in (*values, *definition.blobs) if name.startswith(OWN)]:
            raise ModelError(f"Names that start with {OWN!r} are the trainer's own. Rename the blob {reserved[0]!r}.")
        if settings.average is not None:
            if definition.evaluation:
                raise ArgumentError("A schedule-free optimizer averages the weights by itself. Leave average= out.")
            values[AVERAGE_MASS] = np.array(0.0)
        return values | {AVERAGE + name: values[name] for name in averaged(definition, settings)}


def recorded(model: Any, loss: Any, optimizer: Any, settings: Settings) -> Recording:
    if not hasattr(model, "param_init_net"):
        raise ArgumentError(f"Trainer needs a ModelHelper, but was given {type(model).__name__}.")
    if isinstance(loss, list | tuple):
        raise ArgumentError(
            f"The loss must be one blob, not {[str(blob) for blob in loss]}. SoftmaxWithLoss returns the softmax and "
            "the loss: pass the second. Add several losses up with model.net.Sum."
        )
    if not model.net.BlobIsDefined(str(loss)):
        NetDefinition(model.net.Proto().op).require_blob(loss, "the loss")
    program = record_training(model, loss, optimizer)
    if program.clips_rate and settings.max_gradient_norm is not None:
        raise ArgumentError(
            "max_gradient_norm is given twice: the optimizer's scales the learning rate, and Trainer's clips the "
            "gradients. Keep one."
        )
    definition = NetDefinition.of(program, str(loss))
    definition.require_blob(loss, "the loss")
    if settings.label_smoothing and not objective.classifiers(definition.phases.forward, str(loss)):
        raise ArgumentError(
            f"label_smoothing needs a cross-entropy loss, such as SoftmaxWithLoss; {str(loss)!r} is not."
        )
    return Recording(definition, program, settings)


def averaged(definition: NetDefinition, settings: Settings) -> list[str]:
    """The arrays that have a twin to predict with. Averaging a table would touch all its rows in each step."""
    gradients = {} if settings.average is None else {**definition.gradients, **definition.spare_gradients}
    names = [name for name, blobs in gradients.items() if blobs.indices is None]
    return names + (definition.statistics if names or definition.evaluation else [])
