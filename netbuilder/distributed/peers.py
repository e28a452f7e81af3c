"""What both strategies have in common: which calls all ranks make together, and how they keep in step."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import secrets
import signal
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from netbuilder import execution as ex
from netbuilder.distributed.job import Job
from netbuilder.distributed.program import describe
from netbuilder.distributed.stepping import fingerprint
from netbuilder.errors import ArgumentError, NetBuilderError
from netbuilder.proto import to_plain
from netbuilder.proto.caffe2_pb2 import OperatorDef
from netbuilder.training.archive import PathLike
from netbuilder.training.files.checkpoint import Contents
from netbuilder.training.files.container import read_archive
from netbuilder.training.loop.epochs import ArrayEpochs, EpochRunner
from netbuilder.training.loop.hooks import Hooks
from netbuilder.training.loop.interrupts import uninterrupted
from netbuilder.training.predicting.predictor import Totals
from netbuilder.training.state import CURSOR, PENDING_STEPS, SKIPPED, STEPS, State
from netbuilder.training.step.definition import UPDATE, NetDefinition
from netbuilder.training.step.recording import Recording
from netbuilder.training.strategy import Peers, Scope, Strategy


class SharedPeers(Peers):
    """A call that changes a trainer is made by all ranks; one that only reads it, by any."""

    def __init__(self, job: Job, strategy: Strategy, workers: int) -> None:
        self.job, self.strategy, self.workers = job, strategy, workers
        self.turn, self.turns = job.rank, workers
        self._interrupts: list[int] = []

    def open_state(self, recording: Recording, seed: int | None, threads: int | None) -> State:
        definition, _, settings = recording
        job, facts = self.job, {"the strategy": self.strategy, "the seed": seed, **vars(settings)}
        job.agree("Trainer(...)", facts | _described(definition, recording.fills))
        job.release_unused("Trainer(...)")
        if settings.accumulate > 1:
            raise self.refusal("accumulate=", "Raise batch_size, of which each worker takes only a part.")
        if seed is None:
            seed = job.gather("Trainer(...)", secrets.randbits(63))[0]
        state = self._new_state(recording, seed, threads or job.threads)
        gradients = {name for blobs in definition.gradients.values() for name in blobs}
        for name in ex.free_inputs(ex.instructions_of(definition.operators_in(UPDATE))):
            if name not in gradients and name not in state.names:
                raise self.refusal(f"an update that reads {name!r}", "Each worker has another value of that blob.")
        return state

    def refusal(self, feature: str, advice: str) -> ArgumentError:
        return ArgumentError(f"{type(self.strategy).__name__} does not support {feature}. {advice}")

    def require_alone(self, feature: str) -> None:
        raise self.refusal(feature, "Train that net in one process.")

    def together(self) -> Scope:
        return self.job.together()

    @contextlib.contextmanager
    def changing(self, call: str, facts: object = None) -> Iterator[None]:
        """No rank changes the state before all are done reading it, and none reads before all have changed it."""
        with self.job.together():
            self.job.agree(call, _stated(facts) if isinstance(facts, Mapping) else {"its argument": facts})
            yield
            self.job.agree(f"the end of {call}")

    @contextlib.contextmanager
    def fitting(self, epochs: EpochRunner, hooks: Hooks, facts: Mapping[str, object]) -> Iterator[None]:
        state, kind = epochs.state, vars(epochs.stepper.kind)
        facts = {**facts, "the data": epochs.identity, "the steps so far": (state.count(STEPS), state.count(CURSOR))}
        facts |= {name: value for name, value in kind.items() if name not in ("logged", "facts")}
        if isinstance(epochs, ArrayEpochs):
            arrays = epochs.data.columns | {name: each.values for name, each in epochs.data.sequences.items()}
            facts |= {"batch_size": epochs.batch_size, **fingerprint(arrays)}
        self.job.agree("fit", facts)
        if self.job.rank:
            hooks.leave_out([each for each in hooks.all if not each.every_rank and each not in hooks.gradients])
        with contextlib.ExitStack() as stack:
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                self._interrupts = stack.enter_context(uninterrupted(patience=math.inf))
            yield
            self.should_stop(False)  # A late Ctrl-C is not lost, and rank 0's files are written when fit returns.

    def should_stop(self, is_asked: bool) -> bool:
        """`stop` or Ctrl-C on any rank takes effect on all, after the same step."""
        asked = self.job.gather("the loop of fit", (is_asked, bool(self._interrupts)))
        if any(is_interrupted for _, is_interrupted in asked):
            self._interrupts.clear()
            raise KeyboardInterrupt
        return any(stops for stops, _ in asked)

    def add_up(self, totals: Totals) -> Totals:
        everyones = self.job.gather("validation", totals)
        labels = dict.fromkeys(label for each in everyones for label in each)
        return {label: np.sum([each[label] for each in everyones if label in each], axis=0) for label in labels}

    def read(self, path: PathLike, resumes: bool) -> Contents:
        """A file that one rank cannot read is refused on all."""
        contents, fault = None, None
        try:
            contents, digest = self._read_on_rank(path)
        except NetBuilderError as error:
            fault = error
        self.job.raise_first("load", fault)
        self.job.agree("load", {"the file's checksum": digest})
        assert contents is not None
        if resumes and contents.arrays.get(PENDING_STEPS):
            raise self.refusal("a checkpoint with accumulated gradients", "Finish its epoch in one process.")
        if resumes and SKIPPED in contents.arrays:
            self.require_alone("a checkpoint whose parameters have taken unlike numbers of steps")
        return contents

    def _read_on_rank(self, path: PathLike) -> tuple[Contents, str]:
        archive = read_archive(path)
        return Contents.from_archive(archive, os.fspath(path)), archive.digest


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


def _stated(arrays: Mapping[Any, Any]) -> dict[str, str]:
    return fingerprint({str(name): x for name, x in arrays.items() if isinstance(x, np.ndarray) and x.dtype != object})
