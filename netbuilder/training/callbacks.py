"""Code that runs during `fit`: the base class, and the callbacks that most runs want."""

from __future__ import annotations

import csv
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from netbuilder.errors import ArgumentError, did_you_mean, real_number, require, whole_number
from netbuilder.training.archive import PathLike
from netbuilder.training.gradients import Gradients

if TYPE_CHECKING:
    from netbuilder.training.trainer import Trainer

Logs = dict[str, float]


class Callback:
    """Override the hooks that you need. Only `on_gradients` and `on_step_end` bring Python into an epoch.

    One step runs forward, backward, `on_gradients`, the global norm, clipping, the update, and `on_step_end`.
    """

    every_steps: int | None = 1
    """`on_step_end` runs when `trainer.steps` is a multiple of this. The steps between stay in compiled code."""

    needs_gradient_norm = False
    """Whether the logs of `on_step_end` must hold "gradient_norm". With accumulation, only those of an update do, and
    the update that ends an epoch early brings a call of its own."""

    every_rank = True
    """In a distributed job, whether all processes run it. One that only prints or writes files needs just the first."""

    state: dict[str, Any]
    """Set before `on_fit_begin`, and kept in checkpoints. Values are arrays, or anything that JSON can hold."""

    def on_fit_begin(self, trainer: Trainer) -> None:
        """Runs before the first step, once the data has passed its checks."""

    def on_gradients(self, trainer: Trainer, gradients: Gradients) -> object:
        """Runs after the backward pass. Change a gradient in place, assign another, or return a dict of new ones."""
        return None

    def on_step_end(self, trainer: Trainer, logs: Logs) -> None:
        """Runs after the update. `logs` holds this step's loss and metrics."""

    def on_epoch_end(self, trainer: Trainer, logs: Logs) -> None:
        """Runs after validation. `logs` holds what the history got for this epoch.

        A number that is added to `logs` reaches the history, the monitors and the log files.
        """

    def is_warming_up(self, trainer: Trainer) -> bool:
        """True while the net is not yet what this callback will make of it. `EarlyStopping` passes such epochs over."""
        return False

    def on_fit_end(self, trainer: Trainer) -> None:
        """Runs when `fit` is about to return, but not when it raises."""

    def close(self) -> None:
        """Runs last, also when `fit` raises: release files here."""


class _FunctionCallback(Callback):
    def __init__(self, function: Callable[[Trainer, Any], object]) -> None:
        if not callable(function):
            raise ArgumentError(f"{type(self).__name__} needs a function of two arguments, not {function!r}.")
        self.function = function


class OnGradients(_FunctionCallback):
    """Call `function(trainer, gradients)` after each backward pass."""

    def on_gradients(self, trainer: Trainer, gradients: Gradients) -> object:
        return self.function(trainer, gradients)


class OnStep(_FunctionCallback):
    """Call `function(trainer, logs)` after every `every_steps` steps."""

    def __init__(self, function: Callable[[Trainer, Logs], object], every_steps: int = 1) -> None:
        super().__init__(function)
        self.every_steps = whole_number("every_steps", every_steps)

    def on_step_end(self, trainer: Trainer, logs: Logs) -> None:
        self.function(trainer, logs)


class OnEpoch(_FunctionCallback):
    """Call `function(trainer, logs)` after each epoch."""

    def on_epoch_end(self, trainer: Trainer, logs: Logs) -> None:
        self.function(trainer, logs)


def _usual_mode(name: str) -> str | None:
    rises = "acc" in name.lower()
    return None if rises == ("loss" in name.lower()) else "max" if rises else "min"


class Monitor(Callback):
    """Follows one value of the logs, and counts the epochs since it last improved."""

    def __init__(self, monitor: str | None, mode: str | None, min_delta: float) -> None:
        if mode not in (None, "min", "max"):
            raise ArgumentError(f"mode must be 'min' or 'max', not {mode!r}.")
        self.monitor = None if monitor is None else str(monitor)
        self.mode, self._stated_mode = mode or _usual_mode(self.monitor or "loss"), mode
        self.min_delta = real_number("min_delta", min_delta, zero=True)

    def watched(self, names: list[str]) -> str:
        """The name to follow among those that the logs will hold."""
        name = self.monitor or ("val_loss" if "val_loss" in names else "loss")
        if name not in names:
            hint = " Pass validation= to fit." if name.removeprefix("val_") in names else did_you_mean(name, names)
            raise ArgumentError(f"{type(self).__name__} monitors {name!r}, but fit measures only {names}.{hint}")
        return name

    def _expect(self, modes: Mapping[str, str | None], may_be_added: bool) -> bool:
        """Whether fit itself measures the value. `modes` has all that it does, with the mode of each `Metric`."""
        is_measured = self.monitor is None or self.monitor in modes or not may_be_added
        name = self.watched(list(modes)) if is_measured else str(self.monitor)
        self.mode = self._stated_mode or modes.get(name) or _usual_mode(name)
        if self.mode is None:
            raise ArgumentError(f"Say whether {name!r} should fall or rise: pass mode='min' or mode='max'.")
        return is_measured

    def _improved(self, logs: Logs) -> bool:
        name = self.watched(list(logs))
        if self.state.get("watched", [name, self.mode]) != [name, self.mode]:  # Inherited from a run with another goal.
            self.state.clear()
        self.state["watched"] = [name, self.mode]
        value = logs[name] * (1 if self.mode == "min" else -1)
        improved = value < self.state.get("best", math.inf) - self.min_delta
        if improved:
            self.state["best"] = value
        self.state["waited"] = 0 if improved else self.state.get("waited", 0) + 1
        return improved


class EarlyStopping(Monitor):
    """Stop after `patience` epochs without improvement, and end the fit with the best epoch's weights.

    `monitor` defaults to "val_loss", or to "loss" when there is no validation. The optimizers' slots go back with
    the weights, so that training can go on from there. `best_epoch` says which epoch won. Epochs from before
    a pruning schedule has reached its last values do not count.
    """

    _counts = True
    _scored: dict[str, Any] | None = None

    def __init__(
        self,
        monitor: str | None = None,
        patience: int = 5,
        *,
        min_delta: float = 0.0,
        mode: str | None = None,
        restore_best: bool = True,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self.patience = whole_number("patience", patience, least=0)
        self.restore_best = restore_best
        self.best_epoch: int | None = None

    def _note_scored(self, trainer: Trainer, counts: bool, may_change: bool) -> None:
        """Runs before any callback has seen the epoch, and so before any has changed the net that was scored."""
        self._counts = counts
        self._scored = trainer.get_state() if counts and may_change and self.restore_best else None

    def on_epoch_end(self, trainer: Trainer, logs: Logs) -> None:
        scored, self._scored = self._scored, None
        if not self._counts:
            self.state.clear()
        elif self._improved(logs):
            self.state["epoch"] = trainer.epochs
            if self.restore_best:
                self.state.update({f"best/{name}": array for name, array in (scored or trainer.get_state()).items()})
        elif self.state["waited"] >= self.patience:
            trainer.stop()

    def on_fit_end(self, trainer: Trainer) -> None:
        self.best_epoch = self.state.get("epoch")
        trainer.set_state({key[5:]: array for key, array in self.state.items() if key.startswith("best/")})
        self.state.clear()


class ReduceRateOnPlateau(Monitor):
    """Multiply every learning rate by `factor` after `patience` epochs without improvement.

    It lowers `trainer.rate_scale`, but not below `min_scale`, so schedules and the ratios between contexts stay.
    """

    def __init__(
        self,
        monitor: str | None = None,
        patience: int = 3,
        *,
        factor: float = 0.1,
        min_scale: float = 0.0,
        min_delta: float = 0.0,
        mode: str | None = None,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self.patience = whole_number("patience", patience, least=0)
        self.factor = real_number("factor", factor, below=1)
        self.min_scale = real_number("min_scale", min_scale, zero=True)

    def on_epoch_end(self, trainer: Trainer, logs: Logs) -> None:
        if not self._improved(logs) and self.state["waited"] >= self.patience:
            trainer.rate_scale = min(trainer.rate_scale, max(trainer.rate_scale * self.factor, self.min_scale))
            self.state["waited"] = 0


class GradientTolerance(Callback):
    """Stop after the first step whose global gradient norm, before clipping, is under `tolerance`."""

    needs_gradient_norm = True

    def __init__(self, tolerance: float) -> None:
        self.tolerance = real_number("tolerance", tolerance)

    def on_step_end(self, trainer: Trainer, logs: Logs) -> None:
        if logs.get("gradient_norm", math.inf) < self.tolerance:
            trainer.stop()


class Checkpoint(Callback):
    """Save the trainer every `every_epochs` epochs, or every `every_steps` steps, and when `fit` returns.

    `path` may hold `{epoch}` and `{step}`, to keep each file. Its folder is made if need be. Checkpoints run after
    all other callbacks, so that the file holds what those changed.
    """

    every_rank = False

    def __init__(self, path: PathLike, *, every_epochs: int | None = None, every_steps: int | None = None) -> None:
        self.path = os.fspath(path)
        if every_epochs is None and every_steps is None:
            every_epochs = 1
        self.every_epochs = None if every_epochs is None else whole_number("every_epochs", every_epochs)
        self.every_steps = None if every_steps is None else whole_number("every_steps", every_steps)
        try:
            self.path.format(epoch=0, step=0)
        except (KeyError, IndexError, ValueError, AttributeError, TypeError):
            raise ArgumentError(
                f"The path {self.path!r} may hold only {{epoch}} and {{step}}. Double any other brace."
            ) from None

    def _prepared_path(self, trainer: Trainer) -> Path:
        path = Path(self.path.format(epoch=trainer.epochs, step=trainer.steps))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ArgumentError(f"Cannot make the folder of the checkpoint {str(path)!r}: {error}.") from error
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise ArgumentError(f"Cannot write the checkpoint {str(path)!r}. Name a file in a writable folder.")
        return path

    def on_fit_begin(self, trainer: Trainer) -> None:
        self._prepared_path(trainer)  # a bad path must not wait for the end of a long epoch

    def on_step_end(self, trainer: Trainer, logs: Logs) -> None:
        trainer.save(self._prepared_path(trainer))

    def on_epoch_end(self, trainer: Trainer, logs: Logs) -> None:
        if self.every_epochs and trainer.epochs % self.every_epochs == 0:
            trainer.save(self._prepared_path(trainer))

    def on_fit_end(self, trainer: Trainer) -> None:
        trainer.save(self._prepared_path(trainer))


class CsvLog(Callback):
    """Keep the trainer's whole history in a CSV file, one line for each epoch. A resumed run goes on in it."""

    every_rank = False

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self._columns: list[str] = []

    def on_fit_begin(self, trainer: Trainer) -> None:
        self._columns = []
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch()
        except OSError as error:
            raise ArgumentError(f"Cannot write the log {str(self.path)!r}: {error}.") from error

    def on_epoch_end(self, trainer: Trainer, logs: Logs) -> None:
        history = trainer.history
        afresh = self._columns != list(history)
        self._columns = list(history)
        with open(self.path, "w" if afresh else "a", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            if afresh:
                # A spreadsheet would run a name that starts like a formula.
                writer.writerow(["epoch", *("'" + name if name[:1] in "=+-@" else name for name in history)])
            for index in range(0 if afresh else len(history.epochs) - 1, len(history.epochs)):
                values = [column[index] for column in history.values()]
                writer.writerow([history.epochs[index], *("" if math.isnan(value) else value for value in values)])


class TensorBoard(Callback):
    """Write each epoch's values, and with `every_steps` some steps' too, as TensorBoard events in `folder`.

    Needs the `tensorboard` extra.
    """

    every_rank = False

    def __init__(self, folder: PathLike, *, every_steps: int | None = None) -> None:
        require("tensorboardX", "tensorboard")
        self.folder = os.fspath(folder)
        self.every_steps = None if every_steps is None else whole_number("every_steps", every_steps)
        self._writer: Any = None

    def on_fit_begin(self, trainer: Trainer) -> None:
        # Event files are named by the second, so two short fits would share one name.
        suffix = f".{os.getpid()}.{trainer.steps}"
        self._writer = require("tensorboardX", "tensorboard").SummaryWriter(self.folder, filename_suffix=suffix)

    def on_step_end(self, trainer: Trainer, logs: Logs) -> None:
        for name, value in logs.items():
            self._writer.add_scalar(f"step/{name}", value, trainer.steps)

    def on_epoch_end(self, trainer: Trainer, logs: Logs) -> None:
        for name, value in logs.items():
            self._writer.add_scalar(name, value, trainer.epochs)
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None
