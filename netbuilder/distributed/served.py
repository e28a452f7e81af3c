"""Training with parameter servers, as each rank sees it."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from netbuilder.distributed import shares
from netbuilder.distributed.client import Client, ServedState
from netbuilder.distributed.fills import lazy_values
from netbuilder.distributed.layout import Layout
from netbuilder.distributed.peers import SharedPeers
from netbuilder.distributed.prefetch import prefetching
from netbuilder.distributed.server import Gradients, Updated
from netbuilder.distributed.stepping import SharedStepper
from netbuilder.distributed.strategies import ParameterServer
from netbuilder.distributed.transpiler import Transpiled, split
from netbuilder.errors import DistributedError, NetBuilderError, NetBuilderWarning
from netbuilder.proto.caffe2_pb2 import OperatorDef
from netbuilder.training import EarlyStopping
from netbuilder.training.archive import PathLike
from netbuilder.training.files import shards
from netbuilder.training.files.checkpoint import Contents
from netbuilder.training.files.container import read_archive
from netbuilder.training.loop.epochs import EpochRunner, StreamEpochs
from netbuilder.training.loop.hooks import Hooks
from netbuilder.training.state import State
from netbuilder.training.step.builder import RATE, StepBuilder, StepKind
from netbuilder.training.step.definition import BACKWARD, FORWARD
from netbuilder.training.step.measures import last
from netbuilder.training.step.recording import Recording


class ServedStepper(SharedStepper):
    """A server applies each batch whole and in order. With staleness, a worker does not wait for the latest ones."""

    def __init__(self, builder: StepBuilder, kind: StepKind, client: Client, staleness: int) -> None:
        super().__init__(builder, kind, client.job, client.layout.workers, staleness if kind.cursor else 0)
        self.client, self._unanswered = client, 0
        self._replies: dict[int, Updated] = {}

    def _exchange(self, fault: NetBuilderError | None, has_rows: bool) -> None:
        client = self.client
        if client.server is not None:
            updated = client.server.update(self.builder, self.kind)
            if np.isnan(updated.tallies[0]):
                self._fail(None)
            self._record(updated.tallies, updated.logs)
            return
        for server, gradients in enumerate(self._by_server(fault, has_rows)):
            client.gradients.send(client.layout.rank_of(server), gradients)
        client.gradients.flush()
        self._unanswered += 1
        self._take_updates(self.staleness, fault)

    def _by_server(self, fault: NetBuilderError | None, has_rows: bool) -> list[Gradients]:
        layout, memory = self.client.layout, self.state.memory
        messages = [Gradients(self._own_tallies(fault), {}, {}) for _ in layout.servers]
        for name, blobs in self.builder.trained.items() if fault is None else ():
            runs = self._sparse_rows(name, has_rows) if blobs.indices else None
            for server, piece in layout.homes[name].items():
                if runs is None:
                    messages[server].dense[name] = memory[shares.values_blob(name)][piece.rows if piece else ...]
                elif piece is None:
                    messages[server].sparse[name] = runs
                else:
                    inside = ((ids, rows, (ids >= piece.start) & (ids < piece.stop)) for ids, rows in runs)
                    messages[server].sparse[name] = [(ids[own] - piece.start, rows[own]) for ids, rows, own in inside]
        return messages

    def _take_updates(self, may_lack: int, fault: NetBuilderError | None = None) -> None:
        """Take in all updates that have arrived, and wait for more until no more than `may_lack` are missing."""
        layout, replies, polls = self.client.layout, self._replies, self.job.polls()
        while self._unanswered:
            next(polls)
            for server in layout.servers:
                if server not in replies and (reply := self.client.updated.poll(layout.rank_of(server))) is not None:
                    replies[server] = reply
            if len(replies) == len(layout.servers):
                if np.isnan(replies[0].tallies[0]):
                    self._fail(fault)
                logs = replies[0].logs | {RATE: max(reply.logs[RATE] for reply in replies.values())}
                self._record(replies[0].tallies, logs)
                self._unanswered -= 1
                for server in layout.servers:
                    self._store(server, replies.pop(server).arrays)
            elif self._unanswered <= may_lack:
                return

    def _fail(self, fault: NetBuilderError | None) -> None:
        self.catch_up_servers()
        self.job.raise_first("a failed step", fault)

    def _store(self, server: int, arrays: dict[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            piece = self.client.layout.homes.get(name, {}).get(server)
            self.state.memory[name][piece.rows if piece else ...] = array

    def catch_up(self) -> None:
        if self.client.server is None:
            self._take_updates(0)
        self.catch_up_servers()

    def catch_up_servers(self) -> None:
        """A server runs the script too, so it needs its copies of the others' parameters."""
        self.state.revision += 1
        if (server := self.client.server) is not None:
            server.finish_sending()
            rate = self.state.memory.get(last(RATE), 0.0)
            everyones = server.collect((server.copied_arrays(), float(rate)))
            for number, (arrays, _) in enumerate(everyones):
                self._store(number, arrays)
            self.state.memory.put(last(RATE), max(rate for _, rate in everyones))


class ServedPeers(SharedPeers):
    strategy: ParameterServer

    @property
    def programs(self) -> Transpiled:
        return self._client.layout.programs

    def _new_state(self, recording: Recording, seed: int, threads: int | None) -> State:
        job, strategy, definition = self.job, self.strategy, recording.definition
        if job.mpi.Query_thread() < job.mpi.THREAD_MULTIPLE:
            raise DistributedError("ParameterServer needs MPI_THREAD_MULTIPLE. Leave mpi4py's thread level as it is.")
        values = recording.initial_state(lazy_values(recording.fills, seed))
        programs = split(recording, values, self.workers, strategy.servers, strategy.staleness)
        self._client = Client(job, Layout(definition, programs, values, self.workers), definition, values)
        job.keep_for(self, self._client.close, at_exit=True)
        if self._client.server is not None:
            self._client.server.state.threads = threads
        passes = self.rewrite(definition.operators_in(FORWARD, BACKWARD), ())  # Steppers send and receive.
        self.running = dataclasses.replace(definition, operators=passes)
        return ServedState(self._client, values, seed, threads)

    def rewrite(self, operators: list[OperatorDef], outputs: Sequence[str]) -> list[OperatorDef]:
        if whole := [name for name in outputs if name in self.programs.tables]:
            raise self.refusal(f"the table {whole[0]!r} as an output", "Use get_params.")
        return prefetching(operators, {name: self._client.types[name][0][0] for name in self.programs.tables})

    def stepper(self, builder: StepBuilder, kind: StepKind) -> ServedStepper:
        if kind.hooked:
            raise self.refusal("gradient callbacks", "No rank has all of a step's gradients; use AllReduce.")
        return ServedStepper(builder, kind, self._client, self.strategy.staleness)

    def changing(self, call: str, facts: object = None) -> Any:
        if call == "run_net":
            raise self.refusal("run_net, on which the updates of overriders rest", "Use AllReduce.")
        return super().changing(call, facts)

    def fitting(self, epochs: EpochRunner, hooks: Hooks, facts: Mapping[str, object]) -> Any:
        is_sharded = any(len(self.programs.pieces[name]) > 1 for name in self.programs.tables)
        if is_sharded and any(isinstance(each, EarlyStopping) and each.restore_best for each in hooks.all):
            raise self.refusal(
                "EarlyStopping(restore_best=True) with sharded tables",
                "Each rank would keep a whole copy. Pass restore_best=False, and keep a Checkpoint of each epoch.",
            )
        stepper = epochs.stepper
        if isinstance(epochs, StreamEpochs) and isinstance(stepper, ServedStepper) and stepper.staleness:
            stepper.compares_batches = epochs.steps_per_epoch is None
            if epochs.steps_per_epoch is None:
                message = "staleness= is not used: with batches of unknown number, the ranks meet before each one."
                warnings.warn(message, NetBuilderWarning, stacklevel=3)
        return super().fitting(epochs, hooks, facts)

    def write(self, path: PathLike, contents: Contents) -> None:
        contents.arrays = {name: x for name, x in contents.arrays.items() if name not in self._client.types}
        if self._client.types:
            shards.write_sharded(path, contents.to_archive(), self._client.write_shards(shards.shard_folder(path)))
        else:
            super().write(path, contents)

    def _read_on_rank(self, path: PathLike) -> tuple[Contents, str]:
        """Only one rank checks each file, and each reads only its own rows."""
        job = self.job
        archive = read_archive(path, lazy=True, verify=job.rank == 0)
        contents = Contents.from_archive(archive, os.fspath(path), lambda x: job.size - 1 - x % job.size == job.rank)
        return contents, archive.digest
