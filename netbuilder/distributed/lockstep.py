"""Keeps the loops of `fit` on all ranks at the same step."""

from __future__ import annotations

import contextlib
import functools
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from netbuilder.distributed.stepping import SharedStepper
from netbuilder.errors import DistributedError
from netbuilder.training.loop.epochs import ArrayEpochs, EpochRunner
from netbuilder.training.loop.fit import Fit
from netbuilder.training.state import CURSOR, RATE_SCALE


class LockstepSource(EpochRunner):
    """Each rank measures time and listens to callbacks on its own, so they settle on the length of each slice."""

    stepper: SharedStepper
    slice_seconds = 0.25

    def __init__(self, inner: EpochRunner) -> None:
        super().__init__(inner.stepper)
        self.inner, self.identity, self.batch_shapes = inner, inner.identity, inner.batch_shapes
        self.steps_per_epoch = inner.steps_per_epoch

    def begin(self, epoch: int) -> None:
        self.inner.begin(epoch)

    def advance(self, most: int) -> int | None:
        job = self.stepper.job
        if isinstance(self.inner, ArrayEpochs) and self.state.count(CURSOR) >= self.inner.data.rows:
            return None
        # A gradient callback may call stop, which holds from the very next step.
        wish = 1 if self.stepper.kind.hooked else most, float(self.state.memory[RATE_SCALE])
        wishes, scales = zip(*job.gather("a step of fit", wish), strict=True)
        if len(set(scales)) > 1:
            raise DistributedError(f"The ranks have different values of rate_scale, {scales}. Set it on all of them.")
        count = self.stepper.run_slice(functools.partial(self._take_steps, min(wishes)))
        self.steps_per_epoch = self.inner.steps_per_epoch
        return count or None

    def _take_steps(self, most: int) -> int:
        count = 0
        while count < most and (taken := self.stepper.step_many(self.inner, most - count) or self.inner.advance(1)):
            count += taken
        return count

    def steps_done(self) -> int:
        return self.inner.steps_done()

    def close(self) -> None:
        self.stepper.close()


class LockstepFit(Fit):
    """`stop` or Ctrl-C on any rank takes effect on all, after the same step."""

    stepper: SharedStepper
    _asked_to_stop = _interrupted = False

    @property
    def stopping(self) -> bool:
        asked = self.stepper.job.gather("the loop of fit", (self._asked_to_stop, self._interrupted))
        if any(interrupted for _, interrupted in asked):
            raise KeyboardInterrupt
        return any(stop for stop, _ in asked)

    @stopping.setter
    def stopping(self, value: bool) -> None:
        self._asked_to_stop = value

    def run(self, epochs: int, show_progress: bool) -> Any:
        with self._noting_interrupts():
            history = super().run(epochs, show_progress)
            self.stopping  # noqa: B018 (a late Ctrl-C is not lost, and rank 0's files are written when fit returns)
        return history

    @contextlib.contextmanager
    def _noting_interrupts(self) -> Iterator[None]:
        handler = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or handler is not signal.default_int_handler:
            yield
            return

        def note(number: int, frame: FrameType | None) -> None:
            self._interrupted = True

        signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, handler)
