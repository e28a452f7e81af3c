"""Puts a training step together: forward, backward, gradient callbacks, global norm, clip, update, bookkeeping."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.errors import ArgumentError, NetBuilderWarning
from netbuilder.training.feeding.inputs import Input, Kind
from netbuilder.training.feeding.tables import Columns
from netbuilder.training.feeding.weights import ROW_WEIGHTS, WeightedClasses
from netbuilder.training.gradients import Gradients
from netbuilder.training.state import (
    AVERAGE,
    CURSOR,
    OWN,
    RATE_SCALE,
    SKIPPED,
    STEPS,
    TOTAL,
    WEIGHT,
    State,
    hidden,
    is_finite,
)
from netbuilder.training.step import averaging, goals, gradients, measures, objective
from netbuilder.training.step.analysis import NOTHING_KNOWN, RowAnalysis, RowFacts, Sum
from netbuilder.training.step.bound import ROWS, Routine
from netbuilder.training.step.definition import NetDefinition, Phases
from netbuilder.training.step.divergence import require_bounded, require_finite
from netbuilder.training.step.goals import Goal
from netbuilder.training.step.measures import LOSS, Part, last
from netbuilder.training.step.objective import BATCH_WEIGHT
from netbuilder.training.step.rewriting import held_still

Made = TypeVar("Made")
Scaling = Callable[[list[ex.Instruction], Collection[Sum]], list[ex.Instruction]]
"""Makes these sums over a part of a batch stand for those over the whole."""

NORM, RATE = "gradient_norm", "learning_rate"

CHECKED = hidden("checked")
"""Keeping this blob keeps a step's guards."""

_GREATEST_RATE = hidden("greatest rate")


@dataclass(frozen=True)
class Settings:
    """The arguments of `Trainer` that shape every step."""

    max_gradient_norm: float | None = None
    accumulate: int = 1
    label_smoothing: float = 0.0
    average: float | None = None


@dataclass(frozen=True)
class StepKind:
    """What one kind of step does, beyond its settings."""

    part: Literal["whole", "first", "more", "apply"] = "whole"
    """With accumulation, "first" and "more" add a batch's gradients to the pending ones, and "apply" updates."""
    metrics: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    """Blobs of the forward pass that the caller gets."""
    cursor: Literal["rows", "batches"] | None = None
    """In an epoch: what its cursor counts. The measured values are then summed."""
    logged: bool = False
    """Keep the latest step's values."""
    norms: Literal["global", "tags"] | None = None
    hooked: bool = False
    weighted: bool = False
    classes: WeightedClasses | None = None
    guarded: bool = True
    """Check the new parameters before any is stored."""
    facts: RowFacts = NOTHING_KNOWN
    """Where the rows of its batches go, if that matters to it."""


class StepBuilder:
    """Makes the routines of training, for one goal and one set of frozen parameters.

    Args:
        running: The operators that really run, if peers have rewritten them.
        subsets: The sets of parameters that other steps train. Those that are in the same ones share their count.
    """

    def __init__(
        self,
        definition: NetDefinition,
        settings: Settings,
        inputs: Mapping[str, Input],
        state: State,
        frozen: Collection[str],
        goal: Goal = Goal(),  # noqa: B008
        running: NetDefinition | None = None,
        subsets: Sequence[Collection[str]] = (),
    ) -> None:
        self.definition, self.settings, self.state, self.held = definition, settings, state, state.names
        self.loss = goal.loss or str(definition.loss)
        self.inputs = {ROW_WEIGHTS: Input(ROW_WEIGHTS, None, Kind.FLOAT, np.dtype(np.float64)), **inputs}
        phases, self.gradients = (running or definition).phases, definition.gradients
        if goal.loss is not None:
            phases, self.gradients = goals.for_loss(definition, goal.loss, self.held)
        self.chosen = frozenset(name for name in self.gradients if goal.only is None or name in goal.only)
        self.trained = {name: x for name, x in self.gradients.items() if name in self.chosen and name not in frozen}
        self._idle = {*definition.gradients, *definition.spare_gradients} - self.chosen
        self.untouched = self._with_slots({*frozen, *self._idle})
        self.is_sparse = any(blobs.indices for blobs in self.trained.values())
        self.frozen, self._subsets = frozen, subsets
        self.phases = self._prepared(phases)
        self.plain_phases = self._prepared(definition.phases) if running else self.phases
        """Without the peers' changes."""
        self.listeners: list[Callable[[Gradients], object]] = []
        self.derived: dict[Hashable, Any] = {}
        """What has been made from this builder, to last as long as it does."""

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        if key not in self.derived:
            self.derived[key] = make()
        return self.derived[key]

    def _with_slots(self, names: Collection[str]) -> set[str]:
        return {*names, *(slot for name in names for slot in self.definition.slots.get(name, ()))}

    def _prepared(self, phases: Phases, loss: str | None = None) -> Phases:
        if self.frozen:
            phases = phases.changed(lambda part: held_still(part, self.frozen))
        amount = self.settings.label_smoothing
        return objective.smoothed(phases, loss or self.loss, amount) if amount else phases

    def row_facts(self, kind: StepKind, batch: Columns) -> RowFacts:
        def analysis() -> RowAnalysis:
            forward, names = self.plain_phases.forward, [self.loss, *kind.metrics]
            return RowAnalysis(forward, names, self.inputs, self.state.memory, self.gradients, training=True)

        return self.once((RowAnalysis, kind.metrics), analysis).of(batch)

    def kind_for(self, kind: StepKind, batch: Columns) -> StepKind:
        """`kind`, with what its steps must know of the rows of such a batch. Most need to know nothing."""
        if kind.weighted or kind.cursor or self.settings.accumulate > 1:
            facts = self.row_facts(kind, batch)
            if kind.weighted or self.settings.accumulate > 1 or facts.has_counts:
                return dataclasses.replace(kind, facts=facts)
        return kind

    def inputs_of(self, kind: StepKind) -> dict[str, Input]:
        """What the batches must hold."""
        plain = dataclasses.replace(kind, weighted=False, classes=None, facts=NOTHING_KNOWN)
        plain = plain if self.settings.accumulate == 1 else dataclasses.replace(plain, part="first")
        return ({ROW_WEIGHTS: self.inputs[ROW_WEIGHTS]} if kind.weighted else {}) | dict(self.routine(plain).inputs)

    def routine(self, kind: StepKind) -> Routine:
        return self.once(kind, lambda: self._routine(kind))

    def _routine(self, kind: StepKind) -> Routine:
        instructions = self._instructions(kind)
        keep = {*self._lasting(instructions), CHECKED, *map(last, self.logged(kind) if kind.logged else [LOSS])}
        return self.make_routine(instructions, keep, [hidden("shown", x) for x in kind.outputs])

    def gradient_routine(self, of: str | None, wrt: tuple[str, ...] | None) -> tuple[Routine, list[str]]:
        """Its results are dense gradients, by the blobs that are returned with it."""
        phases, found = self.phases, self.trained
        if of is not None or wrt is not None:
            trainable = [x for x in (*self.gradients, *self.definition.spare_gradients) if x not in self.frozen]
            phases, found = goals.differentiated(self.definition, [of or self.loss], wrt or trainable)
            phases = self._prepared(phases, of)
            if missing := [name for name in wrt or () if name not in found] or (() if found else trainable):
                raise ArgumentError(
                    f"No gradient of {of or self.loss!r} reaches {missing[0]!r}: it does not depend on that blob, "
                    "or only through integers or a StopGradient."
                )
        outputs = [hidden("dense", name) for name in found]
        dense = [ex.inline(goals.as_dense, [x, *filter(None, found[x])], [hidden("dense", x)]) for x in found]
        instructions = ex.prune([*phases.forward, *phases.backward, *dense], outputs, effects=False)
        return self.make_routine(instructions, (), outputs), list(found)

    def update_routine(self, kind: StepKind, given: list[ex.Instruction]) -> Routine:
        """An update from gradients that were made elsewhere. The instructions `given` put them in their blobs."""
        kind = StepKind("apply", norms=kind.norms, hooked=kind.hooked, guarded=kind.guarded)
        instructions = self._applying(kind, given)
        keep = {*self._lasting(instructions), CHECKED, *map(last, [*self.norm_groups(kind), RATE])}
        return self.make_routine(instructions, keep)

    def make_routine(
        self, instructions: list[ex.Instruction], keep: Collection[str], results: Collection[str] = ()
    ) -> Routine:
        instructions = ex.prune(instructions, [*keep, *results])
        read = set(ex.free_inputs(instructions))
        inputs = {name: blob for name, blob in self.inputs.items() if name in read}
        return Routine(instructions, inputs, keep, True, list(results))

    def _lasting(self, instructions: Sequence[ex.Instruction]) -> set[str]:
        written = {name for instruction in instructions for name in instruction.outputs} - self.untouched
        return {name for name in written if name in self.held or name.startswith((OWN, gradients.NEW_ROWS))}

    def norm_groups(self, kind: StepKind) -> dict[str, list[str]]:
        """The parameters under each gradient norm that the kind reports."""
        groups = {NORM: list(self.trained)} if kind.norms else {}
        for name in self.trained if kind.norms == "tags" else ():
            for tag in self.definition.parameters[name]:
                groups.setdefault(f"{NORM}/{tag}", []).append(name)
        return groups

    def summed(self, kind: StepKind) -> list[str]:
        """The names that an epoch of these steps puts in the history."""
        return [LOSS, *kind.metrics, *(self.norm_groups(kind) if kind.norms == "tags" else ())]

    def logged(self, kind: StepKind) -> list[str]:
        return [LOSS, *kind.metrics, *self.norm_groups(kind), RATE]

    def _instructions(self, kind: StepKind) -> list[ex.Instruction]:
        if kind.part == "apply":
            return self._applying(kind, gradients.from_pending(self.trained))
        instructions, parts = self.passes(self.weighted(self.phases, kind), kind)
        if kind.part == "whole":
            instructions += self._learning(kind, instructions)
        else:
            dense = [blobs.values for blobs in self.trained.values() if blobs.indices is None]
            instructions.append(self._guard(instructions, *dense))
            self._require_additive(kind.facts)
            instructions += gradients.accumulating(self.trained, parts[0].weight, first=kind.part == "first")
        instructions.append(ex.inline(_advanced, [STEPS], [STEPS]))
        if kind.cursor:
            instructions.append(ex.inline(_advanced, [CURSOR, ROWS] if kind.cursor == "rows" else [CURSOR], [CURSOR]))
            instructions += [_tally(*part) for part in parts]
        return instructions

    def _applying(self, kind: StepKind, given: list[ex.Instruction]) -> list[ex.Instruction]:
        return [ex.inline(g.identity, [ROWS], [CHECKED]), *given, *self._learning(kind)]

    def _require_additive(self, facts: RowFacts) -> None:
        value = facts[self.loss]
        if value.counted and not value.is_counted_alone:
            raise ArgumentError(
                f"accumulate= cannot add up the gradients of {self.loss!r}: its terms are means over different counts, "
                "such as a mask's and the rows'. Divide them all by one count, or raise batch_size in its place."
            )
        measures.warn_of_leak(value, "an accumulated batch")
        # Behind Python all rows look tied, so only a loss that does not add them up one by one is a sign.
        if (tie := value.tie if facts.is_general else value.unweighable) is not None and facts.scanned is None:
            message = f"{tie} ties the rows of a batch together, so accumulate= differs from a larger batch."
            warnings.warn(message, NetBuilderWarning, stacklevel=2)

    def weighted(self, phases: Phases, kind: StepKind) -> Phases:
        return objective.weighted(phases, self.loss, kind.facts, kind.classes) if kind.weighted else phases

    def counting(self, forward: Sequence[ex.Instruction], kind: StepKind) -> list[ex.Instruction]:
        """The forward pass, and what its values are means over."""
        terms = [name for name in kind.facts.values if self._is_weighted(name, kind)]
        weights = {count: BATCH_WEIGHT for name in terms for count in kind.facts[name].counted}
        weight = [] if kind.weighted else [ex.inline(g.identity, [ROWS], [BATCH_WEIGHT])]
        return [*weight, *measures.with_counts(forward, kind.facts, weights)]

    def _is_weighted(self, name: str, kind: StepKind) -> bool:
        """The loss has the rows' weights, and so has a metric that is made of its sums alone."""
        own = set(kind.facts[name].last_sums)
        return kind.weighted and bool(own) and own.issubset(kind.facts[self.loss].last_sums)

    def passes(
        self, phases: Phases, kind: StepKind, scaled: Scaling | None = None
    ) -> tuple[list[ex.Instruction], list[Part]]:
        """Forward and backward, with the measured values and the check of the loss between them.

        `phases` has the sums as the loss needs them: weighted, or with its `totals` already `scaled`. A metric that
        needs them otherwise gets a pass of its own in front, which the compiler merges as far as the two agree.
        """
        forward, parts, loss = self.counting(phases.forward, kind), [], kind.facts[self.loss]
        ahead: list[ex.Instruction] = []
        for label, blob in [(LOSS, self.loss), *((name, name) for name in kind.metrics)]:
            value, is_weighted = kind.facts[blob], self._is_weighted(blob, kind)
            weight = BATCH_WEIGHT if is_weighted else ROWS
            has_stray_weights = kind.weighted and not is_weighted and not value.sums.isdisjoint(loss.sums)
            if has_stray_weights or (scaled and set(value.totals) != value.sums.intersection(loss.totals)):
                plain = (self.weighted(self.phases, kind) if is_weighted else self.phases).forward
                plain = scaled(plain, value.totals) if scaled else plain
                instructions, own = measures.measured_apart(plain, blob, value, weight)
                ahead += instructions
            else:
                forward, own = measures.measured(forward, label, blob, value, weight)
            parts += own
        return [
            *ahead,
            *averaging.with_statistics(forward, self.definition, self.held),
            *(ex.inline(g.identity, [name], [hidden("shown", name)]) for name in kind.outputs),
            ex.inline(require_finite, [last(LOSS), last(LOSS)], [CHECKED]),
            *measures.never_empty(phases.backward, kind.facts),
        ], parts

    def _learning(self, kind: StepKind, before: Sequence[ex.Instruction] = ()) -> list[ex.Instruction]:
        """All that follows once the gradients are there."""
        hook = [gradients.GradientHook(self.trained, self.listeners).instruction()] if kind.hooked else []
        return hook + self._norms(kind) + self.updates(kind, before)

    def _norms(self, kind: StepKind) -> list[ex.Instruction]:
        """The norms, their sums over the epoch, and clipping. Without them, updates fuse into the backward pass."""
        groups, most = self.norm_groups(kind), self.settings.max_gradient_norm
        if not groups and most is None:
            return []
        blobs = {last(name): members for name, members in {NORM: list(self.trained), **groups}.items()}
        tallies = [_tally(name, last(name)) for name in groups if kind.cursor and kind.norms == "tags"]
        clipping = [] if most is None else gradients.clipping(self.trained, last(NORM), most)
        return self._measure_norms(blobs) + tallies + clipping

    def _measure_norms(self, groups: Mapping[str, list[str]]) -> list[ex.Instruction]:
        return gradients.norms(self.trained, groups)

    def updates(self, kind: StepKind, before: Sequence[ex.Instruction] = ()) -> list[ex.Instruction]:
        """The optimizers' operators, under `rate_scale`. The guard also covers what the passes `before` wrote."""
        # A norm that an optimizer takes over all gradients must leave out those that are not trained.
        instructions = []
        for name, (values, indices) in self.definition.gradients.items():
            if name not in self.trained:
                like = values if indices and name in self.gradients and kind.part != "apply" else name
                instructions.append(ex.inline(g.zeros_like, [like], [values]))
        rates: list[str] = []
        if SKIPPED in self.held:
            ticks = [x for x in self.phases.update if x.type == "Iter"]
            counters, places = [x.outputs[0] for x in ticks], list(self.definition.parameters)
            for cohort in self._cohorts():
                untouched = self.untouched | self._with_slots(self.trained.keys() - cohort)
                update = [x for x in self.phases.update if untouched.isdisjoint(x.outputs)]
                own = self._rated(ex.prune(update, self._with_slots(cohort)), rates)
                instructions += goals.on_own_count(own, counters, self.held, places.index(cohort[0]))
            instructions += [*ticks, goals.sitting_out(self.definition.parameters, self._idle)]
        else:
            update = [x for x in self.phases.update if self.untouched.isdisjoint(x.outputs)]
            instructions += self._rated(update, rates)
        instructions.append(ex.inline(_greatest, rates, [last(RATE)]))
        if kind.guarded:
            instructions.append(self._guard([*before, *instructions]))
            instructions.append(ex.inline(_at_least_one, [last(RATE)], [_GREATEST_RATE]))
            sparse = [blobs.values for blobs in self.trained.values() if blobs.indices]
            instructions += [ex.inline(require_bounded, [CHECKED, _GREATEST_RATE, x], [CHECKED]) for x in sparse]
        if self.settings.average is not None:
            moving = [x for x in self.definition.parameters if x not in self.definition.statistics or x in self.frozen]
            instructions += averaging.averaging([x for x in moving if AVERAGE + x in self.held], self.settings.average)
        return instructions

    def _rated(self, update: Sequence[ex.Instruction], rates: list[str]) -> list[ex.Instruction]:
        """Scales each learning rate, and adds a blob with its size to `rates`."""
        scaled = []
        for instruction in update:
            scaled.append(instruction)
            if instruction.type == "LearningRate":
                rate = instruction.outputs[0]
                rates.append(hidden("rate", str(len(rates))))
                scaled.append(ex.inline(_scaled, [rate, RATE_SCALE], [rate, rates[-1]]))
        return scaled

    def _cohorts(self) -> list[list[str]]:
        """The trained parameters, in groups that have taken the same steps and always will."""
        cohorts: dict[Hashable, list[str]] = {}
        for name, skipped in zip(self.definition.parameters, self.state.memory[SKIPPED].tolist(), strict=True):
            if name in self.trained:
                cohorts.setdefault((skipped, *(name in subset for subset in self._subsets)), []).append(name)
        return list(cohorts.values())

    def _guard(self, instructions: Sequence[ex.Instruction], *others: str) -> ex.Instruction:
        return ex.inline(require_finite, [CHECKED, *self.watched(instructions), *others], [CHECKED])

    def watched(self, instructions: Collection[ex.Instruction]) -> list[str]:
        """The parameters, slots and running statistics that the instructions replace as a whole."""
        written = {name for instruction in instructions for name in instruction.outputs} - self.untouched
        return [name for name in self._watchable if name in written]

    @functools.cached_property
    def _watchable(self) -> list[str]:
        """Not those that hold infinities from the start, as a bias that masks some classes does."""
        dense = [
            name for name in self.definition.parameters if not (name in self.trained and self.trained[name].indices)
        ]
        names = [x for name in dense for x in (name, *self.definition.slots.get(name, ())) if x in self.state.memory]
        return [name for name in names if is_finite(self.state.memory[name])]


def _scaled(rate: g.Tensor, scale: g.Tensor) -> tuple[g.Tensor, g.Tensor]:
    scaled = rate * scale.astype(rate.dtype)
    return scaled, abs(scaled).reshape(()).astype(np.float32)


def _greatest(*rates: g.Tensor) -> g.Tensor:
    return functools.reduce(g.maximum, rates) if rates else g.constant(0.0)


def _at_least_one(rate: g.Tensor) -> g.Tensor:
    return g.maximum(rate, 1)


def _advanced(counter: g.Tensor, amount: g.Tensor | None = None) -> g.Tensor:
    return counter + (1 if amount is None else amount.astype(counter.dtype))


def _tally(label: str, value: str, weight: str | None = None) -> ex.Instruction:
    def tally(total: g.Tensor, mass: g.Tensor, x: g.Tensor, share: g.Tensor | None = None) -> tuple[g.Tensor, g.Tensor]:
        share = g.constant(1, np.float64) if share is None else share
        return total + measures.weighed(x, share), mass + share

    sums = [TOTAL + label, WEIGHT + label]
    return ex.inline(tally, [*sums, value, *filter(None, [weight])], sums)
