"""The builders of one trainer: one for each goal that its steps have had."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from netbuilder.errors import ArgumentError
from netbuilder.training.feeding.inputs import Input
from netbuilder.training.state import SKIPPED, STEPS, State
from netbuilder.training.step.builder import Settings, StepBuilder
from netbuilder.training.step.definition import NetDefinition
from netbuilder.training.step.goals import Goal


class Catalogue:
    def __init__(
        self,
        definition: NetDefinition,
        running: NetDefinition | None,
        settings: Settings,
        inputs: Mapping[str, Input],
        state: State,
    ) -> None:
        self.definition, self.running, self.settings = definition, running, settings
        self.inputs, self.state = inputs, state
        self.frozen: Collection[str] = ()
        self._builders: dict[Goal, StepBuilder] = {}
        self._subsets: list[Collection[str]] = [frozenset(definition.gradients)]

    def reset(self, frozen: Collection[str]) -> None:
        """Forget all that was made, since other parameters are frozen, or have taken other numbers of steps."""
        self.frozen = frozenset(frozen)
        self._builders.clear()
        self.state.forget_runners()

    def builder(self, goal: Goal = Goal()) -> StepBuilder:  # noqa: B008
        if goal not in self._builders:
            made = StepBuilder(
                self.definition, self.settings, self.inputs, self.state, self.frozen, goal, self.running, self._subsets
            )
            if goal != Goal():
                self._require_sound(made, goal)
            if made.chosen not in self._subsets:
                self._count_apart(made.chosen)
            self._builders[goal] = made
        return self._builders[goal]

    def _require_sound(self, builder: StepBuilder, goal: Goal) -> None:
        if self.settings.accumulate > 1:
            raise ArgumentError("accumulate= adds up gradients of one kind, so step takes neither loss= nor only=.")
        if not builder.trained:
            picked = "that only= picks" if goal.only is not None else "of the net"
            raise ArgumentError(
                f"This step would change nothing: no parameter {picked} has an optimizer, is not frozen, and gets a "
                f"gradient from {builder.loss!r}."
            )

    def _count_apart(self, subset: Collection[str]) -> None:
        """From now on these parameters may take steps that others do not, so each needs a count of its own."""
        self._subsets.append(subset)
        if SKIPPED not in self.state.names:
            is_spare = [name in self.definition.spare_gradients for name in self.definition.parameters]
            self.state.names[SKIPPED] = None
            self.state.assign({SKIPPED: np.array(is_spare, np.int64) * self.state.count(STEPS)})
        self.reset(self.frozen)
