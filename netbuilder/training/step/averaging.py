"""The weights to predict with, where they are not the trained ones, and running statistics that fit them."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.training.state import AVERAGE, AVERAGE_MASS, hidden
from netbuilder.training.step.definition import NetDefinition
from netbuilder.training.step.rewriting import shadowed

_SHARE = hidden("average share")


def evaluation_weights(definition: NetDefinition, held: Collection[str]) -> list[ex.Instruction]:
    """They replace parameters by the values to predict with, and are never stored."""
    averaged = [ex.inline(g.identity, [AVERAGE + x], [x]) for x in definition.parameters if AVERAGE + x in held]
    return ex.instructions_of(definition.evaluation) + averaged


def with_statistics(
    forward: Sequence[ex.Instruction], definition: NetDefinition, held: Collection[str]
) -> list[ex.Instruction]:
    """A batch norm's statistics depend on the weights in front of it, so the batch goes through those weights too."""
    statistics = {name: AVERAGE + name for name in definition.statistics if AVERAGE + name in held}
    if not statistics:
        return list(forward)
    names: dict[str, str] = {}
    weights = ex.redirected(evaluation_weights(definition, held), names, lambda _, x: hidden("to predict with", x))
    return weights + shadowed(forward, "with those weights", renamed=names | statistics)[0]


def averaging(names: Sequence[str], decay: float) -> list[ex.Instruction]:
    """Moves the averages of these arrays towards them."""

    def weigh(mass: g.Tensor) -> tuple[g.Tensor, g.Tensor]:
        """Dividing by the mass so far keeps the initial weights out of the average."""
        grown = mass * decay + (1 - decay)
        return grown, (1 - decay) / grown

    def average(mean: g.Tensor, value: g.Tensor, share: g.Tensor) -> g.Tensor:
        return g.where(g.equal(value, mean), mean, mean + (value - mean) * share.astype(mean.dtype))  # Masks stay.

    averages = [ex.inline(average, [AVERAGE + name, name, _SHARE], [AVERAGE + name]) for name in names]
    return [ex.inline(weigh, [AVERAGE_MASS], [AVERAGE_MASS, _SHARE]), *averages]
