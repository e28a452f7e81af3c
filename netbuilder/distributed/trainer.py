"""What the trainers of both strategies have in common: which calls all ranks make together, and how."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from netbuilder import execution as ex
from netbuilder.distributed import job
from netbuilder.distributed.lockstep import LockstepFit, LockstepSource
from netbuilder.distributed.program import describe
from netbuilder.distributed.stepping import SharedStepper, fingerprint
from netbuilder.errors import ArgumentError, NetBuilderError
from netbuilder.optimizer.program import TrainingProgram
from netbuilder.proto import to_plain
from netbuilder.proto.caffe2_pb2 import OperatorDef
from netbuilder.training import History, Trainer
from netbuilder.training.archive import PathLike
from netbuilder.training.files.checkpoint import Contents
from netbuilder.training.loop.epochs import ArrayEpochs, EpochRunner
from netbuilder.training.loop.fit import Fit
from netbuilder.training.state import CURSOR, PENDING_STEPS
from netbuilder.training.step.builder import LOSS, Settings, StepKind, last
from netbuilder.training.step.definition import UPDATE, NetDefinition


class SharedTrainer(Trainer):
    """One rank's part of a trainer. A call that changes it is made by all ranks; one that only reads it, by any."""

    _job: job.Job
    _workers: int

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        joined = job.current()
        assert joined is not None
        self._job = joined
        with joined.together():
            super().__init__(*arguments, **keywords)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # One rank can make a copy, so the copy cannot count on the others.
        return object.__new__, (Trainer,), self.__getstate__()

    def _start(
        self,
        definition: NetDefinition,
        program: TrainingProgram,
        settings: Settings,
        seed: int | None,
        threads: int | None,
    ) -> None:
        facts = {"the strategy": self._strategy, "the seed": seed, **vars(settings)}
        facts |= _described(definition, program.param_init_net.Proto().op)
        self._job.agree("Trainer(...)", facts)
        self._job.release_unused("Trainer(...)")
        if settings.accumulate > 1:
            raise self._refusal("accumulate=", "Raise batch_size, of which each worker takes only a part.")
        if seed is None:
            seed = self._job.gather("Trainer(...)", secrets.randbits(63))[0]
        self._start_rank(definition, program, settings, seed, self._job.threads if threads is None else threads)
        gradients = {name for blobs in definition.gradients.values() for name in blobs}
        for name in ex.free_inputs(ex.instructions_of(definition.operators_in(UPDATE))):
            if name not in gradients and name not in self._state.names:
                raise self._refusal(f"an update that reads {name!r}", "Each worker has another value of that blob.")

    def _start_rank(
        self, definition: NetDefinition, program: TrainingProgram, settings: Settings, seed: int, threads: int
    ) -> None:
        super()._start(definition, program, settings, seed, threads)

    def _refusal(self, feature: str, advice: str) -> ArgumentError:
        return ArgumentError(f"{type(self._strategy).__name__} does not support {feature}. {advice}")

    def _stepper(self, kind: StepKind) -> SharedStepper:
        raise NotImplementedError

    @contextlib.contextmanager
    def _changing(self, place: str, facts: Mapping[str, object]) -> Iterator[None]:
        """No rank changes the state before all are done reading it, and none reads before all have changed it."""
        with self._state.lock, self._job.together():
            self._job.agree(place, facts)
            yield
            self._job.agree(f"the end of {place}")

    def step(self, batch: Any) -> float:
        with self._state.lock, self._job.together():
            self._require_idle("take a step")
            stepper = self._stepper(StepKind())
            columns = self._columns(batch, stepper.first_routine)
            self._job.agree("step", fingerprint(columns) | {"rate_scale": self.rate_scale})
            stepper.compares_batches = False
            stepper.step_batch(columns)
            stepper.catch_up()
            return self._state.memory[last(LOSS)].item()

    def fit(self, data: Any, **options: Any) -> History:
        with self._job.together():
            return super().fit(data, **options)

    def _run_fit(self, fit: Fit, epochs: int, show_progress: bool) -> History:
        source, kind = fit.source, dataclasses.replace(fit.stepper.kind, logged=False)
        facts = {"epochs": epochs, "the data": source.identity, "whether there is validation": fit.validate is not None}
        facts |= {"the steps so far": (self.steps, self._state.count(CURSOR)), **vars(kind)}
        if isinstance(source, ArrayEpochs):
            facts |= {"batch_size": source.batch_size, **fingerprint(source.data.columns)}
        self._job.agree("fit", facts)
        hooks, is_first = fit.hooks, self._job.rank == 0
        if not is_first:
            hooks = type(hooks)([each for each in hooks.all if each.every_rank or each in hooks.gradients])
        return super()._run_fit(
            LockstepFit(self, self._lockstep(source), hooks, fit.validate), epochs, show_progress and is_first
        )

    def _lockstep(self, source: EpochRunner) -> LockstepSource:
        return LockstepSource(source)

    def _validate(self, data: Any, metrics: tuple[str, ...], batch_size: int | None) -> dict[str, float]:
        totals = self._totals(data, metrics, batch_size, self._job.rank, self._workers)
        return self._means(metrics, np.sum(self._job.gather("validation", totals), axis=0))

    def set_params(self, params: Mapping[Any, Any]) -> None:
        with self._changing("set_params", _stated(params)):
            super().set_params(params)

    def set_state(self, arrays: Mapping[Any, Any]) -> None:
        with self._changing("set_state", _stated(arrays)):
            super().set_state(arrays)

    def _set_frozen(self, frozen: frozenset[str]) -> None:
        with self._changing("freeze or thaw", {"the list of frozen parameters": sorted(frozen)}):
            super()._set_frozen(frozen)

    def run_net(self, net: Any, outputs: Any = ()) -> dict[str, np.ndarray]:
        with self._changing("run_net", {}):
            return super().run_net(net, outputs)

    def load(self, path: PathLike, names: Any = None) -> None:
        with self._changing("load", {"names": names if isinstance(names, str | None) else "a list"}):
            super().load(path, names)

    def _read(self, path: PathLike) -> Contents:
        """A file that one rank cannot read is refused on all."""
        contents, fault = None, None
        try:
            contents, digest = self._read_on_rank(path)
        except NetBuilderError as error:
            fault = error
        self._job.raise_first("load", fault)
        self._job.agree("load", {"the file's checksum": digest})
        assert contents is not None
        return contents

    def _read_on_rank(self, path: PathLike) -> tuple[Contents, str]:
        raise NotImplementedError

    def _resume(self, contents: Contents) -> None:
        if contents.arrays.get(PENDING_STEPS, 0):
            raise self._refusal("a checkpoint with accumulated gradients", "Finish its epoch in one process.")
        super()._resume(contents)


def _described(definition: NetDefinition, fills: Sequence[OperatorDef]) -> dict[str, str]:
    """A line for each operator. Results are numbered, since generated names count all that a process has built."""
    held = {name for op in fills for name in op.output}
    results = dict.fromkeys(name for op in definition.operators for name in op.output if name not in held)
    numbers = {name: f"%{number}" for number, name in enumerate(results)}
    lines = {f"the model's initializer {n}": f"{describe(op)} #{_digest(op)}" for n, op in enumerate(fills)}
    for number, op in enumerate(definition.operators):
        lines[f"the model's operator {number}"] = f"{describe(op, numbers)} #{_digest(op)}"
    return lines | {"the loss": numbers.get(str(definition.loss), "")}


def _digest(op: OperatorDef) -> str:
    """Of the arguments, which `describe` may cut short."""
    return hashlib.blake2b(repr([_placeless(to_plain(arg)) for arg in op.arg]).encode(), digest_size=4).hexdigest()


def _placeless(plain: Any) -> Any:
    """Machines may keep the script in different folders."""
    if isinstance(plain, dict):
        return {key: _placeless(value) for key, value in plain.items() if key != "location"}
    return list(map(_placeless, plain)) if isinstance(plain, list) and plain and isinstance(plain[0], dict) else plain


def _stated(arrays: object) -> dict[str, str]:
    given = arrays.items() if isinstance(arrays, Mapping) else ()
    return fingerprint({str(name): x for name, x in given if isinstance(x, np.ndarray) and x.dtype != object})
