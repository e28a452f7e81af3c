"""All that a trainer remembers between steps, and how that is saved, loaded and copied."""

from __future__ import annotations

import copy
import os
import warnings
from typing import Any, TypeVar

import numpy as np

from netbuilder.errors import ArgumentError, CheckpointError, NetBuilderError, NetBuilderWarning, real_number
from netbuilder.training.archive import PathLike
from netbuilder.training.feeding.checks import DataChecker
from netbuilder.training.files.checkpoint import Contents
from netbuilder.training.files.container import read_archive, write_archive
from netbuilder.training.files.shards import remove_shards
from netbuilder.training.history import History
from netbuilder.training.loop.fit import Fit
from netbuilder.training.loop.interrupts import uninterrupted
from netbuilder.training.loop.rollback import Rollback
from netbuilder.training.loop.stepping import Stepper
from netbuilder.training.net import TrainedNet
from netbuilder.training.state import AVERAGE, AVERAGE_MASS, CURSOR, OWN, PENDING_STEPS, RATE_SCALE, SEED, STEPS
from netbuilder.training.step.bound import BoundRoutine, Routine
from netbuilder.training.step.builder import Settings, StepBuilder, StepKind
from netbuilder.training.step.definition import NetDefinition

Subclass = TypeVar("Subclass", bound="Resumable")


class Resumable(TrainedNet):
    """The state of a `Trainer`, apart from the ways to advance it."""

    def _open_trainer(
        self, definition: NetDefinition, settings: Settings, values: dict[str, Any], seed: int, threads: int | None
    ) -> None:
        self._open(definition, values, seed, threads)
        self._settings = settings
        self._state.assign({CURSOR: np.array(0, np.int64), RATE_SCALE: np.array(1.0)})
        self._rollback = Rollback(self._state)
        self._frozen: frozenset[str] = frozenset()
        self._builder: StepBuilder | None = None
        self._auditors: dict[Routine, DataChecker] = {}
        self._last_step: BoundRoutine | None = None
        self._fit: Fit | None = None
        self._epoch_source: list[Any] | None = None
        self._callback_states: dict[str, dict[str, Any]] = {}
        self._finished_states: dict[str, dict[str, Any]] = {}
        self.history = History()
        """Every epoch so far, over all calls of `fit`."""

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
        return [name for name in self._definition.parameters if name in self._frozen]

    def freeze(self, names: Any) -> None:
        """Stop training the parameters that `names` picks by name, tag or glob. All slots are kept as they are."""
        self._set_frozen(self._frozen.union(self._definition.select(names)))

    def thaw(self, names: Any = None) -> None:
        """Undo `freeze`, for `names` or for all."""
        chosen = self.frozen if names is None else self._definition.select(names)
        if chosen and all(name not in self._frozen and name not in self._definition.gradients for name in chosen):
            raise ArgumentError(
                f"{chosen[0]!r} has no optimizer, so it cannot be thawed. In place of Frozen(), give it the "
                "optimizer that it will need, and call trainer.freeze before the first fit."
            )
        self._set_frozen(self._frozen.difference(chosen))

    def _set_frozen(self, frozen: frozenset[str]) -> None:
        with self._state.lock:
            self._require_idle("freeze or thaw")
            if frozen != self._frozen:
                if self._state.count(PENDING_STEPS):
                    Stepper(self._state, self._steps_builder(), StepKind()).flush()
                self._frozen, self._builder, self._last_step, self._auditors = frozen, None, None, {}
                self._state.forget_runners()

    def _steps_builder(self) -> StepBuilder:
        if self._builder is None:
            self._builder = self._new_builder()
        return self._builder

    def _new_builder(self) -> StepBuilder:
        return StepBuilder(self._definition, self._settings, self._inputs, self._state.names, self._frozen)

    def _require_idle(self, action: str) -> None:
        if self._fit is not None:
            raise ArgumentError(
                f"A callback cannot {action} while fit runs. BoundRoutine trainer.stop(), and do it after."
            )

    def save(self, path: PathLike) -> None:
        """Write the net and all that an exact resume needs to one file, atomically."""
        with self._state.lock:
            if unsaved := [name for name in self._state.names if name not in self._state.memory]:
                warnings.warn(f"{unsaved} hold no numbers, and are not saved.", NetBuilderWarning, stacklevel=2)
            if self._fit is not None:
                self._fit.source.settle()
            self._write(path, self._contents())

    def load(self, path: PathLike, names: Any = None) -> None:
        """Resume from a checkpoint of the same net and optimizers. If it is refused, the trainer is unchanged.

        With `names` (names, tags or globs; "*" for all), take only those parameters, from a checkpoint of any net.
        """
        contents, shown = self._read(path), os.fspath(path)
        with self._state.lock:
            if names is None:
                self._require_idle("load a whole checkpoint")
                contents.require_fit(self._definition, self._state, shown)
                with uninterrupted():
                    self._resume(contents)
                return
            chosen = self._definition.select(names)
            try:
                if missing := [name for name in chosen if name not in contents.definition.parameters]:
                    raise contents.definition.unknown_parameter(missing[0])
                self.set_params({name: contents.arrays[name] for name in chosen})
            except NetBuilderError as error:
                raise CheckpointError(f"{shown!r} does not have the parameters asked for. {error}") from error

    def _write(self, path: PathLike, contents: Contents) -> None:
        write_archive(path, contents.to_archive())
        remove_shards(path)

    def _read(self, path: PathLike) -> Contents:
        return Contents.from_archive(read_archive(path), os.fspath(path))

    def _contents(self) -> Contents:
        memory = self._state.memory
        return Contents(
            self._definition,
            self._settings,
            {name: memory[name] for name in memory if name in self._state.names or name.startswith(OWN)},
            self.history,
            self._epoch_source,
            self.frozen,
            list(self._metrics),
            self._callback_states,
            self.input_types,
            self.metadata,
            self.outputs,
        )

    def _resume(self, contents: Contents) -> None:
        state = self._state
        for name in state.starting_with(OWN):
            if name not in contents.arrays:
                del state.memory[name]
        state.assign({name: x for name, x in contents.arrays.items() if name in state.names or name.startswith(OWN)})
        self.history, self._epoch_source = contents.history, contents.epoch_source
        self._metrics = tuple(name for name in contents.metrics if name in self._definition.blobs)
        self._callback_states, self._finished_states = contents.callbacks, {}
        self.input_types, self.outputs = contents.input_types, self.outputs or contents.outputs
        self.metadata = self.metadata | contents.metadata
        self._last_step = None
        if self._frozen != set(contents.frozen):
            self._frozen, self._builder, self._auditors = frozenset(contents.frozen), None, {}

    @classmethod
    def _from_contents(cls: type[Subclass], contents: Contents, threads: int | None) -> Subclass:
        trainer = cls.__new__(cls)
        trainer._restore(contents, threads, {})
        return trainer

    def _restore(self, contents: Contents, threads: int | None, objects: dict[str, Any]) -> None:
        """Become the trainer that `contents` describes."""
        contents.arrays = {name: np.asarray(array) for name, array in contents.arrays.items()}
        arrays = contents.arrays.items()
        values = {name: x for name, x in arrays if not name.startswith(OWN) or name.startswith((AVERAGE, AVERAGE_MASS))}
        self._open_trainer(contents.definition, contents.settings, values | objects, 0, threads)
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
