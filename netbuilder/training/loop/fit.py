"""The loop of `fit`: epochs, validation, callbacks and the progress bar."""

from __future__ import annotations

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from netbuilder.errors import ArgumentError, whole_number
from netbuilder.training.callbacks import Callback, Checkpoint
from netbuilder.training.history import History
from netbuilder.training.loop.epochs import EpochRunner
from netbuilder.training.loop.interrupts import uninterrupted
from netbuilder.training.loop.progress import ProgressBar
from netbuilder.training.state import EPOCH, STEPS, TOTAL, WEIGHT, State
from netbuilder.training.step.builder import LOSS, RATE, last

if TYPE_CHECKING:
    from netbuilder.training.trainer import Trainer


class Hooks:
    """The callbacks of one fit, sorted by what they listen to."""

    def __init__(self, callbacks: Any) -> None:
        given = list(callbacks) if isinstance(callbacks, list | tuple) else [] if callbacks is None else [callbacks]
        for callback in given:
            if not isinstance(callback, Callback):
                raise ArgumentError(
                    f"{callback!r} is no callback. Derive from netbuilder.training.Callback and pass an instance, "
                    "or wrap a function in OnEpoch, OnStep or OnGradients."
                )
        self.all: list[Callback] = sorted(given, key=lambda callback: isinstance(callback, Checkpoint))
        self.gradients = [callback for callback in self.all if _overrides(callback, "on_gradients")]
        self.steps = [
            (callback, whole_number("every_steps", callback.every_steps))
            for callback in self.all
            if _overrides(callback, "on_step_end") and callback.every_steps is not None
        ]

    def keyed(self) -> dict[str, Callback]:
        """Under names that the same list of callbacks gets again in another process."""
        seen: Counter[str] = Counter()
        keyed = {}
        for callback in self.all:
            kind = type(callback).__name__
            keyed[f"{kind}#{seen[kind]}"] = callback
            seen[kind] += 1
        return keyed


def _overrides(callback: Callback, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)


def restart_epoch(state: State) -> None:
    for name in state.starting_with(EPOCH):
        state.memory[name][...] = 0


def provide_sums(state: State, names: Sequence[str]) -> None:
    for name in (prefix + name for name in names for prefix in (TOTAL, WEIGHT)):
        if name not in state.memory:
            state.memory.put(name, np.float64(0))


class Fit:
    """One call of `fit`. All that a resume needs is in the trainer at every moment, and none of it here."""

    def __init__(
        self, trainer: Trainer, source: EpochRunner, hooks: Hooks, validate: Callable[[], dict[str, float]] | None
    ) -> None:
        self.trainer, self.source, self.hooks, self.validate = trainer, source, hooks, validate
        self.state, self.stepper = source.state, source.stepper
        self.summed = self.stepper.builder.summed(self.stepper.kind)
        self.history = History(first_epoch=trainer.epochs + 1)
        self.stopping = False
        self._bar: ProgressBar | None = None
        shapes, steps = self.stepper.first_routine.pace
        self._slice = steps if shapes == source.batch_shapes else 1

    def run(self, epochs: int, show_progress: bool) -> History:
        provide_sums(self.state, self.summed)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.source.close)
            for callback in self.hooks.all:
                cleanup.callback(callback.close)
                callback.on_fit_begin(self.trainer)
            if show_progress and epochs:
                per_epoch = self.source.steps_per_epoch
                total = per_epoch and per_epoch * epochs - self.source.steps_done()
                self._bar = ProgressBar(total, self.trainer.epochs + epochs)
                cleanup.callback(self._bar.close)
            try:
                self._epochs(epochs)
            finally:
                self.source.settle()
            for callback in self.hooks.all:
                callback.on_fit_end(self.trainer)
        return self.history

    def _epochs(self, epochs: int) -> None:
        for left in reversed(range(epochs)):
            if self.stopping:
                return
            self.source.begin(self.trainer.epochs)
            while not self.stopping and self._advance():
                pass
            self.source.settle()
            if self.stepper.flush():
                self._report_update()
            logs = self._means(self.summed)
            if self.validate is not None:
                logs.update({f"val_{name}": value for name, value in self.validate().items()})
            if self._bar is not None:
                self._bar.expect(left * (self.source.steps_per_epoch or 0))
                self._show(0, logs)
            with uninterrupted():
                restart_epoch(self.state)
                self.trainer.history.append(logs)
                self.history.append(logs)
                for callback in self.hooks.all:
                    callback.on_epoch_end(self.trainer, dict(logs))

    def _advance(self) -> bool:
        """Take the steps up to the next callback, or as many as fit in one slice of time."""
        steps = self.state.count(STEPS)
        most = min([self._slice, *(every - steps % every for _, every in self.hooks.steps)])
        began = time.perf_counter()
        count = self.source.advance(most)
        if not count:
            return count is not None
        if count == self._slice or time.perf_counter() - began > self.source.slice_seconds:
            fitting = self.source.slice_seconds * count / max(time.perf_counter() - began, 1e-9)
            self._slice = max(1, int(min(fitting, 32 * count)))
            self.stepper.first_routine.pace = self.source.batch_shapes, self._slice
        if self._bar is not None:
            self._show(count, self._means([LOSS, *self.stepper.kind.metrics]))
        if due := [callback for callback, every in self.hooks.steps if (steps + count) % every == 0]:
            self.source.settle()
            logs = self._latest()
            for callback in due:
                callback.on_step_end(self.trainer, dict(logs))
        return True

    def _report_update(self) -> None:
        """The update from the gradients left over at an epoch's end has no step, and may be the epoch's only one."""
        names = self.stepper.builder.logged(self.stepper.kind)
        logs = {name: float(self.state.memory[last(name)]) for name in names if last(name) in self.state.memory}
        for callback, every in self.hooks.steps:
            if callback.needs_gradient_norm and self.state.count(STEPS) % every == 0:
                callback.on_step_end(self.trainer, dict(logs))

    def _means(self, names: Sequence[str]) -> dict[str, float]:
        sums = {
            name: (float(self.state.memory[TOTAL + name]), float(self.state.memory[WEIGHT + name])) for name in names
        }
        return {name: total / weight if weight else math.nan for name, (total, weight) in sums.items()}

    def _latest(self) -> dict[str, float]:
        kind = self.stepper.kind
        names = self.stepper.builder.logged(kind) if self.stepper.has_updated else [LOSS, *kind.metrics]
        return {name: float(self.state.memory[last(name)]) for name in names}

    def _show(self, steps: int, values: dict[str, float]) -> None:
        assert self._bar is not None
        rate = {"lr": float(self.state.memory[last(RATE)])} if last(RATE) in self.state.memory else {}
        self._bar.advance(steps, self.trainer.epochs + 1, values | rate)
