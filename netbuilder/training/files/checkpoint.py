"""What a checkpoint holds. docs/checkpoints.md describes the format, and each version of it is read for ever."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from netbuilder.errors import ArgumentError, CheckpointError
from netbuilder.training.archive import Archive
from netbuilder.training.callbacks import Callback, Monitor
from netbuilder.training.files.shards import SHARDED_VERSION, sharded_arrays
from netbuilder.training.history import History
from netbuilder.training.state import (
    AVERAGE,
    AVERAGE_MASS,
    CURSOR,
    OWN,
    PENDING_GRADIENT,
    PENDING_INDICES,
    RATE_SCALE,
    SEED,
    SKIPPED,
    STEPS,
    State,
)
from netbuilder.training.step.builder import Settings
from netbuilder.training.step.definition import NetDefinition, plain_names
from netbuilder.training.step.recording import averaged

KIND, VERSION = "checkpoint", 1
PARAMETERS_KIND, _PARAMETERS_VERSION = "parameters", 1
_NEWEST = {KIND: SHARDED_VERSION, PARAMETERS_KIND: _PARAMETERS_VERSION}

_CALLBACK = OWN + "callback/"
_COUNTERS = {SEED: np.int64, STEPS: np.int64, CURSOR: np.int64, RATE_SCALE: np.float64}


@dataclass
class Progress:
    """What a trainer remembers besides its arrays."""

    history: History = field(default_factory=History)
    epoch_source: list[Any] | None = None
    """The identity of the data of the latest epoch."""
    frozen: list[str] = field(default_factory=list)
    metrics: list[str] = field(default_factory=list)
    callbacks: dict[str, dict[str, Any]] = field(default_factory=dict)
    _finished: dict[str, dict[str, Any]] = field(default_factory=dict)

    def attach(self, callbacks: Mapping[str, Callback], source: list[Any]) -> None:
        """A callback goes on with its state. A new one inherits its twin's only after a load or an interruption."""
        states, is_same_data = {}, (self.epoch_source or [])[:2] == source[:2]
        for key, callback in callbacks.items():
            finished = self._finished.get(key)
            inherits = finished is None or finished is getattr(callback, "state", None)
            # A best value from other data may never be beaten, and its weights would undo all of this fit.
            inherits &= is_same_data or not isinstance(callback, Monitor)
            callback.state = states[key] = self.callbacks.get(key, {}) if inherits else {}
        self.callbacks, self._finished, self.epoch_source = states, {}, source

    def finish(self) -> None:
        self._finished = dict(self.callbacks)


@dataclass
class Contents:
    """A trainer, as data."""

    definition: NetDefinition
    settings: Settings
    arrays: dict[str, np.ndarray]
    """The net's own, and the counters and sums whose names start with "trainer:"."""
    progress: Progress = field(default_factory=Progress)
    input_types: dict[str, tuple[tuple[int, ...], np.dtype]] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    outputs: Any = None
    is_whole: bool = True
    """False for a file with only some parameters."""

    def values(self) -> dict[str, np.ndarray]:
        """What a state of this net starts from."""
        self.arrays = {name: np.asarray(array) for name, array in self.arrays.items()}
        values = {name: x for name, x in self.arrays.items() if not name.startswith(OWN) or name == AVERAGE_MASS}
        return values | {AVERAGE + name: values[name] for name in averaged(self.definition, self.settings)}

    def restore(self, state: State) -> None:
        """An array that has no average in the file, because an older release kept none, is its own average."""
        for name in state.starting_with(OWN):
            if name not in self.arrays and not name.startswith(AVERAGE):
                del state.memory[name]
        state.names.pop(SKIPPED, None)
        state.names.update({SKIPPED: None} if SKIPPED in self.arrays else {})
        averages = {name: self.arrays[name.removeprefix(AVERAGE)] for name in state.starting_with(AVERAGE)}
        state.assign(
            averages | {name: x for name, x in self.arrays.items() if name in state.names or name.startswith(OWN)}
        )
        for name in state.starting_with(PENDING_INDICES):  # Version 1 may hold padding among the pending ids.
            is_real = state.memory[name] >= 0
            for each in (name, PENDING_GRADIENT + name.removeprefix(PENDING_INDICES)):
                state.memory.put(each, state.memory[each][is_real])

    def to_archive(self) -> Archive:
        arrays, callbacks = dict(self.arrays), {}
        for key, state in self.progress.callbacks.items():
            arrays.update({f"{_CALLBACK}{key}/{name}": x for name, x in state.items() if isinstance(x, np.ndarray)})
            callbacks[key] = {name: x for name, x in state.items() if not isinstance(x, np.ndarray)}
        description = {
            "net": self.definition.to_plain(),
            "settings": dataclasses.asdict(self.settings),
            "history": {
                name: [None if math.isnan(x) else x for x in values] for name, values in self.progress.history.items()
            },
            "epoch_source": self.progress.epoch_source,
            "frozen": self.progress.frozen,
            "metrics": self.progress.metrics,
            "callbacks": _as_json("A callback's state", callbacks),
            "inputs": {name: [list(shape), dtype.name] for name, (shape, dtype) in self.input_types.items()},
            "metadata": _as_json("trainer.metadata", self.metadata),
            "outputs": plain_names(self.outputs),
        }
        return Archive(KIND, VERSION, description, arrays)

    @classmethod
    def from_archive(cls, archive: Archive, path: str, verifies: Callable[[int], bool] = lambda _: True) -> Contents:
        """Arrays in shards stay there until they are used. `verifies` picks the shards whose checksums to check."""
        if archive.kind not in _NEWEST:
            raise CheckpointError(
                f"{path!r} is a file of the kind {archive.kind!r}, not a checkpoint. Use netbuilder.load."
            )
        if archive.version > _NEWEST[archive.kind]:
            raise CheckpointError(f"{path!r} has format version {archive.version}, from a newer netbuilder. Upgrade.")
        if archive.kind == PARAMETERS_KIND:
            definition = NetDefinition([], None, dict.fromkeys(archive.arrays, ()))
            return cls(definition, Settings(), dict(archive.arrays), is_whole=False)
        try:
            elsewhere = sharded_arrays(archive, path, verifies) if archive.version == SHARDED_VERSION else {}
            return cls._from_version_1(archive.description, {**archive.arrays, **elsewhere})
        except CheckpointError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise CheckpointError(f"{path!r} is not a whole checkpoint: {error!r:.200}") from error

    @classmethod
    def _from_version_1(cls, fields: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Contents:
        definition = NetDefinition.from_plain(fields["net"])
        if missing := [name for name in definition.parameters if name not in arrays]:
            raise KeyError(missing[0])
        for name, dtype in _COUNTERS.items():
            if arrays[name].shape != () or arrays[name].dtype != dtype or not arrays[name] >= 0:
                raise ValueError(f"{name} is {arrays[name]!r}")
        callbacks = {key: dict(state) for key, state in fields["callbacks"].items()}
        for name, array in arrays.items():
            if name.startswith(_CALLBACK):
                key, _, entry = name.removeprefix(_CALLBACK).partition("/")
                callbacks[key][entry] = np.asarray(array)
        return cls(
            definition,
            Settings(**fields["settings"]),
            {name: array for name, array in arrays.items() if not name.startswith(_CALLBACK)},
            Progress(
                History(
                    {name: [math.nan if x is None else float(x) for x in xs] for name, xs in fields["history"].items()}
                ),
                fields["epoch_source"],
                list(fields["frozen"]),
                list(fields["metrics"]),
                callbacks,
            ),
            {name: (tuple(shape), np.dtype(dtype)) for name, (shape, dtype) in fields["inputs"].items()},
            dict(fields["metadata"]),
            fields["outputs"],
        )

    def require_fit(self, definition: NetDefinition, state: State, path: str) -> None:
        """Refuse to resume a trainer from the checkpoint of another net, or of other optimizers."""
        faults = []
        ours, theirs = _essential(definition, state.names), _essential(self.definition, self.arrays)
        if missing := [name for name in ours if name not in self.arrays]:
            faults.append(f"it lacks {_some(missing)}")
        if extra := [name for name in theirs if name not in state.names]:
            faults.append(f"it has {_some(extra)}, which this trainer has not")
        for name in state.names:
            if name in self.arrays and name in state.memory:
                held, stored = state.memory[name], self.arrays[name]
                if (held.shape, held.dtype) != (stored.shape, stored.dtype):
                    faults.append(f"its {name!r} is {stored.dtype} {stored.shape}, not {held.dtype} {held.shape}")
        if not faults and (layers := _layers(self.definition)) != _layers(definition):
            faults.append(f"its loss is made by other operators ({_some(layers)})")
        theirs_by, ours_by = _update_operators(self.definition), _update_operators(definition)
        if not faults and (slot := next((x for x in ours_by if theirs_by.get(x, ours_by[x]) != ours_by[x]), None)):
            faults.append(f"its {slot!r} comes from the update {theirs_by[slot]}, not {ours_by[slot]}")
        if faults:
            raise CheckpointError(
                f"{path!r} does not match this trainer: {'; '.join(faults[:4])}. To take only parameters, "
                "name them: trainer.load(path, names=[...]). To get the trainer that wrote it: netbuilder.load(path)."
            )


def parameters_archive(definition: NetDefinition, arrays: Mapping[str, np.ndarray]) -> Archive:
    tags = {name: list(definition.parameters[name]) for name in arrays}
    return Archive(PARAMETERS_KIND, _PARAMETERS_VERSION, {"parameters": tags}, arrays)


def _essential(definition: NetDefinition, held: Mapping[str, Any]) -> list[str]:
    """All but the constants, which a changed script may name or leave out as it likes."""
    changing = {name for op in definition.operators for name in op.output}
    changing.update(AVERAGE + name for name in definition.gradients)
    return [name for name in held if name in definition.parameters or name in changing]


def _update_operators(definition: NetDefinition) -> dict[str, str]:
    """The type of the operator that writes each slot: two optimizers may give one name to slots of unlike meaning."""
    slots = {slot for slots in definition.slots.values() for slot in slots}
    types = {name: op.type for op in definition.operators for name in op.output if name in slots}
    # A rule of the user's is numbered when it is defined again.
    return {name: re.sub(r"^Sparse|_\d+$", "", op_type) for name, op_type in types.items()}


def _layers(definition: NetDefinition) -> list[str]:
    return [op.type for op in definition.operators_for([str(definition.loss)])[0]]


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:6])) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def _as_json(what: str, value: Any) -> Any:
    def plain(item: Any) -> Any:
        if isinstance(item, np.generic | np.ndarray):
            return item.tolist()
        raise TypeError(f"it holds a {type(item).__name__}")

    try:
        return json.loads(json.dumps(value, default=plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"{what} must be something that JSON can hold, but {error}.") from error
