"""The other processes that a trainer works with. Here it has none; `netbuilder.distributed` has the ways to share."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from netbuilder import execution as ex
from netbuilder.errors import ArgumentError
from netbuilder.proto.caffe2_pb2 import OperatorDef
from netbuilder.training.archive import PathLike
from netbuilder.training.files.checkpoint import Contents
from netbuilder.training.files.container import read_archive, write_archive
from netbuilder.training.files.shards import remove_shards
from netbuilder.training.loop.epochs import EpochRunner
from netbuilder.training.loop.hooks import Hooks
from netbuilder.training.loop.stepping import Stepper
from netbuilder.training.predicting.predictor import Totals
from netbuilder.training.state import State
from netbuilder.training.step.builder import StepBuilder, StepKind
from netbuilder.training.step.definition import NetDefinition
from netbuilder.training.step.recording import Recording

Scope = contextlib.AbstractContextManager[object]


class Peers:
    """All that sharing the work changes about a trainer. These are the answers of a process that is alone."""

    turn, turns = 0, 1
    """Of so many batches of the validation data, this process takes that one."""
    running: NetDefinition | None = None
    """The operators of a step, if they are not the recorded ones."""

    @property
    def programs(self) -> Any:
        raise AttributeError("Only a trainer with parameter servers has programs.")

    def open_state(self, recording: Recording, seed: int | None, threads: int | None) -> State:
        return self._new_state(recording, secrets.randbits(63) if seed is None else seed, threads)

    def _new_state(self, recording: Recording, seed: int, threads: int | None) -> State:
        return State(recording.initial_state(ex.initial_values(recording.fills, seed)), seed, threads)

    def rewrite(self, operators: list[OperatorDef], outputs: Sequence[str]) -> list[OperatorDef]:
        """The operators that predict `outputs`."""
        return operators

    def stepper(self, builder: StepBuilder, kind: StepKind) -> Stepper:
        return Stepper(builder, kind)

    def require_alone(self, feature: str) -> None:
        """Refuse what only a trainer without peers can do."""

    def together(self) -> Scope:
        """Around each call that all processes make."""
        return contextlib.nullcontext()

    def changing(self, call: str, facts: object = None) -> Scope:
        """Around each call that changes the state outside a step. All processes must give the same `facts`."""
        return contextlib.nullcontext()

    def fitting(self, epochs: EpochRunner, hooks: Hooks, facts: Mapping[str, object]) -> Scope:
        """Around the loop of `fit`. It may leave out callbacks that others run."""
        return contextlib.nullcontext()

    def should_stop(self, is_asked: bool) -> bool:
        return is_asked

    def add_up(self, totals: Totals) -> Totals:
        return totals

    def read(self, path: PathLike, resumes: bool) -> Contents:
        return Contents.from_archive(read_archive(path), os.fspath(path))

    def write(self, path: PathLike, contents: Contents) -> None:
        write_archive(path, contents.to_archive())
        remove_shards(path)


class Strategy:
    """A way for the processes of a job to share a trainer's work."""

    def _join(self) -> Peers:
        raise NotImplementedError


def peers_of(strategy: object) -> Peers:
    if not isinstance(strategy, Strategy | None):
        raise ArgumentError(
            f"strategy must be an object such as netbuilder.distributed.AllReduce() or ParameterServer(), "
            f"not {strategy!r}."
        )
    return Peers() if strategy is None else strategy._join()
