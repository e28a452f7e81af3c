"""Puts a training step together: forward, backward, gradient callbacks, global norm, clip, update, bookkeeping."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.training.feeding.inputs import Input, Kind
from netbuilder.training.state import AVERAGE, AVERAGE_MASS, CURSOR, OWN, RATE_SCALE, STEPS, TOTAL, WEIGHT, hidden
from netbuilder.training.step import gradients, objective
from netbuilder.training.step.bound import ROWS, Routine
from netbuilder.training.step.definition import NetDefinition, Phases
from netbuilder.training.step.divergence import require_bounded, require_finite

LOSS, NORM, RATE = "loss", "gradient_norm", "learning_rate"

CHECKED = hidden("checked")
"""Keeping this blob keeps a step's guards."""

_BATCH_WEIGHT, _GREATEST_RATE = hidden("batch weight"), hidden("greatest rate")


def last(name: str) -> str:
    """The blob that holds a measured value of the latest step."""
    return hidden("last", name)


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
    cursor: Literal["rows", "batches"] | None = None
    """In an epoch: what its cursor counts. The measured values are then summed."""
    logged: bool = False
    """Keep the latest step's values."""
    norms: Literal["global", "tags"] | None = None
    hooked: bool = False
    weighted: bool = False
    guarded: bool = True
    """Check the new parameters before any is stored."""


def mean_of(x: g.Tensor) -> g.Tensor:
    return (x if x.dtype.kind == "f" else x.astype(np.float64)).mean()


class StepBuilder:
    """Makes the routines of training, for one set of frozen parameters."""

    def __init__(
        self,
        definition: NetDefinition,
        settings: Settings,
        inputs: Mapping[str, Input],
        held: Collection[str],
        frozen: Collection[str],
    ) -> None:
        self.definition, self.settings, self.held, self.loss = definition, settings, held, str(definition.loss)
        self.inputs = {
            objective.ROW_WEIGHTS: Input(objective.ROW_WEIGHTS, None, Kind.AS_GIVEN, np.dtype(np.float64)),
            **inputs,
        }
        self.trained = {name: blobs for name, blobs in definition.gradients.items() if name not in frozen}
        self.untouched = {*frozen, *(slot for name in frozen for slot in definition.slots.get(name, ()))}
        self.is_sparse = any(blobs.indices for blobs in self.trained.values())
        self.listeners: list[Callable[[gradients.Gradients], object]] = []
        self.phases = definition.phases._replace(fed=tuple(inputs))
        if settings.label_smoothing:
            self.phases = objective.smoothed(self.phases, self.loss, settings.label_smoothing)
        self._routines: dict[StepKind | None, Routine] = {}
        self.derived: dict[Hashable, Any] = {}
        """What others have made from this builder, to last as long as it does."""

    def routine(self, kind: StepKind) -> Routine:
        if kind not in self._routines:
            steps = self._steps(kind)
            keep = {name for step in steps for name in step.outputs if self._lasts(name)} | {CHECKED}
            keep |= {last(name) for name in (self.logged(kind) if kind.logged else [LOSS])}
            self._routines[kind] = self.make_routine(steps, keep)
        return self._routines[kind]

    def gradient_routine(self) -> Routine:
        """Its results are the dense gradients of `trained`."""
        if None not in self._routines:
            outputs = [hidden("dense", name) for name in self.trained]
            dense = map(gradients.dense_step, self.trained, self.trained.values(), outputs)
            steps = ex.prune([*self.phases.forward, *self.phases.backward, *dense], outputs, effects=False)
            self._routines[None] = self.make_routine(steps, (), outputs)
        return self._routines[None]

    def update_routine(self, kind: StepKind, given: list[ex.Instruction]) -> Routine:
        """An update from gradients that were made elsewhere. The steps `given` put them in their blobs."""
        kind = StepKind("apply", norms=kind.norms, hooked=kind.hooked, guarded=kind.guarded)
        steps = self._applying(kind, given)
        keep = {name for step in steps for name in step.outputs if self._lasts(name)}
        return self.make_routine(steps, {*keep, CHECKED, *map(last, [*self.norm_groups(kind), RATE])})

    def _applying(self, kind: StepKind, given: list[ex.Instruction]) -> list[ex.Instruction]:
        steps = [ex.inline(g.identity, [ROWS], [CHECKED]), *given]
        return steps + self.hook_steps(kind) + self.norm_steps(kind) + self.update_steps(kind)

    def make_routine(
        self, steps: list[ex.Instruction], keep: Collection[str], results: Collection[str] = ()
    ) -> Routine:
        steps = ex.prune(steps, [*keep, *results])
        read = set(ex.free_inputs(steps))
        return Routine(
            steps, {name: blob for name, blob in self.inputs.items() if name in read}, keep, True, list(results)
        )

    def _lasts(self, name: str) -> bool:
        return name not in self.untouched and (name in self.held or name.startswith((OWN, gradients.NEW_ROWS)))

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

    def _steps(self, kind: StepKind) -> list[ex.Instruction]:
        phases = objective.weighted(self.phases, self.loss) if kind.weighted else self.phases
        if kind.part == "apply":
            return self._applying(kind, gradients.pending_steps(self.trained))
        steps = self.gradient_steps(phases, kind)
        if kind.part == "whole":
            steps += self.hook_steps(kind) + self.norm_steps(kind) + self.update_steps(kind)
        else:
            steps += self._guards(steps, [blobs.values for blobs in self.trained.values() if blobs.indices is None])
            steps += gradients.accumulation_steps(self.trained, _BATCH_WEIGHT, first=kind.part == "first")
        return steps + self.bookkeeping_steps(kind)

    def gradient_steps(self, phases: Phases, kind: StepKind) -> list[ex.Instruction]:
        """Forward and backward, and between them the measured values and the check of the loss."""
        weight = (g.Tensor.sum, objective.ROW_WEIGHTS) if kind.weighted else (g.identity, ROWS)
        return [
            *phases.forward,
            ex.inline(weight[0], [weight[1]], [_BATCH_WEIGHT]),
            ex.inline(mean_of, [self.loss], [last(LOSS)]),
            *(ex.inline(mean_of, [name], [last(name)]) for name in kind.metrics),
            ex.inline(require_finite, [last(LOSS), last(LOSS)], [CHECKED]),
            *phases.backward,
        ]

    def hook_steps(self, kind: StepKind) -> list[ex.Instruction]:
        return [gradients.GradientHook(self.trained, self.listeners).step()] if kind.hooked else []

    def norm_steps(self, kind: StepKind) -> list[ex.Instruction]:
        """The norms, their sums over the epoch, and clipping. Without them, updates fuse into the backward pass."""
        groups, most = self.norm_groups(kind), self.settings.max_gradient_norm
        if not groups and most is None:
            return []
        blobs = {last(name): members for name, members in {NORM: list(self.trained), **groups}.items()}
        steps = self._measure_norms(blobs)
        steps += [_tally(name, None) for name in groups if kind.cursor and kind.norms == "tags"]
        return steps + ([] if most is None else gradients.clip_steps(self.trained, last(NORM), most))

    def _measure_norms(self, groups: Mapping[str, list[str]]) -> list[ex.Instruction]:
        return gradients.norm_steps(self.trained, groups)

    def update_steps(self, kind: StepKind) -> list[ex.Instruction]:
        # A norm that an optimizer takes over all gradients must leave out the frozen ones too.
        steps = [
            ex.inline(g.zeros_like, [name if indices is None or kind.part == "apply" else values], [values])
            for name, (values, indices) in self.definition.gradients.items()
            if name not in self.trained
        ]
        rates: list[str] = []
        for step in self.phases.update:
            if self.untouched.isdisjoint(step.outputs):
                steps.append(step)
                if step.type == "LearningRate":
                    rates.append(hidden("rate", str(len(rates))))
                    steps.append(ex.inline(_scaled, [step.outputs[0], RATE_SCALE], [step.outputs[0], rates[-1]]))
        steps += [ex.inline(_greatest, rates, [last(RATE)])]
        if kind.guarded:
            steps += self._guards([*self.phases.forward, *steps] if kind.part == "whole" else steps, [])
            steps.append(ex.inline(_at_least_one, [last(RATE)], [_GREATEST_RATE]))
            sparse = [blobs.values for blobs in self.trained.values() if blobs.indices]
            steps += [ex.inline(require_bounded, [CHECKED, _GREATEST_RATE, values], [CHECKED]) for values in sparse]
        return steps + self._average_steps()

    def _guards(self, steps: list[ex.Instruction], others: list[str]) -> list[ex.Instruction]:
        return [ex.inline(require_finite, [CHECKED, *self.watched(steps), *others], [CHECKED])]

    def watched(self, steps: Collection[ex.Instruction]) -> list[str]:
        """The parameters and running statistics that `steps` replace as a whole."""
        written = {name for step in steps for name in step.outputs} - self.untouched
        sparse = {name for name, blobs in self.trained.items() if blobs.indices}
        return [name for name in self.definition.parameters if name in written and name not in sparse]

    def _average_steps(self) -> list[ex.Instruction]:
        decay, share = self.settings.average, hidden("average share")
        if decay is None:
            return []

        def weigh(mass: g.Tensor) -> tuple[g.Tensor, g.Tensor]:
            """Dividing by the mass so far keeps the initial weights out of the average."""
            grown = mass * decay + (1 - decay)
            return grown, (1 - decay) / grown

        def average(mean: g.Tensor, value: g.Tensor, part: g.Tensor) -> g.Tensor:
            return mean + (value - mean) * part.astype(mean.dtype)

        names = [name for name in self.definition.gradients if AVERAGE + name in self.held]
        steps = [ex.inline(average, [AVERAGE + name, name, share], [AVERAGE + name]) for name in names]
        return [ex.inline(weigh, [AVERAGE_MASS], [AVERAGE_MASS, share]), *steps]

    def bookkeeping_steps(self, kind: StepKind) -> list[ex.Instruction]:
        steps = [ex.inline(_advanced, [STEPS], [STEPS])]
        if kind.cursor:
            steps.append(ex.inline(_advanced, [CURSOR, ROWS] if kind.cursor == "rows" else [CURSOR], [CURSOR]))
            steps += [_tally(LOSS, _BATCH_WEIGHT), *(_tally(name, ROWS) for name in kind.metrics)]
        return steps


def _scaled(rate: g.Tensor, scale: g.Tensor) -> tuple[g.Tensor, g.Tensor]:
    scaled = rate * scale.astype(rate.dtype)
    return scaled, abs(scaled).reshape(()).astype(np.float32)


def _greatest(*rates: g.Tensor) -> g.Tensor:
    greatest = rates[0] if rates else g.constant(0.0)
    for rate in rates[1:]:
        greatest = g.maximum(greatest, rate)
    return greatest


def _at_least_one(rate: g.Tensor) -> g.Tensor:
    return g.maximum(rate, 1)


def _advanced(counter: g.Tensor, amount: g.Tensor | None = None) -> g.Tensor:
    return counter + (1 if amount is None else amount.astype(counter.dtype))


def _tally(name: str, weight: str | None) -> ex.Instruction:
    def tally(total: g.Tensor, mass: g.Tensor, value: g.Tensor, share: g.Tensor | int = 1) -> tuple[g.Tensor, g.Tensor]:
        return total + value.astype(np.float64) * share, mass + share

    sums = [TOTAL + name, WEIGHT + name]
    return ex.inline(tally, [*sums, last(name), *([weight] if weight else [])], sums)
