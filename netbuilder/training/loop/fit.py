"""The loop of `fit`: epochs, validation, callbacks and the progress bar."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from netbuilder.training.callbacks import Callback
from netbuilder.training.gradients import Gradients
from netbuilder.training.history import History
from netbuilder.training.loop.bar import ProgressBar
from netbuilder.training.loop.epochs import EpochRunner
from netbuilder.training.loop.hooks import Hooks
from netbuilder.training.loop.interrupts import uninterrupted
from netbuilder.training.state import EPOCH, STEPS, TOTAL, WEIGHT, State
from netbuilder.training.step.builder import RATE
from netbuilder.training.step.measures import LOSS, last, merged

if TYPE_CHECKING:
    from netbuilder.training.trainer import Trainer


def restart_epoch(state: State) -> None:
    for name in state.starting_with(EPOCH):
        state.memory[name][...] = 0


class Fit:
    """One call of `fit`. All that a resume needs is in the trainer at every moment, and none of it here.

    Args:
        score: Gives what is measured after an epoch, such as the validation loss.
        should_stop: Given whether this process was asked to stop, says whether all do.
    """

    def __init__(
        self,
        trainer: Trainer,
        epochs: EpochRunner,
        hooks: Hooks,
        score: Callable[[], dict[str, float]],
        should_stop: Callable[[bool], bool],
    ) -> None:
        self.trainer, self.epochs, self.hooks, self.score, self.should_stop = trainer, epochs, hooks, score, should_stop
        self.stepper = stepper = epochs.stepper
        self.state, self.builder, self.kind = stepper.state, stepper.builder, stepper.kind
        self.history = History(first_epoch=trainer.epochs + 1)
        self.is_asked_to_stop = False
        self.thread = threading.get_ident()
        self._bar: ProgressBar | None = None
        shapes, steps = self.builder.derived.get((Fit, self.kind), (None, 1))
        self._slice = steps if shapes == epochs.batch_shapes else 1
        """How many steps fit in one slice of time. The next fit on such batches starts from it."""

    def run(self, count: int, show_progress: bool) -> History:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.epochs.close)
            cleanup.callback(self.builder.listeners.clear)
            self.builder.listeners += [functools.partial(self._show_gradients, each) for each in self.hooks.gradients]
            for callback in self.hooks.all:
                cleanup.callback(callback.close)
                callback.on_fit_begin(self.trainer)
            if show_progress and count:
                per_epoch = self.epochs.steps_per_epoch
                total = per_epoch and per_epoch * count - self.epochs.steps_done()
                self._bar = ProgressBar(total, self.trainer.epochs + count)
                cleanup.callback(self._bar.close)
            try:
                self._run_epochs(count)
            finally:
                self.epochs.settle()
            for callback in self.hooks.all:
                callback.on_fit_end(self.trainer)
        return self.history

    def _show_gradients(self, callback: Callback, gradients: Gradients) -> object:
        try:
            return callback.on_gradients(self.trainer, gradients)
        finally:
            self.state.touch()  # Whatever it predicted with is about to change.

    def _run_epochs(self, count: int) -> None:
        for left in reversed(range(count)):
            if self.should_stop(self.is_asked_to_stop):
                return
            self.epochs.begin(self.trainer.epochs)
            while not self.should_stop(self.is_asked_to_stop) and self._advance():
                pass
            self.epochs.settle()
            if self.stepper.flush():
                self._report_update()
            logs = self._means(self.builder.summed(self.kind)) | self.score()
            if self._bar is not None:
                self._bar.expect(left * (self.epochs.steps_per_epoch or 0))
                self._show(0, logs)
            with uninterrupted():
                restart_epoch(self.state)
                histories = [self.trainer.history, self.history]
                for history in histories:
                    history.append(logs)
                self.hooks.end_epoch(self.trainer, logs, histories)

    def _advance(self) -> bool:
        """Take the steps up to the next callback, or as many as fit in one slice of time."""
        steps = self.state.count(STEPS)
        most = min([self._slice, *(every - steps % every for _, every in self.hooks.steps)])
        began = time.perf_counter()
        count = self.stepper.advance(self.epochs, most)
        if not count:
            return count is not None
        seconds = time.perf_counter() - began
        if count == self._slice or seconds > self.stepper.slice_seconds:
            fitting = self.stepper.slice_seconds * count / max(seconds, 1e-9)
            self._slice = max(1, int(min(fitting, 32 * count)))
            self.builder.derived[Fit, self.kind] = self.epochs.batch_shapes, self._slice
        if self._bar is not None:
            self._show(count, self._means([LOSS, *self.kind.metrics]))
        if due := [callback for callback, every in self.hooks.steps if (steps + count) % every == 0]:
            self.epochs.settle()
            names = self.builder.logged(self.kind) if self.stepper.has_updated else [LOSS, *self.kind.metrics]
            self.hooks.end_step(self.trainer, due, self._latest(names))
        return True

    def _report_update(self) -> None:
        """The update from the gradients left over at an epoch's end has no step, and may be the epoch's only one."""
        steps = self.state.count(STEPS)
        due = [callback for callback, every in self.hooks.steps if callback.needs_gradient_norm and steps % every == 0]
        self.hooks.end_step(self.trainer, due, self._latest(self.builder.logged(self.kind)))

    def _means(self, names: Sequence[str]) -> dict[str, float]:
        memory, labels = self.state.memory, (name.removeprefix(TOTAL) for name in self.state.starting_with(TOTAL))
        totals = {label: (float(memory[TOTAL + label]), float(memory[WEIGHT + label])) for label in labels}
        return {name: merged(name, totals) for name in names}

    def _latest(self, names: Sequence[str]) -> dict[str, float]:
        return {name: float(self.state.memory[last(name)]) for name in names if last(name) in self.state.memory}

    def _show(self, steps: int, values: dict[str, float]) -> None:
        assert self._bar is not None
        rate = {"lr": float(self.state.memory[last(RATE)])} if last(RATE) in self.state.memory else {}
        self._bar.advance(steps, self.trainer.epochs + 1, values | rate)
