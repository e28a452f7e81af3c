"""Trains a model, in compiled code, on state of its own."""

from __future__ import annotations

import copy
import dataclasses
import os
import threading
import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from netbuilder.compiler.profiler import Profile
from netbuilder.errors import (
    ArgumentError,
    CheckpointError,
    NetBuilderError,
    NetBuilderWarning,
    real_number,
    whole_number,
)
from netbuilder.runtime.collector import collector_paused
from netbuilder.training.archive import PathLike
from netbuilder.training.feeding.tables import is_stream
from netbuilder.training.files.checkpoint import Contents, Progress, parameters_archive
from netbuilder.training.files.container import write_archive
from netbuilder.training.history import History
from netbuilder.training.loop import bar, preparing
from netbuilder.training.loop.epochs import ArrayEpochs, EpochRunner
from netbuilder.training.loop.fit import Fit, restart_epoch
from netbuilder.training.loop.hooks import Hooks
from netbuilder.training.loop.interrupts import uninterrupted
from netbuilder.training.loop.stepping import Stepper
from netbuilder.training.net import TrainedNet
from netbuilder.training.state import CURSOR, OWN, PENDING_STEPS, RATE_SCALE, SEED, SKIPPED, STEPS, State
from netbuilder.training.step.bound import BoundRoutine, bind
from netbuilder.training.step.builder import Settings, StepKind
from netbuilder.training.step.catalogue import Catalogue
from netbuilder.training.step.definition import NetDefinition, is_many, names_of
from netbuilder.training.step.goals import Goal
from netbuilder.training.step.measures import LOSS, last
from netbuilder.training.step.recording import recorded
from netbuilder.training.strategy import Peers, Strategy, peers_of

_LAST_LOSS = last(LOSS)


class Trainer(TrainedNet):
    """Trains `model` to lower the blob `loss`. It changes neither the model nor a workspace.

    The model may be forward-only, or already have its gradient operators and a `build_*` optimizer.

    Args:
        optimizer: For the parameters that no `UseOptimizer` context covers.
        seed: Fixes the initial values, the shuffling and dropout. Without one, `trainer.seed` tells what was drawn.
        threads: The most threads to use; by default, all the cores that this process may use.
        max_gradient_norm: Scale all gradients down together whenever their global norm exceeds this.
        accumulate: Update once in so many batches, from their mean gradient, and at the end of each epoch.
        label_smoothing: The share of each target's probability that training spreads over all classes.
        average: Keep a moving average of the weights with this decay, such as 0.999, and predict with it.
        strategy: How the processes of an MPI job share the work. See `netbuilder.distributed`.
    """

    @collector_paused()
    def __init__(
        self,
        model: Any,
        loss: Any,
        *,
        optimizer: Any = None,
        seed: int | None = None,
        threads: int | None = None,
        max_gradient_norm: float | None = None,
        accumulate: int = 1,
        label_smoothing: float = 0.0,
        average: float | None = None,
        strategy: Strategy | None = None,
    ) -> None:
        settings = Settings(
            None if max_gradient_norm is None else real_number("max_gradient_norm", max_gradient_norm),
            whole_number("accumulate", accumulate),
            real_number("label_smoothing", label_smoothing, zero=True, below=1),
            None if average is None else real_number("average", average, below=1),
        )
        seed = None if seed is None else whole_number("seed", seed, least=0)
        threads = None if threads is None else whole_number("threads", threads)
        peers = peers_of(strategy)
        with peers.together():
            recording = recorded(model, loss, optimizer, settings)
            self._assemble(recording.definition, settings, peers.open_state(recording, seed, threads), peers)
        self._draws = np.random.default_rng([self.seed, 1])
        self._catalogue.builder()  # What is wrong with an update shows now.

    def _assemble(self, definition: NetDefinition, settings: Settings, state: State, peers: Peers) -> None:
        self._open(definition, state, peers.rewrite)
        state.assign({CURSOR: np.array(0, np.int64), RATE_SCALE: np.array(1.0)})
        self._peers, self._progress = peers, Progress()
        self._catalogue = Catalogue(definition, peers.running, settings, self._inputs, state)
        self._shortcuts: dict[Hashable, BoundRoutine] = {}
        """By the arguments of `step`, what its last call with them ran on."""
        self._fit: Fit | None = None

    @property
    def seed(self) -> int:
        return self._state.count(SEED)

    @property
    def steps(self) -> int:
        """How many batches have been trained on."""
        return self._state.count(STEPS)

    @property
    def epochs(self) -> int:
        """How many epochs have been finished."""
        return len(self.history.epochs)

    @property
    def history(self) -> History:
        """Every epoch so far, over all calls of `fit`."""
        return self._progress.history

    @history.setter
    def history(self, history: History) -> None:
        self._progress.history = history

    @property
    def rate_scale(self) -> float:
        """A factor on every learning rate, on top of its schedule. Setting it compiles nothing."""
        return float(self._state.memory[RATE_SCALE])

    @rate_scale.setter
    def rate_scale(self, scale: float) -> None:
        with self._state.lock:
            self._state.assign({RATE_SCALE: np.array(real_number("rate_scale", scale, zero=True))})

    @property
    def frozen(self) -> list[str]:
        """The parameters that `freeze` holds still."""
        return [name for name in self._definition.parameters if name in self._catalogue.frozen]

    @property
    def programs(self) -> Any:
        """With parameter servers: what they and the workers run."""
        return self._peers.programs

    def step(self, batch: Any, loss: Any = None, only: Any = None, outputs: Any = None) -> Any:
        """Update the parameters from one batch, and return its loss from before the update.

        Args:
            loss: Another blob to lower, in place of the trainer's loss.
            only: Names, tags or globs of the parameters to update. The others, their slots and their counts of steps
                stay as they are.
            outputs: Blobs of the forward pass. With them, the result is the loss and a list of their values.

            trainer.step(batch, loss="generator_loss", only="generator/*")
        """
        state = self._state
        key = None if loss is None and only is None and outputs is None else _key(loss, only, outputs)
        with state.lock:
            bound = self._shortcuts.get(key)
            if bound is not None and bound.refeed(batch):
                state.touch()
                bound.run()
                results = bound.results
            else:
                results = self._step_anew(batch, loss, only, outputs, key)
            value = state.memory[_LAST_LOSS].item()
            return value if outputs is None else (value, [state.copy_of(name) for name in results])

    @collector_paused()
    def _step_anew(self, batch: Any, loss: Any, only: Any, outputs: Any, key: Hashable) -> list[str]:
        definition = self._definition
        with self._peers.together():
            self._require_idle("take a step")
            if key is not None:
                self._peers.require_alone("loss=, only= or outputs= in step")
            loss = None if loss is None or loss == definition.loss else definition.require_blob(loss, "the loss")
            builder = self._catalogue.builder(Goal(loss, None if only is None else frozenset(definition.select(only))))
            shown = () if outputs is None else definition.require_blobs(outputs)
            stepper = self._peers.stepper(builder, StepKind(outputs=tuple(shown)))
            bound = stepper.step_batch(self._reader(is_training=True)(batch, stepper.inputs))
            if bound is not None and type(batch) is dict:
                bound.accept(batch, self.input_types)
                self._shortcuts[key] = bound
            return stepper.bound.results if shown else []

    def gradients(self, batch: Any, of: Any = None, wrt: Any = None) -> dict[str, np.ndarray]:
        """Dense gradients by name, before any clipping or decay. Changes nothing.

        Args:
            of: The blob whose sum to differentiate; by default the loss.
            wrt: Parameters, inputs or blobs between them. By default, each trained parameter that `of` depends on.
        """
        of = None if of is None else self._definition.require_blob(of, "of=")
        wrt = None if wrt is None else tuple(dict.fromkeys(self._definition.require_blobs(wrt, "wrt=")))
        with self._state.lock:
            builder = self._catalogue.builder()
            routine, names = builder.once(("gradients", of, wrt), lambda: builder.gradient_routine(of, wrt))
            bound = bind(self._state, routine, self._reader()(batch, routine.inputs))
            bound.run()
            return dict(zip(names, map(self._state.copy_of, bound.results), strict=True))

    def fit(
        self,
        data: Any,
        *,
        batch_size: int | None = None,
        epochs: int,
        shuffle: bool = True,
        validation: Any = None,
        metrics: Any = (),
        callbacks: Any = (),
        progress: bool | None = None,
        class_weights: Any = None,
        sample_weights: Any = None,
        gradient_norms: bool = False,
        pad: Mapping[Any, float] | None = None,
    ) -> History:
        """Train for `epochs` more epochs, and return each one's mean "loss", metrics and "val_..." values.

        Ctrl-C raises `KeyboardInterrupt` between two steps; the rest of that epoch is the first of the next `fit`.

        Args:
            data: Maps input blobs to arrays with one row for each sample, as a dict or a pandas frame does. Or an
                iterable of such batches, or a function that returns one for each epoch: those are taken as they come.
            batch_size: Needed for arrays. The last batch may be shorter.
            validation: Like `data`; evaluated after each epoch.
            metrics: Blobs whose means to report beside the loss, and `Metric` objects.
            progress: Whether to show a bar. By default, only on a terminal.
            class_weights: A weight for each class, or a dict with those that are not 1.
            sample_weights: A weight for each row, or the key in `data` that holds them.
            gradient_norms: Report the mean "gradient_norm", and "gradient_norm/TAG" for each tag.
            pad: Inputs that are lists of arrays of any lengths, each with the value to pad them with. A batch is as
                long as its longest row, and with `shuffle` rows of like length share one.
        """
        epochs = whole_number("epochs", epochs, least=0)
        batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
        with self._state.lock, self._peers.together():
            self._require_idle("call fit")
            hooks, builder, show = Hooks(callbacks), self._catalogue.builder(), bar.wanted(progress)
            blobs, functions = self._checked_metrics(metrics)
            if epochs > 1 or functions:
                preparing.require_repeatable(data=data, validation=validation if epochs > 1 else None)
            weights = preparing.row_weights(builder, class_weights, sample_weights)
            needs_norm = any(callback.needs_gradient_norm for callback in hooks.all)
            kind = StepKind(
                metrics=blobs,
                cursor="batches" if is_stream(data) else "rows",
                logged=show or bool(hooks.steps),
                norms=None if not builder.trained else "tags" if gradient_norms else "global" if needs_norm else None,
                hooked=bool(hooks.gradients),
                weighted=weights is not None,
                classes=weights.classes if weights else None,
            )
            stepper = self._peers.stepper(builder, kind)
            read = self._reader(pad, [weights.key] if weights and weights.key else [], is_training=True)
            runner = preparing.epochs_of(stepper, data, read, batch_size, bool(shuffle), weights, hooks)
            modes = dict.fromkeys(builder.summed(kind)) | {metric.name: metric.mode for metric in functions}
            if validation is not None:
                inputs = self._predictor.query(list(self._reported(blobs).values())).inputs
                preparing.check_validation(stepper, validation, read, inputs, batch_size)
                modes |= {f"val_{name}": modes[name] for name in (LOSS, *blobs, *(x.name for x in functions))}
            hooks.expect(modes)

            def score() -> dict[str, float]:
                logs = self._measured(functions, data, read, None if is_stream(data) else batch_size)
                if validation is not None:
                    size = None if is_stream(validation) else batch_size
                    found = self._evaluated(validation, blobs, functions, read, size, self._peers)
                    logs |= {f"val_{name}": value for name, value in found.items()}
                return logs

            facts = {"epochs": epochs, "whether there is validation": validation is not None}
            with self._peers.fitting(runner, hooks, facts):
                self._metrics = (*blobs, *functions)
                return self._run_fit(runner, hooks, score, epochs, show and not self._peers.turn)

    def _run_fit(self, runner: EpochRunner, hooks: Hooks, score: Any, epochs: int, show: bool) -> History:
        progress = self._progress
        if self._state.count(CURSOR) and progress.epoch_source != runner.identity:
            message = "The interrupted epoch had other data or another shuffle setting, so it starts again."
            warnings.warn(message, NetBuilderWarning, stacklevel=3)
            restart_epoch(self._state)
        progress.attach(hooks.keyed(), runner.identity)
        self._shortcuts.clear()
        self._fit = Fit(self, runner, hooks, score, self._peers.should_stop)
        try:
            history = self._fit.run(epochs, show)
        finally:
            self._fit = None
        progress.finish()
        return history

    def stop(self) -> None:
        """Make the running `fit` end its epoch after the present step, and return. For callbacks and other threads."""
        if (fit := self._fit) is not None:
            fit.is_asked_to_stop = True

    def _require_idle(self, action: str) -> None:
        if self._fit is not None and self._fit.thread == threading.get_ident():  # A forked child has no other's fit.
            raise ArgumentError(f"A callback cannot {action} while fit runs. Call trainer.stop(), and do it after.")

    def profile(
        self, data: Any, *, batch_size: int, steps: int = 100, pad: Mapping[Any, float] | None = None
    ) -> Profile:
        """Time each kernel of `fit`'s step, on a copy of this trainer. Print the result for a table.

        With `pad`, the batches are as long as the longest row. The result's `pins` name each operator that needs a
        plain number for the size of an input, and so a new plan whenever that size changes.
        """
        twin, steps = copy.deepcopy(self), whole_number("steps", steps)
        stepper = Stepper(twin._catalogue.builder(), StepKind(cursor="rows"))
        size = whole_number("batch_size", batch_size)
        runner = preparing.epochs_of(stepper, data, twin._reader(pad), size, True, None, Hooks(()))
        if not isinstance(runner, ArrayEpochs) or runner.compiled is None:
            raise ArgumentError("Only a compiled epoch can be profiled: pass arrays, and use no accumulation.")
        restart_epoch(twin._state)
        timed, sample = runner.compiled.profile(steps), runner.compiled.data.take(slice(size))
        return dataclasses.replace(timed, pins=bind(twin._state, stepper.routine(sample), sample).pins())

    def freeze(self, names: Any) -> None:
        """Stop training the parameters that `names` picks by name, tag or glob. All slots are kept as they are.

        A batch norm whose running statistics are frozen normalizes by them, as it does in `predict`.
        """
        self._set_frozen({*self.frozen, *self._definition.select(names)})

    def thaw(self, names: Any = None) -> None:
        """Undo `freeze`, for `names` or for all."""
        chosen, frozen = self.frozen if names is None else self._definition.select(names), set(self.frozen)
        if chosen and all(name not in frozen and name not in self._definition.gradients for name in chosen):
            raise ArgumentError(
                f"{chosen[0]!r} has no optimizer, so it cannot be thawed. In place of Frozen(), give it the "
                "optimizer that it will need, and call trainer.freeze before the first fit."
            )
        self._set_frozen(frozen.difference(chosen))

    def _set_frozen(self, frozen: set[str]) -> None:
        with self._state.lock, self._peers.changing("freeze or thaw", sorted(frozen)):
            self._require_idle("freeze or thaw")
            if frozen != set(self.frozen):
                if self._state.count(PENDING_STEPS):
                    Stepper(self._catalogue.builder(), StepKind()).flush()
                self._catalogue.reset(frozen)

    def set_params(self, params: Mapping[Any, Any]) -> None:
        with self._state.lock, self._peers.changing("set_params", params):
            super().set_params(params)

    def set_state(self, arrays: Mapping[Any, Any]) -> None:
        with self._state.lock, self._peers.changing("set_state", arrays):
            super().set_state(arrays)
            if SKIPPED in arrays and self._fit is None:
                self._catalogue.reset(self.frozen)

    def run_net(self, net: Any, outputs: Any = ()) -> dict[str, np.ndarray]:
        with self._state.lock, self._peers.changing("run_net"):
            return super().run_net(net, outputs)

    def save(self, path: PathLike, names: Any = None) -> None:
        """Write the net and all that an exact resume needs to one file, atomically.

        With `names` (names, tags or globs), write only those parameters, for `load`.
        """
        with self._state.lock:
            if self._fit is not None:
                self._fit.epochs.settle()
            if names is not None:
                write_archive(path, parameters_archive(self._definition, self.get_params(names, evaluation=True)))
                return
            if unsaved := [name for name in self._state.names if name not in self._state.memory]:
                warnings.warn(f"{unsaved} hold no numbers, and are not saved.", NetBuilderWarning, stacklevel=2)
            self._peers.write(path, self._contents())

    def load(self, path: PathLike, names: Any = None) -> None:
        """Resume from a checkpoint of the same net and optimizers. If it is refused, the trainer is unchanged.

        With `names` (names, tags or globs; "*" for all), take only those parameters, from a checkpoint of any net.
        A file that `save(path, names=...)` wrote gives the parameters that it has.
        """
        with self._state.lock, self._peers.changing("load", names if isinstance(names, str | None) else "a list"):
            contents, shown = self._peers.read(path, resumes=names is None), os.fspath(path)
            if names is None and contents.is_whole:
                self._require_idle("load a whole checkpoint")
                contents.require_fit(self._definition, self._state, shown)
                with uninterrupted():
                    self._resume(contents)
                return
            has_all = not contents.is_whole and names in (None, "*")
            chosen = list(contents.definition.parameters) if has_all else self._definition.select(names)
            try:
                if missing := [name for name in chosen if name not in contents.definition.parameters]:
                    raise contents.definition.unknown_parameter(missing[0])
                self.set_params({name: contents.arrays[name] for name in chosen})
            except NetBuilderError as error:
                raise CheckpointError(f"{shown!r} does not have the parameters asked for. {error}") from error

    def _contents(self) -> Contents:
        state, memory, settings = self._state, self._state.memory, self._catalogue.settings
        self._progress.frozen = self.frozen
        self._progress.metrics = [name for name in self._metrics if isinstance(name, str)]
        arrays = {name: memory[name] for name in memory if name in state.names or name.startswith(OWN)}
        return Contents(
            self._definition, settings, arrays, self._progress, self.input_types, self.metadata, self.outputs
        )

    def _resume(self, contents: Contents) -> None:
        had_counts = SKIPPED in self._state.names
        contents.restore(self._state)
        self._progress = contents.progress
        self._metrics = tuple(name for name in contents.progress.metrics if name in self._definition.blobs)
        self.input_types, self.outputs = contents.input_types, self.outputs or contents.outputs
        self.metadata = self.metadata | contents.metadata
        self._shortcuts.clear()
        if had_counts or SKIPPED in self._state.names or set(self.frozen) != set(contents.progress.frozen):
            self._catalogue.reset(contents.progress.frozen)

    def _restore(self, contents: Contents, threads: int | None, objects: Mapping[str, Any] = {}) -> None:
        """Become the trainer that `contents` describes, for one process."""
        threads = None if threads is None else whole_number("threads", threads)
        state = State(contents.values() | dict(objects), 0, threads)
        self._assemble(contents.definition, contents.settings, state, Peers())
        self._resume(contents)

    def __getstate__(self) -> Any:
        with self._state.lock:
            contents = self._contents()
            contents.arrays = {name: self._state.copy_of(name) for name in contents.arrays}
            contents.metadata, objects = {}, self._state.store.objects
            held = {name: objects[name] for name in self._state.names if name in objects}
            return contents.to_archive(), self._state.threads, held, copy.copy(self.metadata)

    def __setstate__(self, pickled: Any) -> None:
        archive, threads, objects, metadata = pickled
        self._restore(Contents.from_archive(archive, "the pickle"), threads, objects)
        self.metadata = metadata


def _key(*arguments: Any) -> Hashable:
    return tuple([tuple(names_of(x)) if is_many(x) else x for x in arguments])
