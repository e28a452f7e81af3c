"""Trains a model, in compiled code, on state of its own."""

from __future__ import annotations

import copy
import functools
import secrets
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from netbuilder import execution as ex
from netbuilder.compiler.profiler import Profile
from netbuilder.errors import ArgumentError, DataError, NetBuilderError, NetBuilderWarning, real_number, whole_number
from netbuilder.limits import reserve
from netbuilder.optimizer.program import TrainingProgram
from netbuilder.runtime.collector import collector_paused
from netbuilder.training.callbacks import Callback, Monitor
from netbuilder.training.feeding.checks import DataChecker
from netbuilder.training.feeding.tables import Columns, Dataset, count_rows, is_table, row_columns
from netbuilder.training.history import History
from netbuilder.training.loop import progress as progress_bar
from netbuilder.training.loop.epochs import ArrayEpochs, EpochRunner, StreamEpochs
from netbuilder.training.loop.fit import Fit, Hooks, provide_sums, restart_epoch
from netbuilder.training.loop.stepping import Stepper
from netbuilder.training.net import is_stream
from netbuilder.training.resumable import Resumable
from netbuilder.training.state import CURSOR
from netbuilder.training.step import objective
from netbuilder.training.step.bound import Routine, bind
from netbuilder.training.step.builder import LOSS, Settings, StepKind, last
from netbuilder.training.step.definition import NetDefinition
from netbuilder.training.step.recording import initial_state, recorded
from netbuilder.training.strategy import Strategy, trainer_type

_LAST_LOSS = last(LOSS)


class Trainer(Resumable):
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
        self._strategy = strategy
        self._start(*recorded(model, loss, optimizer, settings), settings, seed, threads)
        self._steps_builder()

    def __new__(cls, *arguments: Any, strategy: Strategy | None = None, **keywords: Any) -> Trainer:
        return super().__new__(cls if strategy is None else trainer_type(cls, strategy))

    functools.update_wrapper(__new__, __init__, assigned=())  # So that help() shows the true arguments.

    def _start(
        self,
        definition: NetDefinition,
        program: TrainingProgram,
        settings: Settings,
        seed: int | None,
        threads: int | None,
    ) -> None:
        seed = secrets.randbits(63) if seed is None else seed
        values = initial_state(definition, ex.initial_values(program.param_init_net.Proto().op, seed), settings)
        self._open_trainer(definition, settings, values, seed, threads)

    def _stepper(self, kind: StepKind) -> Stepper:
        return Stepper(self._state, self._steps_builder(), kind)

    def step(self, batch: Any) -> float:
        """Update the parameters from one batch, and return its loss from before the update."""
        state = self._state
        with state.lock:
            call = self._last_step
            if call is not None and call.refeed(batch):
                state.revision += 1
                call.run()
            else:
                self._require_idle("take a step")
                stepper = self._stepper(StepKind())
                call = stepper.step(self._columns(batch, stepper.first_routine))
                if stepper.accumulate == 1 and not call.padded:
                    call.keys, self._last_step = len(batch), call
            return state.memory[_LAST_LOSS].item()

    def gradients(self, batch: Any) -> dict[str, np.ndarray]:
        """The dense gradient of the loss by each trained parameter, before any clipping or decay. Changes nothing."""
        with self._state.lock:
            builder = self._steps_builder()
            routine = builder.gradient_routine()
            call = bind(self._state, routine, self._columns(batch, routine))
            call.run()
            return dict(zip(builder.trained, map(self._state.copy_of, call.results), strict=True))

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
    ) -> History:
        """Train for `epochs` more epochs, and return each one's mean "loss", metrics and "val_..." values.

        Ctrl-C raises `KeyboardInterrupt` between two steps; the rest of that epoch is the first of the next `fit`.

        Args:
            data: Maps input blobs to arrays with one row for each sample, as a dict or a pandas frame does. Or an
                iterable of such batches, or a function that returns one for each epoch: those are taken as they come.
            batch_size: Needed for arrays. The last batch may be shorter.
            validation: Like `data`; evaluated after each epoch.
            metrics: Blobs whose means to report beside the loss.
            progress: Whether to show a bar. By default, only on a terminal.
            class_weights: A weight for each class, or a dict with those that are not 1.
            sample_weights: A weight for each row, or the key in `data` that holds them.
            gradient_norms: Report the mean "gradient_norm", and "gradient_norm/TAG" for each tag.
        """
        epochs = whole_number("epochs", epochs, least=0)
        batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
        for name, given in (("data", data), ("validation", validation)):
            if isinstance(given, Iterator) and epochs > 1:
                raise ArgumentError(
                    f"{name} is a generator or iterator, which is used up after one epoch. Pass a list of batches, "
                    "or the generator's function itself, which is then called for each epoch."
                )
        with self._state.lock:
            self._require_idle("call fit")
            hooks, builder, show = Hooks(callbacks), self._steps_builder(), progress_bar.wanted(progress)
            weights = self._row_weights(class_weights, sample_weights)
            needs_norm = any(callback.needs_gradient_norm for callback in hooks.all)
            kind = StepKind(
                metrics=self._checked_metrics(() if metrics is None else metrics),
                cursor="batches" if callable(data) or is_stream(data) else "rows",
                logged=show or bool(hooks.steps),
                norms=None if not builder.trained else "tags" if gradient_norms else "global" if needs_norm else None,
                hooked=bool(hooks.gradients),
                weighted=weights is not None,
            )
            source = self._source(self._stepper(kind), data, batch_size, bool(shuffle), weights)
            validate = None if validation is None else self._validator(validation, kind.metrics, batch_size)
            names = builder.summed(kind) + [f"val_{name}" for name in (LOSS, *kind.metrics) if validate]
            for callback in hooks.all:
                if isinstance(callback, Monitor):
                    callback.watched(names)
            return self._run_fit(Fit(self, source, hooks, validate), epochs, show)

    def _run_fit(self, fit: Fit, epochs: int, show_progress: bool) -> History:
        if self._state.count(CURSOR) and self._epoch_source != fit.source.identity:
            message = "The interrupted epoch had other data or another shuffle setting, so it starts again."
            warnings.warn(message, NetBuilderWarning, stacklevel=3)
            restart_epoch(self._state)
        self._attach(fit.hooks.keyed(), (self._epoch_source or [])[:2] == fit.source.identity[:2])
        self._epoch_source, self._metrics = fit.source.identity, fit.stepper.kind.metrics
        listeners = fit.stepper.builder.listeners
        try:
            self._fit, self._last_step = fit, None
            listeners += [functools.partial(callback.on_gradients, self) for callback in fit.hooks.gradients]
            history = fit.run(epochs, show_progress)
            self._finished_states = dict(self._callback_states)
            return history
        finally:
            self._fit = None
            listeners.clear()

    def _attach(self, callbacks: dict[str, Callback], is_same_data: bool) -> None:
        """A callback goes on with its state. A new one inherits its twin's only after a load or an interruption."""
        states = {}
        for key, callback in callbacks.items():
            finished = self._finished_states.get(key)
            inherits = finished is None or finished is getattr(callback, "state", None)
            # A best value from other data may never be beaten, and its weights would undo all of this fit.
            inherits &= is_same_data or not isinstance(callback, Monitor)
            callback.state = states[key] = self._callback_states.get(key, {}) if inherits else {}
        self._callback_states, self._finished_states = states, {}

    def profile(self, data: Any, *, batch_size: int, steps: int = 100) -> Profile:
        """Time each kernel of `fit`'s step, on a copy of this trainer. Print the result for a table."""
        twin, steps = copy.deepcopy(self), whole_number("steps", steps)
        stepper = Stepper(twin._state, twin._steps_builder(), StepKind(cursor="rows"))
        source = twin._source(stepper, data, whole_number("batch_size", batch_size), True, None)
        if not isinstance(source, ArrayEpochs) or source.compiled is None:
            raise ArgumentError("Only a compiled epoch can be profiled: use bags of one size, and no accumulation.")
        provide_sums(twin._state, [LOSS])
        restart_epoch(twin._state)
        return source.compiled.profile(steps)

    def stop(self) -> None:
        """Make the running `fit` end its epoch after the present step, and return. For callbacks and other threads."""
        if (fit := self._fit) is not None:
            fit.stopping = True

    def _row_weights(self, class_weights: Any, sample_weights: Any) -> objective.RowWeights | None:
        if class_weights is None and sample_weights is None:
            return None
        labels = {step.inputs[1] for step in objective.classifiers(self._definition.phases, str(self._definition.loss))}
        return objective.RowWeights(
            class_weights, sample_weights, list(labels) if labels <= self._inputs.keys() else []
        )

    def _source(
        self, stepper: Stepper, data: Any, batch_size: int | None, shuffle: bool, weights: objective.RowWeights | None
    ) -> EpochRunner:
        routine = stepper.first_routine

        def convert(table: Any) -> Columns:
            columns = self._columns(table, routine, [weights.key] if weights and weights.key else [])
            if weights is None:
                return columns
            return {
                objective.ROW_WEIGHTS: weights.of(table, columns, count_rows(row_columns(columns, routine.inputs)))
            } | columns

        if stepper.kind.cursor == "batches":
            if weights is not None and weights.samples is not None:
                raise ArgumentError("With batches, put each one's weights in it, and pass their key as sample_weights.")
            return StreamEpochs(stepper, data, convert, batch_size)
        dataset = Dataset(convert(data), routine.inputs)
        if weights is not None and not dataset.columns[objective.ROW_WEIGHTS].any():
            raise DataError("Every row has the weight 0, so there is nothing to train on.")
        if batch_size is None:
            raise ArgumentError("fit needs a batch_size to cut arrays into batches.")
        if not row_columns(dataset.columns, routine.inputs):
            raise DataError("The loss reads no input with rows, so there is nothing to cut into batches. Use step.")
        reserve(16 * dataset.rows, f"The order of {dataset.rows:,} rows")
        source = ArrayEpochs(stepper, self._rollback, dataset, batch_size, shuffle)
        self._audit(routine, dataset, batch_size, source.compiled.unscanned if source.compiled else ())
        if weights is not None and weights.classes is not None:
            self._require_class(routine, dataset, batch_size, weights.label, int(weights.classes[0][-1]))
        return source

    def _require_class(self, routine: Routine, data: Dataset, batch_size: int, label: str, number: int) -> None:
        """Only the net's own check of a label knows how many classes there are."""
        if number > data.columns[label].max():
            batch = data.take(slice(batch_size))
            batch[label] = np.full(batch[label].shape, number)
            try:
                self._auditors[routine].audit(Dataset(batch, routine.inputs), batch_size, unscanned=batch)
            except DataError:
                raise ArgumentError(
                    f"class_weights has a weight for the class {number}, which the net has not. Classes count from 0."
                ) from None

    def _validator(self, data: Any, metrics: tuple[str, ...], batch_size: int | None) -> Callable[[], dict[str, float]]:
        routine = self._evaluation_routine(metrics)
        try:
            if not (callable(data) or is_stream(data)):
                data = self._columns(data, routine)
                if batch_size is not None:
                    self._audit(routine, Dataset(data, routine.inputs), batch_size)
            elif isinstance(data, list | tuple):  # A slip must not wait for the end of a long epoch.
                self._columns(next(self._tables(data)), routine)
        except NetBuilderError as error:
            error.args = (f"In the validation data: {error}",)
            raise
        return functools.partial(self._validate, data, metrics, batch_size if is_table(data) else None)

    def _validate(self, data: Any, metrics: tuple[str, ...], batch_size: int | None) -> dict[str, float]:
        return self.evaluate(data, metrics, batch_size=batch_size)

    def _audit(self, routine: Routine, data: Dataset, batch_size: int, unscanned: Collection[str] = ()) -> None:
        if routine not in self._auditors:
            wanted = [str(self._definition.loss), *(name for step in routine.steps for name in step.inputs)]
            steps = ex.prune(self._definition.test_steps, wanted, effects=False)
            self._auditors[routine] = DataChecker(steps, routine.inputs, self._state.store, self._state.threads)
        self._auditors[routine].audit(data, batch_size, unscanned)
