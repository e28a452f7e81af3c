"""Steps that lower another loss than the recorded one, or only some of the parameters."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.core.backward import IR
from netbuilder.execution.instructions import aliases
from netbuilder.ops.derived import SEED_SUFFIX
from netbuilder.training.state import SKIPPED, hidden
from netbuilder.training.step.definition import BACKWARD, UPDATE, GradientBlobs, NetDefinition, Phases


class Goal(NamedTuple):
    """What a step lowers, and by which parameters. None stands for the trainer's loss, and for all that it reaches."""

    loss: str | None = None
    only: frozenset[str] | None = None


def differentiated(
    definition: NetDefinition, losses: Sequence[str], wrt: Collection[str]
) -> tuple[Phases, dict[str, GradientBlobs]]:
    """The forward pass with a backward pass of its own, and the gradients of those of `wrt` that it reaches."""
    backward, found = IR(definition.forward_operators).GetBackwardPass(list(losses), wrt, distinct=wrt)
    gradients = {name: GradientBlobs.of(blob) for name in wrt if (blob := found.get(name)) is not None}  # type: ignore[call-overload]
    return NetDefinition([*definition.forward_operators, *backward], None, definition.parameters).phases, gradients


def for_loss(definition: NetDefinition, loss: str, held: Collection[str]) -> tuple[Phases, dict[str, GradientBlobs]]:
    """A whole step for another loss, with the recorded updates and penalties, and the gradients that it gives."""
    recorded = {**definition.gradients, **definition.spare_gradients}
    reached = differentiated(definition, [loss], recorded)[1]
    phases, found = differentiated(definition, [loss, *_penalties(definition, loss, held)], reached)
    update = ex.instructions_of([*definition.operators_in(UPDATE), *definition.spare_updates])
    adapters, gradients = [], {}
    for name, (values, indices) in found.items():
        wanted = gradients[name] = recorded[name]
        outputs = [hidden("adapted", name)]
        if wanted.indices is not None:  # The recorded ids are the user's blob, which other tables may be read by too.
            gradients[name] = GradientBlobs(wanted.values, hidden("adapted ids", name))
            outputs.append(str(gradients[name].indices))
            update = [_with_ids(x, name, wanted, outputs[1]) for x in update]
        adapters.append(
            ex.inline(_as_rows if wanted.indices else as_dense, [name, values, *filter(None, [indices])], outputs)
        )
    adapters.append(aliases({hidden("adapted", name): blobs.values for name, blobs in gradients.items()}))
    return Phases(phases.forward, [*phases.backward, *adapters], [*phases.update, *update]), gradients


def _penalties(definition: NetDefinition, loss: str, held: Collection[str]) -> list[str]:
    """The terms that regularizers have added to the recorded loss, as far as they read no data."""
    seeded = [
        op.input[0] for op in definition.operators_in(BACKWARD) if op.output == [x + SEED_SUFFIX for x in op.input]
    ]
    others = [name for name in seeded if name not in (loss, definition.loss)]
    return [name for name in others if all(blob in held for blob in definition.operators_for([name])[1])]


def _with_ids(instruction: ex.Instruction, parameter: str, recorded: GradientBlobs, ids: str) -> ex.Instruction:
    if parameter not in instruction.inputs and recorded.values not in instruction.inputs:
        return instruction
    return instruction.renamed([ids if x == recorded.indices else x for x in instruction.inputs], instruction.outputs)


def as_dense(like: g.Tensor, values: g.Tensor, indices: g.Tensor | None = None) -> g.Tensor:
    return g.identity(values) if indices is None else g.Rows(indices, values).dense(like.shape)


def _as_rows(table: g.Tensor, values: g.Tensor, indices: g.Tensor | None = None) -> tuple[g.Tensor, g.Tensor]:
    return values, g.arange(table.shape[0]) if indices is None else indices


def on_own_count(
    update: Sequence[ex.Instruction], counters: Collection[str], held: Collection[str], place: int
) -> list[ex.Instruction]:
    """The updates of parameters that have all sat out `SKIPPED[place]` steps, as if they had a trainer to themselves.

    They read the counters less those steps, and write nothing that other parameters' updates read.
    """

    def own_count(counter: g.Tensor, skipped: g.Tensor) -> g.Tensor:
        return counter - skipped[place].astype(counter.dtype)

    def own_name(_: int, name: str) -> str:
        is_shared = name not in counters and (name in held or ex.is_hidden(name))
        return name if is_shared else hidden(f"for parameter {place}", name)

    names = {name: own_name(0, name) for name in counters}
    counting = [ex.inline(own_count, [name, SKIPPED], [blob]) for name, blob in names.items()]
    return counting + ex.redirected(update, names, own_name)


def sitting_out(parameters: Mapping[str, object], idle: Collection[str]) -> ex.Instruction:
    """Adds this step to those that the `idle` parameters have sat out."""

    def sit_out(skipped: g.Tensor) -> g.Tensor:
        return skipped + np.array([name in idle for name in parameters], np.int64)

    return ex.inline(sit_out, [SKIPPED], [SKIPPED])
